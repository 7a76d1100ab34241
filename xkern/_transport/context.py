"""The library, device and working type that a solver's array code runs in."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from xkern._call import Call
from xkern._contract import Array
from xkern._dispatch import Dispatch, run
from xkern._interop.library import Library
from xkern._options import Options

_State = TypeVar("_State", bound=tuple[Any, ...])


class Context(NamedTuple):
    library: Library
    like: Array
    working: str
    options: Options
    dispatch: Dispatch = run

    @property
    def xp(self) -> Any:
        return self.library.xp

    @property
    def precision(self) -> float:
        """The machine epsilon of the working type."""
        return float(np.finfo(self.working).eps)

    @property
    def eager(self) -> bool:
        """Whether values can be read now."""
        return self.library.concrete(self.like)

    def run(self, call: Call, operands: Sequence[Array | None]) -> Sequence[Array]:
        return self.dispatch(call, operands, self.options._replace(progress=False))

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """The setting for array code outside a primitive: its device, no autocast, no warnings."""
        with np.errstate(all="ignore"), self.library.computing(self.like):
            yield

    def tracks(self, x: Array) -> bool:
        """Whether a derivative in `x` may be asked for."""
        if self.library.name == "jax":
            return not self.library.concrete(x)
        return not self.library.lazy and self.library.intercepts([x])

    def full(self, shape: Sequence[int], value: float, dtype: str | None = None) -> Array:
        return self.library.full(tuple(shape), value, dtype or self.working, self.like)

    def cast(self, x: Array, dtype: str | None = None) -> Array:
        """`x` in the working type, or in `dtype`."""
        dtype = dtype or self.working
        if self.library.dtype(x) == dtype:
            return x
        return self.xp.astype(x, self.library.native_dtype(dtype))

    def where(self, condition: Array, x: Array | float, y: Array | float) -> Array:
        """`xp.where`, in which two numbers take the working type without a copy from the host."""
        if isinstance(x, float) and isinstance(y, float):
            x = self.full((), x)
        return self.xp.where(condition, x, y)

    def finite(self, x: Array) -> Array:
        """`x`, with 0 where it is infinite."""
        return self.where(self.xp.isinf(x), 0.0, x)

    def divide(self, x: Array, by: Array) -> Array:
        """`x / by` for a positive `by`, to whose gradient an infinite `x` adds nothing."""
        if not self.tracks(by):
            return x / by
        return self.where(self.xp.isinf(x), x, self.finite(x) / by)

    def at_most(self, x: Array, limit: float) -> Array:
        return self.where(x > limit, limit, x)

    def at_least(self, x: Array, limit: float) -> Array:
        return self.where(x < limit, limit, x)

    def masked(self, valid: Array, arrays: Sequence[Array]) -> list[Array]:
        """`arrays`, with NaN for the problems that are not valid."""
        return [self.where(valid[(..., *[None] * (x.ndim - 1))], x, math.nan) for x in arrays]

    def is_cheap_to_read(self, x: Array) -> bool:
        """Whether the values of `x` can be looked at now, without waiting for a device."""
        return self.library.concrete(x) and self.library.device(x).kind == "cpu"

    def dot(self, weights: Array, x: Array) -> Array:
        """`Σ weights · x` over the last axis, to which a zero weight adds nothing."""
        if self.tracks(weights):
            x = self.where((weights == 0) & ~self.xp.isfinite(x), 0.0, x)
        else:
            x = self.where(weights == 0, 0.0, x)
        return self.xp.sum(weights * x, axis=-1)

    def choose(self, condition: Array, first: _State, second: _State) -> _State:
        """For each problem, its entries of the arrays `first` or of the arrays `second`."""
        chosen = [
            self.xp.where(condition[(..., *[None] * (x.ndim - condition.ndim))], x, y)
            for x, y in zip(first, second, strict=True)
        ]
        make: Callable[[Any], Any] = getattr(first, "_make", tuple)
        return make(chosen)

    def loop(
        self, going: Callable[[_State], Array], step: Callable[[_State], _State], state: _State
    ) -> _State:
        """Apply `step` while `going`. The state is a tuple of arrays of fixed shapes and types."""
        if not self.eager:
            from jax import lax

            return lax.while_loop(going, step, state)
        while going(state):
            state = step(state)
        return state

    def repeat(self, count: int, step: Callable[[_State], _State], state: _State) -> _State:
        """Apply `step` `count` times, without waiting for the device."""
        if count > 1 and not self.eager:
            from jax import lax

            return lax.fori_loop(0, count, lambda _, state: step(state), state)
        for _ in range(count):
            state = step(state)
        return state

    @contextlib.contextmanager
    def bar(self, total: int, label: str) -> Iterator[Callable[[int], object]]:
        """A function that adds iterations to a progress bar, if one is wanted."""
        if not (self.options.progress and self.eager):
            yield lambda count: None
            return
        from tqdm.auto import tqdm

        with tqdm(total=total, desc=label) as shown:
            yield shown.update
