"""Vectors, their elementary functions, and typed access to memory."""

import numpy as np
import pytest

from xkern_numba_cpu import _math
from xkern_numba_cpu._access import CODES, read_row, write_row
from xkern_numba_cpu._jit import kernel
from xkern_numba_cpu._simd import fma, lanes, load, pointer, reduce_sum, splat, store

FLOATS = [np.float32, np.float64]


@kernel
def _elementary(source, target, n, like):
    x, out = pointer(source, like), pointer(target, like)
    for k in range(0, n, lanes(x)):
        v = load(x, k, n - k)
        store(out, k, _math.exp(v), n - k)
        store(out + n, k, _math.exp2(v), n - k)
        store(out + 2 * n, k, _math.log(v), n - k)
        store(out + 3 * n, k, _math.log1p(v), n - k)
        mantissa, exponent = _math.frexp(v)
        store(out + 4 * n, k, _math.ldexp(mantissa, exponent), n - k)
    for k in range(n):
        out[5 * n + k] = _math.exp(x[k])
        out[6 * n + k] = _math.log(x[k])


@pytest.mark.parametrize("dtype", FLOATS)
def test_elementary_functions_are_within_two_ulps(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    edges = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
    powers = np.exp2(rng.uniform(info.minexp - info.nmant, info.maxexp - 1, 5000))
    spread = rng.uniform(-1.1, 1.1, 20_000) * info.maxexp
    x = np.concatenate([edges, powers, spread, rng.normal(size=20_001)]).astype(dtype)
    out = np.full(7 * x.size + 1, 7, dtype)
    _elementary(x.ctypes.data, out.ctypes.data, x.size, dtype(0))
    assert out[-1] == 7
    out = out[:-1].reshape(7, -1)
    with np.errstate(all="ignore"):
        for got, function in zip(out, [np.exp, np.exp2, np.log, np.log1p], strict=False):
            exact = function(x.astype(np.longdouble))
            rounded = exact.astype(dtype)
            finite = np.isfinite(rounded)
            np.testing.assert_array_equal(got[~finite], rounded[~finite])
            allowed = np.where(abs(exact) < info.tiny, info.tiny, 2 * np.spacing(abs(rounded)))
            assert (abs(got - exact) <= allowed)[finite].all(), function
    usual = np.isfinite(x) & (x != 0)
    np.testing.assert_array_equal(out[4][usual], x[usual])
    np.testing.assert_array_equal(out[5:], out[[0, 2]])


@kernel
def _half_sum(address, n):
    p = pointer(address, np.float32)
    total = splat(0, p)
    for k in range(0, n, lanes(p)):
        total = fma(load(p, k, n - k), 0.25, total)
    return reduce_sum(2 * total)


def test_tails_are_masked():
    x = np.arange(40, dtype=np.float32)
    assert [_half_sum(x.ctypes.data, n) for n in range(40)] == [x[:n].sum() / 2 for n in range(40)]


@kernel
def _copy(address, code, stride, values, writing):
    buffer = pointer(values.ctypes.data, values[0])
    if writing:
        write_row(address, code, 0, stride, values.size, buffer)
    else:
        read_row(address, code, 0, stride, values.size, buffer)


def _dtype(name):
    return np.dtype(pytest.importorskip("ml_dtypes").bfloat16 if name == "bfloat16" else name)


@pytest.mark.parametrize("step", [1, -3])
@pytest.mark.parametrize("working", FLOATS)
@pytest.mark.parametrize("name", CODES)
def test_every_type_is_read(name, working, step):
    dtype = _dtype(name)
    raw = np.random.default_rng(1).integers(0, 256, 8 * 3001, np.uint8)
    source = np.arange(2**16, dtype=np.uint16) if dtype.itemsize == 2 else raw
    source = (source > 99 if name == "bool" else source.view(dtype))[::step]
    got = np.empty(source.size, working)
    _copy(source.ctypes.data, CODES[name], step, got, False)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(got, source.astype(working))


@pytest.mark.parametrize("step", [1, -2])
@pytest.mark.parametrize("working", FLOATS)
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_halves_are_rounded_once(name, working, step):
    dtype = _dtype(name)
    infinity = int(np.array(np.inf, dtype).view(np.uint16))
    low = np.arange(infinity, dtype=np.uint16)
    grid = low.view(dtype).astype(np.float64)
    middle = (grid + np.append(grid[1:], 2 * grid[-1] - grid[-2])) / 2
    below, above = (np.nextafter(middle.astype(working), to, dtype=working) for to in (0, np.inf))
    values = [grid, below, middle, above, [np.finfo(working).max, np.inf]]
    expected = np.concatenate([low, low, low + low % 2, low + 1, [infinity] * 2])
    values = np.concatenate([*values, -np.concatenate(values), [np.nan]]).astype(working)
    # A NaN with every bit set must not carry into a zero.
    values[-1:].view(np.uint8)[:] = 255
    got = np.zeros(values.size * abs(step), np.uint16)[::step]
    _copy(got.ctypes.data, CODES[name], step, values, True)
    np.testing.assert_array_equal(got[:-1], np.concatenate([expected, expected | 0x8000]))
    assert got[-1] & 0x7FFF > infinity
