"""The jobs of a sheet, and their items."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from xkern.plugin import ITEMSIZE
from xkern_numba_cpu._jobs import Job
from xkern_numba_cpu._pair_across_tiles import HEIGHT
from xkern_numba_cpu._pair_blocks import VECTORS
from xkern_numba_cpu._pair_call import (
    ARRAYS,
    FOURTH_RESULT,
    RESULT,
    THIRD_RESULT,
    G,
    X,
    Y,
)
from xkern_numba_cpu._pair_items import Work, duration, per_shared_task
from xkern_numba_cpu._pair_plan import has_offsets, slack
from xkern_numba_cpu._pair_problem import matrices_of
from xkern_numba_cpu._rounding import ceil_div, equal_part, round_up
from xkern_numba_cpu._sheets import call
from xkern_numba_cpu._sheets.call import GROUP, ROWS, Call
from xkern_numba_cpu._sheets.layout import TILE, Shape, Sheets
from xkern_numba_cpu._sheets.tasks import worker
from xkern_numba_cpu._sheets.weights import slopes_of_row

# In operations on a vector: of weighing it, of packing or completing it, and of starting a point.
_WEIGHING_COST, _MOVING_COST, _POINT_COST = 30, 8, 60
_MEASURED = 16
"""The most points of an item of `MEASURE`."""


class _Step(NamedTuple):
    """A job's own fields, and the cost of one of its items."""

    fields: dict[str, Any]
    cost: int

    def items(self, problems: int) -> int:
        tiles = ceil_div(self.fields["points"], self.fields["tile"])
        return int(problems * tiles * ceil_div(self.fields["length"], self.fields["range"]))


def _step(phase: int, points: int, tile: int, span: int, per_element: float, **more: Any) -> _Step:
    each = _POINT_COST + int(per_element * min(span, more["length"]))
    fields = {"phase": phase, "points": points, "tile": tile, "range": span, **more}
    return _Step(fields, min(tile, points) * each)


def _steps(sheets: Sheets, shape: Shape) -> Iterator[_Step]:
    """The jobs of a sheet, in order."""
    (rows, columns), sums, lanes = shape.counts, sheets.sums, sheets.lanes
    if shape.opening:
        yield from _opening_steps(sheets)
    measured = {X: (0, sheets.k), Y: (1, sheets.k)} if sheets.centred else {}
    fields: dict[str, Any]
    for which, (side, length) in (measured | sheets.copied).items():
        fields = {"side": side, "operand": which, "centred": which in measured, "length": length}
        points = shape.counts[side]
        tile = min(ceil_div(points * shape.problems, sheets.spec.threads), _MEASURED)
        yield _step(call.MEASURE, points, tile, length, _MOVING_COST / lanes, **fields)
    in_one = THIRD_RESULT in sums and not sheets.per_feature
    fields = {"length": columns, "centred": sheets.centred, "share": shape.share * in_one}
    if sheets.t > 1:
        yield _product(sheets, shape, call.PAIR, sheets.t, side=0, length=columns)
    yield _step(call.WEIGH, rows, ROWS, sheets.across, _WEIGHING_COST / lanes, **fields)
    yield from _moment_steps(sheets, shape)
    if sheets.multiplies:
        fields = {"result": FOURTH_RESULT, "operand": G, **sums[FOURTH_RESULT]}
        phase = call.MULTIPLY if sheets.wide else call.PRODUCT
        yield _product(sheets, shape, phase, rows, **fields)
    ranges = ceil_div(columns, sheets.across)
    if in_one:
        yield _fold(sheets, ceil_div(rows, ROWS) * ranges, 1)
    elif sheets.per_feature:
        groups = sum(ceil_div(shape.counts[side], GROUP) for side in shape.sides)
        yield _fold(sheets, groups, sheets.pitch(sheets.k))


def _moment_steps(sheets: Sheets, shape: Shape) -> Iterator[_Step]:
    """Squares for each feature take a job for each side, and a product for at least one."""
    products = [side for side in shape.sides if sheets.read[side]] or [0] * sheets.per_feature
    for side in shape.sides if sheets.per_feature else products:
        fields: dict[str, Any] = {"side": side, "length": sheets.k, "centred": sheets.centred}
        if sheets.read[side]:
            result = RESULT if sheets.mirrored else RESULT + side
            fields = {**sheets.sums[result], **fields, "result": result, "summed": (side, 1 - side)}
            fields["scaled"] = sheets.scaled
        if sheets.per_feature:
            skipped = side * ceil_div(shape.counts[0], GROUP) * sheets.pitch(sheets.k)
            fields["source_at"] = sheets.offsets["squares"] + skipped * sheets.itemsize
            fields["cross_share"] = len(shape.sides) / len(products)
            fields["share"] = shape.share * (side == products[0])
        terms = shape.counts[1 - side] * (side in products)
        yield _product(sheets, shape, call.MULTIPLY, terms, operand=(Y, X)[side], **fields)


def _fold(sheets: Sheets, terms: int, pitch: int) -> _Step:
    """Adds so many lines of squares to Q."""
    fields = {"source_at": sheets.offsets["squares"], "source_pitch": pitch, "terms": terms}
    fields |= {"result": THIRD_RESULT, **sheets.sums[THIRD_RESULT]}
    return _step(call.FOLD, 1, GROUP, sheets.widest, _MOVING_COST * terms / sheets.lanes, **fields)


def _opening_steps(sheets: Sheets) -> Iterator[_Step]:
    """The centre, and zeros where no sum will be written."""
    k, widest, moving = sheets.k, sheets.widest, _MOVING_COST / sheets.lanes
    if sheets.centred:
        yield _step(call.CENTRE, 1, 1, widest, 32 * moving, length=k)
    for which, points in enumerate((*sheets.wholes, 1), RESULT):
        if which not in sheets.sums or sheets.sums[which]["length"] < k:
            yield _step(call.FOLD, points, GROUP, widest, moving, result=which, length=k)


def _product(sheets: Sheets, shape: Shape, phase: int, terms: int, **fields: Any) -> _Step:
    """The largest items that suit the caches, cut further where that helps the threads."""
    points, length = shape.counts[fields["side"]], fields["length"]
    tiles, ranges = ceil_div(points, TILE), ceil_div(length, sheets.widest)

    unit = 2 * GROUP if phase == call.PRODUCT else GROUP if "source_at" in fields else HEIGHT

    def cut(tiles: int, ranges: int) -> _Step:
        tile = equal_part(points, tiles, unit)
        span = min(equal_part(length, ranges, VECTORS * sheets.lanes), sheets.widest)
        step = _step(phase, points, tile, span, 0, terms=terms, **fields)
        rows, vectors = min(tile, points), ceil_div(min(span, length), sheets.lanes)
        moving = (rows + terms) * (_MOVING_COST * vectors + _POINT_COST)
        return step._replace(cost=moving + rows * terms * (vectors + 1))

    threads = sheets.spec.threads
    factors = [1 << n for n in range(threads.bit_length() + 1 if threads > 1 else 1)]
    cuts = [cut(tiles * a, ranges * b) for a in factors for b in factors]
    cuts += (cut(max(threads // (ranges * b * shape.problems), tiles), ranges * b) for b in factors)
    return min(cuts, key=lambda z: duration(z.items(shape.problems), z.cost, threads, 0.1))


def _common_fields(sheets: Sheets, workers_at: int) -> dict[str, Any]:
    spec, offsets, matrices = sheets.spec, sheets.offsets, matrices_of(sheets.spec)
    # Q is one line of features.
    *head, stride, _ = matrices[THIRD_RESULT]
    matrices[THIRD_RESULT] = *head, 0, stride
    layouts = *spec.operands, *spec.results, *[None] * (ARRAYS - RESULT - len(spec.results))
    copies = {at: (offsets[at], sheets.pitch(n)) for at, (_, n) in sheets.copied.items()}
    settings = spec.params["profile"], has_offsets(spec), sheets.multiplies
    own = "wholes", "dot", "mirrored", "multiplies", "t", "run"
    return {
        **dict.fromkeys(call.OPTIONAL, 0),
        **{name: getattr(sheets, name) for name in own},
        "scores_step": sheets.given.strides[0] if sheets.given else 0,
        "scores_pitch": sheets.given.strides[1] if sheets.given else 0,
        "matrices": matrices,
        "itemsizes": [ITEMSIZE[z.dtype] if z else 0 for z in layouts],
        "copies": [copies.get(at, (0, 0)) for at in range(ARRAYS)],
        "shared": [offsets[name] for name in call.SHARED],
        "own": sheets.own[:-1],
        "s0": slack(spec),
        "degree": spec.params["degree"],
        "profile": slopes_of_row(*settings, getattr(np, spec.working)).address,
        "k_pitch": sheets.pitch(sheets.k),
        "pitch": sheets.pitch(sheets.counts[1]),
        "line_pitch": sheets.line_pitch,
        "problem_bytes": offsets["end"],
        "workers_at": workers_at,
        "worker_bytes": sheets.own[-1],
    }


def cost(sheets: Sheets, shape: Shape) -> int:
    """Of all jobs of a sheet, in operations on a vector."""
    return sum(step.cost * step.items(shape.problems) for step in _steps(sheets, shape))


def launcher(sheets: Sheets, shape: Shape, workers_at: int, threads: int) -> Callable[..., object]:
    """The `Plan.run` of a sheet whose s is known. `first` and `scores` follow the addresses."""
    common, jobs = _common_fields(sheets, workers_at), []
    for step in _steps(sheets, shape):
        items, own = step.items(shape.problems), step.fields
        each = per_shared_task(step.cost, items, threads)
        fields = {**common, **own, "counts": shape.counts, "items": items, "items_per_task": each}
        fields["range_pitch"] = sheets.range_pitch(min(own["range"], own["length"]))
        fields["kept_pitch"] = round_up(own["length"], sheets.lanes)
        fields["kept_at"] = sheets.offsets.get(own.get("result"), 0)
        record = Call.bind(**fields)(*[0] * (ARRAYS + 7))
        jobs.append(Job(worker(getattr(np, sheets.spec.working)), ceil_div(items, each), record))
    return Work(jobs, cost(sheets, shape), threads, 0, "").plan().run
