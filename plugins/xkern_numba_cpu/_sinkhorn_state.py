"""The memory in which one transport problem is solved, and the record that describes a call.

Everything that the solver knows lies in its workspace, so it can stop before any product with the
kernel and be resumed by another task.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from numba.core import types

from xkern_numba_cpu._pool import Parameters
from xkern_numba_cpu._simd import VECTOR_BYTES, address_of, convert, lanes, pointer, splat
from xkern_numba_cpu._trace import span

STRIP_VECTORS = 2
STRIP_BYTES = STRIP_VECTORS * VECTOR_BYTES
_HEADER_BYTES = 512
_INT, _FLOAT, _WORKING = types.int64, types.float64, None

# Positions among a call's addresses. The steps have no last two results, and the solve no omega.
COST, WEIGHTS, START, EPS, RHO, OMEGA = 0, 1, 3, 5, 6, 8
POTENTIALS, VALUE, ERROR, CONVERGED, COUNT = 9, 11, 12, 13, 14
SLOTS = 15


class _Header:
    """Named words of memory, which traced code reads and assigns as attributes."""

    numbers: ClassVar[dict[str, Any]]
    arrays: ClassVar[dict[str, Any]] = {}
    """Pointers, by their element types."""

    def __init__(self, address: Any, dtype: Any) -> None:
        vars(self).update(address=address, dtype=dtype)

    def _word(self, name: str) -> Any:
        place = [*self.numbers, *self.arrays].index(name)
        return pointer(self.address, self.numbers.get(name, _INT)) + place

    def __getattr__(self, name: str) -> Any:
        value = self._word(name)[0]
        return pointer(value, self.arrays[name] or self.dtype) if name in self.arrays else value

    def __setattr__(self, name: str, value: Any) -> None:
        self._word(name)[0] = value


class Side(_Header):
    """One marginal. Its arrays hold the `live` points, of positive weight, and then copies of the
    last of those with weight 0. The rest of the points are listed from the end of `index`.

    A point's potential over eps is `reference + log(scaling)`.
    """

    numbers: ClassVar = {
        **dict.fromkeys(("other_at", "length", "live", "stride", "rows", "stale"), _INT),
        **dict.fromkeys(("result_at", "result_stride", "stranded"), _INT),
        **dict.fromkeys(("rho", "tau", "mass", "error", "plan_mass", "target_mass"), _FLOAT),
        **dict.fromkeys(("utility", "largest"), _FLOAT),
    }
    arrays: ClassVar = {
        **dict.fromkeys(("index", "offset", "counts"), _INT),
        **dict.fromkeys(("weight", "log_weight", "reference", "peak", "share"), _FLOAT),
        **dict.fromkeys(("potential", "saved", "earlier"), _FLOAT),
        **dict.fromkeys(("scaling", "previous", "numerator", "sums", "panels"), _WORKING),
        "inputs": types.int32,
    }

    @property
    def other(self) -> Side:
        return Side(self.other_at, self.dtype)

    @property
    def wide(self) -> Any:
        """A float64 vector with as many lanes as one of the working type."""
        return convert(splat(0, self.dtype), _FLOAT)

    def vectors(self) -> Iterator[Any]:
        """A loop over the live points."""
        return span(0, self.live, lanes(self.dtype))


class Solver(_Header):
    """The start of a workspace."""

    numbers: ClassVar = {
        **dict.fromkeys(("problem", "cost", "code", "first_at", "second_at", "pending"), _INT),
        **dict.fromkeys(("mode", "left", "count", "blocks", "failed"), _INT),
        **dict.fromkeys(("eps", "final_eps", "gain", "omega", "error", "largest_cost"), _FLOAT),
        **dict.fromkeys(("stage", "reserve"), _FLOAT),
    }

    @property
    def sides(self) -> tuple[Side, Side]:
        return Side(self.first_at, self.dtype), Side(self.second_at, self.dtype)

    def each_side(self) -> Iterator[Side]:
        """A loop over both."""
        for at in span(0, 2):
            yield Side(self.first_at + at * (self.second_at - self.first_at), self.dtype)


ARRAYS = len(Side.arrays)

Call = Parameters(
    addresses=(int, SLOTS),
    scratch=int,
    problem=int,
    problems=int,
    per_task=int,
    batch_strides=(int, SLOTS),
    strides=(int, SLOTS),
    cost_strides=(int, 2),
    lengths=(int, 2),
    code=int,
    steps=int,
    max_iter=int,
    floor=int,
    tol=float,
    slack=float,
    rows=(int, 2),
    offsets=(int, 2 * (1 + ARRAYS)),
    workspace_bytes=int,
    spares_at=int,
    spare_bytes=int,
)
"""`batch_strides` count bytes, `steps` is −1 for a solve, and `rows` is the room in the panels."""


class Layout(NamedTuple):
    offsets: list[int]
    """Of each side's header, followed by its arrays."""
    size: int


def _aligned(size: int) -> int:
    return -(-size // STRIP_BYTES) * STRIP_BYTES


def workspace(lengths: tuple[int, int], rows: list[int], itemsize: int) -> Layout:
    """The layout for sides of those lengths, whose panels have room for that many rows."""
    offsets, size, width = [], _HEADER_BYTES, STRIP_BYTES // itemsize
    for length, room in zip(lengths, rows, strict=True):
        counts = {"panels": room * width, "inputs": room, "index": length + 2 * width}
        offsets.append(size)
        size += _HEADER_BYTES
        for name, dtype in Side.arrays.items():
            offsets.append(size)
            each = itemsize if dtype is _WORKING else dtype.bitwidth // 8
            size += _aligned(counts.get(name, length + width) * each)
    return Layout(offsets, size)


def spare_bytes(lengths: tuple[int, int]) -> int:
    """Each thread's room for one strip that is not kept, and for its list of inputs."""
    return _aligned(max(lengths) * (STRIP_BYTES + 4))


def lay_out(p: Any, solver: Solver) -> None:
    """Point the headers at the arrays."""
    base = solver.address
    solver.first_at, solver.second_at = base + p.offsets[0], base + p.offsets[1 + ARRAYS]
    for at, side in enumerate(solver.sides):
        side.other_at = solver.sides[1 - at].address
        side.length, side.rows, side.stride = p.lengths[at], p.rows[at], p.cost_strides[at]
        for place, name in enumerate(Side.arrays, at * (1 + ARRAYS) + 1):
            setattr(side, name, base + p.offsets[place])


def operand(p: Any, slot: Any, problem: Any, dtype: Any) -> Any:
    """A pointer to one problem's part of an operand or result."""
    return pointer(p.addresses[slot] + problem * p.batch_strides[slot], dtype)


def result_of(side: Side) -> Any:
    return pointer(side.result_at, side.dtype)


def set_result(side: Side, target: Any, stride: Any) -> None:
    side.result_at, side.result_stride = address_of(target), stride
