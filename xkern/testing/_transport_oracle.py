"""The formulas of docs/transport-primitives.md in NumPy and float64, and checks against them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp


@dataclass(frozen=True)
class Transports:
    """A batch of valid problems. Each array has a batch axis, perhaps of length 1."""

    cost: np.ndarray
    a: np.ndarray | None
    b: np.ndarray | None
    eps: float
    rho: tuple[float | None, float | None] = (None, None)
    dtype: str = "float32"

    @property
    def precision(self) -> float:
        return float(np.finfo(self.dtype).eps)

    def weights(self) -> tuple[np.ndarray, np.ndarray]:
        a, b = (
            np.full((1, n), 1 / n) if x is None else x.astype(np.float64)
            for x, n in zip((self.a, self.b), self.cost.shape[1:], strict=True)
        )
        if self.rho == (None, None):
            b = b * a.sum(-1, keepdims=True) / b.sum(-1, keepdims=True)
        return a, b

    def softmin(self, side: int, other: np.ndarray) -> np.ndarray:
        """S for side 0, and T for side 1."""
        cost = self.cost.astype(np.float64)
        cost, weights = cost.swapaxes(1, 2) if side else cost, self.weights()[1 - side][:, None]
        with np.errstate(all="ignore"):
            terms = np.log(weights) + (other[:, None] - cost) / self.eps
            terms = np.where((weights > 0) & (cost < np.inf), terms, -np.inf)
            return -self.eps * logsumexp(terms, axis=-1)

    def steps(
        self, count: int, start: Sequence[np.ndarray] | None, omega: np.ndarray | None
    ) -> list[np.ndarray]:
        start = start or [np.zeros_like(x) for x in self.weights()]
        potentials = [x.astype(np.float64) for x in start]
        gain = 0 if omega is None else omega.astype(np.float64)[:, None] - 1
        for side in [0, 1] * count:
            new = self.softmin(side, potentials[1 - side])
            new = new / (1 + self.eps / (self.rho[side] or np.inf))
            with np.errstate(all="ignore"):
                t = (new - potentials[side]) / self.eps
                extra = self.eps * np.log1p(-gain * np.sign(t) * np.expm1(-np.abs(t)))
            potentials[side] = new + np.where(np.isfinite(t) & (self.weights()[side] > 0), extra, 0)
        return potentials

    def measure(self, f: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The value, the error, and the plan's mass."""
        potentials, weights = (f.astype(np.float64), g.astype(np.float64)), self.weights()
        masses = [w.sum(-1) for w in weights]
        value, error = self.eps * masses[0] * masses[1], 0 * masses[0]
        for side, (x, w, rho) in enumerate(zip(potentials, weights, self.rho, strict=True)):
            s = self.softmin(side, potentials[1 - side])
            with np.errstate(all="ignore"):
                marginal = np.where((w > 0) & (s < np.inf), w * np.exp((x - s) / self.eps), 0)
                target = w if rho is None else np.where(w > 0, w * np.exp(-x / rho), 0)
                utility = x if rho is None else -rho * np.expm1(-x / rho)
                value = value + np.where(w > 0, w * utility, 0).sum(-1)
            error = error + np.abs(marginal - target).sum(-1)
        mass = marginal.sum(-1)
        return value - self.eps * mass, 2 * error / (masses[0] + masses[1]), mass

    def rounding(self, f: np.ndarray, g: np.ndarray) -> np.ndarray:
        """For each problem, what one S or T may be off by. The costs that matter are near f + g."""
        size = np.full(1, 8 * self.eps)
        for x, w in zip((f, g), self.weights(), strict=True):
            with np.errstate(all="ignore"):
                parts = 2 * np.abs(x) + 2 * self.eps * np.abs(np.log(np.where(w > 0, w, 1)))
            size = size + np.where(np.isfinite(parts), parts, 0).max(-1)
        return 8 * self.precision * size

    def verify_measures(self, results: Sequence[np.ndarray]) -> None:
        """The value and the error describe the potentials."""
        f, g, value, error = results[:4]
        true_value, true_error, mass = self.measure(f, g)
        masses = [w.sum(-1) for w in self.weights()]
        mean, slip = (masses[0] + masses[1]) / 2, self.rounding(f, g)
        # A marginal whose mass is beyond the type's range may make both infinite.
        beyond = true_error * mean >= 0.999 * np.finfo(error.dtype).max
        true_value = np.where(beyond & (value == -np.inf), value, true_value)
        true_error = np.where(beyond & (error == np.inf), error, true_error)
        _close("error", error, true_error, 2 * slip / self.eps * (mass / mean + true_error + 1))
        size = np.abs(np.nan_to_num(true_value, posinf=0)) + self.eps * masses[0] * masses[1]
        # The value's slope in a potential is its marginal's error, which is large far from the end.
        slope = mass + mean * (2 + np.where(np.isfinite(true_error), true_error, 0))
        _close("value", value, true_value, slip * slope + 64 * self.precision * size)

    def verify_steps(
        self,
        results: Sequence[np.ndarray],
        count: int,
        start: Sequence[np.ndarray] | None = None,
        omega: np.ndarray | None = None,
    ) -> None:
        """`results` are those of `sinkhorn_steps`."""
        expected = self.steps(count, start, omega)
        slip = self.rounding(*expected) + (self.rounding(*start) if start else 0)
        bound = (2 * count + 1) * slip[:, None] * (1 if omega is None else 4)
        for name, got, wanted in zip("fg", results, expected, strict=False):
            _close(name, got, wanted, bound)
        self.verify_measures(results)

    def verify_solved(self, results: Sequence[np.ndarray], tol: float, floor: bool = True) -> None:
        """`results` are those of a `sinkhorn_solve` that should have converged."""
        f, g, _, error, converged, *n_iter = results
        assert converged.all(), f"not converged: errors {error}, iterations {n_iter}"
        self.verify_measures(results)
        size = np.abs(np.where(np.isfinite(self.cost), self.cost, 0)).max((1, 2)).astype(float)
        if self.rho != (None, None):
            size = np.maximum(size, self.rounding(f, g) / (16 * self.precision))
        limit = np.maximum(tol, floor * self.precision * size / self.eps)
        assert (error <= 1.001 * limit).all(), f"converged with errors {error} above {limit}"
        a, b = self.weights()
        if self.rho == (None, None):
            means = [(w * np.where(w > 0, x, 0)).sum(-1) for w, x in ((a, f), (b, g))]
            _close("⟨a, f⟩", means[0], means[1], self.rounding(f, g) * a.sum(-1))
            slip = self.rounding(f, g) / self.eps
            _close("the mass", self.measure(f, g)[2], a.sum(-1), slip * a.sum(-1))
        for side, (x, w) in enumerate(((f, a), (g, b))):
            # At a zero weight the potential is the c-transform, to within one iteration's change.
            wanted = self.softmin(side, (g, f)[side]) / (1 + self.eps / (self.rho[side] or np.inf))
            bound = np.where(w > 0, np.inf, 4 * self.eps + self.rounding(f, g)[:, None])
            _close("fg"[side], np.where(w > 0, wanted, x), wanted, bound)


def barycenter_steps(
    cost: np.ndarray,
    own: np.ndarray | None,
    histograms: np.ndarray,
    weights: np.ndarray,
    eps: float,
    count: int,
) -> np.ndarray:
    """The barycenter after that many steps, debiased if there is `own`. eps is not small."""
    kernel = np.exp(-cost.astype(np.float64) / eps)
    v, d = np.ones((len(histograms), cost.shape[1])), np.ones(cost.shape[1])
    for _ in range(count):
        columns = (histograms / (v @ kernel.T)) @ kernel
        mean = np.exp(weights @ np.log(columns))
        if own is not None:
            d = d * np.sqrt(mean / (np.exp((own.min() - own.astype(np.float64)) / eps) @ d))
        v = mean * d / columns
    return mean * d / (mean * d).sum()


def _close(name: str, got: np.ndarray, wanted: np.ndarray, bound: np.ndarray) -> None:
    got, wanted, bound = np.broadcast_arrays(got, wanted, bound)
    with np.errstate(all="ignore"):
        overflows = np.sign(got) * wanted + bound >= np.finfo(got.dtype).max
        wrong = ~((np.abs(got - wanted) <= bound) | (got == wanted) | (np.isinf(got) & overflows))
    if wrong.any():
        at = tuple(int(i) for i in np.argwhere(wrong)[0])
        raise AssertionError(
            f"{name}{list(at)} is {got[at]!r}, not {wanted[at]!r} ± {bound[at]:.3g}; "
            f"{wrong.sum()} of {wrong.size} are wrong"
        )
