"""What the pair kernels share: their parameters, panels in shared memory, and long sums.

An operand is (address, type code, three strides), with address 0 if it is omitted.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from xkern.plugin import UserFunction
from xkern_numba_cuda._intrinsics import exp2, fmax, fmin, log
from xkern_numba_cuda._kernel import Kernel, kernel_factory
from xkern_numba_cuda._memory import DTYPE_CODE, load, store
from xkern_numba_cuda._numba import cuda, device
from xkern_numba_cuda._pair_profiles import LOG2E

THREADS = 128
GROUP = 32
CHUNK = 16
ROW_PITCH = THREADS + 4
OPERANDS = 12


class Variant(NamedTuple):
    """All that a pair kernel is specialised on."""

    form: str
    """One of "matrix", "sum", "log" and "moment"."""
    profile: str | UserFunction | None
    """None for any built-in one, chosen at run time."""
    working: str = "float32"
    dot: bool = False
    degree: int = 0
    offsets: bool = False
    power: int = 1
    dense: bool = False
    features: int = 0
    vectors: int = 0
    """These two are exact if both are so few that they are staged whole, and otherwise 0."""
    outputs: int = 1
    """The most sums that a thread keeps in one pass, R aside."""
    compensated: bool = False
    """Whether what each chunk of the features loses to rounding is carried on to the next."""
    many_vectors: bool = False
    """The same for the vectors of a moment."""

    @property
    def span(self) -> int:
        """How many columns are staged at once."""
        return 4 * GROUP if self.features else GROUP


class Problem(NamedTuple):
    x: Any
    y: Any
    sigma: Any
    gamma: Any
    beta: Any
    c: Any
    d: Any
    v: Any
    g: Any
    w: Any
    result: Any
    row_result: Any
    batches: Any
    rows: Any
    columns: Any
    features: Any
    vectors: Any
    width: Any
    """The number of sums in a row of the first result."""
    symmetric: Any
    code: Any
    degree: Any
    segments: Any
    """Into how many ranges the columns are cut. With several, sums go to scratch to be merged."""
    segment_length: Any
    scratch: Any


def pair_kernel(work: Callable[..., None], working: str, min_blocks: int = 1) -> Kernel:
    """A kernel that calls the device function `work(problem)`. Its values are those fields."""

    def body(a: Any, sizes: Any) -> None:
        points = a[0:5], a[5:10], a[10:15], a[15:20], a[20:25], a[25:30], a[30:35]
        fields = points + (a[35:40], a[40:45], a[45:50], a[50:55], a[55:60]) + sizes  # noqa: RUF005
        work(Problem(*fields))

    return Kernel(
        body,
        f"{5 * OPERANDS}q 12q",
        threads=THREADS,
        float64=working == "float64",
        min_blocks=min_blocks,
    )


@functools.cache
def pair_access(working: str) -> SimpleNamespace:
    """The device functions for one working type."""
    real = np.dtype(working).type
    native = DTYPE_CODE[working]
    zero, inf = real(0), real(np.inf)

    @device
    def read(operand: Any, g: int, row: int, inner: int) -> Any:
        if operand[0] == 0:
            return zero
        index = g * operand[2] + row * operand[3] + inner * operand[4]
        return load(real, operand[0], index, operand[1])

    @device
    def write(operand: Any, g: int, row: int, inner: int, value: Any) -> None:
        store(operand[0], g * operand[2] + row * operand[3] + inner * operand[4], operand[1], value)

    @device
    def stage(panel: Any, shape: Any, operand: Any, g: int, start: Any, count: Any) -> None:
        """Fill a panel of `shape` = (points, lines), in which a line has 4 values of padding.

        It takes `count` = (rows, entries) of the operand from `start`, and zeros beyond them.
        """
        points, lines = shape
        # A thread keeps to one line, so that its elements are evenly spaced.
        step = THREADS // lines
        line, first = np.int32(cuda.threadIdx.x % lines), np.int32(cuda.threadIdx.x // lines)
        if line >= count[1] or first >= step:
            return
        address, code = operand[0], operand[1]
        index = g * operand[2] + (start[0] + first) * operand[3] + (start[1] + line) * operand[4]
        stride, at = step * operand[3], line * (points + 4) + first
        present = np.int32(min(count[0], points) - first if address else 0)
        # One test of the type for all the elements lets their loads be in flight together.
        if code == native:
            for n in range((points + step - 1) // step):
                value = (
                    load(real, address, index + n * stride, native) if n * step < present else zero
                )
                if points % step == 0 or first + n * step < points:
                    panel[at + n * step] = value
        else:
            for n in range((points - first + step - 1) // step):
                value = (
                    load(real, address, index + n * stride, code) if n * step < present else zero
                )
                panel[at + n * step] = value

    @device
    def add_exactly(total: Any, error: Any, term: Any) -> Any:
        """A running sum and what its roundings have lost."""
        new = total + term
        part = new - total
        return new, error + ((total - (new - part)) + (term - part))

    @device
    def settled(total: Any, error: Any) -> Any:
        return total + error if abs(total) < inf else total

    @device
    def part_index(problem: Any, segment: int, g: int, i: int, output: int) -> Any:
        return ((segment * (problem.width + 1) + output) * problem.batches + g) * problem.rows + i

    @device
    def finish(problem: Any, g: int, i: int, output: int, value: Any) -> None:
        """Store one result. The output after the last is R."""
        if output < problem.width:
            write(problem.result, g, i, output, value)
        else:
            write(problem.row_result, g, i, 0, value)

    @device
    def deliver(problem: Any, segment: int, g: int, i: int, output: int, value: Any) -> None:
        if problem.segments == 1:
            finish(problem, g, i, output, value)
        else:
            store(problem.scratch, part_index(problem, segment, g, i, output), native, value)

    return SimpleNamespace(
        read=read,
        write=write,
        stage=stage,
        add_exactly=add_exactly,
        settled=settled,
        part_index=part_index,
        finish=finish,
        deliver=deliver,
    )


@kernel_factory
def merge(working: str, logarithms: bool) -> Kernel:
    """A thread for each result adds the segments' sums in order. Memory bounds it."""
    real = np.dtype(working).type
    native = DTYPE_CODE[working]
    zero, log2e, largest = real(0), real(LOG2E), real(np.finfo(working).max)
    access = pair_access(working)
    part_index, add_exactly = access.part_index, access.add_exactly
    settled, finish = access.settled, access.finish

    @device
    def work(problem: Any) -> None:
        count = problem.batches * problem.rows * (problem.width + (problem.row_result[0] != 0))
        first = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        for at in range(first, count, cuda.gridDim.x * THREADS):
            rest, i = divmod(at, problem.rows)
            output, g = divmod(rest, problem.batches)
            top, total, error = -largest, zero, zero
            for segment in range(problem.segments if logarithms else 0):
                index = part_index(problem, segment, g, i, output)
                top = fmin(fmax(top, load(real, problem.scratch, index, native)), largest)
            for segment in range(problem.segments):
                part = load(
                    real, problem.scratch, part_index(problem, segment, g, i, output), native
                )
                term = exp2((part - top) * log2e) if logarithms else part
                total, error = add_exactly(total, error, term)
            total = settled(total, error)
            finish(problem, g, i, output, top + log(total) if logarithms else total)

    return pair_kernel(work, working)
