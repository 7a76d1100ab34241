"""The keywords of every operation, their defaults and their order of precedence."""

import asyncio
import re
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xkern
from support.backends import installed
from xkern._options import resolve, usable_cores
from xkern.plugin import Decline

A = np.zeros((2, 3), np.float32)


def chosen(**keywords):
    return xkern.explain(xkern.exp_matmul, A, **keywords).backend


def spec_of(**keywords):
    """What a backend is told about a call."""
    seen = []
    with installed("spy", lambda spec: seen.append(spec) or Decline("it only looks")):
        xkern.exp_matmul(A, **keywords)
    return seen[0]


def test_a_keyword_wins_over_a_block_and_a_block_over_the_environment(monkeypatch):
    assert chosen() == "numba-cpu"
    monkeypatch.setenv("XKERN_BACKEND", "reference")
    assert chosen() == "reference"
    with xkern.options(backend="numba-cpu"):
        assert chosen() == chosen(backend=None) == "numba-cpu"
        assert chosen(backend="reference") == "reference"
    assert chosen() == "reference"


def test_blocks_nest_and_end_with_an_exception():
    with xkern.options(backend="reference", threads=3):
        with pytest.raises(KeyError), xkern.options(backend=None):
            assert spec_of().threads == 3
            raise KeyError
        assert chosen() == "reference"
    assert chosen() == "numba-cpu"


def test_a_block_stays_in_its_thread():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(chosen).result()
        with xkern.options(backend="reference"):
            assert pool.submit(chosen).result() == "numba-cpu"


def test_a_block_stays_in_its_task():
    async def task(backend):
        with xkern.options(backend=backend):
            await asyncio.sleep(0)
            return chosen()

    async def both():
        return await asyncio.gather(task("reference"), task("numba-cpu"))

    assert asyncio.run(both()) == ["reference", "numba-cpu"]


def test_the_environment_sets_memory_and_threads(monkeypatch):
    assert spec_of().threads == usable_cores()
    assert spec_of().max_memory is None
    monkeypatch.setenv("XKERN_THREADS", "5")
    monkeypatch.setenv("XKERN_MAX_MEMORY", "1 MB")
    assert spec_of().threads == 5
    assert 999_000 < spec_of().max_memory <= 1_000_000
    monkeypatch.setenv("XKERN_THREADS", "many")
    with pytest.raises(ValueError, match="XKERN_THREADS"):
        xkern.exp_matmul(A)


@pytest.mark.parametrize(
    ("text", "size"),
    [("512MiB", 512 << 20), ("2 GB", 2 * 10**9), ("1.5gib", 3 << 29), ("900000", 900_000)],
)
def test_sizes_may_be_spelled(text, size):
    assert spec_of(max_memory=text).max_memory == spec_of(max_memory=size).max_memory


@pytest.mark.parametrize(
    ("keyword", "value", "error"),
    [
        ("backend", 3, TypeError),
        ("backend", "numba", xkern.BackendError),
        ("max_memory", "lots", ValueError),
        ("max_memory", -1, ValueError),
        ("max_memory", float("nan"), ValueError),
        ("max_memory", True, TypeError),
        ("compute_dtype", "float16", ValueError),
        ("stream", "default", TypeError),
        ("threads", 0, ValueError),
        ("threads", 1.5, TypeError),
        ("progress", "yes", TypeError),
        ("device", "gpu", ValueError),
        ("thread", 1, TypeError),
    ],
)
def test_a_bad_option_is_named(keyword, value, error):
    with pytest.raises(error, match=keyword):
        xkern.exp_matmul(A, **{keyword: value})


@pytest.mark.parametrize("backend", ["reference", "numba-cpu"])
def test_compute_dtype_changes_the_arithmetic_and_not_the_result_type(backend):
    a, u = np.array([[0, 2.0**-30]], np.float32), np.array([1, -1], np.float32)
    wide = xkern.exp_matmul(a, u=u, compute_dtype="float64", backend=backend)
    np.testing.assert_allclose(wide, np.float32([2.0**-30]), rtol=1e-4, strict=True)
    narrow = xkern.exp_matmul(A.astype(np.float64), compute_dtype=np.float32, backend=backend)
    np.testing.assert_allclose(narrow, np.full(2, 3.0), rtol=1e-6, strict=True)


@pytest.mark.parametrize("backend", ["reference", "numba-cpu"])
def test_progress_shows_a_bar_only_when_asked(backend, capsys):
    xkern.exp_matmul(A, backend=backend)
    assert capsys.readouterr().err == ""
    xkern.exp_matmul(A, backend=backend, progress=True)
    assert "exp_dot" in capsys.readouterr().err


@pytest.mark.parametrize("backend", [None, "reference", "numba-cpu"])
@pytest.mark.parametrize("operation", [xkern.exp_matmul, xkern.exp_cost_sum])
def test_the_least_budget_that_an_error_names_works(operation, backend):
    rng = np.random.default_rng(0)
    a, c = rng.normal(size=(5, 7)), rng.normal(size=(3, 7))
    try:
        got = operation(a, c, backend=backend, max_memory=1)
    except MemoryError as error:
        least = int(re.findall(r"least that works is (\d+)", str(error))[0])
        got = operation(a, c, backend=backend, max_memory=least)
        with pytest.raises(MemoryError):
            operation(a, c, backend=backend, max_memory=least - 1)
    np.testing.assert_allclose(got, operation(a, c), rtol=1e-12)


def test_the_reference_refuses_a_budget_of_one_byte():
    with pytest.raises(MemoryError, match="max_memory is 1 bytes"):
        xkern.exp_cost_sum(A, backend="reference", max_memory=1)


def test_the_arrays_own_device_may_be_named():
    assert chosen(device="cpu") == "numba-cpu"


@pytest.mark.parametrize("equal", [True, 1.0])
def test_an_option_is_checked_although_an_equal_one_has_passed(equal):
    xkern.exp_matmul(A, threads=1)
    with pytest.raises(TypeError, match="threads"):
        xkern.exp_matmul(A, threads=equal)


def test_no_options_outlive_their_stream():
    class Stream:
        ptr = 7

    stream = Stream()
    alive = weakref.ref(stream)
    with xkern.options(stream=stream):
        assert resolve({"threads": 1}).stream.owner is stream
    assert resolve({"stream": stream}).stream.owner is stream
    del stream
    assert alive() is None
