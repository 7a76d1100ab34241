"""Every backend against every other, on the same drawn inputs."""

import itertools

import numpy as np
import pytest

from support.targets import MAIN, obstacle, require
from xkern.testing._drawing import for_all
from xkern.testing._exp_problems import problems


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_backends_agree_within_the_bound(device):
    targets = [t for t in MAIN if t.device == "cpu" and not obstacle(t)]
    if device == "cuda":
        targets += [require(t) for t in MAIN if t.device == "cuda"]

    def compare(problem):
        expected = problem.expected()
        decided = ~expected.may_overflow
        allowed = 2 * np.nan_to_num(expected.tolerance, posinf=np.inf)[decided]
        results = {t: problem.solve(t).astype(np.float64)[decided] for t in targets}
        for (one, x), (other, y) in itertools.combinations(results.items(), 2):
            with np.errstate(invalid="ignore"):
                close = (abs(x - y) <= allowed) | (x == y) | (np.isnan(x) & np.isnan(y))
            assert close.all(), f"{one} and {other} differ"

    for_all(targets[0], problems(("float32", "float64", "float16"), limit=40_000), compare)
