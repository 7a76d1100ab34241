"""Repeats a `sinkhorn` without its checks, which take longer than a small solve.

A call is known by its options and by the layouts of its arrays, whose type is the working one. Its
numbers are Python's own.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from xkern._call import Call
from xkern._contract import Array
from xkern._dispatch import remember, repeat
from xkern._interop import BY_TYPE
from xkern._interop.library import Library
from xkern._interop.numpy_arrays import LIBRARY as NUMPY
from xkern._options import Options
from xkern._transport.arguments import PRECISION, Inputs, Stopping
from xkern._transport.cost import Cost, Geometry
from xkern._transport.dense import ArrayCost
from xkern._transport.problem import most_rounding, rounding_bound
from xkern._transport.result import Setting, Transport
from xkern._transport.waiting import take_report

_NUMBERS = (int, float)
_WORKING = ("float32", "float64")
_ANYWHERE = contextlib.nullcontext()


class Shortcut(NamedTuple):
    name: Hashable
    kind: type[Cost]
    settings: Hashable
    stopping: Stopping
    arrays: list[Array | None]
    """The cost's, then a, b, f and g."""
    eps: float
    rhos: tuple[float | None, ...]
    library: Library
    like: Array

    def run(self, options: Options) -> tuple[Sequence[Array] | None, Transport | None]:
        """The solver's results if the call is known, and their `Transport` if all is well."""
        library, like, stopping = self.library, self.like, self.stopping
        scalars = [x and library.number(x, like) for x in (self.eps, *self.rhos)]
        solving = stopping.n_iter is None
        operands = [*self.arrays, *scalars] if solving else [*self.arrays, *scalars, None]
        take_report()
        if not (results := repeat(self.name, operands, like, options)):
            return None, None
        f, g, value, error = results[:4]
        working = library.dtype(like)
        tol, floor = stopping.tolerance(working)
        converged, count = None, stopping.n_iter
        if solving:
            converged, count = results[4], take_report(*self.rhos)
            if count is None:
                limit = most_rounding(self.kind, tol, floor) / PRECISION[working]
                count = self._review(f, g, converged, results[5], limit)
        if count is None:
            return results, None
        given = self.arrays[:-2]
        if not library.records([f]):
            given = [x if x is None else library.detach(x) for x in given]
        held = (*given, f, g, *scalars)
        setting = Setting(self.kind, self.settings, options, tol, floor, stopping.n_iter != 0)
        error = library.detach(error)
        return results, Transport(value, f, g, error, count, converged, held, setting)

    def _review(
        self, f: Array, g: Array, converged: Array, counts: Array, limit: float
    ) -> int | None:
        """The most iterations, if all have converged and `rounding_bound` is within `limit`."""
        library, eps, rhos = self.library, self.eps, self.rhos
        if 0 in counts.shape:
            return None
        if library is NUMPY:
            # On small arrays `argmin` and `argmax` take a third of the time of any reduction.
            ranges = (
                (f.item(f.argmin()), f.item(f.argmax())),
                (g.item(g.argmin()), g.item(g.argmax())),
            )
            good = converged.item(converged.argmin()) and rounding_bound(ranges, eps, rhos) <= limit
            return counts.item(counts.argmax()) if good else None
        # CuPy computes on its current device, wherever its arrays are.
        with library.computing(f) if library.name == "cupy" else _ANYWHERE:
            if not rounding_bound(map(library.extremes, (f, g)), eps, rhos) <= limit:
                return None
            if not (converged.all() if counts.ndim else converged):
                return None
            return int(counts.max() if counts.ndim else counts)

    def learn(self, inputs: Inputs, call: Call, operands: Sequence[Array | None]) -> None:
        """Remember a call that has run, if it took the user's arrays as they were."""
        args, same = inputs.args, zip(self.arrays, operands, strict=False)
        if (
            all(x is y for x, y in same)
            and args.library.dtype(self.like) == args.working == args.dtype
        ):
            remember(self.name, call, operands, self.like, args.options)


def _is_plain(library: Library, x: Array) -> bool:
    """Whether `x` is a dense array, which nothing traces or transforms."""
    if library.name == "torch":
        return not library.refusal(x) and library.only_records([x])
    return library.name == "cupy" or library.is_plain_on_host(x)


def shortcut(
    cost: Any, a: Any, b: Any, eps: Any, rho: Any, init: Any, stopping: Stopping
) -> Shortcut | None:
    """None unless the arguments are of the plainest kinds."""
    tol, max_iter, n_iter = stopping
    if type(max_iter) is not int or not (n_iter is None or type(n_iter) is int):
        return None
    if eps is None or not (tol is None or type(tol) is float):
        return None
    numbers = (eps, *rho) if type(rho) is tuple and len(rho) == 2 else (eps, rho, rho)
    for x in numbers:
        if x is not None and not (type(x) in _NUMBERS and 1e-30 < x < 1e30):
            return None
    if init is None:
        init = None, None
    elif type(init) is not tuple or len(init) != 2 or init[0] is None or init[1] is None:
        return None
    kind, own, settings = (
        cost._parts() if isinstance(cost, Geometry) else (ArrayCost, (cost,), None)
    )
    like: Any = a if a is not None else b if b is not None else own[0] if own else None
    library = BY_TYPE.get(type(like))
    if library is None or not _is_plain(library, like) or library.dtype(like) not in _WORKING:
        return None
    name, arrays = ("sinkhorn", kind, settings, stopping), [*own, a, b, *init]
    return Shortcut(name, kind, settings, stopping, arrays, eps, numbers[1:], library, like)
