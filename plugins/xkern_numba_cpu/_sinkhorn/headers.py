"""Named words of memory, in which a solver keeps what it needs to be resumed."""

from __future__ import annotations

import ctypes
import struct
from types import SimpleNamespace
from typing import Any, ClassVar

from numba.core import types

from xkern_numba_cpu._simd import pointer

INT, FLOAT = types.int64, types.float64


class Header:
    """Traced code reads and assigns its words as attributes."""

    numbers: ClassVar[dict[str, Any]]
    arrays: ClassVar[dict[str, Any]] = {}
    """Pointers, by their element types. None stands for the working type."""

    def __init__(self, address: Any, dtype: Any) -> None:
        vars(self).update(address=address, dtype=dtype)

    @classmethod
    def read(cls, address: int) -> SimpleNamespace:
        """For Python: a copy of the words, with pointers as addresses."""
        codes = {name: "d" if kind == FLOAT else "q" for name, kind in cls.numbers.items()}
        codes |= dict.fromkeys(cls.arrays, "q")
        words = struct.unpack("".join(codes.values()), ctypes.string_at(address, 8 * len(codes)))
        return SimpleNamespace(**dict(zip(codes, words, strict=True)))

    def _word(self, name: str) -> Any:
        place = [*self.numbers, *self.arrays].index(name)
        return pointer(self.address, self.numbers.get(name, INT)) + place

    def __getattr__(self, name: str) -> Any:
        value = self._word(name)[0]
        return pointer(value, self.arrays[name] or self.dtype) if name in self.arrays else value

    def __setattr__(self, name: str, value: Any) -> None:
        self._word(name)[0] = value
