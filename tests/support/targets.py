"""Every bundled backend with each kind of array that it serves, as pytest parameters."""

import os

import pytest

from xkern._registry import registry, why_unavailable
from xkern.testing import Target

EXAMPLES = int(os.environ.get("XKERN_TEST_EXAMPLES", "40"))

# The first kind of array of each backend gets the whole suite. The others differ from it only in
# the adapter.
MAIN = [
    Target("reference", "numpy", "cpu", EXAMPLES),
    Target("numba-cpu", "numpy", "cpu", EXAMPLES),
    Target("torch-streamed", "torch", "cpu", EXAMPLES),
    Target("cupy-rawkernel", "torch", "cuda", EXAMPLES),
    Target("numba-cuda", "numba", "cuda", EXAMPLES),
    Target("torch-streamed", "torch", "cuda", EXAMPLES),
]
OTHERS = [
    Target(backend, library, device, max(EXAMPLES // 4, 1))
    for backend, library, device in [
        ("reference", "array_api_strict", "cpu"),
        ("reference", "torch", "cpu"),
        ("reference", "jax", "cpu"),
        ("reference", "cupy", "cuda"),
        ("numba-cpu", "torch", "cpu"),
        ("numba-cpu", "jax", "cpu"),
        ("numba-cpu", "array_api_strict", "cpu"),
        ("torch-streamed", "numpy", "cpu"),
        ("cupy-rawkernel", "cupy", "cuda"),
        ("cupy-rawkernel", "jax", "cuda"),
        ("cupy-rawkernel", "numba", "cuda"),
        ("numba-cuda", "torch", "cuda"),
    ]
]


def marks(target):
    return [pytest.mark.gpu] if target.device == "cuda" else []


def params(targets):
    """For `pytest.mark.parametrize("target", ...)`. The test calls `require(target)` first."""
    return [pytest.param(target, id=str(target), marks=marks(target)) for target in targets]


def obstacle(target):
    """Why the target cannot run here, or None."""
    if reason := target.missing():
        return reason
    if target.backend in (None, "reference"):
        return None
    return why_unavailable(registry().backends[target.backend])


def require(target):
    if reason := obstacle(target):
        pytest.skip(reason)
    return target
