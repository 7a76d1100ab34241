"""A short call's jobs are listed once, and then run without Python between them."""

import os

import numpy as np
import pytest

pytest.importorskip("hypothesis")

import xkern
from xkern._options import usable_cores
from xkern._primitives.pairs import Profile
from xkern.kernels import Gaussian, Polynomial
from xkern.testing import Target
from xkern.testing._pair_problems import make_problem
from xkern_numba_cpu import _brief, _pair_native, _pool, _queue
from xkern_numba_cpu._jobs import Job

TARGET = Target("numba-cpu", "numpy", "cpu")
LAPLACIAN, CUBIC = Profile("laplacian"), Profile("polynomial", 3)


@pytest.fixture(autouse=True)
def replanned(monkeypatch):
    monkeypatch.setattr("xkern._dispatch._runners", {})


def test_links_are_the_words_that_follow_an_address():
    def run(addresses, scratch, stream):
        x, absent, out = addresses
        for step in 0, 24:
            words = [7, out - step, absent, scratch + step, 1 << 62, x, -3]
            _queue.submit(stream, Job(None, 1, np.array(words, np.int64).tobytes()))

    jobs = _queue.listed(run, [True, False, True])
    assert [job.links for job in jobs] == [((1, 2), (3, -1), (5, 0))] * 2
    assert np.frombuffer(jobs[1].record, np.int64).tolist() == [7, -24, 0, 24, 1 << 62, 0, -3]


@pytest.mark.parametrize(
    ("form", "profile", "sizes"),
    [
        ("symmetric", LAPLACIAN, (1, 300, 300, 20, 1)),
        ("matmul", LAPLACIAN, (2, 10, 5000, 3, 2)),
        ("matmul", LAPLACIAN, (1, 70, 83, 6500, 2)),
        ("matmul", CUBIC, (1, 3, 5, 4000, 1)),
        ("normal", LAPLACIAN, (2, 100, 70, 30, 1)),
        ("gradient", LAPLACIAN, (2, 100, 70, 5, 1)),
        ("gradient of W", CUBIC, (2, 1100, 20, 300, 1)),
    ],
    ids=str,
)
def test_listing_changes_no_bit(monkeypatch, form, profile, sizes):
    problem = make_problem(np.random.default_rng(0), form, profile, sizes, "normal")
    with monkeypatch.context() as patched:
        patched.setattr(_pair_native, "NATIVE_COST", 10**12)
        patched.setattr(_pool, "run", None)
        found = [problem.solve(TARGET) for _ in range(2)]
    for name in "xkern_numba_cpu._queue._MOST_JOBS", "xkern_numba_cpu._pair_native.NATIVE_COST":
        monkeypatch.setattr("xkern._dispatch._runners", {})
        monkeypatch.setattr(name, 0)
        np.testing.assert_equal(found, [problem.solve(TARGET)] * 2)


@pytest.mark.parametrize("most_jobs", [0, 128])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_numbers_reach_every_job(monkeypatch, most_jobs, dtype):
    monkeypatch.setattr(_queue, "_MOST_JOBS", most_jobs)
    x, y = np.random.default_rng(0).normal(size=(2, 70, 7000)).astype(dtype) / 80
    squares, products = ((x[:, None] - y) ** 2).sum(2), x @ y.T
    for number in 1.0, 2, 1.7, 3.3:
        found = xkern.kernel_matrix(Gaussian(number), x, y)
        np.testing.assert_allclose(found, np.exp(squares / number**2 / -2), rtol=1e-5)
        found = xkern.kernel_matmul(Polynomial(2, -number, 1 + number), x, y, x[:, 0] ** 2)
        wanted = (1 + number - number * products) ** 2 @ x[:, 0] ** 2
        np.testing.assert_allclose(found, wanted, rtol=1e-5)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity") or usable_cores() < 2, reason="affinity")
def test_workers_are_recruited_again_only_for_other_cores(monkeypatch):
    crews, recruit, cores = [], _brief.recruit, os.sched_getaffinity(0)
    monkeypatch.setattr(_brief, "recruit", lambda n: crews.append(recruit(n)) or crews[-1])
    x = np.random.default_rng(0).normal(size=(900, 3))

    def helpers():
        crews.clear()
        xkern.kernel_matmul(Gaussian(), x, x, x, threads=2)
        return {crew.helpers for crew in crews}

    assert [helpers() for _ in range(3)] == [{1}, set(), set()]
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert helpers() == {0}
    finally:
        os.sched_setaffinity(0, cores)
    assert helpers() == {1}
