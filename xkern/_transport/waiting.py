"""`Spec.may_wait` of an eager solve, through which a plan can report its success.

Reading the results back to learn the same takes as long as several iterations on a GPU.
"""

from __future__ import annotations

import threading

_reports = threading.local()


def may_wait(n_iter: int) -> None:
    """Called by a plan whose problems have all converged, with potentials within 320·eps."""
    _reports.count = max(n_iter, getattr(_reports, "count", 0))


def take_report(rho_a: object = None, rho_b: object = None) -> int | None:
    """The most iterations reported in this thread since the last time, if any were.

    A report on a problem with a `rho` is dropped, as small potentials do not bound its rounding.
    """
    count: int | None = vars(_reports).pop("count", None)
    return count if rho_a is None and rho_b is None else None
