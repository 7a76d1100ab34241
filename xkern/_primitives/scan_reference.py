"""`scan` in the array API: the step-by-step loop, over all sequences of a tile at once."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from xkern._contract import Array, Spec, TileKernel
from xkern._dtypes import ITEMSIZE
from xkern._primitives.array_math import native_dtype
from xkern._primitives.scan_semirings import SEMIRINGS

# Both operands and the states in the working type, and the states in their own.
_COPIES = 5

Step = Callable[[Array, Array, Array], Array]


def reference(xp: Any, spec: Spec) -> TileKernel:
    semiring = SEMIRINGS[spec.params["semiring"]]
    plus = {"real": operator.add, "log": xp.logaddexp}.get(semiring.name, xp.maximum)
    working = getattr(xp, spec.working)
    loop = _compiled_loop if spec.namespace == "jax" else _loop

    def step(state: Array, gate: Array, x: Array) -> Array:
        return plus(semiring.times(gate, state), x)

    def compute(operands: Sequence[Array | None]) -> tuple[Array]:
        gate, x, *initial = (xp.astype(a, working, copy=False) for a in operands if a is not None)
        start = initial[0] if initial else xp.full_like(x[..., 0], semiring.zero)
        batch = np.broadcast_shapes(gate.shape[:-1], x.shape[:-1], start.shape)
        gate, x = (xp.broadcast_to(a, (*batch, spec.sizes["t"])) for a in (gate, x))
        states = loop(xp, step, xp.broadcast_to(start, batch), gate, x, spec.params["reverse"])
        return (xp.astype(states, native_dtype(xp, spec.results[0].dtype), copy=False),)

    def tile_bytes(tile: Mapping[str, int]) -> int:
        return math.prod(tile.values()) * ITEMSIZE[spec.working] * _COPIES

    return TileKernel(compute, tile_bytes)


def _loop(xp: Any, step: Step, state: Array, gate: Array, x: Array, reverse: bool) -> Array:
    states = xp.empty_like(x)
    for t in range(x.shape[-1])[:: -1 if reverse else 1]:
        state = step(state, gate[..., t], x[..., t])
        states[..., t] = state
    return states


def _compiled_loop(
    xp: Any, step: Step, state: Array, gate: Array, x: Array, reverse: bool
) -> Array:
    """JAX would unroll a Python loop."""
    import jax

    inputs = xp.moveaxis(gate, -1, 0), xp.moveaxis(x, -1, 0)
    _, states = jax.lax.scan(lambda s, pair: (step(s, *pair),) * 2, state, inputs, reverse=reverse)
    return xp.moveaxis(states, 0, -1)
