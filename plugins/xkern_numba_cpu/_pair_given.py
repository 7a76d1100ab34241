"""Splits a matrix or product into a call that makes its scores, and one that is given them."""

from __future__ import annotations

import dataclasses
from typing import Any

from xkern.plugin import FrozenMap, Layout, Spec
from xkern_numba_cpu._pair_call import W
from xkern_numba_cpu._pair_plan import is_sharp, slack

MOST_BYTES = 256 << 20
"""Of scratch for the scores."""


def matrices(count: int, spec: Spec, dtype: str) -> Layout:
    n, m = spec.sizes["i"], spec.sizes["j"]
    return Layout((count, n, m), (n * m, m, 1), dtype, 16)


def raw_params(spec: Spec, share: float = 1) -> FrozenMap[Any]:
    """Those of a `pair_matrix` of s itself, over this share of the features."""
    if spec.params["form"] == "dot":
        return FrozenMap(spec.params, profile="polynomial", degree=1)
    return FrozenMap(spec.params, profile="squares", s0=slack(spec) * share, sharp=is_sharp(spec))


def given(spec: Spec, dtype: str, budget: int | None) -> Spec:
    """The call with its scores in the place of W. It still packs the first feature."""
    absent = (None,) * (W - len(spec.operands))
    operands = *spec.operands, *absent, matrices(spec.sizes["g"], spec, dtype)
    sizes = FrozenMap(spec.sizes, k=1)
    return dataclasses.replace(spec, sizes=sizes, operands=operands, max_memory=budget)
