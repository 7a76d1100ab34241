"""`fold` and `accumulate`. Partial results sit in a row of lanes on the stack, in the L1 cache.

*Across*, the lanes are neighbouring outputs and each takes its elements in order, which is the
left fold. *Along*, the lanes share one output, deal its elements out, and are joined as a tree.
Either way the hot loop combines one row with another, which LLVM vectorises. A reorderable fold is
also cut into segments, whose results a further pass folds. The cuts depend on the shape and the
budget alone, so the number of threads changes no bit. Nor does a pause, which comes between rows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numba.core import types
from numba.extending import intrinsic

from xkern.plugin import ITEMSIZE, Plan, Spec, UserFunction, nest
from xkern_numba_cpu._simd import address_of, minimum, pointer, select, stack
from xkern_numba_cpu._tasks import Parameters, Task, task
from xkern_numba_cpu._trace import span, traced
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

_RANK = 2
_ROOM_BYTES = 1 << 14
_TREE_LANES = 256
_LEAST_TREE = 64
# Strided lanes each occupy a cache line, and those of long rows may all fall in one set.
_FAR_LANES, _NEAR_LANES, _FAR_BYTES = 8, 128, 256
# How many elements a lane takes in turn, which bounds the growth of rounding errors.
_CHAIN = 512
_TASK_ELEMENTS = 1 << 15
# The first row is only copied, and so says nothing of the function's speed.
_FIRST_ROWS = 2
# A bookmark has the unit, the steps taken in it and how many lanes are filled, and then the lanes.
_PLACE_WORDS = 3


class _Pass(NamedTuple):
    launch: Callable[..., None]
    pack: Any
    tasks: int
    source: int | None
    """An offset in scratch, or None for the call's own array."""
    target: int | None


@traced
def _room() -> Any:
    return address_of(stack(_ROOM_BYTES, types.uint8))


def _bookmark(p: Any, worker: Any) -> Any:
    return pointer(p.bookmarks, types.int64) + worker * (_PLACE_WORDS + p.lane_words)


@traced
def _mark(p: Any, worker: Any, room: Any, place: Any) -> None:
    bookmark = _bookmark(p, worker)
    for at, value in enumerate(place):
        bookmark[at] = value
    for at in span(0, p.lane_words):
        bookmark[_PLACE_WORDS + at] = pointer(room, types.int64)[at]


@traced
def _open(p: Any, index: Any, worker: Any, room: Any) -> Any:
    """The task's place, which is 0 steps into a unit unless it resumes; and its units' end."""
    bookmark, resuming = _bookmark(p, worker), index < 0
    for at in span(0, select(resuming, p.lane_words, 0)):
        pointer(room, types.int64)[at] = bookmark[_PLACE_WORDS + at]
    first = select(resuming, ~index, index) * p.grain
    place = (select(resuming, bookmark[at], fresh) for at, fresh in enumerate((first, 0, 0)))
    return (*place, minimum(first + p.grain, p.units))


@traced
def _end_of_run(p: Any, k: Any, stop: Any, left: Any, row_steps: Any) -> Any:
    """A piece ends with a whole row, so each element of a tree keeps its lane."""
    most = (left + row_steps - 1) & -row_steps
    return minimum(k + minimum(p.run - k % p.run, most), stop)


@functools.cache
def _parameters(kept_rank: int, folded_rank: int) -> Parameters:
    return Parameters(
        bookmarks=int,
        addresses=(int, 2),
        kept_nest=(int, 3 * kept_rank),
        folded_nest=(int, 3 * folded_rank),
        **dict.fromkeys(("units", "grain", "width", "lanes", "blocks", "rows"), int),
        **dict.fromkeys(("length", "run", "segment_length", "segment_stride"), int),
        lane_steps=(int, 2),
        run_strides=(int, 2),
        lane_words=int,
        started=int,
        initial=(int, 2),
    )


@functools.lru_cache(maxsize=256)
def _fold_task(
    function: UserFunction,
    source: str,
    dtype: str,
    target: str,
    mode: str,
    dense: bool,
    ranks: tuple[int, int],
) -> Task:
    """`mode` is "along", "across" or "running". If `dense`, the lanes' elements are adjacent."""
    apply, along, running = callable_form(function), mode == "along", mode == "running"
    read = reader((source,), (dtype,), (1 if dense else None,))
    get, put, write = reader((dtype,), (dtype,), (1,)), writer(dtype), writer(target)
    convert = intrinsic(EMIT.converter(function, (dtype, dtype), dtype))
    unpack = intrinsic(EMIT.unpacker(dtype))
    row_steps = _TREE_LANES if along else 1
    first_piece = _FIRST_ROWS * row_steps

    @task(_parameters(*ranks))
    def fold(p: Any, index: int, worker: int) -> bool:
        start = _room()
        room, steps, strides = (start,), as_tuple(p.lane_steps), as_tuple(p.run_strides)
        kept_nest, folded_nest = as_tuple(p.kept_nest), as_tuple(p.folded_nest)
        initial = unpack(as_tuple(p.initial))
        first_unit, done, filled, end_unit = _open(p, index, worker, start)
        left, piece, began = first_piece, first_piece, clock()
        for unit in range(first_unit, end_unit):
            rest, block = divmod(unit, p.blocks)
            segment, row = divmod(rest, p.rows)
            first = locate(as_tuple(p.addresses), row * p.width + block * p.lanes, kept_nest)
            count, origin = min(p.lanes, p.width - block * p.lanes), segment * p.segment_length
            k, stop = origin + done, min(origin + p.segment_length, p.length)
            if p.started and filled == 0:
                for lane in range(count):
                    put(start, lane, initial)
                filled = count
            while k < stop:
                if left <= 0:
                    left = piece = next_piece(piece, began)
                    if piece == 0:
                        _mark(p, worker, start, (unit, k - origin, filled))
                        return True
                x, out = locate(first, k, folded_nest)
                end = _end_of_run(p, k, stop, left, row_steps)
                left -= end - k
                if not along and count == 1 and filled:
                    # A lone lane stays in a register.
                    value = get(room, 0, steps)[0][0]
                    for at in range(end - k):
                        element = read((x + at * strides[0],), 0, steps)[0][0]
                        value = convert(apply(value, element))
                        if running:
                            write(out + at * strides[1], 0, value)
                    put(start, 0, value)
                    k = end
                while k < end:
                    taken = min(_TREE_LANES, end - k) if along else count
                    for lane in range(min(filled, taken)):
                        element = read((x,), lane, steps)[0][0]
                        put(start, lane, convert(apply(get(room, lane, steps)[0][0], element)))
                    for lane in range(filled, taken):
                        put(start, lane, read((x,), lane, steps)[0][0])
                    if running:
                        for lane in range(taken):
                            write(out, lane * steps[1], get(room, lane, steps)[0][0])
                    filled, moved = max(filled, taken), taken if along else 1
                    x, out, k = x + moved * strides[0], out + moved * strides[1], k + moved
                    if not along and count == 1:
                        break
            while along and filled > 1:
                half = (filled + 1) // 2
                for lane in range(filled - half):
                    other = get(room, lane + half, steps)[0][0]
                    put(start, lane, convert(apply(get(room, lane, steps)[0][0], other)))
                filled = half
            if not running:
                out = first[1] + segment * p.segment_stride
                for lane in range(count):
                    write(out, lane * steps[1], get(room, lane, steps)[0][0])
            done = filled = 0
        return False

    return compiled(fold, function, (dtype, dtype))


def _along(kept: list[nest.Loop], folded: list[nest.Loop]) -> list[nest.Loop] | None:
    """The folded loops in the order for a tree; None if the lanes had better be outputs."""
    few = kept[-1].length < _FAR_LANES
    if folded[-1].length < _LEAST_TREE and few:
        folded = sorted(folded, key=lambda loop: loop.length)
    denser = abs(folded[-1].strides[0]) < abs(kept[-1].strides[0])
    return folded if folded[-1].length >= _LEAST_TREE and (few or denser) else None


def plan_fold(spec: Spec, running: bool) -> Plan:
    function, dtype, initial = (spec.params[name] for name in ("function", "dtype", "initial"))
    source, target = (x.dtype for x in nest.arrays_of(spec))
    kept = nest.loops(spec, "parallel", by=0, rank=_RANK)
    folded = nest.loops(spec, "carried" if running else "reduced", by=0, rank=_RANK)
    free = spec.params["reorderable"] and not running
    budget = math.inf if spec.max_memory is None else spec.max_memory
    outputs, used = nest.positions(kept), 0
    passes: list[_Pass] = []
    while not passes or passes[-1].target is not None:
        tree = _along(kept, folded) if free else None
        folded = tree or folded
        length, size = nest.positions(folded), ITEMSIZE[source]
        segment_bytes = outputs * ITEMSIZE[dtype]
        segments = -(-length // (_CHAIN * (_TREE_LANES if tree else 1))) if free else 1
        segment_length = -(-length // int(max(1, min(segments, (budget - used) / segment_bytes))))
        segments = -(-length // segment_length)
        last = segments == 1
        written = kept if last else nest.retargeted(kept, ITEMSIZE[dtype])

        step = (tree or kept)[-1].strides[0] // size
        width = kept[-1].length
        if tree:
            lanes = 1
        elif step == 1:
            lanes = _ROOM_BYTES // 16
        else:
            lanes = _FAR_LANES if abs(step) * size >= _FAR_BYTES else _NEAR_LANES
        blocks = -(-width // lanes)
        units = segments * outputs // width * blocks
        grain = -(-_TASK_ELEMENTS // (segment_length * min(lanes, width)))
        into, ranks = target if last else dtype, (len(kept), len(folded))
        mode = "running" if running else "along" if tree else "across"
        lane_words = -(-(_TREE_LANES if tree else min(lanes, width)) * ITEMSIZE[dtype] // 8)
        pack = _parameters(*ranks).bind(
            kept_nest=nest.flattened(written),
            folded_nest=nest.flattened(folded),
            units=units,
            grain=grain,
            width=width,
            lanes=lanes,
            blocks=blocks,
            rows=outputs // width,
            length=length,
            run=folded[-1].length,
            segment_length=segment_length,
            segment_stride=segment_bytes,
            lane_steps=(step, written[-1].strides[1] // ITEMSIZE[into]),
            run_strides=folded[-1].strides,
            lane_words=lane_words,
            started=last and initial is not None,
            initial=nest.words(initial),
        )
        work = _fold_task(function, source, dtype, into, mode, step == 1, ranks)
        before = passes[-1].target if passes else None
        tasks = -(-units // grain)
        launch = runner(function, work, min(spec.threads, tasks), _PLACE_WORDS + lane_words)
        passes.append(_Pass(launch, pack, tasks, before, None if last else used))
        if not last:
            used += segments * segment_bytes
            kept, source = nest.resumed(written, kept), dtype
            folded = [nest.Loop(1, (0, 0)), nest.Loop(segments, (segment_bytes, 0))]

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        for launch, pack, tasks, start, end in passes:
            x = addresses[0] if start is None else scratch + start
            out = addresses[1] if end is None else scratch + end
            launch(tasks, pack, x, out)

    order = "in any order" if free else "from the left"
    return Plan(run, used, f"{function} {order}, in {len(passes)} passes")
