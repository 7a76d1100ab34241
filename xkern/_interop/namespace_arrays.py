"""The adapter for any other library that follows the array API standard."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

from xkern._contract import Array, Device
from xkern._dtypes import ITEMSIZE
from xkern._interop.dlpack import device_of
from xkern._interop.library import Library


class Namespace(Library):
    """Its arrays are only computed with, never written or reached by address."""

    addressable = False
    mutable = False

    def __init__(self, xp: Any) -> None:
        self._xp = xp
        self.name = self.title = xp.__name__

    @property
    def xp(self) -> Any:
        return self._xp

    def kind(self, x: Array) -> Hashable:
        return self.dtype(x), str(x.device)

    def dtype(self, x: Array) -> str:
        known = (name for name in ITEMSIZE if hasattr(self._xp, name))
        return next((name for name in known if x.dtype == getattr(self._xp, name)), str(x.dtype))

    def device(self, x: Array) -> Device:
        return device_of(x) or Device(str(x.device))

    def place(self, x: Array) -> str | None:
        return str(x.device)

    def default_float(self) -> str:
        return self.dtype(self._xp.asarray(0.0))

    def writable(self, x: Array) -> bool:
        return hasattr(x, "__setitem__")


library_for = functools.cache(Namespace)
