"""Repeats a `sinkhorn` on the host without its checks, which take longer than a small solve.

A call is known by its options and by the layouts of its arrays, whose type is the working one. Its
numbers are Python's own.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from xkern._call import Call
from xkern._contract import Array
from xkern._dispatch import remember, repeat
from xkern._interop import BY_TYPE
from xkern._options import Options
from xkern._transport.arguments import Inputs, Stopping
from xkern._transport.cost import Cost, Geometry
from xkern._transport.dense import ArrayCost
from xkern._transport.problem import most_rounding, rounding_bound
from xkern._transport.result import Setting, Transport

_NUMBERS = (int, float)
_WORKING = ("float32", "float64")
_PRECISION = {4: 2.0**-23, 8: 2.0**-52}


class Shortcut(NamedTuple):
    name: Hashable
    kind: type[Cost]
    settings: Hashable
    stopping: Stopping
    arrays: list[Array | None]
    """The cost's, then a, b, f and g."""
    numbers: Sequence[float | None]
    """eps and both rhos."""
    like: Array

    def run(self, options: Options) -> tuple[Sequence[Array] | None, Transport | None]:
        """The solver's results if the call is known, and their `Transport` if all is well."""
        arrays, like, stopping = self.arrays, self.like, self.stopping
        if type(like) is np.ndarray:
            scalars = [x and np.array(x, like.dtype) for x in self.numbers]
        else:
            scalars = [x and like.new_full((), x) for x in self.numbers]
        solving = stopping.n_iter is None
        operands = [*arrays, *scalars] if solving else [*arrays, *scalars, None]
        if not (results := repeat(self.name, operands, like, options)):
            return None, None
        f, g, value, error = results[:4]
        tol, floor = stopping.tolerance("float64" if like.itemsize == 8 else "float32")
        converged, count, held, plain = None, stopping.n_iter or 0, arrays[:-2], (f, g)
        if type(like) is not np.ndarray:
            error, plain = error.detach(), (f.detach(), g.detach())
            held = held if f.requires_grad else [x if x is None else x.detach() for x in held]
        if solving:
            converged, counts = results[4:]
            if 0 in counts.shape or not (converged.all() if counts.ndim else converged):
                return results, None
            rounding = _PRECISION[like.itemsize] * rounding_bound(plain, *self.numbers)
            if not rounding <= most_rounding(self.kind, tol, floor):
                return results, None
            count = int(counts.max() if counts.ndim else counts)
        setting = Setting(self.kind, self.settings, options, tol, floor, stopping.n_iter != 0)
        held_arrays = (*held, f, g, *scalars)
        return results, Transport(value, f, g, error, count, converged, held_arrays, setting)

    def learn(self, inputs: Inputs, call: Call, operands: Sequence[Array | None]) -> None:
        """Remember a call that has run, if it took the user's arrays as they were."""
        args, same = inputs.args, zip(self.arrays, operands, strict=False)
        if (
            all(x is y for x, y in same)
            and args.library.dtype(self.like) == args.working == args.dtype
        ):
            remember(self.name, call, operands, self.like, args.options)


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
    if type(like) is np.ndarray:
        if like.dtype.char not in "fd":
            return None
    else:
        library = BY_TYPE.get(type(like))
        if library is None or library.name != "torch":
            return None
        if library.intercepts([like]) and not library.only_records([like]):
            return None
        if library.refusal(like) or not like.is_cpu or library.dtype(like) not in _WORKING:
            return None
    name = "sinkhorn", kind, settings, stopping
    return Shortcut(name, kind, settings, stopping, [*own, a, b, *init], numbers, like)
