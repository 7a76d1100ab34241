"""`pair_normal`, where keeping K pays. The core composes every other case.

One product with a panel gives its rows of U = K V + G, and a second adds their share of Kᵀ U.
"""

from __future__ import annotations

from collections.abc import Sequence

from xkern.plugin import ITEMSIZE, Decline, Layout, Plan, Spec
from xkern_cupy_rawkernel import _pair_panels
from xkern_cupy_rawkernel._pair_methods import (
    FEW_VECTORS,
    G,
    Method,
    Sweep,
    V,
    double_passes,
    on_a_panel,
    type_of,
)
from xkern_cupy_rawkernel._pair_panels import Product
from xkern_cupy_rawkernel._rounding import ceil_div, power_of_two_above, round_up
from xkern_cupy_rawkernel._runtime import CTYPE, Kernel, gpu_for

_WARPS = 8
_THREADS = 32 * _WARPS
_TEAM_ROWS = 4
_WARP_COLUMNS = 128
_THREAD_ROWS = 8
_LONGEST_SEGMENT = 8192

KERNELS = [
    Kernel("pair_panel.cu", "pair_panel_rows<float, 1, Half, 4>"),
    Kernel("pair_panel.cu", "pair_panel_columns<double, 1>"),
]


def plan(spec: Spec) -> Plan | Decline:
    g, n, t = (spec.sizes[axis] for axis in "git")
    gpu, few = gpu_for(spec.device), t <= FEW_VECTORS
    passes = 1 if few else double_passes(spec, gpu)
    if not passes:
        return Decline("it keeps K for so many vectors only on float64 tensor cores")
    panel = _pair_panels.cut(spec, gpu, 2 * passes - 1)
    if isinstance(panel, Decline):
        return panel
    if few:
        first, second = _for_few_vectors(spec)
    else:
        first = on_a_panel(spec, type_of(spec, V))
        second = on_a_panel(spec, "double", transposed=True)

    sums, addend = Layout((g, n, t), (n * t, t, 1), spec.working, 16), spec.operands[G]
    start = _pair_panels.panel_bytes(spec, panel)
    end = round_up(start + g * n * t * ITEMSIZE[spec.working], 256)
    inner = _pair_panels.product(spec, gpu, panel, first, (spec.operands[V], addend, sums), end)
    outer = _pair_panels.product(
        spec, gpu, panel, second, (sums, addend, *spec.results), inner.end, transposed=True
    )

    def multiply(addresses: Sequence[int], scratch: int, stream: int, batch: int, row: int) -> None:
        v, addend, result = addresses[V:]
        # For tensor cores, G is added when U is packed.
        early, late = (addend, 0) if few else (0, addend)
        inner.run((v, early, scratch + start), scratch, stream, batch, row)
        outer.run((scratch + start, late, result), scratch, stream, batch, row)

    return _pair_panels.plan(spec, panel, Product(multiply, outer.end))


def _for_few_vectors(spec: Spec) -> list[Method]:
    """The methods of K V + G and of Kᵀ U. Warps share rows that give each of them four steps."""
    width = power_of_two_above(spec.sizes["t"])
    warps = min(power_of_two_above(ceil_div(spec.sizes["j"], 4 * _WARP_COLUMNS)), _WARPS)
    types = f"{CTYPE[spec.working]}, {width}"
    rows = Kernel("pair_panel.cu", f"pair_panel_rows<{types}, {type_of(spec, V)}, {warps}>")
    columns = Kernel("pair_panel.cu", f"pair_panel_columns<{types}>")
    sweeps = (
        Sweep(rows, _THREADS, 0, _WARPS // warps * _TEAM_ROWS, warps * _WARP_COLUMNS),
        Sweep(columns, _THREADS, 0, _THREADS, _THREAD_ROWS),
    )
    return [Method("a panel", (sweep,), _LONGEST_SEGMENT, width) for sweep in sweeps]
