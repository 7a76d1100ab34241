"""The pair primitives in the array API: explicit differences, laid out as (g, i, j, k)."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from xkern._contract import Array, Spec, TileKernel
from xkern._dtypes import ITEMSIZE
from xkern._errors import BackendError
from xkern._primitives.array_math import native_dtype, pairwise_sum

Operands = Sequence[Array | None]

_J = 2
_LARGEST_S = {"float32": 2.0**120, "float64": 2.0**1000}
_RATES = {"laplacian": 1.0, "laplacian_cost": 1.0, "matern32": 3**0.5, "matern52": 5**0.5}


def matrix(xp: Any, spec: Spec) -> TileKernel:
    pairs = _Pairs(xp, spec)

    def compute(operands: Operands) -> tuple[Array]:
        return (pairs.value(pairs.measure(operands)),)

    return TileKernel(compute, pairs.tile_bytes, None, pairs.rounded)


def matmul(xp: Any, spec: Spec) -> TileKernel:
    pairs = _Pairs(xp, spec)
    if spec.params["log"]:
        return _log_form(pairs)

    def compute(operands: Operands) -> tuple[Array]:
        values = pairs.value(pairs.measure(operands))
        terms = values[..., None] * pairs.cast(operands[7])[:, None, :, :]
        return (pairwise_sum(xp, terms, _J),)

    return TileKernel(compute, pairs.tile_bytes, _add, pairs.rounded)


def moment(xp: Any, spec: Spec) -> TileKernel:
    pairs = _Pairs(xp, spec)

    def compute(operands: Operands) -> tuple[Array, Array]:
        tile = pairs.measure(operands)
        v, g, w = map(pairs.cast, operands[7:])
        if w is None:
            w = pairwise_sum(xp, g[:, :, None, :] * v[:, None, :, :], 3)
        w = w * pairs.slope(tile)
        if pairs.distance:
            w = xp.where(tile.s < xp.finfo(pairs.dtype).smallest_normal, xp.zeros_like(w), w)
        terms = w[..., None] * tile.delta
        if spec.params["power"] == 2:
            terms = terms * tile.delta
        return pairwise_sum(xp, terms, _J), pairwise_sum(
            xp, w * tile.s if pairs.distance else w, _J
        )

    return TileKernel(compute, pairs.tile_bytes, _add, pairs.rounded)


def _add(first: Sequence[Array], second: Sequence[Array]) -> list[Array]:
    return [a + b for a, b in zip(first, second, strict=True)]


def _log_form(pairs: _Pairs) -> TileKernel:
    """A partial result is the largest exponent, and the sum of the terms over the largest."""
    xp = pairs.xp

    def shift(peak: Array) -> Array:
        return xp.where(xp.isfinite(peak), peak, xp.zeros_like(peak))

    def compute(operands: Operands) -> tuple[Array, Array]:
        exponent = pairs.exponent(pairs.measure(operands))
        peak = xp.max(exponent, axis=_J, keepdims=True)
        return peak, pairwise_sum(xp, xp.exp(exponent - shift(peak)), _J)[..., None]

    def merge(first: Sequence[Array], second: Sequence[Array]) -> tuple[Array, Array]:
        peak = xp.maximum(first[0], second[0])
        left, right = (total * xp.exp(top - shift(peak)) for top, total in (first, second))
        return peak, left + right

    def finish(partial: Sequence[Array]) -> list[Array]:
        return pairs.rounded([shift(partial[0]) + xp.log(partial[1])])

    return TileKernel(compute, pairs.tile_bytes, merge, finish)


class _Tile(NamedTuple):
    delta: Array
    s: Array
    offsets: list[Array]


class _Pairs:
    def __init__(self, xp: Any, spec: Spec) -> None:
        self.xp, self.spec = xp, spec
        self.dtype = getattr(xp, spec.working)
        self.profile = spec.params["profile"]
        self.distance = spec.params["form"] == "distance"
        if self.profile == "user" and (spec.device.kind != "cpu" or spec.namespace == "jax"):
            raise BackendError(
                "the reference calls a kernel's function from Python, which it cannot do for GPU "
                "or JAX arrays; leave out backend=, so that one which compiles it is chosen"
            )

    def tile_bytes(self, tile: Mapping[str, int]) -> int:
        per_pair = 16 + 5 * (tile["k"] + tile.get("t", 0)) + 32 * (self.profile == "user")
        return tile["g"] * tile["i"] * tile["j"] * per_pair * ITEMSIZE[self.spec.working]

    def cast(self, x: Array | None) -> Any:
        return None if x is None else self.xp.astype(x, self.dtype, copy=False)

    def rounded(self, results: Sequence[Array]) -> list[Array]:
        return [
            self.xp.astype(x, native_dtype(self.xp, layout.dtype), copy=False)
            for x, layout in zip(results, self.spec.results, strict=True)
        ]

    def measure(self, operands: Operands) -> _Tile:
        xp = self.xp
        x, y, sigma, gamma, beta, c, d = map(self.cast, operands[:7])
        x, y = x[:, :, None, :], y[:, None, :, :]
        last = 1 if self.spec.params.get("symmetric") else 8
        if not self.distance:
            s = gamma[:, None, None] * pairwise_sum(xp, x * y, 3, last) + beta[:, None, None]
            return _Tile(xp.broadcast_arrays(x, y)[1], s, [])
        largest = _LARGEST_S[self.spec.working]
        if self.profile == "user":
            # The function need not have decayed by then.
            largest = float(xp.finfo(self.dtype).max)
        delta = xp.clip((x - y) / sigma[:, None, None, :], -math.sqrt(largest), math.sqrt(largest))
        s = xp.clip(pairwise_sum(xp, delta * delta, 3, last), None, largest)
        offsets = [] if c is None else [c[:, None, :]]
        return _Tile(delta, s, offsets + ([] if d is None else [d[:, :, None]]))

    def exponent(self, tile: _Tile) -> Array:
        return sum(tile.offsets) - self._decay(tile.s)

    def value(self, tile: _Tile) -> Array:
        xp, s = self.xp, tile.s
        if self.profile == "user":
            return self._user(s)
        if not self.distance:
            return xp.tanh(s) if self.profile == "tanh" else _power(s, self.spec.params["degree"])
        exponential, u = xp.exp(self.exponent(tile)), self._decay(s)
        if self.profile == "matern32":
            return (1 + u) * exponential
        if self.profile == "matern52":
            return (1 + u + s * (5 / 3)) * exponential
        return u * exponential if self.profile.endswith("_cost") else exponential

    def slope(self, tile: _Tile) -> Array:
        xp, s = self.xp, tile.s
        if self.profile == "user":
            return self._user(s)
        if self.profile == "tanh":
            # 1 − tanh² would cancel where the kernel saturates.
            decayed = xp.exp(-2 * xp.abs(s))
            return 4 * decayed / (1 + decayed) ** 2
        if self.profile == "polynomial":
            degree = self.spec.params["degree"]
            return degree * _power(s, degree - 1) if degree > 1 else xp.ones_like(s)
        exponential, u = xp.exp(self.exponent(tile)), self._decay(s)
        if self.profile == "matern32":
            return -1.5 * exponential
        if self.profile == "matern52":
            return (1 + u) * exponential * (-5 / 6)
        of_decay = (1 - u) * exponential if self.profile.endswith("_cost") else -exponential
        return of_decay / (2 * u if self.profile in _RATES else 2)

    def _decay(self, s: Array) -> Array:
        """What the profile's exponential takes, negated."""
        return _RATES[self.profile] * self.xp.sqrt(s) if self.profile in _RATES else s / 2

    def _user(self, s: Array) -> Array:
        host = np.from_dlpack(s.detach() if self.spec.namespace == "torch" else s)
        values = np.fromiter(map(self.spec.params["function"], host.flat), host.dtype, host.size)
        return self.xp.asarray(values.reshape(host.shape))


def _power(s: Array, degree: int) -> Array:
    """By squaring, since `pow` may round equal numbers differently at different positions."""
    if degree == 1:
        return s
    even = _power(s * s, degree // 2)
    return even * s if degree % 2 else even
