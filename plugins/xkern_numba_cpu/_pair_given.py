"""Splits a matrix or product into a call that makes its scores, and one that is given them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from xkern.plugin import FrozenMap, Layout, Plan, Spec
from xkern_numba_cpu._pair_call import W
from xkern_numba_cpu._pair_plan import is_sharp, plan, slack

MOST_BYTES = 256 << 20
"""Of scratch for the scores."""

_PLAIN_DOTS = {dtype: np.array([1, 0], dtype) for dtype in ("float32", "float64")}


def plain_dots(dtype: str) -> tuple[int, int]:
    """The addresses of a gamma of 1 and a beta of 0."""
    numbers = _PLAIN_DOTS[dtype]
    return numbers.ctypes.data, numbers.ctypes.data + numbers.itemsize


def matrices(count: int, spec: Spec, dtype: str) -> Layout:
    n, m = spec.sizes["i"], spec.sizes["j"]
    return Layout((count, n, m), (n * m, m, 1), dtype, 16)


def raw_params(spec: Spec, share: float = 1) -> FrozenMap[Any]:
    """Those of a `pair_matrix` of s itself, over this share of the features."""
    if spec.params["form"] == "dot":
        return FrozenMap(spec.params, profile="polynomial", degree=1)
    return FrozenMap(spec.params, profile="squares", s0=slack(spec) * share, sharp=is_sharp(spec))


class Given(NamedTuple):
    """The call that is given its scores."""

    run: Callable[[Sequence[int], int, int, int], object]
    """Takes the whole call's addresses, that of the scores, its scratch and the stream."""
    scratch_bytes: int


def given(spec: Spec, scores: Layout, budget: int | None) -> Given | None:
    """None if it does not fit. The scores take the place of W, and it still packs one feature."""
    omitted = W - len(spec.operands)
    operands = *spec.operands, *[None] * omitted, scores
    sizes = FrozenMap(spec.sizes, k=1)
    found = plan(dataclasses.replace(spec, sizes=sizes, operands=operands, max_memory=budget))
    if not isinstance(found, Plan):
        return None
    absent = (0,) * omitted

    def run(addresses: Sequence[int], scores: int, scratch: int, stream: int) -> None:
        found.run((*addresses[:-1], *absent, scores, addresses[-1]), scratch, stream)

    return Given(run, found.scratch_bytes)
