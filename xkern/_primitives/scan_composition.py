"""`rrnn` and both backward passes, as array code around one `scan` for each level.

This is what runs where no backend fuses them, and what second derivatives differentiate. Arrays
have the same number of leading axes, which broadcast, and then their primitive's other axes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from xkern._call import Call, Composition, Primitive, batch_labels
from xkern._contract import Array, Decline, FrozenMap, TileKernel
from xkern._dispatch import least_budget, run
from xkern._dtypes import ITEMSIZE
from xkern._errors import BudgetError
from xkern._interop.library import Library
from xkern._options import Options
from xkern._primitives.scan_semirings import SEMIRINGS
from xkern._tiler import tiled_plan

# Arrays of one level's size that are alive at once: in all, and for each level.
_TEMPORARIES = 24
_TEMPORARIES_PER_LEVEL = 12


class _Level(NamedTuple):
    """One level of a backward pass. `initial` and `last` have a time axis of length 1."""

    gate: Array
    x: Array | None
    initial: Array | None
    states: Array
    cotangent: Array | None
    last: Array | None


class Formulas:
    """Has a method for each composed primitive, which gives its results in the working type."""

    def __init__(
        self,
        scan: Primitive,
        library: Library,
        params: FrozenMap[Any],
        working: str,
        options: Options,
    ) -> None:
        self._primitive, self._working, self._options = scan, working, options
        self._library, self._xp = library, library.xp
        self._semiring, self._reverse = SEMIRINGS[params["semiring"]], params["reverse"]

    def evaluate(self, name: str, operands: Sequence[Array | None]) -> list[Array]:
        dtype = self._library.native_dtype(self._working)
        cast = (None if x is None else self._xp.astype(x, dtype, copy=False) for x in operands)
        return list(getattr(self, name)(*cast))

    def rrnn(self, u: Array, initial: Array | None, epsilon: Array | None) -> tuple[Array, ...]:
        xp, semiring, order = self._xp, self._semiring, u.shape[-1] // 2
        initials = self._levels(initial, order, timeless=True)
        states: list[Array] = []
        for j in range(order):
            x = u[..., j]
            if j:
                link = self._before(states[-1], initials[j - 1])
                if epsilon is not None:
                    link = semiring.plus(xp, link, epsilon[..., None])
                x = semiring.times(link, x)
            states.append(
                self._scan(u[..., order + j], x, initials[j], semiring.name, self._reverse)
            )
        stacked = xp.stack(xp.broadcast_arrays(*states), axis=-1)
        return stacked, stacked[..., 0 if self._reverse else -1, :]

    def scan_backward(
        self, gate: Array, x: Array | None, initial: Array | None, states: Array, cotangent: Array
    ) -> tuple[Array, ...]:
        initial = None if initial is None else initial[..., None]
        level = _Level(gate, x, initial, states, cotangent, None)
        (of_gate,), (of_x,), (of_initial,), _ = self._backward([level], None)
        return of_gate, of_x, of_initial

    def rrnn_backward(
        self,
        u: Array,
        initial: Array | None,
        epsilon: Array | None,
        states: Array,
        cotangent: Array | None,
        last: Array | None,
    ) -> tuple[Array, ...]:
        xp, order = self._xp, u.shape[-1] // 2
        columns = self._levels(u, 2 * order)
        levels = map(
            _Level,
            columns[order:],
            columns[:order],
            self._levels(initial, order, timeless=True),
            self._levels(states, order),
            self._levels(cotangent, order),
            self._levels(last, order, timeless=True),
        )
        link = None if epsilon is None else epsilon[..., None]
        of_gates, of_inputs, of_initials, of_epsilon = self._backward(list(levels), link)
        of_u = xp.stack(xp.broadcast_arrays(*of_inputs, *of_gates), axis=-1)
        return of_u, xp.stack(xp.broadcast_arrays(*of_initials), axis=-1), of_epsilon

    def _backward(
        self, levels: Sequence[_Level], epsilon: Array | None
    ) -> tuple[list[Array], list[Array], list[Array], Array]:
        """The gradients of each level's gates, inputs and initial state, and of epsilon.

        The gradient of the state before each step is a real scan against the direction of time.
        """
        xp, semiring = self._xp, self._semiring

        def through(gradient: Array, other: Array) -> Array:
            return gradient * other if semiring.multiplies else gradient

        def split(gradient: Array, shares: tuple[Array, Array] | None) -> tuple[Array, Array]:
            return (gradient * shares[0], gradient * shares[1]) if shares else (gradient, gradient)

        real = semiring.name == "real"
        of_gates, of_inputs, of_initials = [], [], []
        of_epsilon = xp.zeros_like(levels[0].states[..., 0])
        from_above = None
        for j, (gate, x, initial, states, cotangent, last) in reversed(list(enumerate(levels))):
            previous = self._before(states, initial)
            term = x
            if j:
                link = below = self._before(levels[j - 1].states, levels[j - 1].initial)
                if epsilon is not None:
                    link = semiring.plus(xp, below, epsilon)
                term = semiring.times(link, x)
            shares = None if real else semiring.shares(xp, semiring.times(gate, previous), term)
            weight = through(shares[0], gate) if shares else gate
            own = xp.zeros_like(states) if cotangent is None else cotangent
            own = xp.broadcast_arrays(own, states)[0]
            drive = weight * own if from_above is None else weight * own + from_above
            carried = self._scan(weight, drive, last, "real", not self._reverse)
            total = own + self._shifted(carried, last, 0.0, not self._reverse)
            kept, added = split(total, shares)
            of_gates.append(through(kept, previous))
            of_inputs.append(through(added, link) if j else added)
            of_initials.append(carried[..., -1 if self._reverse else 0])
            if j:
                from_above = through(added, x)
            if j and epsilon is not None:
                shares = None if real else semiring.shares(xp, below, epsilon)
                from_above, leaked = split(from_above, shares)
                of_epsilon = of_epsilon + xp.sum(leaked, axis=-1)
        return of_gates[::-1], of_inputs[::-1], of_initials[::-1], of_epsilon

    def _levels(self, x: Array | None, count: int, timeless: bool = False) -> list[Any]:
        if x is None:
            return [None] * count
        x = x[..., None, :] if timeless else x
        return [x[..., j if x.shape[-1] != 1 else 0] for j in range(count)]

    def _before(self, states: Array, initial: Array | None) -> Array:
        return self._shifted(states, initial, self._semiring.zero, self._reverse)

    def _shifted(self, x: Array, first: Array | None, default: float, reverse: bool) -> Array:
        """`x` delayed by one step, which `first` fills."""
        xp = self._xp
        first = xp.full_like(x[..., :1], default) if first is None else first
        first = xp.broadcast_to(first, (*x.shape[:-1], 1))
        if x.shape[-1] == 1:
            return first
        return xp.concat([x[..., 1:], first] if reverse else [first, x[..., :-1]], axis=-1)

    def _scan(self, gate: Array, x: Array, start: Array | None, name: str, reverse: bool) -> Array:
        call = _scan_call(self._primitive, x.ndim, start is not None, self._working, name, reverse)
        return run(call, (gate, x, None if start is None else start[..., 0]), self._options)[0]


def _scan_call(
    scan: Primitive, rank: int, started: bool, working: str, semiring: str, reverse: bool
) -> Call:
    batch = batch_labels(rank - 1)
    labels, params = (*batch, "t"), FrozenMap[object](semiring=semiring, reverse=reverse)
    operands = labels, labels, batch if started else None
    return Call(scan, operands, (labels,), (working,), working, params)


def compose(
    scan: Primitive, inner: Composition, operands: Sequence[Array | None]
) -> Sequence[Array]:
    """The results of a composed primitive. Half of a budget is left to the scans."""
    spec, library, options = inner
    budget = options.max_memory
    # When the scans are streamed, the budget is for their device and not for the host.
    if budget is None or spec.targets:
        return _results(scan, inner, operands)
    inner = inner._replace(options=options._replace(max_memory=budget // 2, progress=False))
    like = next(x for x in operands if x is not None)
    sequence = library.xp.broadcast_to(library.full((), 0, spec.working, like), (spec.sizes["t"],))
    call = _scan_call(scan, 1, False, spec.working, "real", False)
    least = least_budget(call, (sequence, sequence, None), options)

    def tile_bytes(tile: Mapping[str, int]) -> int:
        arrays = _TEMPORARIES + _TEMPORARIES_PER_LEVEL * tile.get("q", 1)
        own = arrays * math.prod(tile[axis] for axis in "abct") * ITEMSIZE[spec.working]
        return 2 * max(own, least)

    plan = tiled_plan(spec, TileKernel(functools.partial(_results, scan, inner), tile_bytes))
    if isinstance(plan, Decline):
        raise BudgetError(budget, spec.primitive, plan.min_memory or 0)
    if not library.mutable:
        return plan.run(operands, None)
    return plan.run(operands, [library.empty(x.shape, x.dtype, like) for x in spec.results])


def _results(scan: Primitive, inner: Composition, operands: Sequence[Array | None]) -> list[Array]:
    spec, library, options = inner
    xp = library.xp
    present = [x for x in operands if x is not None]
    lengths = {**spec.sizes, **{a: max(x.shape[at] for x in present) for at, a in enumerate("abc")}}
    whole = [
        None if x is None else xp.broadcast_to(x, tuple(lengths[axis] for axis in axes))
        for x, axes in zip(operands, spec.operand_axes, strict=True)
    ]
    formulas = Formulas(scan, library, spec.params, spec.working, options)
    results = formulas.evaluate(spec.primitive, whole)
    if spec.sizes.get("s") == 1:
        results[0] = xp.sum(results[0], axis=-1, keepdims=True)
    return [
        xp.astype(x, library.native_dtype(layout.dtype), copy="t" not in axes and "s" not in axes)
        for x, layout, axes in zip(results, spec.results, spec.result_axes, strict=True)
    ]
