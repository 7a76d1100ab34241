"""How a backend walks the arrays of a user function's spec."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from xkern._contract import Layout, Plan, Role, Spec
from xkern._dtypes import ITEMSIZE

__all__ = [
    "Loop",
    "Row",
    "Rows",
    "alignment",
    "arrays_of",
    "flattened",
    "gufunc_rows",
    "in_strips",
    "loops",
    "padded",
    "positions",
    "resumed",
    "retargeted",
    "words",
]

# Short rows get code of their own for each length, once there are enough of them to repay it.
_SHORT_ROW = 32
_MANY_ROWS = 1 << 15
# Elements this many bytes apart share no cache line.
_FAR = 64


class Loop(NamedTuple):
    """One axis: its length, and the stride in bytes of each operand and then each result."""

    length: int
    strides: tuple[int, ...]


class Row(NamedTuple):
    """What a gufunc's code may assume of one argument. It is part of the key of that code."""

    stored: str
    seen: str
    """The type that the function gets."""
    shape: tuple[int | None, ...]
    """The core dimensions; None for a length that is known only at run time."""
    scalar: bool
    """Whether the function gets a number, and not an array."""
    contiguous: bool
    output: bool
    width: int = 0
    """If not 0, the row is copied to the stack, this many elements to an access."""

    @property
    def in_scratch(self) -> bool:
        return self.stored != self.seen and not self.width


class Rows(NamedTuple):
    """The arguments of a gufunc."""

    rows: tuple[Row, ...]
    geometry: tuple[int, ...]
    """For each argument in turn: its lengths, its strides in bytes, and its offset in scratch."""
    scratch_bytes: int
    """What one thread needs for converted rows."""
    elements: int
    """How many one call of the function gets."""


def arrays_of(spec: Spec) -> list[Layout]:
    """The operands and then the results."""
    return [x for x in (*spec.operands, *spec.results) if x is not None]


def loops(spec: Spec, role: Role, *, by: int = -1, rank: int = 1) -> list[Loop]:
    """The axes of a role, merged where memory allows and padded in front to `rank`.

    The last is the one along which the array at position `by` is densest.
    """
    axes = (*spec.operand_axes, *spec.result_axes)
    strides = [
        {name: stride * ITEMSIZE[x.dtype] for name, stride in zip(names, x.strides, strict=True)}
        for x, names in zip(arrays_of(spec), axes, strict=True)
    ]
    found = [
        Loop(length, tuple(of.get(name, 0) for of in strides))
        for name, length in spec.sizes.items()
        if spec.roles[name] == role and length != 1
    ]
    merged: list[Loop] = []
    for loop in sorted(found, key=lambda loop: -(abs(loop.strides[by]) or math.inf)):
        if merged and merged[-1].strides == tuple(x * loop.length for x in loop.strides):
            loop = Loop(merged.pop().length * loop.length, loop.strides)
        merged.append(loop)
    return padded(merged or [Loop(1, (0,) * len(strides))], rank)


def padded(nest: list[Loop], rank: int) -> list[Loop]:
    """`nest`, with loops of length 1 in front until it has at least `rank`."""
    return [Loop(1, (0,) * len(nest[0].strides))] * (rank - len(nest)) + nest


def in_strips(nest: list[Loop], width: int, plan: Callable[[list[Loop]], Plan]) -> Plan:
    """`plan(nest)`; but where an operand is transposed, plans for strips of the inner loop.

    Going down a strip of `width` elements uses up each cache line of every array while it is there.
    """
    *outer, inner = nest
    crossing = [
        loop
        for loop in outer
        if loop.length >= width
        and any(
            0 < abs(x) < _FAR <= abs(y) for x, y in zip(loop.strides, inner.strides, strict=True)
        )
    ]
    strips, rest = divmod(inner.length, width)
    if not crossing or strips < 2 or positions(nest) < _MANY_ROWS:
        return plan(nest)
    outer.remove(crossing[-1])
    across = Loop(strips, tuple(x * width for x in inner.strides))
    main = plan([*outer, across, crossing[-1], inner._replace(length=width)])
    if not rest:
        return main
    edge = plan([*outer, across._replace(length=1), crossing[-1], inner._replace(length=rest)])
    offsets = [x * strips for x in across.strides]

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        main.run(addresses, scratch, stream)
        edge.run(list(map(operator.add, addresses, offsets)), scratch, stream)

    return Plan(run, 0, main.description)


def positions(nest: Sequence[Loop]) -> int:
    """How many positions the loops visit."""
    return math.prod(loop.length for loop in nest)


def flattened(nest: Sequence[Loop]) -> list[int]:
    """The lengths and then the strides, as `Emitter.locate` takes them."""
    return [*(loop.length for loop in nest), *(x for loop in nest for x in loop.strides)]


def retargeted(kept: Sequence[Loop], itemsize: int) -> list[Loop]:
    """A fold's parallel loops, writing to dense scratch in place of the result."""
    return [
        Loop(loop.length, (loop.strides[0], itemsize * positions(kept[at + 1 :])))
        for at, loop in enumerate(kept)
    ]


def resumed(written: Sequence[Loop], kept: Sequence[Loop]) -> list[Loop]:
    """The parallel loops of the pass that folds such scratch into the result."""
    pairs = zip(written, kept, strict=True)
    return [Loop(loop.length, (loop.strides[1], final.strides[1])) for loop, final in pairs]


def words(initial: bytes | None) -> tuple[int, ...]:
    """A fold's initial value as `Emitter.unpacker` takes it."""
    return struct.unpack("2q", (initial or b"").ljust(16, b"\0"))


def alignment(layout: Layout, position: int, nest: Sequence[Loop]) -> int:
    """What the address of the array at `position` is a multiple of, anywhere in `nest`."""
    return math.gcd(layout.alignment, *(loop.strides[position] for loop in nest))


def gufunc_rows(spec: Spec, nest: Sequence[Loop]) -> Rows:
    """How a gufunc's code gets its arguments at each position of `nest`."""
    params, rows, geometry = spec.params, [], []
    seen, split = (*params["inputs"], *params["outputs"]), len(params["inputs"])
    axes = (*spec.operand_axes, *spec.result_axes)
    scratch = elements = 0
    for at, (layout, names) in enumerate(zip(arrays_of(spec), axes, strict=True)):
        size = ITEMSIZE[layout.dtype]
        core = [n for n, name in enumerate(names) if spec.roles[name] == "whole"]
        shape = tuple(layout.shape[n] for n in core)
        strides = [layout.strides[n] * size for n in core]
        count = math.prod(shape)
        dense = all(
            length <= 1 or stride == size * math.prod(shape[n + 1 :])
            for n, (length, stride) in enumerate(zip(shape, strides, strict=True))
        )
        scalar = not core and at < split and not params["boxed"][at]
        row = Row(layout.dtype, seen[at], (None,) * len(core), scalar, dense, at >= split)
        if not core or (0 < count <= _SHORT_ROW and positions(nest) >= _MANY_ROWS):
            wide = dense and "complex" not in layout.dtype
            width = math.gcd(count, alignment(layout, at, nest) // size) if wide else 1
            row = row._replace(shape=shape, width=width)
        rows.append(row)
        geometry += [*shape, *strides, scratch]
        elements += count
        if row.in_scratch:
            scratch += -(-count * ITEMSIZE[row.seen] // 16) * 16
    return Rows(tuple(rows), tuple(geometry), scratch, elements)
