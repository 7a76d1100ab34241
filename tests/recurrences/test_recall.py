"""A call that is recognised by its arguments gives what the long way would."""

import collections
import contextvars
import inspect
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xkern
from support.backends import installed
from support.scans import draw
from xkern import _dispatch, _recall
from xkern.plugin import Decline

GATE, X, INITIAL, U = (a.astype(np.float32) for a in draw("real", (8, 8), (8, 8), (8,), (8, 8, 4)))


@pytest.fixture(autouse=True)
def long_ways(monkeypatch):
    """Gets an item for each call that is not recognised."""
    calls, resolve = [], _recall.resolve
    monkeypatch.setattr(_dispatch, "_runners", {})
    monkeypatch.setattr(_recall, "resolve", lambda given: calls.append(1) or resolve(given))
    for name in "XKERN_BACKEND", "XKERN_MAX_MEMORY", "XKERN_THREADS":
        monkeypatch.delenv(name, raising=False)
    return calls


@pytest.fixture
def recognised(long_ways):
    def recognised(call):
        long_ways.clear()
        call()
        return not long_ways

    return recognised


@pytest.fixture
def known(recognised):
    """Repeats a call until it is recognised, and gives its result."""

    def known(call):
        first, _ = call(), call()
        assert recognised(call)
        np.testing.assert_equal(call(), first)
        return call()

    return known


def scan(gate=GATE, x=X, initial=None, **keywords):
    return xkern.linear_scan(gate, x, initial, **{"axis": 1, **keywords})


def assert_is_right(*arguments, **keywords):
    found, expected = (
        scan(*arguments, **keywords),
        scan(*arguments, **keywords, backend="reference"),
    )
    assert type(found) is np.ndarray
    assert found.dtype == expected.dtype
    assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_calls_of_one_shape_that_take_turns_are_all_recognised(known, recognised):
    variants = [
        {"axis": axis, "reverse": reverse, "semiring": semiring, "initial": initial, "x": x}
        for axis in (0, 1, -1, np.int64(-2))
        for reverse in (False, True)
        for semiring in ("real", "max-plus")
        for initial in (None, INITIAL, 2)
        for x in (X, X.T, X.astype(np.float64))
        if not (initial is INITIAL and x.dtype != INITIAL.dtype)
    ]
    for variant in variants:
        variant["gate"] = GATE.astype(variant["x"].dtype)
        known(lambda variant=variant: scan(**variant))
    for variant in variants:
        assert recognised(lambda variant=variant: scan(**variant))
        assert_is_right(**variant)


def test_many_layouts_of_one_shape_in_turn_are_all_recognised(recognised):
    gates = [np.resize(GATE, (8, 8 + n))[:, :8] for n in range(3 * _dispatch.NEWEST)]
    for gate in gates * 2:
        scan(gate)
    for gate in gates:
        assert recognised(lambda gate=gate: scan(gate))
        assert_is_right(gate)


def test_equal_settings_need_not_be_the_same_objects(known, recognised):
    known(lambda: scan(semiring="max-plus", max_memory=None, threads=1000))
    semiring, threads = pickle.loads(pickle.dumps(("max-plus", 1000)))
    assert recognised(lambda: scan(semiring=semiring, max_memory=None, threads=threads))


def test_rrnn_gives_two_new_arrays(known):
    states, last = known(lambda: xkern.rrnn(U, 0.5, axis=0, epsilon=2))
    found = xkern.rrnn(U, 0.25, axis=0, epsilon=-1)
    assert type(found) is tuple
    assert not np.shares_memory(found[0], states)
    expected = xkern.rrnn(U, 0.25, axis=0, epsilon=-1, backend="reference")
    for result, wanted in zip(found, expected, strict=True):
        assert_allclose(result, wanted, rtol=1e-4, atol=1e-5)
    assert_array_equal(last, states[-1])


@pytest.mark.parametrize(
    "keywords",
    [
        {"axis": True},
        {"axis": 1.0},
        {"axis": [1]},
        {"axis": None},
        {"axis": 2},
        {"reverse": 0},
        {"reverse": np.zeros(2)},
        {"semiring": ["real"]},
        {"semiring": b"real"},
        {"semiring": "Real"},
        {"threads": True},
        {"threads": 1.0},
        {"threads": {}},
        {"thread": 1},
        {"gate": None},
        {"gate": 1j},
        {"initial": "1"},
        {f"option{n}": n for n in range(40)},
    ],
    ids=lambda keywords: str(keywords)[:24],
)
def test_bad_arguments_raise_as_in_a_first_call(known, keywords):
    with pytest.raises((TypeError, ValueError)) as first:
        scan(**keywords)
    for good in {}, {"threads": 1}, {"gate": 1}, {"initial": 1}:
        known(lambda good=good: scan(**good))
    with pytest.raises(first.type) as later:
        scan(**keywords)
    assert str(later.value) == str(first.value)


def test_a_setting_that_can_change_is_read_anew():
    class Axis(int):
        def __int__(self):
            return self.value

    axis = Axis()
    for axis.value in 0, 0, 0, 1:
        assert_array_equal(scan(axis=axis), scan(axis=axis.value))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", [float, int, np.float32, np.float64])
def test_numbers_are_read_in_every_call(known, recognised, dtype, kind):
    x = X.astype(dtype)
    known(lambda: scan(kind(0.5), x, 1))
    for gate, initial in (0.1, -1), (-1.0, 2**24 + 1), (0, 2**53 - 1), (1e-50, 0):
        gate = kind(gate)
        assert recognised(lambda gate=gate, initial=initial: scan(gate, x, initial))
        # A list takes the long way, and joins the arrays' type as a number does.
        assert_array_equal(scan(gate, x, initial), scan([gate], x, [initial]), strict=True)
    for initial in 2**53 + 1, True, 2.0, np.array(2.0), [2.0]:
        assert not recognised(lambda initial=initial: scan(kind(0.5), x, initial))
        assert_is_right(kind(0.5), x, initial)
    known(lambda: scan(0.5, x, 1.0))
    for initial in np.inf, np.nan:
        assert_is_right(0.5, x, initial)
    known(lambda: scan(0.5, x, 1))
    with pytest.raises((OverflowError, TypeError)):
        scan(0.5, x, 10**400)


def test_a_number_is_not_taken_for_an_array_of_another_type(known):
    x = X.astype(np.float64)
    known(lambda: scan(np.array(0.1, np.float32), x))
    assert_array_equal(scan(0.1, x), scan(np.array(0.1), x))


def test_other_arrays_take_the_long_way(known, recognised):
    class Subclass(np.ndarray):
        pass

    known(scan)
    assert not recognised(lambda: scan(GATE.view(Subclass)))
    for change in (
        lambda a: a.view(Subclass),
        lambda a: a.astype(">f4"),
        lambda a: (a * 2).astype(np.int32),
        lambda a: a[::-1],
    ):
        for _ in range(3):
            assert_is_right(change(GATE), X)
            assert_is_right(GATE, change(X))
    with pytest.raises(TypeError, match="mask"):
        scan(np.ma.masked_less(GATE, 0.5))
    out = np.empty_like(X)
    assert scan(out=out) is out


def test_blocks_keywords_and_explain(known, recognised):
    def in_block(**keywords):
        with xkern.options(**keywords):
            return scan()

    calls = [scan, lambda: scan(threads=1), lambda: in_block(threads=1)]
    for call in calls:
        known(call)
    assert all(map(recognised, calls))
    for call in scan, in_block:
        with pytest.raises(xkern.BackendError):
            call(backend="absent")
    for call in calls:
        assert xkern.explain(call).backend == "numba-cpu"


def test_a_block_belongs_to_its_thread(known):
    expected = known(scan)
    with xkern.options(backend="absent"), ThreadPoolExecutor(1) as pool:
        context = contextvars.Context()
        assert_array_equal(pool.submit(context.run, scan).result(), expected)
        with pytest.raises(xkern.BackendError):
            scan()


@pytest.mark.parametrize(
    ("name", "good"),
    [("XKERN_BACKEND", "numba-cpu"), ("XKERN_MAX_MEMORY", " "), ("XKERN_THREADS", "1")],
)
def test_variables_that_change(monkeypatch, known, name, good):
    for change in lambda: None, lambda: monkeypatch.setenv(name, good):
        change()
        known(scan)
        monkeypatch.setenv(name, "absent")
        with pytest.raises((ValueError, xkern.BackendError), match="absent"):
            scan()
        monkeypatch.delenv(name)


def test_a_block_that_undoes_a_variable_does_not_outlast_itself(monkeypatch, known):
    monkeypatch.setenv("XKERN_BACKEND", "absent")
    with xkern.options(backend=None):
        known(scan)
    with pytest.raises(xkern.BackendError):
        scan()


@pytest.mark.parametrize("kind", [dict, collections.UserDict, "data"])
def test_an_environment_that_is_replaced(monkeypatch, known, kind):
    known(scan)
    if kind == "data":
        monkeypatch.setattr(os.environ, "_data", {os.environ.encodekey("XKERN_BACKEND"): b"absent"})
    else:
        monkeypatch.setattr(os, "environ", kind())
        for _ in range(3):
            scan()
        os.environ["XKERN_BACKEND"] = "absent"
    with pytest.raises(xkern.BackendError):
        scan()


def test_a_variable_that_changes_during_a_call(monkeypatch):
    environment = _recall.environment
    scan()
    with monkeypatch.context() as patch:
        changed = lambda: monkeypatch.setenv("XKERN_BACKEND", "absent") or environment()  # noqa: E731
        patch.setattr(_recall, "environment", changed)
        scan()
    with pytest.raises(xkern.BackendError):
        scan()


def test_it_is_dropped_with_the_runners(monkeypatch, known, recognised):
    for drop in _dispatch._runners.clear, lambda: monkeypatch.setattr(_dispatch, "_runners", {}):
        known(scan)
        drop()
        assert not recognised(scan)
    known(scan)
    with installed("new", lambda spec: Decline("no")):
        assert not recognised(scan)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_process_plans_anew(known, recognised):
    expected = known(scan)
    if not (child := os.fork()):
        try:
            os._exit(recognised(scan) or not np.array_equal(known(scan), expected))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_many_shapes_stay_within_the_limit(monkeypatch, recognised):
    monkeypatch.setattr(_dispatch, "CACHE_LIMIT", 64)
    arrays = [np.ones((2, n), np.float32) for n in range(1, 100)]
    for x in arrays * 2:
        for _ in range(3):
            assert scan(x, x)[1, -1] == x.shape[1]
        assert len(_dispatch._runners) <= 64
    _dispatch._runners.clear()
    for x in arrays[:20] * 2:
        scan(x, x)
    assert all(recognised(lambda x=x: scan(x, x)) for x in arrays[:20])


def test_threads_run_a_call_that_is_being_dropped(known):
    # Tasks of this size let go of the GIL.
    gate, x = (a.astype(np.float32) for a in draw("real", (70, 99), (70, 99)))
    expected, done = known(lambda: scan(gate, x)), threading.Event()

    def agrees():
        try:
            return all(np.array_equal(scan(gate, x), expected) for _ in range(500))
        finally:
            done.set()

    with ThreadPoolExecutor(3) as pool:
        results = [pool.submit(agrees) for _ in range(3)]
        while not done.wait(0.002):
            with _dispatch._insertion:
                _dispatch._runners.clear()
        assert all(result.result() for result in results)


def test_references_are_neither_kept_nor_lost(known):
    gate, x = float("0.5"), X.copy()
    before = sys.getrefcount(x)
    calls = [lambda: scan(gate, x), lambda: xkern.rrnn(U, axis=0), lambda: scan(np.inf, x[:0])]
    known(calls[0]), known(calls[1]), calls[2]()
    assert sys.getrefcount(x) == before
    entries = [entry for key, entry in _dispatch._runners.items() if type(key) is int]
    counted = gate, x, x.dtype, None, *entries
    counts, blocks = list(map(sys.getrefcount, counted)), sys.getallocatedblocks()
    for _ in range(2000):
        calls[0](), calls[1]()
        _recall._find({}, (x,), ([],), (), {})
    assert_allclose(list(map(sys.getrefcount, counted)), counts, atol=200, rtol=0)
    assert sys.getallocatedblocks() < blocks + 500


@pytest.mark.parametrize("function", [xkern.linear_scan, xkern.rrnn])
def test_the_public_functions_are_plain(function):
    assert inspect.isfunction(function)
    assert pickle.loads(pickle.dumps(function)) is function
