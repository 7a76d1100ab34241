"""Sums of exponentials in extended precision, with the error that the accuracy bound allows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xkern.testing._drawing import limits

_WIDE = np.longdouble


class Expected(NamedTuple):
    """The exact outputs, and what may be returned for them."""

    value: np.ndarray
    tolerance: np.ndarray
    may_overflow: np.ndarray
    """Where a term or the result reaches the end of the range, so any non-finite value will do."""

    def verify(self, got: np.ndarray) -> None:
        assert got.shape == self.value.shape, f"shape {got.shape}, expected {self.value.shape}"
        got = got.astype(np.float64).astype(_WIDE)
        with np.errstate(all="ignore"):
            error = np.abs(got - self.value)
            good = (np.isfinite(self.value) & (error <= self.tolerance)) | (got == self.value)
        good |= np.isnan(got) & np.isnan(self.value)
        good |= self.may_overflow & ~np.isfinite(got)
        if not good.all():
            at = tuple(int(i) for i in np.argwhere(~good)[0])
            raise AssertionError(
                f"{np.count_nonzero(~good)} of {good.size} outputs are wrong; at {at} got "
                f"{got[at]}, expected {self.value[at]} ± {self.tolerance[at]}"
            )


def expect(
    exponents: Sequence[np.ndarray],
    weights: Sequence[np.ndarray],
    dtype: str,
    working: str,
    *,
    log: bool = False,
    factors: Sequence[np.ndarray] = (),
) -> Expected:
    """The sum over the last axis of the weights times exp of the exponents, all broadcast.

    `factors` are weights whose zeros are no masks.
    """
    exponents, weights, factors = (list(map(widened, x)) for x in (exponents, weights, factors))
    shape = np.broadcast_shapes(*(x.shape for x in (*exponents, *weights, *factors)))
    exponent, size, weight = np.zeros(shape, _WIDE), np.full(shape, 8, _WIDE), _WIDE(1)
    masked = np.zeros(shape, bool)
    with np.errstate(all="ignore"):
        for x in exponents:
            exponent, size, masked = exponent + x, size + np.abs(x), masked | (x == -np.inf)
        for x in weights:
            weight, masked = weight * x, masked | (x == 0)
        for x in factors:
            weight = weight * x
        masked |= (weight == 0) & (exponent < np.inf)
        exponent = np.where(masked, -np.inf, exponent)
        relative = np.where(masked, 0, 8 * float(limits(working).eps) * size)
        if log:
            return _log_form(exponent, relative, dtype)
        return _plain_form(exponent, np.where(masked, 0, weight), relative, dtype, working)


def widened(x: np.ndarray) -> np.ndarray:
    return x if x.dtype == _WIDE else x.astype(np.float64).astype(_WIDE)


def _plain_form(
    exponent: np.ndarray, weight: np.ndarray, relative: np.ndarray, dtype: str, working: str
) -> Expected:
    tiny, largest = float(limits(working).tiny), float(limits(working).max)
    exponential = np.exp(exponent)
    terms = np.where(np.isinf(weight) & ~np.isnan(exponent), weight, weight * exponential)
    size = np.abs(terms)
    droppable = np.minimum(size, exponential) < tiny * (1 + relative)
    value = terms.sum(-1)
    tolerance = (size * np.where(droppable, 1 + relative, relative)).sum(-1)
    huge = size * (1 + relative) > largest
    # Infinite terms of one sign give that infinity, unless one may be taken for inf · 0.
    certain = np.isinf(value) & ~(huge & (droppable | (terms * value[..., None] < 0))).any(-1)
    reaches = huge.any(-1) | (np.abs(value) + tolerance > min(largest, float(limits(dtype).max)))
    may_overflow = reaches & ~certain & ~np.isnan(terms).any(-1)
    return Expected(value, _with_rounding(value, tolerance, dtype), may_overflow)


def _log_form(exponent: np.ndarray, relative: np.ndarray, dtype: str) -> Expected:
    peak = exponent.max(-1, initial=-np.inf)
    shares = np.exp(exponent - peak[..., None])
    value = np.where(np.isinf(peak), peak, peak + np.log(shares.sum(-1)))
    tolerance = (shares * relative).sum(-1) / shares.sum(-1)
    reaches = np.isfinite(value) & (np.abs(value) + tolerance > float(limits(dtype).max))
    return Expected(value, _with_rounding(value, tolerance, dtype), reaches)


def _with_rounding(value: np.ndarray, tolerance: np.ndarray, dtype: str) -> np.ndarray:
    info = limits(dtype)
    ulp = np.maximum((np.abs(value) + tolerance) * float(info.eps), float(info.smallest_subnormal))
    return tolerance + ulp / 2
