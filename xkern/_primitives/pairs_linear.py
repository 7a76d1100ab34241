"""The gradients of a linear matrix's points, each of which is another such matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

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
    zero = Labelled(backward.library.constant(0.0, cotangent.array, call.working), ())

    def gradient(at: int) -> Labelled:
        """The cotangent times the other side, whose points are the features of that product."""
        own, other = operands[at], operands[_X + _Y - at]
        assert own and other
        kept, summed = "ij" if at == _X else "ji"
        names: dict[Any, Any] = {kept: "i", summed: "k", "k": "j"}
        left, right = (
            Labelled(x.array, tuple(names.get(label, label) for label in x.labels))
            for x in (cotangent, other)
        )
        batch = tuple(label for label in cotangent.labels if label not in names)
        # What is still to be summed over a batch must not be rounded.
        whole = set(cotangent.varying()) - {summed} <= set(own.varying())
        inner = call._replace(
            results=((*batch, "i", "j"),),
            result_dtypes=(backward.library.dtype(own.array) if whole else call.working,),
            params=FrozenMap(call.params, symmetric=False),
        )
        (found,) = backward.run(inner, [left, right, None, operands[_GAMMA], zero, None, None])
        return Labelled(found.array, (*batch, kept, "k"))

    return [gradient(at) if need else None for at, need in enumerate(backward.needed)]
