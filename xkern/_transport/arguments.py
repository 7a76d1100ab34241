"""Checks what the transport operations are given, and hands it to a solver."""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from xkern._arguments import Arguments, gather
from xkern._call import Call, Labels, Primitive, Shape, batch_labels
from xkern._contract import Abandoned, Array, FrozenMap
from xkern._dispatch import run
from xkern._explain import Explained
from xkern._options import Options
from xkern._registry import REFERENCE
from xkern._transport import waiting
from xkern._transport.context import Context
from xkern._transport.cost import Cost, Geometry
from xkern._transport.dense import ArrayCost

PRECISION = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}
SCALARS = ("eps", "rho_a", "rho_b")
INIT = ("init[0]", "init[1]")
_PARAMETERS = (*SCALARS, *INIT)


class Stopping(NamedTuple):
    """When a solver stops, as the user gave it."""

    tol: float | None
    max_iter: int
    n_iter: int | None

    def check(self, least: int = 0) -> None:
        """`least` is the smallest `n_iter` that makes sense."""
        counts = [("max_iter", self.max_iter, 1)]
        counts += [] if self.n_iter is None else [("n_iter", self.n_iter, least)]
        for name, count, lowest in counts:
            if isinstance(count, bool) or not isinstance(count, numbers.Integral):
                raise TypeError(f"{name} is {count!r}; expected an integer")
            if count < lowest:
                raise ValueError(f"{name} is {count}; expected at least {lowest}")
        if self.tol is not None and not isinstance(self.tol, numbers.Real):
            raise TypeError(f"tol is {self.tol!r}; expected a number, or None for the default")
        if self.tol is not None and not self.tol >= 0:
            raise ValueError(f"tol is {self.tol}; expected 0 or more, or None for the default")

    def tolerance(self, working: str) -> tuple[float, bool]:
        """The tolerance, and whether the rounding floor may raise it."""
        default = 1e-4 if working == "float64" else 1e-3
        return (default, True) if self.tol is None else (float(self.tol), False)

    def params(self, working: str) -> dict[str, Any]:
        tol, floor = self.tolerance(working)
        return {"tol": tol, "floor": floor, "max_iter": min(int(self.max_iter), 2**30)}


class Inputs(NamedTuple):
    """An operation's arrays in one library. The cost's keep their types."""

    args: Arguments
    context: Context
    kind: type[Cost]
    settings: Hashable
    arrays: Sequence[Array]
    others: dict[str, Any]
    """The other arguments by name, in the working type."""
    sizes: tuple[int, int]
    slack: float
    """How far masses that must be equal may differ, relatively."""

    def cost(self) -> Cost:
        return self.kind(self.context, self.arrays, self.settings)

    def constant_cost(self) -> Cost:
        arrays = [self.context.library.detach(x) for x in self.arrays]
        return self.kind(self.context, arrays, self.settings)

    def cost_batches(self) -> dict[str, Shape]:
        triples = zip(self.kind.names, self.arrays, self.kind.axes, strict=True)
        return {name: tuple(x.shape[: -len(axes)]) for name, x, axes in triples}

    def result(self, x: Array) -> Array:
        """A floating result as the user's kind of array."""
        return finished(self.args, self.context, x, self.args.dtype)

    def may_read(self, stopping: Stopping) -> bool:
        """Whether the values of the arguments may be looked at."""
        library = self.context.library
        arrays = [x for x in (*self.arrays, *self.others.values()) if x is not None]
        on_host = library.device(self.context.like).kind == "cpu"
        if library.name == "jax":
            # Under `jit`, even what is computed from constants is traced.
            arrays.append(self.context.full((), 0.0))
        return (on_host or stopping.n_iter is None) and all(map(library.concrete, arrays))

    def may_wait(self, stopping: Stopping) -> bool:
        """Whether a plan may wait for the device, and give up: the call is an eager solve."""
        context = self.context
        plain = context.library.mutable and not context.options.device
        return plain and stopping.n_iter is None and self.may_read(stopping)


def finished(args: Arguments, context: Context, x: Array, dtype: str) -> Array:
    x = context.cast(x, dtype)
    return args.restore(np.asarray(x) if isinstance(x, np.generic) else x)


def collect(
    options: Options, cost: Any, others: Mapping[str, Any], weights: Sequence[str]
) -> Inputs:
    """Gather the cost and `others`, of which those named in `weights` are histograms."""
    if cost is None:
        raise TypeError("cost is None; expected an array (..., n, m), a PointCloud or a Grid")
    if others["eps"] is None:
        raise TypeError("eps is None; expected a positive number")
    kind, arrays, settings = (
        cost._parts() if isinstance(cost, Geometry) else (ArrayCost, (cost,), None)
    )
    scalars = {name: others.get(name) for name in SCALARS}
    plain = {name: x for name, x in scalars.items() if isinstance(x, int | float)}
    for name, x in plain.items():
        check_positive(name, x)
    # Plain numbers are left out where they can be, since they keep `gather` from its fast way.
    given = {name: x for name, x in others.items() if x is not None and name not in plain}
    given = given if given or arrays else plain
    args = gather(
        (*kind.names, *given),
        (*arrays, *given.values()),
        options,
        parameters=[name for name in given if name in _PARAMETERS],
        arithmetic=True,
    )
    library, arrays = args.library, args.arrays[: len(arrays)]
    context = Context(library, args.like, args.working, args.options)
    given = dict(zip(given, args.arrays[len(arrays) :], strict=True))
    n, m = kind.check([x.shape for x in arrays], settings)
    if n == 0 or m == 0:
        raise ValueError(f"cost is between {n} and {m} points; expected at least one on each side")
    types = [args.working, *(library.dtype(given[name]) for name in weights if name in given)]
    slack = max(1e-6, *(math.sqrt(PRECISION.get(dtype, 0)) for dtype in types))
    found = dict.fromkeys(others) | {name: context.cast(x) for name, x in given.items()}
    for name in SCALARS:
        if name in plain:
            found[name] = context.full((), plain[name])
        elif name in given:
            _check_scalar(name, scalars[name], given[name])
    return Inputs(args, context, kind, settings, arrays, found, (n, m), slack)


def _check_scalar(name: str, original: Any, x: Array) -> None:
    if x.ndim:
        raise ValueError(
            f"{_title(name)} has shape {tuple(x.shape)}; expected one number: for one value of "
            "eps per problem, divide the costs by it"
        )
    if isinstance(original, np.generic):
        check_positive(name, original.item())


def penalties(rho: Any) -> dict[str, Any]:
    """`rho` for each side, with None for a constraint."""
    if not isinstance(rho, tuple | list):
        rho = (rho[0], rho[1]) if getattr(rho, "shape", ()) == (2,) else (rho, rho)
    if len(rho) != 2:
        raise ValueError(f"rho has {len(rho)} entries; expected one number, or a pair")
    return {
        name: None if isinstance(x, numbers.Real) and x == math.inf else x
        for name, x in zip(("rho_a", "rho_b"), rho, strict=True)
    }


def check_length(name: str, x: Array, length: int, what: str, axes: str) -> None:
    if x.ndim == 0 or x.shape[-1] != length:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)} but {what}; expected (..., {axes}) with the last "
            f"axis of length {length}"
        )


def require_symmetry(inputs: Inputs, stopping: Stopping, purpose: str) -> None:
    """The costs from each support to itself must be known.

    An array that cannot be read now, and is not symmetric, makes eps and so the results NaN.
    """
    (n, m), remedy = inputs.sizes, "for two supports, pass a PointCloud"
    if len(inputs.arrays) == 1 and n != m:
        raise ValueError(f"cost is {n} × {m}; {purpose} needs a symmetric array: {remedy}")
    if inputs.kind is not ArrayCost:
        return
    symmetric = inputs.constant_cost().is_symmetric(
        inputs.context.library.detach(inputs.others["eps"])
    )
    if not inputs.may_read(stopping):
        inputs.others["eps"] = inputs.others["eps"] * inputs.context.where(symmetric, 1.0, math.nan)
    elif not symmetric:
        raise ValueError(f"cost is not symmetric, as {purpose} needs it to be; {remedy}")


def run_solver(
    inputs: Inputs,
    primitive: Primitive,
    operands: Sequence[Array | None],
    batch: Shape,
    flags: tuple[str, ...],
    params: Mapping[str, Any],
    learn: Callable[[Inputs, Call, Sequence[Array | None]], None] | None = None,
    may_wait: bool = False,
) -> Sequence[Array]:
    """The primitive's results for that batch. The last ones have the types `flags`.

    Afterwards `waiting.take_report` is about this call.
    """
    waiting.take_report()
    if may_wait:
        with contextlib.suppress(Abandoned):
            hinted = {**params, "may_wait": waiting.may_wait}
            return run_solver(inputs, primitive, operands, batch, flags, hinted, learn)
        waiting.take_report()
        # What is learnt would keep milder problems of these shapes from their attempt.
        learn = None
    context = inputs.context
    ranks = tuple([None if x is None else x.ndim for x in operands])
    settings = (*params.items(), ("settings", inputs.settings))
    call = _call(primitive, ranks, len(batch), context.working, flags, settings)
    if not inputs.arrays:
        call = call._replace(sizes=tuple(zip("nm", inputs.sizes, strict=True)))
    try:
        results = run(call, operands, context.options)
    except Explained as stop:
        if stop.explanation.backend == REFERENCE != context.options.backend:
            # The solver is composed, so what matters is who applies the kernel.
            zeros = context.full((*batch, inputs.sizes[1]), 0.0)
            inputs.cost().log_apply(zeros, inputs.others["eps"])
        raise
    if learn:
        learn(inputs, call, operands)
    return results


@functools.lru_cache(maxsize=1024)
def _call(
    primitive: Primitive,
    ranks: tuple[int | None, ...],
    batch_rank: int,
    working: str,
    flags: tuple[str, ...],
    params: tuple[tuple[str, Any], ...],
) -> Call:
    def labels(rank: int, axes: Labels) -> Labels:
        return (*batch_labels(rank - len(axes) + 1), *axes[1:]) if axes else ()

    pairs = zip(ranks, primitive.operand_axes, strict=True)
    return Call(
        primitive,
        tuple(None if rank is None else labels(rank, axes) for rank, axes in pairs),
        tuple((*batch_labels(batch_rank), *axes[1:]) for axes in primitive.result_axes),
        (*[working] * (len(primitive.result_axes) - len(flags)), *flags),
        working,
        FrozenMap(dict(params)),
    )


def _title(name: str) -> str:
    return name.partition("_")[0]


def check_positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        remedy = "" if name == "eps" else ", or None for a constraint"
        raise ValueError(f"{_title(name)} is {value}; expected a positive, finite number{remedy}")
