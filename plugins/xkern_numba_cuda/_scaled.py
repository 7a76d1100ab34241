"""Numbers of unbounded range, as a mantissa and a whole power of two, and sums of them.

A pair (power, mantissa) stands for mantissa·2^(STEP·power). Powers are floats, stored divided by
STEP so that a sum of three cannot overflow; wherever accuracy is promised they add exactly.
A masked factor is (-inf, 0). One that is infinite or NaN has that as its mantissa.
"""

from __future__ import annotations

import functools
import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from xkern_numba_cuda._intrinsics import exp2, fma, fmax, fmin, ldexp, log, rint
from xkern_numba_cuda._numba import device

STEP = 8


@functools.cache
def scaled_arithmetic(working: str) -> SimpleNamespace:
    """The device functions for one floating type, and two powers below that of any exponential.

    `empty` is that of a sum of no terms, and `vanished` that of a zero which is no mask.
    """
    real = np.dtype(working).type
    info = np.finfo(real)
    zero, one, inf, tiny = real(0), real(1), real(np.inf), real(info.tiny)
    step, per_step = real(STEP), real(1 / STEP)
    log2e, ln2 = real(math.log2(math.e)), real(math.log(2))
    no_fraction = real(1 / info.eps)
    saturated = real(2.25 * info.maxexp)
    empty, vanished = real(-0.6 * float(info.max)), real(-0.2 * float(info.max))

    @device
    def from_exponent(x: Any) -> Any:
        """exp(x) as a pair."""
        if abs(x) < no_fraction:
            whole = rint(x * log2e)
            return whole * per_step, exp2(fma(x, log2e, -whole))
        if abs(x) < inf:
            return x * (log2e * per_step), one
        return (-inf, zero) if x == -inf else (zero, x)

    @device
    def weighted(pair: Any, weight: Any) -> Any:
        """The pair times a weight."""
        if (weight == zero) | (pair[1] == zero):
            return -inf, zero
        mantissa, power = math.frexp(weight)
        return fma(real(power), per_step, pair[0]), pair[1] * real(mantissa)

    @device
    def shrink(power: Any, top: Any) -> Any:
        """The factor that takes a mantissa from `power` to `top`; never 0, so inf stays inf."""
        return fmax(exp2((power - top) * step), tiny)

    @device
    def product(first: Any, second: Any) -> Any:
        """The product of two pairs: a mask wins over NaN and infinity."""
        masked = (first[1] == zero) | (second[1] == zero)
        return first[0] + second[0], zero if masked else first[1] * second[1]

    @device
    def accumulate(running: Any, top: Any, part: Any) -> Any:
        """Add a mantissa at power `top` to a compensated sum (power, mantissa, rounding error).

        `top` is at least the sum's power.
        """
        factor = shrink(running[0], top)
        before = running[1] * factor
        addend = fma(running[2], factor, part)
        after = before + addend
        return top, after, (before - after) + addend if abs(after) < inf else zero

    @device
    def add(running: Any, pair: Any) -> Any:
        """Add a pair to a compensated sum."""
        top = fmax(running[0], pair[0])
        return accumulate(running, top, pair[1] * shrink(pair[0], top))

    @device
    def to_float(power: Any, mantissa: Any) -> Any:
        return ldexp(mantissa, np.int32(fmin(fmax(power * step, -saturated), saturated)))

    @device
    def to_logarithm(power: Any, mantissa: Any, offset: Any) -> Any:
        """log(pair) + offset, where a masked pair or an offset of -inf wins over the other."""
        if (mantissa == zero) | (offset == -inf):
            return -inf
        return fma(power, ln2 * step, offset) + log(mantissa)

    return SimpleNamespace(
        empty=empty,
        vanished=vanished,
        from_exponent=from_exponent,
        weighted=weighted,
        shrink=shrink,
        product=product,
        accumulate=accumulate,
        add=add,
        to_float=to_float,
        to_logarithm=to_logarithm,
    )
