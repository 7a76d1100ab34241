"""The one way down: every primitive runs through `run`."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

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

Dispatch = Callable[[Call, Operands, Options], Sequence[Array]]
"""`run`, or something that also takes note of the call."""
Learn = Callable[[NativeCall, Options], None]

CACHE_LIMIT = 1024
NEWEST = 4
"""How many entries `keep_newest` keeps under a key. They are tried in turn, the newest first."""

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


def runner_for(
    library: Library, like: Array, call: Call, operands: Operands, options: Options
) -> Runner:
    """What `execute` runs for operands with these layouts."""
    key = (call, options, library, library.scan(operands)[0], None)
    return _runners.get(key) or _new_runner(key, library, like, call, operands, options)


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
            keeper = library.keeper(call, operands, options)
            # Python calls a bound method in half the time that it takes to call an instance.
            entry = call, runner.__call__, type(runner) is PointerRunner, make_native, keeper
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
    call, runner, is_kernel, make_native, keeper = entry
    if not recorded:
        if learn and make_native:
            learn(make_native(operands), options)
        return runner(operands, addresses, like, None)
    if not is_kernel:
        return library.run_intercepted(call, operands, options)
    if keeper and (results := keeper(operands)):
        return results
    # The kernel starts first, so that a GPU is busy while the host records the call.
    return library.record(call, operands, runner(operands, addresses, like, None), options)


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
