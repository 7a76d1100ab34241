"""What the conformance suite cannot aim at: each method, its chunks and segments, and budgets."""

import dataclasses
import itertools
import tracemalloc

import numpy as np
import pytest

import xkern
from support.processes import run_code
from xkern.testing import Target
from xkern.testing._drawing import laid_out
from xkern.testing._exp_problems import Problem, make_problem

TARGET = Target("numba-cpu", "numpy", "cpu", 0)
# (batch, n, m), the layout of a, and the method. Sums span several chunks, or several segments.
SHAPES = [
    ((9, 53, 1100), "", "certified product"),
    ((9, 20, 17_000), "transposed", "certified product"),
    ((1, 70, 4500), "", "fused dots"),
    ((3, 5, 70_000), "", "fused dots"),
    ((1, 3001, 45), "", "fused strips"),
    ((1, 5003, 3), "", "fused strips"),
    ((4, 2503, 5), "", "fused strips"),
    ((1, 70, 9003), "transposed", "fused sweeps"),
    ((1, 4500, 301), "transposed", "fused sweeps"),
    ((1, 13, 9000), "transposed", "fused strips"),
    ((3, 100, 300), "transposed", "fused strips"),
    ((300, 700, 1), "", "outer product"),
    ((9001, 3, 5), "per-problem", "fused batches"),
    ((301, 16, 16), "per-problem", "fused stacks"),
    ((203, 21, 37), "per-problem", "fused stacks"),
]
each_method = pytest.mark.parametrize(("shape", "layout", "method"), SHAPES)


def problem_of(rng, shape, layout, operation="exp_matmul", dtype="float32", *values):
    batch, n, m = shape
    shapes = [shape if layout == "per-problem" else (n, m), (batch, m), (batch, n), (batch, m)]
    problem = make_problem(rng, operation, shapes, [dtype] * 4, *(values or [300.0]))
    return dataclasses.replace(problem, a=laid_out(problem.a, layout))


@each_method
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_spread_meets_the_bound(shape, layout, method, dtype):
    rng = np.random.default_rng(0)
    regimes = [(1.0, "normal", "none"), (700.0, "whole range", "masks"), (1e4, "sparse", "none")]
    for operation, values in zip(["exp_matmul"] * 2 + ["log_exp_matmul"], regimes, strict=True):
        problem = problem_of(rng, shape, layout, operation, dtype, *values)
        assert method in str(xkern.explain(getattr(xkern, operation), *problem.arguments))
        problem.verify_sample(TARGET, rng)


@pytest.mark.parametrize("batch", [1, 2, 9])
@pytest.mark.parametrize("layout", ["", "transposed"])
def test_enormous_exponents_and_specials_meet_ordinary_ones(batch, layout):
    """Each row of a, and each problem, has one odd entry in the same column."""
    rng, m = np.random.default_rng(0), 200
    odd = [0, np.nan, np.inf, -np.inf, 4e5, -4e5, 9e5, -9e5, 3e6, -3e6, 1e9, -1e9, 3e38, -3e38]
    odd *= 5
    a = rng.normal(size=(len(odd), m)).astype(np.float32)
    a[:, 77] = odd
    a = laid_out(a, layout)
    for value, weight in itertools.product(odd[:14], (1, 0, np.inf)):
        c, u = rng.normal(size=(2, batch, m)).astype(np.float32)
        c[-1, 77], u[-1, 77] = value, weight
        # The bound is void where two enormous exponents cancel.
        sound = (np.array(odd) != value) | (abs(value) < 1e6) | ~np.isfinite(value)
        for operation in ("exp_matmul", "log_exp_matmul")[: 2 if weight == 1 else 1]:
            problem = Problem(operation, a, c, None, u)
            got = problem.solve(TARGET)
            dataclasses.replace(problem, a=a[sound]).expected().verify(got[:, sound])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("m", [2, 3, 4, 7, 13])
def test_short_rows_ignore_what_lies_beside_them(m, dtype):
    rng = np.random.default_rng(0)
    wide = rng.normal(size=(1024, m + 1)).astype(dtype)
    wide[:, m] = np.nan
    wide[[5, 300, 301, 777], 1] = np.nan, -np.inf, 3e38, -4e6
    wide[640, :m] = np.inf
    c, u = rng.normal(size=(2, 2, m)).astype(dtype)
    for a in (wide[:, :m], wide[::-1, :m], wide[:, :m].copy(), np.asfortranarray(wide[:, :m])):
        Problem("exp_matmul", a, c, None, u).verify(TARGET)
        Problem("log_exp_matmul", a, c[:1]).verify(TARGET)


@pytest.mark.parametrize("m", [3, 21, 64])
def test_short_rows_of_a_narrower_type(m):
    a, c = (np.random.default_rng(0).normal(size=(n, m)) for n in (1100, 1))
    Problem("exp_matmul", np.float16(a), np.float32(c)).verify(TARGET)
    Problem("exp_matmul", np.float32(a), c).verify(TARGET)


@pytest.mark.parametrize("rise", [0.4, 11.0, 31.0, 70.0])
def test_terms_that_rise_in_steps(rise):
    """A sweep's sums lag behind their largest term, and are rescaled only now and then."""
    rng, n, m = np.random.default_rng(0), 70, 1000
    a = -rise * np.cumsum(rng.random((n, m)) < 0.01, axis=1) + rng.normal(size=(n, m))
    a = laid_out((a - a.min(1, keepdims=True)).astype(np.float32), "transposed")
    assert "sweeps" in str(xkern.explain(xkern.exp_matmul, a))
    Problem("exp_matmul", a).verify(TARGET)


@each_method
def test_the_number_of_threads_changes_no_bit(shape, layout, method):
    arguments = problem_of(np.random.default_rng(0), shape, layout).arguments
    results = {xkern.exp_matmul(*arguments, threads=n).tobytes() for n in (1, 2, 3, 16, 1000)}
    assert len(results) == 1


@each_method
@pytest.mark.parametrize("budget", [6000, 100_000])
def test_scratch_stays_within_the_budget(shape, layout, method, budget):
    rng = np.random.default_rng(0)
    problem = problem_of(rng, shape, layout)
    problem = dataclasses.replace(problem, options={"max_memory": budget, "threads": 4})
    problem.verify_sample(TARGET, rng)
    xkern.exp_matmul(*problem.arguments, **problem.options)
    tracemalloc.start()
    try:
        result = xkern.exp_matmul(*problem.arguments, **problem.options)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    python_objects = 5000
    assert peak <= result.nbytes + budget + python_objects


def test_scratch_does_not_grow_with_the_problem():
    for batch, n, m in itertools.product((1, 3, 10**4), (10, 10**5), (10, 10**8)):
        a = np.lib.stride_tricks.as_strided(np.zeros(1, np.float32), (n, m), (4 * m, 4))
        c = np.broadcast_to(a[0], (batch, m))
        assert xkern.explain(xkern.exp_matmul, a, c, threads=2).scratch_bytes < 32 * 2**20


def test_a_processor_without_wide_vectors():
    run_code(
        """
        import dataclasses
        import numpy as np
        from xkern.testing import Target
        from xkern.testing._exp_problems import make_problem
        from xkern_numba_cpu._simd import VECTOR_BYTES

        assert VECTOR_BYTES == 16
        rng, target = np.random.default_rng(0), Target("numba-cpu", "numpy", "cpu", 0)
        for batch, spread in [(9, 1.0), (9, 1e4), (1, 300.0)]:
            shapes = [(29, 601), (batch, 601), (batch, 29), (batch, 601)]
            make_problem(rng, "exp_matmul", shapes, ["float32"] * 4, spread).verify(target)
        problem = make_problem(rng, "exp_matmul", shapes, ["float32"] * 4, 300.0)
        dataclasses.replace(problem, a=np.asfortranarray(problem.a)).verify(target)
        """,
        env={"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""},
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("n", "m"), [(16, 16), (5, 19), (23, 6)])
def test_an_odd_problem_of_a_stack_leaves_its_neighbours_alone(n, m, dtype):
    rng = np.random.default_rng(0)
    a, c, d, u = (rng.normal(size=(150, *s)).astype(dtype) for s in ((n, m), (m,), (n,), (m,)))
    a[3, 0, 0], a[9, -1, -1], a[20, 1], a[21, 2, 3], a[-1, 0, 1] = np.nan, -np.inf, np.inf, -4e6, 90
    c[50], c[90, 1], c[120, 2], u[60], u[61, 0], d[70, 0] = -np.inf, np.nan, 3e38, 0, 0, -np.inf
    assert "fused stacks" in str(xkern.explain(xkern.exp_matmul, a, c, d, u))
    Problem("exp_matmul", a, c, d, u).verify(TARGET)
    Problem("log_exp_matmul", a, c).verify(TARGET)
    for others in (
        (c[:1], d, u),
        (c[::-1], d, u),
        (c, d[:, ::-1], u),
        (c, d, np.broadcast_to(u[:, :1], u.shape)),
    ):
        Problem("exp_matmul", a, *others).verify(TARGET)
