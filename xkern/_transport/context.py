"""The library, device and working type that a solver's array code runs in."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from xkern._call import Call
from xkern._contract import Array
from xkern._dispatch import run
from xkern._interop.library import Library
from xkern._options import Options

_State = TypeVar("_State")


class Context(NamedTuple):
    library: Library
    like: Array
    working: str
    options: Options

    @property
    def xp(self) -> Any:
        return self.library.xp

    @property
    def precision(self) -> float:
        """The machine epsilon of the working type."""
        return float(np.finfo(self.working).eps)

    def run(self, call: Call, operands: Sequence[Array | None]) -> Sequence[Array]:
        return run(call, operands, self.options)

    def full(self, shape: Sequence[int], value: float, dtype: str | None = None) -> Array:
        return self.library.full(tuple(shape), value, dtype or self.working, self.like)

    def cast(self, x: Array, dtype: str | None = None) -> Array:
        """`x` in the working type, or in `dtype`."""
        dtype = dtype or self.working
        if self.library.dtype(x) == dtype:
            return x
        return self.xp.astype(x, self.library.native_dtype(dtype))

    def where(self, condition: Array, x: Array | float, y: Array | float) -> Array:
        """`xp.where`, in which a number takes the working type without a copy from the host."""
        x, y = (self.full((), z) if isinstance(z, float | int) else z for z in (x, y))
        return self.xp.where(condition, x, y)

    def finite(self, x: Array) -> Array:
        """`x`, with 0 where it is infinite."""
        return self.where(self.xp.isinf(x), 0.0, x)

    def log_weighted(self, exponent: Array, weights: Array) -> Array:
        """`exponent + log(weights)`: −inf at a zero weight, whatever the exponent."""
        empty = weights == 0
        return self.where(empty, -math.inf, exponent + self.xp.log(self.where(empty, 1.0, weights)))

    def dot(self, weights: Array, x: Array) -> Array:
        """`Σ weights · x` over the last axis, to which a zero weight adds nothing."""
        return self.xp.sum(weights * self.where(weights == 0, 0.0, x), axis=-1)

    def loop(
        self, going: Callable[[_State], Array], step: Callable[[_State], _State], state: _State
    ) -> _State:
        """Apply `step` while `going`. The state is a tuple of arrays of fixed shapes and types."""
        if self.library.name == "jax":
            from jax import lax

            return lax.while_loop(going, step, state)
        while going(state):
            state = step(state)
        return state

    def repeat(self, count: int, step: Callable[[_State], _State], state: _State) -> _State:
        """Apply `step` `count` times, without waiting for the device."""
        if self.library.name == "jax" and count > 1:
            from jax import lax

            return lax.fori_loop(0, count, lambda _, state: step(state), state)
        for _ in range(count):
            state = step(state)
        return state
