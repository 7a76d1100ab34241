"""Turns a solver's array code into a primitive, for any kind of cost."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from xkern._call import Call, Composition, Labels, Primitive
from xkern._contract import Array, FrozenMap, Role, Spec
from xkern._dtypes import ITEMSIZE
from xkern._errors import BudgetError
from xkern._transport.context import Context
from xkern._transport.point_cloud import PointCloudCost

Axes = tuple[tuple[str, ...], ...]
Body = Callable[[Context, Spec, int, Sequence[Array | None]], Sequence[Array]]
"""Gives the results for some problems, from their count and their operands."""

# Half of a budget holds vectors, a quarter a tile of the cost, and a quarter is for the kernels.
_SHARE = 4
_LEAST_SHARE = 16 << 10


def composed(
    name: str, operands: Axes, results: Axes, body: Body, depth: int = 1, **more: Any
) -> Primitive:
    """A primitive whose only parallel axis is `g`, and whose first 0-d operand is eps.

    `depth` counts the composed primitives on the way down, itself included.
    """
    roles: dict[str, Role] = {axis: "whole" for axes in (*operands, *results) for axis in axes}

    def compose(inner: Composition, arrays: Sequence[Array | None]) -> Sequence[Array]:
        return _in_chunks(body, depth, inner, arrays)

    return Primitive(
        name=name,
        roles=FrozenMap({**roles, "g": "parallel"}),
        operand_axes=operands,
        result_axes=results,
        compose=compose,
        replays=True,
        least_memory=lambda spec: _least_budget(2 * _vector_bytes(spec), depth),
        **more,
    )


def run_flat(
    context: Context, primitive: Primitive, operands: Sequence[Array | None], **params: Any
) -> Sequence[Array]:
    """The results, all of the working type, for operands that have the primitive's own axes."""

    def labels(axes: tuple[str, ...]) -> Labels:
        return (0, *axes[1:]) if axes else ()

    pairs = zip(operands, primitive.operand_axes, strict=True)
    call = Call(
        primitive,
        tuple(None if x is None else labels(axes) for x, axes in pairs),
        tuple(map(labels, primitive.result_axes)),
        (context.working,) * len(primitive.result_axes),
        context.working,
        FrozenMap(params),
    )
    return context.run(call, operands)


def _in_chunks(
    body: Body, depth: int, inner: Composition, operands: Sequence[Array | None]
) -> Sequence[Array]:
    """Run `body` on as many problems at a time as the budget allows."""
    spec, xp, budget = inner.spec, inner.library.xp, inner.options.max_memory
    batch = spec.sizes["g"]
    pairs = [
        (x if x is None else _with_whole_axes(xp, x, axes, spec), axes)
        for x, axes in zip(operands, spec.operand_axes, strict=True)
    ]
    eps = next(x for x, axes in pairs if not axes)
    context = Context(inner.library, eps, spec.working, inner.options)
    if budget is None:
        return body(context, spec, batch, [x for x, _ in pairs])

    # The vectors of a streamed problem stay on the host, and the budget is all the kernels'.
    each = 2 * _vector_bytes(spec)

    def refusal(least: int) -> BudgetError:
        """The kernels' own needs grow with the features of a cloud."""
        clouds = [x for x, axes in pairs if x is not None and axes[-1:] == ("k",)]
        for x in () if spec.targets else clouds:
            cost = PointCloudCost(context, (x[:1, ...],) * 2, spec.params["settings"])
            least = max(least, _SHARE**depth * cost.least_budget(eps))
        return BudgetError(budget, spec.primitive, least)

    if budget < (least := _least_budget(0, 1) if spec.targets else _least_budget(each, depth)):
        raise refusal(least)
    if spec.targets:
        return body(context, spec, batch, [x for x, _ in pairs])
    context = context._replace(options=inner.options._replace(max_memory=budget // _SHARE))
    size, parts = budget // each, []
    try:
        for start in range(0, batch, size):
            stop = min(start + size, batch)
            chunk = [
                x[start:stop, ...] if x is not None and axes and x.shape[0] > 1 else x
                for x, axes in pairs
            ]
            parts.append(body(context, spec, stop - start, chunk))
    except BudgetError as error:
        raise refusal(_SHARE * error.least) from None
    return parts[0] if len(parts) == 1 else [xp.concat(x) for x in zip(*parts, strict=True)]


def _least_budget(vector_bytes: int, depth: int) -> int:
    return int(max(vector_bytes, _SHARE * _LEAST_SHARE) * _SHARE ** (depth - 1))


def _with_whole_axes(xp: Any, x: Array, axes: tuple[str, ...], spec: Spec) -> Array:
    """Dispatch shortens an axis along which an operand is broadcast."""
    shape = (*x.shape[:1], *(spec.sizes[axis] for axis in axes[1:]))
    return x if tuple(x.shape) == shape else xp.broadcast_to(x, shape)


def _vector_bytes(spec: Spec) -> int:
    """A bound on the potentials, weights and temporaries that one problem has alive at once."""
    length = spec.sizes.get("h", 1) * (spec.sizes["n"] + spec.sizes["m"])
    return 16 * length * ITEMSIZE[spec.working]
