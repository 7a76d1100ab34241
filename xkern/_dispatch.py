"""The one way down: every primitive runs through `run`."""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray  # Python cannot cache the lookup of `np.ndarray`.

from xkern._call import Call
from xkern._contract import Array
from xkern._dtypes import FLOATS
from xkern._errors import BudgetError
from xkern._explain import Explained
from xkern._interop import BY_TYPE, library_of
from xkern._interop.library import Library
from xkern._interop.numpy_arrays import LIBRARY as NUMPY
from xkern._options import Options
from xkern._registry import REFERENCE
from xkern._routing import prepare
from xkern._runners import NativeCall, Operands, PointerRunner, Runner

if TYPE_CHECKING:
    from xkern._derivatives import FusedRule

Learn = Callable[[NativeCall, Options], None]

CACHE_LIMIT = 1024
NEWEST = 4
"""How many entries `keep_newest` keeps under a key. They are tried in turn, the newest first."""

ZERO = -2
"""The place of a 0 of the working type, for a `DirectCall`."""

_runners: dict[Hashable, Any] = {}
"""A runner for each call, and what else this module has learnt about calls."""
_insertion = threading.Lock()


def run(call: Call, operands: Operands, options: Options) -> Sequence[Array]:
    """The results of `call`, recorded or traced if the operands' library is doing either."""
    for like in operands:
        if like is not None:
            break
    library = library_of(like)
    if library is NUMPY:
        # Arithmetic on 0-d NumPy arrays gives scalars, which have no memory to point to.
        operands = [np.asarray(x) if isinstance(x, np.generic) else x for x in operands]
    elif library.intercepts(operands):
        return library.run_intercepted(call, operands, options)
    return execute(library, like, call, operands, options)


def execute(
    library: Library,
    like: Array,
    call: Call,
    operands: Operands,
    options: Options,
    out: Sequence[Array] | None = None,
) -> Sequence[Array]:
    """Run `call` now, on concrete arrays of `library`, of which `like` is one.

    Arrays in `out` must be directly writable, and overlap neither the operands nor themselves.
    """
    layouts, addresses = library.scan(operands)
    key = (call, options, library, layouts, out and library.scan(out)[0])
    runner = _runners.get(key) or _new_runner(key, library, like, call, operands, options, out)
    return runner(operands, addresses, like, out)


def _new_runner(
    key: Hashable,
    library: Library,
    like: Array,
    call: Call,
    operands: Operands,
    options: Options,
    out: Sequence[Array] | None = None,
) -> Runner:
    views = [None if x is None else library.view(x) for x in operands]
    results = None if out is None else [library.view(x) for x in out]
    runner = prepare(call, views, results, library, library.device(like), options)
    keep(key, runner)
    return runner


def keep(key: Hashable, entry: object) -> None:
    """Put it in the cache, in place of the oldest if that is full."""
    with _insertion:
        if len(_runners) >= CACHE_LIMIT and key not in _runners:
            del _runners[next(iter(_runners))]
        _runners[key] = entry


def keep_newest(key: Hashable, entry: object) -> None:
    """Put it first in the short tuple under `key`."""
    keep(key, (entry, *_runners.get(key, ()))[:NEWEST])


def remember(name: Hashable, call: Call, operands: Operands, like: Array, options: Options) -> bool:
    """Let `repeat` know that the operation `name`, on operands like these, is just `call`.

    The call has been run, and the operands are the user's own arrays, of which `like` is one.
    Tells whether one native function can be the whole call.
    """
    library = library_of(like)
    # The type of a result from integers depends on the library's default, which may change.
    if library.dtype(like) not in FLOATS:
        return False
    if seen := library.glance(operands):
        layouts = library.scan(operands)[0]
        if runner := _runners.get((call, options, library, layouts, None)):
            make_native = runner.native_maker()
            # Python calls a bound method in half the time that it takes to call an instance.
            entry = call, runner.__call__, type(runner) is PointerRunner, make_native
            keep((name, options, library, seen[0]), entry)
            if make_native and library is NUMPY:
                keep_newest((name, options, like.shape), make_native(operands))
            return make_native is not None
    return False


def repeat(
    name: Hashable,
    operands: Sequence[Any],
    like: Any,
    options: Options,
    learn: Learn | None = None,
) -> Sequence[Array] | None:
    """The results of an operation whose checks such operands have passed before; otherwise None.

    Checking takes longer than a small kernel does. `like` is one of the operands. If one native
    function can be the whole call, `learn` gets it.
    """
    if type(like) is ndarray:
        for native in _runners.get((name, options, like.shape), ()):
            if results := native(operands):
                if learn:
                    learn(native, options)
                return results
    library = BY_TYPE.get(type(like))
    if library is None or (seen := library.glance(operands)) is None:
        return None
    layouts, addresses, recorded = seen
    entry = _runners.get((name, options, library, layouts))
    if entry is None:
        return None
    call, runner, is_kernel, make_native = entry
    if not recorded:
        if learn and make_native:
            learn(make_native(operands), options)
        return runner(operands, addresses, like, None)
    if not is_kernel:
        return library.run_intercepted(call, operands, options)
    # The kernel starts first, so that a GPU is busy while the host records the call.
    return library.record(call, operands, runner(operands, addresses, like, None), options)


def pull_directly(
    rule: FusedRule,
    library: Library,
    call: Call,
    arrays: Operands,
    needed: tuple[bool, ...],
    options: Options,
) -> list[Array | None] | None:
    """The gradients of `call`, if `rule` makes them in calls that nothing records; or None.

    `arrays` are the operands, any saved results and the cotangents. The rule is asked only once
    for arrays with these layouts.
    """
    arrays = (*arrays, None)
    seen = library.glance(arrays)
    if seen is None or seen[2]:
        return None
    key = (call, needed, options, library, seen[0])
    entry = _runners.get(key)
    if entry is None:
        entry = _direct_pull(rule, library, call, arrays, needed, options)
        keep(key, entry)
    if not entry:
        return None
    (steps, with_zero), addresses = entry, seen[1]
    if with_zero:
        arrays = _with_zero(library, call, arrays)
        addresses = [*addresses[:-1], library.address(arrays[ZERO]), addresses[-1]]
    gradients: list[Array | None] = [None] * len(needed)
    for pick, runner, wanted in steps:
        results = runner(pick(arrays), [*pick(addresses)], arrays[0], None)
        for result, operand in wanted:
            gradients[operand] = results[result]
    return gradients


def _with_zero(library: Library, call: Call, arrays: Operands) -> Operands:
    return *arrays[:-1], library.full((), 0.0, call.working, arrays[0]), None


def _direct_pull(
    rule: FusedRule,
    library: Library,
    call: Call,
    arrays: Operands,
    needed: tuple[bool, ...],
    options: Options,
) -> tuple[Any, ...]:
    """For each call, what picks its operands, its runner and its wanted results; and whether any
    takes a 0. It is empty without such calls.

    `arrays` end with a None, which stands for each operand that a call omits.
    """
    calls = rule.direct_calls(library, call, arrays[:-1], needed, options)
    if with_zero := any(ZERO in each.places for each in calls):
        arrays = _with_zero(library, call, arrays)
    steps = []
    for inner, places, gives in calls:
        pick: Any = operator.itemgetter(*(-1 if at is None else at for at in places))
        operands = pick(arrays)
        key = (inner, options, library, library.scan(operands)[0], None)
        runner = _runners.get(key) or _new_runner(key, library, arrays[0], inner, operands, options)
        steps.append((pick, runner.__call__, [x for x in enumerate(gives) if needed[x[1]]]))
    return (steps, with_zero) if steps else ()


def is_taken(call: Call, operands: Operands, options: Options) -> bool:
    """Whether a backend would run `call`, on concrete arrays. Nothing is run."""
    library = library_of(operands[0])
    key = ("taken", call, options, library, library.scan(operands)[0])
    taken: bool | None = _runners.get(key)
    if taken is None:
        taken = False
        try:
            run(call, operands, options._replace(explain=True))
        except Explained as explained:
            taken = explained.explanation.backend != REFERENCE
        keep(key, taken)
    return taken


def least_budget(call: Call, operands: Operands, options: Options) -> int:
    """The smallest `max_memory` under which `call` would run. Nothing is run."""
    try:
        run(call, operands, options._replace(max_memory=0, explain=True))
    except BudgetError as error:
        return error.least
    except Explained:
        pass
    return 0


def _reset_in_child() -> None:
    """Another thread may have held the lock, and the child may be given other cores."""
    global _insertion
    _insertion = threading.Lock()
    _runners.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_in_child)
