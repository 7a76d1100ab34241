"""Numbers of unlimited range: a mantissa near 1, and a binary exponent held in a float.

`split` turns each factor w·exp(x) into one, so a term needs no exponential of its own: it is a
product of mantissas and a sum of integers. Two exponents stand for special factors, and survive
those sums. `MASKED` is an exact zero. `UNKNOWN` is a factor that is NaN, infinite or too large to
split, and sends its output to the exact kernel. `MASKED` outweighs it. Mantissas are always finite.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from xkern_numba_cpu._math import exp_split, format_of, frexp, ldexp_above
from xkern_numba_cpu._simd import any_lane, load, maximum, minimum, select, store
from xkern_numba_cpu._trace import Variable, Vector, cast, either, traced, when

MASKED = -(2.0**120)
UNKNOWN = 2.0**100
VANISHED = -(2.0**60)
"""The exponent of a zero that is no mask, and so does not outweigh `UNKNOWN`."""
MAX_TERMS = 2**16
"""The most terms that may be compared with one running exponent."""


def limit(like: Any) -> float:
    """The largest x that is split. Below `-4 * limit`, x is raised to that.

    A term with a raised factor is then below `exp(-3 * limit)`, which no third factor makes normal.
    """
    return 2.0 ** (format_of(like).fraction_bits - 4)


def scaled(mantissa: Any, below: Any) -> Any:
    """mantissa·2^below for `below` ≤ 0, or 0 where it is negligible beside a term at 2^0."""
    return ldexp_above(mantissa, below, negligible(mantissa))


def rescaled(total: Any, below: Any) -> Any:
    """`scaled` for a sum, which may hold any number of terms, and be one of any number."""
    return ldexp_above(total, below, 2 * negligible(total))


def negligible(like: Any) -> int:
    """The exponent, relative to the largest, under which `MAX_TERMS` terms are below a rounding."""
    return -(format_of(like).fraction_bits + MAX_TERMS.bit_length() + 4)


def split(x: Any, weighted: Any, weight: Callable[[], Any], zero: Any = MASKED) -> tuple[Any, Any]:
    """The vector `exp(x)`, times `weight()` if `weighted`, with 0.7 < |mantissa| < 2.84.

    `zero` is the exponent of a weight of 0.
    """
    mantissa, exponent = map(Variable, exp_split(x))
    with when(any_lane(~(abs(x) <= limit(x))), likely=False):
        mantissa.value, n = exp_split(maximum(minimum(x, limit(x)), -4 * limit(x)))
        exponent.value = select(x <= limit(x), select(x == -math.inf, MASKED, n), UNKNOWN)
    with when(weighted):
        w = weight()
        (m, n), size = frexp(w), abs(w)
        usual = (size > 0) & (size < math.inf)
        mantissa.value *= select(usual, m, 1)
        exponent.value += select(w == 0, zero, select(usual, n, UNKNOWN))
    return mantissa.value, exponent.value


class Sums(NamedTuple):
    """A matrix of running sums, in three planes whose rows are `pitch` apart.

    A sum is `mantissa * 2**exponent`, and its terms' magnitudes add up to at least about
    `2**(exponent - 1)`. `errors` holds what the last addition rounded away.
    """

    mantissas: Any
    exponents: Any
    errors: Any
    pitch: Any


@traced
def sums_at(memory: Any, rows: Any, pitch: Any) -> Sums:
    """Sums in `3 * rows * pitch` elements of `memory`. `pitch` is a multiple of the lanes."""
    return Sums(memory, memory + rows * pitch, memory + 2 * rows * pitch, pitch)


@traced
def from_column(sums: Sums, column: Any) -> Sums:
    """The sums from `column` on."""
    return Sums(sums.mantissas + column, sums.exponents + column, sums.errors + column, sums.pitch)


def exponent_so_far(sums: Sums, index: Any, first: Any, like: Any) -> Any:
    """A vector of the sums' exponents, which before the `first` addition are those of zero."""
    exponent = Variable(cast(MASKED, like.type))
    with when(~first):
        exponent.value = load(sums.exponents, index)
    return exponent.value


def add(sums: Sums, index: Any, mantissa: Any, exponent: Any, first: Any, last: Any) -> None:
    """Add a scalar or a vector to the sums at `index`, with compensation.

    The `first` addition initialises them. One that is also the `last` leaves `errors` untouched.
    """
    wide = isinstance(mantissa.type, Vector)

    def get(plane: Any) -> Any:
        return load(plane, index) if wide else plane[index]

    def put(plane: Any, x: Any) -> None:
        if wide:
            store(plane, index, x)
        else:
            plane[index] = x

    with either(first) as (starting, continuing):
        with starting:
            put(sums.mantissas, mantissa)
            put(sums.exponents, exponent)
            with when(~last):
                put(sums.errors, cast(0, mantissa.type))
        with continuing:
            before = get(sums.exponents)
            top = maximum(before, exponent)
            factor = rescaled(cast(1, mantissa.type), before - top)
            old = get(sums.mantissas) * factor
            new = rescaled(mantissa, exponent - top) + get(sums.errors) * factor
            total = old + new
            kept = total - old
            put(sums.errors, (old - (total - kept)) + (new - kept))
            put(sums.mantissas, total)
            put(sums.exponents, top)
