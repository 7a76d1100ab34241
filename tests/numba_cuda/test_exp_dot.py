"""Each `exp_dot` kernel against extended precision: small cases simulated, more on a GPU."""

import contextlib
from unittest import mock

import numpy as np
import pytest

import xkern
from support.simulator import run_simulated
from xkern._dispatch import run
from xkern._options import Options
from xkern._primitives.exp_dot import exp_dot_call

AXES = (("g", "i", "k"), ("g", "k", "j"), ("g", "i", "j")) * 2
SIGNS = (1, -1, 1)

# (g, i, j, k), the values, whether it is the log form, and words of its plan in the simulator.
SMALL = [
    ((1, 33, 30, 2), "float32", "special", False, "tiles"),
    ((1, 30, 29, 17), "float64", "wide", True, "tiles in float64, k in 2 segments"),
    ((2, 1, 7, 37), "float32", "wide", False, "rows"),
    ((1, 5, 1, 9), "float16", "special", True, "rows"),
    ((2, 5, 9, 1), "float32", "special", False, "outer"),
]
LARGE = [(2, 66, 65, 9), (1, 30, 30, 131), (2, 1, 101, 530), (1, 1, 2, 40001), (700, 1, 1, 3)]


def draw(rng, shape, dtype, kind):
    g, i, j, k = shape
    shapes = [(g, i, k), (g, k, j), (g, i, j)] * 2
    spread = 1e4 if kind == "wide" else 2
    arrays = [rng.uniform(-spread, spread, s) for s in shapes[:3]]
    arrays += [rng.standard_normal(s) for s in shapes[3:]]
    a, b, c, u, v, _ = arrays
    if kind == "wide":
        c[...] = -(a[..., None] - b[:, None]).max(2)
        u *= 10 ** rng.uniform(-30, 30, u.shape)
    if kind == "special":
        for array in arrays:
            for value in (np.inf, -np.inf, np.nan, 0):
                array.flat[rng.integers(array.size)] = value
        a[0, -1], v[..., -1] = -np.inf, 0
    # Some operands are stored transposed.
    return [
        np.ascontiguousarray(x.mT, dtype).mT if rng.random() < 0.5 else x.astype(dtype)
        for x in arrays
    ]


def expect(arrays, log):
    """The exact result and its allowed error, in units of ε."""
    spots = [np.s_[:, :, :, None], np.s_[:, None], np.s_[:, :, None]] * 2
    a, b, c, u, v, w = (
        np.longdouble(n >= 3) if x is None else x.astype(np.longdouble)[spot]
        for n, (x, spot) in enumerate(zip(arrays, spots, strict=True))
    )
    masked = (a == -np.inf) | (b == np.inf) | (c == -np.inf) | (u == 0) | (v == 0) | (w == 0)
    exponent = np.where(masked, -np.inf, a - b + c)
    shift = np.where(np.isfinite(exponent), exponent, -1e30).max(2) if log else 0
    terms = np.where(masked, 0, np.exp(exponent - (shift[:, :, None] if log else 0)) * u * v * w)
    slack = 8 * np.where(masked, 0, abs(terms) * (8 + abs(a) + abs(b) + abs(c))).sum(2)
    total = terms.sum(2)
    return (np.log(total) + shift, slack / total) if log else (total, slack)


def check(xp, shape, dtype, kind, log, words="", budget=None):
    arrays = draw(np.random.default_rng(sum(shape)), shape, dtype, kind)
    if log:
        arrays[3:] = [None] * 3
    labels = [None if x is None else axes for x, axes in zip(arrays, AXES, strict=True)]
    working = "float64" if dtype == "float64" else "float32"
    call = exp_dot_call(labels, AXES[2], working, working, signs=SIGNS, log=log)
    # Sending the transpose of a transposed array keeps its layout.
    operands = [
        None if x is None else xp.asarray(x) if x.flags.c_contiguous else xp.asarray(x.mT).mT
        for x in arrays
    ]
    if words:
        options = Options(backend="numba-cuda", max_memory=budget, explain=True)
        assert words in xkern.explain(run, call, operands, options).description
    (got,) = run(call, operands, Options(backend="numba-cuda", max_memory=budget))
    got, info = got if xp is np else got.get(), np.finfo(working)
    with np.errstate(all="ignore"):
        exact, slack = expect(arrays, log)
        finite = np.isfinite(exact)
        np.testing.assert_array_equal(got[~finite], exact[~finite])
        allowed = info.eps * (slack + abs(exact)) + info.tiny
        assert (abs(got - exact) <= allowed)[finite].all(), (shape, dtype, kind, log)


@contextlib.contextmanager
def small_products():
    """Plan as for one multiprocessor, and let any number of terms repay a matrix product."""
    from xkern_numba_cuda._planners import exp_dot

    with (
        mock.patch.multiple(exp_dot, _LEAST_PRODUCT_TERMS=0, multiprocessors=lambda device: 1),
        mock.patch.dict(xkern._dispatch._runners, clear=True),
    ):
        yield


def check_small():
    with small_products():
        check(np, (1, 30, 29, 32), "float32", "plain", False, "certified")
    for case in SMALL:
        check(np, *case)
    check_costs_of_zero()


def check_costs_of_zero():
    inf, nan = np.inf, np.nan
    c = np.array([[nan, 0], [inf, 0], [0, inf], [0, 0], [1e30, 0], [0, 0]], np.float32)
    d = np.array([[0], [0], [0], [inf], [0], [0]], np.float32)
    got = xkern.exp_cost_sum(np.array([[0, 1]], np.float32), c, d, backend="numba-cuda")
    np.testing.assert_allclose(got, [nan, nan, inf, nan, np.exp(-1), np.exp(-1)], rtol=1e-6)
    got = xkern.exp_cost_sum(np.zeros((1, 1), np.float32), c[:, :1], d, backend="numba-cuda")
    np.testing.assert_array_equal(got, [nan, nan, 0, nan, 0, 0])


@pytest.mark.cuda_toolchain
def test_in_the_simulator():
    run_simulated(check_small)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [case[0] for case in SMALL] + LARGE)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_on_the_gpu(shape, dtype):
    cupy = pytest.importorskip("cupy")
    for log in (False, True):
        for kind in ("plain", "wide", "special"):
            check(cupy, shape, dtype, kind, log)
        check(cupy, shape, "float16", "plain", log)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("shape", "budget"),
    [((1, 30, 31, 133), None), ((2, 40, 70, 33), None), ((2, 40, 70, 33), 8500)],
)
def test_the_certified_product(shape, budget, dtype):
    cupy = pytest.importorskip("cupy")
    # Room for the factors of a single tile, so that the product takes several panels.
    budget = budget and budget * np.dtype(dtype).itemsize
    with small_products():
        for kind, log in [("plain", False), ("plain", True), ("wide", False), ("special", False)]:
            check(cupy, shape, dtype, kind, log, "certified", budget)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("budget", [0, 2**30, None])
def test_a_million_equal_terms(rows, budget):
    cupy = pytest.importorskip("cupy")
    a = cupy.full((rows, 10**6), 0.1, "float32")
    with small_products():
        got = xkern.exp_matmul(a, a * 3, backend="numba-cuda", max_memory=budget).get()
    np.testing.assert_allclose(got, 1e6 * np.exp(0.2), rtol=64 * np.finfo("float32").eps)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("huge", [3e38, -3e38, 1e20])
def test_the_log_form_is_finite_at_the_end_of_the_range(rows, huge):
    cupy = pytest.importorskip("cupy")
    a, c = cupy.full((rows, 50), -huge, "float32"), cupy.zeros((rows, 50), "float32")
    np.testing.assert_allclose(xkern.log_exp_matmul(a, c, backend="numba-cuda").get(), huge, 1e-6)
