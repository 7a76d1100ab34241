"""Plans that run all of Sinkhorn's iterations in one launch.

Each problem has one block or, in a solve, a crew of them, each with its own copy of the state.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xkern.plugin import ITEMSIZE, Plan
from xkern_cupy_rawkernel._crews import COUNTER_BYTES, CrewLayout, bind, goal
from xkern_cupy_rawkernel._patches import THREADS
from xkern_cupy_rawkernel._rounding import ceil_div, power_of_two_above, round_up
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu, Kernel
from xkern_cupy_rawkernel._sinkhorn_problem import POINTERS, RUN, Teams, Transport, padded

# More than the kernels' static shared memory.
_RESERVED = 8192
WARP = 32
# A multiprocessor holds 16 blocks of one warp if each has no more shared memory than this.
_WARP_BYTES = 13 << 10
# Full blocks finish a problem sooner, so warps pay only with more to a multiprocessor than this.
_WARP_PROBLEMS = 4


def block_kernel(name: str, working: str, held: str, threads: int = THREADS) -> Kernel:
    entry = f"sinkhorn_block_{name}<{CTYPE[working]}, {held}>"
    return Kernel(f"sinkhorn_{name}{'_warp' * (threads == WARP)}.cu", entry)


def _threads(gpu: Gpu, p: Transport) -> int:
    """Those of a block. A half-step of a tiny problem is mostly waiting, which others can fill."""
    tiny = _vector_bytes(p) + _cost_bytes(p, 1) <= _WARP_BYTES
    return WARP if tiny and p.groups > _WARP_PROBLEMS * gpu.multiprocessors else THREADS


def _description(gpu: Gpu, p: Transport, crew: int = 1) -> str:
    lone = "one warp" if _threads(gpu, p) == WARP else "one block"
    return f"{lone if crew == 1 else f'{crew} blocks'} to a problem"


def fits(gpu: Gpu, p: Transport) -> bool:
    """Whether a block can hold a problem's state."""
    return _vector_bytes(p) + _RESERVED <= gpu.max_shared


def is_cached(gpu: Gpu, p: Transport, crew: int = 1) -> bool:
    """Whether a block can hold its share of the cost too, in both orientations."""
    return _vector_bytes(p) + _cost_bytes(p, crew) + _RESERVED <= gpu.max_shared


def heights(p: Transport, crew: int) -> tuple[int, ...]:
    """The most points of each side that one block of a crew takes."""
    return tuple(ceil_div(size, crew) for size in p.sizes)


def scratch_bytes(gpu: Gpu, p: Transport, crew: int) -> int:
    states = 0 if fits(gpu, p) else crew * _vector_bytes(p)
    return 0 if crew == 1 else p.groups * (_crew_layout(p, crew).pitch + states)


def _crew_layout(p: Transport, crew: int) -> CrewLayout:
    board = round_up(2 * max(*p.sizes, crew) * ITEMSIZE[p.spec.working], COUNTER_BYTES)
    return CrewLayout(crew, heights(p, crew), board, COUNTER_BYTES + 2 * board)


def _vector_bytes(p: Transport) -> int:
    """The state, and for a solve two copies of the potentials."""
    return p.state_bytes * 3 // 2 if p.spec.primitive == "sinkhorn_solve" else p.state_bytes


def _cost_bytes(p: Transport, crew: int) -> int:
    pairs = zip(heights(p, crew), reversed(p.sizes), strict=True)
    return sum(rows * (padded(depth) * ITEMSIZE[p.spec.working] + 16) for rows, depth in pairs)


def _launching(gpu: Gpu, p: Transport, name: str, crew: int, *constants: Any) -> dict[str, Any]:
    """How to bind the kernel `sinkhorn_block_{name}`, whose last parameters are `constants`."""
    cached, threads = is_cached(gpu, p, crew), _threads(gpu, p)
    held = "kCost" if cached else "kState" if fits(gpu, p) else "kNeither"

    def teams(side: int) -> Teams:
        rows = heights(p, crew)[side]
        most = max(threads // power_of_two_above(rows), 1)
        if not cached:
            return p.teams(side, THREADS if crew == 1 else most * p.sizes[side])
        lanes = min(most, power_of_two_above(padded(p.sizes[1 - side]) // RUN), 32)
        return 32 // lanes, lanes

    return {
        "kernel": block_kernel(name, p.spec.working, held, threads),
        "grid": p.groups * crew,
        "block": threads,
        "constants": (p.struct(teams), *constants),
        "shared": fits(gpu, p) * _vector_bytes(p) + cached * _cost_bytes(p, crew),
    }


def steps_plan(gpu: Gpu, p: Transport) -> Plan:
    launch = gpu.bind(**_launching(gpu, p, "steps", 1, p.spec.params["steps"]), pointers=POINTERS)
    return Plan(lambda at, _, stream: launch(stream, *at), 0, _description(gpu, p))


def solve_plan(gpu: Gpu, p: Transport, crew: int = 1) -> Plan:
    """A lone block must hold the state. Crews may have a block for each multiprocessor in all."""
    layout = _crew_layout(p, crew)
    launching = _launching(gpu, p, "solve", crew, goal(p.spec), layout)
    launch, reset = bind(gpu, p.groups, layout, **launching, pointers=POINTERS + 3)

    def run(at: Sequence[int], scratch: int, stream: int) -> None:
        reset(stream, scratch)
        # The kernel's ninth operand, omega, is omitted.
        launch(stream, *at[:8], 0, *at[8:], scratch)

    return Plan(run, scratch_bytes(gpu, p, crew), _description(gpu, p, crew))
