"""Runs tiles on one device: uploads operands, dispatches, joins partial results and downloads."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch

from xkern._call import Call, Primitive
from xkern._dispatch import execute
from xkern._interop.torch_arrays import LIBRARY as TORCH
from xkern._options import Options
from xkern._streaming.pipeline import HostArray, Pipeline
from xkern._streaming.tiling import Tile, Tiling
from xkern._tiler import Window, cut, merge_pairwise, windows

Tensors = Sequence[torch.Tensor]


class Job(NamedTuple):
    """A streamed call's tile, and the options under which each one runs."""

    primitive: Primitive
    tiling: Tiling
    tile: Tile
    options: Options

    @property
    def steps(self) -> int:
        return self.tiling.steps(self.tile)

    def call(self, sizes: Tile, with_state: bool = False) -> Call:
        spec, state = self.tiling.spec, self.tiling.cuts.state
        operands = tuple(
            axes if layout or (with_state and at == state) else None
            for at, (layout, axes) in enumerate(zip(spec.operands, spec.operand_axes, strict=True))
        )
        dtypes = self.tiling.partial_dtypes(self.tile)
        lengths = tuple(sizes.items())
        return Call(
            self.primitive, operands, spec.result_axes, dtypes, spec.working, spec.params, lengths
        )


class Worker:
    """Keeps at most two tiles on its device, so that one arrives while the other is computed."""

    def __init__(
        self,
        job: Job,
        lane: Pipeline,
        arrays: Sequence[HostArray | None],
        tick: Callable[[], None],
    ) -> None:
        self._job, self._lane, self._tick = job, lane, tick
        self._spec, self._cuts = job.tiling.spec, job.tiling.cuts
        count = len(self._spec.operands)
        self._operands, self._results = arrays[:count], [x for x in arrays[count:] if x]
        self._computing: collections.deque[
            tuple[torch.cuda.Event | None, dict[Hashable, torch.Tensor]]
        ] = collections.deque()
        self._leaving: collections.deque[list[Future[None]]] = collections.deque()

    def run(self, outers: Iterable[Window]) -> None:
        for outer in outers:
            if self._cuts.resumes and self._job.steps > 1:
                self._resume(outer)
            elif self._cuts.state is None:
                self._reduce(outer)
            else:
                self._carry(outer)
        self._await_downloads(0)

    def release(self) -> None:
        """Let go of the tiles, once the pipeline has stopped."""
        self._computing.clear()

    def _reduce(self, outer: Window) -> None:
        row, column = (
            (outer[a].start for a in self._cuts.mirrored) if self._cuts.mirrored else (0, 0)
        )
        if row > column:
            self._tick()
            return
        inners = windows(self._spec, self._job.tile, "reduced")
        parts = (self._compute({**outer, **inner}, None, row != column) for inner in inners)
        self._store(merge_pairwise(self._join, parts), outer, row != column)

    def _join(self, first: Tensors, second: Tensors) -> Tensors:
        join, options = self._cuts.join, self._job.options
        assert join is not None
        return [join(TORCH, x, y, options) for x, y in zip(first, second, strict=True)]

    def _carry(self, outer: Window) -> None:
        spec, reverse = self._spec, self._cuts.reverse
        (time,) = (at for at, a in enumerate(spec.result_axes[0]) if spec.roles[a] == "carried")
        inners = list(windows(spec, self._job.tile, "carried"))
        state = None
        for inner in reversed(inners) if reverse else inners:
            results = self._compute({**outer, **inner}, state, False)
            state = results[0].select(time, 0 if reverse else -1).clone()
            self._store(results, {**outer, **inner}, False)
            del results

    def _resume(self, outer: Window) -> None:
        role = self._spec.roles[self._spec.operand_axes[0][-1]]
        state = None
        for inner in windows(self._spec, self._job.tile, role):
            (result,) = self._compute({**outer, **inner}, state, False)
            if role == "carried":
                self._store([result[..., int(state is not None) :]], {**outer, **inner}, False)
                result = result[..., -1].clone()
            state = result
        if role == "reduced" and state is not None:
            self._store([state], outer, False)

    def _compute(self, window: Window, state: torch.Tensor | None, off_diagonal: bool) -> Tensors:
        self._tick()
        spec, computing = self._spec, self._computing
        if len(computing) > 1:
            if done := computing[0][0]:
                done.synchronize()
            computing.popleft()
        sizes = {a: len(range(n)[window.get(a, slice(None))]) for a, n in spec.sizes.items()}
        operands = self._upload(window, sizes)
        if state is not None and self._cuts.state is not None:
            operands[self._cuts.state] = state
        elif state is not None:
            operands[0] = _after(state, operands[0])
            sizes[spec.operand_axes[0][-1]] += 1
        self._await_downloads(1)
        call = self._job.call(sizes, state is not None)
        later = any(part.start and spec.roles[a] == "reduced" for a, part in window.items())
        call = call._replace(params=self._cuts.params(call.params, later, off_diagonal))
        like = next(x for x in operands if x is not None)
        results = execute(TORCH, like, call, operands, self._job.options)
        computing[-1] = (self._lane.mark(), computing[-1][1])
        return results

    def _upload(self, window: Window, sizes: Tile) -> list[torch.Tensor | None]:
        """The operands of a tile. What the last tile had too, or this one has twice, moves once."""
        spec = self._spec
        before = self._computing[-1][1] if self._computing else {}
        sent: dict[Hashable, torch.Tensor] = {}
        self._computing.append((None, sent))
        tensors: list[torch.Tensor | None] = []
        for x, layout, axes in zip(self._operands, spec.operands, spec.operand_axes, strict=True):
            if x is None or layout is None:
                tensors.append(None)
                continue
            part = HostArray(cut(x.values, axes, window), x.dtype)
            key = (part.values.ctypes.data, part.values.shape, part.values.strides, x.dtype)
            if key in before:
                sent[key] = before[key]
            elif key not in sent:
                sent[key] = self._lane.upload(part, self._job.tiling.sent_dtype(layout))
            tensors.append(sent[key].expand([sizes[axis] for axis in axes]))
        return tensors

    def _store(self, results: Tensors, window: Window, mirror: bool) -> None:
        leaving = []
        for x, whole, axes in zip(results, self._results, self._spec.result_axes, strict=True):
            part = HostArray(cut(whole.values, axes, window), whole.dtype)
            leaving.append(self._lane.download(x, part))
            if mirror and self._cuts.mirrored:
                swapped = whole.values.swapaxes(*map(axes.index, self._cuts.mirrored))
                part = HostArray(cut(swapped, axes, window), whole.dtype)
                leaving.append(self._lane.download(x, part))
        self._leaving.append(leaving)

    def _await_downloads(self, allowed: int) -> None:
        while len(self._leaving) > allowed:
            for future in self._leaving.popleft():
                future.result()


def _after(state: torch.Tensor, x: torch.Tensor | None) -> torch.Tensor:
    """`state` and then `x` along the last axis, in the type of `state`."""
    assert x is not None
    joined = state.new_empty((*state.shape, x.shape[-1] + 1))
    joined[..., 0].copy_(state)
    joined[..., 1:].copy_(x)
    return joined
