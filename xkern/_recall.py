"""Recognises a known call on host arrays by the user's own arguments, in one native function.

For a short sequence, even resolving the options and `repeat` take longer than the kernel does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from xkern import _dispatch, _dynamo
from xkern._entry import enter
from xkern._interop import PLAIN_TENSORS
from xkern._options import Options, current_scope, environment, resolve

_T = TypeVar("_T")
_Values = tuple[Any, ...]

# Equal values of one of these types mean the same, and always will.
_CONSTANTS = frozenset({type(None), bool, int, float, str, np.bool_, np.int32, np.int64, np.str_})


def _find_nothing(*arguments: object) -> int:
    return 0


_find: Callable[..., Any] = _find_nothing
"""Becomes the `find` of the first native call that has one. A miss gives an integer."""


def is_plain_tensor(x: Any, may_record: bool) -> bool:
    """Whether `x` is a tensor that `enter_host` may take, if it is on the host."""
    if _dynamo.is_loaded() and (_dynamo.is_reading() or _dynamo.is_watching()):
        return False
    if (probes := PLAIN_TENSORS.get(type(x))) is None:
        return False
    transforms, records = probes
    # A transform's wrapper has no memory, and DLPack takes a millisecond to refuse it.
    return not transforms() and (may_record or not (x.requires_grad and records()))


def enter_host(
    body: Callable[..., _T],
    keywords: Mapping[str, Any],
    operands: _Values,
    settings: _Values,
    arguments: _Values = (),
) -> _T:
    """As `enter(body, keywords, *operands, *settings)`, for a dict, and NumPy arrays or tensors.

    `body` takes one more, optional argument, to pass to `repeat`. It gives `repeat` the operands,
    with any numbers as 0-d arrays, and returns its results: a tuple, or the only one.
    It gets the `arguments`, if there are any, in place of the operands and settings.
    """
    if _dynamo.is_loaded() and _dynamo.is_reading():
        return enter(body, keywords, *(arguments or operands + settings))
    # This calls no function of xkern's that a watching Dynamo could try to compile.
    context = body, current_scope().key
    found = _find(_dispatch._runners, operands, settings, context, keywords)
    if type(found) is not int:
        return found
    constant = _CONSTANTS.issuperset(map(type, (*settings, *keywords.values())))
    arguments = arguments or operands + settings
    if _dynamo.is_watching() or not constant:
        return enter(body, keywords, *arguments)
    learn = functools.partial(_learn, operands, settings, context, keywords)
    return body(resolve(keywords), *arguments, learn)


def _learn(
    operands: _Values,
    settings: _Values,
    context: _Values,
    keywords: Mapping[str, Any],
    native: Any,
    options: Options,
) -> None:
    """Keep `native` for the next such call. It lies among the runners, and is dropped with them."""
    global _find
    if _find is _find_nothing:
        _find = getattr(native, "find", _find_nothing)
    if getattr(native, "find", None) is not _find:
        return
    # Another thread may have changed a variable since the call resolved its options.
    if (watched := environment()) and resolve(keywords) == options:
        given = operands, settings, context, keywords
        _dispatch.keep_newest(_find({}, *given), native.entry(*given, watched))
