"""`scan`, `rrnn` and their backward passes, defined in full in docs/scan-primitives.md.

The axes a, b and c are the batch, and t is time. q counts levels and k the 2q entries of `u`.
s is time in the gradient of the gates, and has length 1 where that is summed over time.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from xkern._call import Composition, Cuts, Primitive
from xkern._contract import Array, FrozenMap, Role
from xkern._derivatives import Backward
from xkern._primitives.scan_composition import compose
from xkern._primitives.scan_derivative import Gradients, first_derivative, second_derivative
from xkern._primitives.scan_reference import reference

_ROLES: dict[str, Role] = {"a": "parallel", "b": "parallel", "c": "parallel", "t": "carried"}
_BATCH = ("a", "b", "c")
_STEPS = (*_BATCH, "t")
_PACKED, _LEVELS, _STATE = (*_STEPS, "k"), (*_STEPS, "q"), (*_BATCH, "q")


def _by_scans(inner: Composition, operands: Sequence[Array | None]) -> Sequence[Array]:
    return compose(SCAN, inner, operands)


def _second_derivative(backward: Backward) -> Gradients:
    return second_derivative(SCAN, backward)


SCAN_BACKWARD = Primitive(
    name="scan_backward",
    roles=FrozenMap(_ROLES, s="whole"),
    operand_axes=(_STEPS, _STEPS, _BATCH, _STEPS, _STEPS),
    result_axes=((*_BATCH, "s"), _STEPS, _BATCH),
    compose=_by_scans,
    derivative=_second_derivative,
)

SCAN: Primitive = Primitive(
    name="scan",
    roles=FrozenMap(_ROLES),
    operand_axes=(_STEPS, _STEPS, _BATCH),
    result_axes=(_STEPS,),
    reference=reference,
    cuts=lambda params: Cuts(state=2, reverse=params["reverse"]),
    derivative=functools.partial(first_derivative, SCAN_BACKWARD),
    replays=True,
)

RRNN_BACKWARD = Primitive(
    name="rrnn_backward",
    roles=FrozenMap(_ROLES, k="whole", q="whole"),
    operand_axes=(_PACKED, _STATE, _BATCH, _LEVELS, _LEVELS, _STATE),
    result_axes=(_PACKED, _STATE, _BATCH),
    compose=_by_scans,
    derivative=_second_derivative,
)

RRNN = Primitive(
    name="rrnn",
    roles=RRNN_BACKWARD.roles,
    operand_axes=(_PACKED, _STATE, _BATCH),
    result_axes=(_LEVELS, _STATE),
    compose=_by_scans,
    cuts=lambda params: Cuts(final=(1, 1), reverse=params["reverse"]),
    derivative=functools.partial(first_derivative, RRNN_BACKWARD),
    replays=True,
)
