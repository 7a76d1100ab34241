"""`pair_moment`. All three pair primitives share one planner."""

from xkern_cupy_rawkernel._pair_plan import plan
from xkern_cupy_rawkernel._runtime import Kernel

__all__ = ["KERNELS", "plan"]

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
