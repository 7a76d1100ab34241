"""Traces plain vector code in place of the instructions of AMX, for processors without it."""

import functools

from numba.core import types

from xkern_numba_cpu._amx import TILE
from xkern_numba_cpu._simd import (
    fma,
    lanes,
    load,
    pointer,
    reinterpret,
    select,
    splat,
    stack,
    store,
)
from xkern_numba_cpu._trace import Variable, builder, outlined, span


@functools.cache
def _registers(function):
    return stack(8 * TILE * TILE, types.uint32)


def on_registers(name, *numbers, memory=()):
    """As `_amx._on_registers`. Each function has its own, and every tile is whole."""
    tiles = [_registers(builder().function) + n * TILE * TILE for n in numbers]
    if name == "tilezero":
        for at in span(0, TILE * TILE, lanes(tiles[0])):
            store(tiles[0], at, splat(0, tiles[0]))
    elif name == "tdpbf16ps":
        _multiply(pointer(tiles[0], types.float32), *tiles[1:])
    elif tiles:
        places = (pointer(memory[0], tiles[0]), memory[1] // 4), (tiles[0], TILE)
        _copy(*places[:: -1 if name == "tilestored64" else 1])


@outlined
def _copy(source, target):
    for row in span(0, TILE):
        for at in span(0, TILE, lanes(source[0])):
            store(target[0], row * target[1] + at, load(source[0], row * source[1] + at))


def _flushed(x):
    return select(abs(x) < 2.0**-126, 0, x)


@outlined
def _multiply(sums, x, y):
    def factors(words):
        return [_flushed(reinterpret(z, sums)) for z in (words << 16, words & 0xFFFF0000)]

    for row in span(0, TILE * TILE, TILE):
        for at in span(0, TILE, lanes(sums)):
            both = [Variable(splat(0, sums)) for _ in range(2)]
            for k in span(0, TILE):
                sides = factors(splat(x[row + k], x)), factors(load(y, k * TILE + at))
                for total, left, right in zip(both, *sides, strict=True):
                    total.value = _flushed(fma(left, right, total.value))
            added = _flushed(both[0].value + both[1].value)
            store(sums, row + at, _flushed(load(sums, row + at) + added))
