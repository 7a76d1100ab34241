"""Squared distances on a regular grid, whose kernel is a product of one kernel for each axis."""

from __future__ import annotations

import math
import numbers
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from xkern._call import Shape
from xkern._contract import Array
from xkern._transport.context import Context
from xkern._transport.cost import Cost, Geometry
from xkern._transport.dense import Matrix


@dataclass(frozen=True)
class Grid(Geometry):
    """Squared distances between the points of a regular grid, such as an image's pixels.

    Axis i has the points `linspace(0, 1, shape[i])`, or points `spacing` apart: one number, or one
    for each axis. Histograms are flattened in C order. The matrix is never formed, and an
    iteration takes `prod(shape) · sum(shape)` steps.
    """

    __module__ = "xkern"

    shape: int | Sequence[int]
    spacing: float | Sequence[float] | None = None

    def __post_init__(self) -> None:
        self._parts()

    def _parts(self) -> tuple[type[Cost], Sequence[Any], Hashable]:
        shape = _items("shape", self.shape, (int, numbers.Integral), "integer")
        if self.spacing is None:
            spacing = [1 / max(n - 1, 1) for n in shape]
        else:
            spacing = _items("spacing", self.spacing, (float, numbers.Real), "number")
        if len(spacing) not in (1, len(shape)):
            raise ValueError(
                f"spacing has {len(spacing)} entries but shape has {len(shape)}; give one number, "
                "or one for each axis"
            )
        steps = spacing * len(shape) if len(spacing) == 1 else spacing
        return GridCost, (), tuple((int(n), float(steps[at])) for at, n in enumerate(shape))


def _items(name: str, value: Any, kind: type | tuple[type, ...], noun: str) -> list[Any]:
    plain = value.tolist() if hasattr(value, "tolist") else value
    items = list(plain) if hasattr(plain, "__len__") else [plain]
    expected = f"expected a positive {noun}, or one for each axis"
    if not all(isinstance(item, kind) for item in items):
        raise TypeError(f"{name} is {value!r}; {expected}")
    if not items or not all(0 < item < math.inf for item in items):
        raise ValueError(f"{name} is {value!r}; {expected}")
    return items


class _Axis(Matrix):
    """The squared distances along one axis."""

    def __init__(self, context: Context, length: int, spacing: float) -> None:
        self.context, self.length, self.spacing = context, length, spacing

    @property
    def shape(self) -> Shape:
        return self.length, self.length

    def rows(self, start: int, stop: int) -> Array:
        # Counted on the device, so that a graph can capture it.
        index = self.context.xp.cumulative_sum(self.context.full((self.length,), 1.0))
        return (index[start:stop, None] - index) ** 2 * self.spacing**2


class GridCost(Cost):
    """Each pass sums over the first axis of the grid and leaves the result as its last.

    A product carries the logarithm of the sum so far, and the values averaged over its terms.
    """

    prefix = "grid"

    def __init__(self, context: Context, arrays: Sequence[Array], settings: Any) -> None:
        super().__init__(context, arrays, settings)
        distinct = {axis: _Axis(context, *axis) for axis in settings}
        self._axes = [distinct[axis] for axis in settings]
        self._size = math.prod(length for length, _ in settings)

    @classmethod
    def check(cls, shapes: Sequence[Shape], settings: Any) -> tuple[int, int]:
        size = math.prod(length for length, _ in settings)
        return size, size

    def transposed(self) -> Cost:
        return self

    def self_costs(self) -> tuple[Cost, Cost]:
        return self, self

    def bounds(self) -> tuple[Array, Array]:
        greatest = sum(((length - 1) * spacing) ** 2 for length, spacing in self.settings)
        return self.context.full((), 0.0), self.context.full((), greatest)

    def log_apply(self, c: Array, eps: Array) -> Array:
        for axis in self._axes:
            c = self._flat(axis.log_apply(self._lines(c, axis), eps))
        return c

    def apply(self, d: Array, c: Array, v: Array, eps: Array) -> Array:
        xp = self.context.xp
        c, v = xp.broadcast_arrays(c[..., None, :], xp.matrix_transpose(v))
        return xp.matrix_transpose(self._carry(d[..., None, :], c, v, eps, with_costs=False))

    def row_costs(self, d: Array, c: Array, eps: Array) -> Array:
        return self._carry(d, c, None, eps, with_costs=True)

    def plan(self, d: Array, c: Array, eps: Array) -> Array:
        xp, cost = self.context.xp, self.context.full((1, 1), 0.0)
        for axis in self._axes:
            cost = cost[:, None, :, None] + axis.rows(0, axis.length)[None, :, None, :]
            cost = xp.reshape(cost, (cost.shape[0] * axis.length,) * 2)
        d, c = d[..., None], c[..., None, :]
        masked = (d == -math.inf) | (c == -math.inf)
        return xp.exp(self.context.where(masked, -math.inf, d - cost / eps + c))

    def gradients(
        self, d: Array, c: Array, left: Array, eps: Array, needed: Sequence[bool]
    ) -> Sequence[Array | None]:
        return []

    def _carry(self, d: Array, c: Array, v: Array | None, eps: Array, with_costs: bool) -> Array:
        *inner, last = self._axes
        for axis in inner:
            lines = self._lines(c, axis)
            sums = axis.log_apply(lines, eps)
            v = self._pass(axis, -self.context.finite(sums), lines, v, eps, with_costs)
            c = self._flat(sums)
        d = self.context.xp.reshape(d, (*d.shape[:-1], self._size // last.length, last.length))
        return self._pass(last, d, self._lines(c, last), v, eps, with_costs)

    def _pass(
        self, axis: _Axis, d: Array, c: Array, v: Array | None, eps: Array, with_costs: bool
    ) -> Array:
        if v is None:
            return self._flat(axis.row_costs(d, c, eps))
        total = axis.apply(d, c, self._lines(v, axis)[..., None], eps)[..., 0]
        return self._flat(total + axis.row_costs(d, c, eps) if with_costs else total)

    def _lines(self, x: Array, axis: _Axis) -> Array:
        """A view of `x` whose last axis runs along `axis`, which is now the grid's first."""
        xp = self.context.xp
        shape = (*x.shape[:-1], axis.length, self._size // axis.length)
        return xp.matrix_transpose(xp.reshape(x, shape))

    def _flat(self, x: Array) -> Array:
        return self.context.xp.reshape(x, (*x.shape[:-2], self._size))
