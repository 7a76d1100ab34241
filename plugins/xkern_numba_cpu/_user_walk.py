"""`map` and `gufunc`: each task visits a range of positions, a run of the inner loop at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from numba.extending import intrinsic

from xkern.plugin import Plan, Spec, UserFunction, nest
from xkern_numba_cpu._jit import inline
from xkern_numba_cpu._pool import Parameters, Task, task
from xkern_numba_cpu._user_code import (
    EMIT,
    as_tuple,
    callable_form,
    compiled,
    locate,
    reader,
    run_user,
    writer,
)

RANK = 3
"""Nests are padded to this many loops, so that most shapes share their code."""

_LEAST_ELEMENTS = 1 << 11
# Two threads that first touch one huge page both clear it, so tasks span several.
_MOST_ELEMENTS = 1 << 21
_TASKS_PER_THREAD = 8


@functools.cache
def _parameters(arrays: int, rank: int, details: int) -> Parameters:
    return Parameters(
        addresses=(int, arrays),
        scratch=int,
        scratch_bytes=int,
        total=int,
        grain=int,
        inner=int,
        middle=int,
        outer_nest=(int, (rank - 1) * (arrays + 1)),
        middle_nest=(int, arrays + 1),
        inner_nest=(int, arrays + 1),
        details=(int, details),
    )


def _walker(visit: Any, parameters: Parameters) -> Task:
    """`visit(addresses, start, stop, inner_nest, details, scratch)` takes part of an inner loop."""

    @task(parameters)
    def walk(p: Any, index: int, worker: int) -> None:
        addresses, details = as_tuple(p.addresses), as_tuple(p.details)
        outer_nest, middle_nest = as_tuple(p.outer_nest), as_tuple(p.middle_nest)
        inner_nest, inner = as_tuple(p.inner_nest), p.inner
        scratch = p.scratch + worker * p.scratch_bytes
        left = min(p.grain, p.total - index * p.grain)
        row, start = divmod(index * p.grain, inner)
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

    return compiled(
        _walker(visit, _parameters(len(stored), rank, len(stored))), function, seen[:-1]
    )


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

    work = _walker(visit, _parameters(len(rows), rank, words))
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
        total=total,
        grain=grain,
        inner=loops[-1].length,
        middle=loops[-2].length,
        outer_nest=nest.flattened(loops[:-1]),
        middle_nest=nest.flattened(loops[-2:-1]),
        inner_nest=nest.flattened(loops[-1:]),
        details=details,
    )

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        run_user(function, work, pack(*addresses, scratch), tasks, threads)

    return Plan(run, threads * scratch_bytes, f"{function} in {tasks} tasks on {threads} threads")
