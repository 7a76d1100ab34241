"""Hypothesis strategies that the checks share."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from xkern._interop.library import numpy_dtype
from xkern.testing._target import Target

_T = TypeVar("_T")

EDGES = (1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257, 513)
"""Lengths around the edges of vectors, warps and tiles."""
LAYOUTS = ("contiguous", "transposed", "sliced", "offset", "reversed", "read-only")

generators = st.integers(0, 2**32).map(np.random.default_rng)
layouts = st.sampled_from(LAYOUTS)


def for_all(target: Target, strategy: st.SearchStrategy[_T], test: Callable[[_T], None]) -> None:
    """Run `test` on `target.examples` values, the same ones for the same `XKERN_TEST_SEED`."""

    @settings(
        max_examples=target.examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
        # Values come from a drawn seed, which shrinking cannot simplify.
        phases=[Phase.generate],
    )
    @given(strategy)
    def run(value: _T) -> None:
        test(value)

    if chosen := os.environ.get("XKERN_TEST_SEED"):
        run = seed(chosen)(run)
    run()


@st.composite
def lengths(draw: st.DrawFn, count: int, limit: int) -> tuple[int, ...]:
    """`count` lengths from `EDGES` whose product is at most `limit`."""
    rng = draw(generators)
    drawn: list[int] = []
    for _ in range(count):
        drawn.append(int(rng.choice([n for n in EDGES if n * math.prod(drawn) <= limit])))
    return tuple(draw(st.permutations(drawn)))


def rounded(x: Any, dtype: str) -> np.ndarray:
    """`x` as an array of `dtype`, overflowing silently."""
    with np.errstate(all="ignore"):
        return np.asarray(x).astype(numpy_dtype(dtype))


def laid_out(x: np.ndarray, layout: str) -> np.ndarray:
    """The same values in one of `LAYOUTS`. Gaps in memory hold NaN, or 99 for integers."""
    gap = 99 if x.dtype.kind in "biu" else np.nan
    if layout == "read-only":
        x = x.copy()
        x.flags.writeable = False
    elif layout == "offset":
        x = np.concatenate([np.full(1, gap, x.dtype), x.ravel()])[1:].reshape(x.shape)
    elif x.ndim and layout == "transposed":
        x = np.asfortranarray(x)
    elif x.ndim and layout == "reversed":
        x = np.flip(np.flip(x).copy())
    elif x.ndim and layout == "sliced":
        wide = np.full((*x.shape[:-1], 2 * x.shape[-1] + 1), gap, x.dtype)
        wide[..., 1::2] = x
        x = wide[..., 1::2]
    return x


def limits(dtype: str) -> Any:
    """`numpy.finfo`, also of bfloat16."""
    if dtype == "bfloat16":
        import ml_dtypes

        return ml_dtypes.finfo(ml_dtypes.bfloat16)
    return np.finfo(dtype)
