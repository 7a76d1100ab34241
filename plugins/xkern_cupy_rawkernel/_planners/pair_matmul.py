"""`pair_matmul`: the plan of all pair primitives, unless keeping K in scratch pays."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from xkern.plugin import Decline, Plan, Spec
from xkern_cupy_rawkernel import _pair_panels, _pair_plan, _panel_methods, _weight_products
from xkern_cupy_rawkernel._pair_methods import Method, double_passes
from xkern_cupy_rawkernel._pair_problem import Window
from xkern_cupy_rawkernel._pair_specs import V, type_of
from xkern_cupy_rawkernel._runtime import Gpu, Kernel, gpu_for

_GAUSSIAN = "Profile<float, kGaussian>"
_CLOUD = "Profile<float, kLaplacian, true>"
_DOUBLE = "Profile<double, kGaussian>"

KERNELS = [
    Kernel("pair_rows.cu", f"pair_rows<{_GAUSSIAN}, kSum, 3, 1, 2, 1>"),
    Kernel("pair_rows.cu", f"pair_rows<{_CLOUD}, kLog, 2, 1, 1, 32>"),
    Kernel(
        "pair_tiles.cu",
        f"pair_tiles<Differences<{_CLOUD}, 16, 0>, LogSums<{_CLOUD}, 16>, 2, 16>",
    ),
    Kernel(
        "pair_tiles.cu",
        f"pair_tiles<Expansion<{_GAUSSIAN}, 2, true, true>, Products<{_GAUSSIAN}, 128, 16>, 1>",
        since=80,
    ),
    Kernel(
        "pair_tiles.cu",
        f"pair_tiles<DoubleExpansion<{_DOUBLE}, 32, 2, double, float>, "
        f"DoubleProducts<{_DOUBLE}, 32, 8>, 1>",
        since=80,
    ),
    Kernel(
        "pair_tiles.cu", "pair_tiles<Kept<32, true>, DoubleProducts<Identity, 32, 8>, 2>", since=80
    ),
    Kernel("pair_prepare.cu", "pair_pack_doubles<double, false, 16>", since=80),
    Kernel("pair_prepare.cu", "pair_pack_double_vectors<double>", since=80),
    Kernel("pair_prepare.cu", f"pair_survey<{_GAUSSIAN}, float, Half>", since=80),
    Kernel("pair_prepare.cu", f"pair_verdict<{_GAUSSIAN}>", since=80),
    Kernel("pair_prepare.cu", "pair_pack<float, false>", since=80),
    Kernel("pair_prepare.cu", "pair_pack_vectors<float>", since=80),
    Kernel("pair_merge.cu", "pair_merge<float, true, 32>"),
]


def plan(spec: Spec) -> Plan | Decline:
    kept = _by_panels(spec)
    return kept if isinstance(kept, Plan) else _pair_plan.plan(spec)


def _by_panels(spec: Spec) -> Plan | Decline:
    gpu = gpu_for(spec.device)
    if panel := _pair_panels.for_a_shortcut(spec, gpu):
        short = _multiplying(spec, gpu, panel, _panel_methods.by_rows(spec))
        if isinstance(short, Plan):
            return short
    if (passes := double_passes(spec, gpu)) < 2:
        return Decline("one evaluation serves all the vectors")
    in_place = functools.partial(_weight_products.suits_panels, spec, gpu)
    if isinstance(found := _pair_panels.cut(spec, gpu, passes - 1, in_place), Decline):
        return found
    if in_place(found):
        return _pair_panels.plan(spec, found, _weight_products.bind_panels(spec, gpu, found))
    return _multiplying(spec, gpu, found, _panel_methods.on_double_cores(spec, type_of(spec, V)))


def _multiplying(spec: Spec, gpu: Gpu, panel: Window, method: Method) -> Plan | Decline:
    layouts = spec.operands[V], None, *spec.results
    start = _pair_panels.panel_bytes(spec, panel)
    product = _pair_panels.product(spec, gpu, panel, method, layouts, start)

    def multiply(addresses: Sequence[int], scratch: int, stream: int, batch: int, row: int) -> None:
        v, result = addresses[V:]
        product.run((v, 0, result), scratch, stream, batch, row)

    return _pair_panels.plan(spec, panel, product._replace(run=multiply))
