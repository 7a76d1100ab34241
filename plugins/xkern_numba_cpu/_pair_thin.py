"""A small matrix of dot products or their powers, where one side has few points.

Vectors run along the features, as in `_pair_dots`, but sums go from registers straight to the
result, and nothing is prefetched. An *item* is all of X against a range of the rows of Y. A few
rows of X meet `GROUP` points of Y at a time, with one vector for each pair and *run* of features.
Y is read where it lies, and so is X unless a copy is needed or repaid. Only the runs decide the
bits, so the matrix of a set with itself is exactly symmetric.

It is bound by the multiply-add units, or by adding up the lanes where the features are few.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from xkern_numba_cpu._access import read
from xkern_numba_cpu._halves import multiply_add, widened
from xkern_numba_cpu._pair_call import BETA, GAMMA
from xkern_numba_cpu._pair_items import item_call, item_task
from xkern_numba_cpu._pair_parts import Points, Sums, parts_of, raise_in_place, walk
from xkern_numba_cpu._panels import matrix_of
from xkern_numba_cpu._simd import (
    AVX512,
    REGISTERS,
    convert,
    fma,
    lanes,
    load,
    load_like,
    minimum,
    pointer,
    prefetch,
    select,
    shuffle,
    splat,
    store,
    vectors,
)
from xkern_numba_cpu._tasks import Task
from xkern_numba_cpu._trace import (
    Variable,
    Vector,
    cast,
    either,
    element,
    outlined,
    span,
    when,
)
from xkern_numba_cpu._transposes import copy_transposed, lane_sums

GROUP = 4
HEIGHT = 3 * REGISTERS // 4 // GROUP
"""The most rows of X whose sums with a group fit the registers."""
STACK_BYTES = 32 << 10

Call = item_call(
    offsets=(int, 3),  # as in `Sides`
    degree=int,
    block=int,  # the points of Y that meet all of X in turn
    copy_pitch=int,  # 0 if X is read in place
)


@functools.cache
def worker(dtype: Any) -> Task:
    """The task that runs items."""
    return item_task(Call, STACK_BYTES, _run_item, dtype)


def _run_item(p: Any, index: Any, memory: Any, like: Any) -> None:
    copy = pointer(memory, like)
    g, point = index // p.ranges, index % p.ranges * p.columns
    count, copied = minimum(p.j - point, p.columns), p.copy_pitch != 0
    x, y, result = parts_of(p, g)
    down, along = result.line_stride, result.stride
    corner = pointer(result.address, copy) + point * along
    gamma, beta = (read(*matrix_of(p, which, g)[:2], 0, copy) for which in (GAMMA, BETA))
    for k in span(0, p.k, p.run):
        length = minimum(p.k - k, p.run)
        left = pointer(x.address, copy) + k * x.stride
        with when(copied):
            _copy(Points(left, x.line_stride, x.stride, p.i), length, copy, p.copy_pitch)
        left, step = select(copied, copy, left), select(copied, p.copy_pitch, x.line_stride)
        scaling = (k + length == p.k) & ((gamma != 1) | (beta != 0))
        for j, some in blocks(count, p.block):
            right = pointer(y.address, copy) + (point + j) * y.line_stride + k
            others = Points(right, y.line_stride, 1, some)
            for row in span(0, p.i, p.rows):
                rows = Points(left + row * step, step, 1, minimum(p.i - row, p.rows))
                sums = Sums(corner + row * down + j * along, down, k > 0, scaling, gamma, beta)
                add_run(rows, others, length, sums, along)
    with when(p.degree > 1):
        lines, length = select(along == 1, p.i, count), select(along == 1, count, p.i)
        raise_in_place(corner, select(along == 1, down, along), lines, length, p.degree)


def blocks(count: Any, most: Any) -> Iterator[tuple[Any, Any]]:
    """A run-time loop over (first, count): blocks of whole groups, and then the other points."""
    whole = count & -GROUP
    for first in span(0, whole + select(whole < count, most, 0), most):
        yield (
            minimum(first, whole),
            select(first < whole, minimum(whole - first, most), count - whole),
        )


def _copy(x: Points, length: Any, copy: Any, pitch: Any) -> None:
    with either(x.stride == 1) as (rows, transposed):
        with rows:
            for line in span(0, x.count):
                for k, some in vectors(length, copy):
                    store(copy, line * pitch + k, load(x.start, line * x.step + k, some))
        with transposed:
            copy_transposed(x.start, x.stride, length, x.count, copy, pitch)


def add_run(
    x: Points, y: Points, length: Any, sums: Sums, stride: Any, half: str = "", slowly: bool = False
) -> None:
    """`stride` leads to the sum with the next point of Y.

    Y may be of the type `half`. If X is too, they go in pairs, and `slowly` a row at a time.
    """
    add = functools.partial(_add_groups, x, y, length, sums, stride, half=half, slowly=slowly)
    wanted, width = select(y.count > GROUP // 2, GROUP, GROUP // 2), lanes(x.start)
    # Half a vector gives the same bits without the other half, which takes time to add up.
    halving = AVX512 and element(x.start) == element(sums.start)
    halved = (x.count == 1) & (wanted == GROUP) & (length <= width // 2) & halving
    if halving:
        with when(halved):
            add(height=1, group=GROUP, width=width // 2)
    heights = [1] if slowly else range(1, HEIGHT + 1)
    for height, group in itertools.product(heights, (GROUP // 2, GROUP)):
        with when((x.count == height) & (wanted == group) & ~halved):
            add(height=height, group=group, width=width)


@outlined
def _add_groups(
    x: Points,
    y: Points,
    length: Any,
    sums: Sums,
    stride: Any,
    *,
    height: int,
    group: int,
    width: int,
    half: str,
    slowly: bool,
) -> None:
    """Y is whole groups, or one that lacks a point and repeats its last instead."""
    rows = [x.start + n * x.step for n in range(height)]
    whole = (length - 1) & -width if width == lanes(x.start) else 0
    present, like = minimum(y.count, group), cast(0, Vector(element(x.start), width))

    def fetch(point: Any, *at: Any) -> Any:
        found = load_like(convert(like, point), point, *at)
        return found if found.type == like.type else widened(found, half)

    def multiply(a: Any, b: Any) -> Any:
        paired = element(a) != element(sums.start)
        return multiply_add(a, b, splat(0, sums.start), slowly) if paired else a * b

    for j in span(0, y.count, group):
        points = [*walk(y.start + j * y.step, y.step, group, present)]
        # The last features come first, where they spare both a branch and a start from zeros.
        last = _pairs(fetch, rows, points, whole, length - whole)
        totals = {at: Variable(multiply(a, b)) for at, a, b in last}
        for k in span(0, whole, width):
            for point in points if half else ():
                prefetch(point + y.ahead, k)
            for at, a, b in _pairs(fetch, rows, points, k):
                totals[at].value = multiply_add(a, b, totals[at].value, slowly)
        # Adding 0 turns −0 into 0, as a start from zeros would.
        found = [lane_sums([totals[i, n].value for n in range(group)]) + 0 for i in range(height)]
        corner = sums.start + j * stride
        with either((stride == 1) & (present == group)) as (together, apart):
            with together:
                _put([[row] for row in found], sums, corner, stride, present)
            with apart:
                numbers = [[shuffle(row, row, [n]) for n in range(group)] for row in found]
                _put(numbers, sums, corner, stride, present)


def _pairs(
    fetch: Callable[..., Any], rows: list[Any], points: list[Any], *at: Any
) -> Iterator[tuple[Any, Any, Any]]:
    """Each pair's index and vectors. Only those of the smaller side wait in registers."""
    if len(rows) < len(points):
        yield from ((index[::-1], *pair) for index, *pair in _pairs(fetch, points, rows, *at))
        return
    right = [fetch(point, *at) for point in points]
    for i, row in enumerate(rows):
        a = fetch(row, *at)
        yield from (((i, n), a, b) for n, b in enumerate(right))


def _put(found: list[list[Any]], sums: Sums, corner: Any, stride: Any, present: Any) -> None:
    """Each row has one vector, or one number for each point of the group."""
    totals, count = [Variable(x) for row in found for x in row], len(found[0])
    offsets = [
        minimum(n, present - 1) * stride if n == count - 1 else n * stride for n in range(count)
    ]

    def places() -> Iterator[tuple[Variable, Any]]:
        rows = walk(corner, sums.pitch, len(found), len(found))
        return zip(totals, (row + at for row in rows for at in offsets), strict=True)

    with when(sums.adding):
        for total, target in places():
            total.value += load_like(total.value, target)
    with when(sums.scaling):
        for total in totals:
            total.value = fma(total.value, sums.gamma, sums.beta)
    for total, target in places():
        store(target, 0, total.value)
