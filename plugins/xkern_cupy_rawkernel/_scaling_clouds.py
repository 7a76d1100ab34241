"""The products of `scalings.cuh` between point clouds."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

from xkern.plugin import ITEMSIZE, Decline, FrozenMap, Layout, Spec
from xkern_cupy_rawkernel import _pair_plan
from xkern_cupy_rawkernel import _sinkhorn_clouds as clouds
from xkern_cupy_rawkernel._patches import THREADS, Operand
from xkern_cupy_rawkernel._rounding import ceil_div, round_up
from xkern_cupy_rawkernel._runtime import Gpu, Launch
from xkern_cupy_rawkernel._scaling_sums import (
    LAUNCH,
    ArraySums,
    Places,
    Product,
    Sums,
    has_products,
)

# The pair primitives' launches, and the cycles of a term: its own, and those for each feature.
_PAIR_LAUNCHES = 5
_PAIR_TERM = {"float32": (0.08, 0.003), "float64": (0.6, 0.02)}


class TileSums(ArraySums):
    """The costs are formed first."""

    description = f"one tile of costs, then {ArraySums.description}"

    def __init__(self, gpu: Gpu, spec: Spec) -> None:
        super().__init__(gpu, spec, clouds.tile_layout(spec, spec.sizes["g"]))
        self.scratch_bytes = clouds.tile_bytes(spec, self.groups)
        self.cycles += clouds.forming_cycles(spec)

    def address(self, at: Places) -> int:
        return at.scratch

    def bind_preparation(self) -> Callable[[Places], object]:
        fill = clouds.bind_costs(self.spec, self.groups)
        return lambda at: fill(at.stream, *at.operands[:2], at.eps, at.scratch)


class CloudSums(Sums):
    """The log form of `pair_matmul`, which holds at any eps."""

    logarithms = True

    def __init__(self, gpu: Gpu, spec: Spec) -> None:
        super().__init__(gpu, spec)
        self.power = 1 if spec.params["settings"] == "euclidean" else 2
        own, each = _PAIR_TERM[spec.working]
        terms = self.groups * self.images * math.prod(self.sizes)
        work = terms * (own + each * spec.sizes["k"]) / gpu.multiprocessors
        self.cycles = _PAIR_LAUNCHES * LAUNCH + work
        self._points = [x for x in spec.operands[:2] if x]
        # For the cosine, the offsets in scratch of both sets of points on the sphere.
        self._copies: list[int] = []
        self._taken = 0
        for side in (0, 1) if spec.params["settings"] == "cosine" else ():
            shape = (self._sets(side), self.sizes[side], spec.sizes["k"] + 1)
            self._points[side] = self._dense(*shape)
            self._copies.append(self._taken)
            self._taken += round_up(math.prod(shape) * ITEMSIZE[spec.working], 256)
        self.scratch_bytes = self._taken

    @staticmethod
    def serves(spec: Spec) -> bool:
        """Each histogram is a problem to the pair primitives, whose batch has one stride."""
        return clouds.share_a_cost(spec) or spec.sizes.get("h", 1) == 1

    def bind(self, budget: int | None) -> Sequence[Product] | Decline:
        plans, left = [], None if budget is None else budget - self._taken
        for side in (0, 1):
            if isinstance(plan := _pair_plan.plan(self._pair_spec(side, left)), Decline):
                return Decline(plan.reason)
            plans.append(plan)
        self.scratch_bytes = self._taken + max(plan.scratch_bytes for plan in plans)
        self.description = f"kernel products by {plans[0].description}"

        def product(side: int) -> Product:
            run = plans[side].run

            def enqueue(at: Places, factors: int, sums: int) -> None:
                points = self._addresses(at)
                operands = points[side], points[1 - side], at.sigma, 0, 0, factors, 0, 0
                run((*operands, sums), at.scratch + self._taken, at.stream)

            return enqueue

        return product(0), product(1)

    def bind_preparation(self) -> Callable[[Places], object]:
        launches = [self._bind_sphere(side) for side in range(len(self._copies))]

        def prepare(at: Places) -> None:
            for launch, source, offset in zip(launches, at.operands, self._copies, strict=False):
                launch(at.stream, source, at.scratch + offset)

        return prepare

    def bind_survey(self, limit: float) -> Callable[[Places, int], object]:
        survey = self._survey(3 - self.power, limit, self._points)
        return lambda at, share: survey(at.stream, *self._addresses(at), at.eps, share)

    def _sets(self, side: int) -> int:
        return self.groups if Operand(self.spec.operands[side]).strides[0] else 1

    def _addresses(self, at: Places) -> Sequence[int]:
        return [at.scratch + offset for offset in self._copies] or at.operands[:2]

    def _dense(self, *shape: int) -> Layout:
        strides = (math.prod(shape[at + 1 :]) * (length > 1) for at, length in enumerate(shape))
        return Layout(shape, tuple(strides), self.spec.working, 16)

    def _bind_sphere(self, side: int) -> Launch:
        spec, size = self.spec, self.sizes[side]
        count = self._sets(side) * size
        return self.gpu.bind(
            clouds.sphere_kernel(spec.working),
            grid=ceil_div(32 * count, THREADS),
            block=THREADS,
            pointers=2,
            constants=(Operand(spec.operands[side]).struct(), count, size, spec.sizes["k"]),
        )

    def _pair_spec(self, side: int, budget: int | None) -> Spec:
        batch, pair = self.groups * self.images, (self._points[side], self._points[1 - side])
        x, y = (z._replace(shape=(batch, *z.shape[1:])) for z in pair)
        (_, i, k), j = x.shape, y.shape[1]
        sigma = Layout((batch, k), (0, 0), self.spec.working, 16)
        profile = "laplacian" if self.power == 1 else "gaussian"
        return dataclasses.replace(
            self.spec,
            primitive="pair_matmul",
            sizes=FrozenMap(g=batch, i=i, j=j, k=k, t=1),
            roles=FrozenMap(g="parallel", i="parallel", t="parallel", j="reduced", k="whole"),
            operands=(x, y, sigma, None, None, self._dense(batch, j), None, None),
            operand_axes=tuple(map(tuple, ("gik", "gjk", "gk", "g", "g", "gj", "gi", "gjt"))),
            results=(self._dense(batch, i, 1),),
            result_axes=(("g", "i", "t"),),
            params=FrozenMap(form="distance", profile=profile, degree=0, function=None, log=True),
            max_memory=budget,
        )


def cloud_sums(gpu: Gpu, spec: Spec) -> Sums | None:
    """The faster of the two, if either will do."""
    found: list[Sums] = [CloudSums(gpu, spec)] if CloudSums.serves(spec) else []
    if has_products(gpu) and clouds.tile_bytes(spec, spec.sizes["g"]) <= clouds.tile_room(spec):
        found.append(TileSums(gpu, spec))
    return min(found, key=lambda sums: sums.cycles, default=None)
