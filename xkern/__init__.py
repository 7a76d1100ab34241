"""Fused numerical kernels that take any array and return the same kind."""

import importlib as _importlib
from typing import Any as _Any

from xkern._errors import BackendError, ConvergenceWarning
from xkern._explain import explain
from xkern._ops.exp_products import exp_cost_sum, exp_matmul, log_exp_matmul
from xkern._ops.prefetching import prefetch
from xkern._options import options
from xkern._registry import list_backends

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "ConvergenceWarning",
    "exp_cost_sum",
    "exp_matmul",
    "explain",
    "list_backends",
    "log_exp_matmul",
    "options",
    "prefetch",
]

_LAZY = {
    "xkern._ops.transport": (
        "sinkhorn",
        "sinkhorn_divergence",
        "barycenter",
        "Transport",
        "Barycenter",
        "Grid",
    ),
    "xkern._transport.point_cloud": ("PointCloud",),
    "xkern._ops.kernel_products": (
        "kernel_matrix",
        "kernel_matmul",
        "kernel_normal_matmul",
        "kernel_operator",
    ),
    "xkern._ops.recurrences": ("linear_scan", "rrnn"),
    "xkern._ops.ufuncs": ("vectorize", "guvectorize"),
}


def __getattr__(name: str) -> _Any:
    if name == "kernels":
        return _importlib.import_module("xkern.kernels")
    for module, names in _LAZY.items():
        if name in names:
            globals()[name] = getattr(_importlib.import_module(module), name)
            return globals()[name]
    raise AttributeError(f"module 'xkern' has no attribute {name!r}")
