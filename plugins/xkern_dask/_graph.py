"""Builds the graph of one call: a task for each block, trees over sums, and chains along time."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import dask.array
import numpy as np
from dask.array.utils import meta_from_array
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, List, Task, TaskRef

from xkern.plugin import BlockCall

# Partial results that one task joins.
_FAN_IN = 8

Position = Mapping[Hashable, int]
"""The number of a block along each of some labels."""


def build(call: BlockCall, operands: Sequence[Any]) -> list[Any]:
    return _Graph(call, operands).results()


class _Graph:
    def __init__(self, call: BlockCall, operands: Sequence[Any]) -> None:
        self.call = call
        self.edges = _edges(call, operands)
        self.operands = [
            x if x is None else x.rechunk(self.chunks(labels, x.shape))
            for x, labels in zip(operands, call.operands, strict=True)
        ]
        self.token = uuid.uuid4().hex
        self.tasks: dict[Any, Any] = {}
        # The call travels to each worker once, rather than inside every task.
        self.shared = self.add("call", DataNode(None, call))

    def chunks(self, labels: Any, shape: Sequence[int]) -> tuple[tuple[int, ...], ...]:
        return tuple(
            tuple(np.diff(self.edges[label]).tolist()) if length != 1 else (1,)
            for label, length in zip(labels, shape, strict=True)
        )

    def positions(self, *roles: str) -> Iterator[Position]:
        labels = [label for label, role in self.call.roles.items() if role in roles]
        for numbers in itertools.product(*(range(len(self.edges[x]) - 1) for x in labels)):
            yield dict(zip(labels, numbers, strict=True))

    def add(self, kind: str, task: Any) -> TaskRef:
        task.key = (f"{self.call.primitive}-{kind}-{self.token}", len(self.tasks))
        self.tasks[task.key] = task
        return TaskRef(task.key)

    def apply(self, method: str, *arguments: Any) -> TaskRef:
        return self.add(method, Task(None, _apply, self.shared, method, *arguments))

    def block(self, at: Position, state: TaskRef | None = None) -> TaskRef:
        blocks = [
            x if x is None else TaskRef((x.name, *_index(at, labels or (), x.numblocks)))
            for x, labels in zip(self.operands, self.call.operands, strict=True)
        ]
        starts = {label: self.edges[label][number] for label, number in at.items()}
        sizes = {
            label: self.edges[label][number + 1] - starts[label] for label, number in at.items()
        }
        return self.apply("compute", List(*blocks), starts, sizes, state)

    def partials(self, outer: Position) -> Iterator[tuple[Position, TaskRef]]:
        """The results at `outer`: one sum, or those of each block in time."""
        if "carried" in self.call.roles.values():
            steps = list(self.positions("carried", "reduced"))
            last = None
            for step in reversed(steps) if self.call.reverse else steps:
                at = {**outer, **step}
                last = self.block(at, last and self.apply("state", last))
                yield at, last
            return
        parts = [self.block({**outer, **inner}) for inner in self.positions("reduced")]
        while len(parts) > 1:
            groups = [parts[at : at + _FAN_IN] for at in range(0, len(parts), _FAN_IN)]
            parts = [self.apply("join", List(*x)) if len(x) > 1 else x[0] for x in groups]
        yield outer, parts[0]

    def results(self) -> list[Any]:
        call = self.call
        names = [f"{call.primitive}-{at}-{self.token}" for at in range(len(call.results))]
        layers: list[dict[Any, Any]] = [{} for _ in names]
        for outer in self.positions("parallel", "whole"):
            row, column = (outer[x] for x in call.mirrored) if call.mirrored else (0, 0)
            for at, partials in self.partials(outer) if row <= column else ():
                for number, labels in enumerate(call.results):
                    key = (names[number], *(at[label] for label in labels))
                    # Of a result without the carried label, the last block's task remains.
                    layers[number][key] = Task(key, _apply, self.shared, "finish", partials, number)
                    if call.mirrored and row < column:
                        one, other = map(labels.index, call.mirrored)
                        swapped = list(key)
                        swapped[one + 1], swapped[other + 1] = key[other + 1], key[one + 1]
                        twin = tuple(swapped)
                        layers[number][twin] = Task(twin, np.swapaxes, TaskRef(key), one, other)
        present = [x for x in self.operands if x is not None]
        work = f"{call.primitive}-blocks-{self.token}"
        graph = HighLevelGraph.from_collections(work, self.tasks, dependencies=present)
        arrays = []
        for name, layer, labels, dtype in zip(
            names, layers, call.results, call.result_dtypes, strict=True
        ):
            whole = HighLevelGraph(
                {**graph.layers, name: layer}, {**graph.dependencies, name: {work}}
            )
            meta = meta_from_array(present[0], len(labels), np.dtype(dtype))
            chunks = self.chunks(labels, [call.sizes[label] for label in labels])
            arrays.append(dask.array.Array(whole, name, chunks, meta=meta))
        return arrays


def _apply(call: BlockCall, method: str, *arguments: Any) -> Any:
    return getattr(call, method)(*arguments)


def _index(at: Position, labels: Sequence[Hashable], counts: Sequence[int]) -> list[int]:
    return [at[label] if count > 1 else 0 for label, count in zip(labels, counts, strict=True)]


def _edges(call: BlockCall, operands: Sequence[Any]) -> dict[Hashable, list[int]]:
    """Where each label is cut: wherever an operand is, so that no chunk has to grow."""
    cuts: dict[Hashable, set[int]] = {label: set() for label in call.sizes}
    for x, labels in zip(operands, call.operands, strict=True):
        for label, chunks in zip(labels or (), () if x is None else x.chunks, strict=True):
            if call.roles[label] != "whole" and sum(chunks) == call.sizes[label]:
                cuts[label].update(itertools.accumulate(chunks))
    if call.mirrored:
        one, other = call.mirrored
        cuts[one] = cuts[other] = cuts[one] | cuts[other]
    return {
        label: [0, *sorted(cuts[label] - {0, length}), length]
        for label, length in call.sizes.items()
    }
