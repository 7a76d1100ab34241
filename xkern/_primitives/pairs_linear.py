"""The gradients of a linear matrix's points, each of which is another such matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xkern._call import Call, Labels
from xkern._contract import FrozenMap
from xkern._derivatives import Backward, Labelled

_X, _Y, _SIGMA, _GAMMA, _BETA, _C = range(6)


def applies(backward: Backward) -> bool:
    """A matrix cannot be cut along its features, so a moment serves budgets and streaming."""
    call, options = backward.call, backward.options
    linear = (call.params["profile"], call.params["degree"]) == ("polynomial", 1)
    only_points = not any(backward.needed[_SIGMA:]) and call.operands[_C:] == (None, None)
    return linear and only_points and options.max_memory is None and not options.device


def derivative(backward: Backward) -> Sequence[Labelled | None]:
    call, operands, (cotangent,) = backward.call, backward.operands, backward.cotangents
    assert cotangent
    zero = backward.library.full((), 0.0, call.working, cotangent.array)

    def gradient(at: int) -> Labelled:
        own, other, gamma = operands[at], operands[_X + _Y - at], operands[_GAMMA]
        assert own and other and gamma
        # What is still to be summed over a batch must not be rounded.
        whole = set(cotangent.varying()) - {"ji"[at]} <= set(own.varying())
        dtype = backward.library.dtype(own.array) if whole else call.working
        inner, labels = _product(call, at, dtype)
        arrays = cotangent.array, other.array, None, gamma.array, zero, None, None
        return Labelled(backward.dispatch(inner, arrays, backward.options)[0], labels)

    return [gradient(at) if need else None for at, need in enumerate(backward.needed)]


def _product(call: Call, at: int, dtype: str) -> tuple[Call, Labels]:
    """The call that gives a side's gradient, and that gradient's labels.

    It multiplies the cotangent by the other side, whose points are its features.
    """
    kept, summed = "ij" if at == _X else "ji"
    names: dict[Any, Any] = {kept: "i", summed: "k", "k": "j"}
    left, right = (
        tuple(names.get(label, label) for label in labels or ())
        for labels in (call.results[0], call.operands[_X + _Y - at])
    )
    batch = tuple(label for label in call.results[0] if label not in names)
    inner = call._replace(
        operands=(left, right, None, call.operands[_GAMMA], (), None, None),
        results=((*batch, "i", "j"),),
        result_dtypes=(dtype,),
        params=FrozenMap(call.params, symmetric=False),
    )
    return inner, (*batch, kept, "k")
