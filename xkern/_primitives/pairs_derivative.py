"""The gradients of `pair_matrix` and `pair_matmul`.

Those of the points and parameters come from `pair_gradient`, or from `pair_moment`, which serves
one side. That of V is the product from the other side. The log form is the plain one with `D − O`
for D and ones for V.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from xkern._call import Call, Composition, Labels, Primitive
from xkern._contract import Array, FrozenMap
from xkern._derivatives import Backward, Labelled
from xkern._dispatch import run
from xkern._primitives.array_math import pairwise_sum
from xkern._routing import first_to_offer

_X, _Y, _SIGMA, _GAMMA, _BETA, _C, _D, _V, _G, _W = range(10)
_TOTALS = 2
"""The place of Q among the results of `pair_gradient`."""
_SMALL = 1 << 21
"""So many elements of a moment may be made, and never read."""
_MIRROR = (_Y, _X, _SIGMA, _GAMMA, _BETA, _D, _C, _G, _V, _W)
EXCHANGE: dict[Any, Any] = {"i": "j", "j": "i"}


class Parts(NamedTuple):
    """What the rule is made of. If s was kept, all but the first take it as one more operand."""

    moment: Primitive
    matmul: Primitive
    gradients: tuple[Primitive, Primitive]
    """Without KᵀG, and with it."""
    scaled: tuple[Primitive, Primitive] | None = None
    """The same, but that their moments are the points' gradients."""


def derivative(backward: Backward, parts: Parts) -> list[Labelled | None]:
    """The rule of both primitives."""
    needed, (cotangent,) = backward.needed, backward.cotangents
    assert cotangent is not None
    operands = _moment_operands(backward, cotangent)
    gradients: list[Labelled | None] = [None] * len(needed)
    transposed = None
    if any(needed[:_C]):
        gradients[:_C], transposed = _of_geometry(backward, parts, operands)
    if operands[_W]:
        (result,) = backward.results
        if needed[_C] or needed[_D]:
            gradients[_C] = gradients[_D] = _times(backward, cotangent, result)
        return gradients

    log = backward.call.params["log"]
    if needed[_C] or needed[_V]:
        labels = tuple(EXCHANGE.get(x, x) for x in cotangent.labels)
        transposed = transposed or _transposed_product(backward, parts, operands, labels)
        gradients[_V], v = transposed, operands[_V]
        if needed[_C] and v:
            gradients[_C] = transposed if log else _times(backward, transposed, v)
    if needed[_D]:
        (result,) = backward.results
        if log:
            kept = backward.xp.where(result.array == -math.inf, 0.0, cotangent.array)
            gradients[_D] = Labelled(kept, result.labels)
        else:
            gradients[_D] = _times(backward, cotangent, result)
    return gradients


def reads_results(call: Call) -> bool:
    return bool(call.params.get("log")) or call.operands[_C:_V] != (None, None)


def _moment_operands(backward: Backward, cotangent: Labelled) -> list[Labelled | None]:
    operands, params = list(backward.operands), backward.call.params
    if "log" not in params:
        return [*operands, None, None, cotangent]
    if params["log"]:
        xp, (result,), offset = backward.xp, backward.results, operands[_D]
        shifted = -result.array
        if offset:
            shifted = shifted + backward.align(offset, result.labels)
        shifted = xp.where(result.array == -math.inf, -math.inf, shifted)
        operands[_D] = Labelled(shifted, result.labels)
        one = backward.library.full((), 1.0, backward.call.working, result.array)
        operands[_V] = Labelled(one, ())
    return [*operands, cotangent, None]


def _exchanged(x: Labelled) -> Labelled:
    return Labelled(x.array, tuple(EXCHANGE.get(label, label) for label in x.labels))


def _mirrored(operands: Sequence[Labelled | None]) -> list[Labelled | None]:
    """A moment's operands with the two sides exchanged."""
    return [x and _exchanged(x) for x in (operands[at] for at in _MIRROR)]


def _transposed_product(
    backward: Backward, parts: Parts, operands: Sequence[Labelled | None], labels: Labels
) -> Labelled:
    """KᵀG, with these labels."""
    call = backward.call._replace(
        primitive=parts.matmul,
        results=(backward.results[0].labels,),
        result_dtypes=(backward.call.working,),
        params=FrozenMap(backward.call.params, log=False),
    )
    kept = [_exchanged(backward.kept)] if backward.kept else []
    return Labelled(backward.run(call, [*_mirrored(operands)[:_G], *kept])[0].array, labels)


def _times(backward: Backward, x: Labelled, factor: Labelled, spare: bool = False) -> Labelled:
    """The product, where `factor` varies along no label that `x` lacks.

    A `spare` x is a primitive's result that nothing else reads, and may be overwritten.
    """
    working, library = backward.call.working, backward.library
    trailing = factor.labels == x.labels[len(x.labels) - len(factor.labels) :]
    aligned = backward.cast(factor.array if trailing else backward.align(factor, x.labels), working)
    array = backward.cast(x.array, working)
    if spare and library.mutable and not library.intercepts([array, aligned]):
        array *= aligned
        return Labelled(array, x.labels)
    return Labelled(array * aligned, x.labels)


def _with_columns_joined(
    backward: Backward, operands: Sequence[Labelled | None]
) -> tuple[list[Labelled | None], Labels]:
    """Join into t the labels along which only V and G vary. Also gives the other batch labels."""
    xp, sizes, operands = backward.xp, backward.sizes(), list(operands)
    free = [label for label in backward.results[0].labels if label not in ("i", "j")]
    if operands[_W]:
        return operands, tuple(free)
    shared = {label for x in operands[:_V] if x for label in x.labels}
    columns = tuple(label for label in free if label not in shared)
    for at in (_V, _G):
        if (x := operands[at]) and columns:
            rest = tuple(label for label in x.labels if label not in columns)
            array = backward.align(x, rest + columns)
            shape = (*array.shape[: len(rest)], math.prod(sizes[label] for label in columns))
            operands[at] = Labelled(xp.reshape(array, shape), (*rest, "t"))
    return operands, tuple(label for label in free if label in shared)


def _of_geometry(
    backward: Backward, parts: Parts, operands: Sequence[Labelled | None]
) -> tuple[list[Labelled | None], Labelled | None]:
    """The gradients of X, Y, sigma, gamma and beta, and KᵀG if it came with them."""
    needed, call = backward.needed, backward.call
    params = {name: call.params[name] for name in ("form", "profile", "degree")}
    if params["profile"] == "user" and call.params["derivative"] is None:
        raise NotImplementedError(
            "this kernel has no derivative, so only the vectors that it multiplies can be "
            "differentiated; give it one, as in Radial(fn, derivative=dfn)"
        )
    params.update(function=call.params["derivative"], derivative=None)
    operands, batch = _with_columns_joined(backward, operands)

    sigma, scale = operands[_SIGMA], operands[_GAMMA]
    per_feature = bool(needed[_SIGMA] and sigma and "k" in sigma.varying())

    def call_of(primitive: Primitive, *results: Labels, **more: Any) -> Call:
        labels, types = tuple((*batch, *x) for x in results), (call.working,) * len(results)
        return Call(primitive, (), labels, types, call.working, FrozenMap(params, **more))

    @functools.cache
    def moment(side: int, power: int = 1) -> list[Labelled]:
        inner = call_of(parts.moment, ("i", "k"), ("i",), power=power)
        if side == _X:
            return backward.run(inner, operands)
        return list(map(_exchanged, backward.run(inner, _mirrored(operands))))

    gradients: list[Labelled | None] = [None] * _C
    if sigma:
        scale = Labelled(
            backward.xp.divide(2.0, backward.cast(sigma.array, call.working)), sigma.labels
        )
    assert scale is not None
    side = _Y if needed[_Y] and not needed[_X] else _X
    moments: dict[int, Labelled] = {}
    totals = transposed = scaled = None
    if _fuses(backward, operands, batch, per_feature):
        hints, kept = _hints(backward), [backward.kept] if backward.kept else []
        results: list[Labels] = [("i", "k"), ("j", "k"), ("k",)]
        if multiplies := _may_multiply(backward, operands):
            results.append(("j", "t") if any(x and "t" in x.labels for x in operands) else ("j",))
        scaled = _scaled(backward, parts)
        fused = (scaled or parts.gradients)[multiplies]
        inner = call_of(fused, *results, per_feature=per_feature, hints=hints)
        moments[_X], moments[_Y], totals, *product = backward.run(inner, [*operands, *kept])
        transposed = _with_columns_split(backward, *product) if product else None
    elif needed[_SIGMA] or needed[_BETA]:
        totals = moment(side, 2)[0] if per_feature else moment(side)[1]
    for at in (_X, _Y):
        if needed[at]:
            own = moments.get(at) or moment(at)[0]
            gradients[at] = own if scaled else _times(backward, own, scale, not needed[_GAMMA])
    if needed[_SIGMA] and totals:
        gradients[_SIGMA] = _times(backward, totals, Labelled(-scale.array, scale.labels))
    if needed[_GAMMA] and (points := operands[side]):
        gradients[_GAMMA] = _times(backward, moments.get(side) or moment(side)[0], points)
    if needed[_BETA]:
        gradients[_BETA] = totals
    return gradients, transposed


def _fuses(
    backward: Backward, operands: Sequence[Labelled | None], batch: Labels, per_feature: bool
) -> bool:
    """Whether to call `pair_gradient`, which cannot be streamed: it cuts neither i nor j.

    It has the moments of both sides for the whole batch, even if they are not read. So it serves
    one side only to use kept s, and if the other is small or no larger than s.
    """
    needed = backward.needed
    if backward.options.device:
        return False
    if needed[_X] != needed[_Y] and not per_feature:
        other, kept = operands[_Y if needed[_X] else _X], backward.kept
        if not other or not kept:
            return False
        if math.prod(other.array.shape) > max(math.prod(kept.array.shape), _SMALL):
            return False
    long = {label for x in operands if x for label in x.varying()} & {*batch}
    unread = (operands[at] for at in (_X, _Y) if not needed[at])
    return all(x and long <= {*x.varying()} for x in unread)


def _scaled(backward: Backward, parts: Parts) -> tuple[Primitive, Primitive] | None:
    """Those parts, if nothing reads a plain moment and the backend that has kept s offers them."""
    if not parts.scaled or not backward.kept or backward.needed[_GAMMA]:
        return None
    library, options = backward.library, backward.options
    plain, scaled = (
        first_to_offer(
            frozenset({part.name}), library, library.device(backward.kept.array), options
        )
        for part, _ in (parts.gradients, parts.scaled)
    )
    return parts.scaled if plain == scaled else None


def with_scaled_moments(
    inner: Composition, operands: Sequence[Array | None], results: Sequence[Array]
) -> list[Array]:
    """A scaled gradient's results, from those of `pair_gradient`."""
    xp, sigma = inner.library.xp, operands[_SIGMA]
    given = xp.astype(operands[_GAMMA] if sigma is None else sigma, results[_X].dtype)
    scale = given[:, None, None] if sigma is None else 2 / given[:, None]
    return [results[_X] * scale, results[_Y] * scale, *results[_TOTALS:]]


def _hints(backward: Backward) -> FrozenMap[Any]:
    """Those of `pair_gradient`. A symmetric matrix's two operands are one array to its caller."""
    needed = backward.needed
    read = needed[_X] or needed[_GAMMA], needed[_Y], needed[_SIGMA] or needed[_BETA]
    alike = needed[_X] == needed[_Y] and not needed[_GAMMA]
    same = alike and backward.call.params.get("symmetric", False)
    unread = tuple(at for at, is_read in enumerate(read) if not is_read)
    return FrozenMap[Any](unread=unread, same_points=same)


def _may_multiply(backward: Backward, operands: Sequence[Labelled | None]) -> bool:
    """Whether `pair_gradient` can give KᵀG, which then has no derivative of its own."""
    if operands[_W] or not (backward.needed[_C] or backward.needed[_V]):
        return False
    recorded = backward.library.intercepts([x and x.array for x in operands])
    return not recorded and backward.call.params["profile"] != "user"


def _with_columns_split(backward: Backward, x: Labelled) -> Labelled:
    """Undo `_with_columns_joined`."""
    if x.labels[-1] != "t":
        return x
    kept, sizes = x.labels[:-1], backward.sizes()
    columns = [label for label in backward.results[0].labels if label not in (*kept, "i")]
    shape = (*x.array.shape[:-1], *(sizes[label] for label in columns))
    return Labelled(backward.xp.reshape(x.array, shape), (*kept, *columns))


def by_moments(
    inner: Composition, arrays: Sequence[Array | None], moment: Primitive, matmul: Primitive
) -> list[Array]:
    """`pair_gradient`, from `pair_moment` and `pair_matmul`."""
    xp, working, params = inner.library.xp, inner.spec.working, dict(inner.spec.params)
    per_feature = params.pop("per_feature")
    pairs = zip(arrays, moment.operand_axes, strict=True)
    operands = [None if x is None else Labelled(x, axes) for x, axes in pairs]

    def sums(operands: Sequence[Labelled | None], power: int) -> Sequence[Array]:
        labels, settings = tuple(x and x.labels for x in operands), FrozenMap(params, power=power)
        call = Call(moment, labels, moment.result_axes, (working,) * 2, working, settings)
        return run(call, [x and x.array for x in operands], inner.options)

    def zeros(at: int) -> Array:
        return inner.library.full(inner.spec.results[at].shape, 0.0, working, arrays[_X])

    unread = inner.spec.hints.get("unread", ())
    by_rows = _TOTALS not in unread and not per_feature
    found = {
        side: sums(_mirrored(operands) if side == _Y else operands, 1)
        for side in (_X, _Y)
        if side not in unread or (side == _X and by_rows and _Y in unread)
    }
    results = [found[side][0] if side in found else zeros(side) for side in (_X, _Y)]
    if by_rows:
        total = pairwise_sum(xp, next(iter(found.values()))[1], 1)[:, None]
        results.append(total / inner.spec.sizes["k"] + zeros(_TOTALS))
    elif _TOTALS in unread:
        results.append(zeros(_TOTALS))
    else:
        results.append(pairwise_sum(xp, sums(operands, 2)[0], 1))
    if len(inner.spec.results) == 4:
        mirrored = _mirrored(operands)[:_G]
        labels, settings = tuple(x and x.labels for x in mirrored), FrozenMap(params, log=False)
        call = Call(matmul, labels, matmul.result_axes, (working,), working, settings)
        results += run(call, [x and x.array for x in mirrored], inner.options)
    return results
