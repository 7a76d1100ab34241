"""What the traced code of `_pair_across`, `_pair_thin` and `_pair_half` has in common."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from numba.core import types

from xkern_numba_cpu._pair_call import RESULT, X, Y
from xkern_numba_cpu._pair_profiles import whole_power
from xkern_numba_cpu._panels import Matrix, matrix_of
from xkern_numba_cpu._simd import (
    BUNDLE,
    bundles,
    lanes,
    load,
    load_like,
    minimum,
    pinned,
    prefetch_to,
    select,
    store,
    vectors,
)
from xkern_numba_cpu._trace import Variable, cast, element, span


class Points(NamedTuple):
    """A run of some points. `step` leads to the next point, or to the next panel of them."""

    start: Any
    step: Any
    stride: Any
    count: Any
    ahead: Any = 0


class Coming(NamedTuple):
    """Lines of memory that are soon to be read. Each register tile prefetches `each` of them."""

    start: Any
    step: Any
    length: Any
    count: Any
    each: Any

    def prefetch(self, done: Variable) -> None:
        """Those after the first `done`, which moves on."""
        stop = minimum(done.value + self.each, self.count)
        for line in span(done.value, stop):
            for at in span(0, self.length, 512 // element(self.start).bitwidth):
                prefetch_to(2, self.start + line * self.step + at)
        done.value = stop


class Sums(NamedTuple):
    """Where a run goes. The last one is also scaled, unless that would change nothing."""

    start: Any
    pitch: Any
    adding: Any
    scaling: Any
    gamma: Any
    beta: Any
    rounded: Any = ()
    """For pairs of bfloat16: whether it goes to the result instead, and that start and pitch."""


def parts_of(p: Any, g: Any) -> Iterator[Matrix]:
    """X, Y and the result, from their `offsets` on."""
    for n, matrix in enumerate(matrix_of(p, which, g) for which in (X, Y, RESULT)):
        yield matrix._replace(address=matrix.address + p.offsets[n])


def joined_segments(p: Any, parts: Any, j: Any, some: Any) -> Any:
    """The total of a vector of stored sums. The first segment has their row at `parts`."""
    total = Variable(load(parts, j, some))
    for other in span(1, p.segments):
        total.value += load(parts + other * p.i * p.sums_pitch, j, some)
    return total.value


def raise_in_place(sums: Any, pitch: Any, rows: Any, count: Any, degree: Any) -> None:
    """Raise the sums to a power in place. Rows that adjoin count as one, which fills vectors."""
    adjoining = pitch == count
    for line in span(0, select(adjoining, 1, rows)):
        start, length = sums + line * pitch, select(adjoining, rows * count, count)
        bundled = length & -(BUNDLE * lanes(sums))
        for j, like in bundles(bundled, sums):
            store(start, j, whole_power(load_like(like, start, j), degree))
        for j, some in vectors(length - bundled, sums):
            store(start, bundled + j, whole_power(load(start, bundled + j, some), degree), some)


def walk(start: Any, step: Any, height: int, present: Any) -> Iterator[Any]:
    """The rows of a register tile, each computed when it is needed. An absent last one repeats."""
    last = select(cast(present, types.int64) == height, step, 0)
    for n in range(height):
        if n:
            start += step if n < height - 1 else last
        start = pinned(start, here=True)
        yield start
