"""How the steps of a scan reach their channels: one at a time, in rows, or with any strides.

Each class stands for the channels from `lane` on, in traced code.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from xkern_numba_cpu._simd import (
    AVX512,
    convert,
    halves,
    join,
    lanes,
    load,
    load_like,
    minimum,
    prefetch,
    select,
    splat,
    store,
    vectors,
)
from xkern_numba_cpu._trace import Value, Variable, Vector, builder, cast, either, span, when
from xkern_numba_cpu._transposes import transposed_squares

STRIDED_LANES = 8
"""The most lanes of a strided vector. More would be more streams than a cache can follow."""


class View(NamedTuple):
    """Where a tile of an array is, with its strides in elements."""

    start: Any
    step: Any
    level: Any
    lane: Any
    ahead: Any
    """The distance to a row that is reached soon."""


class Scalar:
    """One channel."""

    def __init__(self, real: Any, lane: Any) -> None:
        self.zero, self.lane = cast(0, real), lane

    @classmethod
    def over(cls, count: Any, real: Any) -> Iterator[Scalar]:
        return (cls(real, lane) for lane in span(0, count))

    def read(self, row: Any) -> Any:
        """From a row of the scratch, which has room for whole vectors."""
        return row[self.lane]

    def write(self, row: Any, x: Any) -> None:
        row[self.lane] = x

    def get(self, view: View, t: Any, j: Any) -> Any:
        return self._first(view, t, j)[0]

    def put(self, view: View, t: Any, j: Any, x: Any) -> None:
        self._first(view, t, j)[0] = x

    def _first(self, view: View, t: Any, j: Any) -> Any:
        return view.start + (view.step * t + view.level * j + view.lane * self.lane)


class Row(Scalar):
    """A vector of channels that are neighbours in memory. `count` is None if it is full."""

    def __init__(self, real: Any, lane: Any, count: Any) -> None:
        self.zero, self.lane, self.count = splat(0, real), lane, count

    @classmethod
    def over(cls, count: Any, real: Any) -> Iterator[Scalar]:
        return (cls(real, *part) for part in vectors(count, real))

    def read(self, row: Any) -> Any:
        return load_like(convert(self.zero, row), row, self.lane)

    def write(self, row: Any, x: Any) -> None:
        store(row, self.lane, x)

    def get(self, view: View, t: Any, j: Any) -> Any:
        return load(self._reach(view, t, j), 0, self.count)

    def put(self, view: View, t: Any, j: Any, x: Any) -> None:
        first = self._reach(view, t, j)
        if self.count is None or AVX512:
            store(first, 0, x, self.count)
        else:
            _store_in_pieces(first, x, self.count)

    def _reach(self, view: View, t: Any, j: Any) -> Any:
        return self._first(view._replace(lane=1), t, j)


class Prefetching(Row):
    """For parts of rows in main memory. The processor's own prefetching starts too late in them."""

    def _reach(self, view: View, t: Any, j: Any) -> Any:
        first = super()._reach(view, t, j)
        prefetch(first, view.ahead)
        return first


class Strided(Row):
    """A vector of channels any distance apart.

    Lanes past the last channel fall on it. They are stored first, and so overwritten.
    """

    def __init__(self, real: Any, lane: Any, count: Any) -> None:
        self.width = self.width_for(real)
        self.zero, self.lane = cast(0, Vector(real, self.width)), lane
        self._full = count >= self.width
        self._lanes = [0, *(minimum(count - 1, n) for n in range(1, self.width))]

    @staticmethod
    def width_for(real: Any) -> int:
        return int(STRIDED_LANES * 32 // real.bitwidth)

    @classmethod
    def over(cls, count: Any, real: Any) -> Iterator[Scalar]:
        width = cls.width_for(real)
        whole = count & -width
        # The full vectors share one loop, out of which the offsets of their lanes are hoisted.
        for tail in span(0, 2):
            present = select(tail == 0, width, count - whole)
            for lane in span(tail * whole, select(tail == 0, whole, count), width):
                yield cls(real, lane, present)

    def get(self, view: View, t: Any, j: Any) -> Any:
        first, found = self._first(view, t, j), Variable(self.zero)
        with either(self._full & (view.lane == 1)) as (together, apart):
            with together:
                found.value = load_like(self.zero, first)
            with apart:
                x = self.zero.ir
                for n, p in enumerate(self._each(view, first)):
                    x = builder().insert_element(x, p[0].ir, cast(n, view.lane.type).ir)
                found.value = Value(self.zero.type, x)
        return found.value

    def put(self, view: View, t: Any, j: Any, x: Any) -> None:
        first = self._first(view, t, j)
        with either(self._full & (view.lane == 1)) as (together, apart):
            with together:
                store(first, 0, x)
            with apart:
                for n, p in reversed(list(enumerate(self._each(view, first)))):
                    p[0] = x[n]

    def get_block(self, view: View, t: Any) -> list[Any]:
        """Half as many steps as there are lanes, which are read together if they are neighbours."""
        size = self.width // 2
        rows = [Variable(self.zero) for _ in range(size)]
        with either(abs(view.step) == 1) as (together, apart):
            with together:
                half = halves(self.zero)[0]
                parts = [load_like(half, p) for p in self._lowest(view, t)]
                _assign(rows, transposed_squares(list(map(join, parts[:size], parts[size:]))))
                with when(view.step < 0):
                    _assign(rows, [row.value for row in reversed(rows)])
            with apart:
                _assign(rows, [self.get(view, t, 0)] * size)
                with when(view.step != 0):
                    _assign(rows[1:], [self.get(view, t + n, 0) for n in range(1, size)])
        return [row.value for row in rows]

    def put_block(self, view: View, t: Any, values: Sequence[Any]) -> None:
        with either(abs(view.step) == 1) as (together, apart):
            with together:
                rows = list(map(Variable, values))
                with when(view.step < 0):
                    _assign(rows, values[::-1])
                low, high = zip(
                    *map(halves, transposed_squares([x.value for x in rows])), strict=True
                )
                for p, x in reversed(list(zip(self._lowest(view, t), low + high, strict=True))):
                    store(p, 0, x)
            with apart:
                for n, x in enumerate(values):
                    self.put(view, t + n, 0, x)

    def _each(self, view: View, first: Any) -> list[Any]:
        return [first + view.lane * n for n in self._lanes]

    def _lowest(self, view: View, t: Any) -> list[Any]:
        """The lowest address of each lane's block."""
        start = view.start + select(view.step < 0, cast(1 - self.width // 2, view.step.type), 0)
        return self._each(view, self._first(view._replace(start=start), t, 0))


class Wide(Strided):
    """As many lanes in float64 as in float32, for steps that wait for arithmetic, not memory."""

    @staticmethod
    def width_for(real: Any) -> int:
        return STRIDED_LANES


def _store_in_pieces(p: Any, x: Any, count: Any) -> None:
    """The first `count` lanes, which are not all. A masked store is several times slower on AMD."""
    while lanes(x) > 1:
        low, high = halves(x)
        piece, rest = count & lanes(low), Variable(low)
        with when(piece != 0):
            store(p, 0, low)
            rest.value = high
        p, x = p + piece, rest.value


def _assign(variables: Sequence[Variable], values: Sequence[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.value = value


LANES: dict[str, type[Scalar]] = {
    "scalar": Scalar,
    "row": Row,
    "prefetching": Prefetching,
    "strided": Strided,
    "wide": Wide,
}
