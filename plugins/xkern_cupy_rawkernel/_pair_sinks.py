"""Instantiates the sinks of `pair_tiles.cu`, which turn a tile's s into the result."""

from __future__ import annotations

from typing import NamedTuple

from xkern.plugin import ITEMSIZE, Spec
from xkern_cupy_rawkernel._pair_specs import (
    V,
    has_product,
    is_dense,
    is_log,
    power_of,
    type_of,
    vector_count,
)
from xkern_cupy_rawkernel._rounding import even_share, power_of_two_above
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu, Kernel

TILE_THREADS = 256
DOUBLE_VECTORS = 128


class Sink(NamedTuple):
    template: str
    """With `{}` for the profile and the width of a tile."""
    width: int = 1
    column_lines: int = 0
    row_lines: int = 0
    """How many lines it keeps in shared memory, along a tile's columns and along its rows."""
    registers: int = 0
    """Roughly what it holds beside the tile, in values."""
    vector_pack: Kernel | None = None
    other_values: int = 0
    """What else it keeps in shared memory."""


def is_roomy(gpu: Gpu) -> bool:
    """Cards with little shared memory take fewer vectors at a time."""
    return gpu.max_shared >= 160 * 1024


def plain_sink(spec: Spec, gpu: Gpu) -> Sink:
    vectors = vector_count(spec)
    if spec.primitive == "pair_matrix":
        return Sink(f"Matrix<{{}}, {CTYPE[spec.results[0].dtype]}>", other_values=8 * TILE_THREADS)
    if is_log(spec):
        return Sink("LogSums<{}>")
    if is_dense(spec):
        return Sink("Moments<{}, kDense>", registers=32)
    if power_of(spec) and vectors == 1:
        form = "kWithProduct" if has_product(spec) else "kOneVector"
        return Sink(f"Moments<{{}}, {form}>", column_lines=3)
    if power_of(spec):
        width = even_share(vectors, (128 if is_roomy(gpu) else 32) // ITEMSIZE[spec.working])
        return Sink("Moments<{}, kManyVectors>", width, 3 * width, width, registers=32)
    width = power_of_two_above(even_share(vectors, 16 if is_roomy(gpu) else 8))
    return Sink(f"Sums<{{}}, {width}>", width, 2 * width, registers=2 * width)


def products(spec: Spec, gpu: Gpu, most: int) -> Sink:
    most //= 1 if gpu.max_shared >= 220 * 1024 else 2 if is_roomy(gpu) else 4
    width = max(16, power_of_two_above(even_share(vector_count(spec), most)))
    pack = preparing(f"pair_pack_vectors<{type_of(spec, V)}>")
    return Sink(f"Products<{{}}, {width}>", width, 4 * width, 0, width + 32, pack)


def double_products(spec: Spec, vectors: str) -> Sink:
    width = max(8, power_of_two_above(even_share(vector_count(spec), DOUBLE_VECTORS)))
    pack = preparing(f"pair_pack_double_vectors<{vectors}>")
    return Sink(f"DoubleProducts<{{}}, {width}>", width, 2 * width, 0, width, pack)


def preparing(entry: str) -> Kernel:
    return Kernel("pair_prepare.cu", entry, since=80)
