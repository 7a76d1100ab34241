"""Hands a call on lazy arrays to a graph builder, and runs the blocks that it cuts."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from xkern._call import Call, Labels
from xkern._contract import Array, Role
from xkern._dispatch import run
from xkern._errors import BackendError
from xkern._explain import Explained, Explanation
from xkern._interop import library_of
from xkern._interop.library import Library
from xkern._options import Options
from xkern._registry import load_planner, registry
from xkern._routing import check_backend
from xkern._tiler import merge_pairwise


def defer(
    library: Library, call: Call, operands: Sequence[Array | None], options: Options
) -> Sequence[Array]:
    """Lazy results. Another backend's name, like every other option, applies to each block."""
    check_backend(options)
    backends = registry().backends.values()
    builders = [b for b in backends if b.graph_builder and library.name in (b.namespaces or ())]
    if not builders:
        raise BackendError(f"no backend builds graphs of {library.title} arrays; reinstall xkern")
    backend = next((b for b in builders if b.name == options.backend), builders[0])
    if options.explain:
        device = library.device(next(x for x in operands if x is not None))
        plan = "a lazy graph with one call for each block"
        raise Explained(Explanation(backend.name, call.primitive.name, device, plan))
    named = None if options.backend == backend.name else options.backend
    # The scheduler runs blocks side by side, so each gets one thread unless more are asked for.
    inner = options._replace(backend=named, threads=options.threads or 1, progress=False)
    sizes = call.label_sizes(x if x is None else x.shape for x in operands)
    assert backend.graph_builder is not None
    return load_planner(backend.graph_builder)(Blocks(call, sizes, inner), operands)


class Blocks:
    """The core's `BlockCall`."""

    def __init__(self, call: Call, sizes: Mapping[Any, int], options: Options) -> None:
        self._call, self._options = call, options
        self._cuts = call.primitive.cuts(call.params)
        self.primitive, self.sizes = call.primitive.name, sizes
        self.operands, self.results = call.operands, call.results
        self.result_dtypes = call.result_dtypes
        self.roles = {label: self._role(label) for label in sizes}
        self.reverse, self.mirrored = self._cuts.reverse, self._cuts.mirrored

    def _role(self, label: Any) -> Role:
        kept = [label in labels for labels in self.results]
        role = self._call.primitive.roles.get(label, "parallel" if any(kept) else "reduced")
        if self._cuts.resumes and role in ("reduced", "carried"):
            return "carried"
        cut = {
            "parallel": all(kept),
            "reduced": self._cuts.join is not None,
            "carried": self._cuts.state is not None or self._cuts.final is not None,
        }
        return role if cut.get(role) else "whole"

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        return _revive, (cloudpickle.dumps((self._call, self.sizes, self._options)),)

    def compute(
        self,
        blocks: Sequence[Array | None],
        starts: Mapping[Hashable, int],
        sizes: Mapping[Hashable, int],
        state: Array | None,
    ) -> Sequence[Array]:
        call, cuts = self._call, self._cuts
        operands = [np.asarray(x) if isinstance(x, np.ndarray | np.generic) else x for x in blocks]
        labels = list(call.operands)
        if state is not None and cuts.resumes:
            operands[0] = _after(state, operands[0], self._time(call.operands[0]))
        elif state is not None:
            result, operand = self._handover()
            operands[operand] = state
            labels[operand] = tuple(x for x in call.results[result] if self.roles[x] != "carried")
        split = {self.roles[x] for x, length in sizes.items() if length < self.sizes[x]}
        dtypes = call.result_dtypes
        if split & {"reduced", "carried"}:
            dtypes = (cuts.partial or call.working,) * len(dtypes)
        later = any(start and self.roles[x] == "reduced" for x, start in starts.items())
        resumed = cuts.resumes and state is not None
        apart = len({starts[x] for x in self.mirrored or ()}) > 1
        call = call._replace(
            operands=tuple(labels),
            result_dtypes=dtypes,
            params=cuts.params(call.params, later or resumed, apart),
            sizes=tuple((x, sizes[x]) for x, _ in call.sizes),
        )
        results = run(call, operands, self._options)
        if resumed and (time := self._time(call.results[0])) is not None:
            return [results[0][(*[slice(None)] * time, slice(1, None))]]
        return results

    def state(self, partials: Sequence[Array]) -> Array:
        result, last = self._handover()[0], 0 if self.reverse else -1
        index = [last if self.roles[x] == "carried" else slice(None) for x in self.results[result]]
        return partials[result][(*index, ...)].copy()

    def _handover(self) -> tuple[int, int]:
        """The result that holds the state, and the operand that takes it."""
        return self._cuts.final or (0, self._cuts.state or 0)

    def _time(self, labels: Labels | None) -> int | None:
        return next((at for at, x in enumerate(labels or ()) if self.roles[x] == "carried"), None)

    def join(self, parts: Sequence[Sequence[Array]]) -> Sequence[Array]:
        join = self._cuts.join
        assert join is not None

        def merge(first: Array, second: Array) -> Array:
            return join(library_of(first), first, second, self._options)

        with np.errstate(all="ignore"):
            return [merge_pairwise(merge, results) for results in zip(*parts, strict=True)]

    def finish(self, partials: Sequence[Array], position: int) -> Array:
        library = library_of(partials[position])
        dtype = library.native_dtype(self.result_dtypes[position])
        with np.errstate(all="ignore"):
            return library.xp.astype(library.xp.asarray(partials[position]), dtype, copy=False)


def _after(state: Array, x: Array, axis: int | None) -> Array:
    """`state` and then `x` along `axis`, in the type of `state`."""
    assert axis is not None
    xp = library_of(x).xp
    first = xp.reshape(state, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    with np.errstate(all="ignore"):
        return xp.concat([first, xp.astype(x, state.dtype, copy=False)], axis=axis)


@functools.lru_cache(maxsize=64)
def _revive(pickled: bytes) -> Blocks:
    """One object for all of a worker's tasks, so that they share plans and compiled functions."""
    return Blocks(*pickle.loads(pickled))
