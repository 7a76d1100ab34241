"""A first attempt at easy problems, in runs far shorter than the schedule's blocks.

It reads the error after each run, so it suits only arrays on the host.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from xkern._transport.problem import Solution
from xkern._transport.schedule import Potentials

LONGEST = 100
"""The iterations after which it gives up."""
_RUN = 4

Steps = Callable[[int, Potentials, float], tuple[Solution, float]]
"""Iterates so often from those potentials with that omega, and also gives the largest error."""


def run(steps: Steps, start: Potentials, tol: float) -> tuple[Solution, int, bool]:
    """The last solution, the count of iterations, and whether a plain one has met `tol`."""
    goal, omega, count = 0.9 * tol, 1.0, 2
    found, error = steps(count, start, omega)
    length, used, rate = 1, omega, 1.0
    while not (error <= goal and used == 1):
        if count >= LONGEST or not error < math.inf:
            return found, count, False
        before, was, used = error, used, omega if length > 1 else 1.0
        found, error = steps(length, found[:2], used)
        count += length
        # The error jumps when omega does, so only two runs with the same one show a rate.
        if used == was and goal < error < before:
            rate = (error / before) ** (1 / length)
            if used == omega and rate > (omega - 1) ** 0.75:
                plain_rate = min(1, (rate + omega - 1) ** 2 / (omega**2 * rate))
                omega = min(2 / (1 + math.sqrt(1 - plain_rate)), 1.4 + 0.3 * omega)
                rate = max(omega - 1, rate**3)
        length = _RUN if error * rate**2 > goal else 1
    return found, count, True
