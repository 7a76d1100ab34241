"""Kernels for `kernel_matrix`, `kernel_matmul`, `kernel_normal_matmul` and `kernel_operator`.

Below, `r = ‖(x − y) / sigma‖₂`, and `sigma` is a positive number or one for each feature.
`sigma`, `gamma` and `beta` may be torch or JAX arrays, and are then differentiated. They never
widen a result, and join the points' library and device from the host.

A `sigma` that is not positive raises `ValueError` if it is on the host. One that is on a GPU or
traced is not waited for, and gives NaN.
"""

import math as _math
import numbers as _numbers
from collections.abc import Callable as _Callable
from dataclasses import dataclass as _dataclass
from typing import Any as _Any

from xkern._dynamo import is_tracing as _is_tracing
from xkern._ops import kernel_parameters as _parameters
from xkern._primitives.pairs import Profile as _Profile

__all__ = [
    "DotProduct",
    "Gaussian",
    "Kernel",
    "Laplacian",
    "Linear",
    "Matern",
    "Polynomial",
    "Radial",
    "Sigmoid",
]

# Making one takes a twentieth of a small call.
_GAUSSIAN, _LAPLACIAN, _TANH = map(_Profile, ("gaussian", "laplacian", "tanh"))
_LINEAR = _Profile("polynomial", 1)
# The abstract class is slow to ask.
_REAL = int, float, _numbers.Real
_MATERN = {0.5: "laplacian", 1.5: "matern32", 2.5: "matern52", _math.inf: "gaussian"}


class Kernel:
    """The base of every kernel. For a kernel of your own, use `Radial` or `DotProduct`."""

    def __post_init__(self) -> None:
        if not _is_tracing():
            self._profile()
            if hasattr(self, "sigma"):
                _parameters.check_sigma(self.sigma)

    def _profile(self) -> _Profile:
        raise TypeError(
            f"{type(self).__name__} defines no kernel; use xkern.kernels.Radial or DotProduct"
        )

    def _parameters(self) -> tuple[_Any, _Any, _Any]:
        """sigma, gamma and beta, with None for those that its form lacks."""
        if hasattr(self, "sigma"):
            return self.sigma, None, None
        return None, getattr(self, "gamma", 1.0), getattr(self, "beta", 0.0)


@_dataclass(eq=False)
class Gaussian(Kernel):
    """`exp(−r²/2)`."""

    sigma: _Any = 1.0

    def _profile(self) -> _Profile:
        return _GAUSSIAN


@_dataclass(eq=False)
class Laplacian(Kernel):
    """`exp(−r)`, with the Euclidean distance."""

    sigma: _Any = 1.0

    def _profile(self) -> _Profile:
        return _LAPLACIAN


@_dataclass(eq=False)
class Matern(Kernel):
    """The Matérn kernel of smoothness `nu`.

    | nu | value |
    |---|---|
    | 0.5 | `exp(−r)` |
    | 1.5 | `(1 + √3r)·exp(−√3r)` |
    | 2.5 | `(1 + √5r + 5r²/3)·exp(−√5r)` |
    | inf | `exp(−r²/2)` |
    """

    sigma: _Any = 1.0
    nu: float = 1.5

    def _profile(self) -> _Profile:
        if not isinstance(self.nu, _REAL) or float(self.nu) not in _MATERN:
            raise ValueError(
                f"nu is {self.nu!r}; expected 0.5, 1.5, 2.5 or inf: for another smoothness, "
                "pass its formula to xkern.kernels.Radial"
            )
        return _Profile(_MATERN[float(self.nu)])


@_dataclass(eq=False)
class Linear(Kernel):
    """`gamma·⟨x, y⟩ + beta`."""

    gamma: _Any = 1.0
    beta: _Any = 0.0

    def _profile(self) -> _Profile:
        return _LINEAR


@_dataclass(eq=False)
class Polynomial(Kernel):
    """`(gamma·⟨x, y⟩ + beta)^degree`, for a whole `degree` of at least 1."""

    degree: int
    gamma: _Any = 1.0
    beta: _Any = 0.0

    def _profile(self) -> _Profile:
        degree = self.degree
        if isinstance(degree, bool) or not isinstance(degree, _REAL):
            raise TypeError(f"degree is {degree!r}; expected a Python integer")
        if not 1 <= degree < 2**31 or degree != int(degree):
            raise ValueError(
                f"degree is {degree!r}; expected a whole number of at least 1: for another "
                "power, pass its formula to xkern.kernels.DotProduct"
            )
        return _Profile("polynomial", int(degree))


@_dataclass(eq=False)
class Sigmoid(Kernel):
    """`tanh(gamma·⟨x, y⟩ + beta)`."""

    gamma: _Any = 1.0
    beta: _Any = 0.0

    def _profile(self) -> _Profile:
        return _TANH


@_dataclass(eq=False)
class Radial(Kernel):
    """`fn(r²)`, for a function of one float that Numba can compile.

    `derivative` is that of `fn` in r². Without it, only the vectors of a product can be
    differentiated. Each function object is compiled once, with the values that its globals and
    closure then have, so reuse the object rather than writing a new `lambda` for each call.
    """

    fn: _Callable[[float], float]
    sigma: _Any = 1.0
    derivative: _Callable[[float], float] | None = None

    def _profile(self) -> _Profile:
        return _Profile("user", 0, *_parameters.plain_functions(self.fn, self.derivative))


@_dataclass(eq=False)
class DotProduct(Kernel):
    """`fn(⟨x, y⟩)`, with `fn` and `derivative` as for `Radial`."""

    fn: _Callable[[float], float]
    derivative: _Callable[[float], float] | None = None

    def _profile(self) -> _Profile:
        functions = _parameters.plain_functions(self.fn, self.derivative)
        return _Profile("user", 0, *functions, dot=True)
