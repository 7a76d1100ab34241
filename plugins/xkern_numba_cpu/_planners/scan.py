"""Plans `scan`, `rrnn` and their backward passes, as sweeps of groups of channels through time.

Few long sequences are cut into segments, which then count as channels. For each level, a sweep
summarises the segments, and a float64 scan of the summaries gives the states in which they begin.
A last sweep writes the results, and a sequence whose summaries went out of range is run again.
The cut depends on the shape and the budget, never on the threads. `_scan_stretches` does the same
for the simplest such problems, without sweeps.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence

import numpy as np

from xkern.plugin import Decline, Plan, ScanArray, ScanProblem, Spec
from xkern_numba_cpu import _scan_trust as trust
from xkern_numba_cpu._scan_call import RECORDS
from xkern_numba_cpu._scan_direct_choice import plan_direct
from xkern_numba_cpu._scan_launch import Sweep
from xkern_numba_cpu._scan_pass import Pass, constant, identity, staggered
from xkern_numba_cpu._scan_stretches import plan_stretches
from xkern_numba_cpu._simd import VECTOR_BYTES

# The most values in a step, and the fewest steps, for segments. Without a logarithm a step is so
# cheap that three sequences side by side take less time than reading them twice.
_WORTH_CUTTING = {"log": (16, 0)} | dict.fromkeys(("real", "max-plus", "max-times"), (2, 2**16))
_LEAST_SEGMENT = 512
_MAX_LANES = 512


class _Segmented:
    """Segments of `length` steps and a tail, which has at least one step and runs after them.

    The scratch starts with float64 records [row, segment, channel], in which the tail is the last
    segment. The rows are each level's first states, each level's final states, and two of sums: a
    summary's gain and value, or the total.
    """

    def __init__(
        self, whole: Pass, length: int, working: str, sweep: Callable[[Pass, str], Sweep]
    ) -> None:
        order, (_, *batch), count = whole.order, whole.batch, (whole.steps - 1) // length
        self._whole, self._count, self._shape = whole, count, (2 * order + 2, count + 1, *batch)
        self._ring = "real" if whole.backward else whole.semiring
        self._may_underflow = trust.may_underflow(self._ring, working)
        self.description = f"time in {count} segments"
        parts, sums = self._parts(length), 2 * order

        nothing = constant(identity(self._ring)[0])._replace(level=1)
        # Each summary goes to the next segment's place, so that scanning them gives first states.
        summary = parts.having(subtotal=nothing, total=self._rows(sums, 1), end=None)
        self._levels = [
            (sweep(summary._replace(summarised=n), working), sweep(self._fold(n), "float64"))
            for n in range(order)
        ]
        totalled = "total" in whole.arrays
        self._write = sweep(parts.having(total=self._rows(sums) if totalled else None), working)
        tail = whole.moved(count * length).having(
            start=self._rows(order, count - 1),
            subtotal=self._rows(sums, count) if totalled else None,
        )
        # The final state is wanted twice: to be checked, and perhaps as a result.
        self._tails = [sweep(tail.having(end=self._rows(order, count)), working)]
        self._tails += [sweep(tail, working)] if "end" in whole.arrays else []
        self._again = {
            place: sweep(whole.moved(0, (0, *place))._replace(batch=(1, 1, 1, 1)), working)
            for place in np.ndindex(*batch)
        }
        sweeps = [x for pair in self._levels for x in pair]
        sweeps += [self._write, *self._tails, *self._again.values()]
        self._record_bytes = -(-8 * math.prod(self._shape) // VECTOR_BYTES) * VECTOR_BYTES
        self.scratch_bytes = self._record_bytes + max(x.scratch_bytes for x in sweeps)

    def __call__(self, addresses: Sequence[int], scratch: int, stream: int) -> None:
        memory = (ctypes.c_double * math.prod(self._shape)).from_address(scratch)
        records = np.ctypeslib.as_array(memory).reshape(self._shape)
        arguments, order = (addresses, scratch + self._record_bytes, scratch), self._whole.order
        gains, values = records[-2:]
        records[:order] = 0
        gains[0], values[0] = identity(self._ring)
        forgetful = np.zeros((order, self._count - 1, *self._shape[2:]), bool)
        for level, (summarise, fold) in enumerate(self._levels):
            summarise.run(*arguments)
            forgetful[-1 - level if self._whole.backward else level] = gains[1:-1] == 0
            if self._ring == "real":
                values[trust.amplifies(gains)] = math.nan
            fold.run(*arguments)
        self._write.run(*arguments)
        with np.errstate(all="ignore"):
            records[-2, -1] = records[-2, :-1].sum(0)
        for tail in self._tails:
            tail.run(*arguments)
        ends = records[order : 2 * order]
        sound = trust.in_range(self._ring, ends)
        if self._may_underflow:
            with np.errstate(all="ignore"):
                sound[:, :-2] &= ~forgetful | trust.agree(ends[:, :-2], records[:order, 1:-1])
        if not sound.all():
            for place in np.argwhere(~sound.all((0, 1))):
                self._again[tuple(place)].run(*arguments)

    def _rows(self, row: int, segment: int = 0) -> ScanArray:
        level, *batch = (math.prod(self._shape[axis + 1 :]) for axis in range(len(self._shape)))
        offset = row * level + segment * batch[0]
        return ScanArray(RECORDS, "float64", offset, tuple(batch), 0, level)

    def _parts(self, length: int) -> Pass:
        """The segments as channels, from their first states to their final ones."""
        whole = self._whole
        arrays = {
            name: x._replace(batch=(x.step * length, *x.batch[1:]))
            for name, x in whole.arrays.items()
        }
        if whole.backward:
            states = arrays["states"]
            arrays["initial"] = states._replace(offset=states.offset + states.step * length, step=0)
        parts = whole._replace(steps=length, batch=(self._count, *whole.batch[1:]), arrays=arrays)
        return parts.having(start=self._rows(0), end=self._rows(whole.order))

    def _fold(self, index: int) -> Pass:
        """The scan of the summaries of the level that the pass takes `index`-th."""
        whole = self._whole
        level = whole.order - 1 - index if whole.backward else index
        rows = {"gate": 2 * whole.order, "x": 2 * whole.order + 1, "states": level}
        step = math.prod(whole.batch)
        arrays = {name: self._rows(row)._replace(step=step) for name, row in rows.items()}
        start = whole.arrays["start"]
        arrays["start"] = start._replace(offset=start.offset + level * start.level)
        return Pass(self._ring, 1, False, False, self._count, whole.batch, arrays)


def plan(spec: Spec) -> Plan | Decline:
    problem, budget = ScanProblem.of(spec), spec.max_memory
    if stretches := plan_stretches(problem, spec.working, spec.threads, budget):
        return stretches
    whole = Pass.of(problem)

    def sweep(work: Pass, working: str, budget: int | None = budget and budget // 2) -> Sweep:
        return Sweep(work, working, spec.threads, budget, len(spec.operands) + len(spec.results))

    count = min(_MAX_LANES // problem.channels, problem.steps // _LEAST_SEGMENT)
    values, steps = _WORTH_CUTTING[problem.semiring]
    few = problem.channels * problem.order <= values and problem.steps >= steps
    if few and count > 4 * (problem.order + 1):
        segmented = _Segmented(whole, staggered(problem.steps // count), spec.working, sweep)
        if budget is None or segmented.scratch_bytes <= budget:
            return Plan(segmented, segmented.scratch_bytes, segmented.description)

    if direct := plan_direct(problem, spec.working, spec.threads):
        return direct
    single = sweep(whole, spec.working, budget)
    needed = single.scratch_bytes
    if budget is not None and needed > budget:
        return Decline(f"its smallest tile needs {needed} bytes", needed)
    # It has no records, and so ignores the stream that it gets in their place.
    return Plan(single.run, needed, single.description)
