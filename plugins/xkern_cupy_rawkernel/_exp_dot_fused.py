"""Plans for the two fused kernels of `exp_dot`, which take values of any range."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from xkern.plugin import ITEMSIZE, Plan
from xkern_cupy_rawkernel._exp_dot_problem import Problem, Side
from xkern_cupy_rawkernel._patches import THREADS
from xkern_cupy_rawkernel._rounding import ceil_div, power_of_two_above
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu, Kernel, Launch

TILE = 64

_RUN = 32
# What a block's start and end cost, and the launch that joins slices, in passes of a thread's loop.
_BLOCK_PASSES = 3
_MERGE_PASSES = 8
_MAX_SLICES = 1024


def streams_kernel(working: str, rows: int, steps: int, left: str, right: str) -> Kernel:
    entry = f"exp_dot_streams<{CTYPE[working]}, {rows}, {steps}, {left}, {right}>"
    return Kernel("exp_dot_streams.cu", entry)


def merge_kernel(working: str) -> Kernel:
    return Kernel("exp_dot_streams.cu", f"exp_dot_merge<{CTYPE[working]}>")


def tiles_kernel(working: str, access: str) -> Kernel:
    return Kernel("exp_dot_tiles.cu", f"exp_dot_tiles<{CTYPE[working]}, {access}>")


def _packed_or_any(p: Problem, *sides: Side) -> str:
    """For loads that are too small a part of a kernel to deserve a third compilation."""
    return "kAny" if p.access(*sides) == "kAny" else "kPacked"


def _share(teams: int, inner: int, passes: int, most_slices: int, resident: int) -> tuple[int, int]:
    """The lanes of a team and the slices of the depth that take the fewest passes in all."""
    most_lanes = min(power_of_two_above(passes), THREADS // inner)
    # Along a contiguous depth, a few lanes would use only part of each line of memory.
    least_lanes = min(1 if inner > 1 else 8 if passes < 256 else 32, most_lanes)

    def time(choice: tuple[int, int]) -> int:
        lanes, slices = choice
        waves = ceil_div(ceil_div(teams * lanes, THREADS) * slices, resident)
        each = ceil_div(passes, lanes * slices) + _BLOCK_PASSES
        return waves * each + _MERGE_PASSES * (slices > 1)

    lanes = [1 << n for n in range(least_lanes.bit_length() - 1, most_lanes.bit_length())]
    slices = [1 << n for n in range(max(most_slices, 1).bit_length())]
    return min(itertools.product(lanes, slices), key=time)


def streams_plan(gpu: Gpu, problem: Problem, budget: int) -> Plan:
    """Teams of threads that each sum a few rows, straight from global memory."""
    short = problem.depth <= 2
    if short and min(problem.rows, problem.columns) >= 32:
        turn = not problem.result.rows_are_adjacent
    else:
        turn = problem.columns > problem.rows
    p = problem.transposed() if turn else problem
    # Four rows of four float64 would not fit in the registers.
    most = 4 if p.working == "float32" else 2
    rows, steps = (1, 4) if p.rows < 3 else (4, 1) if short else (most, 4)
    inner = 1
    if short or p.left.rows_are_adjacent:
        inner = min(32, power_of_two_above(ceil_div(p.rows, rows)))
    bands = ceil_div(p.rows, inner * rows)
    teams = p.groups * bands * p.columns * inner

    kernel = streams_kernel(p.working, rows, steps, p.access(p.left), _packed_or_any(p, p.right))
    passes, slice_bytes = ceil_div(p.depth, steps), p.results * 2 * ITEMSIZE[p.working]
    most_slices = 1 if short else min(budget // slice_bytes, _MAX_SLICES)
    lanes, slices = _share(teams, inner, passes, most_slices, gpu.resident_blocks(kernel, THREADS))
    blocks = ceil_div(teams * lanes, THREADS)
    length = ceil_div(passes, slices * lanes) * lanes * steps
    slices = ceil_div(p.depth, length)

    order = p.address_order()
    sums = gpu.bind(
        kernel,
        grid=(blocks, slices),
        block=THREADS,
        pointers=8,
        constants=(p.struct(), (inner, lanes), bands, length),
    )
    description = f"fused kernel, {lanes * slices} threads to a sum"
    if slices == 1:
        return Plan(lambda at, _, stream: sums(stream, *order(at), 0), 0, description)
    merge = gpu.bind(
        merge_kernel(p.working),
        grid=ceil_div(p.results * 32, THREADS),
        block=THREADS,
        pointers=8,
        constants=(p.struct(), slices),
    )

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        for launch in (sums, merge):
            launch(stream, *order(addresses), scratch)

    return Plan(run, slices * slice_bytes, description)


def bind_tiles(gpu: Gpu, p: Problem, repair: bool) -> Launch:
    """The tiled kernel, on all results or on those that a product left as NaN."""
    return gpu.bind(
        tiles_kernel(p.working, _packed_or_any(p, p.left, p.right)),
        grid=p.groups * ceil_div(p.rows, TILE) * ceil_div(p.columns, TILE),
        block=THREADS,
        pointers=7,
        constants=(p.struct(), int(repair)),
        shared=2 * _RUN * (TILE + 4) * (ITEMSIZE[p.working] + 4),
    )


def tiles_plan(gpu: Gpu, p: Problem) -> Plan:
    """Blocks that each compute a tile of the results through shared memory."""
    launch, order = bind_tiles(gpu, p, repair=False), p.address_order()
    description = f"fused kernel in tiles of {TILE} × {TILE}"
    return Plan(lambda at, _, stream: launch(stream, *order(at)), 0, description)
