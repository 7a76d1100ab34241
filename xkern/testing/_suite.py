"""Finds the checks, and the kinds of array to run them on.

Each module `_check_*.py` of this package names in `PRIMITIVES` what a backend must offer for the
module to apply, and has functions `check_*(target)`. A function marked with `needs` names its
own. A module that sets `NEEDS_COMPILER` does not apply to the reference.
"""

from __future__ import annotations

import importlib
import pkgutil
from pathlib import Path

from xkern._contract import Backend
from xkern._errors import BackendError
from xkern._options import Options
from xkern._registry import REFERENCE, registry, why_unavailable
from xkern._routing import check_backend
from xkern.testing._target import KINDS, Check, Target


def checks(backend: str) -> dict[str, Check]:
    """The checks that apply to the primitives which `backend` offers, by name.

    The reference, and a backend that builds graphs, offer them all.
    """
    installed = None if backend == REFERENCE else _installed(backend)
    offered = None if installed is None or installed.graph_builder else installed.planners
    found = {}
    for entry in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if not entry.name.startswith("_check_"):
            continue
        module = importlib.import_module(f"{__package__}.{entry.name}")
        if installed is None and getattr(module, "NEEDS_COMPILER", False):
            continue
        for name, check in vars(module).items():
            if name.startswith("check_") and callable(check):
                needed = getattr(check, "primitives", module.PRIMITIVES)
                if offered is None or all(primitive in offered for primitive in needed):
                    topic = entry.name.removeprefix("_check_")
                    found[f"{topic}.{name.removeprefix('check_')}"] = check
    return found


def targets(backend: str, examples: int = 50) -> list[Target]:
    """A target for each kind of array on this machine that `backend` takes."""
    every = [Target(backend, library, device, examples) for library, device in KINDS]
    if backend == REFERENCE:
        return [t for t in every if t.library not in ("numba", "dask") and t.missing() is None]
    found = _installed(backend)
    if reason := why_unavailable(found):
        raise BackendError(f"the backend {backend!r} is not available: {reason}")
    return [
        target
        for target in every
        if (found.devices is None or target.device in found.devices)
        and (found.namespaces is None or target.library in found.namespaces)
        and (target.library != "dask" or found.graph_builder)
        and target.missing() is None
    ]


def _installed(name: str) -> Backend:
    check_backend(Options(backend=name))
    return registry().backends[name]
