"""Copies points of a half type into *words*: float32 numbers, or uint32 pairs of bfloat16.

The type of the target tells which. A last feature that has no partner is paired with zero. Copies
of pairs also lower the vector at `least` to the `rank` of every number. Targets are overrun by
up to a vector.
"""

from __future__ import annotations

from typing import Any

from numba.core import types

from xkern_numba_cpu._halves import rank, widened
from xkern_numba_cpu._pair_blocks import VECTORS
from xkern_numba_cpu._pair_parts import Points
from xkern_numba_cpu._simd import (
    halves,
    lanes,
    load,
    load_like,
    minimum,
    padded,
    pointer,
    prefetch,
    select,
    shuffle,
    store,
    vectors,
)
from xkern_numba_cpu._trace import Variable, Vector, cast, either, element, outlined, span, when
from xkern_numba_cpu._transposes import copy_transposed

SHORT = 64
"""A panel of points with up to so many words is transposed at once; others a vector at a time."""
_AHEAD = 2
"""The rows of the source that are prefetched ahead."""


def is_paired(target: Any) -> bool:
    return bool(element(target) == types.uint32)


def words_of(length: Any, target: Any) -> Any:
    """The words for so many features."""
    return (length + 1) >> 1 if is_paired(target) else length


def _zeros(count: int) -> Any:
    return cast(0, Vector(types.uint16, count))


def _put(target: Any, found: Any, least: Variable, name: str) -> None:
    """Write one vector of words."""
    if is_paired(target):
        least.value = minimum(least.value, rank(found))
        store(pointer(target, found), 0, found)
    else:
        store(target, 0, widened(found, name))


@outlined
def copy_rows(x: Points, length: Any, target: Any, pitch: Any, least: Any, *, name: str) -> None:
    """`target[point, word]`, from points whose features adjoin."""
    each, lowest = 1 + is_paired(target), Variable(load(least))
    like, flat = _zeros(each * lanes(target)), (x.step == length) & (each * pitch == length)
    ahead = select(flat, 1024, _AHEAD * x.step)
    for line in span(0, select(flat, 1, x.count)):
        source, row = x.start + line * x.step, target + line * pitch
        for k, some in vectors(select(flat, x.count * length, length), like):
            prefetch(source + ahead, k)
            _put(row + (k >> (each - 1)), load_like(like, source, k, some), lowest, name)
    store(least, 0, lowest.value)


@outlined
def scan(y: Points, length: Any, least: Any) -> None:
    """Only lower `least`, for points whose features adjoin."""
    lowest, flat = Variable(load(least)), y.step == length
    for line in span(0, select(flat, 1, y.count)):
        source, count = y.start + line * y.step, select(flat, y.count * length, length)
        # Several vectors at once do not wait for each other.
        like = _zeros(4 * lanes(least))
        for k in span(0, count & -lanes(like), lanes(like)):
            ranks = minimum(*halves(minimum(*halves(rank(load_like(like, source, k))))))
            lowest.value = minimum(lowest.value, ranks)
        for k in span(count & -lanes(like), count, lanes(least)):
            lowest.value = minimum(lowest.value, rank(load(source, k, count - k)))
    store(least, 0, lowest.value)


def row_pitch(words: Any, target: Any) -> Any:
    """Short rows adjoin, so that they may be copied as one."""
    return select(words < lanes(target), words, padded(words, target))


@outlined
def copy_columns(x: Points, length: Any, panels: Any, depth: Any, least: Any, *, name: str) -> None:
    """Panels with room for `depth` words, from transposed points."""
    each, n, lowest = 1 + is_paired(panels), lanes(panels), Variable(load(least))
    width, words, like = VECTORS * n, words_of(length, panels), _zeros(n)
    whole = x.count - x.count % width

    def move(word: Any, j: Any, target: Any, some: Any = None) -> None:
        source = x.start + word * each * x.stride + j
        found = load_like(like, source, 0, some)
        prefetch(source, _AHEAD * x.stride)
        if each == 2:
            prefetch(source, (_AHEAD + 1) * x.stride)
            some = None if some is None else select(2 * word + 1 < length, some, 0)
            order = (lane // 2 + lane % 2 * n for lane in range(2 * n))
            found = shuffle(found, load_like(like, source, x.stride, some), order)
        _put(target + word * width, found, lowest, name)

    for word in span(0, words):
        done = select(each * (word + 1) <= length, whole, 0)
        for j in span(0, done, width):
            for at in range(0, width, n):
                move(word, j + at, panels + (j * depth + at))
        for j in span(done, x.count, width):
            for at in range(0, width, n):
                with when(j + at < x.count):
                    move(word, j + at, panels + (j * depth + at), x.count - j - at)
    store(least, 0, lowest.value)


def pack(
    y: Points, length: Any, panels: Any, stage: Any, least: Any, name: str, depth: Any
) -> None:
    """As `copy_columns`, from points in either order. Lanes beyond the last point hold anything."""
    n, words = lanes(panels), words_of(length, panels)
    width, pitch = VECTORS * n, row_pitch(words, panels)
    with either(y.step == 1) as (transposed, rows):
        with transposed:
            copy_columns(y, length, panels, depth, least, name=name)
        with rows:
            # Panels of one word are one long row.
            piece = select(depth == 1, y.count, select(words <= SHORT, width, n))
            for j in span(0, y.count, piece):
                some = y._replace(start=y.start + j * y.step, count=minimum(y.count - j, piece))
                copy_rows(some, length, select(depth == 1, panels, stage), pitch, least, name=name)
                target = panels + ((j - j % width) * depth + j % width)
                with when(depth > 1):
                    copy_transposed(stage, pitch, padded(some.count, panels), words, target, width)
