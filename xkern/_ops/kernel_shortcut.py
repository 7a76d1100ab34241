"""Repeats a kernel matrix or product without its checks, which take longer than a small kernel.

A call is known by its profile, its options and the layouts of its arrays, of which x has the
working type. Its sigma, gamma and beta are Python's own numbers.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from xkern._arguments import Arguments
from xkern._call import Call
from xkern._contract import Array
from xkern._dispatch import remember, remember_on_numbers, repeat, repeat_on_numbers
from xkern._interop import BY_TYPE
from xkern._interop.library import Library
from xkern._options import Options
from xkern.kernels import Kernel

_LIBRARIES = ("torch", "cupy", "numpy")
_NUMBERS = (int, float)
_WORKING = ("float32", "float64")


def known_result(options: Options, k: Any, x: Any, y: Any, *vectors: Any) -> Array | None:
    """The result, if the call is known. A matrix has no `vectors`."""
    library = BY_TYPE.get(type(x))
    if library is None or (numbers := _numbers(k, library, options)) is None:
        return None
    y = x if y is None else y
    name = _name(k, x, y, vectors)
    if results := repeat_on_numbers(name, library, (x, y, *vectors), numbers, options):
        return results[0]
    if not library.glance((x,)) or library.dtype(x) not in _WORKING:
        return None
    parameters = [p if p is None else library.number(float(p), x) for p in k._parameters()]
    results = repeat(name, (x, y, *parameters, None, None, *vectors), x, options)
    return results[0] if results else None


def learn(
    args: Arguments, call: Call, operands: Sequence[Any], k: Any, x: Any, y: Any, *vectors: Any
) -> None:
    """Remember a call that has run, if it took the user's arrays as they were."""
    library, y = args.library, x if y is None else y
    if _numbers(k, library, args.options) is None:
        return
    arrays = (x, y, *vectors)
    same = zip(arrays, (*operands[:2], *operands[7:]), strict=True)
    if all(a is b for a, b in same) and library.glance(arrays) and library.dtype(x) == args.working:
        name = _name(k, x, y, vectors)
        remember(name, call, operands, x, args.options)
        remember_on_numbers(name, call, operands, arrays, args.options)


def _name(k: Kernel, x: Any, y: Any, vectors: Sequence[Any]) -> Hashable:
    return k._profile(), len(vectors), y is x


def _numbers(k: Any, library: Library, options: Options) -> tuple[float, ...] | None:
    """The operands from sigma to D, with 0 for those omitted; or None unless the call is plain."""
    if library.name not in _LIBRARIES or options.stream is not None or not isinstance(k, Kernel):
        return None
    sigma, gamma, beta = k._parameters()
    if gamma is None and beta is None:
        plain = type(sigma) in _NUMBERS and 1e-30 < sigma < 1e30
        return (float(sigma), 0, 0, 0, 0) if plain else None
    if type(gamma) in _NUMBERS and type(beta) in _NUMBERS and abs(gamma) + abs(beta) < 1e30:
        return 0, float(gamma), float(beta), 0, 0
    return None
