"""`kernel_matrix`, `kernel_matmul`, `kernel_normal_matmul` and `kernel_operator`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from xkern._arguments import Arguments, gather
from xkern._call import Call, Labels, Shape, batch_labels
from xkern._contract import Array
from xkern._dispatch import least_budget, run
from xkern._dtypes import ITEMSIZE
from xkern._entry import enter
from xkern._errors import BudgetError
from xkern._ops.kernel_parameters import check_sigma
from xkern._ops.shapes import broadcast_batches, cached_by_shape
from xkern._options import OptionKeywords, Options
from xkern._output import Output, deliver
from xkern._primitives.pairs import Profile, matmul_call, matrix_call
from xkern._primitives.pairs_derivative import EXCHANGE
from xkern._routing import local_budget
from xkern.kernels import Kernel

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator

_NAMES = ("x", "y", "sigma", "gamma", "beta", "v", "w")
_PARAMETERS = frozenset(_NAMES[2:5])
_NO_OFFSETS = (None, None)

Shapes = Sequence[Shape | None]


def kernel_matrix(
    k: Kernel,
    x: Array,
    y: Array | None = None,
    *,
    out: Array | None = None,
    **options: Unpack[OptionKeywords],
) -> Array:
    """`K[..., i, j] = k(x_i, y_j)`, for `x` of shape (..., n, d) and `y` of shape (..., m, d).

    `k` comes from `xkern.kernels`, and leading axes broadcast. Without `y`, the result is that
    of `x` with itself: only one triangle is computed, so it is exactly symmetric, and a distance
    kernel has exactly k(0) on the diagonal.

    The result has the library and device of the inputs, and goes into `out` if that is given.
    `xkern.options` describes the other keywords.
    """
    return enter(_matrix, options, k, x, y, out)


def kernel_matmul(
    k: Kernel,
    x: Array,
    y: Array | None,
    v: Array,
    *,
    out: Array | None = None,
    **options: Unpack[OptionKeywords],
) -> Array:
    """`kernel_matrix(k, x, y) @ v`, without forming the matrix. `v` is (m,) or (..., m, t).

    The built-in distance kernels are as accurate as if distances were formed by differences,
    wherever the points lie: with ε and tiny of the working type, each output's error is at most
    `8ε · max(1, √d/8) · Σ_j |K_ij v_j| · (8 + r_ij²) + 4096·tiny·Σ_j (1 + |v_j|)`.
    """
    return enter(_matmul, options, k, x, y, v, out)


def kernel_normal_matmul(
    k: Kernel,
    x: Array,
    y: Array | None,
    v: Array | None = None,
    w: Array | None = None,
    *,
    out: Array | None = None,
    **options: Unpack[OptionKeywords],
) -> Array:
    """`Kᵀ(K v + w)`, with `K = kernel_matrix(k, x, y)`, without forming the matrix.

    `v` is (m,) or (..., m, t), and `w` is (n,) or (..., n, t) to match. Either may be omitted.
    `K v + w` is kept in the working type.
    """
    return enter(_normal_matmul, options, k, x, y, v, w, out)


def kernel_operator(
    k: Kernel, x: Array, y: Array | None = None, **options: Unpack[OptionKeywords]
) -> LinearOperator:
    """`kernel_matrix(k, x, y)` as a `scipy.sparse.linalg.LinearOperator` that never forms it.

    `x` is (n, d) and `y` is (m, d), in any library and on any device, where they stay. Like every
    SciPy operator it takes and returns NumPy arrays, so it records no gradients. It keeps the
    options that are in force when it is made.
    """
    from xkern._ops.kernel_operator import make_operator

    return enter(make_operator, options, k, x, y)


def gather_points(
    options: Options, k: Any, x: Any, y: Any, v: Any = None, w: Any = None, arithmetic: bool = False
) -> tuple[Profile, Arguments]:
    """A call's arrays, in the order x, y, sigma, gamma, beta, v, w. An omitted `y` is `x`."""
    if not isinstance(k, Kernel):
        raise TypeError(
            f"k is {k!r}; expected a kernel from xkern.kernels, such as Gaussian(sigma=1.0)"
        )
    if x is None:
        raise TypeError("x is None; expected an array of shape (..., n, d)")
    profile, parameters = k._profile(), k._parameters()
    distance = hasattr(k, "sigma")
    if not distance and (parameters[1] is None or parameters[2] is None):
        raise TypeError("gamma or beta is None; expected a number")
    unchecked = distance and not check_sigma(parameters[0])
    args = _gather(options, (x, y, v, w), parameters, arithmetic or unchecked)
    x, y, sigma, *rest = args.arrays
    y = x if y is None else y
    if unchecked:
        # Selecting NaN in place of sigma would give it a gradient of 0.
        xp = args.library.xp
        sigma = sigma + xp.where(sigma > 0, xp.zeros_like(sigma), math.nan)
    elif distance and args.working == "float32":
        check_sigma(parameters[0], args.working)
    if min(x.ndim, y.ndim) > 1 and x.shape[-1] == y.shape[-1] == 0:
        # Without features, all points lie at the origin.
        x, y = (args.library.full((*z.shape[:-1], 1), 0.0, args.working, z) for z in (x, y))
        sigma = sigma if sigma is None else args.library.full((), 1.0, args.working, x)
    return profile, args._replace(arrays=(x, y, sigma, *rest))


def _gather(
    options: Options, arrays: Sequence[Any], parameters: Sequence[Any], arithmetic: bool
) -> Arguments:
    x, y, v, w = arrays
    if not all(p is None or (type(p) in (float, int) and abs(p) < 1e38) for p in parameters):
        values = (x, y, *parameters, v, w)
        return gather(_NAMES, values, options, parameters=_PARAMETERS, arithmetic=arithmetic)
    # Without the numbers, arrays of one library take `gather`'s short way.
    args = gather(("x", "y", "v", "w"), arrays, options, arithmetic=arithmetic)
    x, y, v, w = args.arrays
    numbers = (
        None if p is None else args.library.from_host(np.array(p, args.working), args.like)
        for p in parameters
    )
    return args._replace(arrays=(x, y, *numbers, v, w))


def _matrix(options: Options, k: Any, x: Any, y: Any, out: Any) -> Array:
    profile, args = gather_points(options, k, x, y)
    call = _matrix_call(profile, args.shapes, args.dtype, args.working, y is None or y is x)
    return deliver(args, call, (*args.arrays[:5], *_NO_OFFSETS), out)


@cached_by_shape
def _matrix_call(
    profile: Profile, shapes: Shapes, dtype: str, working: str, symmetric: bool
) -> Call:
    labels, batch = label_arrays(shapes)
    operands = (*labels[:5], *_NO_OFFSETS)
    return matrix_call(profile, operands, (*batch, "i", "j"), dtype, working, symmetric=symmetric)


def _matmul(options: Options, k: Any, x: Any, y: Any, v: Any, out: Any) -> Array:
    if v is None:
        raise TypeError("v is None; expected an array of shape (m,) or (..., m, t)")
    profile, args = gather_points(options, k, x, y, v)
    call = _matmul_call(profile, args.shapes, args.dtype, args.working)
    return deliver(args, call, (*args.arrays[:5], *_NO_OFFSETS, args.arrays[5]), out)


@cached_by_shape
def _matmul_call(profile: Profile, shapes: Shapes, dtype: str, working: str) -> Call:
    (*points, v, _), batch = label_arrays(shapes)
    assert v is not None
    result = (*batch, "i", *v[v.index("j") + 1 :])
    return matmul_call(profile, (*points, *_NO_OFFSETS, v), result, dtype, working)


def _normal_matmul(options: Options, k: Any, x: Any, y: Any, v: Any, w: Any, out: Any) -> Array:
    if v is None and w is None:
        raise TypeError("v and w are both None; give at least one")
    cut = options.max_memory is not None
    profile, args = gather_points(options, k, x, y, v, w, v is not None and (w is not None or cut))
    calls = _normal_calls(profile, args.shapes, args.dtype, args.working)
    x, y, *parameters, v, w = args.arrays
    if v is None:
        return deliver(args, calls[1], (y, x, *parameters, *_NO_OFFSETS, w), out)
    return _NormalProduct(args, *calls).deliver(out)


@cached_by_shape
def _normal_calls(profile: Profile, shapes: Shapes, dtype: str, working: str) -> tuple[Call, Call]:
    """The calls of `K v` and of `Kᵀ u`."""
    (*points, v, w), batch = label_arrays(shapes)
    columns = ("columns",) if "columns" in (v or w or ()) else ()
    inner_batch = label_arrays((*shapes[:-1], None))[1]
    inner = matmul_call(
        profile, (*points, *_NO_OFFSETS, v), (*inner_batch, "i", *columns), working, working
    )
    x, y = (tuple(EXCHANGE.get(label, label) for label in z or ()) for z in points[:2])
    u = (*(batch if v else (w or ())[: -1 - len(columns)]), "j", *columns)
    operands = (y, x, *points[2:], *_NO_OFFSETS, u)
    return inner, matmul_call(profile, operands, (*batch, "i", *columns), dtype, working)


class _NormalProduct:
    """`Kᵀ(K v + w)`, over ranges of the rows of K where `K v + w` would exceed the budget."""

    def __init__(self, args: Arguments, inner: Call, outer: Call) -> None:
        self.args, self.inner, self.outer = args, inner, outer
        self.columns = inner.results[0][-1] == "columns"
        x, y, *parameters, v, w = args.shapes
        sizes = inner.label_sizes((x, y, *parameters, *_NO_OFFSETS, v))
        batches = {"x": [sizes[label] for label in inner.results[0] if isinstance(label, int)]}
        self.batch = broadcast_batches({**batches, "w": (w or ())[:-2]})
        self.tail = (sizes["columns"],) if self.columns else ()
        self.shape = (*self.batch, sizes["j"], *self.tail)
        self.rows = sizes["i"]
        # Half of a budget holds K v and K v + w.
        budget = local_budget(args.library, args.like, args.options)
        self.share = None if budget is None else budget // 2
        self.options = args.options._replace(
            max_memory=args.options.max_memory if budget is None else self.share
        )
        self.row_bytes = 2 * math.prod((*self.batch, *self.tail)) * ITEMSIZE[args.working]

    def deliver(self, out: Any) -> Array:
        args = self.args._replace(options=self.options)
        output = None if out is None else Output(args, out, self.shape, args.dtype)
        try:
            if self.share is None or self.rows * self.row_bytes <= self.share:
                operands = self.outer_operands(slice(None))
                if output is None:
                    return deliver(args, self.outer, operands)
                return output.fill(self.outer, operands)
            result = self.in_pieces(self.share)
        except BudgetError as error:
            if self.share is None:
                raise
            raise self.refusal(error) from None
        return args.restore(result) if output is None else output.assign(result)

    def in_pieces(self, share: int) -> Array:
        library, working = self.args.library, self.args.working
        partial = self.outer._replace(result_dtypes=(working,))
        step = share // self.row_bytes
        if step == 0:
            raise BudgetError(share, "K v", self.row_bytes)
        total = error = 0
        for start in range(0, self.rows, step):
            # A compensated sum, whose accuracy does not depend on the number of pieces.
            part = run(partial, self.outer_operands(slice(start, start + step)), self.options)[0]
            part = part - error
            before, total = total, total + part
            error = library.detach((total - before) - part)
            error = library.xp.where(library.xp.isfinite(error), error, 0.0)
        return library.xp.astype(total, library.native_dtype(self.args.dtype), copy=False)

    def outer_operands(self, rows: slice) -> tuple[Array | None, ...]:
        x, y, *parameters, v, w = self.args.arrays
        if rows != slice(None):
            rows = slice(rows.start, min(rows.stop, self.rows))
            x = x[..., rows, :]
            w = w if w is None else w[..., rows, :] if self.columns else w[rows]
        (u,) = run(self.inner, (x, y, *parameters, *_NO_OFFSETS, v), self.options)
        if w is not None:
            u = u + self.args.library.xp.astype(w, u.dtype, copy=False)
        return (y, x, *parameters, *_NO_OFFSETS, u)

    def refusal(self, error: BudgetError) -> BudgetError:
        args = self.args
        x, y, *parameters, v, _ = args.arrays
        one = args.library.full((), 0.0, args.working, args.like)
        u = args.library.xp.broadcast_to(one, (*self.batch, self.rows, *self.tail))
        least = max(
            error.least,
            self.row_bytes,
            least_budget(self.inner, (x, y, *parameters, *_NO_OFFSETS, v), self.options),
            least_budget(self.outer, (y, x, *parameters, *_NO_OFFSETS, u), self.options),
        )
        return BudgetError(args.options.max_memory, "kernel_normal_matmul", 2 * least)


def label_arrays(shapes: Shapes) -> tuple[list[Labels | None], Labels]:
    """Check the shapes of x, y, sigma, gamma, beta, v and w; label their axes and the batch's."""
    x, y, sigma, gamma, beta, v, w = (None if shape is None else tuple(shape) for shape in shapes)
    assert x is not None and y is not None
    labels: list[Labels | None] = []
    for name, shape, axis, count in (("x", x, "i", "n"), ("y", y, "j", "m")):
        if len(shape) < 2:
            raise ValueError(
                f"{name} has shape {shape}; expected (..., {count}, d): use {name}[:, None] for "
                f"points with one feature, or {name}[None] for one point"
            )
        labels.append((*batch_labels(len(shape) - 2), axis, "k"))
    if x[-1] != y[-1]:
        raise ValueError(
            f"y has {y[-1]} features but x has {x[-1]}; x is (..., n, d) and y is (..., m, d)"
        )
    if sigma and (len(sigma) > 1 or sigma[0] not in (1, x[-1])):
        raise ValueError(
            f"sigma has shape {sigma} but the points have {x[-1]} features; expected one number, "
            f"or one for each feature: shape ({x[-1]},)"
        )
    labels.append(None if sigma is None else ("k",) * len(sigma))
    for name, number in (("gamma", gamma), ("beta", beta)):
        if number not in (None, (), (1,)):
            raise ValueError(f"{name} has shape {number}; expected one number")
        labels.append(None if number is None else ("one",) * len(number))
    batches = {"x": x[:-2], "y": y[:-2]}
    for name, given, points, axis, count in (("v", v, "y", "j", "m"), ("w", w, "x", "i", "n")):
        if given is None:
            labels.append(None)
            continue
        length = (y if points == "y" else x)[-2]
        if not given or given[-2:][0] != length:
            raise ValueError(
                f"{name} has shape {given} but {points} has {length} points; expected "
                f"({count},) or (..., {count}, t) with {count} = {length}"
            )
        batches[name] = given[:-2]
        columns = ("columns",) * (len(given) > 1)
        labels.append((*batch_labels(len(given[:-2])), axis, *columns))
    if v and w and v[1:][-1:] != w[1:][-1:]:
        raise ValueError(
            f"v has shape {v} but w has {w}; expected (m,) and (n,), or (..., m, t) and "
            "(..., n, t) with one t"
        )
    return labels, batch_labels(len(broadcast_batches(batches)))
