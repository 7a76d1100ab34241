"""Chooses a kernel for `exp_dot`, which way round to run it, and how to cut k."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xkern.plugin import ITEMSIZE, Layout, Plan, Spec
from xkern_numba_cuda._exp_dot_operands import THREADS
from xkern_numba_cuda._exp_dot_streams import merge, outer, rows
from xkern_numba_cuda._exp_dot_tiles import CHUNK, TILE, tiles
from xkern_numba_cuda._kernel import Kernel, grid, multiprocessors
from xkern_numba_cuda._memory import DTYPE_CODE

_A, _B, _C, _U, _V, _W, _RESULT = range(7)
# What a term costs in `rows`, in terms of `tiles`.
_ROW_TERM_COST = 5
_BLOCKS_PER_MULTIPROCESSOR = 4
_MAX_SEGMENTS = 128


class _Operand(NamedTuple):
    position: int
    code: int
    strides: tuple[int, ...]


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
    return _Operand(position, DTYPE_CODE[layout.dtype], strides)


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

    wanted = _BLOCKS_PER_MULTIPROCESSOR * multiprocessors(spec.device)
    slots = g * i * -(-j // 4)
    if tiled:
        count = g * -(-i // TILE) * -(-j // TILE)
        tuning = _along_k(left), _along_k(right)
        choice = _Choice(tiles(working), "tiles", count, CHUNK[working], tuning)
    elif k == 1 and not log:
        choice = _Choice(outer(working), "outer product", -(-slots // THREADS), 1, (0, 0))
    else:
        choice = _choose_rows(working, slots, k, _along_k(right), wanted)

    segment_bytes = 2 * ITEMSIZE[working] * g * i * j
    segments = min(wanted // choice.blocks, _MAX_SEGMENTS)
    if spec.max_memory is not None:
        segments = min(segments, spec.max_memory // segment_bytes)
    length = _round_up(-(-k // max(segments, 1)), choice.least_segment)
    segments = -(-k // length)

    operands = [*left, *right, *rest]
    template = [value for operand in operands for value in (0, operand.code, *operand.strides)]
    template += [sa, sb, sc, spec.params["sign"], log, g, i, j, k, segments, length, *choice.tuning]
    positions = [operand.position for operand in operands]
    launches = [(choice.kernel.launcher(spec.device), grid(choice.blocks * segments))]
    if segments > 1:
        launches.append((merge(working).launcher(spec.device), grid(g * i * j, THREADS)))

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        values = [*template, scratch]
        values[0:35:5] = [addresses[position] for position in positions]
        for launch, blocks in launches:
            launch(stream, blocks, *values)

    description = f"fused {choice.name} in {working}"
    if segments == 1:
        return Plan(run, 0, description)
    return Plan(run, segments * segment_bytes, f"{description}, k in {segments} segments")


def kernels() -> Iterator[Kernel]:
    for factory in (tiles, rows, outer, merge):
        yield factory("float32")
    yield tiles("float64")
