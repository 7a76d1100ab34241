"""The pair primitives by differences in higher precision, with the bounds that they must meet."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from xkern._primitives.pairs import Profile
from xkern.testing._drawing import limits, rounded

_S0 = {"gaussian": 8, "matern32": 2, "matern52": 2}
_VANISHED = 1e12
"""An s at which a Matern kernel's exponential is 0 in any type, and its polynomial finite."""


class Expected(NamedTuple):
    value: np.ndarray
    bound: np.ndarray

    def verify(self, got: np.ndarray, dtype: str) -> None:
        """Raise unless `got` is within the bound, after one rounding to `dtype`."""
        assert (got.shape, got.dtype.name) == (self.value.shape, dtype), (got.shape, got.dtype)
        form, got = limits(dtype), got.astype(self.value.dtype)
        with np.errstate(all="ignore"):
            bound = self.bound + float(form.eps) * (np.abs(self.value) + float(form.tiny))
            error = np.abs(got - self.value)
            right = (error <= bound) | (got == self.value) | (np.isnan(got) & np.isnan(self.value))
            right |= np.isinf(got) & (np.abs(self.value) + bound > float(form.max))
        if not right.all():
            at = tuple(map(int, np.argwhere(~right)[0]))
            raise AssertionError(
                f"{np.sum(~right)} of {right.size} results miss the bound; at {at} got {got[at]}, "
                f"expected {self.value[at]} within {bound[at]}"
            )


class Pairs:
    """Every pair of X (..., n, d) and Y (..., m, d), given the primitives' first seven operands."""

    def __init__(self, profile: Profile, operands: Sequence[Any], working: str) -> None:
        self.profile, self.working = profile, working
        self.eps, self.tiny = float(limits(working).eps), float(limits(working).tiny)
        x, y, sigma, gamma, beta, c, d = map(self.precise, operands)
        x, y = x[..., :, None, :], y[..., None, :, :]
        self.distance = sigma is not None
        self.growth = 8 * self.eps * max(1, math.sqrt(x.shape[-1]) / 8)
        with np.errstate(all="ignore"):
            if self.distance:
                sigma = np.atleast_1d(sigma)[..., None, None, :]
                self.delta = (x - y) / sigma
                self.s = np.sum(self.delta**2, axis=-1)
                self.spread = self.s
                if profile.name == "gaussian" and (c is not None or d is not None):
                    self.spread = _squared_diameter(x / sigma, y / sigma)
                self._diameter = lambda: _squared_diameter(x / sigma, y / sigma)
            else:
                gamma, beta = gamma[..., None, None], beta[..., None, None]
                self.delta = np.broadcast_arrays(x, y)[1]
                self.s = gamma * np.sum(x * y, axis=-1) + beta
                self.spread = np.abs(gamma) * np.sum(np.abs(x * y), axis=-1) + np.abs(beta)
        offsets = [] if c is None else [c[..., None, :]]
        offsets += [] if d is None else [d[..., :, None]]
        self.offset = sum(offsets)
        self.offset_size = sum(np.where(np.isinf(z), 0, np.abs(z)) for z in offsets)

    def precise(self, x: Any) -> Any:
        if x is None:
            return None
        return rounded(x, self.working).astype(
            float if self.working == "float32" else np.longdouble
        )

    @np.errstate(all="ignore")
    def matrix(self) -> Expected:
        value, size = _formula(self.profile, self.s, self.offset)[:2]
        return Expected(value, self._error(size, 0) + 4096 * self.tiny)

    @np.errstate(all="ignore")
    def matmul(self, v: Any) -> Expected:
        (value, bound), v = self.matrix(), self.precise(v)
        value, bound = (np.broadcast_arrays(z, v[..., None, :, 0])[0] for z in (value, bound))
        return Expected(value @ v, bound @ np.abs(v) + 4096 * self.tiny * v.shape[-2])

    @np.errstate(all="ignore")
    def normal(self, v: Any, w: Any) -> Expected:
        """`Kᵀ(K v + w)`: the outer product's own error, and the inner one's carried through it."""
        (value, bound), (u, error) = self.matrix(), self.matmul(v)
        u = u + self.precise(w)
        size = np.abs(u) + error
        carried = np.abs(value).mT @ (error + self.eps * size)
        return Expected(value.mT @ u, bound.mT @ size + carried + 4096 * self.tiny * u.shape[-2])

    @np.errstate(all="ignore")
    def log_sum(self) -> Expected:
        gaussian = self.profile.name == "gaussian"
        exponent = self.offset - (self.s / 2 if gaussian else np.sqrt(self.s))
        peak = np.max(exponent, axis=-1, keepdims=True)
        terms = np.exp(exponent - np.where(np.isinf(peak), 0, peak))
        total = np.sum(terms, axis=-1, keepdims=True)
        eta = self.growth * (8 + (self._diameter() if gaussian else self.s) + self.offset_size)
        bound = np.sum(np.where(terms == 0, 0, eta * terms), axis=-1, keepdims=True) / total
        return Expected(peak + np.log(total), bound)

    @np.errstate(all="ignore")
    def moment(self, v: Any, g: Any, w: Any, power: int) -> tuple[Expected, Expected]:
        """For the `user` profile, φ′ is the profile's `derivative`."""
        v, g, w = map(self.precise, (v, g, w))
        if w is None:
            v = np.swapaxes(v, -1, -2)
            w, weight = g @ v, np.abs(g) @ np.abs(v)
        else:
            weight = np.abs(w)
        slope, size = _formula(self.profile, self.s, self.offset)[2:]
        w, error = w * slope, weight * self._error(size, 1)
        underflow = 4096 * self.tiny * (1 + weight)
        if self.distance:
            w, error = (np.where(self.s == 0, 0, z) for z in (w, error))
            s0, rho = _S0.get(self.profile.name, 0), self.s
            reach, rho_bound = ((np.sqrt(self.s) + math.sqrt(s0)) ** power)[..., None], self.s + s0
            # The coincident pairs of a smooth profile may leave a rounding error.
            error = np.where((self.s == 0) & (s0 > 0), weight * self._error(size, 1), error)
        else:
            reach, rho, rho_bound = np.abs(self.delta), 1, 1
        first = np.sum(w[..., None] * self.delta**power, axis=-2)
        first_bound = np.sum((error + underflow)[..., None] * reach + underflow[..., None], axis=-2)
        second_bound = np.sum((error + underflow) * rho_bound + underflow, axis=-1)
        return (
            Expected(first, np.broadcast_to(first_bound, first.shape)),
            Expected(np.sum(w * rho, axis=-1), second_bound),
        )

    def _error(self, size: np.ndarray, order: int) -> np.ndarray:
        """The error allowed in φ or φ′, whose terms have the magnitude `size`."""
        if self.distance and self.profile.name != "user":
            eta = self.growth * (8 + self.spread + self.offset_size)
            return np.where(size == 0, 0, eta * size)
        reach = 4 * self.growth * self.spread
        here, above, below = (
            _formula(self.profile, self.s + step, 0)[2 * order] for step in (0, reach, -reach)
        )
        return np.maximum(np.abs(above - here), np.abs(below - here)) + 8 * self.growth * size


def _squared_diameter(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """At least the squared diameter of the finite points, and at most 4 times that."""
    points = x[..., 0, :], y[..., 0, :, :]
    batch = np.broadcast_shapes(*(z.shape[:-2] for z in points))
    both = np.concatenate([np.broadcast_to(z, batch + z.shape[-2:]) for z in points], axis=-2)
    finite = np.isfinite(both).all(axis=-1, keepdims=True)
    centre = np.sum(np.where(finite, both, 0), -2, keepdims=True) / np.sum(finite, -2)[..., None]
    squares = np.sum(np.where(finite, both - centre, 0) ** 2, axis=-1)
    return 4 * np.max(squares, axis=-1)[..., None, None]


def _formula(profile: Profile, s: np.ndarray, offset: Any) -> tuple[np.ndarray, ...]:
    """φ, its magnitude, φ′ and its magnitude."""
    name, r = profile.name, np.sqrt(s)
    size = None
    if name == "user":
        assert profile.function is not None
        value = np.vectorize(profile.function, [s.dtype])(s)
        slope = np.vectorize(profile.derivative or profile.function, [s.dtype])(s)
    elif name == "polynomial":
        value, slope = s**profile.degree, profile.degree * s ** (profile.degree - 1)
    elif name == "tanh":
        value, slope, size = np.tanh(s), 1 / np.cosh(s) ** 2, np.ones_like(s)
    elif name == "gaussian":
        value = np.exp(offset - s / 2)
        slope = -value / 2
    elif name == "laplacian":
        value = np.exp(offset - r)
        slope = -value / (2 * r)
    elif name == "gaussian_cost":
        e = np.exp(offset - s / 2)
        value, slope, size = s / 2 * e, (2 - s) / 4 * e, (2 + s) / 4 * e
    elif name == "laplacian_cost":
        e = np.exp(offset - r)
        value, slope, size = r * e, (1 - r) * e / (2 * r), (1 + r) * e / (2 * r)
    elif name == "matern32":
        u = np.sqrt(3 * np.minimum(s, _VANISHED))
        value, slope = (1 + u) * np.exp(-u), -3 * np.exp(-u) / 2
    else:
        s = np.minimum(s, _VANISHED)
        u = np.sqrt(5 * s)
        value, slope = (1 + u + 5 * s / 3) * np.exp(-u), -5 * (1 + u) * np.exp(-u) / 6
    return value, np.abs(value), slope, np.abs(slope) if size is None else size
