"""`pair_matrix`: the fastest of several ways."""

from xkern_cupy_rawkernel._half_points import ALIGN
from xkern_cupy_rawkernel._pair_matrix import plan
from xkern_cupy_rawkernel._runtime import Kernel

__all__ = ["KERNELS", "plan"]

_POLYNOMIAL = "Profile<double, kPolynomial, false, 3>"
_TILE = "Reading<float, true, true>, Reading<double, false, false>, 64, 64, 32, 32, 32, 3"
_GAUSSIAN = "Profile<double, kGaussian>"
_TANH = "Profile<float, kTanh>"
_THIN = "Reading<Half, true, false>, Reading<u8, false, true>, 16, 16, 16, 16, 16, 3"
_DEEP = "Reading<double, true, true>, Reading<float, true, false>, 64, 48, 16, 24, 32, 3"
_UNEVEN = "Reading<double, true, true>, Reading<double, false, true>, 64, 96, 32, 48, 16, 4"
_HALVES = (
    "<BFloat16, kWatched, false, true, 128, 256, 4, 2, 4, 2>, BFloat16, true, false, false, true",
    "<Half, kCounted, true, false, 192, 192, 4, 1, 1, 1, 24, 4>, Half, true, false, false",
    "<Half, kCounted, false, true, 256, 128, 4, 1, 1, 2, 48, 8>, Half, true, false, true, true",
    "<Half, kRetaken, true, false, 256, 80, 4, 2>, float, false, true, false",
    "<BFloat16, kCounted, false, false, 128, 80, 8, 1, 4, 2, 4, 8>, BFloat16, true, false, false",
    "<Half, kWidened, false, true, 64, 64, 8, 2>, Half, false, false, true",
)
_CLUSTERS = (
    "HalfTile<BFloat16, kWatched, true, false, 128, 128, 6, 1>, BFloat16, true, 1, true",
    "Unboxed<HalfTile<Half, kCounted, false, true, 64, 64, 6, 1>>, Half, false, 3, false",
)

KERNELS = [
    ALIGN,
    *(
        Kernel("pair_halves.cu", f"pair_halves<{_TANH}, HalfTile{z}>", since=90, until=90)
        for z in _HALVES
    ),
    *(
        Kernel("pair_half_cluster.cu", f"pair_half_cluster<{_TANH}, {z}>", since=90, until=90)
        for z in _CLUSTERS
    ),
    Kernel(
        "pair_dots.cu",
        f"pair_dots<{_POLYNOMIAL}, DoubleTile<{_TILE}>, Half, 2, false, false>",
        since=80,
    ),
    Kernel(
        "pair_dots.cu",
        f"pair_dots<{_GAUSSIAN}, DoubleTile<{_THIN}>, double, 3, true, true>",
        since=80,
    ),
    Kernel(
        "pair_shares.cu", f"pair_shares<{_POLYNOMIAL}, DoubleTile<{_DEEP}>, float, 1>", since=80
    ),
    Kernel("pair_waves.cu", f"pair_waves<{_GAUSSIAN}, double, float, double>", since=80),
    Kernel("pair_waves.cu", f"pair_waves_join<{_GAUSSIAN}, double, float>", since=80),
    Kernel(
        "pair_dots.cu",
        f"pair_dots<{_POLYNOMIAL}, DoubleTile<{_UNEVEN}>, double, 2, true, false>",
        since=80,
    ),
    Kernel("pair_join.cu", "pair_join<Profile<float, kLaplacian>, 8, 1>"),
    Kernel("pair_join.cu", f"pair_join_dense<{_TANH}, Half, 2>"),
    Kernel("pair_join.cu", f"pair_join_dense<{_GAUSSIAN}, double, 1>"),
    Kernel("pair_join.cu", "pair_join<Profile<double, kTanh>, 1, 4>"),
    Kernel("pair_columns.cu", f"pair_columns<{_POLYNOMIAL}, 2, double>"),
    Kernel(
        "pair_tiles.cu",
        f"pair_tiles<Differences<{_POLYNOMIAL}, 16, 0>, Matrix<{_POLYNOMIAL}, 16, float>, 1>",
    ),
]
