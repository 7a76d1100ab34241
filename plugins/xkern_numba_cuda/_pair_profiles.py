"""The profiles of the pair primitives and their derivatives, as device functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from xkern.plugin import UserFunction
from xkern_numba_cuda._intrinsics import exp2, fma
from xkern_numba_cuda._numba import device

LOG2E = math.log2(math.e)

Formula: TypeAlias = Callable[[Any, Any, Any], Any]
"""A function of s, of the pair's offset, and of the profile's code and degree as a pair."""


PROFILES = (
    *("gaussian", "laplacian", "matern32", "matern52", "gaussian_cost", "laplacian_cost"),
    *("polynomial", "tanh"),
)
"""The built-in profiles, by their codes."""

_GAUSSIAN, _LAPLACIAN, _MATERN32, _MATERN52, _GAUSSIAN_COST, _, _POLYNOMIAL, _TANH = range(8)


def far(working: str) -> Any:
    """An s at which every built-in distance profile has long vanished, and that is finite."""
    return np.float32(2.0**120) if working == "float32" else np.float64(2.0**1000)


def formula_of(profile: str | UserFunction | None, degree: int, working: str, form: str) -> Formula:
    """φ; φ′ for a moment; or log φ plus the offset in the log form.

    Outside the log form the offset comes times log₂e. The user's function is already the one that
    is wanted. Without a `profile`, the code decides at run time.
    """
    real = np.dtype(working).type
    if isinstance(profile, UserFunction):
        function = profile.linked(device)
        return device(lambda s, offset, choice: real(function(s)))
    formula = _exponent(working) if form == "log" else _built_in(working, form == "moment")
    if profile is None:
        return device(lambda s, offset, choice: formula(s, offset, choice[0], choice[1]))
    code = PROFILES.index(profile)
    return device(lambda s, offset, choice: formula(s, offset, code, degree))


def _exponent(working: str) -> Any:
    real = np.dtype(working).type
    half = real(-0.5)

    @device
    def exponent(s: Any, offset: Any, code: int, degree: int) -> Any:
        return fma(s, half, offset) if code == _GAUSSIAN else offset - real(math.sqrt(s))

    return exponent


def _built_in(working: str, slope: bool) -> Any:
    """A code that is a constant of the kernel leaves only its own branch."""
    real = np.dtype(working).type
    zero, half, one, two, log2e = map(real, (0, 0.5, 1, 2, LOG2E))
    root3, root5, five_thirds = real(3**0.5), real(5**0.5), real(5 / 3)
    limit, tiny = far(working), real(np.finfo(working).tiny)

    @device
    def of_product(s: Any, code: int, degree: int) -> Any:
        if code == _TANH:
            t = real(math.tanh(s))
            return fma(-t, t, one) if slope else t
        result, left = (real(degree), degree - 1) if slope else (one, degree)
        while left:
            if left & 1:
                result *= s
            s *= s
            left >>= 1
        return result

    @device
    def formula(s: Any, offset: Any, code: int, degree: int) -> Any:
        if code >= _POLYNOMIAL:
            return of_product(s, code, degree)
        bounded = limit if s > limit else s
        if code == _GAUSSIAN or code == _GAUSSIAN_COST:  # noqa: SIM109
            decay = exp2(fma(s, -half * log2e, offset))
            if code == _GAUSSIAN:
                return -half * decay if slope else decay
            return (half * (two - bounded) if slope else bounded) * half * decay
        r = real(math.sqrt(bounded))
        root = root3 if code == _MATERN32 else root5 if code == _MATERN52 else one
        decay, line = exp2(fma(r, -root * log2e, offset)), fma(r, root, one)
        if code == _MATERN32:
            return (-one - half if slope else line) * decay
        if code == _MATERN52:
            return (
                -half * five_thirds * line if slope else fma(bounded, five_thirds, line)
            ) * decay
        if not slope:
            return decay if code == _LAPLACIAN else r * decay
        return zero if s < tiny else (-one if code == _LAPLACIAN else one - r) * half * decay / r

    return formula
