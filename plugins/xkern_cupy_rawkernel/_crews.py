"""Launches in which each problem has a crew of blocks: the host's side of `sinkhorn_crew.cuh`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xkern.plugin import Decline, Plan, Spec
from xkern_cupy_rawkernel._patches import THREADS
from xkern_cupy_rawkernel._rounding import ceil_div, round_up
from xkern_cupy_rawkernel._runtime import Gpu, Kernel, Launch

RESET = Kernel("sinkhorn_solve.cu", "crew_reset<u64>")
COUNTER_BYTES = 128  # `kCounterBytes`.

# The core's half-step takes about this many cycles for its launches, and less for each term.
_COMPOSED = 1_200_000
_SLOW_FLOAT64_TERM = 16


class CrewLayout(NamedTuple):
    """`CrewLayout`."""

    size: int
    height: tuple[int, ...]
    board: int
    pitch: int


def goal(spec: Spec) -> tuple[Any, ...]:
    """`Goal`."""
    params = spec.params
    symmetric = bool(params.get("symmetric")) and spec.sizes["n"] == spec.sizes["m"]
    limits = float(params["tol"]), bool(params["floor"]), params["max_iter"], symmetric
    return *limits, *(x.strides for x in spec.results[4:])


def bind(
    gpu: Gpu, groups: int, layout: CrewLayout, **launching: Any
) -> tuple[Launch, Callable[[int, int], None]]:
    """The launch of the crews, and what must precede it, given the stream and their scratch."""
    if layout.size == 1:
        return gpu.bind(**launching), lambda stream, scratch: None
    reset = gpu.bind(RESET, grid=groups, block=1, pointers=1, constants=(layout,))
    return gpu.bind_together(**launching), reset


class Crews(NamedTuple):
    """Crews that each keep one state in scratch. `useful` blocks would all have work."""

    gpu: Gpu
    spec: Spec
    useful: int

    @property
    def size(self) -> int:
        """The blocks to a problem."""
        spare = self.gpu.multiprocessors // self.spec.sizes["g"] if self.gpu.cooperative else 1
        # In a sum over the crew, each thread of a block reads one block's part.
        return max(min(spare, self.useful, THREADS), 1)

    def cycles(self, terms: int, term_cycles: float, other_cycles: float) -> float:
        """Those of the batch for a half-step, given what one block does in it."""
        gpu, spec = self.gpu, self.spec
        slow = spec.working == "float64" and not gpu.fast_float64
        cycles = other_cycles + terms * (_SLOW_FLOAT64_TERM if slow else term_cycles)
        return cycles * ceil_div(spec.sizes["g"], gpu.multiprocessors)

    def refusal(self, cycles: float) -> Decline | None:
        if self.spec.progress:
            return Decline("it shows no progress")
        return Decline("exp_dot is faster on this shape") if cycles > _COMPOSED else None

    def plan(
        self,
        kernel: Kernel,
        method: str,
        state_bytes: int,
        constants: Sequence[Any],
        shared: int = 0,
        arrange: Callable[[Sequence[int]], Sequence[int]] = tuple,
    ) -> Plan | Decline:
        """`arrange` turns the primitive's addresses into the kernel's, before its scratch."""
        spec, size, groups = self.spec, self.size, self.spec.sizes["g"]
        board = round_up(8 * size, COUNTER_BYTES)
        pitch = 0 if size == 1 else COUNTER_BYTES + 2 * board
        layout, scratch_bytes = (
            CrewLayout(size, (0, 0), board, pitch),
            groups * (pitch + state_bytes),
        )
        if spec.max_memory is not None and scratch_bytes > spec.max_memory:
            return Decline("the potentials do not fit in the budget")
        launch, reset = bind(
            self.gpu,
            groups,
            layout,
            kernel=kernel,
            grid=groups * size,
            block=THREADS,
            pointers=len(arrange(range(len(spec.operands) + len(spec.results)))) + 2,
            constants=(*constants, layout),
            shared=shared,
        )

        def run(at: Sequence[int], scratch: int, stream: int) -> None:
            reset(stream, scratch)
            launch(stream, *arrange(at), scratch, scratch + groups * pitch)

        blocks = "one block" if size == 1 else f"{size} blocks"
        return Plan(run, scratch_bytes, f"{method}, {blocks} to a problem")
