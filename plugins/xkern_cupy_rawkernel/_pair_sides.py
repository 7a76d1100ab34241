"""`pair_gradient` from fused tiles: a pass over the pairs for each result that is read.

R comes with either side's moment. A Gaussian's weights for one vector also sum to KᵀG, which the
second side then gives in place of R.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from xkern.plugin import ITEMSIZE, Decline, FrozenMap, Layout, Plan, Spec
from xkern_cupy_rawkernel import _pair_plan, _pair_totals
from xkern_cupy_rawkernel._pair_specs import (
    BETA,
    GAMMA,
    PRODUCT,
    SIGMA,
    TOTALS,
    C,
    D,
    G,
    V,
    W,
    X,
    Y,
    unread_of,
    without_scores,
)
from xkern_cupy_rawkernel._patches import Operand
from xkern_cupy_rawkernel._rounding import round_up
from xkern_cupy_rawkernel._runtime import Gpu

_MIRROR = (Y, X, SIGMA, GAMMA, BETA, D, C, G, V, W)
# They follow the results.
_ROWS, _SQUARES = 4, 5
_MOST_BLOCKS = 2**31 - 1


class Pass(NamedTuple):
    spec: Spec
    side: int
    results: tuple[int, ...]
    """The places of its results among the gradient's, or `_ROWS` and `_SQUARES` in scratch."""


def dense(spec: Spec, *shape: int) -> Layout:
    strides = (math.prod(shape[at + 1 :]) * (length > 1) for at, length in enumerate(shape))
    return Layout(shape, tuple(strides), spec.working, 16)


def _seen_from(spec: Spec, side: int, **params: Any) -> Spec:
    spec = dataclasses.replace(without_scores(spec), params=FrozenMap(spec.params, **params))
    if side == X:
        return spec
    *operands, w = (spec.operands[at] for at in _MIRROR)
    sizes = FrozenMap(spec.sizes, i=spec.sizes["j"], j=spec.sizes["i"])
    return dataclasses.replace(
        spec, sizes=sizes, operands=(*operands, w and Operand(w).transposed().layout)
    )


def passes(spec: Spec) -> Iterator[Pass]:
    """In an order in which the first leaves what is summed for Q."""
    unread, g, d = unread_of(spec), spec.sizes["g"], spec.sizes["k"]
    squared = spec.params["per_feature"] and TOTALS not in unread
    sides = [x for x in (X, Y) if x not in unread] or [X] * (TOTALS not in unread and not squared)
    multiplies = len(spec.results) > PRODUCT

    def moment(side: int, places: tuple[int, int], **params: Any) -> Pass:
        count = spec.sizes["ij"[side]]
        layouts = dict(enumerate(spec.results))
        layouts |= {_ROWS: dense(spec, g, count), _SQUARES: dense(spec, g, count, d)}
        inner = dataclasses.replace(
            _seen_from(spec, side, **params),
            primitive="pair_moment",
            results=tuple(layouts[at] for at in places),
            result_axes=(("g", "i", "k"), ("g", "i")),
        )
        return Pass(inner, side, places)

    if squared:
        yield moment(X, (_SQUARES, _ROWS), power=2)
    for side in sides:
        one_gaussian = spec.params["profile"] == "gaussian" and spec.sizes["t"] == 1
        if multiplies and one_gaussian and side == Y and len(sides) == 2:
            multiplies = False
            yield moment(Y, (Y, PRODUCT), power=1, with_product=True)
        else:
            yield moment(side, (side, _ROWS), power=1)
    if multiplies:
        mirrored = _seen_from(spec, Y, log=False)
        inner = dataclasses.replace(
            mirrored,
            primitive="pair_matmul",
            operands=mirrored.operands[:G],
            operand_axes=spec.operand_axes[:G],
            results=spec.results[PRODUCT:],
            result_axes=(spec.operand_axes[G],),
        )
        yield Pass(inner, Y, (PRODUCT,))


def plan(spec: Spec, gpu: Gpu, multiply: Callable[[Spec], Plan | Decline]) -> Plan | Decline:
    """`multiply` plans a `pair_matmul`."""
    g, n, m, d = (spec.sizes[axis] for axis in "gijk")
    each, size = list(passes(spec)), ITEMSIZE[spec.working]
    if g * d > _MOST_BLOCKS:
        return Decline("it has more problems than a grid has blocks")
    squared = any(_SQUARES in x.results for x in each)
    rows_bytes = round_up(g * max(n, m) * size, 256)
    used = rows_bytes + round_up(squared * g * n * d * size, 256)
    plans = []
    for inner, _, places in each:
        inner = dataclasses.replace(
            inner, max_memory=spec.max_memory and max(spec.max_memory - used, 0)
        )
        found = multiply(inner) if places == (PRODUCT,) else _pair_plan.plan(inner)
        if isinstance(found, Decline):
            return Decline("its passes do not fit beside their sums")
        plans.append(found)

    written = {at for x in each for at in x.results}
    clear = _pair_totals.clearing(spec, gpu, [at for at in unread_of(spec) if at not in written])
    total = None
    if TOTALS not in unread_of(spec):
        shape = each[0].spec.sizes["i"], d if squared else 1
        total = _pair_totals.total(spec, gpu, TOTALS, *shape, spec.working)
    count = len(spec.operands)
    picks = [
        [*(range(count), _MIRROR)[side][: len(inner.operands)], *(count + at for at in places)]
        for inner, side, places in each
    ]

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        known = *(*addresses, 0)[: count + _ROWS], scratch, scratch + rows_bytes
        for at, (found, pick) in enumerate(zip(plans, picks, strict=True)):
            found.run([known[n] for n in pick], scratch + used, stream)
            if total and at == 0:
                total(stream, known[count + _ROWS + squared], known[count + TOTALS], 0, 0)
        clear(addresses[count:], stream)

    scratch_bytes = used + max((x.scratch_bytes for x in plans), default=0)
    description = f"{plans[0].description}, in {len(plans)} passes" if plans else "zeros"
    return Plan(run, scratch_bytes, description)
