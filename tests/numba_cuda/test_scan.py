"""The scan kernel in the simulator, on blocks of two warps. A GPU runs the conformance suite."""

import numpy as np
import pytest

import xkern
from support.scans import cut_in_segments
from support.simulator import run_simulated
from xkern.testing import Target

pytestmark = pytest.mark.cuda_toolchain


def simulated_target():
    from xkern_numba_cuda._planners import scan

    scan.THREADS = 64
    return Target("numba-cuda")


def tiles():
    from xkern.testing._scan_problems import Case

    target = simulated_target()
    for case in (
        Case((1, 301), 1),
        Case((3, 43), 1, "log", reverse=True, regime="padded"),
        Case((19, 5), 0, "max-times", shared=True, dtype="float16", seed=3),
        Case((3, 40), 0, "max-plus", 2, layout="sliced", dtype="float64"),
        Case((2, 21), 1, "real", 3, reverse=True),
    ):
        case.verify(target)
        case.verify(target, backward=True)


def segments():
    from xkern.testing._scan_problems import Case

    target = simulated_target()
    gate = np.full((70, 3), 0.5, np.float32)
    gate[:, 1] = 2
    with cut_in_segments(lanes=16, slots=2):
        Case((27, 3), 0, "real", 2, regime="long memory").verify(target, backward=True)
    with cut_in_segments(lanes=16, slots=4):
        assert (target.call(xkern.linear_scan, gate, 1 - gate, 1, axis=0) == 1).all()
    assert (target.call(xkern.linear_scan, gate[:, 1], -1, 1) == 1).all()


@pytest.mark.parametrize("scenario", [tiles, segments])
def test_simulated(scenario):
    pytest.importorskip("hypothesis")
    run_simulated(scenario)
