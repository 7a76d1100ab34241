"""`pair_normal`, where keeping K pays. The core composes every other case.

One product with a panel gives its rows of U = K V + G, and a second adds their share of Kᵀ U.
"""

from __future__ import annotations

from collections.abc import Sequence

from xkern.plugin import ITEMSIZE, Decline, Layout, Plan, Spec
from xkern_cupy_rawkernel import _pair_panels, _panel_methods
from xkern_cupy_rawkernel._pair_methods import FEW_VECTORS, double_passes
from xkern_cupy_rawkernel._pair_panels import Product
from xkern_cupy_rawkernel._pair_specs import G, V, type_of
from xkern_cupy_rawkernel._rounding import round_up
from xkern_cupy_rawkernel._runtime import Kernel, gpu_for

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
        first, second = _panel_methods.by_rows(spec), _panel_methods.by_columns(spec)
    else:
        first = _panel_methods.on_double_cores(spec, type_of(spec, V))
        second = _panel_methods.on_double_cores(spec, "double", transposed=True)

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
