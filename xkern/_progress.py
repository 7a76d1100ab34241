"""Progress bars."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

_T = TypeVar("_T")


def with_progress(items: Iterable[_T], total: int, label: str, shown: bool) -> Iterable[_T]:
    """`items`, behind a bar if `shown`."""
    if not shown:
        return items
    from tqdm.auto import tqdm

    return tqdm(items, total=total, desc=label)
