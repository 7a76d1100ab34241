"""Arithmetic on a group: one thread's row against 32 columns, four columns to a load."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from xkern_numba_cuda._intrinsics import fma, fmax, fmin
from xkern_numba_cuda._memory import get_four
from xkern_numba_cuda._numba import cuda, device
from xkern_numba_cuda._pair_operands import CHUNK, GROUP, ROW_PITCH, THREADS, Variant, pair_access


def _unrolled(step: Any, count: int) -> Any:
    """Calls `step(state, k)` for each k below `count`. The compiler would not unroll it."""
    if count == 0:
        return device(lambda state: None)
    earlier, last = _unrolled(step, count - 1), count - 1

    @device
    def steps(state: Any) -> None:
        earlier(state)
        step(state, last)

    return steps


def group_arithmetic(variant: Variant) -> SimpleNamespace:
    """Device functions on one group. Every thread of the block must call those that stage."""
    real = np.dtype(variant.working).type
    zero, one, largest = real(0), real(1), real(np.finfo(variant.working).max)
    access = pair_access(variant.working)
    read, stage = access.read, access.stage
    whole, span, dot = variant.features > 0, variant.span, variant.dot
    features, vectors, squared = variant.features, variant.vectors, variant.power == 2
    # Near pairs keep all their digits where φ′ is singular, which only a moment can meet.
    may_defer = not dot and variant.form != "moment" and isinstance(variant.profile, str)
    moderate, compensated = real(2**16), variant.compensated
    chunk, pitch = features or CHUNK, span + 4

    @device
    def stage_rows(p: Any, panels: Any, g: int, first_row: int, k: int, count: int) -> None:
        stage(panels.x, (THREADS, chunk), p.x, g, (first_row, k), (p.rows - first_row, count))
        if not dot and cuda.threadIdx.x < count:
            weight = one / read(p.sigma, g, 0, k + cuda.threadIdx.x)
            panels.weights[cuda.threadIdx.x] = largest if weight > largest else weight

    @device
    def bring_points(p: Any, panels: Any, place: Any, k: int) -> Any:
        """Stage the chunk of features from k, and return its length."""
        if whole:
            return features
        count = min(p.features - k, CHUNK)
        cuda.syncthreads()  # Everyone has read the last chunk.
        stage_rows(p, panels, place.g, place.first_row, k, count)
        stage(panels.y, (span, chunk), p.y, place.g, (place.column, k), (place.count, count))
        cuda.syncthreads()  # This one is whole.
        return count

    @device
    def bring_vectors(p: Any, panels: Any, place: Any, t: int, stop: int) -> Any:
        """Likewise for the vectors from t. A moment's G takes the place of X."""
        if whole:
            return vectors
        count, rows = min(stop - t, CHUNK), p.rows - place.first_row
        cuda.syncthreads()  # Everyone has read the last chunk.
        stage(panels.v, (span, CHUNK), p.v, place.g, (place.column, t), (place.count, count))
        if p.g[0] != 0:
            stage(panels.g, (THREADS, CHUNK), p.g, place.g, (place.first_row, t), (rows, count))
        cuda.syncthreads()  # This one is whole.
        return count

    @device
    def add_multiple(sums: Any, factor: Any, panel: Any, at: int) -> None:
        for n in range(0, GROUP, 4):
            four = get_four(panel, at + n)
            for e in range(4):
                sums[n + e] = fma(factor, four[e], sums[n + e])

    @device
    def inner(values: Any, panel: Any, at: int) -> Any:
        total = zero
        for n in range(0, GROUP, 4):
            four = get_four(panel, at + n)
            for e in range(4):
                total = fma(values[n + e], four[e], total)
        return total

    @device
    def deferred_unit(p: Any, g: int) -> Any:
        """1 / sigma², if there is one sigma and it may scale whole sums in range; otherwise 0."""
        sigma = read(p.sigma, g, 0, 0)
        if not may_defer or p.sigma[4] != 0 or not one / moderate < sigma < moderate:
            return zero
        return one / (sigma * sigma)

    def feature_step(scaled: bool) -> Any:
        @device
        def step(state: Any, k: int) -> None:
            sums, panels, first = state
            x, at = panels.x[k * ROW_PITCH + cuda.threadIdx.x], k * pitch + first
            weight = panels.weights[k] if scaled else one
            for n in range(0, GROUP, 4):
                four = get_four(panels.y, at + n)
                for e in range(4):
                    delta = four[e] if dot else (x - four[e]) * weight
                    sums[n + e] = fma(x if dot else delta, delta, sums[n + e])

        return step

    plain_step, scaled_step = feature_step(False), feature_step(not dot)
    plain_steps, scaled_steps = _unrolled(plain_step, features), _unrolled(scaled_step, features)

    @device
    def measure(s: Any, p: Any, panels: Any, place: Any, unit: Any) -> None:
        """Σ δ² or Σ x·y. Each chunk is summed apart, which keeps long sums accurate."""
        part = cuda.local.array(GROUP, real)
        state = part, panels, place.at
        defers = may_defer and unit != zero
        for n in range(GROUP):
            s[n] = part[n] = -zero
        for first in range(0, features if whole else p.features, chunk):
            count = bring_points(p, panels, place, first) * place.active
            if defers:
                plain_steps(state)
                for k in range(0 if whole else count):
                    plain_step(state, k)
            else:
                scaled_steps(state)
                for k in range(0 if whole else count):
                    scaled_step(state, k)
            for n in range(GROUP):
                total = s[n] + part[n]
                part[n] = (s[n] - total) + part[n] if compensated and total <= largest else -zero
                s[n] = total
        if defers:
            for n in range(GROUP):
                s[n] *= unit

    @device
    def weigh(w: Any, panels: Any, place: Any, k: int) -> Any:
        """Σ w·δ^power for feature k of the staged chunk."""
        at = k * pitch + place.at
        if dot:
            return inner(w, panels.y, at)
        x, weight, total = panels.x[k * ROW_PITCH + cuda.threadIdx.x], panels.weights[k], zero
        for n in range(0, GROUP, 4):
            four = get_four(panels.y, at + n)
            for e in range(4):
                # A pair that is too far apart has the weight 0, which must not meet an infinity.
                delta = fmax(fmin((x - four[e]) * weight, largest), -largest)
                total = fma(w[n + e] * delta if squared else w[n + e], delta, total)
        return total

    return SimpleNamespace(
        stage_rows=stage_rows,
        bring_points=bring_points,
        bring_vectors=bring_vectors,
        add_multiple=add_multiple,
        inner=inner,
        deferred_unit=deferred_unit,
        measure=measure,
        weigh=weigh,
    )
