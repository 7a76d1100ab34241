"""The host's side of `pair_settle.cu`, which follows a product of float16 points in their type."""

from __future__ import annotations

from typing import NamedTuple

from xkern.plugin import Spec
from xkern_cupy_rawkernel._boxes import LINE
from xkern_cupy_rawkernel._half_points import Clouds
from xkern_cupy_rawkernel._pair_methods import Method, Sweep
from xkern_cupy_rawkernel._pair_plan import bind_to
from xkern_cupy_rawkernel._pair_problem import Window, lay_out
from xkern_cupy_rawkernel._pair_specs import profile_of
from xkern_cupy_rawkernel._rounding import round_up
from xkern_cupy_rawkernel._runtime import Gpu, Kernel, Launch

# The nanoseconds that it adds where no value is in doubt, and for a feature of a square that is.
_LEAST, _RETAKING = 3500, 12
# A square has one block, which leaves the device idle on a deep product. So much of that counts.
_RISK = 0.03

_THREADS, _SHARED = 128, 50 << 10
_RESIDENT = 2
_WATCHERS = 3


class Settling(NamedTuple):
    """`Settling` in `pair_settle.cu`."""

    squares: int
    census: int
    """Its offset in scratch."""
    watchers: int
    """Those that took it."""
    slices: int
    """Of the features, in the product."""


def time(spec: Spec) -> float:
    return _LEAST + _RISK * _RETAKING * spec.sizes["k"]


def census_bytes(gpu: Gpu) -> int:
    return round_up(8 * _WATCHERS * gpu.multiprocessors, 256)


def bind(spec: Spec, gpu: Gpu, clouds: Clouds, census: int, blocks: int, slices: int) -> Launch:
    """After a product by so many blocks."""
    across = ", ".join(str(cloud.across).lower() for cloud in clouds)
    entry = f"pair_settle<{profile_of(spec)}, {across}>"
    kernel = Kernel("pair_settle.cu", entry, since=90, until=90)
    sweep = Sweep(kernel, _THREADS, _SHARED, LINE, LINE)
    window = Window(*(spec.sizes[axis] for axis in "gij"))
    problem = lay_out(spec, Method("", (sweep,), LINE, 1, band=32), window, None).problem
    settling = Settling(problem.blocks(sweep), census, _WATCHERS * blocks, slices)
    grid = min(settling.squares, _RESIDENT * gpu.multiprocessors)
    x, y = (cloud.in_tiles(LINE, 1) for cloud in clouds)
    return bind_to(gpu, problem, kernel, grid, _THREADS, settling, x, y, shared=_SHARED)
