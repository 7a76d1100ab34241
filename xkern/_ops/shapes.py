"""Shape checks that operations share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from xkern._call import Shape

_T = TypeVar("_T")


def broadcast_batches(batches: Mapping[str, Sequence[int]]) -> Shape:
    """The shape that the named arguments' leading axes broadcast to."""
    lengths: list[int] = []
    owners: list[str] = []
    for name, batch in batches.items():
        for at, length in enumerate(reversed(batch)):
            if at == len(lengths):
                lengths.append(length)
                owners.append(name)
            elif lengths[at] == 1:
                lengths[at], owners[at] = length, name
            elif length != 1 and length != lengths[at]:
                raise ValueError(
                    f"{name} has batch shape {tuple(batch)} but {owners[at]} has "
                    f"{tuple(batches[owners[at]])}; leading axes must be equal or 1 to broadcast"
                )
    return tuple(reversed(lengths))


def cached_by_shape(describe: Callable[..., _T]) -> Callable[..., _T]:
    """Remember what `describe` makes of some shapes, unless a compiler made them symbolic."""
    cached = functools.lru_cache(maxsize=1024)(describe)

    @functools.wraps(describe)
    def lookup(*args: Any) -> _T:
        try:
            return cached(*args)
        except TypeError:
            pass
        return describe(*args)

    return lookup
