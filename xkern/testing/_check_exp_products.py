"""The exponential products, and their primitive, against extended precision."""

from __future__ import annotations

import dataclasses
import itertools
import re
from typing import Any

import numpy as np
from hypothesis import strategies as st

import xkern
from xkern._contract import FrozenMap
from xkern._dispatch import run
from xkern._options import Options
from xkern._primitives.exp_dot import exp_dot_call
from xkern.testing._drawing import for_all, generators, laid_out, layouts, lengths, rounded
from xkern.testing._exp_oracle import expect
from xkern.testing._exp_problems import (
    SPECIALS,
    SPREADS,
    WEIGHTS,
    Problem,
    make_problem,
    make_weights,
    problems,
    sprinkle,
)
from xkern.testing._target import Target, every_library

PRIMITIVES = ("exp_dot",)


@every_library
def check_accuracy(target: Target) -> None:
    """Any shape, type, layout and range meets the bound."""
    for_all(target, problems(target.floats), lambda problem: problem.verify(target))


def check_large_batches(target: Target) -> None:
    """Sizes at which a backend turns to matrix products, and must certify them."""
    batch, n, m = (261, 1100, 1300) if target.device == "cuda" else (70, 150, 330)
    rng = np.random.default_rng(0)
    shapes = [(n, m), (batch, m), (batch, n), (batch, m)]
    regimes = [
        ("exp_matmul", "float32", 1.0, "positive", "none", 0),
        ("exp_matmul", "float32", 300.0, "normal", "masks", 0),
        ("exp_matmul", "float32", 1e4, "normal", "none", 0),
        ("exp_matmul", "float32", 60.0, "whole range", "none", -20),
        ("exp_matmul", "float32", 10.0, "sparse", "anything", 80),
        ("exp_matmul", "float64", 1e4, "whole range", "masks", 0),
        ("exp_matmul", "float64", 1.0, "positive", "none", 0),
        ("exp_matmul", target.floats[-1], 10.0, "normal", "masks", 0),
        ("log_exp_matmul", "float32", 300.0, "normal", "anything", 700),
        ("log_exp_matmul", "float32", 1e4, "normal", "masks", -600),
        ("log_exp_matmul", "float64", 300.0, "normal", "masks", 0),
    ]
    for at, (operation, dtype, *values) in enumerate(regimes):
        problem = make_problem(rng, operation, shapes, [dtype] * 4, *values)  # type: ignore[arg-type]
        if at % 3 == 1:
            problem = dataclasses.replace(problem, a=laid_out(problem.a, "transposed"))
        problem.verify_sample(target, rng)


def check_isolated_peaks(target: Target) -> None:
    """A few terms of like size, far apart on the summed axis, among others that vanish."""
    rng = np.random.default_rng(0)
    batch, n, m = 20, 30, 2100
    for dtype, depth in itertools.product(("float32", "float64"), (0, 12, 40, 200)):
        a, c = rng.uniform(2000, 1e4, (n, m)), rng.uniform(-1e4, -2000, (batch, m))
        for column in range(7, m, 300):
            # The peak of exp(-a) itself lies in another column, higher by `depth`.
            a[:, column], c[:, column] = rng.normal(size=n), rng.normal(size=batch)
            a[:, column + 1] = -depth
        u = rng.normal(size=(batch, m))
        a, c, u = (x.astype(dtype) for x in (a, c, u))
        Problem("exp_matmul", a, c, None, u, note=f"depth {depth}").verify_sample(target, rng)


def check_long_sums(target: Target) -> None:
    """A million equal terms, which a running float32 sum gets wrong."""
    m = 1_000_000
    for batch, n in [(1, 1), (9, 9)]:
        a, c = np.zeros((n, m), np.float32), np.zeros((batch, m), np.float32)
        u = np.full((batch, m), 0.1, np.float32)
        got = target.call(xkern.exp_matmul, a, c, None, u)
        np.testing.assert_allclose(got, m * float(u[0, 0]), rtol=64 * 2.0**-23)


def check_primitive(target: Target) -> None:
    """Every pattern of operands and signs, as derivatives and solvers call `exp_dot`."""
    if target.library in ("array_api_strict", "jax"):
        target = dataclasses.replace(target, examples=min(target.examples, 10))
    drawn = st.tuples(
        generators,
        lengths(4, 40_000),
        st.sampled_from(["float32", "float64"]),
        st.sampled_from(SPREADS),
        st.sampled_from(WEIGHTS),
        st.sampled_from(SPECIALS),
        st.tuples(*[layouts] * 6),
    )
    for_all(target, drawn, lambda values: _verify_primitive(target, *values))


def _verify_primitive(
    target: Target,
    rng: np.random.Generator,
    extents: tuple[int, ...],
    dtype: str,
    spread: float,
    weight_kind: str,
    specials: str,
    orders: tuple[str, ...],
) -> None:
    if target.library == "array_api_strict" and target.backend != "reference":
        target = dataclasses.replace(target, library="numpy")
    sizes = dict(zip("gijk", sorted(extents)[:1] + list(extents[1:]), strict=True))
    log = bool(rng.random() < 0.25)
    signs = tuple(int(sign) for sign in rng.choice([1, -1], 3))
    sign = 1 if log else int(rng.choice([1, -1]))
    operands: list[Any] = []
    for at, axes in enumerate(["gik", "gkj", "gij"] * 2):
        # A and B are whole, so that every axis has a length.
        shape = [sizes[a] if at < 2 or rng.random() < 0.8 else 1 for a in axes]
        if (at >= 2 and rng.random() < 0.4) or (at >= 3 and log):
            operands.append(None)
            continue
        if at < 3:
            values = rng.uniform(0, spread, shape) - (at == 2) * 1.5 * spread
            values = sprinkle(rng, values, -np.inf, specials) * signs[at]
        else:
            values = sprinkle(rng, make_weights(rng, shape, weight_kind, dtype), 0, specials)
        operands.append(laid_out(rounded(values, dtype), orders[at]))

    labels = [tuple(axes) for axes in ["gik", "gkj", "gij"] * 2]
    given = [None if x is None else axes for x, axes in zip(operands, labels, strict=True)]
    call = exp_dot_call(given, ("g", "i", "j"), dtype, dtype)
    call = call._replace(params=FrozenMap(call.params, signs=signs, sign=sign, log=log))
    with target.precision():
        (got,) = run(call, [target.array(x) for x in operands], Options(backend=target.backend))

    spread_out = [
        lambda x: x[:, :, None, :],
        lambda x: x.transpose(0, 2, 1)[:, None],
        lambda x: x[..., None],
    ] * 2
    terms = [None if x is None else f(x) for x, f in zip(operands, spread_out, strict=True)]
    exponents = [s * x for x, s in zip(terms[:3], signs, strict=True) if x is not None]
    weights = [x for x in terms[3:] if x is not None] + [np.array(sign)] * (not log)
    expect(exponents, weights, dtype, dtype, log=log).verify(target.numpy(got))


def check_known_answers(target: Target) -> None:
    """Small inputs on which simpler algorithms fail."""
    inf, nan = np.inf, np.nan
    cases: list[tuple[Any, ...]] = [
        (np.zeros((64, 1)), None, None, None, np.ones(64)),
        # A zero weight must not set the shift.
        ([[0, 0]], [-1000, 0], [1000], [1, 0], [1]),
        # A factor underflows before it meets its weight.
        ([[50, 0]], [0, -80], None, [1, 1e30], [1.80485e-05]),
        # The exponential overflows, and the term does not.
        ([[-100]], None, None, [1e-30], [2.688117e13]),
        # A partial sum overflows, and the result does not.
        (np.zeros((1, 5)), None, None, [3e38, 3e38, 3e38, -3e38, -3e38], [3e38]),
        ([[0, 0]], [[-inf, -inf], [0, 0]], None, None, [[0], [2]]),
        ([[inf, nan, -inf, 0]], [nan, -inf, 0, 0], None, [inf, nan, 0, 1], [1]),
        ([[nan, 0], [0, 0]], None, [-inf, inf], None, [0, inf]),
        ([[nan, 0], [0, 0]], None, None, None, [nan, 2]),
        # An infinite weight keeps its sign, and two of opposite signs give NaN.
        ([[1, 2, inf], [inf, 2, 3], [1, 2, 3]], None, None, [-inf, 1, inf], [-inf, inf, nan]),
        # So do weights of opposite signs beside an infinite d.
        ([[0, 0, inf], [0, inf, 0]], None, [inf, inf], [2, -1, 3], [nan, inf]),
    ]
    for (*values, answer), copies in itertools.product(cases, (0, 40)):
        a, c, d, u = (None if x is None else np.array(x, np.float32) for x in values)
        answer = np.array(answer, np.float32)
        if copies:
            # The same as a batch against many rows, where other code runs.
            a, answer = np.tile(a, (copies, 1)), np.tile(answer, copies)  # type: ignore[arg-type]
            d = np.tile(np.zeros(len(a) // copies, np.float32) if d is None else d, copies)
            c = np.zeros(a.shape[1], np.float32) if c is None else c
            c, answer = (np.tile(np.atleast_2d(x), (copies, 1)) for x in (c, answer))
        got = target.call(xkern.exp_matmul, a, c, d, u)
        np.testing.assert_allclose(got, answer, rtol=1e-4, strict=True, err_msg=str(values))


def check_a_cost_of_zero_is_no_mask(target: Target) -> None:
    """In `exp_cost_sum`, 0 times NaN or infinity is NaN, and 0 times any finite number is 0."""
    inf, nan = np.inf, np.nan
    cases: list[tuple[Any, ...]] = [
        ([[0]], [nan], [0], nan),
        ([[0]], [0], [inf], nan),
        ([[0, 1]], [0, 0], [inf], nan),
        ([[0, 1]], [-inf, 0], [inf], inf),
        ([[0, inf], [inf, 1]], [nan, 0], [0, 0], nan),
        ([[0, 0], [1, 1]], [0, 0], [nan, 0], nan),
        ([[0, 1], [1, 0]], [inf, 0], [0, 0], nan),
        ([[2, 1], [1, 0]], [inf, 0], [0, 0], inf),
        ([[0, 1], [inf, 0]], [nan, 0], [-inf, 0], 0),
        ([[0, 1]], [1e4, 1], [0], 1),
        ([[0, 1]], [1e30, 1], [0], 1),
    ]
    for (*values, answer), copies in itertools.product(cases, (1, 70)):
        a, c, d = (np.array(x, np.float32) for x in values)
        a, c, d = np.tile(a, (copies, 1)), np.tile(c, (copies, 1)), np.tile(d, copies)
        got = target.call(xkern.exp_cost_sum, a, c, d)
        np.testing.assert_allclose(got, answer * copies, rtol=1e-5, err_msg=str(values))


def check_a_result_wider_than_the_working_type(target: Target) -> None:
    """Partial sums travel in float64, and may pass the end of float32's range."""
    for batch, n in [(1, 1), (70, 130)]:
        a, u = np.zeros((n, 3000), np.float32), np.full((batch, 3000), 2.0**127)
        got = target.call(xkern.exp_matmul, a, None, None, u, compute_dtype="float32")
        np.testing.assert_allclose(got, 3000 * 2.0**127, rtol=1e-5)


def check_launch_limits(target: Target) -> None:
    """More problems, and then more rows, than a grid's shorter axes can count."""
    long = 2_100_000
    ones = np.ones((long, 1), np.float32)
    got = target.call(xkern.exp_matmul, np.zeros((1, 1), np.float32), None, None, ones)
    np.testing.assert_allclose(got, ones, rtol=1e-6, strict=True)
    got = target.call(xkern.exp_matmul, np.zeros((long, 1), np.float32))
    np.testing.assert_allclose(got, ones[:, 0], rtol=1e-6, strict=True)
    got = target.call(xkern.exp_matmul, np.zeros((long, 1, 1), np.float32))
    np.testing.assert_allclose(got, ones, rtol=1e-6, strict=True)


@every_library
def check_empty_axes(target: Target) -> None:
    for batch, n, m in [(0, 2, 3), (2, 0, 3), (2, 3, 0)]:
        a, c = np.zeros((n, m), np.float32), np.zeros((batch, m), np.float32)
        for operation, shape, value in [
            (xkern.exp_matmul, (batch, n), 0),
            (xkern.log_exp_matmul, (batch, n), -np.inf),
            (xkern.exp_cost_sum, (batch,), 0),
        ]:
            expected = np.full(shape, value, np.float32)
            np.testing.assert_array_equal(target.call(operation, a, c), expected, strict=True)


@every_library
def check_integers_and_booleans(target: Target) -> None:
    rng = np.random.default_rng(0)
    c = rng.normal(size=(20, 40)).astype(np.float32)
    for dtype in ["int8", "uint8", "int16", "int32", "int64"]:
        a = rng.integers(0 if dtype == "uint8" else -5, 9, (33, 40)).astype(dtype)
        Problem("exp_matmul", a, c, None, rng.random((20, 40)) < 0.5).verify(target)


@every_library
def check_broadcast_views(target: Target) -> None:
    """Zero strides, also on the summed axis and on every operand at once."""
    rng = np.random.default_rng(0)
    for small in [(1, 1, 1), (1, 9, 1), (1, 1, 40), (1, 9, 40)]:
        a = np.broadcast_to(rng.normal(size=small).astype(np.float32), (5, 9, 40))
        for c in [None, rng.normal(size=(5, 40)).astype(np.float32)]:
            Problem("exp_matmul", a, c).verify(target)


def check_repeatable_and_inputs_unchanged(target: Target) -> None:
    rng = np.random.default_rng(0)
    for batch, n, m in [(70, 130, 600), (1, 3, 100_000)]:
        shapes = [(n, m), (batch, m), (batch, n), (batch, m)]
        problem = make_problem(rng, "exp_matmul", shapes, ["float32"] * 4, 100.0)
        arrays = [target.array(np.array(x)) for x in problem.arguments]
        first, *later = (
            target.numpy(xkern.exp_matmul(*arrays, backend=target.backend)) for _ in range(3)
        )
        assert all(first.tobytes() == other.tobytes() for other in later)
        for array, original in zip(arrays, problem.arguments, strict=True):
            np.testing.assert_array_equal(target.numpy(array), original)


def check_budgets(target: Target) -> None:
    """A budget is met or refused, and a refusal names one that works."""
    rng = np.random.default_rng(0)
    for operation, budget in itertools.product(("exp_matmul", "log_exp_matmul"), (0, 200_000)):
        if target.library == "dask" and not budget:
            continue  # Each block names its own least budget, as it runs.
        batch, n, m = (40, 50, 70) if budget else (2, 3, 5)
        shapes = [(n, m), (batch, m), (batch, n), (batch, m)]
        problem = make_problem(rng, operation, shapes, ["float32"] * 4, 60.0, specials="masks")
        try:
            dataclasses.replace(problem, options={"max_memory": budget}).solve(target)
        except MemoryError as error:
            assert budget == 0, error
            budget = int(re.findall(r"least that works is (\d+)", str(error))[0])
        dataclasses.replace(problem, options={"max_memory": budget}).verify(target)
        arrays = map(target.array, problem.arguments)
        told = xkern.explain(
            getattr(xkern, operation), *arrays, backend=target.backend, max_memory=budget
        )
        assert told.backend == target.backend
        assert told.scratch_bytes + told.copied_bytes <= budget
