"""Reading the factors `weight * exp(sign * exponent)` of a product into packed, split form.

A factor matrix has *lines* (its rows or columns in the result) that run along the reduced axis k.
`split_row` packs one line with vectors along k. `pack` packs *strips*, which hold one line in each
lane, so that a vector is one k. All exponentials of a product are taken here.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from numba.core import types

from xkern_numba_cpu._access import CODES, read_row
from xkern_numba_cpu._extended import MASKED, split
from xkern_numba_cpu._math import format_of, ldexp_above
from xkern_numba_cpu._simd import (
    first_lanes,
    lanes,
    load,
    maximum,
    minimum,
    pointer,
    prefetch,
    reduce_max,
    select,
    splat,
    stack,
    store,
    vectors,
)
from xkern_numba_cpu._trace import (
    Variable,
    cast,
    either,
    element,
    outlined,
    span,
    traced,
    when,
)
from xkern_numba_cpu._transposes import columns_of, transpose

_CLOSE = 256
"""Lines this many elements apart have no whole page between them."""


class Matrix(NamedTuple):
    """An operand in memory, with its type's code and strides in elements. Address 0 omits it."""

    address: Any
    code: Any
    line_stride: Any
    stride: Any


def matrix_of(p: Any, which: int, g: Any) -> Matrix:
    """One operand or result of problem `g`, from a record's `matrices` and `addresses`."""
    slot, code, problem_stride, line_stride, stride = (p.matrices[5 * which + n] for n in range(5))
    return Matrix(p.addresses[slot] + g * problem_stride, code, line_stride, stride)


class Factors(NamedTuple):
    """The matrix `weight * exp(sign * exponent)`."""

    exponent: Matrix
    weight: Matrix
    sign: Any
    zero: Any
    """The exponent of a weight of 0: `MASKED` or `VANISHED`."""


class Strip(NamedTuple):
    """Pointers to the parts of a strip. The first three hold a vector for each k."""

    mantissas: Any
    exponents: Any
    plain: Any
    """`factor * 2**(top - shift)` as an ordinary float, or 0 where that is below `2**-bottom`."""
    shift: Any
    """The largest exponent of each line."""
    survivors: Any
    """One number: the most entries of a line that are not 0 in `plain`."""


def plain_range(like: Any) -> tuple[int, int]:
    """(top, bottom), such that products of two plain factors are normal and their sums finite."""
    half = format_of(like).bias // 2
    return half - 8, half - 1


def strip_elements(count: Any, width: int) -> Any:
    """The size of a strip of `count` steps along k and `width` lanes."""
    return (3 * count + 2) * width


@traced
def strip_at(memory: Any, count: Any, index: Any) -> Strip:
    """Strip number `index` of those packed in `memory`."""
    plane, start = count * lanes(memory), memory + index * strip_elements(count, lanes(memory))
    shift = start + 3 * plane
    return Strip(start, start + plane, start + 2 * plane, shift, shift + lanes(memory))


def is_native(matrix: Matrix, like: Any) -> Any:
    """Whether the matrix is present, with the element type of `like`."""
    return (matrix.code == CODES[element(like).name]) & (matrix.address != 0)


def fetch(matrix: Matrix, line: Any, start: Any, count: Any, buffer: Any) -> Any:
    """Part of a line, in place or else in `buffer`, which holds whole vectors. Zeros if omitted."""
    index = line * matrix.line_stride + start * matrix.stride
    in_place = is_native(matrix, buffer) & ((matrix.stride == 1) | (count == 1))
    with when(~in_place):
        _copy_line(matrix, index, count, buffer)
    return select(in_place, pointer(matrix.address, buffer) + index, buffer)


@outlined
def _copy_line(matrix: Matrix, index: Any, count: Any, buffer: Any) -> None:
    constant = (matrix.stride == 0) | (matrix.address == 0)
    buffer[0] = 0
    with when(matrix.address != 0):
        length = select(constant, 1, count)
        read_row(matrix.address, matrix.code, index, matrix.stride, length, buffer)
    with when(constant):
        value = splat(buffer[0], buffer)
        for k in span(0, count, lanes(buffer)):
            store(buffer, k, value)


def fetch_weights(factors: Factors, line: Any, start: Any, count: Any, buffer: Any) -> Any:
    """`fetch` the weights, if there are any."""
    weights = Variable(buffer)
    with when(factors.weight.address != 0):
        weights.value = fetch(factors.weight, line, start, count, buffer)
    return weights.value


@traced
@outlined
def split_row(
    factors: Factors, line: Any, start: Any, count: Any, mantissas: Any, exponents: Any
) -> None:
    """Split `count` factors of a line, and pad them with zeros to a whole vector."""
    x = fetch(factors.exponent, line, start, count, exponents)
    w = fetch_weights(factors, line, start, count, mantissas)
    sign, weighted = splat(factors.sign, x), factors.weight.address != 0
    for k, rest in vectors(count, x):
        prefetch(x, k + factors.exponent.line_stride)
        weight = functools.partial(load, w, k, rest)
        m, n = split(load(x, k, rest) * sign, weighted, weight, splat(factors.zero, x))
        store(mantissas, k, m)
        store(exponents, k, n if rest is None else select(first_lanes(rest, n), n, MASKED))


@outlined
def _gather(matrix: Matrix, first: Any, lines: Any, start: Any, count: Any, block: Any) -> None:
    """Fill `block` with a vector across the lines for each k. Neither count exceeds the lanes."""
    width = lanes(block)
    corner = pointer(matrix.address, block) + (first * matrix.line_stride + start * matrix.stride)
    native = is_native(matrix, block)
    across = (abs(matrix.line_stride) <= abs(matrix.stride)) | (count < 3) | (matrix.address == 0)
    with either(across) as (directly, by_transposing):
        with directly:
            turned = Matrix(matrix.address, matrix.code, matrix.stride, matrix.line_stride)
            for k in span(0, count):
                source = fetch(turned, start + k, first, lines, block + k * width)
                store(block, k * width, load(source, 0, lines))
        with by_transposing:
            whole = native & (matrix.stride == 1) & (lines == width) & (count == width)
            with when(~whole):
                for line in span(0, lines):
                    source = fetch(matrix, first + line, start, count, block + line * width)
                    store(block, line * width, load(source, 0, count))
            source, pitch = select(whole, corner, block), select(whole, matrix.line_stride, width)
            rows = [load(source, line * pitch) for line in range(width)]
            for k, column in enumerate(transpose(rows)):
                store(block, k * width, column)


def block_of(matrix: Matrix, first: Any, lines: Any, start: Any, count: Any, buffer: Any) -> Any:
    """(pointer, step) of `count` vectors across the lines: in place, or gathered in `buffer`."""
    width = lanes(buffer)
    corner = pointer(matrix.address, buffer) + (first * matrix.line_stride + start * matrix.stride)
    in_place = is_native(matrix, buffer) & (matrix.line_stride == 1) & (lines == width)
    with when(~in_place):
        _gather(matrix, first, lines, start, count, buffer)
    return select(in_place, corner, buffer), select(in_place, matrix.stride, width)


@outlined
def gather_steps(
    matrix: Matrix,
    first: Any,
    lines: Any,
    start: Any,
    count: Any,
    target: Any,
    pitch: Any,
    spare: Any,
) -> None:
    """`target[k, line] = matrix[first + line, start + k]`, in whole vectors and at least 4 rows.

    `spare` is as large as `target`, and holds at least a square of vectors.
    """
    width, at_once = lanes(target), 128 // element(target).bitwidth
    index, step = first * matrix.line_stride + start * matrix.stride, matrix.line_stride
    native, flat = is_native(matrix, target), (matrix.stride == 1) & (step == count)
    with when(flat & ~native):
        read_row(matrix.address, matrix.code, index, matrix.stride, lines * count, spare)
    corner = select(native, pointer(matrix.address, target) + index, spare)
    # Fewer steps than `at_once` are read with what follows them, so later lines must lie close by.
    close = (step > 0) & (step <= _CLOSE)
    safe = select(count >= at_once, lines, select(close, maximum(lines - at_once, 0), 0))
    whole = select(flat | (native & (matrix.stride == 1)), safe & -width, 0)
    for done in span(0, count, at_once):
        k = maximum(minimum(done, count - at_once), 0)
        for line in span(0, whole, width):
            for n, column in enumerate(columns_of(corner + (line * step + k), step)):
                store(target, (k + n) * pitch + line, column)
    for line in span(whole, lines, width):
        for done in span(0, count, width):
            some, steps = minimum(lines - line, width), minimum(count - done, width)
            source, gap = block_of(matrix, first + line, some, start + done, steps, spare)
            for k in span(0, steps):
                store(target, (done + k) * pitch + line, load(source, k * gap))


def next_block(matrix: Matrix, first: Any, start: Any, like: Any) -> tuple[Any, Any]:
    """(pointer, step) of the cache lines that a later strip reads at this k."""
    by_lines = matrix.line_stride == 1
    ahead = select(by_lines, 3 * lanes(like), lanes(like))
    corner = pointer(matrix.address, like) + (
        (first + ahead) * matrix.line_stride + start * matrix.stride
    )
    step = select(by_lines, matrix.stride, matrix.line_stride)
    usable = is_native(matrix, like)
    return select(usable, corner, like), select(usable, step, 0)


@traced
@outlined
def split_strip(
    factors: Factors, first: Any, lines: Any, start: Any, count: Any, strip: Strip
) -> None:
    """Fill a strip's mantissas, exponents and shift. Lanes from `lines` on are zeros."""
    like, width = strip.mantissas, lanes(strip.mantissas)
    x_buffer, w_buffer = stack(width * width, like), stack(width * width, like)
    sign, weighted = splat(factors.sign, like), factors.weight.address != 0
    ceiling = select(first_lanes(lines, like), splat(float("inf"), like), MASKED)
    shift = Variable(splat(MASKED, like))
    for done in span(0, count, width):
        steps = minimum(count - done, width)
        x, x_step = block_of(factors.exponent, first, lines, start + done, steps, x_buffer)
        w, w_step = Variable(w_buffer), Variable(cast(0, types.int64))
        with when(weighted):
            block = block_of(factors.weight, first, lines, start + done, steps, w_buffer)
            w.value, w_step.value = block
        later, later_step = next_block(factors.exponent, first, start + done, like)
        for k in span(0, steps):
            prefetch(later, k * later_step)
            weight = lambda k=k, w=w, step=w_step: load(w.value, k * step.value)  # noqa: E731
            m, n = split(load(x, k * x_step) * sign, weighted, weight, splat(factors.zero, like))
            n = minimum(n, ceiling)
            shift.value = maximum(shift.value, n)
            store(strip.mantissas, (done + k) * width, m)
            store(strip.exponents, (done + k) * width, n)
    store(strip.shift, 0, shift.value)


@traced
def scale_strip(strip: Strip, count: Any) -> None:
    """Fill the rest of a strip from its mantissas, exponents and shift."""
    shift, (top, bottom) = load(strip.shift), plain_range(strip.shift)
    survivors = Variable(splat(0, shift))
    for k in span(0, count * lanes(shift), lanes(shift)):
        power = (load(strip.exponents, k) - shift) + top
        store(strip.plain, k, ldexp_above(load(strip.mantissas, k), power, -bottom))
        survivors.value = select(power >= -bottom, survivors.value + 1, survivors.value)
    strip.survivors[0] = reduce_max(select(shift > MASKED / 2, survivors.value, 0))


@traced
@outlined
def pack(factors: Factors, first: Any, lines: Any, start: Any, count: Any, memory: Any) -> None:
    """Pack `lines` lines from `first`, and `count` steps from `start`, as consecutive strips."""
    width = lanes(memory)
    for done in span(0, lines, width):
        strip = strip_at(memory, count, done // width)
        split_strip(factors, first + done, minimum(lines - done, width), start, count, strip)
        scale_strip(strip, count)
