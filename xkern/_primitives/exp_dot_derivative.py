"""The gradients of `exp_dot`, which are `exp_dot` again.

Its operands form three sides, each an exponent and a weight: (A, U), (B, V) and (C, W), the last
of which has the result's axes. For the gradient of an operand, the cotangent joins W, the
operand's side becomes the result's, and the axis that this side lacks is the one summed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from xkern._call import Labels
from xkern._contract import FrozenMap
from xkern._derivatives import Backward, Labelled
from xkern._dtypes import ITEMSIZE

_RESULT_SIDE = 2


class _Side(NamedTuple):
    exponent: Labelled | None
    sign: int
    weight: Labelled | None

    def labels(self) -> Labels:
        first = self.exponent.varying() if self.exponent else ()
        return _union(first, self.weight.varying()) if self.weight else first


def _union(first: Labels, second: Labels) -> Labels:
    return first if first == second else tuple(dict.fromkeys(first + second))


@functools.cache
def _params(signs: tuple[int, int, int], sign: int) -> FrozenMap[object]:
    return FrozenMap[object](signs=signs, sign=sign, log=False, zero_masks=True)


def derivative(backward: Backward) -> list[Labelled | None]:
    call, operands, needed = backward.call, backward.operands, backward.needed
    (cotangent,) = backward.cotangents
    assert cotangent is not None
    signs = call.params["signs"]
    sides = [_Side(operands[at], signs[at], operands[at + 3]) for at in range(3)]
    gradients: list[Labelled | None] = [None] * 6

    outer = sides[_RESULT_SIDE]
    if call.params["log"] or needed[_RESULT_SIDE]:
        result = _precise_result(backward)
    if call.params["log"]:
        outer = _Side(_normalised(backward, outer, result), 1, cotangent)
    else:
        outer = outer._replace(weight=_product(backward, cotangent, outer.weight))

    # A product comes first, so that a GPU is busy while the host launches the small kernels.
    for at in (1, 2, 0, 3, 4, 5):
        if not (needed[at] and (operand := operands[at])):
            continue
        if at == _RESULT_SIDE:
            gradients[at] = _of_result_exponent(backward, result, cotangent)
        elif at == _RESULT_SIDE + 3:
            weighted = call._replace(result_dtypes=(_intermediate_type(backward),))
            (gradients[at],) = backward.run(weighted, [*operands[:5], cotangent])
        else:
            own, other = sides[at % 3], sides[1 - at % 3]
            sign = call.params["sign"] * (own.sign if at < 3 else 1)
            own = own if at < 3 else own._replace(weight=None)
            gradients[at] = _contract(backward, operand, own, [outer, other], sign)
    return gradients


def _intermediate_type(backward: Backward) -> str:
    return max(backward.call.working, backward.call.result_dtypes[0], key=ITEMSIZE.__getitem__)


def _precise_result(backward: Backward) -> Labelled:
    """The result, computed again if it was rounded to a type narrower than the working one."""
    dtypes = (_intermediate_type(backward),)
    if dtypes == backward.call.result_dtypes:
        return backward.results[0]
    return backward.run(backward.call._replace(result_dtypes=dtypes), backward.operands)[0]


def _of_result_exponent(backward: Backward, result: Labelled, cotangent: Labelled) -> Labelled:
    xp, params = backward.xp, backward.call.params
    value, seed = result.array, backward.cast(cotangent.array, _intermediate_type(backward))
    if params["log"]:
        gradient = xp.where(value == -math.inf, 0.0, seed)
    else:
        # A sum of masked terms has gradient 0 even under an infinite cotangent, as after a log.
        kept = value != 0
        # A second derivative also needs a finite cotangent where the sum is 0.
        if backward.library.intercepts([value, seed]):
            kept = kept | (xp.abs(seed) < math.inf)
        gradient = xp.where(kept, seed, 0.0) * value
    return Labelled(gradient if params["signs"][_RESULT_SIDE] > 0 else -gradient, result.labels)


def _normalised(backward: Backward, side: _Side, result: Labelled) -> Labelled:
    """`C − O`, which turns the log form's terms into their shares of the sum."""
    xp, value = backward.xp, result.array
    exponent = -xp.where(value == math.inf, math.nan, value)
    if side.exponent:
        own = backward.align(side.exponent, result.labels)
        exponent = exponent + side.sign * backward.cast(own, _intermediate_type(backward))
    return Labelled(xp.where(value == -math.inf, -math.inf, exponent), result.labels)


def _product(backward: Backward, cotangent: Labelled, weight: Labelled | None) -> Labelled:
    if weight is None:
        return cotangent
    dtype = _intermediate_type(backward)
    factor = backward.cast(backward.align(weight, cotangent.labels), dtype)
    return Labelled(backward.cast(cotangent.array, dtype) * factor, cotangent.labels)


def _contract(
    backward: Backward, operand: Labelled, own: _Side, others: Sequence[_Side], sign: int
) -> Labelled:
    """The terms summed over labels that `operand` and its side `own` lack."""
    first, second, third = others[0].labels(), others[1].labels(), own.labels()
    kept = _union(operand.varying(), third)
    present = _union(first + second, third)
    absent = tuple(label for label in present if label not in kept)
    parts = [x for side in others for x in (side.exponent, side.weight)]

    def memory(summed: Labels) -> int:
        """Elements of the partial sums, and of the copies that flattening may make."""
        sizes = backward.sizes()
        arrays = [{*present} - {*summed}]
        if len(summed) > 1:
            arrays += [{*x.varying(), *summed} for x in parts if x and {*x.varying()} & {*summed}]
        return sum(math.prod([sizes[x] for x in present if x in labels]) for labels in arrays)

    # Labels that are not summed here are summed afterwards, by the library.
    summed = absent
    if len(absent) > 1:
        shared = tuple(label for label in absent if label in first and label in second)
        choices = [absent, shared or absent, *((label,) for label in shared or absent)]
        summed = min(dict.fromkeys(choices), key=memory)
    if len(summed) > 1:
        parts = [x and _flattened(backward, x, summed) for x in parts]
    labels = tuple(x for x in kept + absent if x in present and x not in summed)
    final = {*labels} <= {*operand.varying()}
    dtype = backward.library.dtype(operand.array) if final else _intermediate_type(backward)
    signs = (others[0].sign, others[1].sign, own.sign)
    call = backward.call._replace(
        results=(labels,), result_dtypes=(dtype,), params=_params(signs, sign)
    )
    return backward.run(call, [*parts[::2], own.exponent, *parts[1::2], own.weight])[0]


def _flattened(backward: Backward, x: Labelled, summed: Labels) -> Labelled:
    """`x` with the labels `summed` made into one axis, as a call can reduce only one."""
    if not {*x.varying()} & {*summed}:
        return x
    xp, sizes = backward.xp, backward.sizes()
    rest = tuple(label for label in x.varying() if label not in summed)
    shape = tuple(sizes[label] for label in summed + rest)
    array = xp.broadcast_to(backward.align(x, summed + rest), shape)
    flat = (math.prod(shape[: len(summed)]), *shape[len(summed) :])
    return Labelled(xp.reshape(array, flat), (backward.call.fresh_label(), *rest))
