"""Repeats a call whose parameters are numbers, without making arrays of them.

Such a call has two or three arrays, and the numbers follow the first two. What is learnt lies in
the cache of runners, and is dropped with them.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from xkern import _dispatch
from xkern._call import Call
from xkern._contract import Array
from xkern._interop import library_of
from xkern._interop.library import Library
from xkern._options import Options
from xkern._runners import Operands, PointerRunner


def remember(
    name: Hashable, call: Call, operands: Operands, arrays: Operands, options: Options
) -> None:
    """As `_dispatch.remember`. `arrays` are the operands that are the user's."""
    library = library_of(arrays[0])
    runner = _dispatch._runners.get((call, options, library, library.scan(operands)[0], None))
    seen = library.glance(arrays)
    if seen and isinstance(runner, PointerRunner) and (run := runner.on_numbers()):
        make_native = runner.native_maker() if library.dtype(arrays[0]) == call.working else None
        recording = library.recording_numbers(call, operands, len(arrays), options, run)
        _dispatch.keep((name, options, library, seen[0]), (run, recording, make_native))


def repeat(
    name: Hashable,
    library: Library,
    arrays: Sequence[Any],
    numbers: Sequence[float],
    options: Options,
    learn: _dispatch.Learn | None,
) -> Sequence[Array] | None:
    """As `_dispatch.repeat`, to which it leaves a call that has a native function for `learn`."""
    x, outline = arrays[0], None
    matchers: Sequence[Any] = ()
    if library.matches:
        try:
            outline = name, options, x.shape, arrays[1].shape, len(arrays) > 2 and arrays[2].shape
            matchers = _dispatch._runners.get(outline, ())
        except Exception:
            return None
    for match, runner in matchers:
        if addresses := match(arrays):
            addresses[2:2] = numbers
            return runner(arrays, addresses, x, None)

    seen = library.glance(arrays)
    entry = seen and _dispatch._runners.get((name, options, library, seen[0]))
    if not seen or not entry:
        return None
    (runner, recording, make_native), (_, addresses, recorded) = entry, seen
    if recorded:
        runner, native = recording.run, learn and recording.native(make_native, arrays, numbers)
        if learn and native:
            learn(native, options)
    elif (native := make_native) and learn:
        return None
    results = runner(arrays, [*addresses[:2], *numbers, *addresses[2:]], x, None)
    # Making a matcher takes as long as a call, so none displaces another.
    if outline and not native and len(matchers) < _dispatch.NEWEST:
        _dispatch.keep_newest(outline, (library.matcher(arrays), runner))
    return results
