"""Chooses the kernels for a pair primitive, and the sources of their tiles."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from xkern.plugin import ITEMSIZE, Spec
from xkern_cupy_rawkernel._pair_sinks import (
    DOUBLE_VECTORS,
    TILE_THREADS,
    Sink,
    double_products,
    is_roomy,
    plain_sink,
    preparing,
    products,
)
from xkern_cupy_rawkernel._pair_specs import (
    V,
    X,
    Y,
    has_offsets,
    has_product,
    is_dense,
    is_exact,
    is_log,
    power_of,
    profile_of,
    type_of,
    vector_count,
)
from xkern_cupy_rawkernel._rounding import ceil_div, power_of_two_above, round_up
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu, Kernel

TILE_ROWS = 128
# More vectors than these are multiplied on tensor cores.
FEW_VECTORS = 4
# So many features of a point stay in registers.
FEW_FEATURES = 8
_ROWS_THREADS = 128
_ROWS_TILE = 256
_COLUMNS_THREADS = 256
_COLUMNS_ROWS = 32
_EXPANSION_VECTORS = 64
# Up to so many features, float64 differences cost no more than the profile does.
_DOUBLE_FEATURES = 8
# What starting and ending a block costs, in tiles.
BLOCK_COST = 2
# Float32 sums run over no more columns than these; `pair_merge` continues them in float64.
_ROWS_SEGMENT = 8192
_TILE_SEGMENT = 4096
DOUBLE_SEGMENT = 2048
_BAND = 4
PACK_THREADS = 256
# A block packs 16 float64 points. With so many features they may be few, so it has more warps.
_LONG_POINTS = 1024


class Sweep(NamedTuple):
    """A kernel whose blocks take `rows` rows each, and `columns` columns at a time."""

    kernel: Kernel
    threads: int
    shared: int
    rows: int
    columns: int


class Expansion(NamedTuple):
    """How the clouds are prepared for tensor cores."""

    chunk: int
    padded_features: int
    resident: bool
    """Whether a block keeps all the features of its rows in shared memory."""
    levels: bool
    """Whether the columns' offsets are packed with their norms, as the Gaussian's log form asks."""
    survey: tuple[Kernel, Kernel] | None
    """The kernel that samples the clouds, and the one that joins its slices."""
    packs: tuple[Kernel, Kernel]
    pack_threads: int = PACK_THREADS


class Method(NamedTuple):
    """One way to run a spec. Of two sweeps, the survey's verdict picks one for each problem."""

    name: str
    sweeps: tuple[Sweep, ...]
    longest_segment: int
    pass_width: int
    """How many vectors a block takes."""
    expansion: Expansion | None = None
    vector_pack: Kernel | None = None
    block_cost: float = BLOCK_COST
    band: int = 1
    """How many segments neighbouring blocks take, so that both clouds stay in the L2 cache."""

    @property
    def prepares(self) -> bool:
        return bool(self.expansion or self.vector_pack)


def methods(spec: Spec, gpu: Gpu) -> Iterator[Method]:
    """The ways to run `spec`, fastest first. The last needs the least memory."""
    few_vectors = vector_count(spec) <= (4 if power_of(spec) else 8)
    summed = spec.primitive != "pair_matrix" and not is_dense(spec)
    if summed and few_vectors and spec.sizes["k"] <= FEW_FEATURES:
        yield _rows(spec, gpu)
        return
    g, n, m, d = (spec.sizes[axis] for axis in "gijk")
    if spec.primitive == "pair_matrix" and d <= FEW_FEATURES and _has_long_rows(spec):
        yield _columns(spec)
        return
    tensor_cores = _suits_tensor_cores(spec, gpu)
    many_vectors = spec.primitive == "pair_matmul" and vector_count(spec) > FEW_VECTORS
    if spec.working == "float64":
        if tensor_cores and not power_of(spec):
            yield from _double_methods(spec, gpu, many_vectors)
    elif tensor_cores and d > FEW_FEATURES and power_of(spec) < 2:
        sink = products(spec, gpu, _EXPANSION_VECTORS) if many_vectors else plain_sink(spec, gpu)
        if method := _expansion(spec, gpu, sink):
            yield method
    elif tensor_cores and many_vectors:
        sink = products(spec, gpu, 2 * _EXPANSION_VECTORS)
        name = "tiles of differences, times the vectors on tensor cores"
        sweeps = (_differences(spec, sink, 64),)
        yield Method(name, sweeps, _TILE_SEGMENT, sink.width, None, sink.vector_pack)
    sink = plain_sink(spec, gpu)
    tiles = g * ceil_div(n, TILE_ROWS) * ceil_div(m, 64)
    columns = 16 if m <= 32 or 2 * tiles <= gpu.multiprocessors else _widest(spec, sink)
    sweep = _differences(spec, sink, columns)
    yield Method("tiles of differences", (sweep,), _TILE_SEGMENT * columns // 64, sink.width)


def has_double_cores(gpu: Gpu) -> bool:
    return gpu.capability >= 80 and gpu.fast_float64 and is_roomy(gpu)


def _suits_tensor_cores(spec: Spec, gpu: Gpu) -> bool:
    g, n, m = (spec.sizes[axis] for axis in "gij")
    if spec.working == "float64" and not has_double_cores(gpu):
        return False
    return gpu.capability >= 80 and min(n, m) > 32 and repays_preparing(spec, gpu, g * n * m)


def _widest(spec: Spec, sink: Sink) -> int:
    """The columns of a tile of differences. Narrow ones let two blocks share a multiprocessor."""
    return 32 if spec.working == "float64" and not power_of(spec) and sink.registers <= 8 else 64


def _blocks(spec: Spec, sink: Sink, columns: int) -> int:
    if spec.working == "float32":
        return 2 if sink.registers <= 64 else 1
    return 2 if columns == 32 and sink.registers <= 16 else 1


def repays_preparing(spec: Spec, gpu: Gpu, pairs: int) -> bool:
    """Whether so many pairs are worth the launches that pack their operands."""
    return pairs * (spec.sizes["k"] + vector_count(spec)) >= gpu.multiprocessors << 19


def _rows(spec: Spec, gpu: Gpu) -> Method:
    g, n, m, d = (spec.sizes[axis] for axis in "gijk")
    power, vectors = power_of(spec), power_of_two_above(vector_count(spec))
    form = "kLog" if is_log(spec) else ("kSum", "kFirstMoment", "kSecondMoment")[power]
    form = "kWithProduct" if has_product(spec) else form
    # What a row costs in registers: its point, and three levels of each sum.
    cost = d + (20 if is_log(spec) else 2 * (d + 2) + vectors if power else 3 * vectors)
    cost *= ITEMSIZE[spec.working] // 4
    rows = next((r for r in (8, 4, 2) if r * cost <= 96), 1)
    lanes = 1
    tiles = g * ceil_div(m, _ROWS_TILE)
    while rows > 1 and (
        tiles * n < 8 * gpu.multiprocessors * rows * _ROWS_THREADS
        or -n % (rows * _ROWS_THREADS) > n // 4
    ):
        rows //= 2
    if n <= 32 and m > 32:
        rows, lanes = 1, 32
    entry = f"pair_rows<{profile_of(spec)}, {form}, {d}, {vectors}, {rows}, {lanes}>"
    block_rows = rows * _ROWS_THREADS // lanes
    sweep = Sweep(Kernel("pair_rows.cu", entry), _ROWS_THREADS, 0, block_rows, _ROWS_TILE)
    return Method("differences in registers", (sweep,), _ROWS_SEGMENT, vectors)


def _has_long_rows(spec: Spec) -> bool:
    """Whether a matrix is written whole, in contiguous rows that keep most of a block busy."""
    contiguous = spec.results[0].strides[-1] == 1
    return contiguous and not spec.params["symmetric"] and 2 * spec.sizes["j"] >= _COLUMNS_THREADS


def _columns(spec: Spec) -> Method:
    entry = f"pair_columns<{profile_of(spec)}, {spec.sizes['k']}, {CTYPE[spec.results[0].dtype]}>"
    kernel = Kernel("pair_columns.cu", entry)
    sweep = Sweep(kernel, _COLUMNS_THREADS, 0, _COLUMNS_ROWS, _COLUMNS_THREADS)
    return Method("differences in registers", (sweep,), _ROWS_SEGMENT, 1, block_cost=0.5)


def _survey(spec: Spec) -> tuple[Kernel, Kernel]:
    profile, x, y = profile_of(spec), type_of(spec, X), type_of(spec, Y)
    return preparing(f"pair_survey<{profile}, {x}, {y}>"), preparing(f"pair_verdict<{profile}>")


def _shared_beside_source(spec: Spec, sink: Sink, columns: int, stages: int) -> int:
    """The header, the offsets and the sink. Only lines that are not packed have padding."""
    values = sink.column_lines * (columns if sink.vector_pack else columns + 4)
    values += (
        sink.other_values + sink.row_lines * (TILE_ROWS + 4) + has_offsets(spec) * stages * columns
    )
    return 128 + values * ITEMSIZE[spec.working]


def longest_sum(chunk: int = 0) -> int:
    """Beyond so many features, a plain sum of a distance's chunks could miss the bound.

    `chunk` is that of a float64 expansion.
    """
    return max(2048, 3 * chunk**2)


def _tiles(
    spec: Spec, source: str, sink: Sink, columns: int, blocks: int, double_chunk: int = 0
) -> Kernel:
    drain = sink.template.format(f"{profile_of(spec)}, {columns}")
    tensor_cores = not source.startswith("Differences") or sink.vector_pack
    long = spec.params["form"] == "distance" and spec.sizes["k"] > longest_sum(double_chunk)
    run = f", {64 if double_chunk else 16}" * long
    entry = f"pair_tiles<{source}, {drain}, {blocks}{run}>"
    return Kernel("pair_tiles.cu", entry, since=80 if tensor_cores else 0)


def _differences(spec: Spec, sink: Sink, columns: int) -> Sweep:
    # Two stages, each with 128 bytes for every row, column and pad, and for sigma.
    shared = 2 * 128 * (TILE_ROWS + columns + 9) + _shared_beside_source(spec, sink, columns, 2)
    source = f"Differences<{profile_of(spec)}, {columns}, {power_of(spec)}>"
    kernel = _tiles(spec, source, sink, columns, _blocks(spec, sink, columns))
    return Sweep(kernel, TILE_THREADS, shared, TILE_ROWS, columns)


def _expansion(spec: Spec, gpu: Gpu, sink: Sink) -> Method | None:
    d, dot = spec.sizes["k"], spec.params["form"] == "dot"
    exact = is_exact(spec)
    # Each chunk costs its features, and as much as 16 more in barriers and additions.
    for chunk in sorted((64, 32, 16), key=lambda size: ceil_div(d, size) * (size + 16)):
        chunks = ceil_div(d, chunk)
        stages = 3 if power_of(spec) and chunks == 1 else 2
        fixed = 1024 * stages + _shared_beside_source(spec, sink, 128, stages)
        room = (gpu.max_shared - fixed) // (512 * chunk) - stages
        if room >= min(chunks, stages):
            break
    else:
        return None
    resident = room >= chunks
    shared = fixed + 512 * chunk * (stages + (chunks if resident else stages))
    light = chunks == 1 and not power_of(spec) and sink.registers <= 16
    flags = f"{chunks == 1}, {exact}".lower()
    template = "ExpandedMoment" if power_of(spec) else "Expansion"
    source = f"{template}<{profile_of(spec)}, {chunk // 16}, {flags}, {stages}>"
    kernel = _tiles(spec, source, sink, 128, 2 if light else 1)
    sweeps = [Sweep(kernel, TILE_THREADS, shared, TILE_ROWS, 128)]
    if exact and not dot:
        sweeps.append(_differences(spec, sink, 64))

    x, y = type_of(spec, X), type_of(spec, Y)
    survey = None if dot else _survey(spec)
    packs = [preparing(f"pair_pack<{dtype}, {str(dot).lower()}>") for dtype in (x, y)]
    levels = is_log(spec) and not exact
    expansion = Expansion(chunk, chunks * chunk, resident, levels, survey, (packs[0], packs[1]))
    name = "split float16 products on tensor cores"
    return _expanding(name, sweeps, _TILE_SEGMENT, sink, expansion, BLOCK_COST)


def _expanding(
    name: str, sweeps: list[Sweep], segment: int, sink: Sink, expansion: Expansion, cost: float
) -> Method:
    band = 1 if expansion.resident else _BAND
    return Method(name, tuple(sweeps), segment, sink.width, expansion, sink.vector_pack, cost, band)


def _double_methods(spec: Spec, gpu: Gpu, many_vectors: bool) -> Iterator[Method]:
    """The method for float64 tensor cores, if they serve the distances or the vectors."""
    sink, columns = plain_sink(spec, gpu), 128
    if many_vectors:
        sink = double_products(spec, type_of(spec, V))
        # The tile shares the registers with the sums.
        columns = 32 if sink.width > 64 else 64
    d, dot = spec.sizes["k"], spec.params["form"] == "dot"
    if d <= _DOUBLE_FEATURES:
        if many_vectors:
            name = "tiles of differences, times the vectors on tensor cores"
            sweep = _differences(spec, sink, 32)
            yield Method(name, (sweep,), DOUBLE_SEGMENT, sink.width, None, sink.vector_pack)
        return

    # A distance's sums start afresh in each chunk, and its bound allows for long ones only with
    # many features.
    chunk = 32 if d >= 256 or (dot and (d > 128 or -d % 32 < 16)) else 16
    yield on_double_cores(spec, sink, columns, chunk)


def on_double_cores(spec: Spec, sink: Sink, columns: int, chunk: int) -> Method:
    """Tiles of so many columns from a `DoubleExpansion`."""
    padded, dot = round_up(spec.sizes["k"], chunk), spec.params["form"] == "dot"
    x, y = type_of(spec, X), type_of(spec, Y)
    source = f"DoubleExpansion<{profile_of(spec)}, {columns}, {chunk // 8}, {x}, {y}>"
    shared = 8 * chunk * (TILE_ROWS + 2 * columns) + 16 * columns
    shared += _shared_beside_source(spec, sink, columns, 2)
    kernel = _tiles(spec, source, sink, columns, 1, chunk)
    sweeps = [Sweep(kernel, TILE_THREADS, shared, TILE_ROWS, columns)]
    if is_exact(spec) and not dot:
        sweeps.append(_differences(spec, sink, 32))
    survey = None if dot else _survey(spec)
    threads = PACK_THREADS * (2 if padded >= _LONG_POINTS else 1)
    pack_x, pack_y = (
        preparing(f"pair_pack_doubles<{dtype}, {str(dot).lower()}, {threads // 32}>")
        for dtype in (x, y)
    )
    expansion = Expansion(chunk, padded, padded == chunk, False, survey, (pack_x, pack_y), threads)
    cost = BLOCK_COST if sink.vector_pack else min(BLOCK_COST, 64 / padded)
    name = "float64 products on tensor cores"
    return _expanding(name, sweeps, DOUBLE_SEGMENT, sink, expansion, cost)


def double_passes(spec: Spec, gpu: Gpu) -> int:
    """How often a product on float64 tensor cores evaluates K; 0 where they do not serve."""
    serve = spec.working == "float64" and _suits_tensor_cores(spec, gpu)
    return ceil_div(vector_count(spec), DOUBLE_VECTORS) if serve else 0
