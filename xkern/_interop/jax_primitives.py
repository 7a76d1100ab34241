"""The two JAX primitives that stand for every call: the call itself, and its tangent.

The rules belong to the primitive rather than to a `custom_vjp`, so that under `grad(vmap(f))` it
is the batched call that is differentiated. A `custom_vjp` would have its backward pass mapped,
which holds one gradient of a shared operand for each problem.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from xkern._call import Call
from xkern._contract import Array
from xkern._derivatives import pull_back, push_forward
from xkern._interop.jax_arrays import LIBRARY, canonical
from xkern._interop.jax_lowering import (
    array_code,
    lower,
    result_types,
    runner_for,
    spread,
    views_of,
)
from xkern._options import Options
from xkern._runners import ArrayRunner, Operands

_call_p = Primitive("xkern")
_call_p.multiple_results = True

# Takes the operands, the results, and the tangents of the operands that are `moving`.
_tangent_p = Primitive("xkern_tangent")
_tangent_p.multiple_results = True


def bind(call: Call, operands: Operands, options: Options) -> Sequence[Array]:
    """The results of `call`, under whatever transformations are active."""
    if options.stream is not None:
        raise ValueError("stream is given, but JAX chooses its own streams; leave it out")
    arrays = _laid_out_alike([x for x in operands if x is not None])
    if not jax.config.jax_enable_x64:
        call = call._replace(result_dtypes=_narrowed(call.result_dtypes))
    if options.explain:
        runner_for(call, views_of(call, arrays), LIBRARY.device(_leader(arrays)), options)
    return _call_p.bind(*arrays, call=call, options=options)


def _laid_out_alike(arrays: Sequence[Array]) -> Sequence[Array]:
    """`arrays`, whole on each device of a mesh, and in `shard_map` varying over the same axes.

    JAX tracks both in types. Its casts carry the sums over devices that a gradient then needs.
    """
    types = list(map(jax.typeof, arrays))
    if all(x.sharding.mesh.empty for x in types):
        return arrays
    axes = [x.manual_axis_type.varying for x in types]
    alike = []
    for x, kind, own in zip(arrays, types, axes, strict=True):
        if any(kind.sharding.spec):
            x = jax.sharding.reshard(x, _whole(kind))
        if missing := sorted(frozenset().union(*axes) - own):
            x = jax.lax.pcast(x, tuple(missing), to="varying")
        alike.append(x)
    return alike


def _whole(kind: Any) -> Any:
    return kind.sharding.update(spec=jax.sharding.PartitionSpec())


def _as_jax(values: Sequence[Any]) -> list[Any]:
    """A transformation passes the NumPy arrays and numbers that it was given on to the rules."""
    return [
        x if x is None or isinstance(x, jax.Array | ad.UndefinedPrimal) else jnp.asarray(x)
        for x in values
    ]


@functools.cache
def _narrowed(dtypes: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(canonical, dtypes))


def _leader(arrays: Sequence[Array]) -> Array:
    """The array whose device JAX will compute on."""
    return next((x for x in arrays if LIBRARY.concrete(x) and x.committed), arrays[0])


def _evaluate(*arrays: Array, call: Call, options: Options) -> Sequence[Array]:
    if call.primitive.compose and (options.progress or options.explain):
        # Not compiled as a whole, so that a solver can count its iterations as they pass.
        arrays = tuple(_as_jax(arrays))
        runner = runner_for(call, views_of(call, arrays), LIBRARY.device(_leader(arrays)), options)
        if isinstance(runner, ArrayRunner):
            return array_code(call, runner, *arrays)
    with jax.disable_jit(False):
        return _compiled(call, options)(*arrays)


@functools.lru_cache(maxsize=1024)
def _compiled(call: Call, options: Options) -> Callable[..., Sequence[Array]]:
    def xkern(*arrays: Array) -> Sequence[Array]:
        return _call_p.bind(*arrays, call=call, options=options)

    return jax.jit(xkern)


def _abstract(*avals: Any, call: Call, **_: Any) -> list[Any]:
    like = next((x for x in avals if not x.sharding.mesh.empty), avals[0])
    return [
        like.update(shape=x.shape, dtype=x.dtype, weak_type=False, sharding=_whole(like))
        for x in result_types(call, avals)
    ]


def _batch(
    arrays: Sequence[Array], axes: Sequence[int | None], *, call: Call, options: Options
) -> tuple[Sequence[Array], list[int]]:
    results = bind(call.mapped(spread(call, axes)), spread(call, _as_jax(arrays)), options)
    return results, [0] * len(results)


def _is_inexact(x: Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def _is_zero(x: Any) -> bool:
    return isinstance(x, ad.Zero) or jax.typeof(x).dtype == jax.dtypes.float0


def _zero_tangent(x: Array) -> Any:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def _jvp(
    arrays: Sequence[Array], tangents: Sequence[Any], *, call: Call, options: Options
) -> tuple[Sequence[Array], list[Any]]:
    results = _call_p.bind(*arrays, call=call, options=options)
    moving = tuple(not _is_zero(x) for x in tangents)
    given = itertools.compress(tangents, moving)
    pushed = iter(
        _tangent_p.bind(*arrays, *results, *given, call=call, options=options, moving=moving)
    )
    return results, [next(pushed) if _is_inexact(x) else _zero_tangent(x) for x in results]


def _abstract_tangent(*avals: Any, call: Call, moving: tuple[bool, ...], **_: Any) -> list[Any]:
    return list(filter(_is_inexact, _parts(avals, call, moving)[1]))


def _parts(args: Sequence[Any], call: Call, moving: tuple[bool, ...]) -> tuple[Any, Any, Any]:
    """The operands, results and tangents among the tangent primitive's arguments."""
    first, second = len(moving), len(moving) + len(call.results)
    given = iter(args[second:])
    tangents = [next(given) if moves else None for moves in moving]
    return spread(call, args[:first]), args[first:second], spread(call, tangents)


def _transpose(
    cotangents: Sequence[Any], *args: Any, call: Call, options: Options, moving: tuple[bool, ...]
) -> list[Any]:
    operands, results, tangents = _parts(_as_jax(args), call, moving)
    given = (None if _is_zero(x) else x for x in cotangents)
    seeds = _as_jax([next(given) if _is_inexact(x) else None for x in results])
    needed = list(map(ad.is_undefined_primal, tangents))
    gradients = pull_back(LIBRARY, call, operands, results, seeds, needed, options)
    return [None] * (len(moving) + len(results)) + [
        gradient
        for gradient, tangent in zip(gradients, tangents, strict=True)
        if tangent is not None
    ]


def _push(*args: Array, call: Call, options: Options, moving: tuple[bool, ...]) -> list[Array]:
    """Forward mode. Reverse mode never evaluates the tangent primitive, but transposes it."""
    operands, results, tangents = _parts(_as_jax(args), call, moving)
    pushed = push_forward(LIBRARY, jax.vjp, call, operands, results, tangents, options)
    return [x for x in pushed if x is not None]


def _batch_tangent(
    args: Sequence[Array], axes: Sequence[int | None], **params: Any
) -> tuple[Sequence[Array], list[int]]:
    pushed = jax.vmap(functools.partial(_push, **params), tuple(axes))(*args)
    return pushed, [0] * len(pushed)


def _jvp_tangent(args: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    moving = [at for at, x in enumerate(tangents) if not _is_zero(x)]

    def push(*values: Array) -> list[Array]:
        replaced = dict(zip(moving, values, strict=True))
        return _push(*(replaced.get(at, x) for at, x in enumerate(args)), **params)

    return jax.jvp(push, [args[at] for at in moving], [tangents[at] for at in moving])


_call_p.def_impl(_evaluate)
_call_p.def_abstract_eval(_abstract)
mlir.register_lowering(_call_p, lower)
batching.primitive_batchers[_call_p] = _batch
ad.primitive_jvps[_call_p] = _jvp

_tangent_p.def_impl(_push)
_tangent_p.def_abstract_eval(_abstract_tangent)
mlir.register_lowering(_tangent_p, mlir.lower_fun(_push, multiple_results=True))
batching.primitive_batchers[_tangent_p] = _batch_tangent
ad.primitive_jvps[_tangent_p] = _jvp_tangent
ad.primitive_transposes[_tangent_p] = _transpose
