"""The contract between xkern and its backends: all of xkern that a backend may import.

A backend is a `Backend` behind an entry point in the group `xkern.backends`. For each call of a
primitive that it offers, its planner gets a `Spec` and returns a `Plan`, an `ArrayPlan` or a
`Decline`. Plans are cached by the core. Only declining passes the call on to the next backend;
an exception reaches the caller. `docs/backends.md` defines the primitives.
"""

from xkern._contract import (
    CONTRACT_VERSION,
    ArrayPlan,
    Backend,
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
from xkern._tiler import tiled_plan

__all__ = [
    "CONTRACT_VERSION",
    "ITEMSIZE",
    "ArrayPlan",
    "Backend",
    "Decline",
    "Device",
    "FrozenMap",
    "Layout",
    "Plan",
    "Spec",
    "TileKernel",
    "planners_in",
    "tiled_plan",
]
