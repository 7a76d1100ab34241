"""The recurrences as plain loops in any array library, and a way to cut small problems."""

import contextlib
from unittest import mock

import numpy as np

from xkern import _dispatch
from xkern.plugin import ScanProblem

SEMIRINGS = ("real", "log", "max-plus", "max-times")


def operations(xp, semiring):
    """⊕, ⊗ and the zero. Under max, a tie selects the first argument."""
    multiplies = semiring in ("real", "max-times")
    plus = {"real": xp.add, "log": xp.logaddexp}.get(semiring, lambda a, b: xp.where(a >= b, a, b))
    return plus, xp.multiply if multiplies else xp.add, 0.0 if multiplies else -np.inf


def rrnn_loop(xp, u, initial, epsilon, semiring="real", reverse=False):
    """`xkern.rrnn` along axis 0."""
    plus, times, _ = operations(xp, semiring)
    order = u.shape[-1] // 2
    state = [initial[..., j] + xp.zeros_like(u[0, ..., 0]) for j in range(order)]
    states = []
    for t in range(len(u))[:: -1 if reverse else 1]:
        x = [u[t, ..., j] for j in range(order)]
        terms = x[:1] + [times(plus(state[j - 1], epsilon), x[j]) for j in range(1, order)]
        state = [plus(times(u[t, ..., order + j], state[j]), terms[j]) for j in range(order)]
        states.append(xp.stack(state, -1))
    return xp.stack(states[:: -1 if reverse else 1]), states[-1]


def scan_loop(xp, gate, x, initial, semiring="real", reverse=False):
    """`xkern.linear_scan` along axis 0."""
    zeros = xp.zeros_like(gate) + xp.zeros_like(x)
    u = xp.stack([x + zeros, gate + zeros], -1)
    return rrnn_loop(xp, u, initial[..., None], None, semiring, reverse)[0][..., 0]


def draw(semiring, *shapes, seed=0):
    """float64 arrays within the semiring's domain."""
    rng = np.random.default_rng(seed)
    low = 0.1 if semiring == "max-times" else -1
    return [np.asarray(rng.uniform(low, 1.1, shape)) for shape in shapes]


@contextlib.contextmanager
def cut_in_segments(lanes, slots):
    """Give GPU blocks this shape, and make each tile a segment, however small the problem."""
    choose = ScanProblem.tiling

    def tiling(problem, threads, run, *settings):
        chosen, length = choose(problem, threads, run, *settings), slots * run
        segments = -(-(problem.steps + chosen.slack) // length)
        return chosen._replace(
            lanes=lanes,
            slots=slots,
            groups=-(-problem.channels * slots // threads),
            segments=segments,
            segment_steps=length,
            scratch_bytes=16 * (problem.order + 1) * problem.channels * segments,
        )

    _dispatch._runners.clear()
    try:
        with mock.patch.object(ScanProblem, "tiling", tiling):
            yield
    finally:
        _dispatch._runners.clear()
