"""Keeps K in scratch, where that spares evaluating it again or has a faster way to it.

The plan of `pair_matrix` writes a panel of whole rows to the start of the scratch. A product reads
it in the place of W, as one window of its problem.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from xkern.plugin import ITEMSIZE, Decline, FrozenMap, Layout, Plan, Spec
from xkern_cupy_rawkernel import _pair_matrix, _pair_plan
from xkern_cupy_rawkernel._pair_methods import TILE_ROWS, Method
from xkern_cupy_rawkernel._pair_problem import Window, lay_out
from xkern_cupy_rawkernel._pair_specs import V, X, is_log
from xkern_cupy_rawkernel._pair_times import by_tiles
from xkern_cupy_rawkernel._panel_methods import time_by_rows
from xkern_cupy_rawkernel._rounding import ceil_div, even_share, round_up
from xkern_cupy_rawkernel._runtime import Gpu

_PANEL_BYTES = 256 << 20
_MOST_BYTES = 1 << 30
# Storing and reading a pair costs as much as evaluating it with so many features.
_KEEPING_FEATURES = {"float32": 512, "float64": 144}
# Each panel packs Y again, which costs as much as so many rows of K.
_PACKING_ROWS = {"float32": 400, "float64": 150}
# A shortcut repays a plain product with K if there are so many features for each vector.
_VECTOR_FEATURES = 16
_AXES = ("g", "j", "t"), ("g", "i", "t"), ("g", "i", "j")


class Product(NamedTuple):
    run: Callable[[Sequence[int], int, int, int, int], None]
    """Takes the addresses of V, G and the result, the scratch, the stream, a batch and a row."""
    end: int
    """The offset at which its scratch ends."""


def cut(
    spec: Spec, gpu: Gpu, spared: int, is_faster: Callable[[Window], bool] = lambda _: False
) -> Window | Decline:
    """The size of a panel, if sparing so many evaluations repays it, or a product `is_faster`."""
    if refused := _pair_plan.refusal(spec):
        return refused
    g, n, m = (spec.sizes[axis] for axis in "gij")
    room = _room(spec)
    lines = room // (_pitch(spec) * ITEMSIZE[spec.working])
    if lines >= n:
        panel = Window(even_share(g, lines // n), n, m)
    elif lines >= TILE_ROWS:
        panel = Window(1, even_share(ceil_div(n, TILE_ROWS), lines // TILE_ROWS) * TILE_ROWS, m)
    else:
        return Decline(f"{min(n, TILE_ROWS)} rows of the kernel matrix exceed {room} bytes")
    if not _pays(spec, gpu, panel, spared, is_faster):
        return Decline("evaluating the kernel again is faster than keeping it")
    return panel


def _pays(
    spec: Spec, gpu: Gpu, panel: Window, spared: int, is_faster: Callable[[Window], bool]
) -> bool:
    g, n, m, d = (spec.sizes[axis] for axis in "gijk")
    tiles = panel.batches * ceil_div(panel.rows, TILE_ROWS) * ceil_div(m, TILE_ROWS)
    if panel != (g, n, m) and tiles < 4 * gpu.multiprocessors:
        return False
    repacking = (ceil_div(n, panel.rows) - 1) * _PACKING_ROWS[spec.working] / n
    return d * (spared - repacking) >= _KEEPING_FEATURES[spec.working] or is_faster(panel)


def for_a_shortcut(spec: Spec, gpu: Gpu) -> Window | None:
    """The whole of K as one panel, if writing and reading it is faster than the fused tiles."""
    g, n, m, d, t = (spec.sizes[axis] for axis in "gijkt")
    if _pair_plan.refusal(spec) or is_log(spec) or _VECTOR_FEATURES * t > d:
        return None
    panel = Window(g, n, m)
    # It may not take more memory than the points do.
    if n * m > (n + m) * d or panel_bytes(spec, panel) > _room(spec):
        return None
    matrix = _panel_spec(spec, panel, _budget(spec) - panel_bytes(spec, panel))
    limit = by_tiles(spec, gpu) - time_by_rows(spec, gpu)
    return panel if _pair_matrix.shortcut(matrix, gpu, limit) else None


def _room(spec: Spec) -> int:
    """For a panel. The other half of a budget is for the packed points and the sums."""
    return _PANEL_BYTES if spec.max_memory is None else min(spec.max_memory // 2, _PANEL_BYTES)


def _budget(spec: Spec) -> int:
    return _MOST_BYTES if spec.max_memory is None else min(spec.max_memory, _MOST_BYTES)


def _pitch(spec: Spec) -> int:
    return round_up(spec.sizes["j"], 128 // ITEMSIZE[spec.working])


def layout_of(spec: Spec, panel: Window) -> Layout:
    return Layout(tuple(panel), (panel.rows * _pitch(spec), _pitch(spec), 1), spec.working, 16)


def panel_bytes(spec: Spec, panel: Window) -> int:
    return round_up(math.prod(panel[:2]) * _pitch(spec) * ITEMSIZE[spec.working], 256)


def product(
    spec: Spec,
    gpu: Gpu,
    panel: Window,
    method: Method,
    layouts: Sequence[Layout | None],
    start: int,
    *,
    transposed: bool = False,
) -> Product:
    """A panel's part of the product with K or Kᵀ. `layouts` are those of V, G and the result."""
    kept, sizes, window = layout_of(spec, panel), spec.sizes, panel
    if transposed:
        window = Window(panel.batches, panel.columns, panel.rows)
        kept = kept._replace(shape=tuple(window), strides=(kept.strides[0], 1, kept.strides[1]))
        sizes = FrozenMap(sizes, i=sizes["j"], j=sizes["i"])
    vectors, addend, result = layouts
    assert result is not None
    spec = dataclasses.replace(
        spec,
        primitive="pair_matmul",
        sizes=sizes,
        operands=(*[None] * V, vectors, addend, kept),
        operand_axes=(*spec.operand_axes[:V], *_AXES),
        results=(result,),
    )
    problem, used = lay_out(spec, method, window, _pair_plan.slots(gpu, method))
    for_batches, _, for_panels = _pair_plan.launches(spec, gpu, method, problem)
    for_first_panels, absent = for_batches + for_panels, (0,) * V

    def run(addresses: Sequence[int], scratch: int, stream: int, batch: int, row: int) -> None:
        v, g, out = addresses
        corner = (0, row) if transposed else (row, 0)
        for launch in for_panels if row else for_first_panels:
            launch(stream, *absent, v, g, scratch, out, 0, scratch + start, 0, batch, *corner)

    return Product(run, round_up(start + used, 256))


def part_of(spec: Spec, lengths: Mapping[str, int]) -> Spec:
    """A part with these lengths, which starts at any batch and at whole tiles of the other axes."""
    sizes = FrozenMap(spec.sizes, **lengths)

    def cut(layout: Layout, axes: Sequence[str]) -> Layout:
        steps = (
            stride * (1 if axis == "g" else TILE_ROWS) * ITEMSIZE[layout.dtype]
            for axis, stride in zip(axes, layout.strides, strict=True)
            if sizes[axis] < spec.sizes[axis]
        )
        shape = tuple(sizes[axis] for axis in axes)
        return layout._replace(shape=shape, alignment=math.gcd(layout.alignment, *steps))

    pairs = zip(spec.operands, spec.operand_axes, strict=True)
    operands = tuple(layout and cut(layout, axes) for layout, axes in pairs)
    results = tuple(map(cut, spec.results, spec.result_axes))
    return dataclasses.replace(spec, sizes=sizes, operands=operands, results=results)


def matrix_spec(spec: Spec, operands: Sequence[Layout | None], **params: Any) -> Spec:
    """That of a `pair_matrix` of these operands, which writes all the pairs to a panel."""
    points, panel = operands[X], Window(*(spec.sizes[axis] for axis in "gij"))
    assert points
    return dataclasses.replace(
        spec,
        primitive="pair_matrix",
        sizes=FrozenMap(g=panel.batches, i=panel.rows, j=panel.columns, k=points.shape[2]),
        operands=(*operands, None, None)[:V],
        operand_axes=spec.operand_axes[:V],
        results=(layout_of(spec, panel),),
        result_axes=_AXES[2:],
        params=FrozenMap(spec.params, **params),
    )


def _panel_spec(spec: Spec, panel: Window, budget: int) -> Spec:
    part = part_of(
        dataclasses.replace(spec, max_memory=budget), dict(zip("gij", panel, strict=True))
    )
    return matrix_spec(part, part.operands[:V], symmetric=False)


def sizes_of_panels(spec: Spec, panel: Window) -> set[Window]:
    """Only one axis can be cut, so there is one other size at most."""
    g, n, m = (spec.sizes[axis] for axis in "gij")
    return {panel, Window(g % panel.batches or panel.batches, n % panel.rows or panel.rows, m)}


def plan(spec: Spec, panel: Window, products: Product) -> Plan | Decline:
    """Writes each panel and runs `products`, which are given all of the call's addresses."""
    g, n, m = (spec.sizes[axis] for axis in "gij")
    multiply, used = products
    whole = _budget(spec)
    # With less, the packed points would be cut into many windows, or lose their tensor cores.
    if (budget := whole - used) < whole // 4:
        return Decline("its vectors and sums do not fit beside a panel")
    batches, rows, _ = panel
    matrices: dict[tuple[int, ...], Plan] = {}
    for size in sizes_of_panels(spec, panel):
        matrix = _pair_matrix.plan(_panel_spec(spec, size, budget))
        if isinstance(matrix, Decline):
            return Decline(matrix.reason)
        matrices[size] = matrix

    def steps(axis: str) -> list[int]:
        return [
            z.strides[axes.index(axis)] * ITEMSIZE[z.dtype] if z and axis in axes else 0
            for z, axes in zip(spec.operands[:V], spec.operand_axes, strict=False)
        ]

    moves = list(enumerate(zip(steps("g"), steps("i"), strict=True)))

    def run(addresses: Sequence[int], scratch: int, stream: int, by_value: int = 0) -> None:
        for batch in range(0, g, batches):
            for row in range(0, n, rows):
                moved = [addresses[at] + batch * far + row * near for at, (far, near) in moves]
                write: Any = matrices[min(batches, g - batch), min(rows, n - row), m].run
                write((*moved, scratch), scratch + used, stream, by_value)
                multiply(addresses, scratch, stream, batch, row)

    count = ceil_div(g, batches) * ceil_div(n, rows)
    kept = f"{count} panels" if count > 1 else "one panel"
    scratch_bytes = used + max(matrix.scratch_bytes for matrix in matrices.values())
    description = f"{matrices[panel].description}, kept in {kept}"
    return Plan(_pair_plan.taking_numbers(run), scratch_bytes, description)
