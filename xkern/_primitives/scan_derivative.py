"""The gradients of `scan` and `rrnn`, which are one fused pass each, and of those passes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from xkern._call import Call, Label, Labels, Primitive
from xkern._contract import Array
from xkern._derivatives import Backward, Labelled
from xkern._dispatch import least_budget
from xkern._dtypes import FLOATS, ITEMSIZE
from xkern._errors import BudgetError
from xkern._ops.shapes import cached_by_shape
from xkern._primitives.scan_composition import Formulas

Gradients = Sequence[Labelled | None]


def first_derivative(fused: Primitive, backward: Backward) -> Gradients:
    """Runs `fused`, which takes the operands, the states and the cotangents."""
    library, options = backward.library, backward.options
    # A compiler plans memory itself, and a streamed call's budget is not for the host.
    if options.max_memory is None or not library.mutable or options.device:
        return _fused(fused, backward)
    arrays = (x.array for x in (*backward.operands, *backward.cotangents) if x)
    if not all(map(library.concrete, arrays)):
        return _fused(fused, backward)
    try:
        return _within_budget(fused, backward)
    except BudgetError as error:
        share = error.least
    raise BudgetError(options.max_memory, fused.name, 2 * _least_share(fused, backward, share))


def _least_share(fused: Primitive, backward: Backward, share: int) -> int:
    """The least budget, from `share` up, under which every call of `_fused` runs.

    A composed pass learns its needs only as it runs, so this tries it on one sequence.
    """
    call, _ = _fused_call(fused, backward)
    arrays = _arrays(call, backward, backward.results[0])
    share = max(share, least_budget(call, arrays, backward.options))
    first = _part(backward, dict.fromkeys(_batch(call.results[0]), slice(1)))
    while True:
        try:
            _fused(fused, first._replace(options=first.options._replace(max_memory=share)))
        except BudgetError as error:
            if error.least > share:
                share = error.least
                continue
        return share


def _fused(fused: Primitive, backward: Backward) -> list[Labelled]:
    (call, labels), states = _fused_call(fused, backward), backward.results[0]
    if _needs_precise_states(backward.call):
        dtypes = (call.working,) * len(backward.results)
        states = backward.run(backward.call._replace(result_dtypes=dtypes), backward.operands)[0]
    gradients = backward.dispatch(call, _arrays(call, backward, states), backward.options)
    return list(map(Labelled, gradients, labels))


def _arrays(call: Call, backward: Backward, states: Labelled) -> list[Array | None]:
    pairs = zip((*backward.operands, states, *backward.cotangents), call.operands, strict=True)
    return [None if x is None or labels is None else x.array for x, labels in pairs]


def _fused_call(fused: Primitive, backward: Backward) -> tuple[Call, tuple[Labels, ...]]:
    """The call, and the labels of its results as gradients."""
    dtype = backward.library.dtype
    kinds = tuple([x and (x.array.shape, dtype(x.array)) for x in backward.operands])
    seeded = tuple([x is not None for x in backward.cotangents])
    return _describe(fused, backward.call, kinds, seeded, backward.needed[0])


@cached_by_shape
def _describe(
    fused: Primitive, call: Call, kinds: Sequence[Any], seeded: Sequence[bool], of_first: bool
) -> tuple[Call, tuple[Labels, ...]]:
    """`kinds` has each operand's shape and type. `of_first`: is the first's gradient wanted?"""
    sizes = call.label_sizes(kind and kind[0] for kind in kinds)
    varying = [
        [label for label, n in zip(labels, kind[0], strict=True) if n != 1] if labels else []
        for labels, kind in zip(call.operands, kinds, strict=True)
    ]
    operands, labels = list(call.operands), call.results[0]
    batch = _batch(labels)
    if call.primitive.name == "scan":
        # The kernel sums the gradient over time if the gate does not vary, or it is not wanted.
        named = ("s", sizes["t"] if of_first and "t" in varying[0] else 1)
        results = (_renamed(labels, "t", "s"), labels, batch)
        operands[1] = None if call.params["semiring"] == "real" else operands[1]
    else:
        named = ("q", sizes["q"])
        results = (_renamed(labels, "q", "k"), (*batch, "q"), batch)
    operands += [
        labels,
        *(x if given else None for x, given in zip(call.results, seeded, strict=True)),
    ]
    # A gradient that needs no more summing has its operand's type, so that it is rounded once.
    dtypes = tuple(
        kind[1] if kind and kind[1] in FLOATS and _is_final(axes, own, sizes) else call.working
        for kind, axes, own in zip(kinds, varying, results, strict=True)
    )
    described = Call(fused, tuple(operands), results, dtypes, call.working, call.params, (named,))
    return described, tuple(_renamed(labels, "s", "t") for labels in results)


def _is_final(varying: Sequence[Label], labels: Labels, sizes: Mapping[Label, int]) -> bool:
    return all(label in varying or label == "s" or sizes[label] == 1 for label in labels)


def _needs_precise_states(call: Call) -> bool:
    """Whether the rounding of the stored states would do more than round the gradient once more.

    Outside the real semiring, the states decide which way a gradient flows.
    """
    harmless = call.params["semiring"] == "real" and call.working == "float32"
    return not harmless and ITEMSIZE[call.result_dtypes[0]] < ITEMSIZE[call.working]


def _within_budget(fused: Primitive, backward: Backward) -> Gradients:
    """The gradients, a part of the batch at a time if the whole would exceed half the budget.

    The fused pass gives a shared operand one gradient for each sequence, to be summed.
    """
    (call, _), xp = _fused_call(fused, backward), backward.xp
    share = (backward.options.max_memory or 0) // 2
    sizes = backward.sizes() | dict(call.sizes)
    finals = [
        need and x is not None and _is_final(x.varying(), labels, sizes)
        for need, x, labels in zip(backward.needed, backward.operands, call.results, strict=True)
    ]
    states = backward.call.results if _needs_precise_states(backward.call) else ()
    itemsize = max(ITEMSIZE[dtype] for dtype in (call.working, *call.result_dtypes))

    def size(arrays: Iterable[Labels], lengths: Mapping[Label, int]) -> int:
        return itemsize * sum(math.prod(lengths[x] for x in labels) for labels in arrays)

    passing = [labels for labels, final in zip(call.results, finals, strict=True) if not final]
    whole = size([*passing, *states], sizes)
    tile, batch = dict(sizes), _batch(call.results[0])
    # Each piece is held once as it is computed, and once as it is summed.
    while whole > share and 2 * size([*call.results, *states], tile) > share:
        longest = max(batch, key=tile.__getitem__, default=None)
        if longest is None or tile[longest] == 1:
            least = min(whole, 2 * size([*call.results, *states], tile))
            raise BudgetError(share, fused.name, least)
        tile[longest] = -(-tile[longest] // 2)
    backward = backward._replace(options=backward.options._replace(max_memory=share))
    if whole <= share:
        return _fused(fused, backward)

    totals = [
        Labelled(xp.zeros_like(x.array, dtype=backward.library.native_dtype(dtype)), x.labels)
        if need and x
        else None
        for need, x, dtype in zip(
            backward.needed, backward.operands, call.result_dtypes, strict=True
        )
    ]
    for corner in itertools.product(*(range(0, sizes[x], tile[x]) for x in batch)):
        window = {x: slice(at, at + tile[x]) for x, at in zip(batch, corner, strict=True)}
        _add_part(fused, backward, totals, window)
    return totals


def _index(x: Labelled, window: Mapping[Label, slice]) -> tuple[Any, ...]:
    varying = x.varying()
    return (*(window.get(a, slice(None)) if a in varying else slice(None) for a in x.labels), ...)


def _part(backward: Backward, window: Mapping[Label, slice]) -> Backward:
    def cut(arrays: Gradients) -> list[Any]:
        return [x and Labelled(x.array[_index(x, window)], x.labels) for x in arrays]

    return backward._replace(
        operands=cut(backward.operands),
        results=cut(backward.results),
        cotangents=cut(backward.cotangents),
    )


def _add_part(
    fused: Primitive, backward: Backward, totals: Gradients, window: Mapping[Label, slice]
) -> None:
    part = _part(backward, window)
    for total, found in zip(totals, _fused(fused, part), strict=True):
        if total:
            axes = tuple(at for at, x in enumerate(found.labels) if x not in total.varying())
            if axes:
                found = Labelled(part.xp.sum(found.array, axis=axes, keepdims=True), found.labels)
            total.array[_index(total, window)] += part.align(found, total.labels)


def second_derivative(scan: Primitive, backward: Backward) -> Gradients:
    """The gradients of a fused backward pass, by differentiating its plain composition."""
    call, xp = backward.call, backward.xp
    primitive = call.primitive
    batch = _batch(call.results[0])
    operand_labels = [(*batch, *_own(axes)) for axes in primitive.operand_axes]
    arrays = [
        None if x is None else backward.align(x, labels)
        for x, labels in zip(backward.operands, operand_labels, strict=True)
    ]
    moving = [at for at, need in enumerate(backward.needed) if need]
    seeded = [at for at, seed in enumerate(backward.cotangents) if seed]
    formulas = Formulas(scan, backward.library, call.params, call.working, backward.options)
    sizes = backward.sizes()

    def gradients(*values: Array) -> list[Array]:
        given = dict(zip(moving, values, strict=True))
        whole = [
            None if x is None else xp.broadcast_to(given.get(at, x), tuple(map(sizes.get, labels)))
            for at, (x, labels) in enumerate(zip(arrays, operand_labels, strict=True))
        ]
        results = formulas.evaluate(primitive.name, whole)
        return [results[at] for at in seeded]

    results, pull = backward.library.vjp(gradients, *(arrays[at] for at in moving))
    seeds = []
    for at, result in zip(seeded, results, strict=True):
        cotangent = backward.cotangents[at]
        assert cotangent is not None
        seed = backward.align(cotangent, (*batch, *_own(primitive.result_axes[at])))
        seeds.append(xp.broadcast_to(xp.astype(seed, result.dtype, copy=False), result.shape))
    pulled = dict(zip(moving, pull(seeds), strict=True))
    return [
        Labelled(pulled[at], labels) if at in pulled else None
        for at, labels in enumerate(operand_labels)
    ]


def _batch(labels: Labels) -> Labels:
    return tuple(label for label in labels if isinstance(label, int))


def _own(axes: tuple[str, ...]) -> Labels:
    """A primitive's axes without the three parallel ones."""
    return axes[3:]


def _renamed(labels: Labels, old: str, new: str) -> Labels:
    return tuple(new if label == old else label for label in labels)
