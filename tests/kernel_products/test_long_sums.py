"""Every backend keeps the bound where all the roundings of a sum go one way."""

import dataclasses

import pytest

pytest.importorskip("hypothesis")

from support.lopsided import lopsided, lopsided_vectors
from support.targets import MAIN, params, require


@pytest.mark.parametrize("target", params(MAIN))
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_small_terms_after_large_ones_are_kept(target, dtype):
    require(target)
    for d in (64, 2048, 40_000):
        lopsided(d, dtype, 16).verify(target)


@pytest.mark.parametrize("target", params(MAIN))
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_gradient_keeps_small_vectors_after_a_large_one(target, dtype):
    require(target)
    problem = lopsided_vectors(40_000, dtype)
    dataclasses.replace(problem, form="moment").verify(target)
    if target.backend != "numba-cuda":  # It has moments only.
        problem.verify(target)
