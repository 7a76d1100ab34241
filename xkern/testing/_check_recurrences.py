"""`linear_scan`, `rrnn` and their backward passes, against the step-by-step loop.

A backend that offers only `scan` is checked on the others too, which the core then composes.
"""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import math

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import xkern
from xkern._primitives.scan_semirings import SEMIRINGS
from xkern.testing._drawing import for_all, rounded
from xkern.testing._scan_problems import Case, cases
from xkern.testing._target import Target, every_library

PRIMITIVES = ("scan",)


def _long(target: Target) -> int:
    """A length at which a backend cuts few sequences into segments."""
    return 70_001 if target.device == "cuda" else 14_001


@every_library
def check_linear_scan(target: Target) -> None:
    """Any shape, axis, type, layout and semiring meets the bound."""
    for_all(target, cases(target, packed=False), lambda case: case.verify(target))


@every_library
def check_rrnn(target: Target) -> None:
    for_all(target, cases(target, packed=True), lambda case: case.verify(target))


def check_linear_scan_backward(target: Target) -> None:
    for_all(target, cases(target, packed=False), lambda case: case.verify(target, True))


def check_rrnn_backward(target: Target) -> None:
    for_all(target, cases(target, packed=True), lambda case: case.verify(target, True))


def check_high_orders(target: Target) -> None:
    """Beyond those that a backend fuses, too."""
    for order, semiring in ((5, "max-plus"), (11, "real"), (40, "real")):
        case = Case((3, 37), 1, semiring, order, reverse=order == 5)
        if target.library != "numba":
            case.verify(target, backward=True)
            case.verify(target)
        elif order == 5 or (order == 40 and importlib.util.find_spec("cupy")):
            case.verify(target)
        elif order == 11:
            # The core lends these arrays CuPy's arithmetic only at orders that no backend fuses.
            with contextlib.suppress(xkern.BackendError):
                case.verify(target)


def check_few_long_sequences(target: Target) -> None:
    """Lengths at which a backend works on parts of a sequence in parallel."""
    steps = _long(target)
    for case in (
        Case((2, steps), 1, regime="long memory"),
        Case((steps, 3), 0, reverse=True, shared=True, seed=1),
        Case((steps,), 0, "log", regime="padded"),
        Case((steps // 2, 2), 0, "max-plus", 2, reverse=True, regime="long memory"),
    ):
        case.verify(target)
        case.verify(target, backward=True)


def check_many_channels(target: Target) -> None:
    channels = 200_003 if target.device == "cuda" else 5003
    for case in (Case((11, channels), 0), Case((channels, 3), 1), Case((5, channels), 0, order=2)):
        case.verify(target)
        case.verify(target, backward=True)


@every_library
def check_initial_state(target: Target) -> None:
    """However a sequence is split, carrying the state gives the same answer."""
    x = np.array([1, 2, 3], np.float32)
    u = np.stack([x, np.full_like(x, 0.5)], -1)
    for cut in range(4):
        head = target.call(xkern.linear_scan, 0.5, x[:cut], -4)
        tail = target.call(xkern.linear_scan, 0.5, x[cut:], head[-1, ...] if cut else -4)
        assert_array_equal(
            np.concatenate([head, tail]), np.array([-1, 1.5, 3.75], np.float32), strict=True
        )
        head, last = target.call(xkern.rrnn, u[:cut], -4, axis=0)
        tail, last = target.call(xkern.rrnn, u[cut:], last, axis=0)
        assert_array_equal(np.concatenate([head, tail])[:, 0], [-1, 1.5, 3.75])
        assert_array_equal(last, np.array([3.75], np.float32), strict=True)


def check_split_sequences(target: Target) -> None:
    rng = np.random.default_rng(0)
    u, epsilon = rng.random((700, 5, 4), np.float32), rng.random(5, np.float32)
    for semiring, reverse in itertools.product(SEMIRINGS, (False, True)):
        keywords = {"axis": 0, "epsilon": epsilon, "reverse": reverse, "semiring": semiring}
        whole, end = target.call(xkern.rrnn, u, **keywords)
        order = slice(None, None, -1 if reverse else 1)
        first, second = (u[:333], u[333:])[order]
        head, last = target.call(xkern.rrnn, first, **keywords)
        tail, last = target.call(xkern.rrnn, second, last, **keywords)
        assert_allclose(np.concatenate((head, tail)[order]), whole, rtol=1e-5)
        assert_allclose(last, end, rtol=1e-5)


@every_library
def check_empty(target: Target) -> None:
    """`last` is `initial` after no steps."""
    assert target.call(xkern.linear_scan, 0.5, np.ones((3, 0), np.float32), axis=1).shape == (3, 0)
    initial = np.array([1, 2], np.float32)
    for name, semiring in SEMIRINGS.items():
        u = np.ones((3, 0, 4), np.float32)
        states, last = target.call(xkern.rrnn, u, initial, axis=1, semiring=name)
        assert states.shape == (3, 0, 2)
        assert_array_equal(last, np.tile(initial, (3, 1)), strict=True)
        _, last = target.call(xkern.rrnn, u, axis=1, semiring=name)
        assert_array_equal(last, np.full((3, 2), semiring.zero))
    states, last = target.call(xkern.rrnn, np.ones((0, 5, 2), np.float32), axis=1)
    assert (states.shape, last.shape) == ((0, 5, 1), (0, 1))


def check_half_precision_state(target: Target) -> None:
    """The state is float32, though each stored value is rounded."""
    for dtype in target.floats[2:]:
        ones = rounded(np.ones(4096), dtype)
        found = target.call(xkern.linear_scan, ones, ones)
        assert found.dtype == ones.dtype
        assert_array_equal(found.astype(float), rounded(np.arange(1, 4097), dtype).astype(float))


def check_mixed_types(target: Target) -> None:
    """Boolean gates reset a sum of integers."""
    keep, x = np.arange(300) % 7 != 0, np.ones((2, 300), np.int8)
    found = target.call(xkern.linear_scan, keep, x, np.zeros(2, np.float32), axis=1)
    assert_array_equal(found, np.tile(np.float32(np.arange(300) % 7 + 1), (2, 1)), strict=True)


def check_growing_gates(target: Target) -> None:
    """Products of gates overflow, or cancel, where the loop's state stays 1."""
    for steps in (100, 100_000):
        gate = np.full(steps, 2, np.float32)
        assert_array_equal(target.call(xkern.linear_scan, gate, -1, 1), np.ones(steps))
    states, last = target.call(
        xkern.rrnn, np.tile(np.array([-1, -1, 2, 2], np.float32), (3000, 1)), 1, axis=0
    )
    assert_array_equal(states, np.ones((3000, 2)))
    assert_array_equal(last, [1, 1])
    zeros = np.zeros((3000, 2), np.float32)
    assert_array_equal(
        target.call(xkern.linear_scan, 1e30, zeros, axis=0, semiring="max-times"), zeros
    )


def check_shrinking_gates(target: Target) -> None:
    """Products of gates underflow in float32, where the loop's state does not."""
    gate = np.ones((64, 1100), np.float32)
    for row in range(64):
        gate[row, 16 * row : 16 * row + 3] = 2.0**-70
    found = target.call(xkern.linear_scan, gate, 0, 2.0**120, axis=1)
    assert_array_equal(found, 2.0**120 * np.cumprod(gate, 1, dtype=float))


def check_nan_stays_where_it_belongs(target: Target) -> None:
    """A NaN reaches the later states of its own sequence, and changes no bit of the others."""
    rng = np.random.default_rng(0)
    for semiring, steps, axis in zip(
        SEMIRINGS, (_long(target), 900, 900, 40), (1, 0, 1, 0), strict=True
    ):
        arrays = rng.random((2, 4, steps), np.float32)

        def scan(arrays: np.ndarray, semiring: str = semiring, axis: int = axis) -> np.ndarray:
            gate, x = (np.ascontiguousarray(np.moveaxis(a, 1, axis)) for a in arrays)
            found = target.call(xkern.linear_scan, gate, x, axis=axis, semiring=semiring)
            return np.moveaxis(found, axis, 1)

        clean, at = scan(arrays), steps // 3
        arrays[0, 1, at] = arrays[1, 2, at] = math.nan
        found = scan(arrays)
        assert_array_equal(found[::3], clean[::3])
        assert_allclose(found[1:3, :at], clean[1:3, :at], rtol=1e-4)
        assert np.isnan(found[1:3, at:]).all()


def check_infinities(target: Target) -> None:
    """They spread as in the loop."""
    gate, x = np.full((3, 600), 0.5, np.float32), np.ones((3, 600), np.float32)
    x[0, 100] = x[1, 100] = math.inf
    gate[1, 400] = 0
    found = target.call(xkern.linear_scan, gate, x, 2, axis=1)
    expected = np.full((3, 600), 2.0)
    expected[:2, 100:], expected[1, 400:] = math.inf, math.nan
    assert_array_equal(found, expected)


def check_repeatable(target: Target) -> None:
    gate, x = np.random.default_rng(0).normal(size=(2, 3, _long(target))).astype(np.float32)
    first = target.call(xkern.linear_scan, gate, x, axis=1)
    assert_array_equal(target.call(xkern.linear_scan, gate, x, axis=1, threads=3), first)
