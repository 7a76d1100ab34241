"""The contract between xkern and its backends: all of xkern that a backend may import.

A backend is a `Backend` behind an entry point in the group `xkern.backends`. For each call of a
primitive that it offers, its planner gets a `Spec` and returns a `Plan`, an `ArrayPlan` or a
`Decline`. Plans are cached by the core. Only declining passes the call on to the next backend;
an exception reaches the caller. `docs/backends.md` defines the primitives. `ITEMSIZE` gives each
type's size in bytes.
"""

from typing import Any as _Any

from xkern._contract import (
    CONTRACT_VERSION,
    Abandoned,
    ArrayPlan,
    Backend,
    BlockCall,
    Decline,
    Device,
    FrozenMap,
    Layout,
    Plan,
    Spec,
    TileKernel,
    planners_in,
)
from xkern._dtypes import ITEMSIZE
from xkern._scan_layout import ScanArray, ScanProblem, ScanTiling
from xkern._streaming import streamed_plan
from xkern._tiler import tiled_plan
from xkern._ufuncs import nest
from xkern._ufuncs.function import UserFunction

__all__ = [
    "CONTRACT_VERSION",
    "ITEMSIZE",
    "Abandoned",
    "ArrayPlan",
    "Backend",
    "BlockCall",
    "Decline",
    "Device",
    "FrozenMap",
    "Layout",
    "Plan",
    "ScanArray",
    "ScanProblem",
    "ScanTiling",
    "Spec",
    "TileKernel",
    "UserFunction",
    "emitter",
    "nest",
    "planners_in",
    "streamed_plan",
    "tiled_plan",
]


def emitter(decode: _Any, encode: _Any, address_space: int = 0) -> _Any:
    """For a backend that compiles users' functions with Numba: the code around their calls."""
    from xkern._ufuncs.emitter import Emitter

    return Emitter(decode, encode, address_space)
