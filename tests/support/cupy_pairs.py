"""What the tests of `cupy-rawkernel`'s pair kernels share."""

import dataclasses

import numpy as np
import pytest

from support.cuda_emulator import HOPPER, emulating, needs_emulator
from xkern._primitives.pairs import Profile
from xkern.testing import Target
from xkern.testing._pair_problems import make_problem
from xkern_cupy_rawkernel import _pair_matrix, _pair_methods, _pair_plan, _weight_products
from xkern_cupy_rawkernel._pair_times import Way

GAUSSIAN, LAPLACIAN = Profile("gaussian"), Profile("laplacian")
LINEAR = Profile("polynomial", 1)
EMULATED = [pytest.mark.cuda_toolchain, needs_emulator]
on_a_gpu = pytest.mark.parametrize(
    "target", [pytest.param("real", marks=pytest.mark.gpu)], indirect=True
)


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


@pytest.fixture(params=["small", "large"])
def in_place(request, monkeypatch):
    """Products with a panel pack nothing if they can, and have tiles of this size."""
    for name, share in ("_SHARES", 1e-20), ("_LARGE_SHARES", 1e9 * (request.param == "small")):
        monkeypatch.setattr(_weight_products, name, dict.fromkeys(("float32", "float64"), share))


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


def force(monkeypatch, plan):
    """Makes `plan(spec, gpu)` the way to every matrix, and gives the plans that it makes."""
    made = []

    def shortcut(spec, gpu, limit):
        def record():
            made.append(plan(spec, gpu))
            return made[-1]

        return Way(0, record)

    monkeypatch.setattr("xkern._dispatch._runners", {})
    monkeypatch.setattr(_pair_matrix, "shortcut", shortcut)
    return made
