"""Cuts a pair primitive into windows that fit its budget, and lays out their scratch.

A window is a range of batches, rows and columns that one launch covers. Its columns are cut into
segments, and its vectors into passes, each of which has its own blocks.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from xkern.plugin import ITEMSIZE, Layout, Spec
from xkern_cupy_rawkernel._pair_methods import TILE_ROWS, Method, Sweep
from xkern_cupy_rawkernel._pair_specs import W, vector_count
from xkern_cupy_rawkernel._rounding import ceil_div, even_share, round_up
from xkern_cupy_rawkernel._runtime import DTYPE_CODE

_DEFAULT_BUDGET = 512 << 20
# Kernels number a window's blocks, rows, columns and outputs in 32 bits.
MOST = 2**30
_WAVES = 8
SURVEY_PAIRS = 256
_SURVEY_FEATURES = 32
_SURVEY_SLICES = 64


class Window(NamedTuple):
    batches: int
    rows: int
    columns: int


class Partials(NamedTuple):
    """Offsets in scratch for one result, or -1 where it is written directly."""

    parts: int = -1
    """Sums in the working type, by part, batch, row and then `pitch` values."""
    carry: int = -1
    """Float64 sums over the earlier windows of the same rows; in float64, each with its rest."""
    pitch: int = 0
    blocked: int = 0


class Packed(NamedTuple):
    """A cloud's number of points in a window, in whole tiles, and offsets of what is prepared."""

    points: int = 0
    factors: int = 0
    plain: int = 0
    norms: int = 0
    scales: int = 0


class Survey(NamedTuple):
    """How many blocks survey a problem, the features of each, and the offset of their sums."""

    slices: int = 1
    features: int = 0
    sums: int = 0


class Problem(NamedTuple):
    """`Problem` in `pair_problem.cuh`, field for field."""

    strides: tuple[tuple[int, ...], ...]
    sizes: tuple[int, ...]
    """Batches, rows, columns, features and vectors."""
    symmetric: int
    window: Window
    segment_length: int
    segments: int
    band: int
    """How many segments neighbouring blocks take."""
    passes: int
    pass_width: int
    passes_add: int
    """Whether passes give parts of the same sums, rather than different outputs."""
    partials: tuple[Partials, ...]
    padded_features: int
    resident: int
    verdicts: int
    centres: int
    weights: int
    survey: Survey
    packed: tuple[Packed, ...]
    packed_columns: int
    """A window's columns, in whole tiles."""
    packed_vectors: int

    def blocks(self, sweep: Sweep) -> int:
        down = ceil_div(self.window.rows, sweep.rows)
        return self.window.batches * down * self.passes * self.segments


class Arrangement(NamedTuple):
    problem: Problem
    scratch_bytes: int


def widths(spec: Spec) -> tuple[int, ...]:
    """How many sums a row has in each result."""
    if spec.primitive == "pair_moment":
        return spec.sizes["k"], 1
    return (vector_count(spec),) if spec.primitive == "pair_matmul" else ()


def strides_of(layout: Layout | None, axes: tuple[str, ...]) -> tuple[int, ...]:
    """`Strides` in `pair_problem.cuh`."""
    if layout is None:
        return 0, 0, 0, 0
    batch, *rest = layout.strides
    row, inner = (0, *rest) if axes == ("g", "k") else (*rest, 0, 0)[:2]
    return DTYPE_CODE[layout.dtype], batch, row, inner


def _strides(spec: Spec) -> tuple[tuple[int, ...], ...]:
    operands = list(map(strides_of, spec.operands, spec.operand_axes))
    results = list(map(strides_of, spec.results, spec.result_axes))
    absent = [strides_of(None, ())]
    return (*operands, *absent * (W + 1 - len(operands)), *results, *absent * (2 - len(results)))


def _segment_length(method: Method, window: Window, passes: int, slots: int) -> int:
    """Short enough for several waves of blocks, yet not so short that starting them dominates.

    Among the lengths near that, it is the one whose last wave leaves the least idle.
    """
    sweep = method.sweeps[0]
    tiles = ceil_div(window.columns, sweep.columns)
    blocks = window.batches * ceil_div(window.rows, sweep.rows) * passes
    work, longest = blocks * tiles, method.longest_segment // sweep.columns
    shortest = min(math.ceil(4 * method.block_cost), ceil_div(work, slots))
    wanted = min(max(work // (_WAVES * slots), shortest), longest)

    def time(length: int) -> float:
        return ceil_div(blocks * ceil_div(tiles, length), slots) * (length + method.block_cost)

    near = range(min(wanted + wanted // 3, longest), wanted - wanted // 3 - 1, -1)
    return min((even_share(tiles, most) for most in near), key=time) * sweep.columns


def _survey(padded: int, blocks: int) -> Survey:
    """At most `blocks` slices. Two would not repay the launch that joins them."""
    slices = min(ceil_div(padded, _SURVEY_FEATURES), _SURVEY_SLICES, blocks)
    features = round_up(ceil_div(padded, slices if slices > 2 else 1), _SURVEY_FEATURES)
    return Survey(ceil_div(padded, features), features)


def lay_out(spec: Spec, method: Method, window: Window, slots: int | None) -> Arrangement:
    """With `slots`, the number of blocks that run at once, there are segments enough for them."""
    used = 0

    def take(nbytes: int) -> int:
        nonlocal used
        start = round_up(used, 128)
        used = start + nbytes
        return start

    expansion = method.expansion
    padded = expansion.padded_features if expansion else 0
    moment = spec.primitive == "pair_moment"
    passes = ceil_div(vector_count(spec), method.pass_width)
    length = _segment_length(method, window, passes, slots) if slots else method.longest_segment
    segments = ceil_div(window.columns, length)
    parts = segments * (passes if moment else 1)
    continued = window.columns < spec.sizes["j"]

    partials = [Partials(), Partials()]
    if parts > 1 or continued or (moment and expansion):
        lines = window.batches * window.rows
        for n, width in enumerate(widths(spec)):
            blocked = bool(moment and expansion and n == 0)
            pitch = padded if blocked else width
            start = take(parts * lines * pitch * ITEMSIZE[spec.working])
            carry = take(2 * ITEMSIZE[spec.working] * lines * width) if continued else 0
            partials[n] = Partials(start, carry, pitch, blocked)

    packed = [Packed(), Packed()]
    verdicts, centres, weights, survey = -1, 0, 0, Survey()
    if expansion:
        line = ITEMSIZE[spec.working] * window.batches
        # Only split points have a plain copy and a scale.
        split = spec.working == "float32"
        for n, count in enumerate(window[1:]):
            points = round_up(count, TILE_ROWS)
            values = padded, split * padded, 1, split
            packed[n] = Packed(points, *(take(line * points * each) for each in values))
        centres, weights = take(line * padded), take(line * padded)
        verdicts = take(4 * window.batches) if len(method.sweeps) > 1 else -1
        survey = _survey(padded, (slots or 0) // window.batches)
        if survey.slices > 1 and verdicts >= 0:
            survey = survey._replace(sums=take(line * survey.slices * 2 * SURVEY_PAIRS))

    columns, vectors = round_up(window.columns, TILE_ROWS), 0
    if method.vector_pack:
        vectors = take(8 * window.batches * columns * passes * method.pass_width)

    problem = Problem(
        strides=_strides(spec),
        sizes=(*(spec.sizes[axis] for axis in "gijk"), vector_count(spec)),
        symmetric=int(spec.params.get("symmetric", False)),
        window=window,
        segment_length=length,
        segments=segments,
        band=min(method.band, segments),
        passes=passes,
        pass_width=method.pass_width,
        passes_add=int(moment),
        partials=tuple(partials),
        padded_features=padded,
        resident=int(bool(expansion and expansion.resident)),
        verdicts=verdicts,
        centres=centres,
        weights=weights,
        survey=survey,
        packed=tuple(packed),
        packed_columns=columns,
        packed_vectors=vectors,
    )
    return Arrangement(problem, used)


def _shorter(length: int, total: int, unit: int) -> int:
    """A multiple of `unit` below `length`, which cuts `total` into about 1.5 times the parts."""
    parts = ceil_div(total, length)
    even = round_up(ceil_div(total, parts + ceil_div(parts, 2)), unit)
    return min(even, round_up(length, unit) - unit)


def _smaller(spec: Spec, method: Method, window: Window) -> list[Window]:
    """The window with one axis cut. A block's rows are cut only if nothing else is left."""
    if window.batches > 1:
        return [window._replace(batches=ceil_div(window.batches, 2))]
    sweep = method.sweeps[0]
    cuts = []
    if window.rows > sweep.rows:
        cuts.append(window._replace(rows=_shorter(window.rows, spec.sizes["i"], sweep.rows)))
    if window.columns > (sweep.columns if method.prepares else method.longest_segment):
        columns = _shorter(window.columns, spec.sizes["j"], sweep.columns)
        cuts.append(window._replace(columns=columns))
    if not cuts and window.rows > 1 and not method.prepares:
        cuts.append(window._replace(rows=ceil_div(window.rows, 2)))
    return cuts


def arrange(spec: Spec, method: Method, slots: int) -> Arrangement:
    """The largest windows that fit the budget, or else those that need least."""
    budget = _DEFAULT_BUDGET if spec.max_memory is None else min(spec.max_memory, _DEFAULT_BUDGET)
    rows = round_up(spec.sizes["i"], TILE_ROWS if method.expansion else 1)
    window = Window(spec.sizes["g"], min(rows, MOST), min(spec.sizes["j"], MOST))
    launchable = []
    while True:
        for choice in (slots, None):
            found = lay_out(spec, method, window, choice)
            if max(map(found.problem.blocks, method.sweeps)) > MOST:
                continue
            if found.scratch_bytes <= budget:
                return found
            launchable.append(found)
        cuts = _smaller(spec, method, window)
        if not cuts:
            return min(launchable, key=lambda arrangement: arrangement.scratch_bytes)
        window = min(cuts, key=lambda cut: lay_out(spec, method, cut, None).scratch_bytes)
