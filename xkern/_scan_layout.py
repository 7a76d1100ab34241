"""The four scan primitives as one kind of problem, for backends that walk raw memory."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from xkern._contract import Layout, Spec

_NAMES = {
    "scan": ("gate", "x", "initial", "states"),
    "scan_backward": ("gate", "x", "initial", "states", "cotangent", "d_gate", "d_x", "end"),
    "rrnn": ("x", "initial", "epsilon", "states", "end"),
    "rrnn_backward": (
        *("x", "initial", "epsilon", "states", "cotangent", "start"),
        *("d_x", "end", "total"),
    ),
}
_WARP = 32
_NARROWEST = 8


class ScanArray(NamedTuple):
    """Where an array's elements lie, counted in elements from its address."""

    position: int
    """Its place among the addresses that a plan gets."""
    dtype: str
    offset: int
    """Of the step that is taken first."""
    batch: tuple[int, ...]
    """The strides along `ScanProblem.batch`."""
    step: int
    level: int


class ScanTiling(NamedTuple):
    """How blocks of GPU threads share a problem.

    A thread's index is (channel, slot, lane): `lanes` neighbouring threads take neighbouring
    channels, and `slots` of those groups take consecutive runs of steps. A block walks through
    one of `segments` parts of its channels' time, each `segment_steps` long. `slack` is how many
    steps before the first a channel may start, so that its runs are aligned in memory.
    """

    lanes: int
    slots: int
    groups: int
    """The blocks for each segment."""
    segments: int
    segment_steps: int
    slack: int
    scratch_bytes: int
    """For each channel and segment, two float64 for each level and two more."""

    def phases(self, order: int) -> list[tuple[int, int]]:
        """The phase and the blocks of each launch: `order` summaries, the results, and the end."""
        if self.segments == 1:
            return [(order, self.groups)]
        parts = [(phase, self.groups * self.segments) for phase in range(order + 1)]
        return [*parts, (order + 1, self.groups)]

    def describe(self, run: int) -> str:
        text = f"tiles of {self.slots * run} steps, {run} for each thread"
        return text if self.segments == 1 else f"{text}, time in {self.segments} segments"


@dataclass(frozen=True)
class ScanProblem:
    """A spec of `scan`, `rrnn`, `scan_backward` or `rrnn_backward`, with its arrays by name.

    Steps are numbered in the order in which the pass takes them: negative strides stand for
    `reverse`, and for going backward. An array that the call lacks is missing from `arrays`.

    - Of each step: `gate`, `x`, `states`, `cotangent`, `d_gate` and `d_x`. If `packed`, then `x`
      is all of `u`, `d_x` is its gradient, and there is no `gate` or `d_gate`.
    - Of each channel: `initial` and `epsilon`; `start` and `end`, which the pass carries into its
      first step and out of its last; and `total`, the one gradient that is summed over time, which
      is epsilon's if `packed` and otherwise the gate's.
    """

    semiring: str
    order: int
    backward: bool
    packed: bool
    steps: int
    batch: tuple[int, ...]
    """Three lengths. Channels are numbered in C order, and the last axis is closest in memory."""
    arrays: Mapping[str, ScanArray]

    @classmethod
    def of(cls, spec: Spec) -> ScanProblem:
        """The problem that `spec` describes."""
        backward, steps = spec.primitive.endswith("_backward"), spec.sizes["t"]
        names = list(_NAMES[spec.primitive])
        if spec.sizes.get("s") == 1:
            names[names.index("d_gate")] = "total"
        layouts = (*spec.operands, *spec.results)
        written = spec.results[names.index("d_x") - len(spec.operands) if backward else 0]
        # Axes of length 1 go first.
        axes = sorted(range(3), key=lambda at: -(abs(written.strides[at]) or math.inf))
        flipped = spec.params["reverse"] != backward

        def array(position: int, layout: Layout, own: tuple[str, ...]) -> ScanArray:
            strides = dict(zip(own, layout.strides, strict=True))
            step, level = (
                strides.get("t", strides.get("s", 0)),
                strides.get("q", strides.get("k", 0)),
            )
            offset, step = ((steps - 1) * step, -step) if flipped else (0, step)
            batch = tuple(layout.strides[at] for at in axes)
            return ScanArray(position, layout.dtype, offset, batch, step, level)

        described = zip(names, layouts, (*spec.operand_axes, *spec.result_axes), strict=True)
        arrays = {
            name: array(position, layout, own)
            for position, (name, layout, own) in enumerate(described)
            if layout is not None
        }
        if not backward and "initial" in arrays:
            arrays["start"] = arrays["initial"]
        return cls(
            semiring=spec.params["semiring"],
            order=spec.sizes.get("q", 1),
            backward=backward,
            packed="q" in spec.sizes,
            steps=steps,
            batch=tuple(written.shape[at] for at in axes),
            arrays=arrays,
        )

    @property
    def channels(self) -> int:
        return math.prod(self.batch)

    @property
    def written(self) -> ScanArray:
        """The result that has a value at every step."""
        return self.arrays["d_x" if self.backward else "states"]

    @property
    def along_time(self) -> bool:
        """Whether most arrays hold steps closer together than channels."""
        moving = [x for x in self.arrays.values() if x.step and x.batch[-1]]
        votes = sum(1 if abs(x.step) < abs(x.batch[-1]) else -1 for x in moving)
        return self.channels == 1 or votes > 0 or (votes == 0 and self._written_along_time())

    def _written_along_time(self) -> bool:
        return 0 < abs(self.written.step) < abs(self.written.batch[-1])

    def tiling(
        self, threads: int, run: int, blocks: int, budget: int | None, whole_blocks: bool = False
    ) -> ScanTiling:
        """For a GPU that `blocks` blocks of `threads` fill, each thread taking `run` steps at once.

        Segments cost one more reading of the inputs for each level, so they are a last resort.
        `whole_blocks` is for kernels with arithmetic to spare: a channel that lies along time then
        gets a block if it fills its tiles, which keeps the device's accesses closer together.
        """
        written, channels = self.written, self.channels
        ragged = any(x % run for x in (*written.batch, written.offset + (written.step < 0)))
        vectors = abs(written.step) == 1 and self.steps >= 4 * run
        slack = run - 1 if ragged and vectors else 0
        length = self.steps + slack
        useful = _power_of_two(-(-length // run))
        lanes = 1 if self.along_time else min(_WARP, _power_of_two(channels))
        # A channel that lies along time gets a warp, which needs no barrier.
        slots = min(useful, _WARP if self.along_time else 1)
        tile = threads * run
        if whole_blocks and self.along_time and length > tile and 16 * (-length % tile) <= length:
            slots = threads
        while slots < min(useful, threads // lanes) and channels * slots < blocks * threads:
            slots *= 2
        # Narrower rows of channels are worth it if they spare the segments.
        if lanes == _WARP and blocks * _NARROWEST // 3 <= channels:
            while lanes > _NARROWEST and slots < useful and 3 * channels < 2 * blocks * lanes:
                lanes, slots = lanes // 2, slots * 2
        groups = -(-channels * slots // threads)
        tiles = -(-length // (slots * run))
        segment_bytes = 16 * (self.order + 1) * channels
        # A block folds the summaries of earlier segments with `slots` threads for each channel.
        segments = min(blocks // groups, tiles, _WARP * slots)
        if budget is not None:
            segments = min(segments, budget // segment_bytes)
        if segments <= 2 * (self.order + 1) or tiles < 8 * (self.order + 1):
            return ScanTiling(lanes, slots, groups, 1, length, slack, 0)
        each = -(-tiles // segments) * slots * run
        segments = -(-length // each)
        return ScanTiling(lanes, slots, groups, segments, each, slack, segments * segment_bytes)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
