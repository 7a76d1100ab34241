"""Code written for Numba's decorators gives the same answers under xkern's."""

import concurrent.futures
import math
import pickle

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xkern
from xkern.testing._check_ufuncs import add, dot

RNG = np.random.default_rng(0)
TABLE = np.array([3.0, 5.0, 7.0])


@numba.njit
def square(x):
    return x * x


def both(name, function, *args, **keywords):
    return [getattr(module, name)(*args, **keywords)(function) for module in (numba, xkern)]


def test_a_ufunc_with_keywords_a_helper_and_a_table():
    def blend(x, n):
        return math.sqrt(square(x) + TABLE[n % 3])

    theirs, ours = both(
        "vectorize", blend, ["f8(f8, i8)"], target="cpu", nopython=True, cache=False
    )
    x, n = RNG.random((4, 1)), np.arange(5, dtype=np.int32)
    assert_array_equal(ours(x, n), theirs(x, n), strict=True)
    assert (ours.nin, ours.nout, ours.__name__) == (2, 1, "blend")


def test_a_helper_with_array_signatures_takes_the_read_only_rows():
    @numba.njit("i8(f8[:], f8[:])")
    def copy_first(x, into):
        into[0] = x[0]
        return x[1]

    @xkern.guvectorize(["void(f8[:], f8[:])"], "(n)->()")
    def first_two(x, out):
        truncated = copy_first(x, into=out)
        out[0] += truncated

    assert first_two([0.25, 2.5]) == 2.25
    with pytest.raises(TypeError, match="cannot be compiled"):
        xkern.guvectorize("(n)->(n)")(lambda x, out: copy_first(out, x))(np.ones(2))


def test_a_result_follows_the_order_of_transposed_inputs():
    x = np.arange(24.0).reshape(2, 3, 4)
    turned = x.transpose(2, 0, 1)
    for pair in [(x.T, x.T), (turned, 1.0), (turned, x[0, 0, :3]), (x.T, x.T.copy())]:
        got, expected = add(*pair), np.add(*pair)
        assert_array_equal(got, expected, strict=True)
        assert got.strides == expected.strides
    assert add(x[0].T, np.ones((2, 1, 1))).shape == (2, 4, 3)
    assert xkern.explain(add, x.T, x.T).backend == "numba-cpu"


def test_a_left_fold():
    theirs, ours = both("vectorize", lambda x, y: x / 2 + y, ["float64(float64, float64)"])
    x = RNG.random((5, 6))
    assert_array_equal(ours.reduce(x, axis=1), theirs.reduce(x, axis=1), strict=True)
    assert_array_equal(ours.accumulate(x), theirs.accumulate(x), strict=True)


def test_a_gufunc_with_both_kinds_of_scalar_and_two_outputs():
    def shift(x, offset, scale, moved, largest):
        for i in range(x.shape[0]):
            moved[i] = (x[i] + offset) * scale[0]
        largest[0] = np.argmax(x)

    declared = [(numba.f8[:], numba.f8, numba.f8[:], numba.f8[:], numba.i8[:])], "(n),(),()->(n),()"
    theirs, ours = both("guvectorize", shift, *declared)
    x = RNG.integers(0, 99, (4, 3))
    for keywords in ({}, {"axis": 0}):
        for got, expected in zip(*(f(x, 1, 0.5, **keywords) for f in (ours, theirs)), strict=True):
            assert_array_equal(got, expected, strict=True)
    largest = np.empty(4, np.int64)
    moved, same = ours(x, 1, 0.5, out=(None, largest))
    assert same is largest
    assert_array_equal(largest, x.argmax(1))
    assert_array_equal(moved, (x + 1) / 2)
    # Each thread converts its row in scratch, so the least budget is one row.
    with pytest.raises(MemoryError, match="least that works"):
        ours(x, 1, 0.5, max_memory=0)


def test_outputs_by_position_set_their_type_and_their_own_dimensions():
    def histogram(x, counts):
        for value in x:
            counts[int(value * len(counts))] += 1

    x, counts = RNG.random((2, 50)), np.zeros((2, 4), np.int32)
    assert xkern.guvectorize("(n)->(m)")(histogram)(x, counts) is counts
    assert_array_equal(counts, [np.histogram(row, 4, (0, 1))[0] for row in x])


def test_axes_are_placed_as_in_matmul():
    @xkern.guvectorize("(m,n),(n,p)->(m,p)")
    def matmul(a, b, out):
        for i, j in np.ndindex(out.shape):
            out[i, j] = dot_rows(a[i], b[:, j])

    def dot_rows(x, y):
        return (x * y).sum()

    a, b = RNG.integers(0, 9, (3, 5, 2)), RNG.integers(0, 9, (4, 2, 1))
    axes = [(0, 2), (1, 0), (-1, 0)]
    assert_array_equal(matmul(a, b, axes=axes), np.matmul(a, b, axes=axes), strict=True)


def test_closures_keep_the_values_that_they_were_declared_with():
    scaled = [xkern.vectorize("f8(f8)")(lambda x: add(x * k, 1)) for k in (2, 3)]  # noqa: B023
    assert [f(10.0) for f in scaled] == [21, 31]


def test_compiled_code_calls_a_ufunc_with_its_signatures():
    whole = xkern.vectorize(["int16(float64, int8)"])(lambda x, y: x + y)
    assert numba.njit(lambda x: add(whole(x, 1), 2.0))(1.5) == 4
    outer = xkern.vectorize(lambda x: whole(x, 1))
    assert_array_equal(outer(np.float32([1.5])), np.int16([2]), strict=True)


def test_pickling():
    assert pickle.loads(pickle.dumps(dot)) is dot
    offset = 4
    copy = pickle.loads(pickle.dumps(xkern.vectorize(identity=1)(lambda x, y: x * y + offset)))
    assert (copy(2, 3), copy.identity) == (10, 1)


def test_eight_threads_make_the_first_call_at_once():
    negate, x = xkern.vectorize(lambda x: -x), np.arange(100_000)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for result in pool.map(negate, [x] * 8):
            assert_array_equal(result, -x)


def test_awkward_arrays_and_outputs():
    x = np.arange(6.0).reshape(2, 3)
    assert_array_equal(add(x.astype(">f8"), x), 2 * x)
    assert_array_equal(add(x, x, np.empty((2, 3), ">f8")), 2 * x)
    assert_array_equal(add(x, x, out=(np.empty((2, 3), "f4"),)), 2 * x)
    assert xkern.explain(add.reduce, x).backend == "numba-cpu"
    square, expected = np.arange(9.0).reshape(3, 3), np.arange(9.0).reshape(3, 3)
    np.add(expected, expected.T, out=expected)
    assert_array_equal(add(square, square.T, out=square), expected)
    assert_array_equal(add.reduce(square, out=square[1]), expected.sum(0))
    total = (x * x).sum(1)
    assert_array_equal(dot(x, x, out=x[::-1, 0]), total)
