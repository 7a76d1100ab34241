"""Repeats a kernel matrix or product without its checks, which take longer than a small kernel.

A call is known by its profile, its options and the layouts of its arrays. Its sigma, gamma and
beta are numbers, or else x has the working type and sigma is a NumPy array, or a floating array
of x's library. A matrix of halves on the host gets its numbers as float32 arrays, once, to learn
the native function that takes its later calls.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from xkern import _by_value, _dispatch
from xkern._arguments import Arguments
from xkern._call import Call
from xkern._contract import Array
from xkern._dispatch import Learn, remember, repeat
from xkern._dtypes import FLOATS
from xkern._interop import BY_TYPE
from xkern._interop.library import Library
from xkern._ops.kernel_parameters import check_sigma
from xkern._options import Options
from xkern.kernels import Kernel

_LIBRARIES = ("torch", "cupy", "numpy")
_NUMBERS = (float, int, np.float64, np.float32)
_WORKING = ("float32", "float64")


def known_result(
    options: Options, k: Any, x: Any, y: Any, vectors: tuple[Any, ...], recall: Learn | None = None
) -> Array | None:
    """The result, if the call is known. A matrix has no `vectors`. `recall` goes to `repeat`."""
    library = BY_TYPE.get(type(x))
    if library is None or not isinstance(k, Kernel):
        return None
    y = x if y is None else y
    name, arrays, numbers = _name(k, x, y, vectors), (x, y, *vectors), _numbers(k)
    if numbers and recall and _is_native_half(name, library, x, y, options):
        gamma, beta = (library.from_host(np.array(p, np.float32), x) for p in numbers[1:3])
        if results := repeat(name, (x, y, None, gamma, beta, None, None), x, options, recall):
            return results[0]
    if numbers and (results := _by_value.repeat(name, library, arrays, numbers, options, recall)):
        return results[0]
    if not _is_plain(k, library, options):
        return None
    if not library.glance((x,)) or library.dtype(x) not in _WORKING:
        return None
    if numbers:
        parameters = [p if p is None else library.constant(float(p), x) for p in k._parameters()]
    elif (sigma := _sigma(k, library, x)) is not None:
        parameters = [sigma, None, None]
    else:
        return None
    results = repeat(name, (x, y, *parameters, None, None, *vectors), x, options, recall)
    return results[0] if results else None


def learn(
    args: Arguments, call: Call, operands: Sequence[Any], k: Any, x: Any, y: Any, *vectors: Any
) -> None:
    """Remember a call that has run, if it took the user's arrays as they were."""
    library, y = args.library, x if y is None else y
    if not _is_plain(k, library, args.options):
        return
    arrays = (x, y, *vectors)
    same = zip(arrays, (*operands[:2], *operands[7:]), strict=True)
    if all(a is b for a, b in same) and library.glance(arrays):
        name, dtype = _name(k, x, y, vectors), library.dtype(x)
        if dtype == args.working:
            remember(name, call, operands, x, args.options)
        elif _may_be_native_half(args, k, x) and remember(name, call, operands, x, args.options):
            _dispatch.keep((name, x.dtype, args.options, x.shape, y.shape), True)
        if dtype in FLOATS and _numbers(k):
            _by_value.remember(name, call, operands, arrays, args.options)


def _is_plain(k: Any, library: Library, options: Options) -> bool:
    return library.name in _LIBRARIES and options.stream is None and isinstance(k, Kernel)


def _is_native_half(name: Hashable, library: Library, x: Any, y: Any, options: Options) -> bool:
    """Whether `learn` has found a native function for plain arrays of halves with these shapes."""
    try:
        known = x.itemsize == 2 and (name, x.dtype, options, x.shape, y.shape) in _dispatch._runners
    except (AttributeError, RuntimeError, TypeError):
        return False
    seen = known and library.glance((x,))
    return bool(seen and not seen[2])


def _may_be_native_half(args: Arguments, k: Kernel, x: Array) -> bool:
    """A native function runs on the host."""
    dtype, on_host = args.library.dtype(x), args.library.device(x).kind == "cpu"
    half = dtype in ("float16", "bfloat16")
    return half and on_host and args.working == "float32" and _numbers(k) is not None


def _sigma(k: Kernel, library: Library, x: Array) -> Array | None:
    """The operand for a sigma that is a plain array, if it is sound in the type of x."""
    sigma, working = k._parameters()[0], library.dtype(x)
    on_host = type(sigma) is np.ndarray and sigma.dtype.char in "efd"
    if not on_host:
        plain = BY_TYPE.get(type(sigma)) is library and library.glance((sigma,))
        if not plain or library.dtype(sigma) not in FLOATS:
            return None
    try:
        checked = check_sigma(sigma, working)
    except ValueError:
        # The call may yet work in a wider type.
        return None
    if on_host:
        with np.errstate(over="ignore"):
            return library.from_host(sigma.astype(working), x)
    return sigma if checked else library.positive_or_nan(sigma)


def _name(k: Kernel, x: Any, y: Any, vectors: Sequence[Any]) -> Hashable:
    return k._profile(), len(vectors), y is x


def _numbers(k: Kernel) -> tuple[float, ...] | None:
    """The operands from sigma to D, with 0 for those omitted; or None unless they are numbers."""
    sigma, gamma, beta = k._parameters()
    if gamma is None and beta is None:
        plain = type(sigma) in _NUMBERS and 1e-30 < sigma < 1e30
        return (float(sigma), 0, 0, 0, 0) if plain else None
    if type(gamma) in _NUMBERS and type(beta) in _NUMBERS and abs(gamma) < 1e30:
        return (0, float(gamma), float(beta), 0, 0) if abs(beta) < 1e30 else None
    return None
