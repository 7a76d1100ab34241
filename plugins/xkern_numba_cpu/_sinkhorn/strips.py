"""The kernel `exp(−C/eps)` of one side, kept across iterations, and products with it.

The other side's reference potentials and weights are absorbed into the kernel, and each output is
divided by its largest term, whose logarithm is its `peak`. Since scalings stay within `SCALINGS`
of 1, no sum can underflow, and terms below a fixed share can be dropped whatever eps is. Exponents
are formed in float64, so a constant in the costs loses nothing.

Outputs lie in strips of two vectors. A strip's panel has one row for each input that matters to
any of its outputs, and so shrinks with eps if neighbouring points have neighbouring indices. A
product reads each panel once, and is bound by that. Strips that find no room are built anew for
each product.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from numba.core import types

from xkern_numba_cpu._access import CODES, read
from xkern_numba_cpu._math import exp_nonpositive, format_of, log
from xkern_numba_cpu._simd import (
    all_lanes,
    convert,
    fma,
    lanes,
    load,
    load_like,
    maximum,
    minimum,
    pointer,
    select,
    splat,
    stack,
    store,
)
from xkern_numba_cpu._sinkhorn.state import STRIP_VECTORS, Side, Solver, result_of
from xkern_numba_cpu._trace import Variable, cast, either, outlined, span, when

SCALINGS = {32: 2.0**24, 64: 2.0**40}
"""How far a scaling may be from 1, by the width of the working type."""
_CHAINS = 4
_RUN = 256


def strip_width(dtype: Any) -> int:
    return STRIP_VECTORS * lanes(dtype)


def _parts(dtype: Any) -> range:
    return range(0, strip_width(dtype), lanes(dtype))


def _gather(solver: Solver, inputs: Side, offsets: Any, target: Any) -> None:
    """The costs from the outputs at `offsets` to every live input, in the working type."""
    dtype, width = solver.dtype, strip_width(solver.dtype)
    cost, code, starts = solver.cost, solver.code, inputs.offset
    places = [offsets[lane] for lane in range(width)]
    adjacent = places[1] == places[0] + 1
    for lane in range(2, width):
        adjacent &= places[lane] == places[0] + lane

    def rows() -> Iterator[tuple[Any, Any]]:
        for j in span(0, inputs.live):
            yield pointer(cost, dtype) + starts[j], target + j * width

    with either(code == CODES[dtype.name]) as (direct, converted):
        with direct, either(adjacent) as (whole, scattered):
            with whole:
                for source, row in rows():
                    for part in _parts(dtype):
                        store(row, part, load(source, places[0] + part))
            with scattered:
                for source, row in rows():
                    for lane, place in enumerate(places):
                        row[lane] = source[place]
        with converted:
            for j in span(0, inputs.live):
                for lane in span(0, width):
                    target[j * width + lane] = read(cost, code, starts[j] + offsets[lane], target)


@outlined
def _build(
    workspace: Any, at: Any, offsets: Any, spare: Any, panel: Any, listed: Any, outcome: Any
) -> None:
    """Fill `panel`, which may be `spare`, and `listed`. `outcome` points to the peaks and count."""
    dtype = panel.type.dtype
    solver, inputs, (peaks, count) = Solver(workspace, dtype), Side(at, dtype), outcome
    width, wide, slope = strip_width(dtype), inputs.wide, -1 / solver.eps
    reference, log_weight, live = inputs.reference, inputs.log_weight, inputs.live
    _gather(solver, inputs, offsets, spare)

    def exponents(j: Any, base: Any) -> list[Any]:
        return [fma(load_like(wide, spare, j * width + at), slope, base) for at in _parts(dtype)]

    # An infinite potential meets a live output only through an infinite cost. The NaN that they
    # make is passed over here, and avoided below.
    largest = [Variable(splat(-math.inf, wide)) for _ in _parts(dtype)]
    for j in span(0, live):
        for peak, x in zip(largest, exponents(j, reference[j] + log_weight[j]), strict=True):
            peak.value = maximum(x, peak.value)
    for part, peak in zip(_parts(dtype), largest, strict=True):
        store(peaks, part, peak.value)

    shifts = [select(peak.value == -math.inf, 0, peak.value) for peak in largest]
    # All the terms that are dropped make up less than ε/8 of a sum.
    share = format_of(dtype).eps / 8 / SCALINGS[dtype.bitwidth] ** 2
    least, kept = log(share / cast(live, types.float64)), Variable(cast(0, types.int64))
    for j in span(0, live):
        base = select(reference[j] == math.inf, -math.inf, reference[j] + log_weight[j])
        pairs = zip(exponents(j, base), shifts, strict=True)
        terms = [convert(x - shift, dtype) for x, shift in pairs]
        dropped = [x < least for x in terms]
        with when(~all_lanes(dropped[0] & dropped[1])):
            for part, x, small in zip(_parts(dtype), terms, dropped, strict=True):
                store(panel, kept.value * width + part, select(small, 0, exp_nonpositive(x)))
            listed[kept.value] = j
            kept.value += 1
    count[0] = kept.value


def _multiply(panel: Any, listed: Any, count: Any, scaling: Any, sums: Any) -> None:
    """No accumulator takes more than `_RUN / _CHAINS` terms, and runs are added in float64."""
    dtype = panel.type.dtype
    width, zero = strip_width(dtype), splat(0, dtype)
    totals = [Variable(convert(zero, types.float64)) for _ in _parts(dtype)]
    for start in span(0, count, _RUN):
        stop = minimum(start + _RUN, count)
        chains = [[Variable(zero) for _ in totals] for _ in range(_CHAINS)]

        def add(row: Any, chain: list[Variable]) -> None:
            factor = scaling[listed[row]]
            for part, total in zip(_parts(dtype), chain, strict=True):
                total.value = fma(load(panel, row * width + part), factor, total.value)

        whole = stop & -_CHAINS
        for row in span(start, whole, _CHAINS):
            for ahead, chain in enumerate(chains):
                add(row + ahead, chain)
        for row in span(whole, stop):
            add(row, chains[0])
        for total, (w, x, y, z) in zip(totals, zip(*chains, strict=True), strict=True):
            total.value += convert((w.value + x.value) + (y.value + z.value), types.float64)
    for part, total in zip(_parts(dtype), totals, strict=True):
        store(sums, part, total.value)


def _spare_list(inputs: Side, spare: Any) -> Any:
    return pointer(spare + inputs.live * strip_width(inputs.dtype), types.int32)


@outlined
def sum_strips(workspace: Any, at: Any, spare: Any, first: Any, stop: Any) -> None:
    """The `sums` of those strips of a side that lie from `first` to before `stop`."""
    side = Side(at, spare.type.dtype)
    inputs, width = side.other, strip_width(side.dtype)
    live = inputs.live
    for strip in span(first, stop):
        kept, start = (strip + 1) * live <= side.rows, strip * width
        panel = select(kept, side.panels + start * live, spare)
        listed = select(kept, side.inputs + strip * live, _spare_list(inputs, spare))
        with when((side.stale != 0) | ~kept, likely=False):
            outcome = side.peak + start, side.counts + strip
            _build(workspace, inputs.address, side.offset + start, spare, panel, listed, outcome)
        _multiply(panel, listed, side.counts[strip], inputs.scaling, side.sums + start)


@outlined
def write_empty(workspace: Any, at: Any, spare: Any) -> None:
    """Write the potentials of a side's zero weights, on which nothing else depends."""
    dtype = spare.type.dtype
    side, width = Side(at, dtype), strip_width(dtype)
    inputs, listed = side.other, _spare_list(side.other, spare)
    offsets, count = stack(width, types.int64), stack(1, types.int64)
    peaks, sums = stack(width, types.float64), stack(width, types.float64)
    empty, indices = side.length - side.live, side.index + (side.live + 2 * width)
    for start in span(0, empty, width):
        for lane in span(0, width):
            offsets[lane] = indices[minimum(start + lane, empty - 1)] * side.stride
        _build(workspace, inputs.address, offsets, spare, spare, listed, (peaks, count))
        _multiply(spare, listed, count[0], inputs.scaling, sums)
        for lane in span(0, width, lanes(peaks)):
            peak = load(peaks, lane)
            total = select(peak == math.inf, peak, peak + log(load(sums, lane)))
            store(sums, lane, total * (-side.tau * Solver(workspace, dtype).eps))
        for lane in span(0, minimum(width, empty - start)):
            result_of(side)[indices[start + lane] * side.result_stride] = sums[lane]
