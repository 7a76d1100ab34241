"""The profiles of the pair primitives on tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xkern.plugin import UserFunction

_RATES = {"laplacian": 1, "laplacian_cost": 1, "matern32": 3, "matern52": 5}


class Profile:
    """φ and φ′, each times the exponential of an offset."""

    def __init__(self, params: Mapping[str, Any], on_host: bool) -> None:
        self.name, self.degree = params["profile"], params["degree"]
        self._function = params["function"]
        self._loop = _compiled_loop(self._function) if self._function and on_host else None

    def decay(self, s: Tensor) -> Tensor:
        """What the exponential of a distance profile takes, negated."""
        return (s * _RATES[self.name]).sqrt_() if self.name in _RATES else s / 2

    def value(self, s: Tensor, offset: Any) -> Tensor:
        match self.name:
            case "user":
                return self._user(s)
            case "polynomial":
                return s**self.degree
            case "tanh":
                return s.tanh()
        u = self.decay(s)
        exponential = (offset - u).exp_()
        match self.name:
            case "matern32":
                return exponential.mul_(u + 1)
            case "matern52":
                return exponential.mul_((u + 1).add_(s, alpha=5 / 3))
        return exponential.mul_(u) if self.name.endswith("_cost") else exponential

    def slope(self, s: Tensor, offset: Any) -> Tensor:
        match self.name:
            case "user":
                return self._user(s)
            case "polynomial":
                return self.degree * s ** (self.degree - 1)
            case "tanh":
                return s.cosh() ** -2
        u = self.decay(s)
        exponential = (offset - u).exp_()
        match self.name:
            case "matern32":
                return exponential.mul_(-1.5)
            case "matern52":
                return exponential.mul_(u + 1).mul_(-5 / 6)
        exponential *= (1 - u) / 2 if self.name.endswith("_cost") else -0.5
        return exponential.div_(u) if self.name in _RATES else exponential

    def _user(self, s: Tensor) -> Tensor:
        if self._loop is None:
            return self._function(s.clone()) + torch.zeros_like(s)
        return torch.from_numpy(self._loop(s.contiguous().numpy().ravel())).view(s.shape)


def is_arithmetic(function: Callable[[Any], Any]) -> bool:
    """Whether a scalar function also maps a tensor, as it never reads its argument."""
    try:
        return isinstance(function(torch.empty(2, device="meta")), Tensor | float | int)
    except (TypeError, ValueError, RuntimeError):
        return False


@functools.lru_cache(maxsize=256)
def _compiled_loop(function: Callable[[float], float]) -> Callable[[np.ndarray], np.ndarray]:
    import numba

    user = UserFunction(function, {})
    linked = user.linked(functools.partial(numba.njit, error_model="numpy"))

    def loop(scores: np.ndarray) -> np.ndarray:
        values = np.empty_like(scores)
        for at in range(scores.size):
            values[at] = float(linked(scores[at]))
        return values

    with user.compiling(["float64"]):
        return numba.njit("float64[::1](float64[::1])", nogil=True)(loop)
