"""`pair_matrix`. All three pair primitives share one planner."""

from xkern_cupy_rawkernel._pair_plan import plan
from xkern_cupy_rawkernel._runtime import Kernel

__all__ = ["KERNELS", "plan"]

_POLYNOMIAL = "Profile<double, kPolynomial, false, 3>"
_TILE = "Reading<float, true, true>, Reading<double, false, false>, 64, 64, 32, 32, 32, 3"

KERNELS = [
    Kernel("pair_dots.cu", f"pair_dots<{_POLYNOMIAL}, DoubleTile<{_TILE}>, Half, 2>", since=80),
    Kernel("pair_columns.cu", f"pair_columns<{_POLYNOMIAL}, 2, double>"),
    Kernel(
        "pair_tiles.cu",
        f"pair_tiles<Differences<{_POLYNOMIAL}, 16, 0>, Matrix<{_POLYNOMIAL}, 16, float>, 1>",
    ),
]
