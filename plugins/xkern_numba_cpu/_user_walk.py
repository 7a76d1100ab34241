"""`map` and `gufunc`: each task visits a range of positions, a run of the inner loop at a time."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from numba.core import types
from numba.extending import intrinsic

from xkern.plugin import Plan, Spec, UserFunction, nest
from xkern_numba_cpu._jit import inline
from xkern_numba_cpu._simd import minimum, pointer, select
from xkern_numba_cpu._tasks import Parameters, Task, task
from xkern_numba_cpu._trace import traced
from xkern_numba_cpu._user_code import (
    EMIT,
    as_tuple,
    callable_form,
    compiled,
    locate,
    reader,
    writer,
)
from xkern_numba_cpu._user_pace import clock, next_piece, runner

RANK = 3
"""Nests are padded to this many loops, so that most shapes share their code."""

_LEAST_ELEMENTS = 1 << 11
# Of a map's first piece, which fills its vector loop.
_FIRST_ELEMENTS = 128
# Two threads that first touch one huge page both clear it, so tasks span several.
_MOST_ELEMENTS = 1 << 21
_TASKS_PER_THREAD = 8
# A user's function may take any time. So that threads finish together, a long call starts with a
# sample, and cuts the rest by its time. The cuts change no result.
_SAMPLE_ELEMENTS, _LEAST_SAMPLES_PER_TASK, _TASK_SECONDS = 1 << 13, 8, 0.1


@functools.cache
def _parameters(arrays: int, rank: int, details: int) -> Parameters:
    return Parameters(
        bookmarks=int,
        addresses=(int, arrays),
        scratch=int,
        first=int,
        end=int,
        grain=int,
        scratch_bytes=int,
        inner=int,
        middle=int,
        outer_nest=(int, (rank - 1) * (arrays + 1)),
        middle_nest=(int, arrays + 1),
        inner_nest=(int, arrays + 1),
        details=(int, details),
    )


@traced
def _open(p: Any, index: Any, worker: Any) -> Any:
    """The range of positions that a task has yet to visit."""
    resuming = index < 0
    first = p.first + select(resuming, ~index, index) * p.grain
    marked = pointer(p.bookmarks, types.int64)[worker]
    return select(resuming, marked, first), minimum(first + p.grain, p.end)


def _walker(visit: Any, parameters: Parameters, first_piece: int) -> Task:
    """`visit(addresses, start, stop, inner_nest, details, scratch)` takes part of an inner loop."""

    @task(parameters)
    def walk(p: Any, index: int, worker: int) -> bool:
        addresses, details = as_tuple(p.addresses), as_tuple(p.details)
        outer_nest, middle_nest = as_tuple(p.outer_nest), as_tuple(p.middle_nest)
        inner_nest, inner = as_tuple(p.inner_nest), p.inner
        scratch = p.scratch + worker * p.scratch_bytes
        position, end = _open(p, index, worker)
        piece, began = first_piece, clock()
        while piece > 0:
            left = min(piece, end - position)
            row, start = divmod(position, inner)
            position += left
            while left > 0:
                first = locate(addresses, row, outer_nest)
                rows = p.middle - row % p.middle
                for at in range(rows):
                    stop = min(inner, start + left)
                    visit(locate(first, at, middle_nest), start, stop, inner_nest, details, scratch)
                    left, start = left - (stop - start), 0
                    if left == 0:
                        break
                row += rows
            if position == end:
                return False
            piece = next_piece(piece, began)
        pointer(p.bookmarks, types.int64)[worker] = position
        return True

    return walk


@functools.lru_cache(maxsize=256)
def map_task(
    function: UserFunction,
    stored: tuple[str, ...],
    seen: tuple[str, ...],
    steps: tuple[int | None, ...],
    rank: int,
) -> Task:
    """Each tuple ends with the result's entry. With constant steps, LLVM vectorises the loop."""
    apply, last, dense = callable_form(function), len(stored) - 1, steps[-1] == 1
    read, write = reader(stored[:-1], seen[:-1], steps[:-1]), writer(stored[-1])
    convert = intrinsic(EMIT.converter(function, seen[:-1], seen[-1]))

    @inline
    def visit(addresses: Any, start: int, stop: int, _: Any, given: Any, scratch: int) -> None:
        step = 1 if dense else given[last]
        for at in range(start, stop):
            write(addresses[last], at * step, convert(apply(*read(addresses, at, given)[0])))

    work = _walker(visit, _parameters(len(stored), rank, len(stored)), _FIRST_ELEMENTS)
    return compiled(work, function, seen[:-1])


@functools.lru_cache(maxsize=256)
def gufunc_task(function: UserFunction, rows: tuple[nest.Row, ...], rank: int, words: int) -> Task:
    apply = callable_form(function)
    open_rows, close_rows = intrinsic(EMIT.row_opener(rows)), intrinsic(EMIT.row_closer(rows))

    @inline
    def visit(first: Any, start: int, stop: int, inner: Any, geometry: Any, scratch: int) -> None:
        for at in range(start, stop):
            addresses = locate(first, at, inner)
            arguments = open_rows(addresses, geometry, scratch)
            apply(*arguments)
            close_rows(addresses, geometry, arguments)

    work = _walker(visit, _parameters(len(rows), rank, words), 1)
    return compiled(work, function, [row.seen for row in rows])


def walking_plan(
    spec: Spec,
    work: Task,
    loops: Sequence[nest.Loop],
    details: Sequence[int],
    *,
    elements: int = 1,
    scratch_bytes: int = 0,
) -> Plan:
    """`elements` are read at each position, and each thread needs `scratch_bytes`."""
    function, total, threads = spec.params["function"], nest.positions(loops), spec.threads
    share = total * elements // (_TASKS_PER_THREAD * threads)
    grain = -(-min(max(share, _LEAST_ELEMENTS), _MOST_ELEMENTS) // max(elements, 1))
    tasks = -(-total // grain)
    threads = min(threads, tasks)
    if scratch_bytes and spec.max_memory is not None:
        threads = max(1, min(threads, spec.max_memory // scratch_bytes))
    pack: Callable[..., bytes] = _parameters(len(loops[0].strides), len(loops), len(details)).bind(
        scratch_bytes=scratch_bytes,
        inner=loops[-1].length,
        middle=loops[-2].length,
        outer_nest=nest.flattened(loops[:-1]),
        middle_nest=nest.flattened(loops[-2:-1]),
        inner_nest=nest.flattened(loops[-1:]),
        details=details,
    )
    sample = -(-_SAMPLE_ELEMENTS // max(elements, 1))
    if grain < _LEAST_SAMPLES_PER_TASK * sample:
        sample = 0
    launch = runner(function, work, threads, 1)

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        size = grain
        if sample:
            start = time.perf_counter()
            launch(1, pack, *addresses, scratch, 0, sample, sample)
            seconds = max(time.perf_counter() - start, 1e-9)
            size = min(grain, math.ceil(sample * _TASK_SECONDS / seconds))
        launch(-((sample - total) // size), pack, *addresses, scratch, sample, total, size)

    return Plan(run, threads * scratch_bytes, f"{function} in {tasks} tasks on {threads} threads")
