"""Backends that a test makes up."""

import contextlib

from xkern import _dispatch
from xkern._registry import registry
from xkern.plugin import CONTRACT_VERSION, Backend


@contextlib.contextmanager
def installed(name, planner, priority=1000, **fields):
    """Inside the block, a backend for NumPy arrays offers `exp_dot` through `planner`."""
    fields = {"devices": frozenset({"cpu"}), "namespaces": frozenset({"numpy"}), **fields}
    backend = Backend(
        name=name,
        contract=CONTRACT_VERSION,
        priority=priority,
        planners={"exp_dot": planner},
        **fields,
    )
    backends = registry().backends
    before = dict(backends)
    ordered = sorted([backend, *before.values()], key=lambda b: (-b.priority, b.name))
    backends.clear()
    backends.update({b.name: b for b in ordered})
    _dispatch._runners.clear()
    try:
        yield backend
    finally:
        backends.clear()
        backends.update(before)
        _dispatch._runners.clear()
