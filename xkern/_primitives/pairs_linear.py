"""The gradients of a linear matrix's points, each of which is another such matrix."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from xkern._call import Call, Labels
from xkern._contract import Array, FrozenMap
from xkern._derivatives import Backward, DirectCall, FusedRule, Labelled
from xkern._dispatch import ZERO, run
from xkern._interop.library import Library
from xkern._options import Options

_X, _Y, _SIGMA, _GAMMA, _BETA, _C = range(6)

Gradients = Sequence[Labelled | None]


class MatrixRule(FusedRule):
    """That of `pair_matrix`, given the `general` one."""

    def __init__(self, general: Callable[[Backward], Gradients]) -> None:
        self._general = general

    def __call__(self, backward: Backward) -> Gradients:
        call, operands, (cotangent,) = backward.call, backward.operands, backward.cotangents
        if not _applies(call, backward.needed, backward.options):
            return self._general(backward)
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
            return Labelled(run(inner, arrays, backward.options)[0], labels)

        return [gradient(at) if need else None for at, need in enumerate(backward.needed)]

    def direct_calls(
        self,
        library: Library,
        call: Call,
        arrays: Sequence[Array | None],
        needed: tuple[bool, ...],
        options: Options,
    ) -> Sequence[DirectCall]:
        if arrays[-1] is None or not _applies(call, needed, options):
            return ()
        calls = []
        sizes = call.label_sizes(None if x is None else x.shape for x in arrays[:-1])
        for at in (at for at in (_X, _Y) if needed[at]):
            own: Any = arrays[at]
            inner, labels = _product(call, at, library.dtype(own))
            places = len(arrays) - 1, _X + _Y - at, None, _GAMMA, ZERO, None, None
            if (labels, tuple(sizes[label] for label in labels)) != (call.operands[at], own.shape):
                return ()
            calls.append(DirectCall(inner, places, [at]))
        return calls


def _applies(call: Call, needed: Sequence[bool], options: Options) -> bool:
    """A matrix cannot be cut along its features, so a moment serves budgets and streaming."""
    linear = (call.params["profile"], call.params["degree"]) == ("polynomial", 1)
    only_points = not any(needed[_SIGMA:]) and call.operands[_C:] == (None, None)
    return linear and only_points and options.max_memory is None and not options.device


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
