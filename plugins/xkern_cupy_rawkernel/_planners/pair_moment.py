"""`pair_moment`: the plan of all pair primitives, unless keeping the weights in scratch pays."""

from __future__ import annotations

from xkern.plugin import Decline, Plan, Spec
from xkern_cupy_rawkernel import _gradient_choice, _pair_plan
from xkern_cupy_rawkernel._runtime import Kernel, gpu_for

_MATERN = "Profile<float, kMatern52>"

KERNELS = [
    Kernel(
        "pair_tiles.cu",
        f"pair_tiles<Differences<{_MATERN}, 16, 2>, Moments<{_MATERN}, 16, kDense>, 2>",
    ),
    *(
        Kernel(
            "pair_tiles.cu",
            f"pair_tiles<ExpandedMoment<{z}, 2, false, true>, Moments<{z}, 128, kOneVector>, 1>",
            since=80,
        )
        for z in (_MATERN, "Profile<float, kTanh>")
    ),
]


def plan(spec: Spec) -> Plan | Decline:
    return (
        _pair_plan.refusal(spec)
        or _gradient_choice.kept_plan(spec, gpu_for(spec.device))
        or _pair_plan.plan(spec)
    )
