"""`exp_dot` as a matrix product, for the tiles where that can be shown to be right.

`factors` divides each row of a side by its largest power of two, and leaves plain numbers in
scratch, padded with zeros to whole tiles and chunks. `product` multiplies the two matrices, and is
bound by shared memory. What underflowed on the way is at most k·tiny, so a sum that is finite and
at least k·tiny/ε stands. A tile with any other sum is flagged, and the fused kernel does it again.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from xkern_numba_cuda._exp_dot_operands import FLAG, THREADS, TILE, exp_dot_kernel, operand_access
from xkern_numba_cuda._exp_dot_tiles import CHUNK
from xkern_numba_cuda._intrinsics import WARP, exp2, fma, fmax, shuffle_xor
from xkern_numba_cuda._kernel import Kernel, kernel_factory
from xkern_numba_cuda._memory import DTYPE_CODE, get_four, load, load_vector, set_four, store
from xkern_numba_cuda._numba import cuda, device
from xkern_numba_cuda._scaled import STEP, scaled_arithmetic

ROWS_PER_BLOCK = THREADS // WARP

_SIDE = TILE // 4


@device
def _padded(length: int, unit: int) -> int:
    return (length + unit - 1) // unit * unit


@kernel_factory
def factors(working: str) -> Kernel:
    """A warp for each row of either side, which it reads twice: for its top, and to scale it."""
    real, code, chunk = np.dtype(working).type, DTYPE_CODE[working], CHUNK[working]
    zero, step, lowest = real(0), real(STEP), real(-np.inf)
    access = operand_access(working)
    fetch_four, four_factors = access.fetch_four, access.four_factors

    @device
    def scale_row(side: Any, g: int, row: int, length: int, pitch: int, out: int, at: int) -> Any:
        lane, top = cuda.threadIdx.x & (WARP - 1), lowest
        for sweep in range(2):
            for k in range(lane, pitch, 4 * WARP):
                count = (length - k + WARP - 1) // WARP
                pairs = (lowest, zero), (lowest, zero), (lowest, zero), (lowest, zero)
                if count > 0:
                    pairs = four_factors(side, fetch_four(side, g, row, k, (0, WARP), count))
                for n in range(4):
                    power, mantissa = pairs[n]
                    if sweep == 0:
                        top = fmax(top, power)
                    elif k + n * WARP < pitch:
                        there = n < count and mantissa != zero
                        value = mantissa * exp2((power - top) * step) if there else zero
                        store(out, at * pitch + k + n * WARP, code, value)
            for bit in range(5):
                top = fmax(top, shuffle_xor(top, 1 << bit))
        return top

    @device
    def work(problem: Any, _: Any) -> None:
        down, across = _padded(problem.i, TILE), _padded(problem.j, TILE)
        at = cuda.blockIdx.x * ROWS_PER_BLOCK + cuda.threadIdx.x // WARP
        g, row = divmod(at, down + across)
        side, rows = problem.left, problem.i
        if row >= down:
            side, rows, row = problem.right, problem.j, row - down
        length, pitch = problem.k if row < rows else 0, _padded(problem.k, chunk)
        top = scale_row(side, g, row, length, pitch, problem.areas.factors, at)
        if cuda.threadIdx.x & (WARP - 1) == 0:
            store(problem.areas.tops, at, code, top)

    return exp_dot_kernel(work, working)


@kernel_factory
def product(working: str) -> Kernel:
    """A block for each tile. A thread's 4 × 4 outputs are 16 apart, and it reads 4 k at a time."""
    real, code, chunk = np.dtype(working).type, DTYPE_CODE[working], CHUNK[working]
    info = np.finfo(real)
    zero, one, inf, safe = real(0), real(1), real(np.inf), real(2 * info.tiny / info.eps)
    # One vector of padding spreads neighbouring rows over the banks.
    spacing, quads = chunk + 4, chunk // 4
    size = 2 * TILE * spacing
    weighted, finish = scaled_arithmetic(working).weighted, operand_access(working).finish

    @device
    def add_chunk(sums: Any, shared: Any, row: int, column: int) -> None:
        """`sums` holds 16 sums and their rounding errors, from which the chunk's parts start."""
        for k in range(0, chunk, 4):
            for r in range(4):
                x = get_four(shared, (row + r * _SIDE) * spacing + k)
                for c in range(4):
                    y = get_four(shared, (TILE + column + c * _SIDE) * spacing + k)
                    part = fma(x[1], y[1], fma(x[0], y[0], sums[16 + 4 * r + c]))
                    sums[16 + 4 * r + c] = fma(x[3], y[3], fma(x[2], y[2], part))
        for n in range(16):
            after = sums[n] + sums[16 + n]
            sums[n], sums[16 + n] = after, (sums[n] - after) + sums[16 + n]

    @device
    def work(problem: Any, _: Any) -> None:
        shared = cuda.shared.array(size, real, alignment=16)
        sums, done = cuda.local.array(32, real), cuda.local.array(16, real)
        areas, thread, tile = problem.areas, cuda.threadIdx.x, cuda.blockIdx.x
        down, across = _padded(problem.i, TILE), _padded(problem.j, TILE)
        rest, j = divmod(tile * TILE, across)
        g, i = divmod(rest * TILE, down)
        left, right = g * (down + across) + i, g * (down + across) + down + j
        row, column, pitch = thread // _SIDE, thread & (_SIDE - 1), _padded(problem.k, chunk)
        mine, quad = thread // quads, 4 * (thread & (quads - 1))
        if thread == 0:
            store(areas.flags, tile, FLAG, 0)
        for n in range(32):
            sums[n] = zero
        for k in range(0, pitch, chunk):
            for n in range(0, 2 * TILE, THREADS // quads):
                source = (left + n if n < TILE else right + n - TILE) + mine
                values = load_vector(real, 4, areas.factors, source * pitch + k + quad)
                set_four(shared, (n + mine) * spacing + quad, values)
            cuda.syncthreads()  # The chunk is whole before anyone reads it, and the flag is clear.
            add_chunk(sums, shared, row, column)
            cuda.syncthreads()  # Everyone has read it before the next overwrites it.
        for n in range(16):
            done[n] = sums[n]
        least = safe * real(problem.k)
        for r in range(row, min(TILE, problem.i - i), _SIDE):
            for c in range(column, min(TILE, problem.j - j), _SIDE):
                total = done[r // _SIDE * 4 + c // _SIDE]
                top = load(real, areas.tops, left + r, code) + load(
                    real, areas.tops, right + c, code
                )
                if top == -inf or least <= abs(total) < inf:
                    power, mantissa = weighted((top, one), zero if top == -inf else total)
                    finish(problem, g, i + r, j + c, power, mantissa)
                else:
                    store(areas.flags, tile, FLAG, 1)

    return exp_dot_kernel(work, working, min_blocks=2)
