"""Gives a solver's derivative rule one batch axis, whatever labels its call has."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from xkern._call import Labels
from xkern._contract import Array
from xkern._derivatives import Backward, Labelled
from xkern._transport.context import Context

Arrays = list[Array | None]
Rule = Callable[[Context, Arrays, Arrays, Arrays], Arrays]
"""From operands, results and cotangents with the primitive's axes, the operands' gradients.

A gradient has its operand's axes, and may have a batch axis where its operand has none.
"""


def flat_gradients(backward: Backward, rule: Rule, cost_arrays: int) -> list[Labelled | None]:
    """Apply `rule` to the whole batch at once if possible.

    It is applied to each value of eps or rho in turn, and to each cost in turn where a cost is
    shared by part of the batch, since flattening would copy that cost.
    """
    xp, sizes, primitive = backward.xp, backward.sizes(), backward.call.primitive
    batch = tuple(x for x in backward.results[0].labels if x not in primitive.roles)
    long = tuple(x for x in batch if sizes[x] != 1)
    looped: set[str | int] = set()
    for at, (x, axes) in enumerate(zip(backward.operands, primitive.operand_axes, strict=True)):
        own = {*x.varying()} & {*long} if x else set()
        if not axes or (at < cost_arrays and own != {*long}):
            looped |= own
    outer = tuple(x for x in long if x in looped)
    inner = tuple(x for x in long if x not in looped)

    def flat(x: Labelled | None, axes: Labels, position: tuple[int, ...]) -> Array | None:
        if x is None:
            return None
        array = backward.align(x, (*outer, *inner, *axes[1:]))
        index = [0 if array.shape[at] == 1 else place for at, place in enumerate(position)]
        array = array[(*index, ...)]
        tail = tuple(array.shape[len(inner) :])
        if not {*x.varying()} & {*inner}:
            return xp.reshape(array, (1, *tail) if axes else ())
        lengths = tuple(sizes[label] for label in inner)
        return xp.reshape(xp.broadcast_to(array, (*lengths, *tail)), (math.prod(lengths), *tail))

    def joined(parts: Sequence[Array | None], axes: Labels) -> Labelled | None:
        if (first := parts[0]) is None:
            return None
        labels = (*outer, *(inner if first.shape[0] != 1 else ()))
        whole = xp.stack(list(parts)) if outer else first
        shape = (*(sizes[label] for label in labels), *first.shape[1:])
        return Labelled(xp.reshape(whole, shape), (*labels, *axes[1:]))

    like, working = backward.results[0].array, backward.call.working
    context = Context(backward.library, like, working, backward.options, backward.dispatch)
    groups = (
        (backward.operands, primitive.operand_axes),
        (backward.results, primitive.result_axes),
        (backward.cotangents, primitive.result_axes),
    )
    found = []
    for position in itertools.product(*(range(sizes[label]) for label in outer)):
        operands, results, seeds = (
            [flat(x, own, position) for x, own in zip(*group, strict=True)] for group in groups
        )
        found.append(rule(context, operands, results, seeds))
    return list(map(joined, zip(*found, strict=True), primitive.operand_axes))


def added(first: Sequence[Array | None], second: Sequence[Array | None]) -> Arrays:
    """Gradients summed, where None stands for zero."""
    return [
        y if x is None else x if y is None else x + y for x, y in zip(first, second, strict=True)
    ]
