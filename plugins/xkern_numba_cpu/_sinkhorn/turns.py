"""How threads share a batch of transport problems, and return to Python for signals.

A solver keeps all that it knows in a workspace, and stops whenever it needs a product with its
kernel. Small problems have a workspace for each thread, which claims problems and does their
products, and pauses every few milliseconds. Large problems take one workspace in turn, and the
threads share each product. The arithmetic is the same either way.
"""

from __future__ import annotations

import abc
import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

from xkern_numba_cpu._pool import run
from xkern_numba_cpu._simd import maximum, minimum, pointer
from xkern_numba_cpu._sinkhorn.headers import INT, Header
from xkern_numba_cpu._tasks import Parameters, Task, atomic_add, task
from xkern_numba_cpu._trace import Variable, cast, either, span, traced, when

# Words at the start of the scratch, the first on a cache line of its own.
_CLAIMED, _LEFT_OVER = 0, 8
_BOARD_BYTES = _SEAT_BYTES = 128
_WORK_PER_TURN = 1 << 27
_FOR_EVER = 2**62

_FIELDS = (
    *("problems", "group", "per_claim", "parts", "fuel"),
    *("seats_at", "seat_bytes", "spares_at", "spare"),
)


def parameters(slots: int, **fields: Any) -> Parameters:
    """The record of a solver that has so many operands and results, and constants of its own."""
    first = {"addresses": (int, slots), "scratch": int, "begun": int}
    strides = dict.fromkeys(("batch_strides", "strides"), (int, slots))
    return Parameters(**first, **strides, **dict.fromkeys(_FIELDS, int), **fields)


def operand(p: Any, slot: Any, problem: Any, dtype: Any) -> Any:
    """A pointer to one problem's part of an operand or result."""
    return pointer(p.addresses[slot] + problem * p.batch_strides[slot], dtype)


def share(count: Any, part: Any, parts: Any) -> tuple[Any, Any]:
    """The first of `count` items in that part, and one past its last."""
    first, stop = Variable(cast(0, INT)), Variable(count)
    with when(parts > 1):
        first.value, stop.value = count * part // parts, count * (part + 1) // parts
    return first.value, stop.value


class _Seat(Header):
    """What precedes a workspace."""

    numbers: ClassVar = dict.fromkeys(("busy", "next", "end"), INT)


class Workspace:
    """Traced code's view of a call's record, of one workspace, and of its thread's own room."""

    def __init__(self, p: Any, workspace: Any, spare: Any) -> None:
        self.p, self.workspace, self.spare, self.dtype = p, workspace, spare, spare.type.dtype

    def operand(self, slot: Any, problem: Any, dtype: Any = None) -> Any:
        return operand(self.p, slot, problem, dtype or self.dtype)

    @property
    def common(self) -> Any:
        """The address of the room that all workspaces share. Its first cache line starts as 0."""
        return self.p.scratch + _BOARD_BYTES

    def report_left_over(self) -> None:
        pointer(self.p.scratch, INT)[_LEFT_OVER] = 1


class Machine(Workspace, abc.ABC):
    """A solver, as traced code. Only the workspace lasts from one call to the next."""

    @abc.abstractmethod
    def begin(self, problem: Any, is_first: Any) -> None:
        """Turn to the group from `problem` on. Before the first, the workspace holds nothing."""

    @abc.abstractmethod
    def advance(self) -> Any:
        """Run until there is work to share, and return true; or false if the group is done."""

    @abc.abstractmethod
    def work(self, part: Any, parts: Any) -> None:
        """That part of what `advance` waits for."""


_Kind = TypeVar("_Kind", bound=Workspace)
_kinds: dict[str, type[Machine]] = {}


def machine_at(kind: type[_Kind], p: Any, seat: Any, worker: Any, dtype: Any) -> _Kind:
    spare = pointer(p.scratch + p.spares_at + worker * p.spare, dtype)
    return kind(p, p.scratch + p.seats_at + seat * p.seat_bytes + _SEAT_BYTES, spare)


def _take_turn(machine: Machine, is_new: Any) -> Any:
    """Returns whether anything is left to do."""
    p, seat = machine.p, _Seat(machine.workspace - _SEAT_BYTES, machine.dtype)
    board, stop = pointer(p.scratch, INT), Variable(cast(_FOR_EVER, INT))
    unfinished, is_first = Variable(stop.value > 0), Variable(is_new)
    with when(is_new):
        seat.busy = seat.next = seat.end = 0
    for step in span(0, stop):
        with when(seat.busy == 0):
            with when(seat.next >= seat.end):
                seat.next = atomic_add(board, _CLAIMED, p.per_claim)
                seat.end = minimum(seat.next + p.per_claim, p.problems)
            unfinished.value = seat.next < seat.end
            with when(unfinished.value):
                machine.begin(seat.next, is_first.value)
                seat.next, is_first.value = seat.next + p.group, False
        with when(unfinished.value):
            seat.busy = machine.advance()
        with either(p.parts == 0) as (alone, sharing):
            with alone:
                with when(seat.busy != 0):
                    machine.work(cast(0, INT), cast(1, INT))
                with when(step >= p.fuel):
                    stop.value = 0
            with sharing, when(seat.busy != 0):
                stop.value = 0
        with when(~unfinished.value):
            stop.value = 0
    return unfinished.value


Work = Callable[[bytes, Sequence[int], int], object]
"""Stands in for the parts of a shared product. It gets the record, addresses and scratch."""


class Tasks(NamedTuple):
    turn: Task
    part: Task


class Sharing(NamedTuple):
    """How one call is spread over threads."""

    problems: int
    group: int
    """The problems that a workspace holds at a time."""
    threads: int
    parts: int
    """The pieces of a shared product, or 0 if each thread has a workspace."""
    workspace_bytes: int
    spare_bytes: int
    """Each thread's own room."""
    work: int
    """About how many multiply-adds a group takes to advance once."""
    common_bytes: int = 0

    @property
    def seats(self) -> int:
        return 1 if self.parts else self.threads

    @property
    def workspace_at(self) -> int:
        """The place of the first in the scratch."""
        return _BOARD_BYTES + self.common_bytes + _SEAT_BYTES

    @property
    def scratch_bytes(self) -> int:
        seats = self.seats * (_SEAT_BYTES + self.workspace_bytes)
        return _BOARD_BYTES + self.common_bytes + seats + self.threads * self.spare_bytes

    def __str__(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads > 1)}"
        return f"each product shared by {threads}" if self.parts else f"whole problems on {threads}"

    def within(self, budget: int) -> Sharing:
        """With as many of the threads as fit, but at least one."""
        one = self._replace(threads=1).scratch_bytes
        each = self._replace(threads=2).scratch_bytes - one
        return self._replace(threads=max(1, min(self.threads, 1 + (budget - one) // each)))

    def runner(
        self, tasks: Tasks, record: Parameters, work: Work | None = None, /, **constants: Any
    ) -> Callable[[Sequence[int], int], bool]:
        """A function of addresses and scratch, which returns whether problems are left over."""
        groups = -(-self.problems // self.group)
        pack = record.bind(
            problems=self.problems,
            group=self.group,
            per_claim=self.group * max(1, min((1 << 16) // self.work, groups // (4 * self.seats))),
            parts=self.parts,
            fuel=_WORK_PER_TURN // self.work,
            seats_at=_BOARD_BYTES + self.common_bytes,
            seat_bytes=_SEAT_BYTES + self.workspace_bytes,
            spares_at=self.scratch_bytes - self.threads * self.spare_bytes,
            spare=self.spare_bytes,
            **constants,
        )
        seats, threads, parts = self.seats, self.threads, self.parts
        board_at = (ctypes.c_int64 * (_LEFT_OVER + 1)).from_address

        def run_all(addresses: Sequence[int], scratch: int) -> bool:
            board, packed = board_at(scratch), pack(*addresses, scratch, 0)
            board[_CLAIMED] = board[_LEFT_OVER] = 0
            if self.common_bytes:
                ctypes.memset(scratch + _BOARD_BYTES, 0, 64)
            while run(tasks.turn, packed, seats, threads, resume=not parts):
                if work:
                    work(packed, addresses, scratch)
                else:
                    run(tasks.part, packed, parts, threads)
                packed = pack(*addresses, scratch, 1)
            return bool(board[_LEFT_OVER])

        return run_all


@functools.cache
def tasks(kind: type[Machine], record: Parameters, dtype: Any) -> Tasks:
    """Those of a solver, for a working type given as NumPy's."""
    name = f"{kind.__module__}.{kind.__name__}"
    _kinds[name] = kind

    # The disk cache tells closures apart by what they hold, which may be a name but not a class.
    @traced
    def turn(p: Any, index: Any, worker: Any, like: Any) -> Any:
        machine = machine_at(_kinds[name], p, maximum(index, -1 - index), worker, like)
        return _take_turn(machine, (p.begun == 0) & (index >= 0))

    @traced
    def part(p: Any, index: Any, worker: Any, like: Any) -> None:
        machine_at(_kinds[name], p, 0, worker, like).work(index, p.parts)

    @task(record)
    def sinkhorn_turn(p: Any, index: int, worker: int) -> bool:
        return turn(p, index, worker, dtype)

    @task(record)
    def sinkhorn_part(p: Any, index: int, worker: int) -> None:
        part(p, index, worker, dtype)

    return Tasks(sinkhorn_turn, sinkhorn_part)
