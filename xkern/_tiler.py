"""Cuts a primitive into tiles that fit a budget, by the roles of its axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from xkern._contract import Array, ArrayPlan, Decline, Spec, TileKernel
from xkern._progress import with_progress

_DEFAULT_HOST_BUDGET = 32 << 20
_DEFAULT_DEVICE_BUDGET = 512 << 20
# A partial result holds at most two float64 values for each output.
_PARTIAL_BYTES = 16

Window = Mapping[str, slice]


def tiled_plan(spec: Spec, kernel: TileKernel) -> ArrayPlan | Decline:
    """A plan that runs `kernel` over tiles of the parallel and reduced axes, within the budget.

    Partial results merge pairwise in a fixed order, so rounding grows with the logarithm of the
    number of tiles. Reduced axes stay whole if the kernel has no `merge`.
    """
    default = _DEFAULT_HOST_BUDGET if spec.device.kind == "cpu" else _DEFAULT_DEVICE_BUDGET
    budget = default if spec.max_memory is None else spec.max_memory
    tile = _choose_tile(spec, kernel, budget)
    needed = _peak_bytes(spec, kernel, tile)
    if spec.max_memory is not None and needed > budget:
        return Decline(f"its smallest tile needs {needed} bytes", min_memory=needed)

    def run(operands: Sequence[Array | None], results: Sequence[Array] | None) -> Sequence[Array]:
        def part(window: Window) -> Any:
            pairs = zip(operands, spec.operand_axes, strict=True)
            return kernel.compute([None if x is None else cut(x, a, window) for x, a in pairs])

        pieces = []
        outers = windows(spec, tile, "parallel")
        count = tile_count(spec, tile, "parallel")
        for outer in with_progress(outers, count, spec.primitive, spec.progress):
            parts = (part({**outer, **inner}) for inner in windows(spec, tile, "reduced"))
            values = kernel.finish(merge_pairwise(kernel.merge, parts))
            if results is None:
                pieces.append(values)
                continue
            for result, axes, value in zip(results, spec.result_axes, values, strict=True):
                result[(*(outer.get(axis, slice(None)) for axis in axes), ...)] = value
        return _concatenate(spec, tile, pieces) if results is None else results

    tiles = tile_count(spec, tile, "parallel") * tile_count(spec, tile, "reduced")
    shape = " × ".join(f"{axis}={length}" for axis, length in tile.items())
    return ArrayPlan(run, needed, f"{tiles} tile{'s' * (tiles != 1)} of {shape}")


def _choose_tile(spec: Spec, kernel: TileKernel, budget: int) -> dict[str, int]:
    """Halve the longest axis until a tile fits; if none does, the tile that needs least."""
    roles = ("parallel", "reduced") if kernel.merge else ("parallel",)
    axes = [axis for axis, role in spec.roles.items() if role in roles]
    tile = dict(spec.sizes)
    tried = []
    while (needed := _peak_bytes(spec, kernel, tile)) > budget:
        tried.append((needed, dict(tile)))
        longest = max(axes, key=tile.__getitem__, default=None)
        if longest is None or tile[longest] == 1:
            return min(tried, key=lambda pair: pair[0])[1]
        tile[longest] = -(-tile[longest] // 2)
    return tile


def _peak_bytes(spec: Spec, kernel: TileKernel, tile: Mapping[str, int]) -> int:
    pending = (tile_count(spec, tile, "reduced") - 1).bit_length()
    outputs = sum(math.prod(tile[axis] for axis in axes) for axes in spec.result_axes)
    return kernel.tile_bytes(tile) + pending * outputs * _PARTIAL_BYTES


def _starts(spec: Spec, tile: Mapping[str, int], role: str) -> dict[str, range]:
    return {a: range(0, n, tile[a]) for a, n in spec.sizes.items() if spec.roles[a] == role}


def tile_count(spec: Spec, tile: Mapping[str, int], role: str) -> int:
    return math.prod(map(len, _starts(spec, tile, role).values()))


def windows(spec: Spec, tile: Mapping[str, int], role: str) -> Iterable[Window]:
    starts = _starts(spec, tile, role)
    for corner in itertools.product(*starts.values()):
        yield {
            axis: slice(start, min(start + tile[axis], spec.sizes[axis]))
            for axis, start in zip(starts, corner, strict=True)
        }


def cut(x: Array, axes: tuple[str, ...], window: Window) -> Array:
    index = [
        window[axis] if length != 1 and axis in window else slice(None)
        for axis, length in zip(axes, x.shape, strict=True)
    ]
    return x[(*index, ...)]


def merge_pairwise(merge: Callable[[Any, Any], Any] | None, parts: Iterable[Any]) -> Any:
    stack: list[Any] = []
    for done, part in enumerate(parts):
        while done & 1:
            assert merge is not None
            part = merge(stack.pop(), part)
            done >>= 1
        stack.append(part)
    total = stack.pop()
    while stack:
        assert merge is not None
        total = merge(stack.pop(), total)
    return total


def _concatenate(
    spec: Spec, tile: Mapping[str, int], pieces: list[Sequence[Array]]
) -> Sequence[Array]:
    """Join result tiles, given in C order of the parallel axes."""
    from array_api_compat import array_namespace

    xp = array_namespace(pieces[0][0])
    joined = []
    for position, axes in enumerate(spec.result_axes):
        tiles = [piece[position] for piece in pieces]
        for axis, starts in reversed(_starts(spec, tile, "parallel").items()):
            groups = [tiles[at : at + len(starts)] for at in range(0, len(tiles), len(starts))]
            tiles = [
                xp.concat(group, axis=axes.index(axis))
                if len(group) > 1 and axis in axes
                else group[0]
                for group in groups
            ]
        joined.append(tiles[0])
    return joined
