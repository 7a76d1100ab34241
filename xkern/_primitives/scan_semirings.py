"""The four semirings in the array API, written so that they can be differentiated repeatedly."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from xkern._contract import Array


class Semiring(NamedTuple):
    """⊗ is a product if `multiplies`, and otherwise a sum. `xp` is the arrays' namespace."""

    name: str
    multiplies: bool

    @property
    def zero(self) -> float:
        return 0.0 if self.multiplies else -math.inf

    @property
    def one(self) -> float:
        return 1.0 if self.multiplies else 0.0

    def times(self, a: Array, b: Array) -> Array:
        return a * b if self.multiplies else a + b

    def plus(self, xp: Any, a: Array, b: Array) -> Array:
        """`a ⊕ b`. Under max, a tie selects `a`."""
        if self.name == "real":
            return a + b
        first = (a >= b) | xp.isnan(a)
        larger = xp.where(first, a, b)
        return larger + xp.log1p(_ratio(xp, a, b, first)) if self.name == "log" else larger

    def shares(self, xp: Any, a: Array, b: Array) -> tuple[Array, Array]:
        """The derivatives of `a ⊕ b` in `a` and `b`, in any semiring but the real one."""
        first = a >= b
        if self.name == "log":
            ratio = _ratio(xp, a, b, first)
            larger, smaller = 1 / (1 + ratio), ratio / (1 + ratio)
        else:
            smaller = xp.where(first | (a < b), xp.zeros_like(a), xp.full_like(a, math.nan))
            larger = smaller + 1
        if not self.multiplies:
            padding = (a == -math.inf) & (b == -math.inf)
            larger, smaller = (xp.where(padding, xp.zeros_like(x), x) for x in (larger, smaller))
        return xp.where(first, larger, smaller), xp.where(first, smaller, larger)


def _ratio(xp: Any, a: Array, b: Array, first: Array) -> Array:
    """exp(−|a − b|). `abs` would give it the derivative 0 at a tie."""
    gap = xp.where(first, b - a, a - b)
    return xp.exp(xp.where((a == b) & xp.isinf(a), xp.zeros_like(gap), gap))


SEMIRINGS = {
    semiring.name: semiring
    for semiring in (
        Semiring("real", multiplies=True),
        Semiring("log", multiplies=False),
        Semiring("max-plus", multiplies=False),
        Semiring("max-times", multiplies=True),
    )
}
