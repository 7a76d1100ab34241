"""A run of `_pair_half` in the blocks of `_amx`, whose words are padded to whole tiles."""

from __future__ import annotations

import contextlib
from typing import Any

from numba.core import types

from xkern_numba_cpu import _amx
from xkern_numba_cpu._amx import BLOCK, TILE
from xkern_numba_cpu._halves import narrowed_normal
from xkern_numba_cpu._pair_blocks import VECTORS
from xkern_numba_cpu._pair_half_words import copy_columns, copy_rows, pack, words_of
from xkern_numba_cpu._pair_parts import Points, Sums
from xkern_numba_cpu._simd import (
    lanes,
    load,
    minimum,
    prefetch_to_write,
    select,
    splat,
    stack,
    store,
)
from xkern_numba_cpu._trace import either, outlined, span, when
from xkern_numba_cpu._transposes import copy_transposed

_NAME = "bfloat16"
_AHEAD = 2 * BLOCK
"""The columns by which the result is prefetched ahead."""


def depth_of(length: Any) -> Any:
    """The words for so many features, in whole tiles."""
    return (length + (2 * TILE - 1)) // (2 * TILE) * TILE


def pitch_of(words: Any) -> Any:
    """An odd number of cache lines, so that a tile's rows fall into different sets."""
    return words | TILE


def pack_padded(y: Points, length: Any, panels: Any, stage: Any, least: Any) -> None:
    depth, width = depth_of(length), VECTORS * lanes(panels)
    pack(y, length, panels, stage, least, _NAME, depth)
    for j in span(0, y.count, width):
        for at in span(words_of(length, panels) * width, depth * width, lanes(panels)):
            store(panels, j * depth + at, splat(0, panels))


def copy_padded(x: Points, length: Any, stage: Any, least: Any) -> Points:
    """A strip as rows. A transposed one passes through a panel that follows them in the stage."""
    depth, words = depth_of(length), words_of(length, stage)
    pitch = pitch_of(depth)
    with either(x.step == 1) as (transposed, rows):
        with transposed:
            panel = stage + BLOCK * pitch
            copy_columns(x, length, panel, words, least, name=_NAME)
            copy_transposed(panel, VECTORS * lanes(stage), words, x.count, stage, pitch)
        with rows:
            copy_rows(x, length, stage, pitch, least, name=_NAME)
    for row in span(0, select(words < depth, x.count, 0)):
        for k in span(words, depth, lanes(stage)):
            store(stage, row * pitch + k, splat(0, stage), depth - k)
    return Points(stage, pitch, 1, x.count)


@outlined
def add_run(x: Points, panels: Any, count: Any, depth: Any, sums: Sums, *, slowly: bool) -> None:
    """Of up to `BLOCK` rows and so many packed points. Only if not `slowly` is it `rounded`."""
    block, width = stack(BLOCK * BLOCK, types.float32), VECTORS * lanes(panels)
    multiply = _amx.multiply_slowly if slowly else _amx.multiply
    with contextlib.nullcontext() if slowly else _amx.configured():
        for j in span(0, count, BLOCK):
            y = Points(panels, 0, width, minimum(count - j, BLOCK))
            firsts = j, select(y.count > TILE, j + TILE, j)
            columns = [panels + (at - at % width) * depth + at % width for at in firsts]
            multiply(x, columns, y, depth, block)
            # What lies beyond these points may be another thread's.
            ahead = minimum(j + _AHEAD, count - 1)
            with either(y.count == BLOCK, likely=True) as (whole, ragged):
                with whole:
                    _deliver(block, x.count, j, None, sums, ahead)
                with ragged:
                    _deliver(block, x.count, j, y.count, sums, ahead)


def _deliver(block: Any, rows: Any, j: Any, count: Any, sums: Sums, ahead: Any) -> None:
    """Add a block to the sums from column `j` on, or round the total into the result."""
    counts = {at: None if count is None else count - at for at in range(0, BLOCK, lanes(block))}

    def totals(row: Any, adding: bool) -> list[Any]:
        own = sums.start + row * sums.pitch + j
        found = [load(block, row * BLOCK + at) for at in counts]
        pairs = zip(found, counts.items(), strict=True)
        return [part + load(own, at, some) for part, (at, some) in pairs] if adding else found

    def keep(adding: bool) -> None:
        for row in span(0, rows):
            for total, (at, some) in zip(totals(row, adding), counts.items(), strict=True):
                store(sums.start + row * sums.pitch + j, at, total, some)

    def write(adding: bool) -> None:
        _, start, pitch = sums.rounded
        for row in span(0, rows):
            prefetch_to_write(start + row * pitch + ahead)
            store(start + row * pitch, j, narrowed_normal(*totals(row, adding)), count)

    for adding in False, True:
        with when(sums.adding == adding):
            if not sums.rounded:
                keep(adding)
                continue
            with either(sums.rounded[0]) as (last, earlier):
                with last:
                    write(adding)
                with earlier:
                    keep(adding)
