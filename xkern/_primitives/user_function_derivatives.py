"""Derivatives of user functions, from the rule that `defvjp` supplies."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from xkern._call import Labels
from xkern._contract import Array, FrozenMap
from xkern._derivatives import Backward, Labelled
from xkern._dtypes import FLOATS
from xkern._options import options


def initial_value(params: FrozenMap[Any]) -> Any:
    """The number that a fold starts from, which its params hold as bytes."""
    initial = params["initial"]
    return 0 if initial is None else np.frombuffer(initial, params["dtype"]).item()


def of_call(backward: Backward) -> list[Labelled | None]:
    """The rule of `map` and `gufunc`. The user's rule sees core axes last, whatever `axis` was."""
    call = backward.call
    batch = _batch(call.results[0])
    cotangents = [
        backward.align(cotangent or _zero_like(backward, result), batch + _core(result.labels))
        for cotangent, result in zip(backward.cotangents, backward.results, strict=True)
    ]
    operands = [x for x in backward.operands if x is not None]
    inputs = []
    for x in operands:
        first = min((batch.index(label) for label in _batch(x.labels)), default=len(batch))
        inputs.append(backward.align(x, batch[first:] + _core(x.labels)))
    gradients = _apply(backward, tuple(cotangents) if cotangents[1:] else cotangents[0], inputs)

    sizes, mapped = backward.sizes(), len(batch) > call.params["rank"]
    labelled: list[Labelled | None] = []
    for at, (x, gradient) in enumerate(zip(operands, gradients, strict=True)):
        if gradient is None or not backward.needed[at]:
            labelled.append(None)
            continue
        labels = batch + _core(x.labels)
        # A rule that sums over axes by position would take the wrong ones under `vmap`.
        _check(backward, at, gradient, [sizes[label] for label in labels], whole=mapped)
        labelled.append(Labelled(gradient, labels[len(labels) - gradient.ndim :]))
    return labelled


def _zero_like(backward: Backward, x: Labelled) -> Labelled:
    return Labelled(backward.xp.zeros_like(x.array), x.labels)


def of_fold(backward: Backward) -> list[Labelled | None]:
    """The rule of `fold` and `accumulate`: each step's two slopes, chained by a reverse scan."""
    from xkern._ops.recurrences import linear_scan
    from xkern._primitives.user_functions import fold_primitive

    call, xp, sizes = backward.call, backward.xp, backward.sizes()
    (x,), (cotangent,), dtype = backward.operands, backward.cotangents, call.params["dtype"]
    assert x is not None and cotangent is not None
    _rule(backward)
    if dtype not in FLOATS:
        raise NotImplementedError(
            f"xkern has no derivative of a {dtype} reduction by {call.params['function']}"
        )
    batch, folded = _batch(x.labels), _core(x.labels)
    kept, inner = [sizes[label] for label in batch], [sizes[label] for label in folded]
    if 0 in kept + inner:
        return [_zero_like(backward, x)]
    values = xp.reshape(backward.align(x, batch + folded), (*kept, math.prod(inner)))
    values = backward.cast(values, dtype)
    started = call.params["initial"] is not None
    if started:
        start = xp.full_like(values[..., :1], initial_value(call.params))
        values = xp.concat([start, values], axis=-1)

    labels = (*batch, "k0")
    running = call._replace(
        primitive=fold_primitive(1, len(batch), True),
        results=(labels,),
        result_dtypes=(dtype,),
        params=FrozenMap(call.params, initial=None),
        sizes=(),
    )
    states = backward.run(running, [Labelled(values, labels)])[0].array
    steps, one = values[..., 1:], xp.ones_like(values[..., :1])
    slopes = _apply(backward, xp.ones_like(steps), [states[..., :-1], steps])
    for at, slope in enumerate(slopes):
        if slope is not None:
            _check(backward, at, slope, steps.shape, whole=True)
    carried, added = (
        xp.zeros_like(steps) if slope is None else backward.cast(slope, dtype) for slope in slopes
    )

    if call.primitive.name == "fold":
        last = backward.cast(backward.align(cotangent, labels), dtype)
        seeds = xp.concat([xp.zeros_like(steps), last], axis=-1)
    else:
        seeds = backward.cast(backward.align(cotangent, labels), dtype)
    with _forward_options(backward):
        totals = linear_scan(xp.concat([carried, one], axis=-1), seeds, axis=-1, reverse=True)
    gradient = (totals * xp.concat([one, added], axis=-1))[..., int(started) :]
    return [Labelled(xp.reshape(gradient, (*kept, *inner)), batch + folded)]


def _batch(labels: Labels) -> Labels:
    """Negative labels are the axes of length 1 that `keepdims` leaves."""
    return tuple(x for x in labels if isinstance(x, int) and x >= 0)


def _core(labels: Labels) -> Labels:
    return tuple(sorted((x for x in labels if isinstance(x, str)), key=lambda x: (len(x), x)))


def _rule(backward: Backward) -> Any:
    function = backward.call.params["function"]
    if function.vjp is None:
        raise NotImplementedError(
            f"{function} has no derivative; supply one with {function}.defvjp, or stop the "
            "gradient of its inputs"
        )
    return function.vjp


def _forward_options(backward: Backward) -> Any:
    given = backward.options
    devices = [x.kind if x.ordinal < 0 else str(x) for x in given.device or ()]
    return options(
        backend=given.backend,
        device=devices or None,
        max_memory=given.max_memory,
        compute_dtype=given.compute_dtype,
        stream=given.stream and given.stream.handle,
        threads=given.threads,
    )


def _apply(backward: Backward, cotangent: Any, inputs: Sequence[Array]) -> Sequence[Array | None]:
    with _forward_options(backward):
        gradients = _rule(backward)(cotangent, *inputs)
    if not isinstance(gradients, tuple | list):
        gradients = (gradients,)
    if len(gradients) != len(inputs):
        raise ValueError(
            f"the derivative of {backward.call.params['function']} returned {len(gradients)} "
            f"gradients; expected {len(inputs)}, one for each input"
        )
    return gradients


def _check(backward: Backward, at: int, gradient: Any, shape: Sequence[int], whole: bool) -> None:
    what = f"the derivative of {backward.call.params['function']} returned, for input {at + 1},"
    if not hasattr(gradient, "shape"):
        raise TypeError(f"{what} a {type(gradient).__name__}; expected an array or None")
    pairs = zip(reversed(gradient.shape), reversed(shape), strict=False)
    fits = gradient.ndim <= len(shape) and all(n == 1 or n == full for n, full in pairs)
    if not fits or (whole and tuple(gradient.shape) != tuple(shape)):
        raise ValueError(
            f"{what} the shape {tuple(gradient.shape)}; expected {tuple(shape)}, which xkern "
            "sums over the axes along which that input was broadcast"
        )
