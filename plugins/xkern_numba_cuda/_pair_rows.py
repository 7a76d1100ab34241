"""The pair primitives, with a thread for each row.

A thread holds s for its row and a group of 32 columns in registers, and takes the features from
panels in shared memory, four columns to a load. Few features and vectors are staged whole, for 128
columns at once; more of them come 16 at a time for each group. Distances are always taken by
differences. The instruction rate bounds it, at two or three for each pair and feature.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from xkern.plugin import UserFunction
from xkern_numba_cuda._intrinsics import exp2, fma, fmax, fmin, log
from xkern_numba_cuda._kernel import Kernel, kernel_factory
from xkern_numba_cuda._numba import cuda, device
from xkern_numba_cuda._pair_groups import group_arithmetic
from xkern_numba_cuda._pair_operands import (
    CHUNK,
    GROUP,
    ROW_PITCH,
    THREADS,
    Variant,
    pair_access,
    pair_kernel,
)
from xkern_numba_cuda._pair_profiles import LOG2E, far, formula_of

# The log form keeps its shift until an exponent is this far above, so that it seldom rescales.
_HEADROOM = 8


class Place(NamedTuple):
    """A thread's row, and the group of columns that it is at."""

    g: Any
    first_row: Any
    active: Any
    column: Any
    count: Any
    at: Any
    """Where the group starts in the panels."""


def _consumer(variant: Variant, group: SimpleNamespace) -> Any:
    """`consume(s, p, panels, place, row_offset, outputs, sums)` for the variant's form.

    `outputs` is the range of this pass. `sums` holds totals and their errors in turn: of the
    outputs and then R, or of the exponentials and then their shift.
    """
    real = np.dtype(variant.working).type
    zero, inf, largest = real(0), real(np.inf), real(np.finfo(variant.working).max)
    log2e, headroom, limit = real(LOG2E), real(_HEADROOM), far(variant.working)
    access = pair_access(variant.working)
    read, write, add_exactly = access.read, access.write, access.add_exactly
    bring_points, bring_vectors = group.bring_points, group.bring_vectors
    add_multiple, inner, weigh = group.add_multiple, group.inner, group.weigh
    whole, pitch, last = variant.features > 0, variant.span + 4, variant.outputs
    dot, offsets, dense, vectors = variant.dot, variant.offsets, variant.dense, variant.vectors
    by_user, fixed = isinstance(variant.profile, UserFunction), variant.profile is not None
    formula = formula_of(variant.profile, variant.degree, variant.working, variant.form)
    unit, many = real(1 if variant.form == "log" else LOG2E), variant.many_vectors

    @device
    def evaluate(values: Any, s: Any, p: Any, panels: Any, place: Any, row_offset: Any) -> None:
        choice = p.code, p.degree
        if fixed:
            for n in range(GROUP):
                offset = (panels.c[place.at + n] + row_offset) * unit if offsets else -zero
                exists = not by_user or (place.active and n < place.count)
                values[n] = formula(s[n], offset, choice) if exists else zero
            return
        # A loop that is not unrolled puts its arrays in memory, so it has one of its own.
        kept = cuda.local.array(GROUP, real)
        for n in range(GROUP):
            kept[n] = s[n]
        for n in range(min(place.count, GROUP) if place.active else 0):
            offset = (panels.c[place.at + n] + row_offset) * unit if offsets else -zero
            kept[n] = formula(kept[n], offset, choice)
        for n in range(GROUP):
            values[n] = kept[n]

    @device
    def mask(values: Any, place: Any, filler: Any) -> None:
        if place.count < GROUP:
            for n in range(GROUP):
                values[n] = values[n] if n < place.count else filler

    @device
    def add(sums: Any, n: int, term: Any) -> None:
        sums[2 * n], sums[2 * n + 1] = add_exactly(sums[2 * n], sums[2 * n + 1], term)

    def matrix(s: Any, p: Any, panels: Any, place: Any, d: Any, outputs: Any, sums: Any) -> None:
        i = place.first_row + cuda.threadIdx.x
        evaluate(s, s, p, panels, place, d)
        kept = cuda.local.array(GROUP, real)
        for n in range(GROUP):
            kept[n] = s[n]
        for n in range(min(place.count, GROUP) if place.active else 0):
            j = place.column + n
            if j >= i or not p.symmetric:
                write(p.result, place.g, i, j, kept[n])
            if j > i and p.symmetric:
                write(p.result, place.g, j, i, kept[n])

    def product(s: Any, p: Any, panels: Any, place: Any, d: Any, outputs: Any, sums: Any) -> None:
        evaluate(s, s, p, panels, place, d)
        mask(s, place, zero)
        for first in range(0, vectors if whole else outputs[1] - outputs[0], CHUNK):
            count = bring_vectors(p, panels, place, outputs[0] + first, outputs[1])
            for t in range(count if whole or place.active else 0):
                add(sums, first + t, inner(s, panels.v, t * pitch + place.at))

    def log_sum(s: Any, p: Any, panels: Any, place: Any, d: Any, outputs: Any, sums: Any) -> None:
        evaluate(s, s, p, panels, place, zero)
        mask(s, place, -inf)
        peak, part = -largest, zero
        for n in range(GROUP):
            peak = fmax(peak, s[n])
        if peak - sums[2] > headroom:
            peak = fmin(peak, largest)
            factor = exp2((sums[2] - peak) * log2e)
            sums[0], sums[1], sums[2] = sums[0] * factor, sums[1] * factor, peak
        for n in range(GROUP):
            part += exp2((s[n] - sums[2]) * log2e)
        add(sums, 0, part)

    @device
    def gather_weights(w: Any, p: Any, panels: Any, place: Any) -> None:
        i = min(place.first_row + cuda.threadIdx.x, p.rows - 1)
        part = cuda.local.array(GROUP, real)
        for n in range(GROUP):
            w[n] = read(p.w, place.g, i, place.column + n) if dense and n < place.count else zero
            if many:
                part[n] = zero
        for first in range(0, 0 if dense else vectors if whole else p.vectors, CHUNK):
            count = bring_vectors(p, panels, place, first, p.vectors)
            for t in range(count if whole or place.active else 0):
                cotangent = panels.g[t * ROW_PITCH + cuda.threadIdx.x]
                add_multiple(part if many else w, cotangent, panels.v, t * pitch + place.at)
            if many:
                for n in range(GROUP):
                    total = w[n] + part[n]
                    part[n] = (w[n] - total) + part[n] if abs(total) <= largest else zero
                    w[n] = total

    def moment(s: Any, p: Any, panels: Any, place: Any, d: Any, outputs: Any, sums: Any) -> None:
        w = cuda.local.array(GROUP, real)
        slopes = cuda.local.array(GROUP, real)
        gather_weights(w, p, panels, place)
        evaluate(slopes, s, p, panels, place, d)
        for n in range(GROUP):
            w[n] = zero if by_user and not dot and s[n] == zero else w[n] * slopes[n]
        mask(w, place, zero)
        part = zero
        for n in range(GROUP):
            part = (
                part + w[n] if dot else fma(w[n], fmin(s[n], largest if by_user else limit), part)
            )
        add(sums, last, part)
        for first in range(0, last if whole else outputs[1] - outputs[0], CHUNK):
            count = bring_points(p, panels, place, outputs[0] + first)
            for k in range(count if whole or place.active else 0):
                add(sums, first + k, weigh(w, panels, place, k))

    forms = {"matrix": matrix, "sum": product, "log": log_sum, "moment": moment}
    return device(forms[variant.form])


class Panels(NamedTuple):
    x: Any
    y: Any
    weights: Any
    c: Any
    v: Any
    g: Any


@kernel_factory
def rows(variant: Variant) -> Kernel:
    real = np.dtype(variant.working).type
    zero, largest = real(0), real(np.finfo(variant.working).max)
    access, group = pair_access(variant.working), group_arithmetic(variant)
    read, stage, settled, deliver = access.read, access.stage, access.settled, access.deliver
    stage_rows, measure, consume = group.stage_rows, group.measure, _consumer(variant, group)
    deferred_unit = group.deferred_unit
    features, vectors, width = variant.features, variant.vectors, variant.outputs
    whole, span, dot, offsets = features > 0, variant.span, variant.dot, variant.offsets
    is_matrix, is_log, is_moment = (variant.form == form for form in ("matrix", "log", "moment"))
    has_v = variant.form == "sum" or (is_moment and not variant.dense)
    x_size, y_size = (features or CHUNK) * ROW_PITCH, (features or CHUNK) * (span + 4)
    lines, sum_count = max(vectors, 1), 2 * width + 2
    v_size, g_size = lines * (span + 4), lines * ROW_PITCH

    @device
    def stage_columns(p: Any, panels: Any, g: int, column: int, count: int) -> None:
        cuda.syncthreads()  # Everyone has read the last columns.
        if offsets:
            stage(panels.c, (span, 1), p.c, g, (column, 0), (count, 1))
        if whole:
            stage(panels.y, (span, features), p.y, g, (column, 0), (count, features))
        if whole and has_v:
            stage(panels.v, (span, lines), p.v, g, (column, 0), (count, lines))
        cuda.syncthreads()  # These are whole, and so are the rows.

    @device
    def sweep(p: Any, panels: Any, g: int, first_row: int, segment: int, outputs: Any) -> None:
        s = cuda.local.array(GROUP, real)
        sums = cuda.local.array(sum_count, real)
        for n in range(sum_count):
            sums[n] = -largest if is_log and n == 2 else zero
        i = first_row + cuda.threadIdx.x
        active = i < p.rows
        row_offset = read(p.d, g, min(i, p.rows - 1), 0) if offsets else zero
        gamma, beta = read(p.gamma, g, 0, 0), read(p.beta, g, 0, 0)
        unit = deferred_unit(p, g)
        cuda.syncthreads()  # Everyone has left the last task.
        if whole:
            stage_rows(p, panels, g, first_row, 0, features)
        if whole and is_moment and has_v:
            stage(panels.g, (THREADS, lines), p.g, g, (first_row, 0), (p.rows - first_row, lines))
        start = segment * p.segment_length
        stop = min(start + p.segment_length, p.columns)
        for column in range(max(start, first_row) if p.symmetric else start, stop, span):
            count = min(stop - column, span)
            if whole or offsets:
                stage_columns(p, panels, g, column, count)
            for at in range(0, count if active or not whole else 0, GROUP):
                place = Place(g, first_row, active, column + at, count - at, at)
                measure(s, p, panels, place, unit)
                for n in range(GROUP if dot else 0):
                    s[n] = fma(s[n], gamma, beta)
                consume(s, p, panels, place, row_offset, outputs, sums)
        if active and not is_matrix:
            for n in range(width if whole else outputs[1] - outputs[0]):
                total = settled(sums[2 * n], sums[2 * n + 1])
                value = sums[2] + log(total) + row_offset if is_log else total
                deliver(p, segment, g, i, outputs[0] + n, value)
            if is_moment and outputs[0] == 0:
                deliver(p, segment, g, i, p.width, settled(sums[2 * width], sums[2 * width + 1]))

    @device
    def work(p: Any) -> None:
        x = cuda.shared.array(x_size, real, alignment=16)
        y = cuda.shared.array(y_size, real, alignment=16)
        weights = cuda.shared.array(CHUNK, real, alignment=16)
        c = cuda.shared.array(span, real, alignment=16)
        v = cuda.shared.array(v_size, real, alignment=16)
        cotangents = cuda.shared.array(g_size, real, alignment=16)
        panels = Panels(x, y, weights, c, v if whole else y, cotangents if whole else x)
        down, passes = (p.rows + THREADS - 1) // THREADS, (p.width + width - 1) // width
        for task in range(cuda.blockIdx.x, p.batches * down * passes * p.segments, cuda.gridDim.x):
            rest, block = divmod(task, down)
            rest, number = divmod(rest, passes)
            g, segment = divmod(rest, p.segments)
            outputs = number * width, min(number * width + width, p.width)
            sweep(p, panels, g, block * THREADS, segment, outputs)

    light = variant.working == "float32" and not is_moment
    return pair_kernel(work, variant.working, min_blocks=4 if light else 2)
