"""`pair_matmul`. All three pair primitives share one planner."""

from xkern_cupy_rawkernel._pair_plan import plan
from xkern_cupy_rawkernel._runtime import Kernel

__all__ = ["KERNELS", "plan"]

_GAUSSIAN = "Profile<float, kGaussian>"
_CLOUD = "Profile<float, kLaplacian, true>"
_DOUBLE = "Profile<double, kGaussian>"

KERNELS = [
    Kernel("pair_rows.cu", f"pair_rows<{_GAUSSIAN}, kSum, 3, 1, 2, 1>"),
    Kernel("pair_rows.cu", f"pair_rows<{_CLOUD}, kLog, 2, 1, 1, 32>"),
    Kernel(
        "pair_tiles.cu",
        f"pair_tiles<Differences<{_CLOUD}, 16, 0>, LogSums<{_CLOUD}, 16>, 2>",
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
    Kernel("pair_prepare.cu", "pair_pack_doubles<double, false>", since=80),
    Kernel("pair_prepare.cu", "pair_pack_double_vectors<double>", since=80),
    Kernel("pair_prepare.cu", f"pair_survey<{_GAUSSIAN}, float, Half>", since=80),
    Kernel("pair_prepare.cu", f"pair_verdict<{_GAUSSIAN}>", since=80),
    Kernel("pair_prepare.cu", "pair_pack<float, false>", since=80),
    Kernel("pair_prepare.cu", "pair_pack_vectors<float>", since=80),
    Kernel("pair_merge.cu", "pair_merge<float, true, 32>"),
]
