"""The types of results: NumPy's promotion, signatures, `dtype=` and `compute_dtype`."""

import collections
import itertools
import math

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xkern
from xkern._dtypes import ITEMSIZE
from xkern._ufuncs import promotion
from xkern._ufuncs.inference import result_type
from xkern.plugin import UserFunction
from xkern.testing._check_ufuncs import add, dot, maximum

NAMES = [name for name in ITEMSIZE if name != "bfloat16"]
WEAK = {"int": 1, "float": 1.0, "complex": 1j}
COEFFICIENTS = (1.0, 0.5, 0.25)


def test_promotion_is_numpys():
    for dtypes in itertools.product([*NAMES, *WEAK], repeat=3):
        assert promotion.promote(dtypes) == np.result_type(*(WEAK.get(x, x) for x in dtypes))
    for pair, rule in itertools.product(itertools.product(NAMES, repeat=2), ["safe", "same_kind"]):
        assert promotion.can_cast(*pair, rule) == np.can_cast(*pair, rule)
    assert promotion.promote(["bfloat16", "int8", "float"]) == "bfloat16"
    assert promotion.promote(["bfloat16", "float16"]) == "float32"


def halve(x):
    return x * 0.5


def horner(x):
    total = 0.0
    for coefficient in COEFFICIENTS:
        total = total * x + coefficient
    return total


def count_bits(x):
    count = 0
    while x:
        count, x = count + 1, x >> 1
    return count


def through_a_list(x):
    values = [x]
    values.append(x * 1000)
    return values[1]


def thousands(x):
    yield x * 1000


def through_a_generator(x):
    for value in thousands(x):
        x += value
    return x


@pytest.mark.parametrize(
    ("function", "dtypes", "expected"),
    [
        (lambda x, y: x * y + 1, "int16 uint8", "int16"),
        (lambda x, y: x / y, "int32 int32", "float64"),
        (lambda x, y: x < y, "float32 float64", "bool"),
        (lambda x, n: x**n * math.pi, "float32 int", "float32"),
        (lambda x: math.exp(-x * x / 2), "float16", "float16"),
        (lambda x: x - math.floor(x), "float32", "float32"),
        (lambda x: 1.0 if x > 0 else 0.0, "float32", "float32"),
        (lambda x: abs(x) * 2.0, "complex64", "float32"),
        (lambda x: x * 1j, "float32", "complex64"),
        (lambda x: halve(x) + 1, "float32", "float32"),
        (horner, "float32", "float32"),
        # What the function widens itself, or could not hold in its arguments' type, stays wide.
        (lambda x: np.float64(x) * 2, "float32", "float64"),
        (lambda x: int(x) * x, "int8", "int64"),
        (lambda x: x * 1000, "int8", "int64"),
        (lambda x: -1000 if x == 0 else x, "int8", "int64"),
        (lambda x: math.floor(x), "float32", "int64"),
        (count_bits, "int8", "int64"),
        (through_a_list, "int8", "int64"),
        (through_a_generator, "int8", "int64"),
    ],
)
def test_inferred_types(function, dtypes, expected):
    assert result_type(UserFunction(function, {}), dtypes.split()) == expected


def test_numbers_yield_to_arrays():
    x = np.arange(3, dtype=np.int8)
    for other in (2, np.int8(2), 0.5, [1, 2, 3]):
        assert_array_equal(add(x, other), x + other, strict=True)
    assert_array_equal(add(np.float32([1]), 2**70), np.float32([2**70]), strict=True)
    assert type(add(1, 2)) is np.int64
    with pytest.raises(OverflowError, match="y is 300, which add would get as int8"):
        add(x, 300)


def test_an_int_that_the_arrays_type_cannot_hold():
    x = np.uint8([1, 200])
    assert_array_equal(xkern.vectorize(lambda x, y: x > y)(x, -1), x > -1, strict=True)
    declared = xkern.vectorize(["u1(u1, u1)", "i8(i8, i8)"])(add.py_func)
    assert_array_equal(declared(x, 300), np.int64([301, 500]), strict=True)

    @xkern.guvectorize("(n),()->()")
    def cyclic(x, at, out):
        out[0] = x[at % len(x)]

    assert_array_equal(cyclic(x, 301), np.uint8(200), strict=True)


@pytest.mark.parametrize("function", [lambda x, y: max(x, y), lambda x, y: abs(-x) | y])
def test_integer_reductions_may_call_functions(function):
    assert result_type(UserFunction(function, {}), ["int8"] * 2, reducing=True) == "int8"


def test_a_wider_out_widens_the_partial_results():
    x = np.float32([2**24, 1, 1])
    assert add.reduce(x, out=np.zeros(())) == 2**24 + 2
    assert add.reduce(np.int64([2**62] * 4), out=np.zeros(())) == 2.0**64


def test_an_int_stays_an_int_beside_floats():
    @xkern.vectorize
    def coefficient(x, n):
        return x * COEFFICIENTS[n]

    assert_array_equal(coefficient(np.float32([4]), 2), np.float32([1]), strict=True)


def test_dtype_converts_the_arguments_first():
    x = np.int8([100])
    assert_array_equal(add(x, x, dtype=np.int64), np.int64([200]), strict=True)
    assert_array_equal(dot(x, x, dtype="float64"), np.float64(10_000), strict=True)
    with pytest.raises(TypeError, match="cannot hold the float64 results of add"):
        add(np.ones(2), 1, dtype=int)


def test_compute_dtype_keeps_the_result_type():
    x = np.float32([2**24, 1, 1])
    assert_array_equal(add.reduce(x, compute_dtype="float64"), np.float32(2**24 + 2), strict=True)


def test_sums_of_small_integers_are_wide_and_maxima_are_not():
    x = np.full(1000, 100, np.int8)
    assert_array_equal(add.reduce(x), np.add.reduce(x), strict=True)
    assert_array_equal(maximum.reduce(x), np.int8(100), strict=True)
    assert_array_equal(maximum.reduce(x[:0], initial=-np.inf), np.int8(-128), strict=True)


def test_signatures_are_chosen_as_numpy_chooses_loops():
    signatures = ["int32(int32, int32)", numba.float64(numba.float64, numba.float64), "f4(f4, f4)"]
    ours = xkern.vectorize(signatures)(add.py_func)
    one = {name: np.ones(1, name) for name in ("int8", "int64", "float32", "complex64")}
    assert ours(one["int8"], 1).dtype == np.int32
    assert ours(one["float32"], 1.5).dtype == np.float32
    assert ours(one["int64"], 1).dtype == np.float64
    assert ours(one["int64"], 1, dtype="float32").dtype == np.float32
    with pytest.raises(TypeError, match=r"add has no signature for \(complex64, int\)"):
        ours(one["complex64"], 1)


def test_any_sequence_of_integers_stays_integers():
    twice = xkern.vectorize(lambda x: 2 * x)
    expected = np.array([2, 2**61 + 2])
    np.testing.assert_array_equal(twice(collections.deque([1, 2**60 + 1])), expected, strict=True)
