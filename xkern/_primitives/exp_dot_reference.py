"""`exp_dot` in the array API: one exponential for each term, laid out as (g, i, k, j)."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from xkern._contract import Array, Spec, TileKernel
from xkern._dtypes import ITEMSIZE
from xkern._primitives.array_math import native_dtype, pairwise_sum

_LN2 = math.log(2)
# Arrays of a tile's size that are alive at once, operands cast to the working type included.
_TEMPORARIES = 16
_MISSING_AXIS = (3, 1, 2)
_REDUCED = 2


def reference(xp: Any, spec: Spec) -> TileKernel:
    kernel = (_LogForm if spec.params["log"] else _PlainForm)(xp, spec)

    def tile_bytes(tile: Mapping[str, int]) -> int:
        return math.prod(tile.values()) * ITEMSIZE[spec.working] * _TEMPORARIES

    return TileKernel(kernel.compute, tile_bytes, kernel.merge, kernel.finish)


class _Form:
    def __init__(self, xp: Any, spec: Spec) -> None:
        self.xp, self.spec = xp, spec
        self.dtype = getattr(xp, spec.working)

    def parts(self, operands: Sequence[Array | None]) -> tuple[Array, list[Array], Array]:
        """Each term's exponent, the weights, and where a term is exactly zero."""
        xp = self.xp
        cast = [
            None
            if x is None
            else xp.expand_dims(xp.astype(x, self.dtype, copy=False), axis=_MISSING_AXIS[at % 3])
            for at, x in enumerate(operands)
        ]
        pairs = zip(cast[:3], self.spec.params["signs"], strict=True)
        exponents = [x if sign > 0 else -x for x, sign in pairs if x is not None]
        weights = [x for x in cast[3:] if x is not None]
        exponents = exponents or [xp.zeros_like(weights[0])]
        masks = cast[3:] if self.spec.params["zero_masks"] else cast[5:]
        zeros = [x == -math.inf for x in exponents] + [x == 0 for x in masks if x is not None]
        exponent = functools.reduce(operator.add, exponents)
        return exponent, weights, functools.reduce(operator.or_, zeros)

    def rounded(self, x: Array) -> tuple[Array]:
        return (self.xp.astype(x, native_dtype(self.xp, self.spec.results[0].dtype), copy=False),)


class _PlainForm(_Form):
    """A partial result is a sum, and the same sum scaled down so that it cannot overflow."""

    @property
    def headroom(self) -> float:
        return 2.0 ** self.spec.sizes["k"].bit_length()

    def compute(self, operands: Sequence[Array | None]) -> tuple[Array, Array]:
        xp = self.xp
        exponent, weights, zero = self.parts(operands)
        terms = self._weighted(exponent, weights) if weights else xp.exp(exponent)
        terms = xp.where(zero, xp.zeros_like(terms), terms)
        return pairwise_sum(xp, terms, _REDUCED), pairwise_sum(xp, terms / self.headroom, _REDUCED)

    def _weighted(self, exponent: Array, weights: list[Array]) -> Array:
        """exp(exponent) times the weights, with mantissas and powers of two kept apart."""
        xp = self.xp
        top = math.frexp(float(xp.finfo(self.dtype).max))[1] - 2
        # Past this limit no three weights can bring a term back into range.
        clipped = xp.clip(exponent, -6 * top * _LN2, 6 * top * _LN2)
        power = xp.round(clipped / _LN2)
        mantissa = xp.where(exponent == math.inf, exponent, xp.exp(clipped - power * _LN2))
        for weight in weights:
            scale = xp.clip(xp.floor(xp.log2(xp.abs(weight))), -top, top)
            mantissa = mantissa * (weight * 2.0**-scale)
            power = power + scale
        half = xp.clip(xp.floor(power / 2), -top, top)
        return mantissa * 2.0**half * 2.0 ** xp.clip(power - half, -top, top)

    def merge(self, first: tuple[Array, ...], second: tuple[Array, ...]) -> tuple[Array, Array]:
        return first[0] + second[0], first[1] + second[1]

    def finish(self, partial: tuple[Array, Array]) -> tuple[Array]:
        xp, (plain, scaled) = self.xp, partial
        if self.spec.results[0].dtype == "float64":
            plain, scaled = xp.astype(plain, xp.float64), xp.astype(scaled, xp.float64)
        total = xp.where(xp.isfinite(plain), plain, scaled * self.headroom)
        return self.rounded(total if self.spec.params["sign"] > 0 else -total)


class _LogForm(_Form):
    """A partial result is the largest exponent, and the sum of the terms over the largest."""

    def compute(self, operands: Sequence[Array | None]) -> tuple[Array, Array]:
        xp = self.xp
        exponent, _, zero = self.parts(operands)
        exponent = xp.where(zero, xp.full_like(exponent, -math.inf), exponent)
        peak = xp.max(exponent, axis=_REDUCED)
        terms = xp.exp(exponent - xp.expand_dims(self._shift(peak), axis=_REDUCED))
        return peak, pairwise_sum(xp, terms, _REDUCED)

    def merge(self, first: tuple[Array, ...], second: tuple[Array, ...]) -> tuple[Array, Array]:
        peak = self.xp.maximum(first[0], second[0])
        left, right = (s * self.xp.exp(p - self._shift(peak)) for p, s in (first, second))
        return peak, left + right

    def finish(self, partial: tuple[Array, Array]) -> tuple[Array]:
        peak, total = partial
        return self.rounded(self.xp.where(self.xp.isinf(peak), peak, peak + self.xp.log(total)))

    def _shift(self, peak: Array) -> Array:
        return self.xp.where(self.xp.isfinite(peak), peak, self.xp.zeros_like(peak))
