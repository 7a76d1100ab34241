"""Says what this machine lacks to run the backend. Creates no CUDA context."""

from __future__ import annotations

import importlib.util

from xkern_cupy_rawkernel import _compiler, _driver

_EXTRA = "xkern's `cuda12` or `cuda13` extra, whichever matches the driver"


def why_unavailable() -> str | None:
    """The first missing piece and its remedy, or None if there is none."""
    if importlib.util.find_spec("cupy") is None:
        return f"CuPy is not installed: install {_EXTRA}"
    try:
        if _driver.device_count() == 0:
            return "no CUDA GPU is visible: check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
        driver = _driver.version()
    except OSError:
        return "the NVIDIA driver's library was not found: install a driver for CUDA 12 or later"
    except _driver.DriverError as error:
        return f"the NVIDIA driver did not start ({error}): check `nvidia-smi`"
    try:
        nvrtc = _compiler.nvrtc_version()
    except ImportError as error:
        return f"CuPy could not be imported ({error}): reinstall {_EXTRA}"
    except (OSError, RuntimeError) as error:
        return f"NVRTC could not be loaded ({error}): install {_EXTRA}, or set CUDA_PATH"
    if nvrtc[0] > driver[0]:
        return (
            f"CuPy was built for CUDA {nvrtc[0]} but the driver supports CUDA {driver[0]}: "
            f"update the driver, or install xkern's `cuda{driver[0]}` extra instead"
        )
    return None
