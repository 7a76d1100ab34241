"""The kernels that multiply by a kept panel of K."""

from __future__ import annotations

from xkern.plugin import ITEMSIZE, Spec
from xkern_cupy_rawkernel._pair_methods import (
    BLOCK_COST,
    DOUBLE_SEGMENT,
    FEW_VECTORS,
    TILE_ROWS,
    Method,
    Sweep,
)
from xkern_cupy_rawkernel._pair_sinks import TILE_THREADS, double_products
from xkern_cupy_rawkernel._pair_specs import V, type_of
from xkern_cupy_rawkernel._pair_times import LAUNCH, moving
from xkern_cupy_rawkernel._rounding import ceil_div, even_share, power_of_two_above, round_up
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu, Kernel

_PANEL_COLUMNS = 32
# Of `pair_panel.cu`.
_WARPS = 8
_THREADS = 32 * _WARPS
_TEAM_ROWS = 4
_WARP_COLUMNS = 128
_THREAD_ROWS = 8
_LONGEST_SEGMENT = 8192


def _width(spec: Spec) -> int:
    return power_of_two_above(even_share(spec.sizes["t"], FEW_VECTORS))


def by_rows(spec: Spec) -> Method:
    """K V + G, off tensor cores. Warps share rows, four steps each."""
    warps = min(power_of_two_above(ceil_div(spec.sizes["j"], 4 * _WARP_COLUMNS)), _WARPS)
    entry = f"pair_panel_rows<{CTYPE[spec.working]}, {_width(spec)}, {type_of(spec, V)}, {warps}>"
    rows, columns = _WARPS // warps * _TEAM_ROWS, warps * _WARP_COLUMNS
    sweep = Sweep(Kernel("pair_panel.cu", entry), _THREADS, 0, rows, columns)
    return Method("a panel", (sweep,), _LONGEST_SEGMENT, _width(spec))


def time_by_rows(spec: Spec, gpu: Gpu) -> float:
    g, n, m, t = (spec.sizes[axis] for axis in "gijt")
    pairs = g * round_up(n, _TEAM_ROWS) * round_up(m, _WARP_COLUMNS)
    return 4 * LAUNCH + moving(pairs * ceil_div(t, FEW_VECTORS) * ITEMSIZE[spec.working], gpu)


def by_columns(spec: Spec) -> Method:
    """Kᵀ U, for few vectors."""
    kernel = Kernel("pair_panel.cu", f"pair_panel_columns<{CTYPE[spec.working]}, {_width(spec)}>")
    sweep = Sweep(kernel, _THREADS, 0, _THREADS, _THREAD_ROWS)
    return Method("a panel", (sweep,), _LONGEST_SEGMENT, _width(spec))


def on_double_cores(spec: Spec, vectors: str, *, transposed: bool = False) -> Method:
    """A kept panel of K, times vectors of this C type on float64 tensor cores."""
    sink, columns = double_products(spec, vectors), _PANEL_COLUMNS
    lines = columns if transposed else TILE_ROWS
    shared = 128 + 16 * (columns * (TILE_ROWS + sink.width) + 2 * lines)
    source = f"Kept<{columns}, {str(transposed).lower()}>"
    drain = sink.template.format(f"Identity, {columns}")
    entry = f"pair_tiles<{source}, {drain}, {2 if sink.width <= 32 else 1}>"
    kernel = Kernel("pair_tiles.cu", entry, since=80)
    sweep = Sweep(kernel, TILE_THREADS, shared, TILE_ROWS, columns)
    # Writing and merging a segment's sums takes as long as several tiles.
    cost = max(BLOCK_COST, sink.width / 8)
    return Method("a panel", (sweep,), DOUBLE_SEGMENT, sink.width, None, sink.vector_pack, cost)
