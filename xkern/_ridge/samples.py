"""Training points where the user keeps them, and the products that a solver needs of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from xkern._contract import Array
from xkern._interop import library_of
from xkern._ops.kernel_products import kernel_matmul, kernel_normal_matmul
from xkern.kernels import Kernel


def to_host(x: Any) -> np.ndarray:
    """A small array of any library as a NumPy array."""
    if hasattr(x, "compute"):
        x = x.compute()
    if hasattr(x, "detach"):
        x = x.detach().cpu()
        return (x.float() if x.is_floating_point() and x.element_size() < 4 else x).numpy()
    return x.get() if type(x).__module__ == "cupy" else np.asarray(x)


class Samples:
    """Points `x` of any library, with a kernel and the options for its products."""

    def __init__(self, kernel: Kernel, x: Array, options: Mapping[str, Any]) -> None:
        self.kernel, self.x, self.options = kernel, x, options
        self.library = library_of(x)
        own = self.library.dtype(x)
        floating = own if "float" in own else self.library.default_float()
        self.dtype = "float64" if floating == "float64" else "float32"
        """The type of the vectors that meet the points."""

    def beside(self, values: Any) -> Array:
        """`values` in the points' library, on their device and in `self.dtype`."""
        library = self.library
        if isinstance(values, np.ndarray):
            return library.from_host(values.astype(self.dtype, copy=False), self.x)
        return library.xp.astype(values, library.native_dtype(self.dtype), copy=False)

    def rows(self, indices: np.ndarray) -> np.ndarray:
        """The points at sorted `indices`, on the host."""
        return to_host(self.x[indices]).astype(self.dtype, copy=False)

    def product(self, centers: Array, v: Array) -> Array:
        """`K v`, with a row for each point."""
        return kernel_matmul(self.kernel, self.x, centers, v, **self.options)

    def transposed(self, centers: Array, w: Array) -> np.ndarray:
        """`Kᵀ w`, on the host."""
        product = kernel_normal_matmul(self.kernel, self.x, centers, None, w, **self.options)
        return to_host(product).astype(np.float64)

    def normal(self, centers: Array, v: np.ndarray, weights: Array | None) -> np.ndarray:
        """`Kᵀ diag(weights) K v`, on the host. `v` is scaled, as it may not fit `self.dtype`."""
        scale = np.exp2(np.frexp(np.abs(v).max(0))[1].astype(np.float64))
        moved = self.beside(v / scale)
        if weights is not None:
            return self.transposed(centers, self.product(centers, moved) * weights) * scale
        product = kernel_normal_matmul(self.kernel, self.x, centers, moved, **self.options)
        return to_host(product).astype(np.float64) * scale
