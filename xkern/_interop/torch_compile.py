"""Takes a whole operation into the graph of `torch.compile`, without Dynamo reading its code.

Dynamo could not follow an operation's caches and context variables. So the operation becomes one
node of Dynamo's graph, which the next stage of the compiler traces by running it on fake tensors.
A node takes and gives only tensors. Everything else is written down as a *skeleton* while Dynamo
traces, which guards it, and is kept here under a number that the node carries.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import guard_scalar

from xkern._contract import Array
from xkern._dynamo import untraced_blocks
from xkern._options import Options, options, resolve

# ("tensor",), ("literal", value), ("object", name), or (kind, type's name, keys, skeletons).
# It holds only literals, since Dynamo cannot use other objects that a function gave as constant.
Skeleton = tuple[Any, ...]


@dataclasses.dataclass
class _Site:
    """One traced call of an operation."""

    options: Options
    body: Skeleton
    arguments: Skeleton
    dual_level: int
    result: Skeleton = ()


open_blocks: list[Mapping[str, Any]] = []
"""The keywords of the `options` blocks that Dynamo has entered. Only its own copy is changed."""

_sites: dict[int, _Site] = {}
_numbers = itertools.count()
# Not a dict, which Dynamo would copy when it first reads it.
_objects = types.ModuleType("objects")


def enter_compiled(body: Callable[..., Any], keywords: Mapping[str, Any], args: Any) -> Any:
    """What `enter` does while Dynamo traces it."""
    arrays: list[Array] = []
    settings = open_blocks, keywords, untraced_blocks
    skeletons = [_take_apart(x, arrays) for x in (body, args, settings)]
    if not arrays or any(isinstance(x, np.ndarray) for x in arrays):
        return outside_graph(body, keywords, args)
    site = _register(*skeletons)
    results = _operation(site, *arrays)
    return _put_together(_result_skeleton(site), iter(results), construct=True)


@torch.compiler.disable
def outside_graph(body: Callable[..., Any], keywords: Mapping[str, Any], args: Any) -> Any:
    """What `enter` does, hidden from Dynamo."""
    return body(resolve(keywords), *args)


@torch.compiler.assume_constant_result
def _register(body: Skeleton, arguments: Skeleton, settings: Skeleton) -> int:
    blocks, keywords, _ = _put_together(settings, iter(()))
    number = next(_numbers)
    with contextlib.ExitStack() as stack:
        for block in blocks:
            stack.enter_context(options(**block))
        _sites[number] = _Site(resolve(keywords), body, arguments, forward_ad._current_level)
    return number


@torch.compiler.allow_in_graph
def _operation(number: int, *tensors: Array) -> tuple[Array, ...]:
    site = _sites[number]
    body = _put_together(site.body, iter(()))
    with _at_dual_level(site.dual_level):
        result = body(site.options, *_put_together(site.arguments, iter(tensors)))
    results: list[Array] = []
    site.result = _take_apart(result, results)
    return tuple(results)


@contextlib.contextmanager
def _at_dual_level(level: int) -> Iterator[None]:
    """Dynamo's graph starts forward mode without telling `forward_ad`, which xkern asks."""
    before = forward_ad._current_level
    if level <= before:
        yield
        return
    forward_ad._current_level = level
    try:
        yield
    finally:
        forward_ad._current_level = before


@torch.compiler.assume_constant_result
def _result_skeleton(number: int) -> Skeleton:
    return _sites[number].result


def _keep(x: object) -> str:
    """The name of `x` in `_objects`."""
    if torch.compiler.is_dynamo_compiling():
        comptime(_keep_traced)
        return _latest_name()
    name = f"at_{id(x)}"
    setattr(_objects, name, x)
    return name


def _keep_traced(context: Any) -> None:
    """Keeps what `x` stands for, guarded by identity.

    Dynamo itself guards only a function's code, and would take two closures for the same.
    """
    variable = context.get_local("x")._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    if variable.source:
        install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
    if variable.is_python_constant():
        vars(_objects)["latest"] = _keep(variable.as_python_constant())
    elif variable.source and hasattr(variable, "value"):
        vars(_objects)["latest"] = _keep(variable.value)
    else:
        context.graph_break(f"xkern needs {variable} to be made outside the compiled function")


@torch.compiler.assume_constant_result
def _latest_name() -> str:
    return str(_objects.latest)


@torch.compiler.assume_constant_result
def _field_names(cls: type) -> tuple[str, ...]:
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return getattr(cls, "_fields", ()) if issubclass(cls, tuple) else ()


def _take_apart(x: Any, arrays: list[Array]) -> Skeleton:
    """The skeleton of `x`, whose arrays are appended to `arrays`."""
    if isinstance(x, (torch.Tensor, np.ndarray, torch.SymInt)):
        arrays.append(x)
        return ("tensor",)
    if x is None or isinstance(x, (bool, str)):
        return "literal", x
    if isinstance(x, (int, float)):
        # Dynamo makes a number symbolic once it has seen it change.
        return "literal", guard_scalar(x)
    keys: tuple[Any, ...] = ()
    if isinstance(x, (tuple, list)):
        kind, parts = "sequence", list(x)
    elif isinstance(x, dict):
        kind, keys, parts = "dict", tuple(x), list(x.values())
    elif keys := _field_names(type(x)):
        kind, parts = "dataclass", [getattr(x, key) for key in keys]
    else:
        return "object", _keep(x)
    return kind, _keep(type(x)), keys, tuple([_take_apart(part, arrays) for part in parts])


def _put_together(skeleton: Skeleton, tensors: Iterator[Array], construct: bool = False) -> Any:
    """The inverse of `_take_apart`. Dataclasses skip their checks, unless `construct` is true."""
    if skeleton[0] == "tensor":
        return next(tensors)
    if skeleton[0] == "literal":
        return skeleton[1]
    if skeleton[0] == "object":
        return getattr(_objects, skeleton[1])
    kind, name, keys, skeletons = skeleton
    cls = getattr(_objects, name)
    parts = [_put_together(part, tensors, construct) for part in skeletons]
    if kind == "sequence":
        return cls(*parts) if _field_names(cls) else cls(parts)
    fields = dict(zip(keys, parts, strict=True))
    if kind == "dict":
        return fields
    if construct:
        return cls(**fields)
    made: Any = object.__new__(cls)
    for key, value in fields.items():
        object.__setattr__(made, key, value)
    return made
