"""Rational recurrences and their gradients, step by step in a precision above the kernels'.

Time is the first axis and levels are the last. A linear scan is the recurrence of order 1.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

_PLUS = {"real": np.add, "log": np.logaddexp, "max-plus": np.maximum, "max-times": np.maximum}


class Gradients(NamedTuple):
    gate: np.ndarray
    x: np.ndarray
    initial: np.ndarray
    epsilon: np.ndarray


class Recurrence(NamedTuple):
    """`gate` and `x` are (t, ..., q), `initial` is (..., q) and `epsilon` is (..., 1)."""

    semiring: str
    gate: np.ndarray
    x: np.ndarray
    initial: np.ndarray
    epsilon: np.ndarray

    def absolute(self) -> Recurrence:
        return (
            Recurrence(self.semiring, *map(np.abs, self[1:])) if self.semiring == "real" else self
        )

    def states(self) -> np.ndarray:
        plus, states, state = _PLUS[self.semiring], np.empty_like(self.x), self.initial
        for t, (gate, x) in enumerate(zip(self.gate, self.x, strict=True)):
            state = states[t] = plus(self._times(gate, state), self._term(state, x))
        return states

    def error_scale(self, states: np.ndarray) -> np.ndarray:
        """The E of the accuracy bound, carried from level to level. Under max, it is 0."""
        if self.semiring.startswith("max"):
            return np.zeros_like(states)
        if self.semiring == "real":
            absolute = self.absolute()
            fresh, keep, lift = absolute.states(), absolute.gate, absolute.x
        else:
            previous = self._previous(states)
            keep, lift = self._shares(self.gate + previous, self._term(previous, self.x))
            fresh = 1 + np.nan_to_num(abs(states), posinf=0) + np.nan_to_num(abs(self.x), posinf=0)
        scale, running = np.empty_like(states), np.zeros_like(self.initial)
        for t in range(len(states)):
            below = lift[t][..., 1:] * running[..., :-1]
            running = scale[t] = keep[t] * running + fresh[t]
            running[..., 1:] += below
            scale[t] = running
        return scale

    def gradients(self, states: np.ndarray, seeds: np.ndarray, last: np.ndarray) -> Gradients:
        """Given the cotangents of the states and of the last state."""
        multiplies = self.semiring in ("real", "max-times")
        previous = self._previous(states)
        term = self._term(previous, self.x)
        keep, add = self._shares(self._times(self.gate, previous), term)
        from_below, from_epsilon = self._shares(previous[..., :-1], self.epsilon)
        back = keep * self.gate if multiplies else keep
        down = (add * self.x if multiplies else add)[..., 1:]
        whole, carried = np.empty_like(states), last
        for t in reversed(range(len(states))):
            whole[t] = seeds[t] + carried
            carried = back[t] * whole[t]
            carried[..., :-1] += (down[t] * from_below[t]) * whole[t][..., 1:]
        of_gate, of_x = whole * keep, whole * add
        if multiplies:
            of_gate, of_x = of_gate * previous, of_x * self._term(previous, np.ones_like(self.x))
        of_epsilon = (whole[..., 1:] * down * from_epsilon).sum((0, -1))
        return Gradients(of_gate, of_x, carried, of_epsilon)

    def _times(self, a: Any, b: Any) -> Any:
        return a * b if self.semiring in ("real", "max-times") else a + b

    def _previous(self, states: np.ndarray) -> np.ndarray:
        return np.concatenate([self.initial[None], states[:-1]])

    def _term(self, previous: np.ndarray, x: np.ndarray) -> np.ndarray:
        if x.shape[-1] == 1:
            return x
        link = _PLUS[self.semiring](previous[..., :-1], self.epsilon)
        return np.concatenate([x[..., :1], self._times(link, x[..., 1:])], -1)

    def _shares(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.semiring == "real":
            return np.ones_like(a), np.ones_like(a)
        total = _PLUS[self.semiring](a, b)
        shares = (
            (np.exp(a - total), np.exp(b - total)) if self.semiring == "log" else (a >= b, a < b)
        )
        first, second = (np.where(total == -np.inf, 0, x).astype(a.dtype) for x in shares)
        return first, second
