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

Formula: TypeAlias = Callable[[Any, Any], Any]
"""A function of s and of the pair's offset times log₂e."""


def far(working: str) -> Any:
    """An s at which every built-in distance profile has long vanished, and that is finite."""
    return np.float32(2.0**120) if working == "float32" else np.float64(2.0**1000)


def exponent_of(profile: str, working: str) -> Callable[[Any, Any], Any]:
    """log φ(s) + c, for the two profiles of the log form."""
    real = np.dtype(working).type
    half = real(-0.5)
    if profile == "gaussian":
        return device(lambda s, c: fma(s, half, c))
    return device(lambda s, c: c - real(math.sqrt(s)))


def formula_of(profile: str | UserFunction, degree: int, working: str, slope: bool) -> Formula:
    """φ, or φ′ if `slope`. The user's function is already the one that is wanted."""
    real = np.dtype(working).type
    if isinstance(profile, UserFunction):
        function = profile.linked(device)
        return device(lambda s, offset: real(function(s)))
    if profile in ("polynomial", "tanh"):
        return device(_dot_formulas(profile, degree, working)[slope])
    return device(_distance_formulas(profile, working)[slope])


def _dot_formulas(profile: str, degree: int, working: str) -> tuple[Formula, Formula]:
    real = np.dtype(working).type
    one, times = real(1), real(degree)

    @device
    def power(s: Any, n: int) -> Any:
        result = one
        while n:
            if n & 1:
                result *= s
            s *= s
            n >>= 1
        return result

    def tanh_slope(s: Any, offset: Any) -> Any:
        t = real(math.tanh(s))
        return fma(-t, t, one)

    if profile == "tanh":
        return lambda s, offset: real(math.tanh(s)), tanh_slope
    return lambda s, offset: power(s, degree), lambda s, offset: times * power(s, degree - 1)


def _distance_formulas(profile: str, working: str) -> tuple[Formula, Formula]:
    real = np.dtype(working).type
    zero, half, one, two = map(real, (0, 0.5, 1, 2))
    limit, tiny = far(working), real(np.finfo(working).tiny)
    root = {"gaussian": 0.5, "gaussian_cost": 0.5, "matern32": 3**0.5, "matern52": 5**0.5}
    rate, linear = real(-LOG2E * root.get(profile, 1)), real(root.get(profile, 1))
    quadratic = real(5 / 3 if profile == "matern52" else 0)
    matern_slope = real(-5 / 6 if profile == "matern52" else -1.5)
    smoother, cost = profile == "matern52", profile.endswith("_cost")

    @device
    def bounded(s: Any) -> Any:
        return limit if s > limit else s

    @device
    def decay(x: Any, offset: Any) -> Any:
        return exp2(fma(x, rate, offset))

    def gaussian(s: Any, offset: Any) -> Any:
        return half * bounded(s) * decay(s, offset) if cost else decay(s, offset)

    def gaussian_slope(s: Any, offset: Any) -> Any:
        return (half * half * (two - bounded(s)) if cost else -half) * decay(s, offset)

    def laplacian(s: Any, offset: Any) -> Any:
        r = real(math.sqrt(bounded(s)))
        return r * decay(r, offset) if cost else decay(r, offset)

    def laplacian_slope(s: Any, offset: Any) -> Any:
        r = real(math.sqrt(bounded(s)))
        return zero if s < tiny else (one - r if cost else -one) * half * decay(r, offset) / r

    def matern(s: Any, offset: Any) -> Any:
        r = real(math.sqrt(bounded(s)))
        return fma(bounded(s), quadratic, fma(r, linear, one)) * decay(r, offset)

    def matern_derivative(s: Any, offset: Any) -> Any:
        r = real(math.sqrt(bounded(s)))
        return matern_slope * (fma(r, linear, one) if smoother else one) * decay(r, offset)

    if profile.startswith("gaussian"):
        return gaussian, gaussian_slope
    if profile.startswith("laplacian"):
        return laplacian, laplacian_slope
    return matern, matern_derivative
