"""The kernel of `scan`, `rrnn` and their backward passes, which is bound by memory.

A thread holds a run of steps of one channel. The threads of a channel cover a tile of consecutive
runs, and scan their summaries to find the state in which each begins (see `ScanTiling`). All levels
of a tile are taken before the next, so interleaved values come from the cache.

With one segment there is one launch. With several, phase j < q stores each segment's summary of
the j-th level that the pass takes, and phase q writes the results. Phase q + 1, with one block for
all segments, ends as a single segment does: it adds up `total`, and runs again, with one thread
each, the channels whose states were not all finite.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from xkern_numba_cuda._kernel import Kernel, kernel_factory
from xkern_numba_cuda._memory import load_vector, store, store_vector
from xkern_numba_cuda._numba import cuda, device
from xkern_numba_cuda._scan_passes import Arrays, level_step
from xkern_numba_cuda._scan_semirings import semiring
from xkern_numba_cuda._scan_streams import run_length, stream_access, stream_of

MAX_ORDER = 32


def _fold(ring: Any) -> Any:
    identity, checked, append = ring.identity, ring.checked, ring.append

    @device
    def fold(scratch: int, first: int, count: int, slot: int, running: Any, team: Any) -> Any:
        """`running` followed by the `count` maps in `scratch` from `first` on."""
        lanes, span, exchange = team
        each, own = (count * lanes + span - 1) // span, identity
        for n in range(slot * each, min(count, slot * each + each)):
            own = checked(own, load_vector(np.float64, 2, scratch, 2 * (first + n)))
        return append(own, running, lanes, span, exchange)[1]

    return fold


@kernel_factory
def scan(
    name: str, working: str, storage: str, backward: bool, levels: bool, threads: int
) -> Kernel:
    """For the semiring `name`. `levels` says whether the order may be above 1."""
    real, length = np.dtype(working).type, run_length(working)
    carried, sums = semiring("real" if backward else name, working), semiring("real", working)
    take = level_step(name, working, storage, backward, levels)
    element = stream_access(working, storage).element
    fold, fold_sums, append_sums = _fold(carried), _fold(sums), sums.append
    identity, absent, nothing = carried.identity, carried.zero, sums.identity
    held, exchanged = 2 * (MAX_ORDER if levels else 1), 2 * threads

    def body(
        gate: Any,
        x: Any,
        states: Any,
        cotangent: Any,
        d_gate: Any,
        d_x: Any,
        initial: Any,
        epsilon: Any,
        start: Any,
        end: Any,
        total: Any,
        sizes: Any,
        tiling: Any,
        scratch: int,
        phase: int,
    ) -> None:
        exchange = cuda.shared.array(exchanged, np.float64)
        carries, handed = cuda.local.array(held, np.float64), cuda.local.array(length, real)
        channels, middle, inner, steps = sizes[:4]
        order = sizes[4] if levels else 1
        lane_bits, slot_bits, segments, segment_steps, slack = tiling
        thread, lanes = cuda.threadIdx.x, 1 << lane_bits
        group, segment = divmod(cuda.blockIdx.x, segments if phase <= order else 1)
        slot = thread >> lane_bits & ((1 << slot_bits) - 1)
        member = thread >> (lane_bits + slot_bits) << lane_bits | thread & (lanes - 1)
        index = group * (threads >> slot_bits) + member
        active = index < channels
        index = index if active else 0
        rest, column = divmod(index, inner)
        channel = (*divmod(rest, middle), column)
        a = Arrays(
            stream_of(gate, channel),
            stream_of(x, channel),
            stream_of(states, channel),
            stream_of(cotangent, channel),
            stream_of(d_gate, channel),
            stream_of(d_x, channel),
            stream_of(initial, channel),
            stream_of(epsilon, channel),
            stream_of(start, channel),
            stream_of(end, channel),
            stream_of(total, channel),
        )
        written = a.d_x if backward else a.states
        lead = (written.first if written.step > 0 else ~written.first) & slack

        span = lanes << slot_bits
        begin = segment * segment_steps
        stop = min(begin + segment_steps, steps + slack) if phase <= order else 0
        count = min(phase + 1, order) if levels else 1
        while True:
            team = lanes, span, exchange
            for n in range(count):
                carry = identity
                if n != phase:
                    j = order - 1 - n if backward else n
                    carry = identity[0], np.float64(element(a.start, 0, j, absent))
                    if segment:
                        first = (n * channels + index) * segments
                        carry = fold(scratch, first, segment, slot, carry, team)
                carries[2 * n], carries[2 * n + 1] = carry
            summed, doubtful, tile = 0.0, False, begin
            while tile < stop:
                first = tile + slot * length - lead
                run = first, max(-first, 0), max(min(steps - first, length), 0) if active else 0
                for k in range(length):
                    handed[k] = 0
                for n in range(count):
                    j, carry = (
                        order - 1 - n if backward else n,
                        (carries[2 * n], carries[2 * n + 1]),
                    )
                    carry, part, doubt = take(a, run, steps, j, phase >= order, handed, carry, team)
                    carries[2 * n], carries[2 * n + 1] = carry
                    summed += part if a.total.address else 0.0
                    doubtful |= doubt
                tile += length * span >> lane_bits
            record = (min(phase, order) * channels + index) * segments
            if phase < order:
                if active & (slot == 0):
                    summary = carries[2 * count - 2], carries[2 * count - 1]
                    store_vector(scratch, 2 * (record + segment), summary)
                return
            if span == lanes:
                break
            cuda.syncthreads()  # The block's first writes of the results come before its second.
            # A doubt travels as a NaN in the total.
            if phase > order:
                tally = fold_sums(scratch, record, segments, slot, nothing, team)
            else:
                own = nothing[0], math.nan if doubtful else summed
                tally = append_sums(own, nothing, lanes, span, exchange)[1]
            if (slot != 0) | (not active):
                return
            if (segments > 1) & (phase == order):
                store_vector(scratch, 2 * (record + segment), tally)
                return
            summed = tally[1]
            if summed == summed:
                break
            span, begin, stop = lanes, 0, steps + slack
        if (a.total.address != 0) & active:
            store(a.total.address, a.total.first, a.total.code, summed)

    parameters = "8q " * len(Arrays._fields) + "5q 5q q q"
    blocks = 1 if backward and levels else 2
    return Kernel(body, parameters, threads=threads, float64=True, min_blocks=blocks)
