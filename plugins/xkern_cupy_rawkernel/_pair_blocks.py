"""A gradient by kept weights: cuts the pairs into blocks, each of which adds to the results.

Of a symmetric matrix it takes the blocks from the diagonal up, for both orders of their pairs.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from xkern.plugin import ITEMSIZE, Decline, Layout, Plan, Spec
from xkern_cupy_rawkernel import _pair_panels, _pair_totals
from xkern_cupy_rawkernel._pair_methods import (
    FEW_FEATURES,
    FEW_VECTORS,
    TILE_ROWS,
    has_double_cores,
)
from xkern_cupy_rawkernel._pair_specs import PRODUCT, TOTALS, W, X, Y, unread_of, vector_count
from xkern_cupy_rawkernel._pair_totals import MOST_ALONG_Y, Outlet
from xkern_cupy_rawkernel._pair_weights import Block, Places
from xkern_cupy_rawkernel._rounding import ceil_div, even_share, round_up
from xkern_cupy_rawkernel._runtime import Gpu
from xkern_cupy_rawkernel._weight_products import most_vectors, time_share
from xkern_cupy_rawkernel._weight_scratch import Work

_CUT = "gijt"
_MOST_PAIRS, _MOST_BYTES = 1 << 24, 1 << 30
# One block of `pair_moments.cu` takes all of a point's near pairs.
_LONGEST = 1 << 14
# So many blocks may add to a result without compensation.
_FEW_BLOCKS = 16

Sizes = Mapping[str, int]


def work_of(spec: Spec) -> Work:
    if spec.primitive == "pair_moment":
        return Work((X,), per_feature=False, totals=True)
    unread = unread_of(spec)
    sides, totals = tuple(x for x in (X, Y) if x not in unread), TOTALS not in unread
    both_ways = spec.hints.get("same_points", False)
    return Work(sides, totals and spec.params["per_feature"], totals, both_ways)


def sizes_of(spec: Spec) -> Sizes:
    return {**spec.sizes, "t": vector_count(spec)}


def _bytes(spec: Spec, gpu: Gpu, work: Work, block: Sizes) -> int:
    """A little more than a block's scratch."""
    g, n, m, t = (block[axis] for axis in _CUT)
    n, m, d = round_up(n, 32), round_up(m, 32), spec.sizes["k"] * bool(work.multiplied)
    multiplies = len(spec.results) > PRODUCT
    pair = ITEMSIZE[spec.working] * (1 + (t > FEW_VECTORS)) + 8 * (bool(d) + multiplies) + 1
    # A product in place packs nothing, and has only its result.
    in_place = t > FEW_VECTORS and time_share(spec, gpu, block, Y, t) < 1
    points = 32 * (n + m) * max(d, t * (not in_place), spec.sizes["k"] // 2)
    return g * (n * m * pair + points + 8 * (n + m) * t * in_place)


def cut(spec: Spec, gpu: Gpu) -> Sizes | None:
    """The size of the blocks, if the spec can go this way."""
    few = spec.sizes["k"] <= FEW_FEATURES and vector_count(spec) <= FEW_VECTORS
    if few or not has_double_cores(gpu) or spec.params.get("power", 1) != 1:
        return None
    work, sizes = work_of(spec), sizes_of(spec)
    room = min(_MOST_BYTES, _MOST_BYTES if spec.max_memory is None else 3 * spec.max_memory // 4)

    def share(axis: str, most: int) -> int:
        units = even_share(ceil_div(sizes[axis], TILE_ROWS), most // TILE_ROWS)
        return min(units * TILE_ROWS, sizes[axis])

    block = {axis: share(axis, _LONGEST) for axis in "ij"}
    block |= {"g": 1, "t": share("t", most_vectors(spec, room))}
    while block["i"] * block["j"] > _MOST_PAIRS or _bytes(spec, gpu, work, block) > room:
        longer = max("ij", key=block.__getitem__)
        if block[longer] <= TILE_ROWS:
            return None
        block |= dict.fromkeys("ij" if work.both_ways else longer, share(longer, block[longer] - 1))
    if all(block[axis] == sizes[axis] for axis in "ijt"):
        most = min(_MOST_PAIRS // (block["i"] * block["j"]), room // _bytes(spec, gpu, work, block))
        block["g"] = even_share(sizes["g"], min(most, MOST_ALONG_Y))
    return block


def _starts(sizes: Sizes, block: Sizes) -> list[range]:
    return [range(0, sizes[axis], block[axis]) for axis in _CUT]


def _corners(starts: Iterable[Iterable[int]], work: Work) -> Iterator[tuple[int, ...]]:
    return (x for x in itertools.product(*starts) if x[1] <= x[2] or not work.both_ways)


def _steps(layout: Layout | None, axes: Sequence[str]) -> list[int]:
    """The bytes from one index to the next along each axis that is cut."""
    strides = dict(zip(axes, layout.strides, strict=True)) if layout else {}
    return [strides.get(axis, 0) * ITEMSIZE[layout.dtype] if layout else 0 for axis in _CUT]


def _moved(steps: Sequence[int], corner: Sequence[int]) -> int:
    g, i, j, t = corner
    return g * steps[0] + i * steps[1] + j * steps[2] + t * steps[3]


class _Sum(NamedTuple):
    """A result, as the blocks add to it."""

    target: int
    """The place of the array that it goes to."""
    steps: Sequence[int]
    summed: Sequence[int]
    """The places in a corner of the axes that it lacks."""
    rests: int
    """Their offset in scratch, or -1. They lie as the sums of one problem do."""

    def outlet(self, results: Sequence[int], scratch: int, corner: Sequence[int]) -> Outlet:
        rests = 0 if self.rests < 0 else scratch + self.rests + _moved(self.steps, (0, *corner[1:]))
        resumes = any(corner[at] for at in self.summed)
        return Outlet(results[self.target] + _moved(self.steps, corner), rests, resumes)


def _sums(spec: Spec, block: Sizes, work: Work) -> tuple[list[_Sum], int]:
    """With the bytes of their rests."""
    sums: list[_Sum] = []
    sizes, used = sizes_of(spec), 0
    for at, (layout, axes) in enumerate(zip(spec.results, spec.result_axes, strict=True)):
        summed = [place for place, axis in enumerate(_CUT) if axis not in axes]
        if at == Y and work.both_ways:
            sums.append(sums[X]._replace(steps=_steps(spec.results[X], axes), summed=summed))
            continue
        adding = math.prod(ceil_div(sizes[_CUT[n]], block[_CUT[n]]) for n in summed)
        compensated = adding > _FEW_BLOCKS and at not in unread_of(spec)
        sums.append(_Sum(at, _steps(layout, axes), summed, used if compensated else -1))
        spans = zip(layout.shape[1:], layout.strides[1:], strict=True)
        nbytes = (1 + sum((n - 1) * step for n, step in spans)) * ITEMSIZE[spec.working]
        used += round_up(nbytes, 256) * compensated
    return sums, used


def _kind(sizes: Sizes, block: Sizes, work: Work, corner: Sequence[int]) -> tuple[int, ...]:
    """The lengths of the block at a corner, and whether it is on the diagonal."""
    lengths = (min(block[axis], sizes[axis] - at) for axis, at in zip(_CUT, corner, strict=True))
    return *lengths, work.both_ways and corner[1] == corner[2]


def _blocks(spec: Spec, gpu: Gpu, block: Sizes, work: Work) -> dict[tuple[int, ...], Block]:
    """One of each kind. All are among those at the first two and the last place on each axis."""
    sizes, blocks = sizes_of(spec), {}
    starts = [{*x[:2], x[-1]} for x in _starts(sizes, block)]
    for kind in {_kind(sizes, block, work, corner) for corner in _corners(starts, work)}:
        part = _pair_panels.part_of(spec, dict(zip(_CUT, kind, strict=False)))
        blocks[kind] = Block(part, gpu, work._replace(diagonal=bool(kind[-1])))
    return blocks


def plan(spec: Spec, gpu: Gpu, block: Sizes) -> Plan | Decline:
    work, sizes, budget = work_of(spec), sizes_of(spec), spec.max_memory
    sums, used = _sums(spec, block, work)
    layouts = tuple(spec.results[each.target] for each in sums)
    inner = dataclasses.replace(spec, results=layouts, max_memory=budget and max(budget - used, 0))
    blocks = _blocks(inner, gpu, block, work)
    scratch_bytes = used + max(each.scratch_bytes for each in blocks.values())
    if not all(x.fits for x in blocks.values()) or (budget is not None and scratch_bytes > budget):
        return Decline("its weights and their sums exceed the budget")

    clear = _pair_totals.clearing(spec, gpu, {*unread_of(spec), *[Y] * work.both_ways})
    moves, starts = list(map(_steps, spec.operands, spec.operand_axes)), _starts(sizes, block)
    first = blocks[_kind(sizes, block, work, (0, 0, 0, 0))]

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        operands, results = addresses[: len(moves)], addresses[len(moves) :]
        clear(results, stream)
        for corner in _corners(starts, work):
            # Most calls have only the first block, which starts sooner without these sums.
            found, moved = first, operands
            if any(corner):
                found = blocks[_kind(sizes, block, work, corner)]
                moved = [at + _moved(x, corner) for at, x in zip(operands, moves, strict=True)]
            g, i, j, t = corner
            back = operands[W] + _moved(moves[W], (g, j, i, t)) if work.both_ways else 0
            outlets = [each.outlet(results, scratch, corner) for each in sums]
            places = Places(moved, back, outlets, scratch + used, stream)
            for step in found.steps:
                step(places)

    shape = " × ".join(str(block[axis]) for axis in "ij")
    return Plan(run, scratch_bytes, f"kept weights on float64 tensor cores, in blocks of {shape}")
