"""`pair_matrix`: the plan of all pair primitives, on slices of the features if points are few."""

from xkern_cupy_rawkernel._pair_slices import plan
from xkern_cupy_rawkernel._runtime import Kernel

__all__ = ["KERNELS", "plan"]

_POLYNOMIAL = "Profile<double, kPolynomial, false, 3>"
_TILE = "Reading<float, true, true>, Reading<double, false, false>, 64, 64, 32, 32, 32, 3"

KERNELS = [
    Kernel("pair_dots.cu", f"pair_dots<{_POLYNOMIAL}, DoubleTile<{_TILE}>, Half, 2>", since=80),
    Kernel("pair_join.cu", "pair_join<Profile<float, kLaplacian>, 8>"),
    Kernel("pair_columns.cu", f"pair_columns<{_POLYNOMIAL}, 2, double>"),
    Kernel(
        "pair_tiles.cu",
        f"pair_tiles<Differences<{_POLYNOMIAL}, 16, 0>, Matrix<{_POLYNOMIAL}, 16, float>, 1>",
    ),
]
