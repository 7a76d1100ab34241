"""The record of one sweep through time, which the scan's driver and its steps both read."""

from __future__ import annotations

from typing import Any, NamedTuple

from xkern_numba_cpu._tasks import Parameters

STREAMS = ("gate", "x", "states", "cotangent", "d_gate", "d_x")
ARRAYS = (*STREAMS, "initial", "epsilon", "start", "end", "subtotal", "total")
"""As in `ScanProblem`. `total` starts from `subtotal`; in a summary, both hold two values."""

PARTS = ("sums", "state", "epsilon", *STREAMS, "spare")
"""Of a thread's scratch. A stream's part is its buffer. Unused parts are empty."""

AXES = 4

SCRATCH, RECORDS, CONSTANTS = -3, -2, -1
"""The positions of the addresses that precede the call's own: of the threads' scratch, of the
records of segments, and of the constants."""
MOST_ADDRESSES = 12


class Array(NamedTuple):
    """An array's fields in the record. Strides count elements. `levels` is 0 if it is absent."""

    position: Any
    code: Any
    offset: Any
    step: Any
    level: Any
    levels: Any
    batch: Any
    address: Any = None


FIELDS = 6 + AXES

Sweep = Parameters(
    addresses=(int, MOST_ADDRESSES),
    arrays=(int, len(ARRAYS) * FIELDS),
    batch=(int, AXES),
    steps=int,
    order=int,
    backward=int,
    packed=int,
    summarised=int,  # The level, in the pass's order, that is summarised; or -1.
    by_lane=int,
    any_strides=int,
    run=int,  # How many steps a channel, or a vector of them, takes before the next has its turn.
    group=int,  # The channels of a task, in each of its rows.
    rows=int,  # How much a task takes of the last axis but one.
    pitch=int,  # The distance of those rows in the scratch.
    width=int,  # The length of a row of the scratch.
    depth=int,
    parts=(int, len(PARTS)),  # Where each starts in a thread's scratch.
    worker_elements=int,  # 0 if the scratch is on the stack.
    stepper=int,
)


def array_of(p: Any, index: Any) -> Array:
    """For traced code: the array at `index` of `ARRAYS`, or of that name."""
    index = ARRAYS.index(index) if isinstance(index, str) else index
    fields = p.arrays + index * FIELDS
    return Array(*(fields[n] for n in range(6)), fields + 6, address_at(p, fields[0]))  # type: ignore[call-arg]


def address_at(p: Any, position: Any) -> Any:
    """For traced code: one of the call's addresses, or of those that precede them."""
    return p.addresses[position - SCRATCH]


# A tile is described to the steps by a table of int64: for each stream a view, which is its address
# and its strides between steps, levels, lanes and rows; and then these.
VIEW = 5
STEPS, LANES, STATE, EPSILON, SUMS, TABLE_SIZE = (VIEW * len(STREAMS) + n for n in range(6))
