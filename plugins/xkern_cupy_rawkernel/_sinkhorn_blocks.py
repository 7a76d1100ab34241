"""Plans that give each Sinkhorn problem one block, and run all iterations in one launch."""

from __future__ import annotations

from typing import Any

from xkern.plugin import ITEMSIZE, Plan
from xkern_cupy_rawkernel._patches import THREADS
from xkern_cupy_rawkernel._rounding import power_of_two_above
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu, Kernel, Launch
from xkern_cupy_rawkernel._sinkhorn_problem import POINTERS, RUN, Teams, Transport, padded

# More than the kernels' static shared memory.
_RESERVED = 8192
_DESCRIPTION = "one block to a problem"


def block_kernel(name: str, working: str, cached: bool) -> Kernel:
    entry = f"sinkhorn_block_{name}<{CTYPE[working]}, {int(cached)}>"
    return Kernel(f"sinkhorn_{name}.cu", entry)


def fits(gpu: Gpu, p: Transport) -> bool:
    """Whether a block can hold a problem's state."""
    return _vector_bytes(p) + _RESERVED <= gpu.max_shared


def is_cached(gpu: Gpu, p: Transport) -> bool:
    """Whether a block can hold the cost too, in both orientations."""
    return _vector_bytes(p) + _cost_bytes(p) + _RESERVED <= gpu.max_shared


def _vector_bytes(p: Transport) -> int:
    """The state, and for a solve two copies of the potentials."""
    return p.state_bytes * 3 // 2 if p.spec.primitive == "sinkhorn_solve" else p.state_bytes


def _cost_bytes(p: Transport) -> int:
    n, m = p.sizes
    return (n * padded(m) + m * padded(n)) * ITEMSIZE[p.spec.working] + 16 * (n + m)


def _bind(gpu: Gpu, p: Transport, name: str, pointers: int, *constants: Any) -> Launch:
    """The kernel `sinkhorn_block_{name}`, whose last parameters are `constants`."""
    cached = is_cached(gpu, p)

    def teams(side: int) -> Teams:
        if not cached:
            return p.teams(side, THREADS)
        most = max(THREADS // power_of_two_above(p.sizes[side]), 1)
        lanes = min(most, power_of_two_above(padded(p.sizes[1 - side]) // RUN), 32)
        return 32 // lanes, lanes

    return gpu.bind(
        block_kernel(name, p.spec.working, cached),
        grid=p.groups,
        block=THREADS,
        pointers=pointers,
        constants=(p.struct(teams), *constants),
        shared=_vector_bytes(p) + cached * _cost_bytes(p),
    )


def steps_plan(gpu: Gpu, p: Transport) -> Plan:
    launch = _bind(gpu, p, "steps", POINTERS, p.spec.params["steps"])
    return Plan(lambda at, _, stream: launch(stream, *at), 0, _DESCRIPTION)


def solve_plan(gpu: Gpu, p: Transport) -> Plan:
    params = p.spec.params
    symmetric = bool(params.get("symmetric")) and p.sizes[0] == p.sizes[1]
    limits = float(params["tol"]), bool(params["floor"]), params["max_iter"], symmetric
    launch = _bind(
        gpu, p, "solve", POINTERS + 2, (*limits, *(x.strides for x in p.spec.results[4:]))
    )
    # The kernel's ninth operand, omega, is omitted.
    return Plan(lambda at, _, stream: launch(stream, *at[:8], 0, *at[8:]), 0, _DESCRIPTION)
