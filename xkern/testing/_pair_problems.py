"""Calls of the pair primitives on point sets where simple distance formulas fail."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from hypothesis import strategies as st

from xkern._call import Call
from xkern._contract import FrozenMap
from xkern._dispatch import run
from xkern._options import resolve
from xkern._primitives.pairs import (
    PAIR_GRADIENT,
    PAIR_GRADIENT_WITH_PRODUCT,
    PAIR_NORMAL,
    Profile,
    matmul_call,
    matrix_call,
    moment_call,
)
from xkern.testing._drawing import EDGES, LAYOUTS, generators, laid_out, rounded
from xkern.testing._pair_oracle import Expected, Pairs
from xkern.testing._target import Target

CLOUDS = ("normal", "far", "clusters", "duplicates", "tiny sigma", "unscaled", "outlier", "nan")
FORMS = ("matrix", "symmetric", "matmul", "log", "moment", "moment of W", "moment 2")
SMOOTH = tuple(map(Profile, ("gaussian", "matern32", "matern52")))
WITH_OFFSETS = tuple(map(Profile, ("gaussian", "laplacian", "gaussian_cost", "laplacian_cost")))
DISTANCES = (*SMOOTH, Profile("laplacian"))
DOTS = (Profile("polynomial", 1), Profile("polynomial", 3), Profile("tanh"))
_AXES = ("gik", "gjk", "gk", "g", "g", "gj", "gi", "gjt", "git", "gij")


def cauchy(s: float) -> float:
    return 1 / (1 + s * s) if s > 1 else 1 - s / 2


def cauchy_slope(s: float) -> float:
    return -2 * s / (1 + s * s) / (1 + s * s) if s > 1 else -0.5


def make_points(
    rng: np.random.Generator, cloud: str, g: int, n: int, m: int, d: int, per_feature: bool = False
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """x, y and sigma, (g, 1) or (g, d), such that many pairs are within a few sigma."""
    points = rng.normal(size=(g, n + m, d)) / math.sqrt(d) * rng.choice([0.3, 1, 3])
    sigma = rng.uniform(0.7, 1.5, (g, d if per_feature else 1))
    if cloud == "far":
        points += rng.normal(size=(g, 1, d)) * 1e4
    elif cloud == "clusters":
        points += (rng.normal(size=(3, d)) * 300)[rng.integers(3, size=(g, n + m))]
    elif cloud in ("duplicates", "tiny sigma"):
        distinct = rng.integers(max(1, min(n, m) // 2), size=n + m)
        noise = rng.normal(size=points.shape) * rng.choice([0, 1e-3, 1e-5], (n + m, 1))
        points = points[:, distinct] + noise / math.sqrt(d)
        if cloud == "tiny sigma":
            sigma *= rng.choice([1e-3, 1e-5, 1e-25])
    elif cloud == "unscaled":
        scale = 10.0 ** rng.uniform(-4, 4, d)
        points, sigma = points * scale, sigma * (scale if per_feature else scale.max() / d**0.5)
    elif cloud == "outlier":
        points[:, rng.integers(n + m, size=2)] *= rng.choice([1e4, 1e25])
    elif cloud == "nan":
        points[0, rng.integers(n + m), rng.integers(d)] = np.nan
    return points[:, :n], points[:, n:], sigma


@dataclass(frozen=True)
class Problem:
    form: str
    profile: Profile
    operands: Sequence[np.ndarray | None] = dataclasses.field(repr=False)
    """X, Y, sigma, gamma, beta, C, D, V, G, W, each with all of its axes."""
    dtype: str
    working: str
    note: str = ""
    max_memory: int | None = None
    unread: tuple[int, ...] = ()
    same_points: bool = False
    """These two are the hints of a gradient."""

    def solve(self, target: Target) -> list[np.ndarray]:
        labels = [
            None if x is None else tuple(axes) for x, axes in zip(self.operands, _AXES, strict=True)
        ]
        types = self.dtype, self.working
        if self.form in ("matrix", "symmetric"):
            symmetric = self.form == "symmetric"
            call = matrix_call(self.profile, labels[:7], tuple("gij"), *types, symmetric=symmetric)
        elif self.form == "normal":
            results = PAIR_NORMAL.result_axes, (self.dtype,)
            call = Call(
                PAIR_NORMAL, tuple(labels[:9]), *results, self.working, self.profile.params()
            )
        elif self.form in ("matmul", "log"):
            result = tuple("git" if self.form == "matmul" else "gi")
            call = matmul_call(self.profile, labels[:8], result, *types)
        else:
            profile = self.profile._replace(function=self.profile.derivative)
            call = moment_call(profile, labels, ("g",), self.working, self.power)
        if self.form.startswith("gradient"):
            multiplies = self.form == "gradient"
            hints = FrozenMap[Any](unread=self.unread, same_points=self.same_points)
            primitive = PAIR_GRADIENT_WITH_PRODUCT if multiplies else PAIR_GRADIENT
            call = call._replace(
                primitive=primitive,
                results=primitive.result_axes,
                result_dtypes=(self.working,) * len(primitive.result_axes),
                params=profile.params(per_feature=self.power == 2, hints=hints),
            )
        if target.library == "array_api_strict" and target.backend != "reference":
            target = dataclasses.replace(target, library="numpy")
        options = resolve({})._replace(backend=target.backend, max_memory=self.max_memory)
        with target.precision():
            arrays = [target.array(x) for x in self.operands[: len(call.operands)]]
            if self.form == "symmetric" or self.same_points:
                arrays[1] = arrays[0]
            return [target.numpy(x) for x in run(call, arrays, options)]

    @property
    def power(self) -> int:
        return 2 if self.form.endswith("2") else 1

    def verify(self, target: Target, rows: Any = slice(None)) -> None:
        """Check the results, or only those for some `rows` of X."""
        self.check(self.solve(target), rows)

    def check(self, got: list[np.ndarray], rows: Any = slice(None)) -> None:
        if self.form.startswith("gradient"):
            self._check_gradient(got, rows)
            return
        if self.form == "symmetric":
            matrix = got[0].astype(float)
            assert np.array_equal(matrix, matrix.mT, equal_nan=True), self
        got = [got[0][..., None]] if self.form == "log" else got
        dtype = self.working if self.form.startswith("moment") else self.dtype
        for result, wanted in zip(got, self.expected(rows)[: len(got)], strict=True):
            self._verify(wanted, result[:, rows], dtype)

    def expected(self, rows: Any) -> list[Expected]:
        operands = [
            x if x is None or axes[1:2] != "i" else x[:, rows]
            for x, axes in zip(self.operands, _AXES, strict=True)
        ]
        pairs, (v, g, w) = Pairs(self.profile, operands[:7], self.working), operands[7:]
        if self.form in ("matrix", "symmetric"):
            return [pairs.matrix()]
        if self.form == "matmul":
            return [pairs.matmul(v)]
        if self.form == "normal":
            return [pairs.normal(v, g)]
        if self.form == "log":
            return [pairs.log_sum()]
        return list(pairs.moment(v, g, w, self.power))

    def _verify(self, wanted: Expected, got: np.ndarray, dtype: str, what: str = "") -> None:
        try:
            wanted.verify(got, dtype)
        except AssertionError as error:
            raise AssertionError(f"{self}{what}: {error}") from None

    def with_hints(self, unread: tuple[int, ...], same_points: bool = False) -> Problem:
        """For `same_points`, Y becomes X, and W is cut or repeated to be square."""
        x, y, *middle, w = self.operands
        if same_points:
            assert x is not None and w is not None
            y, w = x, w[:, :, np.arange(x.shape[1]) % w.shape[2]]
        return dataclasses.replace(
            self, operands=[x, y, *middle, w], unread=unread, same_points=same_points
        )

    def _check_gradient(self, got: list[np.ndarray], rows: Any) -> None:
        """Both sides are moments. The squares are checked only if all rows are."""
        x, y, sigma, gamma, beta, c, d, v, g, w = self.operands
        mirrored = [y, x, sigma, gamma, beta, d, c, g, v, None if w is None else w.mT]
        sides = [
            dataclasses.replace(self, form="moment", operands=z) for z in (self.operands, mirrored)
        ]
        owns = [rows if isinstance(rows, slice) else rows % z.shape[1] for z in got[:2]]
        read = [at for at in range(2) if at not in self.unread]
        if read and self.same_points:
            first, second = (side.expected(rows)[0] for side in sides)
            both = Expected(first.value + second.value, first.bound + second.bound)
            self._verify(both, (got[0] + got[1])[:, rows], self.working)
        for at in () if self.same_points else read:
            sides[at].check([got[at]], owns[at])
        for product in got[3:]:
            dataclasses.replace(sides[1], form="matmul", dtype=self.working).check(
                [product], owns[1]
            )
        if isinstance(rows, slice) and 2 not in self.unread:
            pairs = Pairs(self.profile, self.operands[:7], self.working)
            terms = pairs.moment(v, g, w, self.power)[2 - self.power]
            squares = got[2] if self.power == 2 else got[2].sum(1, dtype=float).astype(got[2].dtype)
            total = Expected(terms.value.sum(1), terms.bound.sum(1))
            self._verify(total, squares, self.working, ", squares")

    def verify_with_far_points(self, target: Target, far: float) -> None:
        """Points that are moved out to ±`far` count as little as they do at ±10⁹."""

        def moved(distance: float) -> Problem:
            x, y = (np.array(z) for z in self.operands[:2])
            x[0, 3, 1], y[0, 5, 1], y[0, -3, 0] = distance, -distance, distance
            return dataclasses.replace(self, operands=[x, y, *self.operands[2:]])

        moved(1e9).check(moved(far).solve(target))

    def verify_sample(self, target: Target, rng: np.random.Generator) -> None:
        """Check a few rows, the first and the last among them."""
        n = self.operands[0].shape[1]  # type: ignore[union-attr]
        self.verify(target, np.unique([0, n - 1, *rng.integers(n, size=10)]))


def make_problem(
    rng: np.random.Generator,
    form: str,
    profile: Profile,
    sizes: Sequence[int],
    cloud: str = "normal",
    dtype: str = "float32",
    *,
    per_feature: bool = False,
    offsets: bool = False,
) -> Problem:
    """`sizes` are g, n, m, d and t."""
    g, n, m, d, t = sizes
    working = "float64" if dtype == "float64" else "float32"
    dot = profile.params()["form"] == "dot"
    x, y, sigma = make_points(rng, cloud, g, n, m, d, per_feature)
    x, y = rounded(x, dtype), rounded(y, dtype)
    if form == "symmetric":
        y, m = x, n
    operands: list[Any] = [x, y, sigma, None, None, None, None, None, None, None]
    if dot:
        operands[2:5] = None, rng.uniform(-1.5, 1.5, g), rng.uniform(-1, 1, g)
    if offsets:
        # Large parts that cancel, as the potentials of a transport problem do.
        level = rng.choice([0, 300])
        c, d = rng.normal(size=(g, m)) * 3 + level, rng.normal(size=(g, n)) * 3 - level
        c[rng.random(c.shape) < rng.choice([0, 0.2, 1], p=[0.5, 0.45, 0.05])] = -np.inf
        d[rng.random(d.shape) < 0.05] = -np.inf
        operands[5:7] = c, None if form == "log" and rng.random() < 0.7 else d
    if "of W" in form:
        operands[9] = rounded(rng.normal(size=(g, n, m)), dtype)
    elif form == "matmul" or form.startswith(("moment", "gradient", "normal")):
        operands[7] = rounded(rng.normal(size=(g, m, t)) + rng.choice([0, 3]), dtype)
        operands[8] = None if form == "matmul" else rounded(rng.normal(size=(g, n, t)), dtype)
    operands[2:7] = [z if z is None else rounded(z, working) for z in operands[2:7]]
    note = f"{cloud} points, sizes {tuple(sizes)}, {per_feature=}, {offsets=}"
    return Problem(form, profile, operands, dtype, working, note)


@st.composite
def problems(draw: st.DrawFn, form: str, floats: Sequence[str]) -> Problem:
    """Any profile, size, cloud, type and layout that `form` allows."""
    rng = draw(generators)

    def pick(items: Sequence[Any]) -> Any:
        return items[int(rng.integers(len(items)))]

    offsets = form == "log" or (form not in ("symmetric", "normal") and rng.random() < 0.25)
    squared = form.endswith("2")
    choices = DISTANCES if squared else (*DISTANCES, *DISTANCES, *DOTS)
    profile = pick(WITH_OFFSETS[: 2 if form == "log" else 4] if offsets else choices)
    dtype = pick(["float32"] * 6 + ["float64"] * 2 + list(floats[2:]))
    cloud = pick(("normal", "nan") if profile in DOTS else CLOUDS)
    if dtype == "float16" or (offsets and cloud in ("tiny sigma", "outlier")):
        cloud = pick(("normal", "duplicates"))
    d, t = (
        pick((1, 2, 3, 3, 4, 5, 8, 13, 17, 32, 33, 64, 65, 130, 257)),
        pick((1, 1, 1, 2, 5, 9, 33)),
    )
    g, n = pick((1, 1, 2, 3)), pick([length for length in EDGES if length**2 * d <= 500_000])
    m = pick([length for length in EDGES if g * n * length * (d + t) <= 500_000])
    n, m = (m, n) if form != "symmetric" and rng.random() < 0.5 else (n, m)
    per_feature = squared or rng.random() < 0.3
    problem = make_problem(
        rng, form, profile, (g, n, m, d, t), cloud, dtype, per_feature=per_feature, offsets=offsets
    )
    # X keeps the batch, so that it has a length. Any other operand may be shared.
    operands = [
        None if x is None else laid_out(x[: 1 if at and rng.random() < 0.2 else g], pick(LAYOUTS))
        for at, x in enumerate(problem.operands)
    ]
    if form == "symmetric":
        operands[1] = operands[0]
    return dataclasses.replace(problem, operands=operands)
