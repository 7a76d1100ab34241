"""A gradient by kept weights: cuts the pairs into blocks, each of which adds to the results.

Of a symmetric matrix it takes the blocks from the diagonal up, for both orders of their pairs.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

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
from xkern_cupy_rawkernel._pair_weights import Block, Places, Work
from xkern_cupy_rawkernel._rounding import ceil_div, even_share, round_up
from xkern_cupy_rawkernel._runtime import Gpu

_CUT = "gijt"
_MOST_PAIRS, _MOST_BYTES = 1 << 24, 1 << 30
# One block of `pair_moments.cu` takes all of a point's near pairs.
_LONGEST = 1 << 14
# W is a plain sum over the vectors of a block.
_MOST_VECTORS = {"float32": 1024, "float64": 128}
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


def _bytes(spec: Spec, work: Work, block: Sizes) -> int:
    """A little more than a block's scratch."""
    g, n, m, t = (block[axis] for axis in _CUT)
    n, m, d = round_up(n, 32), round_up(m, 32), spec.sizes["k"] * bool(work.multiplied)
    multiplies = len(spec.results) > PRODUCT
    pair = ITEMSIZE[spec.working] * (1 + (t > FEW_VECTORS)) + 8 * (bool(d) + multiplies) + 1
    return g * (n * m * pair + 32 * (n + m) * max(d, t, spec.sizes["k"] // 2))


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
    block |= {"g": 1, "t": share("t", _MOST_VECTORS[spec.working])}
    while block["i"] * block["j"] > _MOST_PAIRS or _bytes(spec, work, block) > room:
        longer = max("ij", key=block.__getitem__)
        if block[longer] <= TILE_ROWS:
            return None
        block |= dict.fromkeys("ij" if work.both_ways else longer, share(longer, block[longer] - 1))
    if all(block[axis] == sizes[axis] for axis in "ijt"):
        most = min(_MOST_PAIRS // (block["i"] * block["j"]), room // _bytes(spec, work, block))
        block["g"] = even_share(sizes["g"], min(most, MOST_ALONG_Y))
    return block


def _corners(sizes: Sizes, block: Sizes, work: Work) -> Iterator[tuple[int, ...]]:
    corners = itertools.product(*(range(0, sizes[axis], block[axis]) for axis in _CUT))
    return (x for x in corners if x[1] <= x[2] or not work.both_ways)


def _steps(layout: Layout | None, axes: Sequence[str]) -> list[int]:
    """The bytes from one index to the next along each axis that is cut."""
    strides = dict(zip(axes, layout.strides, strict=True)) if layout else {}
    return [strides.get(axis, 0) * ITEMSIZE[layout.dtype] if layout else 0 for axis in _CUT]


def _moved(steps: Sequence[int], corner: Sequence[int]) -> int:
    g, i, j, t = corner
    return g * steps[0] + i * steps[1] + j * steps[2] + t * steps[3]


def plan(spec: Spec, gpu: Gpu, block: Sizes) -> Plan | Decline:
    work, sizes, count = work_of(spec), sizes_of(spec), len(spec.operands)
    cleared = [*unread_of(spec), *[Y] * (work.both_ways and Y in work.sides)]
    clear = _pair_totals.clearing(spec, gpu, cleared)
    # The place of the array that each result goes to.
    targets = [X if at == Y and work.both_ways else at for at in range(len(spec.results))]
    spec = dataclasses.replace(spec, results=tuple(spec.results[at] for at in targets))
    summed = [[n for n in (1, 2, 3) if _CUT[n] not in axes] for axes in spec.result_axes]

    rests, used = [-1] * len(targets), 0
    for at, layout in enumerate(spec.results):
        adding = math.prod(ceil_div(sizes[_CUT[n]], block[_CUT[n]]) for n in summed[at])
        if targets[at] != at:
            rests[at] = rests[targets[at]]
        elif adding > _FEW_BLOCKS and at not in cleared:
            # They lie as the sums of one problem do.
            spans = zip(layout.shape[1:], layout.strides[1:], strict=True)
            nbytes = (1 + sum((n - 1) * step for n, step in spans)) * ITEMSIZE[spec.working]
            rests[at], used = used, round_up(used + nbytes, 256)
    inner = dataclasses.replace(spec, max_memory=spec.max_memory and max(spec.max_memory - used, 0))

    def kind_at(corner: Sequence[int]) -> tuple[int, ...]:
        """A block's sizes, and whether it is on the diagonal."""
        lengths = (min(block[x], sizes[x] - at) for x, at in zip(_CUT, corner, strict=True))
        return *lengths, work.both_ways and corner[1] == corner[2]

    def block_of(*kind: int) -> Block:
        part = _pair_panels.part_of(inner, dict(zip(_CUT, kind, strict=False)))
        return Block(part, gpu, work._replace(diagonal=bool(kind[-1])))

    # Every kind of block is among those at the first two and the last place along each axis.
    starts = (range(0, sizes[axis], block[axis]) for axis in _CUT)
    samples = itertools.product(*({*x[:2], x[-1]} for x in starts))
    kinds = {kind_at(x) for x in samples if x[1] <= x[2] or not work.both_ways}
    blocks = {kind: block_of(*kind) for kind in kinds}
    scratch_bytes = used + max(each.scratch_bytes for each in blocks.values())
    too_large = spec.max_memory is not None and scratch_bytes > spec.max_memory
    if too_large or any(each.declined for each in blocks.values()):
        return Decline("its weights and their sums exceed the budget")

    operand_steps = list(map(_steps, spec.operands, spec.operand_axes))
    result_steps = list(map(_steps, spec.results, spec.result_axes))

    @functools.lru_cache(maxsize=1024)
    def offsets_at(corner: tuple[int, ...]) -> tuple[Block, list[int], int, list[tuple[int, ...]]]:
        g, i, j, t = corner
        outlets = [
            (target, _moved(steps, corner), -1 if rest < 0 else rest + _moved(steps, (0, i, j, t)))
            for target, steps, rest in zip(targets, result_steps, rests, strict=True)
        ]
        resuming = (any(corner[n] for n in axes) for axes in summed)
        return (
            blocks[kind_at(corner)],
            [_moved(steps, corner) for steps in operand_steps],
            _moved(operand_steps[W], (g, j, i, t)),
            [(*x, resumes) for x, resumes in zip(outlets, resuming, strict=True)],
        )

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        results = addresses[count:]
        clear(results, stream)
        for corner in _corners(sizes, block, work):
            found, moves, back, outlets = offsets_at(corner)
            places = Places(
                [address + move for address, move in zip(addresses, moves, strict=False)],
                addresses[W] + back if work.both_ways else 0,
                [
                    Outlet(results[at] + move, 0 if rest < 0 else scratch + rest, bool(resumes))
                    for at, move, rest, resumes in outlets
                ],
                scratch + used,
                stream,
            )
            for step in found.steps:
                step(places)

    shape = " × ".join(str(block[axis]) for axis in "ij")
    return Plan(run, scratch_bytes, f"kept weights on float64 tensor cores, in blocks of {shape}")
