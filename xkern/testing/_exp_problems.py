"""Inputs for the exponential products, from easy to hostile."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

import xkern
from xkern._dtypes import promote_floats, working_type
from xkern.testing._drawing import generators, laid_out, layouts, lengths, limits, rounded
from xkern.testing._exp_oracle import Expected, expect, widened
from xkern.testing._target import Target

OPERATIONS = ("exp_matmul", "log_exp_matmul", "exp_cost_sum")
SPREADS = (1.0, 10.0, 60.0, 300.0, 1e4)
WEIGHTS = ("normal", "positive", "sparse", "whole range")
SPECIALS = ("none", "masks", "anything")


@dataclasses.dataclass(frozen=True, repr=False)
class Problem:
    """One call of an exponential product, on NumPy arrays."""

    operation: str
    a: np.ndarray
    c: np.ndarray | None = None
    d: np.ndarray | None = None
    u: np.ndarray | None = None
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    note: str = ""

    def __repr__(self) -> str:
        arrays = (x if x is None else f"{x.dtype}{x.shape}/{x.strides}" for x in self.arguments)
        return f"{self.operation}({', '.join(map(str, arrays))}, {self.options}) {self.note}"

    @property
    def arguments(self) -> tuple[np.ndarray | None, ...]:
        return (self.a, self.c, self.d, self.u)[: 4 if self.operation == "exp_matmul" else 3]

    @property
    def dtype(self) -> str:
        return promote_floats(x.dtype.name for x in self.arguments if x is not None) or "float64"

    def solve(self, target: Target) -> np.ndarray:
        got = target.call(getattr(xkern, self.operation), *self.arguments, **self.options)
        assert got.dtype.name == self.dtype, f"got {got.dtype}, expected {self.dtype}"
        return got

    def expected(self) -> Expected:
        exponents = [-widened(self.a)]
        exponents += [] if self.c is None else [self.c[..., None, :]]
        exponents += [] if self.d is None else [self.d[..., :, None]]
        weights, factors = [], []
        if self.operation == "exp_matmul" and self.u is not None:
            weights = [self.u[..., None, :]]
        elif self.operation == "exp_cost_sum":
            arrays = np.broadcast_arrays(self.a, *exponents)
            flat = [x.reshape(*x.shape[:-2], -1) for x in arrays]
            factors, exponents = flat[:1], flat[1:]
        working = working_type(self.dtype, self.options.get("compute_dtype"))
        log = self.operation == "log_exp_matmul"
        return expect(exponents, weights, self.dtype, working, log=log, factors=factors)

    def verify(self, target: Target) -> None:
        self.expected().verify(self.solve(target))

    def verify_sample(self, target: Target, rng: np.random.Generator) -> None:
        """Check some rows of some problems, first and last included, of a (batch, n) result."""
        got = self.solve(target)
        batch, rows = (np.unique([0, n - 1, *rng.integers(n, size=10)]) for n in got.shape)
        c, d, u = (None if x is None else x[batch] for x in (self.c, self.d, self.u))
        a = self.a[rows] if self.a.ndim == 2 else self.a[batch][:, rows]
        part = dataclasses.replace(self, a=a, c=c, d=None if d is None else d[:, rows], u=u)
        try:
            part.expected().verify(got[batch][:, rows])
        except AssertionError as error:
            raise AssertionError(f"{self}: {error}") from None


def make_weights(rng: np.random.Generator, shape: Sequence[int], kind: str, dtype: str) -> Any:
    values = np.asarray(rng.normal(size=shape))
    if kind == "positive":
        return np.abs(values)
    if kind == "sparse":
        return values * (rng.random(shape) < 0.3)
    if kind == "whole range":
        info = limits(dtype)
        ends = math.log2(float(info.smallest_subnormal)), math.log2(float(info.max)) - 0.01
        return np.sign(values) * np.exp2(rng.uniform(*ends, shape))
    return values


def sprinkle(rng: np.random.Generator, x: np.ndarray, mask: float, specials: str) -> np.ndarray:
    """`x` with some entries masked, and for "anything" a few that are infinite or NaN."""
    if specials == "none" or x.size == 0:
        return x
    x = np.where(rng.random(x.shape) < rng.choice([0, 0.05, 0.5]), mask, x)
    if x.ndim > 1 and rng.random() < 0.3:
        x[..., rng.integers(x.shape[-2]), :] = mask
    if specials == "anything":
        for _ in range(rng.integers(3)):
            x.flat[rng.integers(x.size)] = rng.choice([np.nan, np.inf, -np.inf, 0.0])
    return x


def make_problem(
    rng: np.random.Generator,
    operation: str,
    shapes: Sequence[Sequence[int] | None],
    dtypes: Sequence[str],
    spread: float,
    weights: str = "normal",
    specials: str = "none",
    peak: float = 0.0,
) -> Problem:
    """Values for a, c, d and u. Where shapes allow, d makes each row's top exponent `peak`."""
    shape_a, shape_c, shape_d, shape_u = shapes
    a = rng.uniform(0, spread, shape_a)
    c = None if shape_c is None else rng.uniform(0, spread, shape_c)
    if c is not None and spread > 1 and rng.random() < 0.3:
        # Peaks of a and c in different columns, as in Sinkhorn at small eps.
        x, y = np.linspace(0, 1, a.shape[-2])[:, None], np.linspace(0, 1, a.shape[-1])
        a, c = a / spread + spread * (x - y) ** 2, c / spread + spread * y * rng.uniform(-1, 1)
    if operation == "exp_cost_sum":
        a = a * (rng.random(a.shape) < rng.choice([1, 0.9, 0.1]))
    d = None
    if shape_d is not None:
        top = _largest_exponents(a, c)
        while top.ndim > len(shape_d):
            top = top.max(0)
        for axis in range(-top.ndim, 0):
            top = top.max(axis, keepdims=True) if shape_d[axis] == 1 else top
        d = peak - top + rng.uniform(-1, 0, shape_d)
    elif c is not None:
        c = c - c.max()
    u = None if shape_u is None else make_weights(rng, shape_u, weights, dtypes[3])
    values = [
        None if x is None else rounded(sprinkle(rng, x, mask, specials), dtype)
        for x, mask, dtype in zip((a, c, d, u), (np.inf, -np.inf, -np.inf, 0), dtypes, strict=True)
    ]
    note = f"spread {spread}, {weights} weights, {specials} special, peak {peak}"
    return Problem(operation, values[0], *values[1:], note=note)  # type: ignore[arg-type, misc]


def _largest_exponents(a: np.ndarray, c: np.ndarray | None) -> np.ndarray:
    if c is None:
        return -a.min(-1)
    a, c = a.astype(np.float32), c.astype(np.float32)
    return np.stack([(c - a[..., row, :]).max(-1) for row in range(a.shape[-2])], axis=-1)


@st.composite
def problems(draw: st.DrawFn, floats: Sequence[str], limit: int = 60_000) -> Problem:
    """Any exponential product with at most `limit` terms."""
    rng = draw(generators)
    count, n, m = draw(lengths(3, limit))
    outer = 3 if count % 3 == 0 else 2 if count % 2 == 0 else 1
    batch = draw(st.sampled_from([(count,), (count,), (outer, count // outer), ()]))

    def shape(*core: int, shared: float, omitted: float) -> tuple[int, ...] | None:
        if rng.random() < omitted:
            return None
        if rng.random() < shared:
            return core
        return (*(1 if rng.random() < 0.15 else length for length in batch), *core)

    shapes = [
        shape(n, m, shared=0.7, omitted=0),
        shape(m, shared=0.1, omitted=0.1),
        shape(n, shared=0.1, omitted=0.1),
        shape(m, shared=0.1, omitted=0.2),
    ]
    dtypes = [draw(st.sampled_from(["float32", *floats]))] * 4
    if rng.random() < 0.2:
        dtypes = [str(name) for name in rng.choice(floats, 4)]
    problem = make_problem(
        rng,
        draw(st.sampled_from([OPERATIONS[0], *OPERATIONS])),
        shapes,
        dtypes,
        draw(st.sampled_from(SPREADS)),
        draw(st.sampled_from(WEIGHTS)),
        draw(st.sampled_from(SPECIALS)),
        float(rng.choice([0, 0, 0, -70, 80, 120, -600, 700])),
    )
    arrays = {
        name: None if x is None else laid_out(x, draw(layouts) if rng.random() < 0.5 else "")
        for name, x in zip("acdu", (problem.a, problem.c, problem.d, problem.u), strict=True)
    }
    options = {"compute_dtype": "float64"} if rng.random() < 0.1 else {}
    return dataclasses.replace(problem, **arrays, options=options)  # type: ignore[arg-type]
