"""A plain kernel `exp((least − C) / eps)` in panels, and its products with lines of numbers.

A panel has the entries of two vectors of outputs, or of one at the end, for every input. A product
is bound by its multiply-adds from four lines on, and by reading the panels below that.

Entries and inputs below the smallest normal number are dropped, so a sum is right only if it is
at least `least_sum`. Sums start from that smallest number, and so are never subnormal and slow.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from numba.core import types

from xkern_numba_cpu._access import row
from xkern_numba_cpu._math import (
    LN2,
    exp_nonpositive,
    exp_split,
    format_of,
    log,
    polynomial,
    power_of_two,
)
from xkern_numba_cpu._simd import (
    address_of,
    any_lane,
    convert,
    fma,
    lanes,
    load,
    load_like,
    maximum,
    minimum,
    padded,
    reduce_max,
    reduce_sum,
    reinterpret,
    select,
    splat,
    stack,
    store,
    vectors,
)
from xkern_numba_cpu._trace import Variable, cast, either, element, outlined, span, when
from xkern_numba_cpu._transposes import transpose

CHUNK_VECTORS = 3
"""So many vectors of lines are packed at a time."""
BUILD_COLUMNS = 256
RUN = 128
"""The most terms that are added in the working type."""
_HEADROOM = {32: 52, 64: 480}
"""Products of logarithms multiply entries and inputs by 2 to this power, so fewer are dropped."""


class Factor(NamedTuple):
    """The kernel, or its transpose."""

    outputs: Any
    inputs: Any
    entries: Any
    exponents: Any
    """Laid out like the entries; the same address if they are not kept."""
    ranges: Any
    """For each panel, the first input that has an entry above 0, and one past the last."""

    def panels(self) -> Any:
        return (self.outputs + (2 * lanes(self.entries) - 1)) // (2 * lanes(self.entries))

    def place(self, output: Any) -> tuple[Any, Any]:
        """Where the vector from `output` on lies for input 0, and the step to the next input."""
        size = lanes(self.entries)
        start = output & -(2 * size)
        pitch = select(self.outputs - start > size, cast(2 * size, types.int64), size)
        return start * padded(self.inputs, self.entries) + (output - start), pitch


class Lines(NamedTuple):
    """Element k of line r is `start[r * stride + k * step]`."""

    start: Any
    stride: Any
    step: Any
    count: Any


def least_sum(mean: Any, terms: Any, like: Any) -> Any:
    """The sum of so many terms, whose inputs have at most that mean, which no dropping can harm."""
    form = format_of(like)
    return (mean + 2) * (cast(terms, element(like)) * (8 * form.tiny / form.eps))


def store_input(inputs: Any, at: Any, product: Any) -> Any:
    """Store a vector of inputs without those that are dropped, and return it whole."""
    store(inputs, at, select(product < format_of(product).tiny, 0, product))
    return product


def raised_exp(x: Any, power: Any) -> Any:
    """`exp(x)·2^power` for x ≤ 0, or 0 where that is not a normal number."""
    lowest = format_of(x).lowest + 0.5 - power * LN2
    mantissa, n = exp_split(maximum(lowest, x))
    return select(x < lowest, 0, mantissa * power_of_two(n + power))


def log_of_scaling(x: Any) -> Any:
    """A faster `log`, for positive normal numbers below half of the largest."""
    form = format_of(x)
    one, field = (k << form.fraction_bits for k in (form.bias, 2 * form.bias + 1))
    bits, carry = reinterpret(x, form.integer), int((2 - math.sqrt(2)) * 2**form.fraction_bits)
    exponent = (bits + carry) & field
    f = reinterpret(bits - exponent + one, x) - 1
    whole = reinterpret(splat(2.0**form.fraction_bits, x), form.integer)
    n = reinterpret(exponent >> form.fraction_bits | whole, x) - (
        2.0**form.fraction_bits + form.bias
    )
    s = f / (f + 2)
    series = polynomial(s * s, [2 / (2 * k + 3) for k in range(form.log_terms)])
    return fma(n, form.ln2[0], fma(s, fma(s * s, series, -f), fma(n, form.ln2[1], f)))


@outlined
def build(
    along: Factor, across: Factor, cost: Any, shift: Any, first: Any, stop: Any, spare: Any
) -> None:
    """Fill both factors, for the panels of `across` from `first` to before `stop`.

    `cost` is its address, its type's code, and its strides along the outputs of each factor.
    `shift` is the least cost and `1 / eps`. Outputs beyond the last get entries of 1.
    """
    (address, code, step, stride), (least, slope), size = cost, shift, lanes(spare)
    keeps = address_of(along.exponents) != address_of(along.entries)
    power = select(keeps, cast(_HEADROOM[element(spare).bitwidth], element(spare)), 0)
    for block in span(first * (2 * size), minimum(stop * (2 * size), across.outputs), size):
        for start in span(0, along.outputs, BUILD_COLUMNS):
            count = minimum(along.outputs - start, BUILD_COLUMNS)
            for line in span(block, block + size):
                real = select(line < across.outputs, count, 0)
                costs = row(address, code, line * stride + start * step, step, real, spare)
                for at in span(0, count, size):
                    x = Variable(splat(least, spare))
                    with either(at + size <= real, likely=True) as (whole, part):
                        with whole:
                            x.value = load(costs, at)
                        with part:
                            x.value = load(costs, at, real - at, least)
                    exponent, (base, pitch) = (least - x.value) * slope, along.place(start + at)
                    store(along.entries, base + line * pitch, raised_exp(exponent, power))
                    with when(keeps):
                        store(along.exponents, base + line * pitch, exponent)
            for kept in span(0, 1 + cast(keeps, types.int64)):
                source, target = (
                    select(kept == 0, x.entries, x.exponents) for x in (along, across)
                )
                other, other_pitch = across.place(block)
                for at in span(start, start + count, size):
                    base, pitch = along.place(at)
                    tile = [load(source, base + (block + r) * pitch) for r in range(size)]
                    for r, column in enumerate(transpose(tuple(tile))):
                        store(target, other + (at + r) * other_pitch, column)


@outlined
def trim(factor: Factor) -> None:
    """Set the ranges."""
    size = lanes(factor.entries)
    for panel in span(0, factor.panels()):
        base, pitch = factor.place(panel * (2 * size))
        zeros: list[Any] = []
        for backwards in (False, True):
            stop = Variable(factor.inputs - (zeros[0] if backwards else 0))
            for k in span(0, stop):
                at = base + (factor.inputs - 1 - k if backwards else k) * pitch
                both = load(factor.entries, at) + load(factor.entries, at + pitch - size)
                stop.value = select(any_lane(both != 0), k, stop.value)
            zeros.append(stop.value)
        factor.ranges[2 * panel], factor.ranges[2 * panel + 1] = zeros[0], factor.inputs - zeros[1]


def are_equal(first: Factor, second: Factor) -> Any:
    """Whether they have the same entries."""
    area = padded(first.outputs, first.entries) * padded(first.inputs, first.entries)
    stop = Variable(select(first.outputs == second.outputs, area, 0))
    for at in span(0, stop, lanes(first.entries)):
        differ = any_lane(load(first.entries, at) != load(second.entries, at))
        stop.value = select(differ, 0, stop.value)
    return stop.value > 0


def _run(panel: Any, sources: Any, step: Any, bounds: Any, width: int, chains: int) -> list[Any]:
    """The sums over a range of inputs, for each source and each of `width` vectors."""
    size, (start, stop), seed = lanes(panel), bounds, splat(format_of(panel).tiny, panel)
    sums = [[Variable(seed) for _ in range(len(sources) * width)] for _ in range(chains)]

    def add(k: Any, chain: list[Variable]) -> None:
        entries = [load(panel, k * (width * size) + part * size) for part in range(width)]
        for r, source in enumerate(sources):
            x = splat(source[k * step], panel)
            for total, entry in zip(chain[r * width :], entries, strict=False):
                total.value = fma(entry, x, total.value)

    whole = start + ((stop - start) & -chains)
    for k in span(start, whole, chains):
        for ahead, chain in enumerate(sums):
            add(k + ahead, chain)
    if chains > 1:
        for k in span(whole, stop):
            add(k, sums[0])
    return [sum((x.value for x in rest), one.value) for one, *rest in zip(*sums, strict=True)]


def _tile(
    panel: Any, bounds: Any, lines: Lines, target: Lines, rows: list[Any], width: int, room: Any
) -> None:
    """Runs of inputs are added in float64."""
    size, (low, high), chains = lanes(panel), bounds, 4 if len(rows) == 1 else 1
    sources = [lines.start + r * lines.stride for r in rows]
    sums = [Variable(splat(0, panel)) for _ in range(len(rows) * width)]
    with either(high - low <= RUN * chains) as (short, long):
        with short:
            found = _run(panel, sources, lines.step, bounds, width, chains)
            for total, x in zip(sums, found, strict=True):
                total.value = x
        with long:
            totals = stack(len(sums) * size, types.float64)
            wide = convert(splat(0, panel), types.float64)
            for at in span(0, len(sums)):
                store(totals, at * size, wide)
            for start in span(low, high, RUN * chains):
                run = start, minimum(start + RUN * chains, high)
                for at, x in enumerate(_run(panel, sources, lines.step, run, width, chains)):
                    store(totals, at * size, load_like(wide, totals, at * size) + x)
            for at, total in enumerate(sums):
                total.value = load_like(wide, totals, at * size)
    last = room - (width - 1) * size
    with either(last >= size) as cases:
        for case, count in zip(cases, (None, last), strict=True):
            with case:
                for at, total in enumerate(sums):
                    r, part = divmod(at, width)
                    index = rows[r] * target.stride + part * size
                    store(target.start, index, total.value, count if part == width - 1 else None)


@outlined
def multiply(factor: Factor, lines: Lines, target: Lines, first: Any, stop: Any, lone: Any) -> None:
    """The products with those panels. A line's sums do not depend on the others, unless `lone`,
    which needs one line. The target's lines are contiguous, with room for `stride` outputs."""
    size, rest = lanes(factor.entries), (lines.count + 5) % 6 + 1
    # The last seven or eight lines are two fours.
    in_fours = select(rest > 4, 0, select((rest <= 2) & (lines.count > 6), rest + 6, rest))
    in_sixes = lines.count - in_fours
    for at in span(first, stop):
        start, bounds = at * (2 * size), (factor.ranges[2 * at], factor.ranges[2 * at + 1])
        base, pitch = factor.place(start)
        shared = factor.entries + base, bounds, lines, target._replace(start=target.start + start)
        room = target.stride - start
        with either(pitch > size) as widths:
            for case, width in zip(widths, (2, 1), strict=True):
                with case, either(lone) as (one, several):
                    with one:
                        _tile(*shared, [0], width, room)
                    with several:
                        for height, low, high in (6, 0, in_sixes), (4, in_sixes, lines.count):
                            for line in span(low, high, height):
                                rows = [minimum(line + r, lines.count - 1) for r in range(height)]
                                _tile(*shared, rows, width, room)


def pack(lines: Lines, inputs: Any, target: Any) -> Lines:
    """A compact copy of a chunk of adjacent lines. It reads beyond the last of them."""
    size = lanes(target)
    for k in span(0, inputs):
        for at in range(0, CHUNK_VECTORS * size, size):
            store(target, k * (CHUNK_VECTORS * size) + at, load(lines.start, k * lines.step + at))
    return lines._replace(start=target, step=cast(CHUNK_VECTORS * size, types.int64))


def _exponentials(lines: Lines, inputs: Any, shifts: Any, target: Any) -> Lines:
    """Those of a chunk of lines less their largest, which go to `shifts`."""
    size, pitch, adjacent = lanes(target), padded(inputs, target), lines.step != 1
    power = _HEADROOM[element(target).bitwidth]
    with either(adjacent) as (across, along):
        with across:
            for at in span(0, lines.count, size):
                peak = Variable(splat(-math.inf, target))
                for k in span(0, inputs):
                    x = load(lines.start, k * lines.step + at)
                    store(target, k * (CHUNK_VECTORS * size) + at, x)
                    peak.value = maximum(x, peak.value)
                store(shifts, at, peak.value)
                shift = select(peak.value == -math.inf, 0, peak.value)
                for index in span(at, inputs * (CHUNK_VECTORS * size), CHUNK_VECTORS * size):
                    store(target, index, raised_exp(load(target, index) - shift, power))
        with along:
            for r in span(0, lines.count):
                line, peak = lines.start + r * lines.stride, Variable(splat(-math.inf, target))
                for at, count in vectors(inputs, target):
                    peak.value = maximum(load(line, at, count, -math.inf), peak.value)
                shifts[r] = reduce_max(peak.value)
                shift = select(shifts[r] == -math.inf, 0, shifts[r])
                for at, count in vectors(inputs, target):
                    x = load(line, at, count, -math.inf)
                    store(target, r * pitch + at, raised_exp(x - shift, power))
    step = select(adjacent, cast(CHUNK_VECTORS * size, types.int64), 1)
    return Lines(target, select(adjacent, 1, pitch), step, lines.count)


def _log_sum(factor: Factor, output: Any, line: Any) -> Any:
    """A vector of outputs, term by term."""
    (base, pitch), least = factor.place(output), math.log(format_of(line).eps / 8)

    def term(k: Any) -> Any:
        return load(factor.exponents, base + k * pitch) + line[k]

    peaks = [Variable(splat(-math.inf, line)) for _ in range(2)]
    for k in span(0, factor.inputs, 2):
        for peak, at in zip(peaks, (k, minimum(k + 1, factor.inputs - 1)), strict=True):
            peak.value = maximum(term(at), peak.value)
    peak = maximum(peaks[0].value, peaks[1].value)
    shift = select(peak == -math.inf, 0, peak)
    total = Variable(convert(splat(0, line), types.float64))
    cut = least - log(cast(factor.inputs, element(line)))
    for start in span(0, factor.inputs, RUN):
        run = Variable(splat(0, line))
        for k in span(start, minimum(start + RUN, factor.inputs)):
            x = term(k) - shift
            with when(any_lane(x > cut)):
                run.value += exp_nonpositive(x)
        total.value += run.value
    return log(convert(total.value, line)) + shift


def log_sum_of_line(line: Any, length: Any, shift: Any, exponents: Any, spare: Any) -> Any:
    """`log Σ exp(exponents + (least − C) / eps)` along one line of a cost where it lies.

    `line` is the cost's address, its type's code, the first index and the step. `shift` is the
    least cost and `1 / eps`.
    """
    (address, code, first, step), (least, slope) = line, shift
    peak, total = Variable(cast(-math.inf, element(spare))), Variable(cast(0, types.float64))
    for start in span(0, length, BUILD_COLUMNS):
        size, high = minimum(length - start, BUILD_COLUMNS), Variable(splat(peak.value, spare))
        costs, run = (
            row(address, code, first + start * step, step, size, spare),
            Variable(splat(0, spare)),
        )
        for at in span(0, size, lanes(spare)):
            x = (least - load(costs, at, size - at, math.inf)) * slope + load(exponents, start + at)
            high.value = maximum(x, high.value)
            store(spare, at, x)
        top = reduce_max(high.value)
        with when(top > -math.inf):
            for at in span(0, size, lanes(spare)):
                run.value += exp_nonpositive(load(spare, at) - top)
            total.value = total.value * exp_nonpositive(peak.value - top) + reduce_sum(run.value)
            peak.value = top
    return log(total.value) + peak.value


@outlined
def log_multiply(
    factor: Factor, lines: Lines, target: Lines, first: Any, stop: Any, lone: Any, spare: Any
) -> None:
    """`multiply` on logarithms, for one chunk of lines. It redoes the sums that are too small."""
    size, pitch = lanes(spare), padded(factor.outputs, spare)
    shifts = stack(CHUNK_VECTORS * size, spare)
    sums = spare + CHUNK_VECTORS * size * padded(factor.inputs, spare)
    shifted = _exponentials(lines, factor.inputs, shifts, spare)
    multiply(factor, shifted, target._replace(start=sums, stride=pitch), first, stop, lone)
    power = _HEADROOM[element(spare).bitwidth]
    least = least_sum(2.0 ** (power + 1), factor.inputs, spare)
    for r in span(0, lines.count):
        copied = Variable(cast(0, types.int64))
        for at in span(first * (2 * size), minimum(stop * (2 * size), factor.outputs), size):
            total, index = load(sums, r * pitch + at), r * target.stride + at
            # The power is taken out before the logarithm where it can be, which is more exact.
            unit = select(total > 1, splat(2.0**-power, total), 1)
            rest = select(total > 1, shifts[r], shifts[r] - power * LN2)
            result = Variable(log(maximum(least, total) * 2.0**-power * unit) + rest)
            doubtful = any_lane((total < least) | (total == math.inf))
            with when(doubtful & (shifts[r] > -math.inf), likely=False):
                # The exponentials have served, and a line is best read from a copy in their place.
                for k in span(copied.value, factor.inputs):
                    spare[k] = lines.start[r * lines.stride + k * lines.step]
                copied.value = factor.inputs
                result.value = _log_sum(factor, at, spare)
            with either(at + size <= factor.outputs) as (whole, part):
                with whole:
                    store(target.start, index, result.value)
                with part:
                    store(target.start, index, result.value, factor.outputs - at)
