"""Finds backends by entry point, and says which of them can run here."""

from __future__ import annotations

import functools
import pkgutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from xkern._contract import CONTRACT_VERSION, Backend

REFERENCE = "reference"
_GROUP = "xkern.backends"
_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class BackendStatus:
    """A backend's name, whether it can run on this machine, and if it cannot, why."""

    name: str
    available: bool
    reason: str | None = None


@dataclass(frozen=True)
class Registry:
    """The usable backends in order of priority, and why any other was skipped."""

    backends: dict[str, Backend]
    skipped: tuple[BackendStatus, ...]


@functools.cache
def registry() -> Registry:
    from importlib.metadata import entry_points

    found: dict[str, Backend] = {}
    skipped = []
    for entry in entry_points(group=_GROUP):
        try:
            backend = entry.load()
            fault = _fault(backend, found)
        except Exception as error:
            fault = f"loading {entry.value} raised {type(error).__name__}: {error}"
        if fault is None:
            found[backend.name] = backend
        else:
            warnings.warn(f"xkern skips the backend {entry.name!r}: {fault}", stacklevel=2)
            skipped.append(BackendStatus(entry.name, False, fault))
    ordered = sorted(found.values(), key=lambda backend: (-backend.priority, backend.name))
    return Registry({backend.name: backend for backend in ordered}, tuple(skipped))


def _fault(backend: object, found: dict[str, Backend]) -> str | None:
    if not isinstance(backend, Backend):
        return f"its entry point gives a {type(backend).__name__}, not an xkern.plugin.Backend"
    if backend.contract != CONTRACT_VERSION:
        return (
            f"it is written for contract {backend.contract} and this xkern has contract "
            f"{CONTRACT_VERSION}; upgrade whichever is older"
        )
    if backend.name in found or backend.name == REFERENCE:
        return f"the name {backend.name!r} is taken; uninstall one of the two"
    return None


@functools.cache
def why_unavailable(backend: Backend) -> str | None:
    """Why `backend` cannot run on this machine; None if it can."""
    try:
        return backend.probe() if backend.probe else None
    except Exception as error:
        return f"its check for availability raised {type(error).__name__}: {error}"


def load_planner(planner: _Function | str) -> _Function:
    return pkgutil.resolve_name(planner) if isinstance(planner, str) else planner


def list_backends() -> list[BackendStatus]:
    """Every installed backend in order of priority, each with `name`, `available` and `reason`.

    Finding out whether a GPU backend is available imports its library.
    """
    found = registry()
    reasons = {name: why_unavailable(backend) for name, backend in found.backends.items()}
    usable = [BackendStatus(name, reason is None, reason) for name, reason in reasons.items()]
    return [*usable, BackendStatus(REFERENCE, True), *found.skipped]
