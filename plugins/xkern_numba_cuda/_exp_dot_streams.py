"""`exp_dot` where nothing is worth staging: few rows, a k of 1, and the merge of segments.

All three read each element about once, and are bound by memory.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from xkern_numba_cuda._exp_dot_operands import THREADS, exp_dot_kernel, is_pending, operand_access
from xkern_numba_cuda._intrinsics import fmax
from xkern_numba_cuda._kernel import Kernel, kernel_factory
from xkern_numba_cuda._memory import load_vector
from xkern_numba_cuda._numba import cuda, device
from xkern_numba_cuda._scaled import scaled_arithmetic

_BLOCK_BITS = THREADS.bit_length() - 1
_EXCHANGE = 8 * THREADS


@kernel_factory
def rows(working: str) -> Kernel:
    """Each thread takes 4 columns, a quarter of j apart, and 4 values of k at a time.

    A team of 2^tuning[0] threads shares those columns and deals k out among itself. Its members
    are neighbours if tuning[1] says that the right side is contiguous along k; otherwise
    neighbours take neighbouring columns. Either way a warp reads consecutive addresses.
    """
    real = np.dtype(working).type
    zero, masked = real(0), (real(-np.inf), real(0))
    scaled, access = scaled_arithmetic(working), operand_access(working)
    empty, product, shrink = scaled.empty, scaled.product, scaled.shrink
    accumulate, add = scaled.accumulate, scaled.add
    fetch_four, four_factors, deliver = access.fetch_four, access.four_factors, access.deliver

    @device
    def add_four(running: Any, left: Any, side: Any, fetched: Any) -> Any:
        right = four_factors(side, fetched)
        p, q = product(left[0], right[0]), product(left[1], right[1])
        r, s = product(left[2], right[2]), product(left[3], right[3])
        top = fmax(running[0], fmax(fmax(p[0], q[0]), fmax(r[0], s[0])))
        part = p[1] * shrink(p[0], top) + q[1] * shrink(q[0], top)
        part += r[1] * shrink(r[0], top) + s[1] * shrink(s[0], top)
        return accumulate(running, top, part)

    @device
    def sum_columns(
        problem: Any, g: int, i: int, j: int, gap: int, start: int, stop: int, team: int
    ) -> Any:
        right, step = problem.right, (0, team)
        j1 = j + gap if j + gap < problem.j else j
        j2 = j + 2 * gap if j + 2 * gap < problem.j else j
        j3 = j + 3 * gap if j + 3 * gap < problem.j else j
        s0 = s1 = s2 = s3 = (empty, zero, zero)
        k = start
        while k < stop:
            count = 1 + (k + team < stop) + (k + 2 * team < stop) + (k + 3 * team < stop)
            fetched = fetch_four(problem.left, g, i, k, step, count)
            f0, f1 = (
                fetch_four(right, g, j, k, step, count),
                fetch_four(right, g, j1, k, step, count),
            )
            f2, f3 = (
                fetch_four(right, g, j2, k, step, count),
                fetch_four(right, g, j3, k, step, count),
            )
            p, q, r, s = four_factors(problem.left, fetched)
            left = (
                p,
                q if count > 1 else masked,
                r if count > 2 else masked,
                s if count > 3 else masked,
            )
            s0, s1 = add_four(s0, left, right, f0), add_four(s1, left, right, f1)
            s2, s3 = add_four(s2, left, right, f2), add_four(s3, left, right, f3)
            k += 4 * team
        return s0, s1, s2, s3

    @device
    def work(problem: Any, tuning: Any) -> None:
        exchange = cuda.shared.array(_EXCHANGE, real)
        thread = cuda.threadIdx.x
        team_bits, slot_bits = tuning[0], _BLOCK_BITS - tuning[0]
        team = 1 << team_bits
        if tuning[1]:
            member, slot, spacing = thread & (team - 1), thread >> team_bits, 1
        else:
            member, slot, spacing = (
                thread >> slot_bits,
                thread & ((1 << slot_bits) - 1),
                1 << slot_bits,
            )
        gap = (problem.j + 3) // 4
        slots = problem.g * problem.i * gap
        groups = ((slots - 1) >> slot_bits) + 1
        for task in range(cuda.blockIdx.x, groups * problem.segments, cuda.gridDim.x):
            segment, group = divmod(task, groups)
            mine = (group << slot_bits) + slot
            rest, j = divmod(mine, gap)
            g, i = divmod(rest, problem.i)
            start = segment * problem.segment_length
            stop = min(start + problem.segment_length, problem.k) if mine < slots else start
            sums = sum_columns(problem, g, i, j, gap, start + member, stop, team)
            for n in range(4):
                exchange[2 * n * THREADS + thread] = sums[n][0]
                exchange[(2 * n + 1) * THREADS + thread] = sums[n][1]
            half = team >> 1
            while half:
                cuda.syncthreads()  # The upper half of each team has written what the lower adds.
                if member < half:
                    for at in range(thread, _EXCHANGE, 2 * THREADS):
                        other = at + half * spacing
                        running = exchange[at], exchange[at + THREADS], zero
                        running = add(running, (exchange[other], exchange[other + THREADS]))
                        exchange[at], exchange[at + THREADS] = running[0], running[1]
                half >>= 1
            if (member == 0) & (mine < slots):
                at = thread
                for column in range(j, problem.j, gap):
                    deliver(problem, segment, g, i, column, (exchange[at], exchange[at + THREADS]))
                    at += 2 * THREADS
            cuda.syncthreads()  # The last step of the tree has read before the next task writes.

    return exp_dot_kernel(work, working, min_blocks=2 if working == "float32" else 1)


@kernel_factory
def outer(working: str) -> Kernel:
    """The plain form with k = 1. Each thread makes 4 outputs of a row, a quarter of j apart."""
    scaled, access = scaled_arithmetic(working), operand_access(working)
    product, to_float = scaled.product, scaled.to_float
    fetch_four, four_factors = access.fetch_four, access.four_factors
    factor, write = access.factor, access.write

    @device
    def emit(problem: Any, g: int, i: int, j: int, left: Any, right: Any, last: Any) -> None:
        if j < problem.j:
            power, mantissa = product(product(left, right), last)
            write(problem, g, i, j, problem.sign * to_float(power, mantissa))

    @device
    def work(problem: Any, _: Any) -> None:
        gap = (problem.j + 3) // 4
        slot = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        while slot < problem.g * problem.i * gap:
            rest, j = divmod(slot, gap)
            g, i = divmod(rest, problem.i)
            count = (
                1 + (j + gap < problem.j) + (j + 2 * gap < problem.j) + (j + 3 * gap < problem.j)
            )
            near = fetch_four(problem.right, g, j, 0, (gap, 0), count)
            far = fetch_four(problem.outer, g, i, j, (0, gap), count)
            left = factor(problem.left, g, i, 0)
            right, last = four_factors(problem.right, near), four_factors(problem.outer, far)
            emit(problem, g, i, j, left, right[0], last[0])
            emit(problem, g, i, j + gap, left, right[1], last[1])
            emit(problem, g, i, j + 2 * gap, left, right[2], last[2])
            emit(problem, g, i, j + 3 * gap, left, right[3], last[3])
            slot += cuda.gridDim.x * THREADS

    return exp_dot_kernel(work, working)


@kernel_factory
def merge(working: str) -> Kernel:
    """One thread for each output adds its segments' sums, in order."""
    real = np.dtype(working).type
    zero = real(0)
    scaled = scaled_arithmetic(working)
    empty, add, finish = scaled.empty, scaled.add, operand_access(working).finish

    @device
    def work(problem: Any, _: Any) -> None:
        outputs = problem.g * problem.i * problem.j
        output = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        while output < outputs:
            rest, j = divmod(output, problem.j)
            g, i = divmod(rest, problem.i)
            if is_pending(problem, g, i, j):
                running = empty, zero, zero
                for segment in range(problem.segments):
                    index = 2 * (segment * outputs + output)
                    running = add(running, load_vector(real, 2, problem.scratch, index))
                finish(problem, g, i, j, running[0], running[1])
            output += cuda.gridDim.x * THREADS

    return exp_dot_kernel(work, working)
