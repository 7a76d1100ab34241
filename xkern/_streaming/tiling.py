"""Chooses tiles that fit a device while moving as few bytes as they can."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from xkern._call import Cuts
from xkern._contract import Layout, Spec
from xkern._dtypes import ITEMSIZE
from xkern._streaming.pipeline import allocation
from xkern._tiler import tile_count

Tile = Mapping[str, int]


class Tiling:
    """What the tiles of one spec cost."""

    def __init__(self, spec: Spec, cuts: Cuts) -> None:
        self.spec, self.cuts = spec, cuts
        pairs = zip(spec.operands, spec.operand_axes, strict=True)
        self._operands = [(layout, _varying(layout, axes)) for layout, axes in pairs if layout]
        self._results = list(zip(spec.results, spec.result_axes, strict=True))
        roles = {"reduced"} if cuts.join else set()
        roles |= set() if cuts.state is None else {"carried"}
        roles |= {"reduced", "carried"} if cuts.resumes else set()
        shared = [a for a in spec.roles if all(a in axes for axes in spec.result_axes)]
        free = [a for a, r in spec.roles.items() if r in roles or (r == "parallel" and a in shared)]
        # Axes that are cut together.
        self._groups: list[tuple[str, ...]] = [(a,) for a in free if a not in (cuts.mirrored or ())]
        self._groups += [cuts.mirrored] if cuts.mirrored else []

    def sent_dtype(self, layout: Layout) -> str:
        """The type in which an operand crosses the bus: its own, unless it is wider than needed."""
        narrowed = self.spec._origin[1].compute_dtype == "float32"
        return "float32" if narrowed and layout.dtype == "float64" else layout.dtype

    def steps(self, tile: Tile) -> int:
        """The tiles that make up one window of the parallel axes."""
        return tile_count(self.spec, tile, "reduced") * tile_count(self.spec, tile, "carried")

    def partial_dtypes(self, tile: Tile) -> tuple[str, ...]:
        """The types of a tile's results on the device."""
        spec = self.spec
        if self.steps(tile) > 1:
            return (self.cuts.partial or spec.working,) * len(spec.results)
        return tuple(result.dtype for result in spec.results)

    def held_bytes(self, tile: Tile) -> int:
        """The most that is on the device at once, besides the scratch of a tile's backend."""
        # The next tile's operands arrive while one is computed.
        total = sum(
            allocation(_size(tile, axes), self.sent_dtype(layout)) * (1 + self._is_cut(tile, axes))
            for layout, axes in self._operands
        )
        if self.cuts.resumes and self.steps(tile) > 1:
            # The operand and the result are each a step longer, beside two such steps.
            (axes,), (dtype,) = self.spec.operand_axes, self.partial_dtypes(tile)
            step = _size(tile, axes[:-1])
            total += allocation(_size(tile, axes) + step, dtype) + 4 * allocation(step, dtype)
        pending = (tile_count(self.spec, tile, "reduced") - 1).bit_length()
        # A join holds its result, and may stack its two parts.
        pending += 3 * bool(pending)
        for (_, axes), dtype in zip(self._results, self.partial_dtypes(tile), strict=True):
            # A result, the copy that the host's layout needs, and those of the tile before.
            copies = (2 + bool(self.cuts.mirrored)) * (1 + self._is_cut(tile, axes))
            total += allocation(_size(tile, axes), dtype) * (copies + pending)
        return total

    def moved_bytes(self, tile: Tile) -> int:
        """What crosses the bus. An operand's tile stays while the inner loops do not change it."""
        spec = self.spec
        loops = [a for role in ("parallel", "reduced", "carried") for a in self._cut(tile, role)]
        total = sum(math.prod(result.shape) * ITEMSIZE[result.dtype] for result in spec.results)
        for layout, axes in self._operands:
            last = max((at for at, axis in enumerate(loops) if axis in axes), default=0)
            repeats = math.prod(-(-spec.sizes[a] // tile[a]) for a in loops[:last] if a not in axes)
            total += _size(spec.sizes, axes) * ITEMSIZE[self.sent_dtype(layout)] * repeats
        return total

    def shrinking(self) -> Iterator[Tile]:
        """Ever smaller tiles, from the whole call on. The sequence does not depend on a budget."""
        tile: Tile = dict(self.spec.sizes)
        while True:
            yield tile
            halves = [
                {**tile, **{axis: -(-tile[axis] // 2) for axis in group}}
                for group in self._groups
                if tile[group[0]] > 1
            ]
            if not halves:
                return
            tile = min(halves, key=self._badness)

    def _badness(self, tile: Tile) -> float:
        """Memory counts most, then traffic, and then short runs, which are slow to stage."""
        arrays = [*zip(self.spec.operands, self.spec.operand_axes, strict=True), *self._results]
        volume = scattered = 1.0
        for layout, axes in arrays:
            if layout:
                size = _size(tile, _varying(layout, axes)) * ITEMSIZE[layout.dtype]
                volume += size
                scattered += size * (1 + 1024 / self._run_bytes(tile, layout, axes))
        splits = self.steps(tile)
        return volume * math.sqrt(self.moved_bytes(tile) * scattered / volume) * splits**0.05

    def _run_bytes(self, tile: Tile, layout: Layout, axes: tuple[str, ...]) -> int:
        run = ITEMSIZE[layout.dtype]
        for _, axis in sorted((abs(s), a) for s, a in zip(layout.strides, axes, strict=True) if s):
            run *= max(tile[axis], 1)
            if tile[axis] < self.spec.sizes[axis]:
                break
        return run

    def _cut(self, tile: Tile, role: str) -> list[str]:
        return [a for a, n in self.spec.sizes.items() if self.spec.roles[a] == role and tile[a] < n]

    def _is_cut(self, tile: Tile, axes: tuple[str, ...]) -> bool:
        return any(tile[axis] < self.spec.sizes[axis] for axis in axes)


def _varying(layout: Layout, axes: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(axis for axis, stride in zip(axes, layout.strides, strict=True) if stride)


def _size(tile: Tile, axes: tuple[str, ...]) -> int:
    return math.prod(tile[axis] for axis in axes)
