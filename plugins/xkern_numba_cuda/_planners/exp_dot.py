"""Chooses a kernel for `exp_dot`, which way round to run it, and how to cut it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xkern.plugin import ITEMSIZE, Layout, Plan, Spec
from xkern_numba_cuda._exp_dot_operands import THREADS, TILE
from xkern_numba_cuda._exp_dot_product import ROWS_PER_BLOCK, factors, product
from xkern_numba_cuda._exp_dot_streams import merge, outer, rows
from xkern_numba_cuda._exp_dot_tiles import CHUNK, tiles
from xkern_numba_cuda._kernel import Kernel, grid, multiprocessors
from xkern_numba_cuda._memory import DTYPE_CODE

_A, _B, _C, _U, _V, _W, _RESULT = range(7)
# What a term costs in `rows`, in terms of `tiles`.
_ROW_TERM_COST = 5
_BLOCKS_PER_MULTIPROCESSOR = 4
_MAX_SEGMENTS = 128
# A matrix product repays its two further launches from this many terms for each multiprocessor.
_LEAST_PRODUCT_TERMS = 1 << 19
_LEAST_PRODUCT_DEPTH = 32
_PRODUCT_SCRATCH = 256 << 20
_ALIGNMENT = 256


class _Operand(NamedTuple):
    position: int
    code: int
    strides: tuple[int, ...]
    itemsize: int = 0


class _Task(NamedTuple):
    """What all panels of a call share."""

    spec: Spec
    working: str
    tiled: bool
    left: list[_Operand]
    right: list[_Operand]
    rest: list[_Operand]
    signs: tuple[int, ...]
    k: int


class _Choice(NamedTuple):
    kernel: Kernel
    name: str
    blocks: int
    """For one segment."""
    least_segment: int
    tuning: tuple[int, int]


def _operand(position: int, layout: Layout | None, flip: bool) -> _Operand:
    if layout is None:
        return _Operand(position, 0, (0, 0, 0))
    g, first, second = layout.strides
    strides = (g, second, first) if flip else (g, first, second)
    return _Operand(position, DTYPE_CODE[layout.dtype], strides, ITEMSIZE[layout.dtype])


def _along_k(side: Sequence[_Operand]) -> bool:
    """Whether a side's elements are closer together along k than from row to row."""
    for operand in side:
        _, row, k = operand.strides
        if row and k:
            return abs(k) < abs(row)
    return True


def _round_up(length: int, unit: int) -> int:
    return -(-length // unit) * unit


def _choose_rows(working: str, slots: int, k: int, along_k: bool, wanted: int) -> _Choice:
    """Teams are wide enough to read k coalesced and to fill the device, if k is long enough."""
    useful = min(THREADS, 1 << max(0, (k - 1).bit_length() - 2))
    team = min(useful, 32) if along_k else 1
    widest = THREADS if along_k else THREADS // min(32, 1 << (slots - 1).bit_length())
    while team < min(useful, widest) and slots * team < wanted * THREADS:
        team *= 2
    tuning = team.bit_length() - 1, along_k
    return _Choice(rows(working), "rows", -(-slots * team // THREADS), 16 * team, tuning)


def plan(spec: Spec) -> Plan:
    layouts = (*spec.operands, *spec.results)
    # A float64 weight or result may be out of float32's range.
    wide = any(layout is not None and layout.dtype == "float64" for layout in layouts)
    working = "float64" if wide else spec.working
    g, i, j, k = (spec.sizes[axis] for axis in "gijk")
    log = spec.params["log"]
    sa, sb, sc = spec.params["signs"]

    tiled = k > 1 and _round_up(i, TILE) * _round_up(j, TILE) < _ROW_TERM_COST * i * j
    # The formula is symmetric in its two sides. Kernels store along j, and `rows` streams along j.
    _, down, across = spec.results[0].strides
    swap = abs(down) < abs(across) if min(i, j) > 1 and (tiled or k == 1) else i > j
    left = [_operand(n, layouts[n], flip=False) for n in (_A, _U)]
    right = [_operand(n, layouts[n], flip=True) for n in (_B, _V)]
    rest = [_operand(n, layouts[n], flip=swap) for n in (_C, _W, _RESULT)]
    if swap:
        left, right, i, j, sa, sb = right, left, j, i, sb, sa

    signs = sa, sb, sc, spec.params["sign"], spec.params["zero_masks"], log
    task = _Task(spec, working, tiled, left, right, rest, signs, k)
    budget = _PRODUCT_SCRATCH if spec.max_memory is None else spec.max_memory
    panel = _panel(task, (g, i, j), budget) if tiled else None
    if panel is None:
        return _plan_part(task, (g, i, j), spec.max_memory, certified=False)

    # Each panel is a problem of its own, on a window of the operands.
    plans, parts = {}, []
    for corner in itertools.product(*map(range, (0, 0, 0), (g, i, j), panel)):
        sizes = tuple(
            min(n, whole - at) for n, whole, at in zip(panel, (g, i, j), corner, strict=True)
        )
        if sizes not in plans:
            plans[sizes] = _plan_part(task, sizes, budget, certified=True)
        windows = [(corner[0], corner[1], 0)] * 2 + [(corner[0], corner[2], 0)] * 2 + [corner] * 3
        offsets = [0] * len(layouts)
        for operand, window in zip((*left, *right, *rest), windows, strict=True):
            steps = sum(map(operator.mul, window, operand.strides))
            offsets[operand.position] = steps * operand.itemsize
        parts.append((plans[sizes].run, offsets))

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        for run_part, offsets in parts:
            run_part(list(map(operator.add, addresses, offsets)), scratch, stream)

    scratch_bytes = max(part.scratch_bytes for part in plans.values())
    panels = f", in {len(parts)} panels" * (len(parts) > 1)
    return Plan(run, scratch_bytes, plans[panel].description + panels)


def _areas(task: _Task, sizes: Sequence[int]) -> list[int]:
    """The bytes of the product's flags, tops and factors."""
    g, down, across = sizes[0], _round_up(sizes[1], TILE), _round_up(sizes[2], TILE)
    tops = g * (down + across) * ITEMSIZE[task.working]
    flags = _round_up(4 * g * down * across // TILE**2, _ALIGNMENT)
    return [flags, tops, tops * _round_up(task.k, CHUNK[task.working])]


def _panel(task: _Task, sizes: tuple[int, ...], budget: int) -> tuple[int, ...] | None:
    """The largest part of (g, i, j) whose product fits; None if that is too small to repay it."""
    processors = multiprocessors(task.spec.device)
    g, i, j = sizes
    while (
        task.k >= _LEAST_PRODUCT_DEPTH and g * i * j * task.k >= _LEAST_PRODUCT_TERMS * processors
    ):
        if 4 * g * -(-i // TILE) * -(-j // TILE) < processors:
            break
        if sum(_areas(task, (g, i, j))) <= budget:
            return g, i, j
        if g > 1:
            g = -(-g // 2)
        elif i > max(j, TILE):
            i = _round_up(-(-i // 2), TILE)
        elif j > TILE:
            j = _round_up(-(-j // 2), TILE)
        else:
            break
    return None


def _plan_part(task: _Task, sizes: Sequence[int], budget: int | None, certified: bool) -> Plan:
    spec, working, tiled, left, right, rest, signs, k = task
    g, i, j = sizes
    wanted = _BLOCKS_PER_MULTIPROCESSOR * multiprocessors(spec.device)
    slots = g * i * -(-j // 4)
    if tiled:
        count = g * -(-i // TILE) * -(-j // TILE)
        tuning = _along_k(left), _along_k(right)
        choice = _Choice(tiles(working), "tiles", count, CHUNK[working], tuning)
    elif k == 1 and spec.params["zero_masks"] and not spec.params["log"]:
        choice = _Choice(outer(working), "outer product", -(-slots // THREADS), 1, (0, 0))
    else:
        choice = _choose_rows(working, slots, k, _along_k(right), wanted)

    *areas, taken = itertools.accumulate(_areas(task, sizes) if certified else [0] * 3, initial=0)
    segment_bytes = 2 * ITEMSIZE[working] * g * i * j
    segments = min(wanted // choice.blocks, _MAX_SEGMENTS)
    if budget is not None:
        segments = min(segments, (budget - taken) // segment_bytes)
    length = _round_up(-(-k // max(segments, 1)), choice.least_segment)
    segments = -(-k // length)

    operands = [*left, *right, *rest]
    template = [value for operand in operands for value in (0, operand.code, *operand.strides)]
    template += [*signs, g, i, j, k, segments, length, *choice.tuning]
    positions = [operand.position for operand in operands]
    steps = [(choice.kernel, grid(choice.blocks * segments))]
    description = f"fused {choice.name} in {working}"
    if certified:
        count = g * (_round_up(i, TILE) + _round_up(j, TILE)) // ROWS_PER_BLOCK
        steps = [(factors(working), count), (product(working), choice.blocks), *steps]
        description = f"certified product, repaired by {description}"
    if segments > 1:
        steps.append((merge(working), grid(g * i * j, THREADS)))
        description += f", k in {segments} segments"
    launches = [(kernel.launcher(spec.device), blocks) for kernel, blocks in steps]

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        values = [*template, scratch + taken, *(scratch + at if certified else 0 for at in areas)]
        values[0:35:5] = [addresses[position] for position in positions]
        for launch, blocks in launches:
            launch(stream, blocks, *values)

    return Plan(run, taken + (segments > 1) * segments * segment_bytes, description)


def kernels() -> Iterator[Kernel]:
    for factory in (tiles, rows, outer, merge, factors, product):
        yield factory("float32")
    yield tiles("float64")
