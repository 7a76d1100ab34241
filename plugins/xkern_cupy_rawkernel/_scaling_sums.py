"""The products of `scalings.cuh`, on arrays and grids."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from xkern.plugin import ITEMSIZE, Decline, Layout, Spec
from xkern_cupy_rawkernel import _tensor_product as tensor
from xkern_cupy_rawkernel._double_tiles import Reading, Tiling
from xkern_cupy_rawkernel._lattice import axes_of
from xkern_cupy_rawkernel._patches import Operand
from xkern_cupy_rawkernel._rounding import ceil_div, round_up
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu, Kernel, Launch

_ROWS = 128  # `kProductThreads`.
_NARROW = Tiling(128, 32, 16, 32, 128, 3, 2)
_WIDE = Tiling(64, 64, 16, 64, 64, 3, 4)
_WIDE_DTYPES = ("float32", "float64")
_FEW_COLUMNS = 8
_RUN = 32
"""A slice of the depth is a multiple of this."""
_MOST_SLICES = 512
_SURVEY_THREADS = 1024
# For one multiprocessor: the cycles of a launch, the bytes that it reads in a cycle, and the
# float64 products that its tensor cores add.
LAUNCH = 7000
_BYTES = 11
_PRODUCTS = 100


class Places(NamedTuple):
    """The addresses of one call."""

    operands: Sequence[int]
    eps: int
    sigma: int
    scratch: int
    stream: int


Product: TypeAlias = Callable[[Places, int, int], object]
"""Enqueues one side's sums, given the addresses of the other's factors and of the sums."""


def product_kernel(working: str, stored: str, source: str, columns: int) -> Kernel:
    entry = f"scaling_product<{CTYPE[working]}, {CTYPE[stored]}, {source}, {columns}>"
    return Kernel("scaling_product.cu", entry, since=tensor.SINCE)


def tiles_kernel(working: str, tile: str, blocks: int) -> Kernel:
    entry = f"scaling_tiles<{CTYPE[working]}, {tile}, {blocks}>"
    return Kernel("scaling_tiles.cu", entry, since=tensor.SINCE)


def has_products(gpu: Gpu) -> bool:
    """Whether `scaling_product` is fast there."""
    return gpu.fast_float64 and gpu.capability >= tensor.SINCE


def survey_kernel(working: str) -> Kernel:
    return Kernel("cost_survey.cu", f"cost_survey<{CTYPE[working]}>")


class Sums(abc.ABC):
    """Products with the kernel of each problem, for each of its histograms."""

    description: str
    cycles: float
    """An estimate for one product."""
    logarithms = False
    power = 2
    slices: Sequence[int] = (1, 1)
    scratch_bytes = 0

    def __init__(self, gpu: Gpu, spec: Spec) -> None:
        self.gpu, self.spec = gpu, spec
        self.groups, self.images = spec.sizes["g"], spec.sizes.get("h", 1)
        self.sizes = spec.sizes["n"], spec.sizes["m"]

    @abc.abstractmethod
    def bind(self, budget: int | None) -> Sequence[Product] | Decline:
        """Each side's product. It may settle `scratch_bytes`, within `budget`."""

    def bind_preparation(self) -> Callable[[Places], object]:
        """What comes first in each call."""
        return lambda at: None

    @abc.abstractmethod
    def bind_survey(self, limit: float) -> Callable[[Places, int], object]:
        """What writes, at the address given, the share of the costs beyond `limit·eps`."""

    def _survey(
        self, kind: int, limit: float, arrays: Sequence[Layout | None], typical: float = 0.0
    ) -> Launch:
        """`kind` is a `Kind` of `cost_survey.cu`."""
        features = arrays[1].shape[2] if arrays[1] else 0
        structs = (Operand(x).struct() for x in arrays)
        survey = kind, self.groups, *self.sizes, features, *structs, typical, limit
        kernel = survey_kernel(self.spec.working)
        return self.gpu.bind(kernel, grid=1, block=_SURVEY_THREADS, pointers=4, constants=(survey,))


@dataclasses.dataclass(frozen=True)
class _Shape:
    """One launch of `scaling_product`."""

    gpu: Gpu
    groups: int
    columns: int
    rows: int
    depth: int

    @property
    def width(self) -> int:
        return 8 if self.columns <= 16 else 32

    @property
    def height(self) -> int:
        return _ROWS

    @property
    def blocks(self) -> int:
        """How many share a multiprocessor."""
        return 4 if self.width == 8 else 2

    @property
    def tiles(self) -> int:
        return self.groups * ceil_div(self.columns, self.width) * ceil_div(self.rows, self.height)

    def best_slices(self) -> int:
        """The fewest that leave the last wave of blocks nearly as full as it can be."""
        slots, runs = self.gpu.multiprocessors * self.blocks, self._runs(1)
        most = max(min(4 * slots // self.tiles, runs // 2, _MOST_SLICES), 1)
        times = {
            count: ceil_div(self.tiles * count, slots) * (self._runs(count) + 2)
            for count in {ceil_div(runs, self._runs(count)) for count in range(1, most + 1)}
        }
        good = 1.05 * min(times.values())
        return min(count for count, time in times.items() if time <= good)

    def cycles(self, itemsize: int) -> float:
        terms = self.groups * round_up(self.rows, _RUN) * round_up(self.depth, _RUN)
        each = max(itemsize / _BYTES, round_up(self.columns, self.width) / _PRODUCTS)
        return LAUNCH + terms * each / self.gpu.multiprocessors

    def bind(self, working: str, slices: int, cost: Operand, step: float = 0.0) -> Launch:
        """Without a cost, the product is along an axis whose squared spacing is `step`."""
        source = "kAlongRows" if cost.layout else "kAxis"
        if cost.rows_are_adjacent:
            source, cost = "kAlongColumns", cost.transposed()
        stored = cost.layout.dtype if cost.layout else working
        kernel = product_kernel(working, stored, source, self.width)
        return self._bind(kernel, _ROWS, 0, slices, cost, step)

    def _bind(
        self, kernel: Kernel, threads: int, shared: int, slices: int, cost: Operand, step: float
    ) -> Launch:
        sizes = self.groups, self.columns, self.rows, self.depth
        return self.gpu.bind(
            kernel,
            grid=self.tiles * slices,
            block=threads,
            pointers=4,
            constants=((*sizes, slices, self._runs(slices) * _RUN, cost.struct(), step),),
            shared=shared,
        )

    def _runs(self, slices: int) -> int:
        return ceil_div(self.depth, _RUN * slices)


class _WideShape(_Shape):
    """One launch of `scaling_tiles`."""

    @property
    def tiling(self) -> Tiling:
        return _WIDE if -self.columns % _WIDE.columns < _NARROW.columns else _NARROW

    @property
    def width(self) -> int:
        return self.tiling.columns

    @property
    def height(self) -> int:
        return self.tiling.rows

    @property
    def blocks(self) -> int:
        return self.tiling.blocks

    def bind(self, working: str, slices: int, cost: Operand, step: float = 0.0) -> Launch:
        assert cost.layout
        tiling = self.tiling
        left = Reading.of(cost.layout._replace(shape=(self.groups, self.rows, self.depth)))
        tile, shared = tiling.tile(left, Reading("float64", True, self.depth % 2 == 0))
        kernel = tiles_kernel(working, tile, tiling.blocks)
        return self._bind(kernel, tiling.threads, shared, slices, cost, step)


class ArraySums(Sums):
    """The cost is read where it lies."""

    description = "float64 products with the cost's exponential"

    def __init__(self, gpu: Gpu, spec: Spec, layout: Layout | None = None) -> None:
        super().__init__(gpu, spec)
        self._cost = cost = Operand(layout or spec.operands[0])
        costs = self.groups if cost.strides[0] else 1
        columns = self.groups * self.images // costs
        wide = columns > _FEW_COLUMNS and cost.layout and cost.layout.dtype in _WIDE_DTYPES
        kind = _WideShape if wide else _Shape
        self._shapes = [kind(gpu, costs, columns, *x) for x in (self.sizes, self.sizes[::-1])]
        self.slices = [shape.best_slices() for shape in self._shapes]
        self.cycles = sum(shape.cycles(ITEMSIZE[spec.working]) for shape in self._shapes) / 2

    def address(self, at: Places) -> int:
        return at.operands[0]

    def bind(self, budget: int | None) -> Sequence[Product]:
        return [self._bind(0, self._cost), self._bind(1, self._cost.transposed())]

    def _bind(self, side: int, cost: Operand) -> Product:
        launch = self._shapes[side].bind(self.spec.working, self.slices[side], cost)
        address = self.address
        return lambda at, factors, sums: launch(at.stream, address(at), at.eps, factors, sums)

    def bind_survey(self, limit: float) -> Callable[[Places, int], object]:
        survey = self._survey(0, limit, (self._cost.layout, None))
        return lambda at, share: survey(at.stream, self.address(at), 0, at.eps, share)


class GridSums(Sums):
    """Each product sums over the last axis and makes it the first, until all are back in order."""

    description = "float64 products along each axis"

    def __init__(self, gpu: Gpu, spec: Spec) -> None:
        super().__init__(gpu, spec)
        self._axes, size = axes_of(spec)[::-1], self.sizes[0]
        images = self.groups * self.images
        self._shapes = [_Shape(gpu, images, size // n, n, n) for n, _ in self._axes]
        self.scratch_bytes = 8 * images * size * (len(self._axes) > 1)
        self.cycles = sum(shape.cycles(0) for shape in self._shapes)

    def bind(self, budget: int | None) -> Sequence[Product]:
        launches = [
            shape.bind(self.spec.working, 1, Operand(None), spacing * spacing)
            for shape, (_, spacing) in zip(self._shapes, self._axes, strict=True)
        ]

        def product(at: Places, source: int, sums: int) -> None:
            for left, launch in enumerate(launches, -len(launches)):
                target = sums if left % 2 else at.scratch
                launch(at.stream, 0, at.eps, source, target)
                source = target

        return product, product

    def bind_survey(self, limit: float) -> Callable[[Places, int], object]:
        # Half of the pairs on a line are nearer than three tenths of its length.
        typical = sum((0.3 * (length - 1) * spacing) ** 2 for length, spacing in self._axes)
        survey = self._survey(3, limit, (None, None), float(typical))
        return lambda at, share: survey(at.stream, 0, 0, at.eps, share)
