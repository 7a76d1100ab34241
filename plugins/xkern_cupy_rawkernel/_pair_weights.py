"""The gradients of one block of pairs, from weights that are kept in scratch.

Unless s is given, the plan of `pair_matrix` writes it. `pair_weights.cu` turns it into w. Products
on float64 tensor cores then give w Y and wᵀ X. For a distance they take centred points, and
`pair_moments.cu` subtracts them from the side's own. Pairs for which that would cancel are *near*,
and it adds their differences.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xkern.plugin import FrozenMap, Layout, Plan, Spec
from xkern_cupy_rawkernel import _pair_matrix, _pair_panels, _pair_totals, _weight_products
from xkern_cupy_rawkernel._pair_plan import PLAIN_DOTS
from xkern_cupy_rawkernel._pair_problem import Window, strides_of
from xkern_cupy_rawkernel._pair_sides import dense
from xkern_cupy_rawkernel._pair_specs import (
    PRODUCT,
    SIGMA,
    TOTALS,
    C,
    D,
    G,
    S,
    V,
    W,
    X,
    Y,
    given_scores,
    profile_of,
    scores_params,
    type_of,
    vector_count,
)
from xkern_cupy_rawkernel._pair_totals import Outlet
from xkern_cupy_rawkernel._rounding import ceil_div, power_of_two_above
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu, Kernel
from xkern_cupy_rawkernel._weight_scratch import PATCHES, Scratch, Work

# The threads and the widths of the blocks of the kernels that include `pair_kept_weights.cuh`.
_THREADS, _FEATURES, _FRAMES = 256, 64, 128
_MOST_THREADS = 1024


class Places(NamedTuple):
    """Where a block's arrays are."""

    operands: Sequence[int]
    back: int
    """The address of W for the pairs in the other order, or 0."""
    results: Sequence[Outlet]
    scratch: int
    stream: int


Step = Callable[[Places], object]


class Block:
    """The steps for a spec of `pair_gradient`, or of `pair_moment` with power 1."""

    def __init__(self, spec: Spec, gpu: Gpu, work: Work) -> None:
        self.spec, self.gpu, self.work = spec, gpu, work
        self.steps: list[Step] = []
        self.fits = True
        self._window = Window(*(spec.sizes[axis] for axis in "gij"))
        self._area = area = Scratch(spec, work)
        self.scratch_bytes = area.end
        self._w = spec.operands[W] or area.layouts[0]

        if not given_scores(spec):
            self._write_scores()
        if area.many_vectors:
            self._write_w()
        if area.centres:
            self._centre()
        self._weigh()
        for side in (X, Y)[: 1 if work.diagonal else 2]:
            self._sum_side(side)
        if len(spec.results) > PRODUCT:
            self._multiply(area.values, Y, spec.operands[G], lambda at: at.operands[G], PRODUCT)
        if work.totals:
            self._sum_totals()

    def _matrix(self, operands: Sequence[Layout | None], **params: Any) -> Any:
        """The `run` of a plan that writes a matrix of the block's size."""
        budget = self.spec.max_memory and max(self.spec.max_memory - self._area.end, 0)
        spec = dataclasses.replace(self.spec, params=FrozenMap(), max_memory=budget)
        found = _pair_matrix.plan(_pair_panels.matrix_spec(spec, operands, **params))
        if not isinstance(found, Plan):
            self.fits = False
            return None
        self.scratch_bytes = max(self.scratch_bytes, self._area.end + found.scratch_bytes)
        return found.run

    def _write_scores(self) -> None:
        params = scores_params(self.spec)
        write = self._matrix(self.spec.operands[:C], symmetric=self.work.diagonal, **params)
        out, rest = self._area.scores, self._area.end
        self.steps.append(
            lambda at: write(
                (*at.operands[:C], 0, 0, at.scratch + out), at.scratch + rest, at.stream
            )
        )

    def _write_w(self) -> None:
        spec, out, rest = self.spec, self._area.w, self._area.end
        if spec.working == "float64" and spec.sizes["t"] > _weight_products.PLAIN_VECTORS:
            self._w, run = dense(spec, *self._window), _weight_products.bind_w(spec, self.gpu).run
            self.steps.append(
                lambda at: run(at.operands[G], at.operands[V], at.scratch + out, at.stream)
            )
            return
        number = Layout((spec.sizes["g"],), (0,), spec.working, 16)
        operands = spec.operands[G], spec.operands[V], None, number, number
        write = self._matrix(operands, form="dot", profile="polynomial", degree=1, symmetric=False)

        def step(at: Places) -> None:
            given = at.operands[G], at.operands[V], *PLAIN_DOTS, 0, 0, at.scratch + out
            write(given, at.scratch + rest, at.stream, 1)

        self.steps.append(step)

    def _strides(self, operand: int) -> tuple[int, ...]:
        return strides_of(self.spec.operands[operand], self.spec.operand_axes[operand])

    def _types(self, *clouds: int) -> str:
        return ", ".join([CTYPE[self.spec.working], *(type_of(self.spec, x) for x in clouds)])

    def _centre(self) -> None:
        area = self._area
        g, n, m, d = (self.spec.sizes[axis] for axis in "gijk")
        clouds = ((*map(self._strides, (X, Y, SIGMA)), n, m, d),)
        frame = self.gpu.bind(
            Kernel("pair_centre.cu", f"pair_frames<{self._types(X, Y)}>"),
            grid=(ceil_div(d, _FRAMES), g),
            block=_FRAMES,
            pointers=4,
            constants=clouds,
        )
        centre = self.gpu.bind(
            Kernel("pair_centre.cu", f"pair_centre<{self._types(X, Y)}>"),
            grid=(area.points, g),
            block=min(max(power_of_two_above(d) // 8, 32), _MOST_THREADS),
            pointers=5,
            constants=clouds,
        )
        offsets = area.frames, area.centred[X], area.norms

        def step(at: Places) -> None:
            frames, centred, norms = _within(at.scratch, offsets)
            frame(at.stream, *at.operands[: SIGMA + 1], frames)
            centre(at.stream, *at.operands[:SIGMA], frames, centred, norms)

        self.steps.append(step)

    def _weigh(self) -> None:
        area = self._area
        spec, (g, n, m) = self.spec, self._window
        (narrow, wide), many_vectors = area.layouts, area.many_vectors
        w, given = self._w, given_scores(spec)
        pairs = (
            *map(self._strides, (C, D, V, G)),
            *(strides_of(z, spec.operand_axes[W]) for z in (w, given or narrow)),
            *(n, m, vector_count(spec), narrow.strides[1], wide.strides[1]),
            *(area.points, area.first[Y]),
        )
        launch = self.gpu.bind(
            Kernel("pair_weights.cu", f"pair_weights<{profile_of(spec)}, {CTYPE[w.dtype]}>"),
            grid=(*area.parts, g),
            block=_THREADS,
            pointers=15,
            constants=(pairs,),
            record=True,
        )
        matrices, kept_w = (area.scores, area.far, area.values), area.w
        offsets = area.norms, *matrices, area.terms, *area.sums, area.flags

        def step(at: Places) -> None:
            w = at.scratch + kept_w if many_vectors else at.operands[W]
            s = at.operands[S] if given else at.scratch + matrices[0]
            launch(at.stream, s, w, at.back, *at.operands[C:W], *_within(at.scratch, offsets))

        self.steps.append(step)

    def _multiply(
        self,
        panel: int,
        side: int,
        vectors: Layout | None,
        address: Callable[[Places], int],
        result: int | None = None,
    ) -> None:
        """That side's sums over a panel times the other's vectors: in a result, or in `product`."""
        assert vectors
        product = _weight_products.bind(self.spec, self.gpu, side, vectors, self._area.end - panel)
        self.scratch_bytes = max(self.scratch_bytes, panel + product.scratch_bytes)
        out = self._area.product

        def to_scratch(at: Places) -> None:
            product.run(at.scratch + panel, address(at), at.scratch + out, at.stream)

        if result is None:
            return self.steps.append(to_scratch)
        deposit, layout = (
            _pair_totals.deposit(self.spec, self.gpu, result),
            self.spec.results[result],
        )
        direct = product.adds and layout == dense(self.spec, *layout.shape)

        def to_result(at: Places) -> None:
            sums, rests, resumes = outlet = at.results[result]
            if direct and not rests and sums % 16 == 0:
                product.run(at.scratch + panel, address(at), sums, at.stream, resumes)
            else:
                to_scratch(at)
                deposit(at.stream, at.scratch + out, *outlet)

        self.steps.append(to_result)

    def _sum_side(self, side: int) -> None:
        area = self._area
        spec, work, other = self.spec, self.work, X + Y - side
        if not area.centres:
            if side in work.multiplied:
                self._multiply(
                    area.far, side, spec.operands[other], lambda at: at.operands[other], side
                )
            return
        if side in work.multiplied:
            d, start = spec.sizes["k"], area.centred[other]
            shape = self._window.batches, self._window[1 + other], d
            vectors = Layout(shape, (area.points * d, d, 1), "float64", 8 if d % 2 else 16)
            self._multiply(area.far, side, vectors, lambda at: at.scratch + start)
        if side in work.multiplied or work.per_feature:
            self._finish_side(side)

    def _finish_side(self, side: int) -> None:
        area = self._area
        spec, work, other, d = self.spec, self.work, X + Y - side, self.spec.sizes["k"]
        written, multiplied = side in work.sides, side in work.multiplied
        near, across = area.layouts[0].strides, PATCHES * area.parts[X]
        flags = area.parts[Y] * across, across, 1
        constants = (
            *map(self._strides, (side, other)),
            *((0, z[0], z[1 + side], z[1 + other]) for z in (near, flags)),
            strides_of(spec.results[side] if written else None, spec.result_axes[X]),
            *(self._window[1 + side], self._window[1 + other], d, area.parts[side]),
            *(area.points, sum(area.patches)),
            (0.5 if work.diagonal else 1.0) * (side == work.multiplied[0]),
        )
        launch = self.gpu.bind(
            Kernel("pair_moments.cu", f"pair_moments<{self._types(side, other)}>"),
            grid=(ceil_div(d, _FEATURES), area.patches[side], self._window.batches),
            block=_THREADS,
            pointers=12,
            constants=(constants,),
            record=True,
        )
        squares = area.squares + 8 * side * area.patches[X] * d if work.per_feature else -1
        own = area.centred[side], area.sums[side], area.product if multiplied else -1
        offsets = area.frames, *own, area.scores, area.flags, squares

        def step(at: Places) -> None:
            points, out = (at.operands[side], at.operands[other]), Outlet(0)
            launch(
                at.stream,
                *points,
                *_within(at.scratch, offsets),
                *(at.results[side] if written else out),
            )

        self.steps.append(step)

    def _sum_totals(self) -> None:
        area = self._area
        spec, gpu, work = self.spec, self.gpu, self.work
        if spec.primitive == "pair_moment":
            self._deposit(1, area.terms, area.parts[X])
        elif work.per_feature:
            shape = sum(area.patches), spec.sizes["k"]
            self._send(
                _pair_totals.total(spec, gpu, TOTALS, *shape, "float64"), area.squares, TOTALS
            )
        else:
            count, factor = spec.sizes["i"] * area.parts[X], 0.5 if work.diagonal else 1.0
            launch = _pair_totals.total(spec, gpu, TOTALS, count, 1, "float64", factor)
            self._send(launch, area.terms, TOTALS)

    def _deposit(self, result: int, values: int, parts: int = 1) -> None:
        self._send(_pair_totals.deposit(self.spec, self.gpu, result, parts), values, result)

    def _send(self, launch: Callable[..., None], values: int, result: int) -> None:
        self.steps.append(lambda at: launch(at.stream, at.scratch + values, *at.results[result]))


def _within(scratch: int, offsets: Sequence[int]) -> list[int]:
    return [0 if offset < 0 else scratch + offset for offset in offsets]
