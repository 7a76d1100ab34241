"""Keeps an array from the forward pass that spares the backward pass some work.

The user has not asked for it, so all such arrays of the process share one small allowance. They
are not among autograd's saved tensors, whose number must not depend on what else is alive.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import _autograd

from xkern import _dispatch
from xkern._call import Call
from xkern._contract import Array
from xkern._dtypes import ITEMSIZE
from xkern._errors import BackendError
from xkern._interop.torch_arrays import LIBRARY
from xkern._options import Options
from xkern._routing import first_to_offer
from xkern._runners import Operands, PointerRunner, Runner

ALLOWANCE = 256 << 20

_alive: dict[int, int] = {}
"""The bytes of each `Kept`, by its id."""


class Kept:
    """An array that counts against the allowance while this object lives."""

    def __init__(self, nbytes: int) -> None:
        self.array: Array = None
        # The module's names may be gone when the interpreter ends.
        self._alive = _alive
        _alive[id(self)] = nbytes

    def __del__(self) -> None:
        del self._alive[id(self)]


class Keeper:
    """Runs and records one call, for operands of one layout, by its `Primitive.keeping`."""

    def __init__(self, call: Call, keeping: Call, options: Options) -> None:
        self._call, self._keeping, self._options = call, keeping, options
        self._runner: Runner | None = None
        self._nbytes = 0
        self.declined = False
        self.on_numbers: Callable[..., Sequence[Array]] | None = None

    def __call__(self, operands: Operands) -> Sequence[Array] | None:
        """The results, or None if nothing is to be kept now. The operands are ordinary tensors."""
        if self.declined or not _may_keep() or not (runner := self._runner or self._plan(operands)):
            return None
        addresses = [0 if x is None else x.data_ptr() for x in operands]
        made, kept = self._run(runner, operands, addresses)
        if made is None:
            return None
        results = LIBRARY.record(self._call, operands, made, self._options)
        results[0].grad_fn.kept = kept
        return results

    def by_value(self, arrays: Operands, given: list[Any]) -> tuple[Any, Kept | None]:
        """As `_run`, once there is an `on_numbers`. It records nothing."""
        return self._run(self.on_numbers, arrays, given[:]) if _may_keep() else (None, None)

    def _run(self, run: Any, operands: Operands, addresses: list[Any]) -> tuple[Any, Kept | None]:
        """The results and what is kept, or None twice."""
        # It counts from now on, since other threads run while the kernel does.
        kept = Kept(self._nbytes)
        if sum(_alive.values()) > ALLOWANCE:
            return None, None
        try:
            *made, kept.array = run(operands, addresses, operands[0], None)
        except torch.OutOfMemoryError:
            return None, None
        return made, kept

    def _plan(self, operands: Operands) -> Runner | None:
        keeping, shapes = self._keeping, (None if x is None else x.shape for x in operands)
        elements = math.prod(keeping.result_shapes(shapes)[-1])
        self._nbytes = elements * ITEMSIZE[keeping.result_dtypes[-1]]

        def runner_for(call: Call) -> Runner:
            return _dispatch.runner_for(LIBRARY, operands[0], call, operands, self._options)

        first = None
        if self._nbytes <= ALLOWANCE:
            device = LIBRARY.device(operands[0])
            first = first_to_offer(keeping.primitive.displaces, LIBRARY, device, self._options)
        with contextlib.suppress(BackendError):
            runner = runner_for(keeping) if first else None
            # The shortcuts learn a call from its plain runner, which serves when nothing is kept.
            if (
                type(runner) is PointerRunner
                and runner.backend == first == runner_for(self._call).backend
            ):
                self._runner, self.on_numbers = runner, runner.on_numbers()
        self.declined = self._runner is None
        return self._runner


def _may_keep() -> bool:
    """Hooks on saved tensors are there to save memory, and keeping changes the rounding."""
    hooked = _autograd._top_saved_tensors_default_hooks(True)
    return not hooked and not torch._C._get_deterministic_algorithms()


def keeper_for(call: Call, operands: Operands, options: Options) -> Keeper | None:
    """None if the call never keeps anything. Nothing is planned before it is needed."""
    keeping = call.primitive.keeping and call.primitive.keeping(call)
    if (
        not keeping
        or options.max_memory is not None
        or options.device
        or options.explain
        or options.progress
    ):
        return None
    key = Keeper, call, options, LIBRARY.scan(operands)[0]
    keeper: Keeper | None = _dispatch._runners.get(key)
    if keeper is None:
        _dispatch.keep(key, keeper := Keeper(call, keeping, options))
    return keeper
