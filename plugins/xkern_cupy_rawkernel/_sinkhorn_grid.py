"""Plans for `sinkhorn_steps` that put the whole device on each half-step."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xkern.plugin import ITEMSIZE, Plan
from xkern_cupy_rawkernel import _tensor_product as tensor
from xkern_cupy_rawkernel._patches import THREADS
from xkern_cupy_rawkernel._rounding import ceil_div, round_up
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu, Kernel, Launch
from xkern_cupy_rawkernel._sinkhorn_problem import POINTERS, Teams, Transport

_NOTHING = 2  # `kNothing`.
_MAX_SLICES = 16


def grid_kernel(name: str, working: str) -> Kernel:
    return Kernel("sinkhorn_grid.cu", f"sinkhorn_{name}<{CTYPE[working]}>")


def product_kernel(name: str, working: str, format_: str) -> Kernel:
    entry = f"sinkhorn_{name}<{CTYPE[working]}, {CTYPE[format_]}>"
    return Kernel("sinkhorn_product.cu", entry, since=tensor.SINCE)


def _half_steps(p: Transport) -> Iterator[tuple[int, int]]:
    """Each half-step's side, and whether it moves the potentials or only measures them."""
    steps = p.spec.params["steps"]
    for _ in range(steps):
        yield from ((0, 1), (1, 1))
    yield 0, 0
    if steps == 0:
        yield 1, 0


def _bind_ends(gpu: Gpu, p: Transport) -> Launch:
    return gpu.bind(
        grid_kernel("ends", p.spec.working),
        grid=p.groups,
        block=THREADS,
        pointers=POINTERS + 2,
        constants=(p.struct(lambda side: (1, 1)),),
    )


def grid_teams(gpu: Gpu, p: Transport, side: int) -> Teams:
    """Teams large enough for one half-step of the batch to fill the device."""
    return p.teams(side, 4 * gpu.multiprocessors * THREADS // p.groups)


def log_domain_plan(gpu: Gpu, p: Transport) -> Plan:
    """One launch for each half-step, with an exponential for each term."""
    ends, layouts = _bind_ends(gpu, p), p.struct(lambda side: grid_teams(gpu, p, side))
    halves = [
        gpu.bind(
            grid_kernel("half_step", p.spec.working),
            grid=p.groups * ceil_div(p.sizes[side] * grid_teams(gpu, p, side)[1], THREADS),
            block=THREADS,
            pointers=POINTERS + 2,
            constants=(layouts, side),
        )
        for side in (0, 1)
    ]

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        ends(stream, *addresses, scratch, 0)
        for side, move in _half_steps(p):
            halves[side](stream, *addresses, scratch, move)
        ends(stream, *addresses, scratch, 1)

    return Plan(run, p.groups * p.state_bytes, "one launch to a half-step")


class _Shape(NamedTuple):
    """`ProductShape`."""

    height: int
    width: int
    slices: int
    chunks: int
    top: int
    least: float


class Products:
    """The half-steps of a batch with one cost, as products in the format with the widest range."""

    def __init__(self, gpu: Gpu, p: Transport) -> None:
        self._gpu, self._p = gpu, p
        self.format = "float64" if gpu.fast_float64 else p.spec.working
        self._shapes = shapes = [self._shape(side) for side in (0, 1)]
        rows = [tensor.row_bytes(self.format, depth) for depth in reversed(p.sizes)]
        kernels = [shape.width * size for shape, size in zip(shapes, rows, strict=True)]
        sizes = [
            p.groups * p.state_bytes,
            max(x.slices * x.height * x.width for x in shapes) * ITEMSIZE[self.format],
            shapes[0].height * max(rows),
            shapes[0].height * 4,
            *kernels,
            *(shape.width * 4 for shape in shapes),
        ]
        rounded = (round_up(size, 256) for size in sizes)
        *self._offsets, self.scratch_bytes = itertools.accumulate(rounded, initial=0)
        self.kernel_bytes = sum(kernels)
        self.terms = shapes[0].height * p.terms

    def _shape(self, side: int) -> _Shape:
        p, wide = self._p, tensor.TILE_COLUMNS[self.format]
        depth = p.sizes[1 - side]
        down, across = ceil_div(p.groups, tensor.TILE_ROWS), ceil_div(p.sizes[side], wide)
        chunks = ceil_div(depth, tensor.CHUNK)
        slices = max(min(self._gpu.multiprocessors // (down * across), chunks, _MAX_SLICES), 1)
        certificate = tensor.certificate(self.format, depth)
        return _Shape(down * tensor.TILE_ROWS, across * wide, slices, chunks, *certificate)

    def _bind(self, side: int) -> tuple[Launch, Launch, Launch]:
        gpu, p, shape = self._gpu, self._p, self._shapes[side]
        types, core = (p.spec.working, self.format), tensor.Core.best(gpu, self.format)
        layouts = p.struct(lambda side: p.teams(side, 8 * p.sizes[side]))
        inner, lanes = tensor.factor_teams(p.cost(side).rows_are_adjacent, p.sizes[1 - side])
        tile = tensor.TILE_ROWS * tensor.TILE_COLUMNS[self.format]
        factors = gpu.bind(
            product_kernel("factors", *types),
            grid=shape.width * lanes // THREADS,
            block=THREADS,
            pointers=POINTERS + 2,
            constants=(layouts, side, shape, (inner, lanes)),
        )
        product = gpu.bind(
            core.kernel("sinkhorn", p.spec.working),
            grid=(shape.height * shape.width // tile, shape.slices),
            block=THREADS,
            pointers=3,
            constants=(shape,),
            shared=core.shared_bytes,
        )
        update = gpu.bind(
            product_kernel("update", *types),
            grid=p.groups,
            block=THREADS,
            pointers=POINTERS + 6,
            constants=(layouts, side, shape, self._shapes[1 - side].top),
        )
        return factors, product, update

    def plan(self) -> Plan:
        p, offsets, ends = self._p, self._offsets, _bind_ends(self._gpu, self._p)
        factors, products, updates = zip(self._bind(0), self._bind(1), strict=True)

        def run(at: Sequence[int], scratch: int, stream: int) -> None:
            states, sums, scalings, powers, *kept = (scratch + offset for offset in offsets)
            tails = [(*at, states, sums, kept[2 + side], scalings, powers) for side in (0, 1)]
            ends(stream, *at, states, 0)
            for side in (0, 1):
                factors[side](stream, *at, kept[side], kept[2 + side])
            updates[1](stream, *tails[1], _NOTHING)
            for side, move in _half_steps(p):
                products[side](stream, scalings, kept[side], sums)
                updates[side](stream, *tails[side], move)
            ends(stream, *at, states, 1)

        description = f"a certified {tensor.FORMAT_NAMES[self.format]} product to a half-step"
        return Plan(run, self.scratch_bytes, description)
