"""Costs whose entries are at hand, through `exp_dot`."""

from __future__ import annotations

import abc
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from xkern._call import Call, Labels, Shape, batch_labels
from xkern._contract import Array
from xkern._dtypes import FLOATS, ITEMSIZE
from xkern._primitives.exp_dot import exp_dot_call
from xkern._transport.context import Context
from xkern._transport.cost import Cost

_HOST_TILE_BYTES = 128 << 20
_DEVICE_TILE_BYTES = 1 << 30
# Arrays of a tile's size that are alive at once.
_COPIES = 3
# The axes of the operands c, C/eps, d, v and C/eps again.
_OPERAND_AXES = (("m",), ("n", "m"), ("n",), ("m", "t"), ("n", "m"), ())


class Matrix(abc.ABC):
    """Products with a matrix that is read in tiles of whole rows, each divided by eps.

    A matrix that is a single tile is divided once for each `eps`, not once for each product.
    """

    context: Context
    _kept: tuple[Array, Array] | None = None

    @property
    @abc.abstractmethod
    def shape(self) -> Shape:
        """(..., n, m)."""

    @abc.abstractmethod
    def rows(self, start: int, stop: int) -> Array:
        """Those rows, in the working type."""

    def log_apply(self, c: Array, eps: Array) -> Array:
        return self._by_rows(eps, -1, lambda rows, tile: self._sum((c, tile), ("n",), log=True))

    def apply(self, d: Array, c: Array, v: Array, eps: Array) -> Array:
        return self._by_rows(
            eps, -2, lambda rows, tile: self._sum((c, tile, d[..., rows], v), ("n", "t"))
        )

    def row_costs(self, d: Array, c: Array, eps: Array) -> Array:
        return eps * self._by_rows(
            eps, -1, lambda rows, tile: self._sum((c, tile, d[..., rows], None, tile), ("n",))
        )

    def windows(self) -> Iterator[slice]:
        """The rows of each tile."""
        context, (*batch, n, m) = self.context, self.shape
        budget = context.options.max_memory
        if budget is None:
            on_host = context.library.device(context.like).kind == "cpu"
            budget = _HOST_TILE_BYTES if on_host else _DEVICE_TILE_BYTES
        row_bytes = math.prod(batch) * m * ITEMSIZE[context.working] * _COPIES
        if context.library.lazy or n * row_bytes <= budget:
            yield slice(0, n)
            return
        height = max(1, budget // row_bytes)
        for start in range(0, n, height):
            yield slice(start, min(start + height, n))

    def _scaled(self, rows: slice, eps: Array) -> Array:
        if self._kept is not None and self._kept[0] is eps:
            return self._kept[1]
        self._kept = None
        tile = self.context.divide(self.rows(rows.start, rows.stop), eps)
        # A traced tile belongs to the loop body that made it.
        if rows.stop - rows.start == self.shape[-2] and self.context.library.concrete(tile):
            self._kept = eps, tile
        return tile

    def _by_rows(self, eps: Array, axis: int, compute: Callable[[slice, Array], Array]) -> Array:
        parts = [compute(rows, self._scaled(rows, eps)) for rows in self.windows()]
        return parts[0] if len(parts) == 1 else self.context.xp.concat(parts, axis=axis)

    def _sum(self, operands: Sequence[Array | None], axes: Labels, log: bool = False) -> Array:
        operands = (*operands, *[None] * (6 - len(operands)))
        ranks = tuple(None if x is None else x.ndim for x in operands)
        return self.context.run(_sum_call(ranks, axes, self.context.working, log), operands)[0]


@functools.cache
def _sum_call(ranks: tuple[int | None, ...], axes: Labels, working: str, log: bool) -> Call:
    leading = [None if r is None else r - len(x) for r, x in zip(ranks, _OPERAND_AXES, strict=True)]
    labels = [
        None if rank is None else (*batch_labels(rank), *own)
        for rank, own in zip(leading, _OPERAND_AXES, strict=True)
    ]
    result = (*batch_labels(max(rank or 0 for rank in leading)), *axes)
    return exp_dot_call(labels, result, working, working, signs=(1, -1, 1), log=log)


class ArrayCost(Matrix, Cost):
    """A cost that is given as an array."""

    prefix = "sinkhorn"
    names = ("cost",)
    axes = (("n", "m"),)
    _mirror: ArrayCost | None = None
    _offset: Array | None = None

    @classmethod
    def check(cls, shapes: Sequence[Shape], settings: Any) -> tuple[int, int]:
        (shape,) = shapes
        if len(shape) < 2:
            raise ValueError(
                f"cost has shape {tuple(shape)}; expected (..., n, m), a PointCloud or a Grid"
            )
        return shape[-2], shape[-1]

    @property
    def shape(self) -> Shape:
        return tuple(self.arrays[0].shape)

    def rows(self, start: int, stop: int) -> Array:
        rows = self.context.cast(self.arrays[0][..., start:stop, :])
        return rows if self._offset is None else rows - self._offset[..., None, None]

    def lowered(self, typical: Array) -> tuple[Cost, Array] | None:
        context, xp, array = self.context, self.context.xp, self.arrays[0]
        if context.library.dtype(array) not in FLOATS or math.prod(typical.shape) == 0:
            return None
        least = context.cast(xp.min(context.library.detach(array), axis=(-2, -1)))
        highest = xp.max(context.where(xp.isfinite(typical), typical, -math.inf))
        helps = xp.isfinite(least) & ((least > 0) | (highest < least / 2))
        other = ArrayCost(context, self.arrays, None)
        other._offset = context.where(helps, least, 0.0)
        return other, other._offset

    def transposed(self) -> Cost:
        other = ArrayCost(self.context, [self.context.xp.matrix_transpose(self.arrays[0])], None)
        other._mirror, other._offset = self, self._offset
        return other

    def from_transposed(self, items: Sequence[Any]) -> Sequence[Any]:
        return [None if x is None else self.context.xp.matrix_transpose(x) for x in items]

    def self_costs(self) -> tuple[Cost, Cost]:
        return self, self

    def is_symmetric(self, eps: Array) -> Array:
        """To within the rounding of distances that were formed by a matrix product.

        That is relative to the largest entry, which may be a mask, so eps bounds it too.
        """
        context, xp = self.context, self.context.xp
        mirror = ArrayCost(context, self.transposed().arrays, None)

        def tiles() -> Iterator[list[Array]]:
            for rows in self.windows():
                yield [cost.rows(rows.start, rows.stop) for cost in (self, mirror)]

        if context.is_cheap_to_read(self.arrays[0]) and all(xp.all(x == y) for x, y in tiles()):
            return True
        least, greatest = self.bounds()
        coarse = context.library.dtype(self.arrays[0]) in ("float16", "bfloat16")
        share, differs = 2**-6 if coarse else 2**-12, False
        slack = share * xp.maximum(xp.abs(least), xp.abs(greatest))
        slack = xp.where(slack > xp.abs(eps) / 32, xp.abs(eps) / 32, slack)[..., None, None]
        for x, y in tiles():
            own = share * xp.minimum(xp.abs(x), xp.abs(y))
            differs = xp.any(xp.abs(x - y) > xp.maximum(slack, own)) | differs
        return xp.logical_not(differs)

    def bounds(self) -> tuple[Array, Array]:
        context, xp = self.context, self.context.xp
        lows, highs = [], []
        for rows in self.windows():
            tile = self.rows(rows.start, rows.stop)
            lows.append(xp.min(tile, axis=(-2, -1)))
            highs.append(xp.max(context.where(tile == math.inf, -math.inf, tile), axis=(-2, -1)))
        least, greatest = functools.reduce(xp.minimum, lows), functools.reduce(xp.maximum, highs)
        usable = least > -math.inf
        least, greatest = (
            context.where(usable, context.finite(x), math.nan) for x in (least, greatest)
        )
        return least, greatest

    def plan(self, d: Array, c: Array, eps: Array) -> Array:
        def part(rows: slice, tile: Array) -> Array:
            operands = (d[..., rows], c, tile)
            labels = [
                (*batch_labels(x.ndim - len(axes)), *axes)
                for x, axes in zip(operands, ("n", "m", "nm"), strict=True)
            ]
            result = (*batch_labels(max(d.ndim - 1, c.ndim - 1, tile.ndim - 2)), "n", "m")
            return self._outer([*labels, None], result, (*operands, None))

        return self._by_rows(eps, -2, part)

    def gradients(
        self, d: Array, c: Array, left: Array, eps: Array, needed: Sequence[bool]
    ) -> Sequence[Array | None]:
        shared = self.shape[0] == 1
        entries: Labels = ("n", "m") if shared else (0, "n", "m")
        left = self.context.xp.broadcast_to(left, tuple(d.shape))

        def part(rows: slice, tile: Array) -> Array:
            operands = d[:, rows], c, tile[0, ...] if shared else tile, left[:, rows]
            return self._outer([(0, "n"), (0, "m"), entries, (0, "n")], entries, operands)

        if not needed[0]:
            return [None]
        gradient = self._by_rows(eps, -2, part)
        return [gradient[None, ...] if shared else gradient]

    def _outer(
        self, labels: Sequence[Labels | None], result: Labels, operands: Sequence[Array | None]
    ) -> Array:
        working = self.context.working
        call = exp_dot_call((*labels, None, None), result, working, working, signs=(1, 1, -1))
        return self.context.run(call, (*operands, None, None))[0]

    def _scaled(self, rows: slice, eps: Array) -> Array:
        if self._mirror is None or rows.stop - rows.start != self.shape[-2]:
            return super()._scaled(rows, eps)
        whole = self._mirror._scaled(slice(0, self.shape[-1]), eps)
        return self.context.xp.matrix_transpose(whole)
