"""`exp_dot` for many rows and many columns.

A block of 256 threads makes a tile of 64 × 64 outputs, 4 × 4 in each thread's registers. For each
chunk of k, both sides are turned into (power, mantissa) pairs in shared memory. One pass finds
each output's greatest power, and a second sums the terms relative to it, so the time does not
depend on the range of the data. The exponential unit bounds it: one 2^x for each term.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from xkern_numba_cuda._exp_dot_operands import (
    THREADS,
    TILE,
    exp_dot_kernel,
    is_pending,
    operand_access,
)
from xkern_numba_cuda._intrinsics import exp2, fma, fmax
from xkern_numba_cuda._kernel import Kernel, kernel_factory
from xkern_numba_cuda._memory import get_four, set_four
from xkern_numba_cuda._numba import cuda, device
from xkern_numba_cuda._scaled import STEP, scaled_arithmetic

CHUNK = {"float32": 32, "float64": 16}

_QUADS = TILE // 4
# One vector of padding spreads the stores of neighbouring k over the banks.
_PITCH = TILE + 4


@kernel_factory
def tiles(working: str) -> Kernel:
    """The tuning says, for the left and the right side, whether it is contiguous along k."""
    real = np.dtype(working).type
    chunk = CHUNK[working]
    plane = chunk * _PITCH
    size = 2 * plane
    zero, step = real(0), real(STEP)
    scaled, access = scaled_arithmetic(working), operand_access(working)
    empty, product, shrink = scaled.empty, scaled.product, scaled.shrink
    accumulate = scaled.accumulate
    fetch_four, four_factors, deliver = access.fetch_four, access.four_factors, access.deliver

    @device
    def stage(
        shared: Any, side: Any, along_k: int, g: int, row: int, rows: int, k: int, count: int
    ) -> None:
        """Fill `shared` with a plane of powers and one of mantissas, each indexed by (k, row)."""
        for unit in range(cuda.threadIdx.x, _QUADS * chunk, THREADS):
            at = unit & (chunk - 1) if along_k else (unit // _QUADS) & (chunk - 1)
            quad = 4 * ((unit // chunk if along_k else unit) & (_QUADS - 1))
            if at < count:
                first = row + quad if row + quad < rows else row
                fetched = fetch_four(side, g, first, k + at, (1, 0), rows - first)
                p, q, r, s = four_factors(side, fetched)
                set_four(shared, at * _PITCH + quad, (p[0], q[0], r[0], s[0]))
                set_four(shared, plane + at * _PITCH + quad, (p[1], q[1], r[1], s[1]))

    @device
    def careful_sum(left: Any, right: Any, row: int, column: int, count: int, top: Any) -> Any:
        """One output's chunk again, for when a mask met an infinity or NaN, or a power is huge."""
        total = zero
        for at in range(0, count * _PITCH, _PITCH):
            first = left[at + row], left[plane + at + row]
            power, mantissa = product(first, (right[at + column], right[plane + at + column]))
            total += mantissa * shrink(power, top)
        return total

    @device
    def add_chunk(sums: Any, left: Any, right: Any, row: int, column: int, count: int) -> None:
        top = cuda.local.array(16, real)
        bias = cuda.local.array(16, real)
        part = cuda.local.array(16, real)
        for n in range(16):
            top[n] = sums[n]
        # The compiler unrolls a `while` over k, but not Numba's `range`.
        at = 0
        while at < count * _PITCH:
            p, q = get_four(left, at + row), get_four(right, at + column)
            for n in range(16):
                top[n] = fmax(top[n], p[n // 4] + q[n % 4])
            at += _PITCH
        for n in range(16):
            bias[n] = zero if top[n] == empty else -step * top[n]
            # A bias that overflowed starts the sum at NaN.
            part[n] = bias[n] - bias[n]
        at = 0
        while at < count * _PITCH:
            i, j = at + row, at + column
            p, q = get_four(left, i), get_four(right, j)
            x, y = get_four(left, plane + i), get_four(right, plane + j)
            for n in range(16):
                scale = exp2(fma(p[n // 4] + q[n % 4], step, bias[n]))
                part[n] = fma(x[n // 4], y[n % 4] * scale, part[n])
            at += _PITCH
        doubtful = False
        for n in range(16):
            doubtful |= part[n] != part[n]
        if doubtful:
            # A loop that is not unrolled puts its arrays in memory, so it has one of its own.
            redone = cuda.local.array(16, real)
            for n in range(16):
                redone[n] = top[n]
            for n in range(16):
                redone[n] = careful_sum(left, right, row + n // 4, column + n % 4, count, redone[n])
            for n in range(16):
                part[n] = part[n] if part[n] == part[n] else redone[n]
        for n in range(16):
            running = sums[n], sums[16 + n], sums[32 + n]
            sums[n], sums[16 + n], sums[32 + n] = accumulate(running, top[n], part[n])

    @device
    def work(problem: Any, along_k: Any) -> None:
        left = cuda.shared.array(size, real, alignment=16)
        right = cuda.shared.array(size, real, alignment=16)
        sums = cuda.local.array(48, real)
        done = cuda.local.array(32, real)
        row = 4 * ((cuda.threadIdx.x // _QUADS) & (_QUADS - 1))
        column = 4 * (cuda.threadIdx.x & (_QUADS - 1))
        down, across = (problem.i + TILE - 1) // TILE, (problem.j + TILE - 1) // TILE
        tasks = problem.segments * problem.g * down * across
        for task in range(cuda.blockIdx.x, tasks, cuda.gridDim.x):
            rest, j = divmod(task, across)
            rest, i = divmod(rest, down)
            segment, g = divmod(rest, problem.g)
            i, j = i * TILE, j * TILE
            if not is_pending(problem, g, i, j):
                continue
            for n in range(16):
                sums[n], sums[16 + n], sums[32 + n] = empty, zero, zero
            start = segment * problem.segment_length
            stop = min(start + problem.segment_length, problem.k)
            for k in range(start, stop, chunk):
                count = min(chunk, stop - k)
                stage(left, problem.left, along_k[0], g, i, problem.i, k, count)
                stage(right, problem.right, along_k[1], g, j, problem.j, k, count)
                cuda.syncthreads()  # The chunk is whole before anyone reads it.
                if (i + row < problem.i) & (j + column < problem.j):
                    add_chunk(sums, left, right, row, column, count)
                cuda.syncthreads()  # Everyone has read it before the next overwrites it.
            for n in range(32):
                done[n] = sums[n]
            for r in range(min(4, problem.i - i - row)):
                for c in range(min(4, problem.j - j - column)):
                    pair = done[4 * r + c], done[16 + 4 * r + c]
                    deliver(problem, segment, g, i + row + r, j + column + c, pair)

    return exp_dot_kernel(work, working, min_blocks=2 if working == "float32" else 1)
