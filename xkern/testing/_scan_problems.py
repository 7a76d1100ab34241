"""Random recurrences, and how a backend's results for them are judged."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from hypothesis import strategies as st

import xkern
from xkern._call import Call, batch_labels
from xkern._contract import FrozenMap
from xkern._dispatch import run
from xkern._dtypes import working_type
from xkern._options import resolve
from xkern._primitives.scan import RRNN_BACKWARD, SCAN_BACKWARD
from xkern._primitives.scan_semirings import SEMIRINGS
from xkern.testing._drawing import LAYOUTS, generators, laid_out, lengths, limits, rounded
from xkern.testing._scan_oracle import Recurrence
from xkern.testing._target import Target

REGIMES = ("normal", "long memory", "padded")
_SHORT_RUN = 50


@dataclass(frozen=True)
class Case:
    """A call of `rrnn`, or of `linear_scan` if `order` is 0, whose states have `shape` and levels.

    With `shared`, arguments lack some axes. Values under max are dyadic, so results are exact and
    ties are common.
    """

    shape: tuple[int, ...]
    axis: int
    semiring: str = "real"
    order: int = 0
    dtype: str = "float32"
    reverse: bool = False
    layout: str = "contiguous"
    regime: str = "normal"
    shared: bool = False
    optional: bool = True
    """Whether `initial` and `epsilon` are given."""
    seed: int = 0

    def verify(self, target: Target, backward: bool = False, **options: Any) -> None:
        with np.errstate(all="ignore"):
            try:
                problem = _Problem(self, target, options)
                problem.verify_backward() if backward else problem.verify_forward()
            except AssertionError as error:
                raise AssertionError(f"{self}: {error}") from error


def _kinds(target: Target, packed: bool) -> list[tuple[str, int, str]]:
    """Semirings, orders and types. A GPU compiles a kernel for each, so a short run takes few."""
    if target.device == "cuda" and target.examples <= _SHORT_RUN:
        if packed:
            return [("real", q, "float32") for q in (1, 2, 4)] + [("max-plus", 2, "float32")]
        return [("real", 0, "float32"), ("log", 0, "float32"), ("max-times", 0, target.floats[-1])]
    orders = (1, 2, 2, 3, 4, 4) if packed else (0,)
    return list(itertools.product(SEMIRINGS, orders, ("float32",) * 4 + target.floats))


@st.composite
def cases(draw: st.DrawFn, target: Target, packed: bool) -> Case:
    """Calls of `rrnn` if `packed`, and otherwise of `linear_scan`."""
    rng, kinds = draw(generators), _kinds(target, packed)
    rank = int(rng.integers(1, 5))
    return Case(
        draw(lengths(rank, 5000 if packed else 20_000)),
        int(rng.integers(rank)),
        *kinds[rng.integers(len(kinds))],
        bool(rng.integers(2)),
        str(rng.choice(LAYOUTS)) if rng.integers(2) else "contiguous",
        str(rng.choice(REGIMES)),
        bool(rng.integers(2)),
        bool(rng.integers(4)),
        int(rng.integers(2**32)),
    )


class _Problem:
    def __init__(self, case: Case, target: Target, options: dict[str, Any]) -> None:
        self.case, self.target, self.options = case, target, options
        self.rng = rng = np.random.default_rng(case.seed)
        self.working = working_type(case.dtype, None)
        self.wide: Any = np.longdouble if case.dtype == "float64" else np.float64
        self.full = full = (*case.shape, max(case.order, 1))
        state = full[: case.axis] + full[case.axis + 1 :]
        self.state = state
        gate = self._values(full if case.order else self._thinned(full), gate=True)
        x = self._values(full)
        if case.regime == "padded":
            semiring, padding = SEMIRINGS[case.semiring], rng.random((*case.shape, 1)) < 0.3
            x = np.where(padding, semiring.zero, x)
            gate = np.where(padding, semiring.one, gate) if gate.shape == full else gate
            gate = np.where(rng.random(gate.shape) < 0.02, semiring.zero, gate)
        self.gate, self.x = rounded(gate, case.dtype), rounded(x, case.dtype)
        self.initial = self.epsilon = None
        if case.optional:
            self.initial = rounded(self._values(self._thinned(state)), case.dtype)
        if case.optional and case.order:
            self.epsilon = rounded(self._values(self._thinned((*state[:-1], 1))), case.dtype)

        zero = SEMIRINGS[case.semiring].zero
        initial, epsilon = (
            np.broadcast_to(np.asarray(zero if a is None else a).astype(self.wide), shape)
            for a, shape in ((self.initial, state), (self.epsilon, (*state[:-1], 1)))
        )
        steps = (self._in_order(a) for a in (self.gate, self.x))
        self.exact = Recurrence(case.semiring, next(steps), next(steps), initial, epsilon)

    def verify_forward(self) -> None:
        case, keywords = self.case, dict(self.options)
        keywords.update(axis=case.axis, reverse=case.reverse, semiring=case.semiring)
        if case.order:
            u, initial, epsilon = self._operands()
            found, last = self.target.call(xkern.rrnn, u, initial, epsilon=epsilon, **keywords)
            final = np.take(found, 0 if case.reverse else -1, case.axis)
            assert last.dtype == found.dtype
            np.testing.assert_array_equal(last.astype(float), final.astype(float), strict=True)
        else:
            found = self.target.call(xkern.linear_scan, *self._operands(), **keywords)[..., None]
        assert found.shape == self.full, f"the states have shape {found.shape}"
        assert found.dtype.name == case.dtype, f"the states have dtype {found.dtype}"
        states = self.exact.states()
        bound = 4 * limits(self.working).eps * self.exact.error_scale(states)
        _compare("states", self._in_order(found), states, bound, case.dtype)

    def verify_backward(self) -> None:
        """The backward primitive, on the true states rounded to the working type."""
        case, rng = self.case, self.rng
        states = self.exact.states().astype(self.working).astype(self.wide)
        seeds = rounded(rng.normal(size=self.full), case.dtype)
        last = rounded(rng.normal(size=self.state), case.dtype)
        omitted = int(rng.integers(4)) if case.order else 0
        wide_seeds, wide_last = self._in_order(seeds), last.astype(self.wide)
        wide_seeds, wide_last = wide_seeds * (omitted != 1), wide_last * (omitted != 0)
        expected = self.exact.gradients(states, wide_seeds, wide_last)
        absolute = self.exact.absolute()
        sizes = absolute.gradients(
            absolute.states() if case.semiring == "real" else states,
            abs(wide_seeds),
            abs(wide_last),
        )
        stored = np.moveaxis(states[:: -1 if case.reverse else 1], 0, case.axis)
        given: list[Any] = [
            np.ascontiguousarray(stored, self.working),
            laid_out(seeds, case.layout),
        ]
        if case.order:
            given = [given[0], None if omitted == 1 else given[1], None if omitted == 0 else last]
            of_u, of_initial, of_epsilon = self._run_backward(given)
            of_x, of_gate = np.split(of_u, 2, -1)
        else:
            found = self._run_backward([x[..., 0] for x in given])
            of_gate, of_x, of_initial = (x[..., None] for x in found)

        slack = limits(self.working).eps * (32 + len(states)) * self.full[-1]
        if case.semiring == "log":
            slack *= 1 + np.nan_to_num(abs(states), posinf=0).max()
        if of_gate.shape == self.full:
            found_gate, gate, gate_size = self._in_order(of_gate), expected.gate, sizes.gate
        else:
            found_gate = of_gate.squeeze(case.axis)
            gate, gate_size = expected.gate.sum(0), sizes.gate.sum(0)
        _compare("the gates' gradient", found_gate, gate, slack * gate_size, case.dtype)
        _compare("x's gradient", self._in_order(of_x), expected.x, slack * sizes.x, case.dtype)
        _compare(
            "initial's gradient", of_initial, expected.initial, slack * sizes.initial, case.dtype
        )
        if self.epsilon is not None:
            bound = slack * sizes.epsilon
            _compare("epsilon's gradient", of_epsilon, expected.epsilon, bound, case.dtype)

    def _run_backward(self, given: list[Any]) -> tuple[np.ndarray, ...]:
        case = self.case
        batch = batch_labels(len(case.shape) - 1)
        steps = (*batch[: case.axis], "t", *batch[case.axis :])
        labels: tuple[Any, ...]
        if case.order:
            primitive, sizes = RRNN_BACKWARD, ("q", case.order)
            results = ((*steps, "k"), (*batch, "q"), batch)
            labels = (*results, (*steps, "q"), (*steps, "q"), (*batch, "q"))
        else:
            primitive, sizes = SCAN_BACKWARD, ("s", self.gate.shape[case.axis])
            results = (tuple("s" if x == "t" else x for x in steps), steps, batch)
            labels = (steps, steps, batch, steps, steps)
        operands = [*self._operands(), *given]
        call = Call(
            primitive,
            tuple(None if x is None else own for x, own in zip(operands, labels, strict=True)),
            results,
            (case.dtype,) * 3,
            self.working,
            FrozenMap[object](semiring=case.semiring, reverse=case.reverse),
            (sizes,),
        )

        def operation(*arrays: Any, **options: Any) -> tuple[Any, ...]:
            return tuple(run(call, arrays, resolve(options)))

        return self.target.call(operation, *operands, **self.options)

    def _operands(self) -> list[Any]:
        """The primitive's operands, laid out."""
        if self.case.order:
            u = np.concatenate([self.x, self.gate], -1)
            arrays = [u, self.initial, None if self.epsilon is None else self.epsilon[..., 0]]
        else:
            arrays = [None if a is None else a[..., 0] for a in (self.gate, self.x, self.initial)]
        return [None if a is None else laid_out(a, self.case.layout) for a in arrays]

    def _in_order(self, x: np.ndarray) -> np.ndarray:
        """With the steps first, in the order in which they are taken."""
        steps = np.moveaxis(np.broadcast_to(x.astype(self.wide), self.full), self.case.axis, 0)
        return steps[::-1] if self.case.reverse else steps

    def _thinned(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(1 if self.case.shared and self.rng.integers(2) else n for n in shape)

    def _values(self, shape: tuple[int, ...], gate: bool = False) -> np.ndarray:
        rng, semiring = self.rng, self.case.semiring
        lasting = gate and self.case.regime == "long memory"
        # A gate that is the same at every step must not make the states grow.
        steady = gate and shape[self.case.axis] == 1
        if semiring == "max-plus":
            return -0.25 * (rng.random(shape) < 0.02) if lasting else rng.integers(-8, 5, shape) / 4
        if semiring == "max-times":
            powers = -1.0 * (rng.random(shape) < 0.02) if lasting else rng.integers(-3, 2, shape)
            return 2.0 ** (np.minimum(powers, 0) if steady else powers)
        if lasting:
            decay = rng.random(shape) * 4 / self.case.shape[self.case.axis]
            return np.exp(-decay) if semiring == "real" else -decay
        values = rng.normal(size=shape)
        return np.tanh(values) if steady else values


def _compare(name: str, found: np.ndarray, expected: np.ndarray, bound: Any, dtype: str) -> None:
    """Within `bound` and one rounding to `dtype`, which may overflow."""
    assert found.shape == expected.shape, f"{name} has shape {found.shape}"
    info = limits(dtype)
    found = found.astype(expected.dtype)
    working = limits(working_type(dtype, None))
    underflow = float(info.smallest_subnormal) + float(working.tiny / working.eps)
    allowed = bound + float(info.eps) / 2 * (abs(expected) + bound) + underflow
    overflows = np.isinf(found) & (np.sign(found) * expected + allowed > float(info.max))
    close = np.isfinite(expected) & (abs(found - expected) <= allowed)
    wrong = ~(close | (found == expected) | (overflows & np.isfinite(expected)))
    if wrong.any():
        at = tuple(map(int, np.argwhere(wrong)[0]))
        raise AssertionError(
            f"{name} is {found[at]} at {at}, with time first; expected {expected[at]} within "
            f"{allowed[at]:.3g}; {wrong.sum()} of {math.prod(wrong.shape)} are wrong"
        )
