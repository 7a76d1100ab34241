"""Small scans that are repeated natively see all that the first call saw."""

import os
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xkern
from support.scans import draw, rrnn_loop, scan_loop
from xkern import _dispatch
from xkern._interop.numpy_arrays import LIBRARY
from xkern_numba_cpu._brief import Brief

pytestmark = pytest.mark.usefixtures("unplanned")


@pytest.fixture
def unplanned(monkeypatch):
    monkeypatch.setattr(_dispatch, "_runners", {})


def arrays(*shapes):
    return [a.astype(np.float32) for a in draw("real", *shapes)]


def check(gate, x, initial=None, **keywords):
    """Twice, so that the second call is a known one."""
    dtype = np.result_type(gate, x)
    start = np.zeros((), dtype) if initial is None else initial
    expected = scan_loop(np, np.array(gate, dtype), np.array(x, dtype), start)
    for _ in range(2):
        states = xkern.linear_scan(gate, x, initial, axis=0, **keywords)
        assert_array_equal(states, expected, strict=True)
        assert type(states) is np.ndarray
        assert states.flags.carray
        assert states.flags.owndata


def natives():
    known = _dispatch._runners.items()
    return [call for key, calls in known if type(key) is tuple and len(key) == 3 for call in calls]


@pytest.mark.parametrize("shape", [(9, 16), (70, 99), (2, 600)], ids=["sweep", "direct", "short"])
def test_a_known_call_runs_no_python_below_repeat(monkeypatch, shape):
    gate, x, initial = arrays(shape, shape, shape[1:])
    for start in None, initial, initial[0, ...]:
        check(gate, x, start)
    monkeypatch.setattr(LIBRARY, "glance", lambda _: pytest.fail("took the long way"))
    # An unpickled type is equal to NumPy's own, but another object.
    gate, x = pickle.loads(pickle.dumps((x, gate)))
    gate.flags.writeable = False
    for start in None, initial + 1, initial[4, ...]:
        check(gate, x, start)


def test_both_results_of_an_rrnn_are_new():
    u, initial, epsilon = arrays((5, 16, 4), (16, 2), (16,))
    given = [(u + n, initial + n, epsilon + n) for n in range(3)]
    found = [xkern.rrnn(u, initial, epsilon=epsilon, axis=0) for u, initial, epsilon in given]
    assert natives()
    for arguments, results in zip(given, found, strict=True):
        for result, expected in zip(results, rrnn_loop(np, *arguments), strict=True):
            assert_array_equal(result, expected, strict=True)


class Subclass(np.ndarray):
    pass


def unaligned(x):
    moved = np.ndarray(x.shape, x.dtype, bytearray(x.nbytes + 1), 1)
    moved[...] = x
    return moved


CHANGES = {
    "strides": lambda x: x[::-1],
    "bytes": lambda x: x.view(x.dtype.newbyteorder()),
    "unaligned": unaligned,
    "fewer axes": lambda x: x[0],
    "shared": lambda x: x[:1],
    "subclass": lambda x: x.view(Subclass),
}


@pytest.mark.parametrize("name", CHANGES)
def test_another_layout_is_not_taken_for_the_known_one(name):
    # These are small numbers in either order of bytes.
    gate, x = (np.round(a * 4) / 4 + 2 for a in arrays((3, 16), (3, 16)))
    check(gate, x)
    (native,) = natives()
    changed = CHANGES[name](gate)
    assert native((changed, x, None)) is None
    assert native((x, changed, None)) is None
    check(changed, x)
    check(gate, x)


def test_only_arrays_and_nones_in_their_own_places_are_taken():
    gate, x = arrays((9, 16), (9, 16))
    check(gate, x)
    (native,) = natives()
    assert len(native((gate, x, None))) == 1
    for other in (gate, x), [gate, x, None], (gate, x, None, None), (None, x, None), None:
        assert native(other) is None
    for initial in x[0], x[0, 0], x[0, 0, ...], 0.0, [0.0], False:
        assert native((gate, x, initial)) is None


@pytest.mark.filterwarnings("ignore:Setting the dtype:DeprecationWarning")
def test_an_array_that_changes_in_place():
    gate, x = arrays((9, 16), (9, 16))
    check(gate, x)
    gate.dtype = np.int32
    expected = xkern.linear_scan(gate, x, axis=0, backend="reference")
    assert_array_equal(xkern.linear_scan(gate, x, axis=0), expected, strict=True)
    gate.dtype = np.float32
    gate.resize((16, 9))
    with pytest.raises(ValueError, match="do not broadcast"):
        xkern.linear_scan(gate, x, axis=0)


def test_settings_and_options_are_read_in_every_call(monkeypatch):
    gate, x = arrays((16, 16), (16, 16))
    check(gate, x)
    assert_array_equal(xkern.linear_scan(gate, x, axis=1).T, xkern.linear_scan(gate.T, x.T, axis=0))
    for keywords in {"axis": True}, {"axis": 1.0}, {"axis": 0, "reverse": 0}:
        with pytest.raises(TypeError):
            xkern.linear_scan(gate, x, **keywords)
    assert xkern.explain(xkern.linear_scan, gate, x, axis=0).backend == "numba-cpu"
    with xkern.options(backend="absent"), pytest.raises(xkern.BackendError):
        check(gate, x)
    for environ in os.environ, {}:
        monkeypatch.setattr(os, "environ", environ)
        check(gate, x)
        monkeypatch.setitem(environ, "XKERN_BACKEND", "absent")
        with pytest.raises(xkern.BackendError):
            check(gate, x)
        with xkern.options(backend=None):
            check(gate, x)


def test_a_call_with_scratch_is_native():
    gate, x = arrays((9, 16), (9, 16))
    gate = gate.astype(np.float16)
    assert xkern.explain(xkern.linear_scan, gate, x, axis=0, max_memory=20_000).scratch_bytes
    check(gate, x, max_memory=20_000)
    assert natives()


def test_a_call_of_several_launches_is_not_native():
    check(*(a[:, :2, :2, :2, :2, :8] for a in arrays(*[(2, 3, 3, 3, 3, 9)] * 2)))
    assert not natives()


def test_few_layouts_of_one_shape_are_tried():
    gate, x = arrays((9, 32), (9, 16))
    for width in range(16, 24):
        check(gate[:, :width].copy()[:, :16], x)
    assert len(natives()) == _dispatch.NEWEST


def test_references_are_neither_kept_nor_lost():
    gate, x = arrays((9, 16), (9, 16))
    check(gate, x)
    (native,) = natives()
    counted = gate, x, x.dtype, None
    before = list(map(sys.getrefcount, counted))
    for _ in range(1000):
        assert native((gate, x, x)) is None
        assert list(map(sys.getrefcount, native((gate, x, None)))) == [2]
    np.testing.assert_allclose(list(map(sys.getrefcount, counted)), before, atol=200, rtol=0)


def test_errors_reach_the_caller():
    gate, x = arrays((9, 16), (9, 16))
    check(gate, x)
    (run,) = (r.launch for r in _dispatch._runners.values() if hasattr(r, "launch"))
    assert isinstance(run, Brief)
    for addresses in None, ["0"] * 4:
        with pytest.raises(TypeError):
            run(addresses, 0, 0)
    operands, small, huge = (gate, x, None), ((1,), x.dtype), ((2**62,), x.dtype)
    with pytest.raises(ValueError, match="too big"):
        run.for_arrays(operands, (small, huge), 0, None)(operands)
    with pytest.raises(MemoryError):
        run.for_arrays(operands, (small,), 2**62, None)(operands)


@pytest.mark.parametrize("shape", [(70, 99), (9, 16)], ids=["without the GIL", "with it"])
def test_threads_share_one_known_call(shape):
    gate, x = arrays(shape, shape)
    inputs = [x + n for n in range(4)]
    expected = [xkern.linear_scan(gate, x, axis=0) for x in inputs]

    def agrees(x, expected):
        return all((xkern.linear_scan(gate, x, axis=0) == expected).all() for _ in range(300))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, inputs, expected))


def test_a_scan_that_threads_would_slow_is_native():
    check(*arrays((2, 100_003), (2, 100_003)), threads=4)
    assert natives()
