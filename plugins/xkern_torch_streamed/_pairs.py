"""The pair primitives in torch.

Arithmetic is float64 where the device has it, which TF32 settings do not touch. With many
features, the CPU takes s from a matrix product and repairs the pairs that cancel. Finding those
reads values, which would make the host wait for a GPU, so other devices always take differences.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xkern.plugin import ArrayPlan, Decline, Spec, TileKernel
from xkern_torch_streamed._pair_profiles import Profile, is_arithmetic
from xkern_torch_streamed._tiles import plan_tiles

Operands = Sequence[Tensor | None]

_FEW_FEATURES = 8
_ALLOCATION_UNIT = 512
_TEMPORARIES = 14
# A product's running sum of this many float64 terms stays well within the bound.
_RUN = 64


def plan(spec: Spec) -> ArrayPlan | Decline:
    function = spec.params["function"]
    if function and spec.device.kind != "cpu" and not is_arithmetic(function):
        return Decline("off the CPU, it takes a kernel's function only if that is plain arithmetic")
    return plan_tiles(spec, lambda spec: _Pairs(spec).kernel())


class _Points(NamedTuple):
    x: Tensor
    y: Tensor
    sigma: Tensor

    def differences(self) -> Tensor:
        return (self.x[:, :, None] - self.y[:, None]).div_(self.sigma[:, None])


class _Expansion(NamedTuple):
    """Centred and scaled points, and the indices (g, i, j) of the pairs that they do not serve."""

    x: Tensor
    y: Tensor
    repaired: tuple[Tensor, ...]


class _Pairs:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.dot = spec, spec.params["form"] == "dot"
        self.dtype = torch.float32 if spec.device.kind == "mps" else torch.float64
        self.spare_digits = self.dtype == torch.float64 and spec.working == "float32"
        self.largest = 2.0**1000 if self.dtype == torch.float64 else 2.0**120
        self.profile = Profile(spec.params, on_host=spec.device.kind == "cpu")
        self.expands = (
            not self.dot
            and spec.device.kind == "cpu"
            and spec.sizes["k"] > _FEW_FEATURES
            # A moment adds repaired pairs one after another, which needs digits to spare.
            and (
                spec.primitive != "pair_moment" or (self.spare_digits and spec.params["power"] == 1)
            )
            # A product does not give the pairs (i, j) and (j, i) the same bits.
            and not spec.params.get("symmetric")
        )
        self.by_terms = not self.expands and (not self.dot or spec.params.get("symmetric", False))

    def kernel(self) -> TileKernel:
        if self.spec.primitive == "pair_matrix":
            return TileKernel(lambda x: [self.values(x)], self.tile_bytes, None, self.finish)
        if self.spec.primitive == "pair_moment":
            return TileKernel(self.moment, self.tile_bytes, _add, self.finish)
        if self.spec.params["log"]:
            return TileKernel(self.log_sum, self.tile_bytes, _add_logarithms, self.finish)
        return TileKernel(self.matmul, self.tile_bytes, _add, self.finish)

    def tile_bytes(self, tile: Mapping[str, int]) -> int:
        g, i, j, k, t = (tile.get(axis, 0) for axis in "gijkt")
        per_pair = _TEMPORARIES + 3 * k * self.by_terms + 2 * (k + t) // _RUN
        per_pair += k // _feature_run(k) * (self.expands and not self.spare_digits)
        elements = g * (i * j * per_pair + 8 * (i + j) * (k + t + 1))
        rounding = 0 if self.spec.device.kind == "cpu" else 4 * _TEMPORARIES * _ALLOCATION_UNIT
        return self.dtype.itemsize * elements + rounding

    def finish(self, sums: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(sums, self.spec.results, strict=True)
        return [x.to(getattr(torch, layout.dtype)) for x, layout in pairs]

    def read(self, x: Tensor | None) -> Tensor:
        assert x is not None
        return x.detach().to(getattr(torch, self.spec.working)).to(self.dtype)

    def points(self, operands: Operands) -> _Points:
        """X, Y and sigma, with the tile's full length on every axis."""
        lengths: dict[str, int] = {}
        for operand, axes in zip(operands, self.spec.operand_axes, strict=True):
            for axis, length in zip(axes, () if operand is None else operand.shape, strict=False):
                lengths[axis] = max(length, lengths.get(axis, 1))
        g, i, j, k = (lengths[axis] for axis in "gijk")
        x, y = map(self.read, operands[:2])
        sigma = x.new_ones(1, 1) if self.dot else self.read(operands[2])
        return _Points(x.expand(g, i, k), y.expand(g, j, k), sigma[:, None].expand(g, 1, k))

    def offsets(self, operands: Operands) -> Any:
        c, d = operands[5:7]
        offset = 0.0 if c is None else self.read(c)[:, None, :]
        return offset if d is None else offset + self.read(d)[:, :, None]

    def scores(self, operands: Operands, points: _Points) -> tuple[Tensor, _Expansion | None]:
        if self.dot:
            gamma, beta = (self.read(z)[:, None, None] for z in operands[3:5])
            x, y, _ = points
            dot = self.over_features(x[:, :, None] * y[:, None]) if self.by_terms else x @ y.mT
            return dot.mul_(gamma).add_(beta), None
        s, expansion = self.expand(points) if self.expands else (None, None)
        s = self.over_features(points.differences().square_()) if s is None else s
        return s.clamp_(max=self.largest), expansion

    def over_features(self, terms: Tensor) -> Tensor:
        """Torch's own sum may add the terms of (i, j) and of (j, i) in different orders."""
        while self.spec.params.get("symmetric") and (length := terms.shape[3]) > 1:
            kept = (length + 1) // 2
            terms[..., : length - kept] += terms[..., kept:]
            terms = terms[..., :kept]
        return terms.sum(3)

    def expand(self, points: _Points) -> tuple[Tensor, _Expansion]:
        centre = points.y.where(points.y.isfinite(), math.nan).nanmean(1, True).nan_to_num_(0, 0, 0)
        x, y = ((z - centre) / points.sigma for z in points[:2])
        both = x.square().sum(2)[:, :, None] + y.square().sum(2)[:, None]
        s = torch.add(both, self.product(x, y.mT, _feature_run(x.shape[2])), alpha=-2)
        kept = (both < s * (2.0**20 if self.spare_digits else 2)) & (both < self.largest)
        repaired = (~kept).nonzero(as_tuple=True)
        for part, delta in self.repairs(points, repaired):
            s[part] = delta.square_().sum(1)
        return s, _Expansion(x.nan_to_num_(0, 0, 0), y.nan_to_num_(0, 0, 0), repaired)

    def repairs(
        self, points: _Points, pairs: tuple[Tensor, ...]
    ) -> Iterator[tuple[tuple[Tensor, ...], Tensor]]:
        """Some of `pairs` at a time, with their differences, in no more memory than s takes."""
        x, y, sigma = points
        step = 1 + len(x) * x.shape[1] * y.shape[1] // x.shape[2]
        for g, i, j in zip(*(index.split(step) for index in pairs), strict=True):
            yield (g, i, j), (x[g, i] - y[g, j]).div_(sigma[g, 0])

    def product(self, a: Tensor, b: Tensor, run: int = _RUN) -> Tensor:
        """`a @ b`, where either may have length 1 along the sum."""
        length = max(a.shape[2], b.shape[1])
        a, b = a.expand(-1, -1, length), b.expand(-1, length, -1)
        if self.spare_digits or length <= run:
            return a @ b
        whole = length - length % run
        left = a[:, :, :whole].unflatten(2, (-1, run)).transpose(1, 2)
        runs = left @ b[:, :whole].unflatten(1, (-1, run))
        return runs.sum(1) + a[:, :, whole:] @ b[:, whole:]

    def values(self, operands: Operands) -> Tensor:
        s, _ = self.scores(operands, self.points(operands))
        return self.profile.value(s, self.offsets(operands))

    def matmul(self, operands: Operands) -> list[Tensor]:
        return [self.product(self.values(operands), self.read(operands[7]))]

    def log_sum(self, operands: Operands) -> list[Tensor]:
        s, _ = self.scores(operands, self.points(operands))
        return [(self.offsets(operands) - self.profile.decay(s)).logsumexp(2, keepdim=True)]

    def moment(self, operands: Operands) -> list[Tensor]:
        points, (v, g, given) = self.points(operands), operands[7:]
        s, expansion = self.scores(operands, points)
        w = self.product(self.read(g), self.read(v).mT) if given is None else self.read(given)
        w = w * self.profile.slope(s, self.offsets(operands))
        if self.dot:
            return [self.product(w, points.y), w.sum(2)]
        second = (w.masked_fill_(s < torch.finfo(self.dtype).tiny, 0) * s).sum(2)
        limit = math.sqrt(self.largest)
        if expansion is None:
            delta = points.differences().clamp_(-limit, limit).pow_(self.spec.params["power"])
            return [(w[..., None] * delta).sum(2), second]
        first = w.new_zeros(expansion.x.shape)
        for part, delta in self.repairs(points, expansion.repaired):
            terms = delta.clamp_(-limit, limit).mul_(w[part][:, None])
            first.flatten(0, 1).index_add_(0, part[0] * first.shape[1] + part[1], terms)
            w[part] = 0
        first += expansion.x * w.sum(2, keepdim=True) - self.product(w, expansion.y)
        return [first, second]


def _feature_run(features: int) -> int:
    """So many terms of an expanded distance stay within the bound, however they round."""
    return max(math.isqrt(2 * features), 12)


def _add(first: Sequence[Tensor], second: Sequence[Tensor]) -> list[Tensor]:
    return [a + b for a, b in zip(first, second, strict=True)]


def _add_logarithms(first: Sequence[Tensor], second: Sequence[Tensor]) -> list[Tensor]:
    return [torch.logaddexp(first[0], second[0])]
