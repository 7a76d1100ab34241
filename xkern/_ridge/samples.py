"""Training points where the user keeps them, and the products that a solver needs of them."""

from __future__ import annotations

import contextlib
import copy
import importlib.util
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from xkern import _routing
from xkern._contract import Array
from xkern._dtypes import FLOATS, working_type
from xkern._interop import find_library, library_of
from xkern._interop.library import Library
from xkern._ops.kernel_products import kernel_matmul, kernel_normal_matmul
from xkern._options import options, resolve, usable_cores
from xkern.kernels import Kernel

_LEAST_SCRATCH = 1 << 20


def to_host(x: Any) -> np.ndarray:
    """A small array of any library as a NumPy array."""
    if hasattr(x, "compute"):
        x = x.compute()
    if hasattr(x, "detach"):
        x = x.detach().cpu()
        return (x.float() if x.is_floating_point() and x.element_size() < 4 else x).numpy()
    return x.get() if type(x).__module__ == "cupy" else np.asarray(x)


def magnitude(x: np.ndarray) -> np.ndarray:
    """For each column, a power of two near its largest entry, in float64."""
    largest = np.maximum(x.max(0).astype(np.float64), -x.min(0).astype(np.float64))
    return np.ldexp(0.5, np.frexp(largest)[1])


def normalised(y: Array) -> tuple[Array, np.ndarray]:
    """Columns of any library over their `magnitude`, and that."""
    if isinstance(y, np.ndarray):
        return y / (scale := magnitude(y)), scale
    library = library_of(y)
    xp, dtype = library.xp, "float64" if library.dtype(y) == "float64" else "float32"
    if library.dtype(y) not in FLOATS and _holds_float64(library):
        dtype = "float64" if library.device(y).kind in ("cpu", "cuda") else dtype
    y = xp.astype(library.detach(y), library.native_dtype(dtype), copy=False)
    scale = magnitude(to_host(xp.max(xp.abs(y), axis=0, keepdims=True)))
    return y / library.from_host(scale.astype(dtype), y), scale


def host_kernel(kernel: Kernel) -> Kernel:
    """A copy of `kernel` whose parameters are its own, and join points of any library."""
    own = copy.copy(kernel)
    for name, value in vars(kernel).items():
        if find_library(value) or isinstance(value, list):
            setattr(own, name, np.array(to_host(value)))
    return own


def _holds_float64(library: Library) -> bool:
    return library.name != "jax" or library.default_float() == "float64"


def _allowing_float64(library: Library) -> contextlib.AbstractContextManager[Any]:
    """JAX turns float64 into float32 unless it is told not to."""
    if _holds_float64(library):
        return contextlib.nullcontext()
    import jax

    return jax.enable_x64(True)


class Samples:
    """Points `x` of any library, with a kernel and the options for its products."""

    def __init__(self, kernel: Kernel, x: Array, options: Mapping[str, Any]) -> None:
        self.kernel, self.x, self.options = kernel, x, options
        self.library = library_of(x)
        own = self.library.dtype(x)
        floating = own if "float" in own else self.library.default_float()
        self.dtype = working_type(floating, None)
        """The type of the points' rows on the host, and of predictions."""
        wide = resolve(options).compute_dtype == "float64" and _holds_float64(self.library)
        self.vector_dtype = "float64" if wide else self.dtype
        """The type of the vectors that meet the points."""

    @contextlib.contextmanager
    def resident(self, centers: int, targets: int) -> Iterator[Samples]:
        """These points for many passes: on the one device named, if half its budget holds them."""
        given, library = resolve(self.options), self.library
        devices = () if library.lazy else _routing.streaming_targets(given, library.device(self.x))
        if len(devices) != 1 or importlib.util.find_spec("torch") is None:
            yield self
            return
        from xkern._streaming.pipeline import HostArray, allocation, pipeline, resolve_device
        from xkern._streaming.schedule import default_budget

        device = resolve_device(devices[0])
        budget = default_budget([device]) if given.max_memory is None else given.max_memory
        n, d = self.x.shape
        # The centres and weights; y, K v and their weighted copies; v and Kᵀ K v.
        counts = [centers * d, n, *[n * targets] * 4, *[centers * targets] * 2]
        held = allocation(n * d, self.dtype) + sum(allocation(x, self.vector_dtype) for x in counts)
        if held > min(budget // 2, budget - _LEAST_SCRATCH):
            yield self
            return
        with pipeline(device, given.threads or usable_cores()) as lane:
            x = lane.upload(HostArray(to_host(self.x), self.dtype), self.dtype)
        left = None if given.max_memory is None else budget - held
        with options(device=None):
            yield Samples(self.kernel, x, {**self.options, "device": None, "max_memory": left})

    def beside(self, values: Any) -> Array:
        """`values` in the points' library, on their device and in `self.vector_dtype`."""
        library, dtype = self.library, self.vector_dtype
        own = find_library(values) is library and not isinstance(values, np.ndarray)
        if own and library.device(values) == library.device(self.x):
            return library.xp.astype(values, library.native_dtype(dtype), copy=False)
        return library.from_host(to_host(values).astype(dtype, copy=False), self.x)

    def rows(self, indices: np.ndarray) -> np.ndarray:
        """The points at sorted `indices`, on the host."""
        return to_host(self.x[indices]).astype(self.dtype, copy=False)

    def product(self, centers: Array, v: Array) -> Array:
        """`K v`, with a row for each point."""
        return kernel_matmul(self.kernel, self.x, centers, v, **self.options)

    def precise_product(self, centers: np.ndarray, v: np.ndarray) -> Array:
        """`K v` for host arrays, summed in float64 and rounded to `self.dtype`."""
        library = self.library
        with _allowing_float64(library):
            moved = (library.from_host(z.astype(np.float64), self.x) for z in (centers, v))
            return library.xp.astype(self.product(*moved), library.native_dtype(self.dtype))

    def transposed(self, centers: Array, w: Array) -> np.ndarray:
        """`Kᵀ w`, on the host."""
        product = kernel_normal_matmul(self.kernel, self.x, centers, None, w, **self.options)
        return to_host(product).astype(np.float64)

    def normal(self, centers: Array, v: np.ndarray, weights: Array | None) -> np.ndarray:
        """`Kᵀ diag(weights) K v`, on the host. `v` is scaled, as it may not fit float32."""
        scale = magnitude(v)
        moved = self.beside(v / scale)
        if weights is not None:
            return self.transposed(centers, self.product(centers, moved) * weights) * scale
        product = kernel_normal_matmul(self.kernel, self.x, centers, moved, **self.options)
        return to_host(product).astype(np.float64) * scale
