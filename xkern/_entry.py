"""Where every public operation enters the library."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from xkern._options import resolve

_T = TypeVar("_T")


def enter(body: Callable[..., _T], keywords: Mapping[str, Any], *args: Any) -> _T:
    """`body(options, *args)`, with the options that `keywords` and the defaults give."""
    return body(resolve(keywords), *args)
