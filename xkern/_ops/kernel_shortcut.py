"""Repeats a kernel matrix or product without its checks, which take longer than a small kernel.

A call is known by its profile, its options and the layouts of its arrays, whose type is the working
one. Its sigma, gamma and beta are Python's own numbers.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from xkern._arguments import Arguments
from xkern._call import Call
from xkern._contract import Array
from xkern._dispatch import remember, repeat
from xkern._interop import BY_TYPE
from xkern._interop.library import Library
from xkern._options import Options
from xkern.kernels import Kernel

_LIBRARIES = ("torch", "cupy", "numpy")
_NUMBERS = (int, float)
_WORKING = ("float32", "float64")


class Shortcut(NamedTuple):
    name: Hashable
    library: Library
    points: tuple[Array, Array]
    parameters: Sequence[float | None]
    vectors: tuple[Array, ...]

    def run(self, options: Options) -> Sequence[Array] | None:
        """The results, if the call is known."""
        x, number = self.points[0], self.library.number
        numbers = [p if p is None else number(float(p), x) for p in self.parameters]
        return repeat(self.name, (*self.points, *numbers, None, None, *self.vectors), x, options)

    def learn(self, args: Arguments, call: Call, operands: Sequence[Array | None]) -> None:
        """Remember a call that has run, if it took the user's arrays as they were."""
        x = self.points[0]
        same = zip((*self.points, *self.vectors), (*operands[:2], *operands[7:]), strict=True)
        if all(a is b for a, b in same) and self.library.dtype(x) == args.working:
            remember(self.name, call, operands, x, args.options)


def shortcut(options: Options, k: Any, x: Any, y: Any, *vectors: Any) -> Shortcut | None:
    """None unless the arguments are of the plainest kinds. A matrix has no `vectors`."""
    library = BY_TYPE.get(type(x))
    if library is None or library.name not in _LIBRARIES or options.stream is not None:
        return None
    if not isinstance(k, Kernel) or not library.glance((x,)) or library.dtype(x) not in _WORKING:
        return None
    sigma, gamma, beta = parameters = k._parameters()
    if gamma is None and beta is None:
        if type(sigma) not in _NUMBERS or not 1e-30 < sigma < 1e30:
            return None
    elif not all(type(p) in _NUMBERS and abs(p) < 1e30 for p in (gamma, beta)):
        return None
    y = x if y is None else y
    return Shortcut((k._profile(), len(vectors), y is x), library, (x, y), parameters, vectors)
