"""`O[g,i,j] = sign · Σ_k U V W exp(±A ± B ± C)`, defined in full in docs/backends.md."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xkern._call import Call, Labels, Primitive, summed
from xkern._contract import FrozenMap
from xkern._primitives.exp_dot_derivative import derivative
from xkern._primitives.exp_dot_reference import reference

_SIDES = (("g", "i", "k"), ("g", "k", "j"), ("g", "i", "j"))

EXP_DOT = Primitive(
    name="exp_dot",
    roles=FrozenMap(g="parallel", i="parallel", j="parallel", k="reduced"),
    operand_axes=_SIDES * 2,
    result_axes=_SIDES[2:],
    reference=reference,
    derivative=derivative,
    replays=True,
    # A partial sum may overflow where the total does not.
    cuts=lambda params: summed(params["log"], "float64"),
    empty_value=lambda params: -math.inf if params["log"] else 0.0,
)


def exp_dot_call(
    operands: Sequence[Labels | None],
    result: Labels,
    dtype: str,
    working: str,
    *,
    signs: tuple[int, int, int] = (1, 1, 1),
    log: bool = False,
    zero_masks: bool = True,
) -> Call:
    """A call on operands A, B, C, U, V, W with these labels. C and W lack the reduced label."""
    params = FrozenMap[object](signs=signs, sign=1, log=log, zero_masks=zero_masks)
    return Call(EXP_DOT, tuple(operands), (result,), (dtype,), working, params)
