"""Blocks of bfloat16 products on Intel's matrix unit, AMX, and the same sums without it.

A *tile* has 16 rows of 16 words. A *block* is up to two by two tiles of float32 sums. For each tile
of features, the unit sums the even and the odd ones apart, from zero and in order, and then adds
the sum of both. It takes subnormal numbers for zero, among the sums too.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import operator
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from numba.core import types

from xkern_numba_cpu._pair_parts import Points
from xkern_numba_cpu._simd import (
    AMX,
    fma,
    lanes,
    load,
    pointer,
    prefetch,
    reinterpret,
    splat,
    stack,
    store,
)
from xkern_numba_cpu._trace import Variable, call, cast, outlined, span, when

TILE = 16
BLOCK = 2 * TILE
"""The most rows and columns of a block, and its pitch."""
PARTS = 3
"""The bfloat16 numbers that add up to a float32 one."""
PART = BLOCK * TILE
SQUARE = PARTS * PART
"""The words of 32 points × 32 features: two tiles of one part, and all the parts in turn."""
_WORD = 4
# The parts of X and Y whose products count. Each step loads one side, and the largest comes last.
_PRODUCTS = (0, 2), (0, 1), (1, 1), (1, 0), (2, 0), (0, 0)
# Linux's `arch_prctl`, its request for a part of the processor's state, and the tiles' part.
_ARCH_PRCTL, _REQUEST, _TILE_DATA = 158, 0x1023, 18
# The registers of a block's sums come first.
_ROWS, _COLUMNS, _REGISTERS = 4, 6, 8


@functools.cache
def is_granted() -> bool:
    """Whether the unit may be used. A process must ask for it, and its forks inherit the answer."""
    if not AMX or sys.platform != "linux":
        return False
    return bool(
        ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST, _TILE_DATA))) == 0
    )


def _on_registers(name: str, *numbers: int, memory: Sequence[Any] = ()) -> None:
    call(f"llvm.x86.{name}", None, *(cast(n, types.int8) for n in numbers), *memory)


def _move(name: str, number: int, start: Any, pitch: Any) -> None:
    memory = pointer(start, types.uint8), cast(pitch * _WORD, types.int64)
    _on_registers(name, number, memory=memory)


@contextlib.contextmanager
def configured() -> Iterator[None]:
    """Within it, `multiply` may be traced. Afterwards the thread has no tiles to save."""
    layout = stack(64, types.uint8)
    # The first palette, and for each register the bytes of a row and the rows.
    lengths = {16 + 2 * n: TILE * _WORD for n in range(_REGISTERS)}
    fields = {0: 1, **lengths, **{48 + n: TILE for n in range(_REGISTERS)}}
    for at in range(64):
        layout[at] = fields.get(at, 0)
    _on_registers("ldtilecfg", memory=[layout])
    yield
    _on_registers("tilerelease")


def multiply(x: Points, columns: Sequence[Any], y: Points, words: Any, block: Any) -> None:
    """Fill as many tiles of a block as the counts of points need. `words` is in whole tiles.

    `columns` are where the two tiles of Y start, whose next word is `y.stride` further on.
    """
    for places in _summing(x.count, y.count, block):
        for k in span(0, words, TILE):
            for i, j in places:
                if j == 0:
                    _move("tileloadd64", _ROWS + i, x.start + i * TILE * x.step + k, x.step)
                if i == 0:
                    # Y passes once, and is not to push X out of the first-level cache.
                    _move("tileloaddt164", _COLUMNS + j, columns[j] + k * y.stride, y.stride)
                _on_registers("tdpbf16ps", 2 * i + j, _ROWS + i, _COLUMNS + j)


@outlined
def multiply_parts(x: Any, y: Any, rows: Any, columns: Any, squares: Any, block: Any) -> None:
    """As `multiply`, for so many squares of each side. The three smallest products are left out."""
    for places in _summing(rows, columns, block):
        for at in span(0, squares * SQUARE, SQUARE):
            held: dict[int, int] = {}
            for step, (left, right) in enumerate(_PRODUCTS):
                # A register is loaded anew as soon after its last use as can be.
                changes_x = held.get(_ROWS, left) != left
                for i, j in places if changes_x else sorted(places, key=operator.itemgetter(1)):
                    for register, name, start, part in (
                        (_ROWS + i, "tileloadd64", x + i * TILE * TILE, left),
                        (_COLUMNS + j, "tileloaddt164", y + j * TILE * TILE, right),
                    ):
                        if held.get(register) != part:
                            _move(name, register, start + (at + part * PART), TILE)
                            held[register] = part
                    _on_registers("tdpbf16ps", 2 * i + j, _ROWS + i, _COLUMNS + j)
                coming = 2 * SQUARE - (step // 2 + 1) * PART + step % 2 * TILE * TILE
                for line in range(0, TILE * TILE, TILE):
                    prefetch(y + at, coming + line)


def _summing(rows: Any, columns: Any, block: Any) -> Iterator[list[tuple[int, int]]]:
    """Trace the loop's body for each set of tiles, whose sums start at zero and go to the block."""
    for down, across in itertools.product((1, 2), repeat=2):
        with when(((rows > TILE) == (down > 1)) & ((columns > TILE) == (across > 1))):
            places = list(itertools.product(range(down), range(across)))
            for i, j in places:
                _on_registers("tilezero", 2 * i + j)
            yield places
            for i, j in places:
                _move("tilestored64", 2 * i + j, block + TILE * (i * BLOCK + j), BLOCK)


def multiply_slowly(x: Points, columns: Sequence[Any], y: Points, words: Any, block: Any) -> None:
    """As `multiply`, without the unit. Subnormal numbers count, and others give the same bits."""
    places = [
        (start, TILE * j, at)
        for j, start in enumerate(columns)
        for at in range(0, TILE, lanes(block))
    ]

    def factors(word: Any) -> tuple[Any, Any]:
        return reinterpret(word << 16, block), reinterpret(word & 0xFFFF0000, block)

    for row in span(0, x.count):
        totals = [Variable(splat(0, block)) for _ in places]
        for first in span(0, words, TILE):
            parts = [[Variable(splat(0, block)) for _ in range(2)] for _ in places]
            for k in span(first, first + TILE):
                own = factors(splat(x.start[row * x.step + k], x.start))
                for (start, _, at), both in zip(places, parts, strict=True):
                    others = factors(load(start, k * y.stride + at))
                    for part, left, right in zip(both, own, others, strict=True):
                        part.value = fma(left, right, part.value)
            for total, (even, odd) in zip(totals, parts, strict=True):
                total.value += even.value + odd.value
        for (_, j, at), total in zip(places, totals, strict=True):
            store(block, row * BLOCK + j + at, total.value)
