"""Estimators with scikit-learn's interface. They need xkern's `sklearn` extra."""

import importlib.util as _util

if _util.find_spec("sklearn") is None:
    raise ImportError("xkern.estimators needs scikit-learn; install xkern's `sklearn` extra")

from xkern._ridge.estimator import KernelRidge

__all__ = ["KernelRidge"]
