"""The conformance suite: what every backend must get right. It needs the `testing` extra.

    for target in xkern.testing.targets("numba-cpu"):
        for check in xkern.testing.checks(target.backend).values():
            check(target)  # raises AssertionError

`python -m xkern check NAME` does the same.
"""

from xkern.testing._suite import checks, targets
from xkern.testing._target import Target

__all__ = ["Target", "checks", "targets"]
