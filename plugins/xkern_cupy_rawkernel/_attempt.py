"""The host's schedule for a first attempt at a solve: no annealing, and short runs.

It looks at the error between runs, so it needs a caller that lets the plan wait.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from xkern.plugin import Abandoned, Spec

_PRECISION = {"float32": 2.0**-23, "float64": 2.0**-52}
_LONGEST = 400
"""The iterations after which it gives up."""
_LONGEST_RUN = 12
_SLOWEST_LEAP = 0.48
"""The slowest rate that a leap serves, since the kernels need omega below 2."""

Steps: TypeAlias = Sequence[tuple[float, float]]
"""For each iteration, the omega of the rows and that of the columns."""

Run: TypeAlias = Callable[[Steps, int], tuple[float, float]]
"""It gives the largest error before the iteration with the given index, and after the last."""


def is_allowed(spec: Spec) -> bool:
    """Whether the caller permits an attempt, with a tolerance far above its rounding."""
    params = spec.params
    if not spec.may_wait or spec.progress or params["max_iter"] < 2 * _LONGEST_RUN:
        return False
    return bool(params["tol"] >= 800 * _PRECISION[spec.working])


def mildest(spec: Spec) -> float:
    """The median cost, over eps, beyond which a problem is left to annealing."""
    return float(min(256, spec.params["tol"] / (32 * _PRECISION[spec.working])))


def first_run(cycles: float) -> int:
    """Its iterations, given the cycles of a half-step. A look takes as long as a short one."""
    return 3 if cycles > 90_000 else 4


def settle(spec: Spec, run: Run, length: int) -> int:
    """Runs, from one of that length, until one whose last step is plain meets the tolerance.

    Plain iterations leave an error that shrinks at a single rate. A *leap*, which is a step of the
    rows that is 1 / (1 − rate) times as long, removes most of that, and saves an iteration.

    It reports the count of iterations to the core, and returns it.
    """
    goal, most = 0.97 * min(spec.params["tol"], 1.0), min(spec.params["max_iter"], _LONGEST)
    count, closing, omega, rate = 0, True, 1.0, 1.0
    # A first run that is long enough to leave one rate leaps blindly: by the slowest rate at which
    # it could end near the goal.
    leap = 1 / (1 - min(goal ** (1 / (length + 1.5)), _SLOWEST_LEAP)) if length > 3 else 1.0
    while count + length <= most:
        noted = length - 1 if omega == 1 else length // 2
        last = (leap, 1.0) if closing else (omega, omega)
        earlier, error = run([(omega, omega)] * (length - 1) + [last], noted)
        if not error < math.inf:
            break
        count += length
        if closing and error <= goal:
            assert spec.may_wait
            spec.may_wait(count)
            return count
        # A plain iteration among relaxed ones says nothing of their rate.
        missed, trusted = closing and omega > 1, True
        if not missed:
            rate = (error / earlier) ** (1 / (length - noted)) if error < earlier else 1.0
            # A leap that went too far can look like one that fell short.
            trusted, rate = leap == 1 or rate > leap - 1, 1 - (1 - rate) / leap
            if omega > 1:
                omega = _adapted(omega, rate)
            elif trusted and _iterations(error, goal, rate) > 3:
                omega, rate = _adapted(omega, rate), rate**1.3
        left, leap = _iterations(error, goal, rate), 1.0
        length = min(round(3 / (2 - omega)), _LONGEST_RUN)
        if closing := (left <= 2 if missed else left <= length):
            length = left
            if omega == 1 and trusted and left > 1 and rate < _SLOWEST_LEAP:
                length, leap = left - 1, 1 / (1 - rate)
    raise Abandoned


def _iterations(error: float, goal: float, rate: float) -> int:
    """How many more it should take."""
    count = math.log(goal / max(error, goal)) / math.log(min(max(rate, 1e-3), 0.99))
    return max(math.ceil(count), 1)


def _adapted(omega: float, rate: float) -> float:
    """Young's optimum for the rate just seen; less, if that rate was already the best."""
    if rate <= (omega - 1) ** 0.75:
        return max(omega - (2 - omega) / 2, 1.0)
    plain = min(1, (rate + omega - 1) ** 2 / (omega**2 * rate))
    return min(2 / (1 + math.sqrt(1 - plain)), 1.2 + 0.4 * omega, 1.95)
