"""Takes very many features in slices, whose packed points stay in the second-level cache.

Each slice is a `pair_matrix` of squared distances or dot products. They are added in float64, and
the primitive then runs with that sum as its given scores. Each slice has its share of s₀, so the
sum keeps the bound. The slices do not depend on the threads.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba.core import types

from xkern.plugin import ITEMSIZE, FrozenMap, Layout, Plan, Spec
from xkern_numba_cpu import _pair_across_plan, _pair_plan
from xkern_numba_cpu._jobs import Job
from xkern_numba_cpu._pair_call import GAMMA
from xkern_numba_cpu._pair_given import MOST_BYTES, given, matrices, plain_dots, raw_params
from xkern_numba_cpu._pair_sides import suits
from xkern_numba_cpu._queue import submit
from xkern_numba_cpu._rounding import ceil_div, equal_part, round_up
from xkern_numba_cpu._simd import (
    AVX512,
    convert,
    load,
    load_like,
    minimum,
    pointer,
    select,
    store,
    vectors,
)
from xkern_numba_cpu._tasks import Parameters, Task, task
from xkern_numba_cpu._trace import Variable, span, traced

# Of one point.
_SLICE_BYTES, LEAST_BYTES = 8 << 10, 24 << 10
# With a side this thin, packing the other is most of the work, so slices are shorter.
_THIN, _THIN_SLICE_BYTES, _THIN_LEAST_BYTES = 32, 1 << 10, 6 << 10
# With so few points on both sides, threads may share slices of about so many features.
_FEW, _SHORT = 512 if AVX512 else 320, 512
# With AVX-512 and more points than these, short slices of dot products repay their two more passes.
_SOME = 128
_PARTS_BYTES = 4 << 20
# A batch is launched once for each slice, which fewer pairs would not repay.
_FEWEST_PAIRS = 2**14
_ADDED = 2**14
"""The terms that a task adds."""

_Adding = Parameters(sums=int, parts=int, slices=int, is_first=int, pairs=int, added=int)


def plan(spec: Spec) -> Plan | None:
    """Plan `pair_matrix` or `pair_matmul` in slices, if they pay and fit."""
    return _in_slices(spec) if _pays(spec) else None


def go_across(spec: Spec) -> bool:
    """Whether slices pay, and each of them suits `_pair_across`."""
    return _pays(spec) and _suit_across(spec)


def _suit_across(spec: Spec) -> bool:
    return suits(_parts(spec, 1, spec.sizes["k"], None))


def _pays(spec: Spec) -> bool:
    """The sums may not take more memory than the points do."""
    g, n, m, d = (spec.sizes[axis] for axis in "gijk")
    size, least = ITEMSIZE[spec.working], _THIN_LEAST_BYTES if min(n, m) <= _THIN else LEAST_BYTES
    if AVX512 and g == 1 and _SOME < min(n, m) <= max(n, m) <= _FEW and _suit_across(spec):
        least = _THIN_LEAST_BYTES
    long = size * d >= least or _takes_short_slices(spec)
    if not long or (g > 1 and g * n * m < _FEWEST_PAIRS):
        return False
    return (8 + size) * g * n * m <= min(size * g * (n + m) * d, MOST_BYTES)


def _takes_short_slices(spec: Spec) -> bool:
    """Whether threads had better share features than rows, whose tiles would each read all of Y.

    That costs most if Y is transposed. With AVX-512, few rows also make unequal tiles.
    """
    g, n, m, d = (spec.sizes[axis] for axis in "gijk")
    if g > 1 or spec.params["form"] == "dot":
        return False
    transposed = all(z and abs(z.strides[1]) < abs(z.strides[2]) for z in spec.operands[:2])
    return (transposed or AVX512) and min(n, m) > _THIN and max(n, m) <= _FEW and d >= 2 * _SHORT


@functools.cache
def _adder(dtype: Any) -> Task:
    @traced
    def add(p: Any, index: Any, like: Any) -> None:
        first = index * p.added
        sums, parts = pointer(p.sums, types.float64) + first, pointer(p.parts, like) + first
        for at, rest in vectors(minimum(p.pairs - first, p.added), sums):
            total = Variable(select(p.is_first != 0, 0, load(sums, at, rest)))
            narrow = convert(total.value, parts)
            for n in span(0, p.slices):
                total.value += convert(load_like(narrow, parts, n * p.pairs + at, rest), sums)
            store(sums, at, total.value, rest)

    @task(_Adding)
    def add_parts(p: Any, index: int, thread: int) -> None:
        add(p, index, dtype)

    return add_parts


def _parts(spec: Spec, slices: int, length: int, budget: int | None) -> Spec:
    """Some slices of a single problem, or one slice of a batch."""
    count, dot = spec.sizes["g"] * slices, spec.params["form"] == "dot"

    def sliced(layout: Layout) -> Layout:
        batch, *rest = layout.strides
        strides = length * rest[-1] if slices > 1 else batch, *rest
        shape = count, *layout.shape[1:-1], length
        return Layout(shape, strides, layout.dtype, ITEMSIZE[layout.dtype])

    number = Layout((count,), (0,), "float64", 8) if dot else None
    return dataclasses.replace(
        spec,
        primitive="pair_matrix",
        sizes=FrozenMap(spec.sizes, g=count, k=length),
        operands=(*(z and sliced(z) for z in spec.operands[:GAMMA]), number, number),
        results=(matrices(count, spec, spec.working),),
        params=raw_params(spec, length / spec.sizes["k"]),
        max_memory=budget,
    )


def _in_slices(spec: Spec) -> Plan | None:
    """None if the sums and parts would take more than half of the budget."""
    g, n, m, d = (spec.sizes[axis] for axis in "gijk")
    pairs, size = g * n * m, ITEMSIZE[spec.working]
    most = _SLICE_BYTES if min(n, m) > _THIN or _suit_across(spec) else _THIN_SLICE_BYTES
    # The bound has room for the rounding of 2√d additions in float64.
    shortest = math.isqrt(d)
    most = max(most, size * shortest // 2)
    length = min(equal_part(d, ceil_div(d * size, most), 16), d)
    if _takes_short_slices(spec):
        # An even number of whole slices, which leave next to nothing for a launch of its own.
        length = d // (2 * round(d / (2 * max(_SHORT, shortest))))
    whole, rest = divmod(d, length)
    parts_at, budget = round_up(8 * pairs, 64), spec.max_memory
    room = _PARTS_BYTES if budget is None else min(_PARTS_BYTES, budget // 2 - parts_at - 256)
    together = min(max(room // (pairs * size), 1), whole) if g == 1 else 1
    # The first feature, the number of slices and their length.
    groups = [(x * length, min(together, whole - x), length) for x in range(0, whole, together)]
    groups += [(d - rest, 1, rest)] * bool(rest)
    used = round_up(parts_at + size * together * pairs, 256)
    if budget is not None and 2 * used > budget:
        return None
    budget = budget and budget - used
    specs = {x[1:]: _parts(spec, *x[1:], budget) for x in groups}
    offers = {key: _pair_across_plan.plan(z) or _pair_plan.plan(z) for key, z in specs.items()}
    plans = {key: x for key, x in offers.items() if isinstance(x, Plan)}
    last = given(spec, matrices(spec.sizes["g"], spec, "float64"), budget)
    if last is None or len(plans) < len(specs):
        return None
    steps = [z.strides[-1] * ITEMSIZE[z.dtype] if z else 0 for z in spec.operands[:GAMMA]]
    added = round_up(_ADDED // (together + 1), 16)
    adder, pack = _adder(getattr(np, spec.working)), _Adding.bind(pairs=pairs, added=added)
    numbers = plain_dots("float64") if spec.params["form"] == "dot" else (0, 0)

    def launch(addresses: Sequence[int], scratch: int, stream: int) -> None:
        sums, parts = scratch, scratch + parts_at
        for first, slices, features in groups:
            moved = (at + first * step for at, step in zip(addresses, steps, strict=False))
            plans[slices, features].run((*moved, *numbers, parts), scratch + used, stream)
            record = pack(sums, parts, slices, first == 0)
            submit(stream, Job(adder, ceil_div(pairs, added), record, spec.threads))
        last.run(addresses, sums, scratch + used, stream)

    description = f"{plans[groups[0][1:]].description}, in slices of {length} features"
    most_bytes = max(last.scratch_bytes, *(x.scratch_bytes for x in plans.values()))
    return Plan(launch, used + most_bytes, description)
