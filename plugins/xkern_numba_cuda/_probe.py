"""Whether the backend can run here, found out without importing Numba or creating a context."""

from __future__ import annotations

import importlib
import importlib.util
import os

from xkern.plugin import Decline, Plan, Spec

SIMULATED = os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0")

_INSTALL = "install xkern's `cuda12` or `cuda13` extra, whichever matches the driver"


def probe() -> str | None:
    """Why the backend cannot run, with the fix; None if it can."""
    package = importlib.util.find_spec("numba_cuda")
    if package is None or package.origin is None:
        return f"numba-cuda is not installed: {_INSTALL}"
    if SIMULATED:
        return None
    from xkern_numba_cuda._driver import why_unusable

    return why_unusable() or _missing_compiler()


def _missing_compiler() -> str | None:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        for library in ("nvvm", "nvJitLink"):
            load_nvidia_dynamic_lib(library)
    except (ImportError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        return f"numba-cuda cannot find its compiler ({cause}): {_INSTALL}"
    return None


def only_by_name(spec: Spec) -> Plan | Decline:
    """The planner of every primitive under the simulator, which is too slow to be a default."""
    if not spec.requested:
        return Decline("the CUDA simulator runs only with backend='numba-cuda'")
    return importlib.import_module(f"xkern_numba_cuda._planners.{spec.primitive}").plan(spec)
