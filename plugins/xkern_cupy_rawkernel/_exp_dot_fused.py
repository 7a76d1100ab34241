"""Plans for the two fused kernels of `exp_dot`, which take values of any range."""

from __future__ import annotations

from collections.abc import Sequence

from xkern.plugin import ITEMSIZE, Plan
from xkern_cupy_rawkernel._exp_dot_problem import Problem, Side
from xkern_cupy_rawkernel._patches import THREADS, power_of_two_above
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu, Kernel, Launch, ceil_div

TILE = 64

_RUN = 32
# Passes of a thread's loop over which the cost of joining a team's sums is spread.
_PASSES = 16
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

    passes = ceil_div(p.depth, steps)
    wanted = 2 * gpu.multiprocessors * THREADS
    # Fewer than 8 lanes would use only part of each cache line.
    lanes = max(passes // _PASSES, wanted // teams // 2 + 1, 8 if inner == 1 else 1)
    lanes = min(power_of_two_above(min(lanes, passes)), THREADS // inner)
    blocks = ceil_div(teams * lanes, THREADS)
    slice_bytes = p.results * 2 * ITEMSIZE[p.working]
    slices = min(8 * wanted // (blocks * THREADS), passes // (lanes * _PASSES), _MAX_SLICES)
    slices = max(min(slices, budget // slice_bytes), 1)
    length = ceil_div(passes, slices * lanes) * lanes * steps
    slices = ceil_div(p.depth, length)

    order = p.address_order()
    sums = gpu.bind(
        streams_kernel(p.working, rows, steps, p.access(p.left), _packed_or_any(p, p.right)),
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
