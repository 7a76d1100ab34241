"""`prefetch`."""

from __future__ import annotations

import importlib.util
import numbers
from collections.abc import Iterable, Sized
from typing import Any

from xkern._options import resolve


def prefetch(
    loader: Iterable[Any],
    device: Any = "cuda",
    *,
    mean: Any = None,
    std: Any = None,
    channel_axis: int = 1,
    dtype: Any = None,
    depth: int = 2,
    threads: int | None = None,
) -> Iterable[Any]:
    """The batches of `loader` as torch tensors on `device`, copied while the consumer computes.

    A batch is arrays nested in tuples, lists or dicts. It keeps its structure, and whatever is
    not an array of numbers passes through. Up to `depth` batches are loaded ahead on a thread and
    copied on a side stream; each is ready on the stream that is current when it is yielded, and is
    never overwritten. The loader may reuse its buffers.

    With `mean`, `std` or `dtype`, each batch's first array is converted on the device, to float32
    by default, and becomes `(x - mean) / std` along `channel_axis`.

    The result can be iterated again, and has a length if `loader` has one. An error in the loader
    reaches the consumer after the batches before it. Leaving a loop early stops the thread.
    """
    if not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
        raise TypeError(f"loader is a {type(loader).__name__}; expected an iterable of batches")
    if isinstance(depth, bool) or not isinstance(depth, numbers.Integral):
        raise TypeError(f"depth is {depth!r}; expected a positive integer")
    if depth < 1:
        raise ValueError(f"depth is {depth}; expected at least 1")
    options = resolve({"device": device, "threads": threads})
    if device is None or options.device is None or len(options.device) != 1:
        raise ValueError(f'device is {device!r}; expected one device, such as "cuda" or "cpu"')
    if importlib.util.find_spec("torch") is None:
        raise ImportError("prefetch yields torch tensors; install xkern's `torch` extra")
    from xkern._streaming.prefetch import Normaliser, Prefetcher, SizedPrefetcher

    converts = any(x is not None for x in (mean, std, dtype))
    normaliser = Normaliser(mean, std, channel_axis, dtype) if converts else None
    kind = SizedPrefetcher if isinstance(loader, Sized) else Prefetcher
    return kind(loader, options.device[0], normaliser, int(depth), options)
