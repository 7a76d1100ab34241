"""Tells how a call would run."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from xkern._contract import Device
from xkern._options import explaining


@dataclass(frozen=True)
class Explanation:
    """The backend that would run a call's main primitive, and how. Print it for a report."""

    backend: str
    primitive: str
    device: Device
    description: str
    scratch_bytes: int = 0
    copied_bytes: int = 0
    launches: int = 1
    declined: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        copies = f"{self.copied_bytes} bytes" if self.copied_bytes else "none"
        lines = [
            f"{self.primitive} on {self.device} runs on {self.backend}",
            f"  plan: {self.description or 'not described'}",
            f"  tiles of the batch: {self.launches}",
            f"  scratch: {self.scratch_bytes} bytes",
            f"  copies: {copies}",
            *(f"  {name} declined: {reason}" for name, reason in self.declined.items()),
        ]
        return "\n".join(lines)


class Explained(BaseException):
    """Carries an explanation out of an operation, which it ends."""

    def __init__(self, explanation: Explanation) -> None:
        self.explanation = explanation


def explain(operation: Callable[..., Any], /, *args: Any, **keywords: Any) -> Explanation:
    """How `operation(*args, **keywords)` would run, without running it.

    The answer's `backend` is a name. Printed, it also shows who declined and why, and the plan's
    tiles, copies and scratch. It describes the first primitive that the operation calls, which
    is the one that does its main work.
    """

    def dry_run() -> None:
        explaining()
        operation(*args, **keywords)

    try:
        contextvars.copy_context().run(dry_run)
    except Explained as stop:
        return stop.explanation
    raise TypeError(f"operation is {operation!r}, which ran none of xkern's kernels")
