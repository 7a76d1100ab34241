"""The SciPy operator of a kernel matrix."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from xkern._arguments import Arguments
from xkern._contract import Array
from xkern._dispatch import run
from xkern._dtypes import promote_floats, working_type
from xkern._ops.kernel_arguments import gather_points, label_arrays
from xkern._options import Options
from xkern._primitives.pairs import Profile, matmul_call


def make_operator(options: Options, k: Any, x: Any, y: Any) -> LinearOperator:
    profile, args = gather_points(options, k, x, y)
    label_arrays(args.shapes)
    for name, points in zip("xy", args.arrays, strict=False):
        if points.ndim != 2:
            raise ValueError(
                f"{name} has shape {tuple(points.shape)}; an operator takes no batch, so make one "
                "for each problem or use kernel_matmul"
            )
    arrays = [None if x is None else args.library.detach(x) for x in args.arrays[:5]]
    return KernelOperator(profile, args._replace(arrays=arrays))


class KernelOperator(LinearOperator):
    """Multiplies NumPy arrays by a kernel matrix, on the device of the points."""

    def __init__(self, profile: Profile, args: Arguments) -> None:
        # SciPy's solvers have no half precision.
        dtype = np.dtype(working_type(args.dtype, None))
        super().__init__(dtype, tuple(points.shape[0] for points in args.arrays[:2]))
        self._profile, self._arguments = profile, args
        self._labels = label_arrays((*args.shapes, None, None))[0][:5]

    def _matmat(self, v: Any) -> np.ndarray:
        v, args = np.asarray(v), self._arguments
        if v.dtype.kind == "c":
            return self._matmat(v.real) + 1j * self._matmat(v.imag)
        dtype = promote_floats([self.dtype.name, v.dtype.name]) or self.dtype.name
        working = working_type(dtype, args.options.compute_dtype)
        labels = (*self._labels, None, None, ("j", "t"))
        call = matmul_call(self._profile, labels, ("i", "t"), dtype, working)
        moved = args.library.from_host(np.ascontiguousarray(v, dtype), args.like)
        (product,) = run(call, (*args.arrays, None, None, moved), args.options)
        return _on_host(product)

    def _adjoint(self) -> KernelOperator:
        x, y, *parameters = self._arguments.arrays
        return KernelOperator(self._profile, self._arguments._replace(arrays=(y, x, *parameters)))

    _transpose = _adjoint


def _on_host(x: Array) -> np.ndarray:
    for method in ("get", "copy_to_host"):
        if hasattr(x, method):
            return getattr(x, method)()
    # Solvers write into a product, which a view of a JAX array does not allow.
    return np.require(x.cpu() if hasattr(x, "cpu") else x, requirements="W")
