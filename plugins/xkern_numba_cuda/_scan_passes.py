"""What a thread does with one run of steps, forward and backward, a level at a time."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from xkern_numba_cuda._memory import store
from xkern_numba_cuda._numba import cuda, device
from xkern_numba_cuda._scan_semirings import semiring
from xkern_numba_cuda._scan_streams import Stream, run_length, stream_access


class Arrays(NamedTuple):
    """One channel of the arrays of a `ScanProblem`. Packed gates are an array of their own here."""

    gate: Stream
    x: Stream
    states: Stream
    cotangent: Stream
    d_gate: Stream
    d_x: Stream
    initial: Stream
    epsilon: Stream
    start: Stream
    end: Stream
    total: Stream


def level_step(name: str, working: str, storage: str, backward: bool, levels: bool) -> Any:
    """The device function `(arrays, run, steps, j, writes, handed, carry, team)` for level `j`.

    `handed` is a local array that the previous level filled, and this one fills for the next;
    without `levels` there is only one. It returns the next carry, the run's part of `total`, and
    whether a state is in doubt.
    """
    real, length = np.dtype(working).type, run_length(working)
    ring, access = semiring(name, working), stream_access(working, storage)
    fetch, put, element = access.fetch, access.put, access.element
    times, plus, through, shares, absent = (
        ring.times,
        ring.plus,
        ring.through,
        ring.shares,
        ring.zero,
    )
    advance = _advance("real" if backward else name, working)
    zero, reads_x = real(0), levels or name != "real"

    @device
    def write_end(end: Stream, j: int, state: Any) -> None:
        if end.address:
            store(end.address, end.first + j * end.level, end.code, state)

    @device
    def forward(
        a: Arrays, run: Any, steps: int, j: int, writes: bool, handed: Any, carry: Any, team: Any
    ) -> Any:
        gate, x = cuda.local.array(length, real), cuda.local.array(length, real)
        fetch(a.gate, run, j, gate)
        fetch(a.x, run, j, x)
        if levels and j > 0:
            epsilon = element(a.epsilon, 0, 0, absent)
            for k in range(length):
                x[k] = times(plus(handed[k], epsilon), x[k])
        carry, state, doubt = advance(run, gate, x, handed, carry, team)
        if writes:
            put(a.states, run, j, x)
            if (run[2] > 0) & (run[0] + length >= steps):
                write_end(a.end, j, state)
        return carry, zero, doubt

    @device
    def fetch_before(a: Arrays, run: Any, steps: int, j: int, values: Any) -> None:
        """The states before the run's steps, which lie one step further on in this pass."""
        ends = (run[2] == 0) | (run[0] + length >= steps)
        if ends:
            beyond = element(a.initial, 0, j, absent)
        else:
            beyond = element(a.states, run[0] + length, j, absent)
        fetch(a.states, run, j, values)
        for k in range(length - 1):
            later = values[k + 1]
            values[k] = later if k + 1 < run[2] else beyond
        values[length - 1] = beyond

    @device
    def backward_(
        a: Arrays, run: Any, steps: int, j: int, writes: bool, handed: Any, carry: Any, team: Any
    ) -> Any:
        gate, x = cuda.local.array(length, real), cuda.local.array(length, real)
        before, seed = cuda.local.array(length, real), cuda.local.array(length, real)
        below, drive = cuda.local.array(length, real), cuda.local.array(length, real)
        keep, add = cuda.local.array(length, real), cuda.local.array(length, real)
        fetch(a.gate, run, j, gate)
        fetch(a.x, run if reads_x else (run[0], run[1], run[1]), j, x)
        fetch(a.cotangent, run, j, seed)
        fetch_before(a, run, steps, j, before)
        linked, epsilon = levels and j > 0, absent
        if linked:
            epsilon = element(a.epsilon, 0, 0, absent)
            fetch_before(a, run, steps, j - 1, below)
        for k in range(length):
            term = times(plus(below[k], epsilon), x[k]) if linked else x[k]
            keep[k], add[k] = shares(times(gate[k], before[k]), term)
            gate[k] = through(keep[k], gate[k])
            drive[k] = gate[k] * seed[k] + handed[k]
        carry, state, doubt = advance(run, gate, drive, handed, carry, team)
        total = zero
        for k in range(length):
            whole, exists = seed[k] + handed[k], (run[1] <= k) & (k < run[2])
            gate[k], drive[k] = through(whole * keep[k], before[k]), whole * add[k]
            if linked:
                down, split = through(drive[k], x[k]), shares(below[k], epsilon)
                handed[k], drive[k] = down * split[0], through(drive[k], plus(below[k], epsilon))
                total += down * split[1] if exists else zero
            elif exists & (a.d_gate.address == 0):
                total += gate[k]
        if writes:
            put(a.d_x, run, j, drive)
            if a.d_gate.address:
                put(a.d_gate, run, j, gate)
            if (run[2] > 0) & (run[0] + length >= steps):
                write_end(a.end, j, state)
        return carry, total, doubt

    return backward_ if backward else forward


def _advance(name: str, working: str) -> Any:
    real, length, ring = np.dtype(working).type, run_length(working), semiring(name, working)
    times, plus, then, append, suspect = ring.times, ring.plus, ring.then, ring.append, ring.suspect
    identity = ring.identity

    @device
    def advance(run: Any, gain: Any, x: Any, before: Any, carry: Any, team: Any) -> Any:
        """Take the run's steps: `x` becomes the state after each, and `before` the one before it.

        Summaries only find the state in which the run begins; the steps themselves are the loop's.
        """
        lanes, span, exchange = team
        state = real(carry[1])
        if span > lanes:
            own = identity
            for k in range(length):
                if (run[1] <= k) & (k < run[2]):
                    own = then(own, (np.float64(gain[k]), np.float64(x[k])))
            start, carry = append(own, carry, lanes, span, exchange)
            state = real(start[1])
        for k in range(length):
            before[k], after = state, plus(times(gain[k], state), x[k])
            x[k] = state = after if (run[1] <= k) & (k < run[2]) else state
        if span > lanes:
            return carry, state, suspect(state)
        return (carry[0], np.float64(state)), state, False

    return advance
