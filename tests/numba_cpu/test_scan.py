"""Each way in which the CPU's scans move data and cut time. The conformance suite does the rest."""

import numpy as np
import pytest

pytest.importorskip("hypothesis")

import xkern
from xkern.testing import Target
from xkern.testing._scan_problems import Case

TARGET = Target("numba-cpu")


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        Case((35, 1024), 1, reverse=True),
        Case((33, 600), 1, order=2),
        Case((9, 2, 1100), 0, order=4, dtype="float16"),
        Case((90, 7, 5), 1, shared=True, layout="sliced", seed=4),
        Case((2, 7001), 1, order=2, reverse=True, regime="long memory"),
        Case((5003, 5), 0, regime="long memory", shared=True, seed=5),
    ],
    ids=lambda case: str(case.shape),
)
def test_with_and_without_a_tight_budget(case, backward):
    case.verify(TARGET, backward, threads=3)
    case.verify(TARGET, backward, max_memory=20_000)


def test_growth_in_the_last_few_steps_follows_the_loop():
    """The loop's state stays exactly 1, by rounding, where that of the summaries drifts."""
    gate = np.full(512 * 40 + 40, 1 - 2.0**-12, np.float32)
    x = np.full_like(gate, 2.0**-12 + 2.0**-26)
    gate[-20:], x[-20:] = 2.0**20, 1 - 2.0**20
    assert "40 segments" in str(xkern.explain(xkern.linear_scan, gate, x, 1))
    assert (xkern.linear_scan(gate, x, 1) == 1).all()
