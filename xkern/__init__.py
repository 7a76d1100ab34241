"""Fused numerical kernels that take any array and return the same kind."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from xkern import kernels
from xkern._errors import BackendError, ConvergenceWarning
from xkern._explain import explain
from xkern._ops.exp_products import exp_cost_sum, exp_matmul, log_exp_matmul
from xkern._ops.kernel_products import (
    kernel_matmul,
    kernel_matrix,
    kernel_normal_matmul,
    kernel_operator,
)
from xkern._ops.prefetching import prefetch
from xkern._ops.recurrences import linear_scan, rrnn
from xkern._ops.transport import (
    Barycenter,
    Grid,
    Transport,
    barycenter,
    sinkhorn,
    sinkhorn_divergence,
)
from xkern._ops.ufuncs import guvectorize, vectorize
from xkern._options import options
from xkern._registry import list_backends
from xkern._transport.point_cloud import PointCloud

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "Barycenter",
    "ConvergenceWarning",
    "Grid",
    "PointCloud",
    "Transport",
    "barycenter",
    "exp_cost_sum",
    "exp_matmul",
    "explain",
    "guvectorize",
    "kernel_matmul",
    "kernel_matrix",
    "kernel_normal_matmul",
    "kernel_operator",
    "kernels",
    "linear_scan",
    "list_backends",
    "log_exp_matmul",
    "options",
    "prefetch",
    "rrnn",
    "sinkhorn",
    "sinkhorn_divergence",
    "vectorize",
]


def __getattr__(name: str) -> _ModuleType:
    # Two of these need optional libraries, so they load when they are first named.
    if name in ("estimators", "plugin", "testing"):
        return _importlib.import_module(f"xkern.{name}")
    raise AttributeError(f"module 'xkern' has no attribute {name!r}")
