"""The memory in which `scalings` works, and the rule that updates a vector of its points.

A point's potential over eps is `log(scaling)` plus its side's `offset`. The two offsets add up to
the least cost over eps, which the kernel lacks. Where the kernel is lifted, the point's lift over
eps comes on top.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

from numba.core import types

from xkern_numba_cpu._access import CODES, read_row, write_row
from xkern_numba_cpu._math import exp, format_of, log
from xkern_numba_cpu._rounding import round_up
from xkern_numba_cpu._simd import (
    VECTOR_BYTES,
    address_of,
    convert,
    fma,
    lanes,
    load,
    maximum,
    padded,
    pointer,
    select,
    splat,
)
from xkern_numba_cpu._sinkhorn.headers import FLOAT, INT, Header
from xkern_numba_cpu._sinkhorn.operator import Operator
from xkern_numba_cpu._sinkhorn.panels import least_sum
from xkern_numba_cpu._sinkhorn.state import RHO
from xkern_numba_cpu._sinkhorn.turns import Workspace
from xkern_numba_cpu._trace import Variable, cast, either, span, when

_GROUP_BYTES, _SLOT_HEADER_BYTES = 128, 192
ARRAYS = ("weight", "scaling", "previous", "input", "sums")


def group_bytes(lengths: tuple[int, int], slots: int, itemsize: int, grid: bool) -> int:
    """What a workspace needs after its operator. Packing reads a little beyond the last array."""
    n, m = (round_up(length * itemsize, VECTOR_BYTES) for length in lengths)
    each = _SLOT_HEADER_BYTES + len(ARRAYS) * (n + m) + n * grid
    return round_up(_GROUP_BYTES + slots * each + 4 * VECTOR_BYTES, 128)


class _Group(Header):
    numbers: ClassVar = {
        **dict.fromkeys(("phase", "first", "live", "side", "count", "mild"), INT),
        **dict.fromkeys(("eps", "offset"), FLOAT),
    }


class Slot(Header):
    """One problem of a group. Its sides' headers and arrays follow."""

    numbers: ClassVar = {
        **dict.fromkeys(("problem", "sound", "plain", "due", "block"), INT),
        **dict.fromkeys(("omega", "error", "marked"), FLOAT),
    }


class _Side(Header):
    numbers: ClassVar = {
        **dict.fromkeys(("rho", "tau", "mass", "mean_input", "offset", "wanted", "utility"), FLOAT),
        "first_empty": INT,
    }


class _Step(NamedTuple):
    """The update of a vector of points."""

    weight: Any
    old: Any
    total: Any
    fine: Any
    """Where the sum and the scaling are within range. Elsewhere the scaling is 1."""
    plain: Any
    extra: Any
    """The share that over-relaxation adds."""
    new: Any


class Slots(Workspace):
    """A kernel, and a slot for each problem of the group that shares it."""

    def __init__(self, p: Any, workspace: Any, spare: Any) -> None:
        super().__init__(p, workspace, spare)
        self.operator = Operator(workspace, p.operator, self.dtype)
        self.group = _Group(workspace + p.operator_bytes, self.dtype)
        self.itemsize, self.wide = self.dtype.bitwidth // 8, convert(splat(0, spare), FLOAT)
        n, m = (padded(p.lengths[at], spare) for at in range(2))
        self.between = _SLOT_HEADER_BYTES // self.itemsize + len(ARRAYS) * (n + m)
        self.stride = self.between + select(self.operator.is_grid, n, 0)
        self.balanced = (p.addresses[RHO] | p.addresses[RHO + 1]) == 0
        self.solving, self.precision = p.steps < 0, format_of(spare).eps

    def slot(self, at: Any) -> Slot:
        start = self.group.address + _GROUP_BYTES
        return Slot(start + at * self.stride * self.itemsize, self.dtype)

    def side(self, slot: Slot, at: Any) -> _Side:
        return _Side(slot.address + 64 * (1 + at), self.dtype)

    def arrays(self, slot: Slot, at: Any, *names: str) -> list[Any]:
        before, own = (padded(self.p.lengths[x], self.spare) for x in (0, at))
        start = pointer(slot.address + _SLOT_HEADER_BYTES, self.dtype) + before * len(ARRAYS) * at
        return [start + own * ARRAYS.index(name) for name in names]

    def vectors(self, at: Any) -> Iterator[Any]:
        return span(0, self.p.lengths[at], lanes(self.dtype))

    def read(self, which: Any, problem: Any, count: Any, target: Any) -> None:
        """Operands and results may have a narrower type than the iteration."""
        source, zero = address_of(self.operand(which, problem)), cast(0, INT)
        read_row(source, self.p.working_code, zero, self.p.strides[which], count, target)

    def write(self, which: Any, problem: Any, count: Any, source: Any) -> None:
        target, zero = address_of(self.operand(which, problem)), cast(0, INT)
        write_row(target, self.p.working_code, zero, self.p.strides[which], count, source)

    def number(self, which: Any, problem: Any, default: float = math.nan) -> Any:
        found = Variable(cast(default, FLOAT))
        with when(self.p.addresses[which] != 0):
            for dtype in self._working_types():
                found.value = self.operand(which, problem, dtype)[0]
        return found.value

    def set_number(self, which: int, problem: Any, value: Any) -> None:
        for dtype in self._working_types():
            self.operand(which, problem, dtype)[0] = value

    def _working_types(self) -> Iterator[Any]:
        """Trace the body for each, as branches."""
        with either(self.p.working_code == CODES["float32"]) as cases:
            for case, dtype in zip(cases, (types.float32, FLOAT), strict=True):
                with case:
                    yield dtype

    def resolves(self, exponent: Any) -> Any:
        """Whether exponents of that size round by far less than a solve's tolerance."""
        precision = select(self.p.working_code == CODES["float32"], 2.0**-23, 2.0**-52)
        return ~self.solving | (4 * precision * exponent <= self.p.tol)

    def least_sum(self, slot: Slot, at: Any) -> Any:
        mean = cast(self.side(slot, 1 - at).mean_input, self.dtype)
        return least_sum(mean, self.p.lengths[1 - at], self.spare)

    def gain(self, slot: Slot, at: Any) -> Any:
        return select((at == 1) & (slot.plain != 0), 0, slot.omega - 1)

    def rule(self, slot: Slot, at: Any) -> Callable[[Any, bool, bool], _Step]:
        """What gives the update of a vector of points, if it is penalised or relaxed or neither."""
        side, form, zero = self.side(slot, at), format_of(self.dtype), splat(0, self.dtype)
        weight, scaling, sums = self.arrays(slot, at, "weight", "scaling", "sums")
        least, tau = self.least_sum(slot, at), side.tau
        gain, bias, slope = self.gain(slot, at), (tau - 1) * side.offset, -tau / side.rho
        lift = self.operator.lifts(at)

        def step(k: Any, penalised: bool, relaxed: bool) -> _Step:
            w, old, total = load(weight, k), load(scaling, k), load(sums, k)
            new = exp(fma(log(total), -tau, fma(lift(k), slope, bias))) if penalised else 1 / total
            fine = (total >= least) & (new >= 256 * form.tiny)
            if penalised:
                fine &= new < 1 / form.tiny
            plain = select(fine, new, 1)
            if not relaxed:
                return _Step(w, old, total, fine, plain, zero, plain)
            extra = (plain - old) / maximum(plain, old) * select(w > 0, splat(gain, zero), 0)
            return _Step(w, old, total, fine, plain, extra, fma(plain, extra, plain))

        return step
