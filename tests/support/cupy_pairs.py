"""What the tests of `cupy-rawkernel`'s pair kernels share."""

import dataclasses
import itertools

import numpy as np
import pytest

from support.cuda_emulator import HOPPER, emulating, needs_emulator
from xkern._primitives.pairs import Profile
from xkern.testing import Target
from xkern.testing._pair_problems import Problem, make_problem
from xkern_cupy_rawkernel import _pair_matrix, _pair_methods, _pair_plan

GAUSSIAN, LAPLACIAN = Profile("gaussian"), Profile("laplacian")
LINEAR = Profile("polynomial", 1)
EMULATED = [pytest.mark.cuda_toolchain, needs_emulator]


@pytest.fixture(
    params=[pytest.param("emulated", marks=EMULATED), pytest.param("real", marks=pytest.mark.gpu)]
)
def target(request):
    if request.param == "real":
        pytest.importorskip("cupy")
        yield Target("cupy-rawkernel", "cupy", "cuda")
    else:
        with emulating(HOPPER) as name:
            yield Target(name, "numpy", "cpu")


@pytest.fixture
def prepared(monkeypatch):
    """Small problems go to tensor cores too, unsliced, however many of their pairs need repair."""
    monkeypatch.setattr("xkern._dispatch._runners", {})
    for module in (_pair_methods, _pair_plan):
        monkeypatch.setattr(module, "repays_preparing", lambda *_: True)
    monkeypatch.setattr(_pair_plan, "_repair_limit", lambda _: 256)
    monkeypatch.setattr(_pair_matrix, "shortcut", lambda *_: None)


def cases(table):
    ids = [f"{form}-{profile.name}-d{sizes[3]}-t{sizes[4]}" for form, profile, sizes, _ in table]
    return pytest.mark.parametrize("case", table, ids=ids)


def verify(target, form, profile, sizes, clouds, dtype="float32", **changes):
    rng = np.random.default_rng(1)
    for cloud in clouds:
        problem = make_problem(rng, form, profile, sizes, cloud, dtype, offsets=form == "log")
        problem = dataclasses.replace(problem, **changes)
        if np.prod(sizes[:4]) > 3e6:
            problem.verify_sample(target, rng)
        else:
            problem.verify(target)


def lopsided(d, dtype, count=40):
    """A Gaussian matrix between points with two large features, and the others tiny and equal.

    In some pair, each run of any length is just under half a unit in the last place of its sum.
    The first and the last point of each side are 0.
    """
    x, y = np.zeros((2, 1, count, d), dtype)
    for row, (size, run) in enumerate(itertools.product((32.5, 65), 2.0 ** np.arange(7)), 1):
        tiny = np.sqrt(0.49 * np.spacing(x.dtype.type(size)) / run)
        x[0, row], y[0, row] = tiny, -tiny * (row % 2)
        x[0, row, :5:4] = np.sqrt([0.7502 * size, 0.2501 * size])
        y[0, row, :5:4] = x[0, row, :5:4] * [1, -1]
    return Problem("matrix", GAUSSIAN, [x, y, np.ones((1, 1), dtype), *[None] * 7], dtype, dtype)
