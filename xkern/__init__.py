"""Fused numerical kernels that take any array and return the same kind."""

__version__ = "0.1.0"
