"""Costs between two sets of points, through the pair primitives."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from xkern._call import Call, Labels, Shape, batch_labels
from xkern._contract import Array
from xkern._dispatch import least_budget
from xkern._primitives.pairs import Profile, gradient_call, matmul_call, matrix_call, moment_call
from xkern._transport.context import Context
from xkern._transport.cost import Cost, Geometry

_METRICS = ("sqeuclidean", "euclidean", "cosine")
_AXES = (("i", "k"), ("j", "k"), ("j",), ("i",))


@dataclass(eq=False)
class PointCloud(Geometry):
    """The cost from the points `x`, (..., n, d), to the points `y`, (..., m, d).

    `metric` is "sqeuclidean" for `‖x − y‖²`, "euclidean" for `‖x − y‖`, or "cosine" for `1 − cos`,
    under which a zero vector is at 1 from every other vector. At most one tile of the matrix is
    formed, so memory is O((n + m)·d).
    """

    __module__ = "xkern"

    x: Any
    y: Any
    metric: str = "sqeuclidean"

    def __post_init__(self) -> None:
        if self.metric not in _METRICS:
            raise ValueError(
                f'metric is {self.metric!r}; expected "sqeuclidean", "euclidean" or "cosine": for '
                "another cost, pass its matrix"
            )
        if self.x is None or self.y is None:
            raise TypeError("x or y is None; expected points of shape (..., n, d) and (..., m, d)")

    def _parts(self) -> tuple[type[Cost], Sequence[Any], Hashable]:
        return PointCloudCost, (self.x, self.y), self.metric


class PointCloudCost(Cost):
    """`exp(−C/eps)` is a Gaussian or a Laplacian kernel, on the unit sphere for the cosine."""

    prefix = "point_cloud"
    names = ("x", "y")
    axes = (("n", "k"), ("m", "k"))
    exact = False

    def __init__(self, context: Context, arrays: Sequence[Array], settings: Any) -> None:
        super().__init__(context, arrays, settings)
        self.profile = "laplacian" if settings == "euclidean" else "gaussian"
        self.points = tuple(map(self._on_sphere, arrays)) if settings == "cosine" else self.arrays

    @classmethod
    def check(cls, shapes: Sequence[Shape], settings: Any) -> tuple[int, int]:
        for name, count, shape in zip(cls.names, "nm", shapes, strict=True):
            if len(shape) < 2 or shape[-1] == 0:
                raise ValueError(
                    f"{name} has shape {tuple(shape)}; expected (..., {count}, d) with d ≥ 1: use "
                    f"{name}[:, None] for points on a line"
                )
        (*_, n, d), (*_, m, other) = shapes
        if d != other:
            raise ValueError(
                f"y has {other} features but x has {d}; x is (..., n, d) and y is (..., m, d)"
            )
        return n, m

    def transposed(self) -> Cost:
        return self._between(1, 0)

    def self_costs(self) -> tuple[Cost, Cost]:
        return self._between(0, 0), self._between(1, 1)

    def bounds(self) -> tuple[Array, Array]:
        """From a ball around each set."""
        xp, centres, radii = self.context.xp, [], 0
        for points in map(self.context.cast, self.points):
            centre = xp.mean(points, axis=-2, keepdims=True)
            radii = radii + xp.max(xp.linalg.vector_norm(points - centre, axis=-1), axis=-1)
            centres.append(centre[..., 0, :])
        apart = xp.linalg.vector_norm(centres[0] - centres[1], axis=-1)
        least, greatest = xp.clip(apart - radii, 0, None), apart + radii
        if self.settings == "cosine":
            return least**2 / 2, xp.clip(greatest**2 / 2, None, 2)
        return (least, greatest) if self.settings == "euclidean" else (least**2, greatest**2)

    def log_apply(self, c: Array, eps: Array) -> Array:
        return self._product(self.profile, None, c, None, eps)

    def apply(self, d: Array, c: Array, v: Array, eps: Array) -> Array:
        return self._product(self.profile, d, c, v, eps)

    def row_costs(self, d: Array, c: Array, eps: Array) -> Array:
        return self._product(f"{self.profile}_cost", d, c, eps, eps)

    def plan(self, d: Array, c: Array, eps: Array) -> Array:
        operands, labels, batch = self._common(d, c, eps)
        types = (self.context.working,) * 2
        call = matrix_call(Profile(self.profile), labels, (*batch, "i", "j"), *types)
        return self.context.run(call, operands)[0]

    def gradients(
        self, d: Array, c: Array, left: Array, eps: Array, needed: Sequence[bool]
    ) -> Sequence[Array | None]:
        context, one = self.context, self.context.full((1, 1), 1.0)
        sides = (self, (d, c, one, left)), (self._between(1, 0), (c, d, left, one))
        # A streamed `pair_gradient` could cut neither side.
        if all(needed) and not context.options.device:
            moments = self._moments(gradient_call, *sides[0][1], eps)[:2]
        else:
            moments = [
                cost._moments(moment_call, *operands, eps)[0] if need else None
                for (cost, operands), need in zip(sides, needed, strict=True)
            ]
        return [
            None if moment is None else cost._gradient_in_sources(moment, eps)
            for (cost, _), moment in zip(sides, moments, strict=True)
        ]

    def targets(self) -> Array:
        return self.arrays[1]

    def with_sources(self, x: Array) -> Cost:
        return PointCloudCost(self.context, (x, self.arrays[1]), self.settings)

    def least_budget(self, eps: Array) -> int:
        """The smallest `max_memory` under which `log_apply` would run."""
        context, offsets = self.context, self.context.full(self.points[1].shape[:-1], 0.0)
        operands, labels, batch = self._common(None, offsets, eps)
        types = (context.working,) * 2
        call = matmul_call(Profile(self.profile), (*labels, None), (*batch, "i"), *types)
        return least_budget(call, [*operands, None], context.options)

    def _between(self, sources: int, targets: int) -> PointCloudCost:
        other = copy.copy(self)
        other.arrays = self.arrays[sources], self.arrays[targets]
        other.points = self.points[sources], self.points[targets]
        return other

    def _sigma(self, eps: Array) -> Array:
        if self.settings == "euclidean":
            return eps
        return self.context.xp.sqrt(eps if self.settings == "cosine" else eps / 2)

    def _common(
        self, d: Array | None, c: Array, eps: Array, rank: int = 0
    ) -> tuple[list[Array | None], list[Labels | None], Labels]:
        """The first seven operands, their labels, and those of a batch of at least `rank` axes."""
        labels: list[Labels | None] = []
        for array, axes in zip((*self.points, c, d), _AXES, strict=True):
            labels.append(None if array is None else (*batch_labels(array.ndim - len(axes)), *axes))
            rank = rank if array is None else max(rank, array.ndim - len(axes))
        labels[2:2] = (), None, None
        return [*self.points, self._sigma(eps), None, None, c, d], labels, batch_labels(rank)

    def _product(
        self, profile: str, d: Array | None, c: Array, v: Array | None, eps: Array
    ) -> Array:
        """`v` is (..., m, k), a number, or None for the log form."""
        columns = ("columns",) if v is not None and v.ndim else ()
        rank = v.ndim - 2 if v is not None and columns else 0
        operands, labels, batch = self._common(d, c, eps, rank)
        own = (*batch_labels(rank), "j", *columns) if columns else None if v is None else ()
        types = (self.context.working,) * 2
        call = matmul_call(Profile(profile), (*labels, own), (*batch, "i", *columns), *types)
        return self.context.run(call, [*operands, v])[0]

    def _moments(
        self, make_call: Callable[..., Call], d: Array, c: Array, v: Array, g: Array, eps: Array
    ) -> Sequence[Array]:
        """With the weights `g_i v_j P_ij`."""
        operands, labels, batch = self._common(d, c, eps)
        weights = (0, "j"), (0, "i"), None
        call = make_call(Profile(self.profile), (*labels, *weights), batch, self.context.working)
        return self.context.run(call, [*operands, v, g, None])

    def _gradient_in_sources(self, moment: Array, eps: Array) -> Array:
        """`Σ_j g_i v_j P_ij · ∂C_ij/∂x_i`, from their moment."""
        context, xp = self.context, self.context.xp
        if self.settings == "euclidean":
            return -2 * moment
        if self.settings == "sqeuclidean":
            return -4 * self._sigma(eps) * moment
        unit, along = self.points[0][..., :-1], -2 * self._sigma(eps) * moment[..., :-1]
        tangent = along - unit * xp.sum(unit * along, axis=-1, keepdims=True)
        length = xp.sum(unit * context.cast(self.arrays[0]), axis=-1, keepdims=True)
        return tangent / context.where(length == 0, math.inf, length)

    def _on_sphere(self, x: Array) -> Array:
        """Unit vectors with one more feature, along which zero vectors point."""
        context, xp = self.context, self.context.xp
        x = context.cast(x)
        # Dividing by the largest entry first keeps the squares within range.
        largest = context.library.detach(xp.max(xp.abs(x), axis=-1, keepdims=True))
        zero = largest == 0
        x = xp.concat([x / context.where(zero, math.inf, largest), context.cast(zero)], axis=-1)
        return x / xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True))
