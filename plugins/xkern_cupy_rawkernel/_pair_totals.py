"""The host's side of `pair_total.cu`, whose kernels add sums from scratch to a gradient's results.

Each launch takes the address of its values, and then an `Outlet`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from xkern.plugin import Spec
from xkern_cupy_rawkernel._pair_problem import strides_of
from xkern_cupy_rawkernel._rounding import ceil_div, power_of_two_above
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu, Kernel, Launch

MOST_ALONG_Y = 65_535
"""The most blocks along a grid's second or third axis."""
_TOTAL_THREADS, _DEPOSIT_THREADS = 1024, 256


class Outlet(NamedTuple):
    """`Outlet` in `pair_kept_weights.cuh`."""

    sums: int
    rests: int = 0
    resumes: bool = False


def total(
    spec: Spec, gpu: Gpu, at: int, rows: int, width: int, dtype: str, factor: float = 1.0
) -> Launch:
    """For Q, the result `at`, from so many rows of each problem: of one value, or one a feature."""
    abreast = min(power_of_two_above(width), 32)
    strides = strides_of(spec.results[at], spec.result_axes[at])
    return gpu.bind(
        Kernel("pair_total.cu", f"pair_total<{CTYPE[spec.working]}, {CTYPE[dtype]}>"),
        grid=spec.sizes["g"] * ceil_div(width, abreast),
        block=min(max(power_of_two_above(rows) * abreast, 256), _TOTAL_THREADS),
        pointers=4,
        constants=((strides, rows, width, spec.sizes["k"], abreast, factor),),
    )


def deposit(spec: Spec, gpu: Gpu, at: int, parts: int = 1) -> Launch:
    """For the result `at`, from so many neighbouring float64 for each of its values."""
    sizes, axes = spec.sizes, spec.result_axes[at]
    rows, width = (1, sizes["k"]) if axes == ("g", "k") else (*spec.results[at].shape[1:], 1)[:2]
    return gpu.bind(
        Kernel("pair_total.cu", f"pair_deposit<{CTYPE[spec.working]}>"),
        grid=(ceil_div(rows * width, _DEPOSIT_THREADS), min(sizes["g"], MOST_ALONG_Y)),
        block=_DEPOSIT_THREADS,
        pointers=4,
        constants=((strides_of(spec.results[at], axes), sizes["g"], rows, width, parts),),
    )


def clearing(spec: Spec, gpu: Gpu, places: Iterable[int]) -> Callable[[Sequence[int], int], None]:
    """What fills these results with zeros, given the addresses of all results and the stream."""
    launches = [(deposit(spec, gpu, at, 0), at) for at in places]

    def clear(results: Sequence[int], stream: int) -> None:
        for launch, at in launches:
            launch(stream, 0, results[at], 0, 0)

    return clear
