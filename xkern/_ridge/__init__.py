"""Kernel ridge regression: the solvers behind `xkern.estimators.KernelRidge`."""
