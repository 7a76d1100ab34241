"""The scikit-learn estimator."""

from __future__ import annotations

import dataclasses
import math
import numbers
import warnings
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_array, check_is_fitted, check_random_state, validate_data

from xkern._arguments import gather
from xkern._contract import Array
from xkern._dtypes import working_type
from xkern._errors import ConvergenceWarning
from xkern._interop import find_library
from xkern._interop.adoption import refuse_by_type
from xkern._options import resolve
from xkern._ridge.samples import Samples, host_kernel, magnitude, normalised, to_host
from xkern._ridge.solvers import Solution, cancels_in_float32, solve_exactly, solve_on_centers
from xkern.kernels import Gaussian, Kernel

FORMAT = 1
_FORMAT_KEY = "_xkern_format"
_OPTIONS = ("backend", "device", "max_memory", "compute_dtype")
_TOLERANCE = {"float32": 1e-3, "float64": 1e-6}
_FLOATS = [np.float64, np.float32]


class KernelRidge(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Kernel ridge regression, without an intercept.

    It minimises `Σ_i w_i · (y_i − (K_nm β)_i)² + alpha · βᵀ K_mm β`, where the m centres are
    training points. `X` may be anything that scikit-learn takes, or a torch, CuPy, JAX or Dask
    array; predictions are then of that kind.

    kernel
        From `xkern.kernels`; `Gaussian(1.0)` if None. A search may set `kernel__sigma` and such.
    n_centers
        How many centres to draw. The points then stay where they are, and conjugate gradients pass
        over them a few dozen times; the host needs 16·m² bytes. With None, every point is a centre
        and the solve is exact, on the host, in 8·n² bytes.
    tol, max_iter
        Stop at this relative residual, by default 1e-3 in float32 and 1e-6 in float64. Missing it
        gives a `ConvergenceWarning`.
    random_state
        Decides the centres.
    backend, device, max_memory, compute_dtype
        The options of the kernel products; see `xkern.options`.

    After `fit`, `centers_` and `dual_coef_` are NumPy arrays, and `n_iter_` is a count.
    """

    __module__ = "xkern.estimators"

    def __init__(
        self,
        kernel: Kernel | None = None,
        alpha: float = 1.0,
        n_centers: int | None = None,
        *,
        tol: float | None = None,
        max_iter: int = 200,
        random_state: Any = None,
        backend: str | None = None,
        device: Any = None,
        max_memory: int | str | None = None,
        compute_dtype: Any = None,
    ) -> None:
        self.kernel = kernel
        self.alpha = alpha
        self.n_centers = n_centers
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.backend = backend
        self.device = device
        self.max_memory = max_memory
        self.compute_dtype = compute_dtype

    def set_params(self, **params: Any) -> KernelRidge:
        """Set parameters, and those of the kernel as in `kernel__sigma`."""
        names = [name for name in params if name.startswith("kernel__")]
        changes = {name.removeprefix("kernel__"): params.pop(name) for name in names}
        super().set_params(**params)
        if changes:
            kernel: Any = Gaussian(1.0) if self.kernel is None else self.kernel
            known = [field.name for field in dataclasses.fields(kernel)]
            if unknown := sorted(changes.keys() - known):
                raise ValueError(
                    f"{type(kernel).__name__} has no parameter {unknown[0]!r}; expected "
                    f"{' or '.join(known)}"
                )
            self.kernel = dataclasses.replace(kernel, **changes)
        return self

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> KernelRidge:
        """Fit to points `X`, (n, d), and targets `y`, (n,) or (n, t)."""
        self._check_parameters()
        X, y = self._training_data(X, y)
        weights = None if sample_weight is None else _weights(sample_weight, X.shape[0])
        kernel = Gaussian(1.0) if self.kernel is None else host_kernel(self.kernel)
        samples = Samples(kernel, X, self._options())
        columns = y[:, None] if y.ndim == 1 else y
        if self.n_centers is None:
            centers = samples.rows(np.arange(X.shape[0]))
            targets = check_array(to_host(columns), dtype=np.float64, input_name="y")
            solution = solve_exactly(kernel, centers, targets, weights, self.alpha)
        else:
            centers = self._draw_centers(samples, self.n_centers, weights)
            solution = self._iterate(samples, centers, columns, weights)
        self.kernel_, self.centers_, self.n_iter_ = kernel, centers, solution.n_iter
        self.dual_coef_ = solution.coefficients.reshape(len(centers), *y.shape[1:])
        return self

    def predict(self, X: Any) -> Array:
        """`kernel_matrix(kernel, X, centers_) @ dual_coef_`, without forming the matrix."""
        check_is_fitted(self)
        refuse_by_type("X", X)
        if _is_foreign(X):
            validate_data(self, _checked_points(X), reset=False, skip_check_array=True)
            return self._predict(X)
        predictions = self._predict(validate_data(self, X, reset=False, dtype=_FLOATS))
        if hasattr(X, "__array_namespace__") and find_library(X) is None:
            return X.__array_namespace__().asarray(predictions, device=X.device)
        return predictions

    def _predict(self, x: Array) -> Array:
        samples = Samples(self.kernel_, x, self._options())
        if samples.dtype == "float32" and samples.library.device(x).kind in ("cpu", "cuda"):
            asked = resolve(self._options()).compute_dtype
            fitted = self.centers_, self.dual_coef_
            if asked == "float64" or (not asked and cancels_in_float32(self.kernel_, *fitted)):
                return samples.precise_product(*fitted)
        return samples.product(samples.beside(self.centers_), samples.beside(self.dual_coef_))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The coefficient of determination, R², of the predictions for `X`."""
        weights = None if sample_weight is None else to_host(sample_weight)
        return float(r2_score(to_host(y), to_host(self.predict(X)), sample_weight=weights))

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _OPTIONS}

    def _check_parameters(self) -> None:
        if self.kernel is not None and not isinstance(self.kernel, Kernel):
            raise TypeError(
                f"kernel is {self.kernel!r}; expected one from xkern.kernels, such as Gaussian(1.0)"
            )
        _check_number("alpha", self.alpha, numbers.Real, 0)
        _check_number("max_iter", self.max_iter, numbers.Integral, 1)
        if self.n_centers is not None:
            _check_number("n_centers", self.n_centers, numbers.Integral, 1)
        if self.tol is not None:
            _check_number("tol", self.tol, numbers.Real, 0)
        resolve(self._options())

    def _training_data(self, X: Any, y: Any) -> tuple[Array, Array]:
        refuse_by_type("X", X)
        refuse_by_type("y", y)
        if not _is_foreign(X):
            X, y = validate_data(self, X, y, dtype=_FLOATS, multi_output=True, y_numeric=True)
            return X, np.asarray(y)
        validate_data(self, _checked_points(X), y, skip_check_array=True)
        if find_library(y) is not find_library(X):
            y = check_array(to_host(y), dtype=_FLOATS, ensure_2d=False, input_name="y")
        else:
            gather(("y",), (y,), resolve({}))
        if y.ndim not in (1, 2) or y.shape[0] != X.shape[0] or 0 in (*X.shape, *y.shape):
            raise ValueError(
                f"y has shape {tuple(y.shape)} and X has {tuple(X.shape)}; expected (n,) or "
                "(n, t), and (n, d), with no length 0"
            )
        return find_library(X).detach(X), y  # type: ignore[union-attr]

    def _draw_centers(self, samples: Samples, count: int, weights: np.ndarray | None) -> np.ndarray:
        """Distinct points, drawn by weight, as the preconditioner assumes."""
        seed = self.random_state
        if not isinstance(seed, np.random.Generator):
            seed = check_random_state(seed).randint(2**31)
        total = samples.x.shape[0]
        count = min(count, total if weights is None else int(np.count_nonzero(weights)))
        chances = None if weights is None else weights / weights.sum()
        drawn = np.random.default_rng(seed).choice(total, count, replace=False, p=chances)
        return np.unique(samples.rows(np.sort(drawn)), axis=0)

    def _iterate(
        self, samples: Samples, centers: np.ndarray, y: Array, weights: np.ndarray | None
    ) -> Solution:
        working = working_type(samples.dtype, resolve(self._options()).compute_dtype)
        coarsest = "float32" if "float32" in (working, samples.vector_dtype) else "float64"
        tol = _TOLERANCE[coarsest] if self.tol is None else self.tol
        # Weights and targets may lie outside the range of the points' type.
        unit = 1.0 if weights is None else float(magnitude(weights))
        y, scale = normalised(y)
        with samples.resident(len(centers), y.shape[1]) as near:
            solution = solve_on_centers(
                near,
                centers,
                near.beside(y),
                None if weights is None else near.beside(weights[:, None] / unit),
                mass=samples.x.shape[0] if weights is None else float(weights.sum()) / unit,
                alpha=self.alpha / unit,
                precision=float(np.finfo(coarsest).eps),
                tol=tol,
                max_iter=self.max_iter,
            )
        solution = solution._replace(coefficients=solution.coefficients * scale)
        if not solution.residual <= tol:
            warnings.warn(
                f"KernelRidge stopped after {solution.n_iter} iterations with a residual of "
                f"{solution.residual:.2g}, above tol={tol:g}; raise alpha, max_iter or tol, or "
                "use float64 points or compute_dtype",
                ConvergenceWarning,
                stacklevel=3,
            )
        return solution

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), _FORMAT_KEY: FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (found := state.pop(_FORMAT_KEY, None)) != FORMAT:
            raise ValueError(
                f"this KernelRidge was stored in format {found}, and this xkern reads format "
                f"{FORMAT}; upgrade xkern"
            )
        self.__dict__.update(state)


def _is_foreign(x: Any) -> bool:
    library = find_library(x)
    return library is not None and library.has_namespace and library.name != "numpy"


def _checked_points(x: Array) -> Array:
    gather(("X",), (x,), resolve({}))
    if x.ndim != 2:
        raise ValueError(f"X has shape {tuple(x.shape)}; expected (n, d)")
    return x


def _check_number(name: str, value: Any, kind: type, least: int) -> None:
    what = "an integer" if kind is numbers.Integral else "a finite number"
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(f"{name} is {value!r}; expected {what}")
    if not least <= value < math.inf:  # type: ignore[operator]
        raise ValueError(f"{name} is {value!r}; expected {what} of at least {least}")


def _weights(given: Any, count: int) -> np.ndarray:
    weights = np.asarray(to_host(given), np.float64)
    weights = np.full(count, weights) if weights.ndim == 0 else weights
    if weights.shape != (count,):
        raise ValueError(f"sample_weight has shape {weights.shape}; expected ({count},)")
    if not np.isfinite(weights).all() or (weights < 0).any():
        raise ValueError("sample_weight has negative or non-finite entries; expected none")
    if not weights.any():
        raise ValueError("sample_weight is all zero; give at least one non-zero weight")
    return weights
