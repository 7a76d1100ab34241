"""The four semirings, and how the threads of a block carry a state through time.

A stretch of steps amounts to a map s -> gain ⊗ s ⊕ value. Maps are pairs of float64, so that a
product of float32 gates does not underflow beside a large state.
"""

from __future__ import annotations

import functools
import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from xkern_numba_cuda._intrinsics import WARP, exp2, log1p, rounded_product, shuffle, shuffle_up
from xkern_numba_cuda._numba import cuda, device

# Beyond this gain, a real map may be the difference of two huge numbers where the loop's state
# stays small. It then gives NaN, which has the sequence run again step by step.
_MAX_GAIN = 2.0**20


@functools.cache
def semiring(name: str, working: str) -> SimpleNamespace:
    """Device functions for the semiring `name`, as accurate as the type `working` needs."""
    real = np.dtype(working).type
    is_real, is_log, multiplies = name == "real", name == "log", name in ("real", "max-times")
    zero, one, nan, inf, log2e = map(real, (0, 1, math.nan, math.inf, 1 / math.log(2)))
    identity = (np.float64(1), np.float64(0)) if multiplies else (np.float64(0), np.float64(-inf))

    @device
    def times(a: Any, b: Any) -> Any:
        return rounded_product(a, b) if multiplies else a + b

    @device
    def through(gradient: Any, other: Any) -> Any:
        """A gradient taken back through ⊗ with `other`."""
        return gradient * other if multiplies else gradient

    @device
    def ratio(a: Any, b: Any) -> Any:
        return one if a == b else exp2(-abs(real(a - b)) * log2e)

    @device
    def plus(a: Any, b: Any) -> Any:
        if is_real:
            return a + b
        larger = a if (a >= b) | (a != a) else b
        return larger + log1p(ratio(a, b)) if is_log else larger

    @device
    def shares(a: Any, b: Any) -> Any:
        """The derivatives of `a ⊕ b` in `a` and `b`."""
        if is_real:
            return one, one
        if not multiplies and (a == -inf) & (b == -inf):
            return zero, zero
        part = ratio(a, b) if is_log else zero if (a >= b) | (a < b) else nan
        larger = one / (one + part) if is_log else one + part
        return (larger, part * larger) if a >= b else (part * larger, larger)

    @device
    def suspect(state: Any) -> bool:
        """Whether a state may owe its value to the order of evaluation. Later steps keep it so."""
        return not (abs(state) if multiplies else state) < inf

    @device
    def then(first: Any, second: Any) -> Any:
        return times(first[0], second[0]), plus(times(second[0], first[1]), second[1])

    @device
    def checked(first: Any, second: Any) -> Any:
        gain, value = then(first, second)
        return gain, math.nan if is_real and abs(second[0]) > _MAX_GAIN else value

    @device
    def append(own: Any, running: Any, lanes: int, span: int, exchange: Any) -> Any:
        """`running` followed by the slots before this thread's, and by all the channel's slots.

        The whole block calls it. `span` neighbouring threads hold every slot of `lanes` channels.
        """
        thread, width = cuda.threadIdx.x, min(span, WARP)
        lane, distance = thread & (width - 1), lanes
        while distance < width:
            earlier = shuffle_up(own[0], distance), shuffle_up(own[1], distance)
            if lane >= distance:
                own = checked(earlier, own)
            distance *= 2
        earlier = shuffle_up(own[0], lanes & (WARP - 1)), shuffle_up(own[1], lanes & (WARP - 1))
        before, last = running, width - lanes + (lane & (lanes - 1))
        if span <= WARP:
            source = (thread - lane + last) & (WARP - 1)
            running = checked(running, (shuffle(own[0], source), shuffle(own[1], source)))
        else:
            cuda.syncthreads()  # The previous call has finished reading.
            if lane == last:
                exchange[2 * thread], exchange[2 * thread + 1] = own
            cuda.syncthreads()  # Every warp's summary is written.
            warp = thread & -span
            while warp < (thread & -span) + span:
                if warp == thread - lane:
                    before = running
                at = 2 * (warp + last)
                running = checked(running, (exchange[at], exchange[at + 1]))
                warp += WARP
        return checked(before, earlier) if lane >= lanes else before, running

    return SimpleNamespace(
        identity=identity,
        zero=real(identity[1]),
        times=times,
        through=through,
        plus=plus,
        shares=shares,
        suspect=suspect,
        then=then,
        checked=checked,
        append=append,
    )
