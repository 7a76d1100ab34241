"""When a scan in segments stands for the loop. If it does not, its sequence is run step by step.

The functions take NumPy's arrays and traced values alike.
"""

from __future__ import annotations

import math
import sys
from typing import Any

from xkern_numba_cpu._scan_steps import MULTIPLYING

_MAX_GAIN = 2.0**20


def amplifies(gains: Any) -> Any:
    """Whether a real summary may be the difference of two huge numbers, beside a small state."""
    return abs(gains) > _MAX_GAIN


def in_range(semiring: str, ends: Any) -> Any:
    """Whether segments met neither NaN nor overflow, which last until their ends."""
    return (abs(ends) if semiring in MULTIPLYING else ends) < math.inf


def may_underflow(semiring: str, working: str) -> bool:
    """Whether a gain can underflow where no state does. A gain of 0 is then in doubt."""
    return working == "float64" and semiring in MULTIPLYING


def agree(ends: Any, starts: Any) -> Any:
    """Whether segments ended where the next began."""
    return abs(ends - starts) <= 2 * sys.float_info.epsilon * abs(ends) + sys.float_info.min
