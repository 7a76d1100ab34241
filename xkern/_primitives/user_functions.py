"""`map`, `fold`, `accumulate` and `gufunc`, defined in docs/user-function-primitives.md.

Their arity and rank follow the call, so each name stands for a family of primitives.
"""

from __future__ import annotations

import functools
from typing import Any

from xkern._call import Call, Cuts, Primitive
from xkern._contract import Array, FrozenMap, Role
from xkern._dispatch import run
from xkern._dtypes import working_type
from xkern._interop.library import Library
from xkern._options import Options
from xkern._primitives.user_function_derivatives import initial_value, of_call, of_fold

# Room for the axes that `vmap` adds.
_SPARE_AXES = 2


def _parallel(rank: int) -> tuple[str, ...]:
    return tuple(f"p{axis}" for axis in range(rank + _SPARE_AXES))


def _roles(parallel: tuple[str, ...], others: tuple[str, ...], role: Role) -> FrozenMap[Role]:
    roles: dict[str, Role] = dict.fromkeys(parallel, "parallel")
    return FrozenMap(roles | dict.fromkeys(others, role))


def core_axes(argument: int, rank: int) -> tuple[str, ...]:
    """The names of a gufunc argument's core axes. Outputs are numbered after the inputs."""
    return tuple(f"c{argument}.{axis}" for axis in range(rank))


def folded_axes(count: int) -> tuple[str, ...]:
    return tuple(f"k{axis}" for axis in range(count))


@functools.cache
def map_primitive(inputs: int, rank: int) -> Primitive:
    axes = _parallel(rank)
    return Primitive(
        name="map",
        roles=_roles(axes, (), "parallel"),
        operand_axes=(axes,) * inputs,
        result_axes=(axes,),
        derivative=of_call,
        reads_results=lambda call: False,
        in_place=True,
    )


@functools.cache
def gufunc_primitive(core_ranks: tuple[int, ...], inputs: int, rank: int) -> Primitive:
    batch = _parallel(rank)
    cores = [core_axes(*pair) for pair in enumerate(core_ranks)]
    whole = tuple(axis for core in cores for axis in core)
    return Primitive(
        name="gufunc",
        roles=_roles(batch, whole, "whole"),
        operand_axes=tuple(batch + core for core in cores[:inputs]),
        result_axes=tuple(batch + core for core in cores[inputs:]),
        derivative=of_call,
        reads_results=lambda call: False,
        may_be_empty=frozenset(whole),
    )


@functools.cache
def fold_primitive(count: int, rank: int, running: bool) -> Primitive:
    """A reduction over `count` axes that leaves `rank`; with `running`, every partial result."""
    kept, folded = _parallel(rank), folded_axes(count)
    return Primitive(
        name="accumulate" if running else "fold",
        roles=_roles(kept, folded, "carried" if running else "reduced"),
        operand_axes=(kept + folded,),
        result_axes=(kept + folded if running else kept,),
        derivative=of_fold,
        cuts=functools.partial(_fold_cuts, running),
        empty_value=initial_value,
    )


def _fold_cuts(running: bool, params: FrozenMap[Any]) -> Cuts:
    """A reorderable fold of two ranges is the fold of their results. Any other goes in order."""
    dtype = "float32" if params["dtype"] in ("float16", "bfloat16") else params["dtype"]
    later = FrozenMap[Any](initial=None)
    if running or not params["reorderable"]:
        return Cuts(None, dtype, later, resumes=True)

    def join(library: Library, first: Array, second: Array, options: Options) -> Array:
        kept = tuple(range(first.ndim))
        call = Call(
            fold_primitive(1, first.ndim, False),
            (("k0", *kept),),
            (kept,),
            (dtype,),
            working_type(dtype, None),
            FrozenMap(params, **later),
        )
        return run(call, [library.xp.stack([first, second])], options)[0]

    return Cuts(join, dtype, later)
