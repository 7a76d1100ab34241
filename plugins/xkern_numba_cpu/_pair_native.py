"""Spares a pair primitive the Python between its jobs, and around them.

That matters up to calls of several milliseconds, since each job drives Python out of the caches.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from xkern.plugin import ITEMSIZE, Decline, Plan, Spec
from xkern_numba_cpu._brief import SharedBrief
from xkern_numba_cpu._pair_items import GIL_COST, NATIVE_COST
from xkern_numba_cpu._pair_numbers import on_numbers, takes_numbers
from xkern_numba_cpu._queue import listed
from xkern_numba_cpu._simd import VECTOR_BYTES
from xkern_numba_cpu._torch_team import lending

# In operations on a vector: for a pair beside its features, and for moving a coordinate.
_PAIR_COST, _MOVING_COST = 30, 16
# More threads may not all have work.
_MOST_THREADS = 16


def shortened(found: Plan | Decline, spec: Spec, products: int = 1) -> Plan | Decline:
    """With these shortcuts, for a primitive that takes as long as so many matrix products.

    The result must not be part of another plan, as its jobs cannot be listed again.
    """
    if isinstance(found, Decline):
        return found
    cost, plain = products * _cost(spec), lending(found.run, spec)
    by_value = on_numbers(plain, spec)
    # A user's function may be slow, and may raise. A budget makes many small jobs.
    listable = spec.params["profile"] != "user" and spec.max_memory is None
    if listable and cost <= NATIVE_COST * min(spec.threads, _MOST_THREADS):
        run = by_value = _in_one_call(found.run, by_value, spec, cost <= GIL_COST)
    else:
        run = functools.partial(plain)
    vars(run)["lends"] = True
    if takes_numbers(spec):
        vars(run)["on_numbers"] = by_value
    if for_arrays := getattr(found.run, "for_arrays", None):
        vars(run)["for_arrays"] = lending(for_arrays, spec)
    return dataclasses.replace(found, run=run)


def _cost(spec: Spec) -> int:
    g, n, m, d = (spec.sizes[axis] for axis in "gijk")
    depth, lanes = d + spec.sizes.get("t", 0), VECTOR_BYTES // ITEMSIZE[spec.working]
    return g * (n * m * (depth + _PAIR_COST) + (n + m) * depth * _MOVING_COST) // lanes


def _in_one_call(
    run: Callable[..., object], otherwise: Callable[..., object], spec: Spec, keeps_gil: bool
) -> Callable[..., Any]:
    """It takes addresses and numbers alike. The jobs are listed at need, as that compiles them."""
    known: Callable[..., bool] | None = None

    @functools.cache
    def brief() -> SharedBrief | None:
        jobs = listed(run, [z is not None for z in (*spec.operands, *spec.results)])
        return SharedBrief(jobs, None, keeps_gil, spec.working) if jobs else None

    def anew(addresses: Sequence[Any], scratch: int, stream: int) -> None:
        nonlocal known
        if found := brief():
            known = found.while_unchanged()
        (found or otherwise)(addresses, scratch, stream)

    def launch(addresses: Sequence[Any], scratch: int, stream: int) -> None:
        if not (known and known(addresses, scratch, stream)):
            lending(anew, spec)(addresses, scratch, stream)

    return launch
