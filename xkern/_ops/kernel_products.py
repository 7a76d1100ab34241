"""`kernel_matrix`, `kernel_matmul`, `kernel_normal_matmul` and `kernel_operator`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Unpack

from numpy import ndarray  # Python cannot cache the lookup of `np.ndarray`.

from xkern._call import Call
from xkern._contract import Array
from xkern._dispatch import Learn
from xkern._entry import enter
from xkern._ops.kernel_arguments import NO_OFFSETS, Shapes, gather_points, label_arrays
from xkern._ops.kernel_normal import normal_matmul
from xkern._ops.kernel_shortcut import known_result, learn
from xkern._ops.shapes import cached_by_shape
from xkern._options import OptionKeywords, Options
from xkern._output import deliver
from xkern._primitives.pairs import Profile, matmul_call, matrix_call
from xkern._recall import enter_host, is_plain_tensor
from xkern.kernels import Kernel, Linear, Polynomial

if TYPE_CHECKING:
    from scipy.sparse.linalg import LinearOperator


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
    of `x` with itself. It is exactly symmetric, and a distance kernel has exactly k(0) on the
    diagonal.

    The result has the library and device of the inputs, and goes into `out` if that is given.
    `xkern.options` describes the other keywords.
    """
    if (
        (type(k) is Linear or type(k) is Polynomial)
        and out is None
        and (
            type(x) is ndarray
            or (getattr(x, "is_cpu", None) is True and is_plain_tensor(x, type(k) is Linear))
        )
    ):
        other = x if y is None else y
        operands = x, other, None, k.gamma, k.beta, None, None
        settings = k.degree if type(k) is Polynomial else 1, other is x
        return enter_host(_matrix, options, operands, settings, (k, x, y, None))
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
    """`kernel_matrix(k, x, y) @ v`, in bounded scratch. `v` is (m,) or (..., m, t).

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
    """`Kᵀ(K v + w)`, with `K = kernel_matrix(k, x, y)`, in bounded scratch.

    `v` is (m,) or (..., m, t), and `w` is (n,) or (..., n, t) to match. Either may be omitted.
    `K v + w` is kept in the working type.
    """
    return enter(normal_matmul, options, k, x, y, v, w, out)


def kernel_operator(
    k: Kernel, x: Array, y: Array | None = None, **options: Unpack[OptionKeywords]
) -> LinearOperator:
    """`kernel_matrix(k, x, y)` as a `scipy.sparse.linalg.LinearOperator`, in bounded scratch.

    `x` is (n, d) and `y` is (m, d), in any library and on any device, where they stay. Like every
    SciPy operator it takes and returns NumPy arrays, so it records no gradients. It keeps the
    options that are in force when it is made.
    """
    from xkern._ops.kernel_operator import make_operator

    return enter(make_operator, options, k, x, y)


def _matrix(
    options: Options, k: Any, x: Any, y: Any, out: Any, recall: Learn | None = None
) -> Array:
    if out is None and (result := known_result(options, k, x, y, (), recall)) is not None:
        return result
    profile, args = gather_points(options, k, x, y)
    call = _matrix_call(profile, args.shapes, args.dtype, args.working, y is None or y is x)
    operands = (*args.arrays[:5], *NO_OFFSETS)
    result = deliver(args, call, operands, out)
    if out is None:
        learn(args, call, operands, k, x, y)
    return result


@cached_by_shape
def _matrix_call(
    profile: Profile, shapes: Shapes, dtype: str, working: str, symmetric: bool
) -> Call:
    labels, batch = label_arrays(shapes)
    operands = (*labels[:5], *NO_OFFSETS)
    return matrix_call(profile, operands, (*batch, "i", "j"), dtype, working, symmetric=symmetric)


def _matmul(options: Options, k: Any, x: Any, y: Any, v: Any, out: Any) -> Array:
    if v is None:
        raise TypeError("v is None; expected an array of shape (m,) or (..., m, t)")
    if out is None and (result := known_result(options, k, x, y, (v,))) is not None:
        return result
    profile, args = gather_points(options, k, x, y, v)
    call = _matmul_call(profile, args.shapes, args.dtype, args.working)
    operands = (*args.arrays[:5], *NO_OFFSETS, args.arrays[5])
    result = deliver(args, call, operands, out)
    if out is None:
        learn(args, call, operands, k, x, y, v)
    return result


@cached_by_shape
def _matmul_call(profile: Profile, shapes: Shapes, dtype: str, working: str) -> Call:
    (*points, v, _), batch = label_arrays(shapes)
    assert v is not None
    result = (*batch, "i", *v[v.index("j") + 1 :])
    return matmul_call(profile, (*points, *NO_OFFSETS, v), result, dtype, working)
