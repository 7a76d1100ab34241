"""Where every public operation enters the library."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from xkern import _dynamo
from xkern._options import resolve

_T = TypeVar("_T")


def enter(body: Callable[..., _T], keywords: Mapping[str, Any], *args: Any) -> _T:
    """`body(options, *args)`, with the options that `keywords` and the defaults give.

    `torch.compile` reads an operation's bytecode up to here, and traces `body` by running it on
    fake tensors. For that, tensors in `args` and in the result may be nested only in tuples,
    lists, dicts, named tuples and dataclasses. A dataclass in the result is made anew by
    `cls(**fields)`.
    """
    if _dynamo.is_loaded():
        if _dynamo.is_reading():
            from xkern._interop.torch_compile import enter_compiled

            return enter_compiled(body, keywords, args)
        if _dynamo.is_watching():
            # Dynamo saw no tensor in this frame and passed it by, but would compile the inner ones.
            from xkern._interop.torch_compile import outside_graph

            return outside_graph(body, keywords, args)
    return body(resolve(keywords), *args)
