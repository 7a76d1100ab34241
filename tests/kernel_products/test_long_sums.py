"""Every backend keeps the bound where all the roundings of a distance go one way."""

import pytest

pytest.importorskip("hypothesis")

from support.lopsided import lopsided
from support.targets import MAIN, params, require


@pytest.mark.parametrize("target", params(MAIN))
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_small_terms_after_large_ones_are_kept(target, dtype):
    require(target)
    for d in (64, 2048, 40_000):
        lopsided(d, dtype, 16).verify(target)
