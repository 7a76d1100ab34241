"""`vectorize` and `guvectorize`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, overload

from xkern._ufuncs.gufunc import Gufunc
from xkern._ufuncs.ufunc import Ufunc

_Function = Callable[..., Any]
_Signatures = str | list[Any] | tuple[Any, ...]


@overload
def vectorize(signatures: _Function, *, identity: Any = None, **keywords: Any) -> Ufunc: ...
@overload
def vectorize(
    signatures: _Signatures | None = None, *, identity: Any = None, **keywords: Any
) -> Callable[[_Function], Ufunc]: ...
def vectorize(signatures: Any = None, *, identity: Any = None, **keywords: Any) -> Any:
    """Turn a function of numbers into a ufunc, which runs wherever its arrays are.

        @xkern.vectorize(identity=0)
        def hypot(x, y):
            return math.sqrt(x * x + y * y)

    The ufunc broadcasts, promotes, and takes `out=` and `dtype=` as NumPy's do. One of two inputs
    also has `reduce`, `accumulate` and `outer`. `defvjp` gives it a derivative.

    `signatures`, such as `["float32(float32, float32)"]`, limit the types that it is compiled for;
    without them it is compiled for those of each call. `identity`, a number or "reorderable",
    promises that the function is associative and commutative, so that reductions can run as trees.

    Numba's `fastmath`, `locals` and `boundscheck` reach the compiler. Its `target`, `nopython`,
    `nogil` and `cache` are accepted and change nothing.
    """
    # Numba's types and signatures can be called too, but have no name of this kind.
    if callable(signatures) and hasattr(signatures, "__name__"):
        return Ufunc(signatures, None, identity, keywords)
    return lambda function: Ufunc(function, signatures, identity, keywords)


def guvectorize(
    signatures: Any = None, layout: str | None = None, *, identity: Any = None, **keywords: Any
) -> Callable[[_Function], Gufunc]:
    """Turn a function of rows into a generalised ufunc, which runs wherever its arrays are.

        @xkern.guvectorize("(n),(n)->()")
        def dot(x, y, out):
            out[0] = 0
            for i in range(len(x)):
                out[0] += x[i] * y[i]

    The layout names each argument's core dimensions, and the axes before those broadcast. Outputs
    are the last parameters; one without dimensions is written as `out[0]`.

    `signatures`, such as `["void(float32[:], float32[:], float32[:])"]`, may come before the
    layout. Without them, outputs have the promoted type of the inputs. The other keywords are
    those of `vectorize`; `identity` has no effect here.
    """
    if layout is None:
        signatures, layout = None, signatures
    if callable(layout):
        raise TypeError(
            f"{getattr(layout, '__name__', layout)} has no layout; decorate it as in "
            "@xkern.guvectorize('(n)->()')"
        )
    return lambda function: Gufunc(function, signatures, layout, keywords)
