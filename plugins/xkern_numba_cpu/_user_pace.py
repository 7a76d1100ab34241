"""Pauses the tasks that call a user's function, so that Ctrl-C is heard though that is slow.

A task works in pieces, which grow while they are quick, and reads the clock between them. When its
time is up, it notes its place in its thread's *bookmark* and returns true, and the pool resumes it.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from numba.core import types

from xkern.plugin import UserFunction
from xkern_numba_cpu._pool import run
from xkern_numba_cpu._simd import select, stack
from xkern_numba_cpu._tasks import Task
from xkern_numba_cpu._trace import call, traced

# After a pause the caller may wait 5 ms for the GIL.
_PAUSE_NANOSECONDS, _GROWING_NANOSECONDS = 100_000_000, 2_000_000
_GROWTH, _LONGEST_PIECE = 16, 1 << 20


@traced
def clock() -> Any:
    """Nanoseconds. Python's own clock is portable, and needs no GIL."""
    if sys.version_info < (3, 13):
        return call("_PyTime_GetMonotonicClock", types.int64)
    now = stack(1, types.int64)
    call("PyTime_MonotonicRaw", types.int32, now)
    return now[0]


@traced
def next_piece(piece: Any, began: Any) -> Any:
    """The length of the piece after `piece`, or 0 if a task that `began` then should pause."""
    spent = clock() - began
    grows = (spent < _GROWING_NANOSECONDS) & (piece * _GROWTH <= _LONGEST_PIECE)
    return select(spent >= _PAUSE_NANOSECONDS, 0, select(grows, piece * _GROWTH, piece))


def runner(function: UserFunction, work: Task, threads: int, words: int) -> Callable[..., None]:
    """`launch(tasks, pack, *fields)`. The record starts with the address of the bookmarks.

    Each of those has `words` integers. They hold what was on a stack, and so are not scratch.
    """
    # ctypes keeps a type for each length.
    allocate = ctypes.c_int64 * (1 << (threads * words).bit_length())

    def launch(tasks: int, pack: Callable[..., bytes], *fields: int) -> None:
        bookmarks = allocate()
        try:
            run(work, pack(ctypes.addressof(bookmarks), *fields), tasks, threads, True)
        except RuntimeError:
            raise RuntimeError(
                f"{function} raised an exception; to see which, call {function}.py_func on the "
                "arguments in question"
            ) from None

    return launch
