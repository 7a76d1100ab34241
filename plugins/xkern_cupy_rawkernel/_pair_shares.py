"""Plans `pair_shares.cu`: a matrix of a dot form, whose blocks have equal shares of it."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from typing import NamedTuple

from xkern.plugin import ITEMSIZE, Plan, Spec
from xkern_cupy_rawkernel import _pair_dots, _pair_join, _pair_plan
from xkern_cupy_rawkernel._double_tiles import Tiling
from xkern_cupy_rawkernel._pair_methods import TILE_ROWS, has_double_cores
from xkern_cupy_rawkernel._pair_problem import MOST, Window, lay_out
from xkern_cupy_rawkernel._pair_specs import SIGMA, profile_of
from xkern_cupy_rawkernel._pair_times import CACHED, LAUNCH, Way, count_tiles, moving, overlapping
from xkern_cupy_rawkernel._rounding import ceil_div
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu, Kernel

# The times are fitted to problems with at least so many points on each side, and features.
_FEWEST_POINTS, _FEWEST_FEATURES = 96, 128
# One block adds all the parts of a tile, so `pair_join` is faster for more.
_MOST_SLICES = 12

_TILINGS = {
    Tiling(96, 128, 48, 32, 128, 4, 1): 4.44,
    Tiling(96, 96, 48, 24, 128, 4, 1): 4.42,
    Tiling(128, 64, 32, 32, 128, 4, 1): 4.64,
    Tiling(96, 80, 48, 40, 128, 4, 2): 4.54,
    Tiling(64, 96, 32, 48, 128, 4, 2): 4.34,
    Tiling(64, 48, 16, 24, 256, 3, 1): 4.79,
    Tiling(32, 32, 16, 16, 256, 3, 2): 5.36,
}
"""Each with the picoseconds of a multiprocessor for a feature of a pair."""
# What a multiprocessor loses for each block that it has room for and lacks, in blocks.
_VACANT = 0.4
# Transposed points take so much longer, and so do those that are widened from float32.
_TRANSPOSED, _WIDENED = 1.03, 1.05
# Nanoseconds, for each tile of 128 by 128 on a multiprocessor and once: to write its values, and to
# add a part. A tile among others also takes time to start.
_ENDING, _ADDING, _STARTING = (3650, 250), (410, 700), 1200
# What a call takes beside that: once, and more if it has to allocate scratch.
_FIXED, _ALLOCATING = LAUNCH + 1000, 1000
# Nanoseconds for a byte of a point that is read from L2, if its lines start on sectors or not.
_FETCHED = {True: 0.0131, False: 0.0196}
_SECTOR = 32
# A helper's share is shorter by so many nanoseconds for each of its tiles, and the last slice is
# longer, so that the other parts are there when it ends.
_PIECE, _LEAD = 3000, 1500


class Shares(NamedTuple):
    """`Shares` in `pair_shares.cu`. Lengths count chunks of the features."""

    chunks: int
    whole: int
    """So many tiles have one block each."""
    rest: int
    helpers: int
    head: int
    span: int
    """The first `head` chunks of each of the rest lie end to end, and a helper takes `span`."""
    head_parts: int
    """The most helpers that meet in a tile."""
    slices: int
    length: int
    """Each of the rest then has `slices` blocks. The last of them takes all that is left."""

    @classmethod
    def of(
        cls, chunks: int, whole: int, rest: int, helpers: int, head: int, slices: int, length: int
    ) -> Shares:
        """With up to that many helpers, which are no more than `rest`."""
        if not head:
            return cls(chunks, whole, rest, 0, 0, 1, 0, slices, length)
        span = ceil_div(rest * head, helpers)
        helpers, parts = ceil_div(rest * head, span), 2 if span % head else 1
        return cls(chunks, whole, rest, helpers, head, span, parts, slices, length)

    @property
    def blocks(self) -> int:
        return self.whole + self.helpers + self.slices * self.rest

    @property
    def parts(self) -> int:
        """The most that are left in scratch for a tile."""
        return self.head_parts + self.slices - 1


def ways(spec: Spec, gpu: Gpu) -> Iterator[Way]:
    n, m, d = (spec.sizes[axis] for axis in "ijk")
    if spec.params["form"] != "dot" or spec.params["symmetric"]:
        return
    if not has_double_cores(gpu) or min(n, m) < _FEWEST_POINTS or d < _FEWEST_FEATURES:
        return
    for tiling in _TILINGS:
        for shares in _sharings(spec, gpu, tiling):
            countable = max(n, m, shares.blocks, shares.rest * shares.chunks) <= MOST
            if countable and _scratch_bytes(tiling, shares) <= _pair_join.room(spec, 1):
                choice = spec, gpu, tiling, shares
                yield Way(_time(*choice), functools.partial(plan, *choice))


def _chunk_time(spec: Spec, tiling: Tiling, blocks: float) -> float:
    """With that many blocks on a multiprocessor."""
    return (
        _TILINGS[tiling]
        / 1000
        * tiling.rows
        * tiling.columns
        * _pair_dots.depth_of(spec, tiling)
        * blocks
    )


def _sharings(spec: Spec, gpu: Gpu, tiling: Tiling) -> Iterator[Shares]:
    """Slices of all tiles are at the same features at the same time, and find each other's in L2.

    So only the blocks that are left over become helpers.
    """
    tiles, slots = count_tiles(spec, *tiling[:2]), tiling.blocks * gpu.multiprocessors
    chunks = ceil_div(spec.sizes["k"], _pair_dots.depth_of(spec, tiling))
    if tiles > slots:
        whole = (tiles // slots - 1) * slots
        yield Shares.of(chunks, whole, tiles - whole, slots, chunks, 0, 0)
        return
    most = min(slots // tiles, _MOST_SLICES)
    choices = [(most, 0), (most // 2, 0)] if most > 3 else [(most, 0)]
    if 0 < (spare := slots - most * tiles) < tiles:
        choices.append((most, spare))
    piece, lead = (time / _chunk_time(spec, tiling, tiling.blocks) for time in (_PIECE, _LEAD))
    for slices, helpers in choices:
        even = (chunks - lead + piece) / (slices + helpers / tiles)
        head = max(round(even * helpers / tiles - piece), 0)
        length = round((chunks - head - lead) / slices)
        if length > 0 and head + (slices - 1) * length < chunks and bool(head) == bool(helpers):
            yield Shares.of(chunks, 0, tiles, helpers, head, slices, length)


def _starts_on_sectors(spec: Spec) -> bool:
    lines = (max(z.strides[1:], key=abs) for z in spec.operands[:SIGMA] if z)
    return all(ITEMSIZE[spec.working] * stride % _SECTOR == 0 for stride in lines)


def _read_again(spec: Spec, tiling: Tiling, shares: Shares) -> float:
    """The values that helpers do not find in L2, as they are at different features."""
    n, m, d = (spec.sizes[axis] for axis in "ijk")
    points, tiles = (
        (tiling.rows, ceil_div(m, tiling.columns))
        if n > m
        else (tiling.columns, ceil_div(n, tiling.rows))
    )
    if shares.slices or max(n, m) * d * ITEMSIZE[spec.working] <= CACHED:
        return 0
    return shares.rest * points * d * (1 - 1 / tiles)


def _time(spec: Spec, gpu: Gpu, tiling: Tiling, shares: Shares) -> float:
    g, n, m, d = (spec.sizes[axis] for axis in "gijk")
    together = min(ceil_div(shares.blocks, gpu.multiprocessors), tiling.blocks)
    chunk = _chunk_time(spec, tiling, together + _VACANT * (tiling.blocks - together))
    if _pair_dots.is_transposed(spec):
        chunk *= _TRANSPOSED
    if spec.working == "float32":
        chunk *= _WIDENED
    area = together * tiling.rows * tiling.columns / TILE_ROWS**2
    ending, adding = (each * area + once for each, once in (_ENDING, _ADDING))

    waves = shares.whole // (tiling.blocks * gpu.multiprocessors)
    time = waves * (shares.chunks * chunk + 1.75 * ending) + ending + shares.parts * adding
    if shares.slices:
        last = shares.chunks - shares.head - (shares.slices - 1) * shares.length
        time += max(last, shares.length) * chunk
    else:
        pieces = ceil_div(shares.span, shares.head) + shares.head_parts - 1
        time += shares.span * chunk + pieces * _STARTING

    points = n / ceil_div(n, tiling.rows) + m / ceil_div(m, tiling.columns)
    fetched = (shares.whole + shares.rest) * points * d / gpu.multiprocessors
    size = ITEMSIZE[spec.working]
    fetching = _FETCHED[_starts_on_sectors(spec)] * size * fetched
    memory = moving(size * (g * ((n + m) * d + n * m) + _read_again(spec, tiling, shares)), gpu)
    fixed = _FIXED + _ALLOCATING * bool(shares.parts)
    return fixed + overlapping(time, fetching, memory)


def _scratch_bytes(tiling: Tiling, shares: Shares) -> int:
    """A warp's part has its sums, and 128 bytes for the word that announces them."""
    return shares.rest * shares.parts * (8 * tiling.rows * tiling.columns + 4 * tiling.threads)


def plan(spec: Spec, gpu: Gpu, tiling: Tiling, shares: Shares) -> Plan:
    method = _pair_dots.method(spec, tiling, sliced=False)
    problem = lay_out(spec, method, Window(*(spec.sizes[axis] for axis in "gij")), None).problem
    tile, out = _pair_dots.tile_of(spec, tiling)[0], CTYPE[spec.results[0].dtype]
    entry = f"pair_shares<{profile_of(spec)}, {tile}, {out}, {tiling.blocks}>"
    kernel, sweep = Kernel("pair_shares.cu", entry, since=80), method.sweeps[0]
    token = 1 << 62 | int.from_bytes(os.urandom(8)) >> 2
    launch = _pair_plan.bind_to(
        gpu, problem, kernel, shares.blocks, sweep.threads, shares, token, shared=sweep.shared
    )
    return Plan(
        _pair_plan.running(spec, problem, ([], [], [launch])),
        _scratch_bytes(tiling, shares),
        f"{method.name}, with {shares.rest} tiles among {shares.blocks - shares.whole} blocks",
    )
