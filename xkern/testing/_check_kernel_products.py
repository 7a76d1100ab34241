"""Kernel products, and their primitives, against differences in higher precision."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re

import numpy as np

import xkern
from xkern import kernels
from xkern._primitives.pairs import Profile
from xkern.testing._drawing import for_all
from xkern.testing._pair_oracle import Pairs
from xkern.testing._pair_problems import (
    CLOUDS,
    DISTANCES,
    DOTS,
    FORMS,
    Problem,
    cauchy,
    cauchy_slope,
    make_problem,
    problems,
)
from xkern.testing._target import Target, every_library, needs, with_arithmetic

PRIMITIVES = ("pair_matrix", "pair_matmul", "pair_moment")

GAUSSIAN, LAPLACIAN = Profile("gaussian"), Profile("laplacian")


def _verify_drawn(target: Target, *forms: str) -> None:
    target = dataclasses.replace(target, examples=-(-target.examples // len(forms)))
    for form in forms:
        for_all(target, problems(form, target.floats), lambda problem: problem.verify(target))


@needs("pair_matrix")
def check_matrix(target: Target) -> None:
    """Any profile, shape, type, layout and cloud of points meets the bound."""
    _verify_drawn(target, "matrix", "symmetric")


@needs("pair_matmul")
def check_matmul(target: Target) -> None:
    _verify_drawn(target, "matmul")


@needs("pair_matmul")
def check_log_form(target: Target) -> None:
    _verify_drawn(target, "log")


@needs("pair_moment")
def check_moment(target: Target) -> None:
    _verify_drawn(target, "moment", "moment of W", "moment 2")


@needs("pair_normal")
@with_arithmetic(through_cupy=False)
def check_normal(target: Target) -> None:
    _verify_drawn(target, "normal")
    rng = np.random.default_rng(0)
    for at, cloud in enumerate(CLOUDS):
        make_problem(rng, "normal", DISTANCES[at % 4], (1, 203, 75, 40, 2), cloud).verify(target)


@needs("pair_gradient")
@with_arithmetic(through_cupy=False)
def check_gradient(target: Target) -> None:
    _verify_drawn(target, "gradient", "gradient of W", "gradient 2")


@needs("pair_gradient")
@with_arithmetic(through_cupy=False)
def check_gradient_with_hints(target: Target) -> None:
    """Whatever a backend makes of the hints, the results that are read are right."""
    rng = np.random.default_rng(0)
    for at, unread in enumerate([(), (2,), (0, 1), (0,), (1,)] * 2):
        form, same = ("gradient of W", "gradient of W 2")[at % 2], len(unread) != 1 or 2 in unread
        sizes = (1 + at % 2, 70, 45, (40, 3)[at // 5], 1)
        problem = make_problem(rng, form, DISTANCES[at % 4], sizes, per_feature=at % 2 == 1)
        problem.with_hints(unread, same).verify(target)
    problem = make_problem(rng, "gradient", GAUSSIAN, (1, 45, 70, 19, 2))
    problem.with_hints((0, 1)).verify(target)


@needs("pair_gradient")
@with_arithmetic(through_cupy=False)
def check_gradient_of_hard_problems(target: Target) -> None:
    """Each cloud where the distance is expanded, far points, and sums of a million equal terms."""
    rng = np.random.default_rng(0)
    for at, cloud in enumerate(CLOUDS):
        for profile, sizes in ((GAUSSIAN, (1, 140, 70, 40, 1)), (LAPLACIAN, (1, 50, 90, 19, 2))):
            make_problem(rng, "gradient 2", profile, sizes, cloud, per_feature=at % 2 == 1).verify(
                target
            )
    for d in (3, 40):
        problem = make_problem(rng, "gradient 2", GAUSSIAN, (1, 30, 70, d, 1))
        problem.verify_with_far_points(target, np.inf)
    x, y = np.full((1, 2, 1), 0.3, np.float32), np.zeros((1, 1_000_000, 1), np.float32)
    operands = [x, y, np.ones((1, 1), np.float32), *[None] * 4, y + np.float32(0.1), x, None]
    Problem("gradient 2", GAUSSIAN, operands, "float32", "float32").verify(target)


def _verify_hard_clouds(target: Target, wanted: str) -> None:
    """Sizes at which a backend expands the distance, and must repair the pairs that cancel."""
    n, m = (1100, 2300) if target.device == "cuda" else (90, 210)
    rng = np.random.default_rng(0)
    for at, (cloud, form) in enumerate(itertools.product(CLOUDS, ("matmul", "moment", "matrix"))):
        for profile in (DISTANCES[at % 3 if at % 2 else 0], LAPLACIAN) if form == wanted else ():
            sizes = (1, n, m, (40, 64, 100, 3)[at % 4], (1, 1, 3, 1, 20)[at % 5])
            problem = make_problem(rng, form, profile, sizes, cloud, per_feature=at % 7 == 1)
            problem.verify_sample(target, rng)


def check_hard_clouds(target: Target) -> None:
    _verify_hard_clouds(target, "matmul")


def check_moments_of_hard_clouds(target: Target) -> None:
    _verify_hard_clouds(target, "moment")


def check_matrices_of_hard_clouds(target: Target) -> None:
    _verify_hard_clouds(target, "matrix")


def check_equal_small_features(target: Target) -> None:
    """Two large features and then equal small ones, whose terms all round the same way."""
    rng, n = np.random.default_rng(0), 1200 if target.device == "cuda" else 140
    kernel, found = kernels.Gaussian(1.0), []
    for d, radius in itertools.product((16, 32, 64, 128), (1.41, 1.99, 4.2)):
        x = np.full((n, d), 0.24 / d**0.5) * rng.uniform(0.5, 1, (n, 1))
        angle = rng.uniform(0, 1.2, n) * (rng.random(n) < 0.5)
        x[:, 0], x[:, 1] = 1.4 * np.cos(angle), 1.4 * np.sin(angle)
        x *= radius * rng.uniform(0.97, 1, (n, 1)) / np.linalg.norm(x, axis=1, keepdims=True)
        x[::2] *= -1
        x, y = x.astype(np.float32), x[::-1].astype(np.float32)
        squares = np.stack([np.square(point - y.astype(float)).sum(1) for point in x[:140]])
        exact = np.exp(-squares / 2)
        bound = 8 * 2.0**-23 * max(1, d**0.5 / 8) * exact * (8 + squares)
        matrix = target.call(functools.partial(xkern.kernel_matrix, kernel), x, y)
        first = np.eye(n, 3, dtype=np.float32)
        columns = target.call(functools.partial(xkern.kernel_matmul, kernel), x, y, first)
        for got in (matrix[:140], columns[:140]):
            worst = (abs(got - exact[:, : got.shape[1]]) / bound[:, : got.shape[1]]).max()
            found.append((float(np.nan_to_num(worst, nan=np.inf)), d, radius))
    worst, d, radius = max(found)
    assert worst <= 1, f"{worst:.3f} of the bound at d = {d}, radius {radius}"


def check_extreme_shapes(target: Target) -> None:
    """Tall, wide and deep problems, many right-hand sides, and many small problems."""
    scale = 10 if target.device == "cuda" else 1
    shapes = [
        (1, 7000 * scale, 3, 3, 1),
        (1, 2, 20_000 * scale, 3, 2),
        (1, 30, 3000 * scale, 24, 1),
        (1, 50, 70, 2100, 1),
        (1, 60, 150, 3, 130),
        (7000 * scale, 2, 3, 2, 1),
    ]
    rng = np.random.default_rng(0)
    for sizes, form in itertools.product(shapes, ("matrix", "matmul", "log", "moment")):
        problem = make_problem(rng, form, GAUSSIAN, sizes, offsets=form == "log")
        problem.verify_sample(target, rng)


def check_long_sums(target: Target) -> None:
    """A million equal terms, which a running float32 sum gets wrong."""
    m = 1_000_000
    x, y = np.full((1, 2, 1), 0.3, np.float32), np.zeros((1, m, 1), np.float32)
    v, g = np.full((1, m, 1), 0.1, np.float32), np.ones((1, 2, 1), np.float32)
    rising = np.linspace(0, 9, m, dtype=np.float32)[None]
    common = [x, y, np.ones((1, 1), np.float32), None, None]
    for form, rest in [
        ("matmul", [None, None, v, None]),
        ("log", [rising, None, None, None]),
        ("moment", [None, None, v, g]),
    ]:
        Problem(form, GAUSSIAN, [*common, *rest, None], "float32", "float32").verify(target)


@every_library
@needs("pair_matrix", "pair_matmul")
def check_operations(target: Target) -> None:
    """The public operations, with broadcast batches and each kind of kernel."""
    rng = np.random.default_rng(0)
    x, y, v, w = (
        rng.normal(size=shape).astype(np.float32)
        for shape in [(2, 1, 9, 3), (3, 20, 3), (20, 2), (3, 9, 2)]
    )
    sigma = np.array([0.5, 1, 2], np.float32)
    cases = [
        (kernels.Gaussian(1.5), GAUSSIAN, (1.5, None, None)),
        (kernels.Matern(sigma, 2.5), DISTANCES[2], (sigma, None, None)),
        (kernels.Polynomial(3, 0.5, 1), DOTS[1], (None, 0.5, 1)),
    ]
    for k, profile, parameters in cases:
        pairs = Pairs(profile, (x, y, *parameters, None, None), "float32")
        pairs.matrix().verify(target.call(xkern.kernel_matrix, k, x, y), "float32")
        pairs.matmul(v).verify(target.call(xkern.kernel_matmul, k, x, y, v), "float32")
        vector = target.call(xkern.kernel_matmul, k, x, y, v[:, 0].copy())
        pairs.matmul(v[:, :1]).verify(vector[..., None], "float32")
        matrix = pairs.matrix().value
        size = np.abs(matrix).mT @ (np.abs(matrix) @ np.abs(v) + np.abs(w))
        got = target.call(xkern.kernel_normal_matmul, k, x, y, v, w)
        assert np.all(np.abs(got - matrix.mT @ (matrix @ v + w)) <= 1e-5 * size)


@needs("pair_matrix", "pair_matmul")
def check_known_answers(target: Target) -> None:
    """Small inputs on which the expanded distance cancels or overflows."""
    cases = [
        (kernels.Gaussian(1), [10000], [10001], 0.606531),
        (kernels.Laplacian(1), [0], [0, 1], 1.367879),
        (kernels.Matern(1e-30, 2.5), [3, 4], [3, 1e30], [1, 0]),
        (kernels.Matern(1e30, 0.5), [1e30], [2e30, -1e30], 0.503215),
        (kernels.Gaussian(1), [np.nan, 1], [1, 1], [np.nan, 2]),
    ]
    for (k, x, y, answer), d, copies in itertools.product(cases, (1, 70), (1, 150)):
        x, y = (
            np.tile(np.pad(np.array(z, np.float32)[:, None], ((0, 0), (0, d - 1))), (copies, 1))
            for z in (x, y)
        )
        answer = np.tile(np.array(answer, np.float32), copies) * copies
        got = target.call(xkern.kernel_matmul, k, x, y, np.ones(len(y), np.float32))
        np.testing.assert_allclose(got, answer, rtol=1e-5, strict=True, err_msg=f"{k}, {d=}")


@needs("pair_moment")
def check_infinitely_far_points(target: Target) -> None:
    """A pair whose difference is infinite, or overflows, adds nothing to a moment."""
    rng = np.random.default_rng(0)
    cases = itertools.product(("moment", "moment of W", "moment 2"), (3, 40), (np.inf, 3e38))
    for at, (form, d, far) in enumerate(cases):
        cloud = ("normal", "clusters")[at // 2 % 3 == 0]
        problem = make_problem(rng, form, DISTANCES[at % 4], (1, 30, 70, d, 1), cloud)
        problem.verify_with_far_points(target, far)


@needs("pair_matrix")
def check_diagonal(target: Target) -> None:
    n = 700 if target.device == "cuda" else 130
    rng = np.random.default_rng(0)
    for profile, d in itertools.product(DISTANCES, (3, 70)):
        problem = make_problem(rng, "symmetric", profile, (1, n, n, d, 1))
        problem.verify_sample(target, rng)
        np.testing.assert_array_equal(np.diagonal(problem.solve(target)[0][0]), 1)


def check_user_functions(target: Target) -> None:
    """A backend that declines a Python function passes."""
    rng = np.random.default_rng(0)
    for dot, form, d in itertools.product((False, True), ("matrix", "matmul", "moment"), (3, 40)):
        profile = Profile("user", 0, cauchy, cauchy_slope, dot)
        problem = make_problem(rng, form, profile, (2, 19, 37, d, 2), "duplicates")
        try:
            problem.verify(target)
        except xkern.BackendError:
            return


@every_library
@needs("pair_matrix", "pair_matmul")
def check_empty_axes(target: Target) -> None:
    k = kernels.Gaussian(1)
    for n, m, d, t in [(0, 3, 2, 1), (2, 0, 2, 1), (2, 3, 0, 1), (2, 3, 2, 0)]:
        x, y, v = (np.ones(shape, np.float32) for shape in [(n, d), (m, d), (m, t)])
        matrix = np.ones((n, m), np.float32)
        got = target.call(xkern.kernel_matrix, k, x, y)
        np.testing.assert_array_equal(got, matrix, strict=True)
        got = target.call(xkern.kernel_matmul, k, x, y, v)
        np.testing.assert_array_equal(got, matrix @ v, strict=True)


def check_integers_and_broadcast_views(target: Target) -> None:
    rng = np.random.default_rng(0)
    for form, profile, d in itertools.product(("matmul", "moment"), (GAUSSIAN, DOTS[1]), (3, 40)):
        problem = make_problem(rng, form, profile, (2, 9, 20, d, 3))
        x, y, *rest = problem.operands
        assert x is not None and y is not None
        for points in [
            ((2 * x).astype(np.int8), y > 0.3),
            (np.broadcast_to(x[:, :1], x.shape), np.broadcast_to(y[..., :1], y.shape)),
            (np.broadcast_to(x[..., :1], x.shape), np.broadcast_to(y[:, :1], y.shape)),
        ]:
            dataclasses.replace(problem, operands=[*points, *rest]).verify(target)


def check_repeatable(target: Target) -> None:
    rng = np.random.default_rng(0)
    for form, sizes in itertools.product(("matmul", "moment"), [(3, 9000, 3), (130, 300, 40)]):
        problem = make_problem(rng, form, GAUSSIAN, (1, *sizes, 2), "clusters")
        first, second = ([x.tobytes() for x in problem.solve(target)] for _ in range(2))
        assert first == second


def check_budgets(target: Target) -> None:
    """A budget is met or refused, and a refusal names one that works."""
    rng = np.random.default_rng(0)
    for form, d, budget in itertools.product(FORMS, (3, 40), (0, 300_000)):
        sizes = (2, 70, 90, d, 3) if budget else (1, 3, 4, d, 2)
        problem = make_problem(rng, form, GAUSSIAN, sizes, "clusters", offsets=form == "log")
        try:
            dataclasses.replace(problem, max_memory=budget).verify(target)
        except MemoryError as error:
            assert budget == 0, error
            least = int(re.findall(r"least that works is (\d+)", str(error))[0])
            dataclasses.replace(problem, max_memory=least).verify(target)
