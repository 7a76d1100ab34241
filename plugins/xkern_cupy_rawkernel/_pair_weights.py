"""The gradients of one block of pairs, from weights that are kept in scratch.

The plan of `pair_matrix` writes s, and `pair_weights.cu` turns it into w. Products on float64
tensor cores then give w Y and wᵀ X. For a distance they take centred points, and `pair_moments.cu`
subtracts them from the side's own. Pairs for which that would cancel are *near*, and it adds their
differences.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xkern.plugin import Decline, FrozenMap, Layout, Plan, Spec
from xkern_cupy_rawkernel import _pair_matrix, _pair_panels, _pair_totals, _panel_methods
from xkern_cupy_rawkernel._pair_methods import FEW_VECTORS
from xkern_cupy_rawkernel._pair_plan import PLAIN_DOTS
from xkern_cupy_rawkernel._pair_problem import Window, strides_of
from xkern_cupy_rawkernel._pair_specs import (
    PRODUCT,
    SIGMA,
    TOTALS,
    C,
    D,
    G,
    V,
    W,
    X,
    Y,
    has_offsets,
    profile_of,
    type_of,
    vector_count,
)
from xkern_cupy_rawkernel._pair_totals import Outlet
from xkern_cupy_rawkernel._rounding import ceil_div, power_of_two_above, round_up
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu, Kernel

# Of `pair_kept_weights.cuh`, and the widths of the blocks of the kernels that include it.
_PATCH, _THREADS = 32, 256
_COLUMNS, _FEATURES, _FRAMES = 64, 64, 128
_PATCHES = _COLUMNS // _PATCH
_MOST_THREADS = 1024


class Work(NamedTuple):
    """What is wanted of a block."""

    sides: tuple[int, ...]
    """X, Y or both, if their moments are read."""
    per_feature: bool
    totals: bool
    """Whether R or Q is read."""
    both_ways: bool = False
    """Whether each pair also stands for the one in the other order, whose W is elsewhere."""
    diagonal: bool = False
    """Whether those other pairs are in this block too, which then serves only X."""

    @property
    def multiplied(self) -> tuple[int, ...]:
        """The sides that need a product with the weights."""
        return (self.sides or (X,) * self.per_feature)[: 1 if self.diagonal else 2]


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
        self.declined: Decline | None = None
        self._used = 0
        g, n, m, d = (spec.sizes[axis] for axis in "gijk")
        self._window, self._doubles = Window(g, n, m), dataclasses.replace(spec, working="float64")
        self._centres = bool(work.multiplied) and spec.params["form"] != "dot"
        self._multiplies = len(spec.results) > PRODUCT
        self._points = n if work.diagonal else n + m
        self._first = 0, self._points - m
        self._parts = ceil_div(m, _COLUMNS), ceil_div(n, _PATCH)
        self._patches = ceil_div(n, _PATCH), 0 if work.diagonal else ceil_div(m, _PATCH)

        narrow, wide = (_pair_panels.panel_bytes(z, self._window) for z in (spec, self._doubles))
        many_vectors = spec.operands[W] is None and vector_count(spec) > FEW_VECTORS
        self._scores, self._w = self._take(narrow), self._take(narrow * many_vectors)
        self._far = self._take(wide * bool(work.multiplied))
        self._values = self._take(wide * self._multiplies)
        self._terms = self._take(8 * g * n * self._parts[X])
        doubles = 8 * g * self._centres
        self._frames, self._norms = self._take(doubles * 2 * d), self._take(doubles * self._points)
        self._centred = self._take(doubles * self._points * d)
        self._sums = [self._take(doubles * x * z) for x, z in zip((n, m), self._parts, strict=True)]
        self._flags = self._take(g * self._centres * self._parts[Y] * _PATCHES * self._parts[X])
        self._squares = self._take(doubles * work.per_feature * sum(self._patches) * d)
        sizes = [(n, m)[side] * d for side in work.multiplied]
        self._product = self._take(8 * g * max([m * vector_count(spec) * self._multiplies, *sizes]))
        self.scratch_bytes = self._used

        self._write_scores()
        if many_vectors:
            self._write_w()
        if self._centres:
            self._centre()
        self._weigh(many_vectors)
        for side in (X, Y)[: 1 if work.diagonal else 2]:
            self._sum_side(side)
        if self._multiplies:
            self._multiply(self._values, Y, spec.operands[G], lambda at: at.operands[G])
            self._deposit(PRODUCT, self._product)
        if work.totals:
            self._sum_totals()

    def _take(self, nbytes: int) -> int:
        """An offset in scratch, or -1 for nothing."""
        start, self._used = self._used, round_up(self._used + nbytes, 256)
        return start if nbytes else -1

    def _matrix(self, operands: Sequence[Layout | None], **params: Any) -> Any:
        """The `run` of a plan that writes a matrix of the block's size."""
        budget = self.spec.max_memory and max(self.spec.max_memory - self._used, 0)
        spec = dataclasses.replace(self.spec, params=FrozenMap(), max_memory=budget)
        found = _pair_matrix.plan(_pair_panels.matrix_spec(spec, operands, degree=1, **params))
        if not isinstance(found, Plan):
            self.declined = found
            return None
        self.scratch_bytes = max(self.scratch_bytes, self._used + found.scratch_bytes)
        return found.run

    def _write_scores(self) -> None:
        spec, form = self.spec, self.spec.params["form"]
        write = self._matrix(
            spec.operands[:C],
            form=form,
            profile="polynomial" if form == "dot" else "squares",
            symmetric=self.work.diagonal,
            like=None if form == "dot" or has_offsets(spec) else spec.params["profile"],
        )
        out, rest = self._scores, self._used
        self.steps.append(
            lambda at: write(
                (*at.operands[:C], 0, 0, at.scratch + out), at.scratch + rest, at.stream
            )
        )

    def _write_w(self) -> None:
        spec, out, rest = self.spec, self._w, self._used
        number = Layout((spec.sizes["g"],), (0,), spec.working, 16)
        operands = spec.operands[G], spec.operands[V], None, number, number
        write = self._matrix(operands, form="dot", profile="polynomial", symmetric=False)

        def step(at: Places) -> None:
            given = at.operands[G], at.operands[V], *PLAIN_DOTS, 0, 0, at.scratch + out
            write(given, at.scratch + rest, at.stream, 1)

        self.steps.append(step)

    def _strides(self, operand: int) -> tuple[int, ...]:
        return strides_of(self.spec.operands[operand], self.spec.operand_axes[operand])

    def _types(self, *clouds: int) -> str:
        return ", ".join([CTYPE[self.spec.working], *(type_of(self.spec, x) for x in clouds)])

    def _centre(self) -> None:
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
            grid=(self._points, g),
            block=min(max(power_of_two_above(d) // 8, 32), _MOST_THREADS),
            pointers=5,
            constants=clouds,
        )
        offsets = self._frames, self._centred, self._norms

        def step(at: Places) -> None:
            frames, centred, norms = _within(at.scratch, offsets)
            frame(at.stream, *at.operands[: SIGMA + 1], frames)
            centre(at.stream, *at.operands[:SIGMA], frames, centred, norms)

        self.steps.append(step)

    def _weigh(self, many_vectors: bool) -> None:
        spec, (g, n, m) = self.spec, self._window
        narrow, wide = (_pair_panels.layout_of(z, self._window) for z in (spec, self._doubles))
        w = spec.operands[W] or narrow
        pairs = (
            *map(self._strides, (C, D, V, G)),
            strides_of(w, spec.operand_axes[W]),
            *(n, m, vector_count(spec), narrow.strides[1], wide.strides[1]),
            *(self._points, self._first[Y]),
        )
        launch = self.gpu.bind(
            Kernel("pair_weights.cu", f"pair_weights<{profile_of(spec)}, {CTYPE[w.dtype]}>"),
            grid=(*self._parts, g),
            block=_THREADS,
            pointers=14,
            constants=(pairs,),
            record=True,
        )
        matrices, kept_w = (self._scores, self._far, self._values), self._w
        offsets = self._norms, *matrices, self._terms, *self._sums, self._flags

        def step(at: Places) -> None:
            w = at.scratch + kept_w if many_vectors else at.operands[W]
            launch(at.stream, w, at.back, *at.operands[C:W], *_within(at.scratch, offsets))

        self.steps.append(step)

    def _multiply(
        self, panel: int, side: int, vectors: Layout | None, address: Callable[[Places], int]
    ) -> None:
        """Leaves in `_product` that side's sums over a panel times the other side's vectors."""
        assert vectors
        g, t, count = self._window.batches, vectors.shape[2], self._window[1 + side]
        spec = dataclasses.replace(
            self._doubles,
            primitive="pair_matmul",
            sizes=FrozenMap(self.spec.sizes, t=t),
            params=FrozenMap(),
        )
        method = _panel_methods.on_double_cores(spec, CTYPE[vectors.dtype], transposed=side == Y)
        layouts = vectors, None, Layout((g, count, t), (count * t, t, 1), "float64", 16)
        product = _pair_panels.product(
            spec, self.gpu, self._window, method, layouts, self._used - panel, transposed=side == Y
        )
        self.scratch_bytes, out = max(self.scratch_bytes, panel + product.end), self._product
        self.steps.append(
            lambda at: product.run(
                (address(at), 0, at.scratch + out), at.scratch + panel, at.stream, 0, 0
            )
        )

    def _sum_side(self, side: int) -> None:
        spec, work, other = self.spec, self.work, X + Y - side
        if not self._centres:
            if side in work.multiplied:
                self._multiply(self._far, side, spec.operands[other], lambda at: at.operands[other])
                self._deposit(side, self._product)
            return
        if side in work.multiplied:
            d, start = spec.sizes["k"], self._centred_at(other)
            shape = self._window.batches, self._window[1 + other], d
            vectors = Layout(shape, (self._points * d, d, 1), "float64", 8)
            self._multiply(self._far, side, vectors, lambda at: at.scratch + start)
        if side in work.multiplied or work.per_feature:
            self._finish_side(side)

    def _centred_at(self, side: int) -> int:
        return self._centred + 8 * self._first[side] * self.spec.sizes["k"]

    def _finish_side(self, side: int) -> None:
        spec, work, other, d = self.spec, self.work, X + Y - side, self.spec.sizes["k"]
        written, multiplied = side in work.sides, side in work.multiplied
        near, across = _pair_panels.layout_of(spec, self._window).strides, _PATCHES * self._parts[X]
        flags = self._parts[Y] * across, across, 1
        constants = (
            *map(self._strides, (side, other)),
            *((0, z[0], z[1 + side], z[1 + other]) for z in (near, flags)),
            strides_of(spec.results[side] if written else None, spec.result_axes[X]),
            *(self._window[1 + side], self._window[1 + other], d, self._parts[side]),
            *(self._points, sum(self._patches)),
            (0.5 if work.diagonal else 1.0) * (side == work.multiplied[0]),
        )
        launch = self.gpu.bind(
            Kernel("pair_moments.cu", f"pair_moments<{self._types(side, other)}>"),
            grid=(ceil_div(d, _FEATURES), self._patches[side], self._window.batches),
            block=_THREADS,
            pointers=12,
            constants=(constants,),
            record=True,
        )
        squares = self._squares + 8 * side * self._patches[X] * d if work.per_feature else -1
        own = self._centred_at(side), self._sums[side], self._product if multiplied else -1
        offsets = self._frames, *own, self._scores, self._flags, squares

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
        spec, gpu, work = self.spec, self.gpu, self.work
        if spec.primitive == "pair_moment":
            self._deposit(1, self._terms, self._parts[X])
        elif work.per_feature:
            shape = sum(self._patches), spec.sizes["k"]
            self._send(
                _pair_totals.total(spec, gpu, TOTALS, *shape, "float64"), self._squares, TOTALS
            )
        else:
            count, factor = spec.sizes["i"] * self._parts[X], 0.5 if work.diagonal else 1.0
            launch = _pair_totals.total(spec, gpu, TOTALS, count, 1, "float64", factor)
            self._send(launch, self._terms, TOTALS)

    def _deposit(self, result: int, values: int, parts: int = 1) -> None:
        self._send(_pair_totals.deposit(self.spec, self.gpu, result, parts), values, result)

    def _send(self, launch: Callable[..., None], values: int, result: int) -> None:
        self.steps.append(lambda at: launch(at.stream, at.scratch + values, *at.results[result]))


def _within(scratch: int, offsets: Sequence[int]) -> list[int]:
    return [0 if offset < 0 else scratch + offset for offset in offsets]
