"""`pair_gradient`: by kept weights, or by a pass of fused tiles for each result."""

from __future__ import annotations

from xkern.plugin import Decline, Plan, Spec
from xkern_cupy_rawkernel import _gradient_choice, _pair_plan, _pair_sides
from xkern_cupy_rawkernel._planners import pair_matmul
from xkern_cupy_rawkernel._runtime import Kernel, gpu_for

_TILE = "Reading<double, false, true>, Reading<Half, true, false>, 64, 64, 32, 32, 16, 4"
_LARGE_TILE = "Reading<double, false, true>, Reading<float, true, true>, 128, 128, 32, 64, 16, 3"

KERNELS = [
    Kernel("pair_rows.cu", "pair_rows<Profile<float, kGaussian>, kWithProduct, 3, 1, 1, 1>"),
    Kernel("pair_total.cu", "pair_total<float, double>"),
    Kernel("pair_total.cu", "pair_deposit<float>"),
    Kernel("pair_centre.cu", "pair_frames<float, Half, float>", since=80),
    Kernel("pair_centre.cu", "pair_centre<float, Half, float>", since=80),
    Kernel("pair_weights.cu", "pair_weights<Profile<double, kLaplacian, true>, float>", since=80),
    Kernel("pair_weights.cu", "pair_weights<Profile<float, kTanh>, BFloat16>", since=80),
    Kernel("pair_moments.cu", "pair_moments<float, Half, float>", since=80),
    Kernel("pair_product.cu", f"pair_product<DoubleTile<{_TILE}>, 2, kInRegisters>", since=80),
    Kernel("pair_product.cu", f"pair_product<DoubleTile<{_LARGE_TILE}>, 1, kInShared>", since=90),
]


def plan(spec: Spec) -> Plan | Decline:
    if refused := _pair_plan.refusal(spec):
        return refused
    gpu = gpu_for(spec.device)
    return _gradient_choice.kept_plan(spec, gpu) or _pair_sides.plan(spec, gpu, pair_matmul.plan)
