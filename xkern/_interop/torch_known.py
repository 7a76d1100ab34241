"""Records a known call whose parameters are numbers, in both passes with the fewest steps.

Autograd gets only the user's tensors. Backward recognises them by guards, and goes straight to the
replay that it has used for others like them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from xkern._call import Call
from xkern._contract import Array
from xkern._dispatch import NEWEST
from xkern._interop.torch_arrays import LIBRARY
from xkern._interop.torch_autograd import pull
from xkern._interop.torch_keeping import Kept, keeper_for
from xkern._interop.torch_replay import Diverged
from xkern._options import Options
from xkern._runners import NativeCall, Operands

_autocasts = torch._C._is_any_autocast_enabled
_saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph


class KnownCall:
    """A call of `count` arrays and one result, which its rule does not read.

    `runner` takes the numbers among its addresses, after the first two, and so does `run`.
    """

    def __init__(
        self, call: Call, operands: Operands, count: int, options: Options, runner: Any
    ) -> None:
        assert len(call.results) == 1 and not call.primitive.reads_results(call)
        self._call, self._options, self._runner = call, options, runner
        self._keeper = keeper_for(call, operands, options)
        self._end = len(operands) - count + 2
        self._places = [at for at in range(2, self._end) if operands[at] is not None]
        self._replays: tuple[tuple[Sequence[bool], int, Callable[..., Any], Any], ...] = ()

    def run(self, arrays: Operands, given: list[Any], like: Array, out: None) -> Sequence[Array]:
        keeper, numbers = self._keeper, given[2 : self._end]
        made = kept = None
        if keeper and not keeper.declined:
            if keeper.on_numbers:
                made, kept = keeper.by_value(arrays, given)
            elif results := keeper(self._operands(arrays, numbers)):
                return results
        # The kernel starts first, so that a GPU is busy while the host records the call.
        made = made or self._runner(arrays, given, like, None)
        # A checkpoint's hooks must see the same tensors whether or not the call is known yet.
        if _saving_hooks(True):
            return LIBRARY.record(self._call, self._operands(arrays, numbers), made, self._options)
        return _record((self, numbers), (made, kept), *arrays)

    def native(self, make: Any, arrays: Operands, numbers: Sequence[float]) -> NativeCall | None:
        """`run` as one native function, given the `native_maker` of a matrix of dot products."""
        if make is None or self._keeper or _saving_hooks(True):
            return None
        return make(self._operands(arrays, numbers), self._finish)

    def _finish(self, made: Sequence[Array], operands: Sequence[Any]) -> Sequence[Array]:
        x, y, _, gamma, beta, _, _ = operands
        return _record((self, (0, float(gamma), float(beta), 0, 0)), (made, None), x, y)

    def _operands(self, arrays: Operands, numbers: Sequence[float]) -> Operands:
        constants = (
            LIBRARY.constant(value, arrays[0], self._call.working) if at in self._places else None
            for at, value in enumerate(numbers, 2)
        )
        return (*arrays[:2], *constants, *arrays[2:])

    def gradients(
        self,
        arrays: Operands,
        numbers: Sequence[float],
        cotangent: Array | None,
        kept: Array | None,
        needed: Sequence[bool],
    ) -> Operands:
        """Those of all the operands. Only the `arrays` have an entry in `needed`."""
        tensors = (*arrays, cotangent) if kept is None else (*arrays, cotangent, kept)
        for wanted, count, match, replay in () if _autocasts() else self._replays:
            if wanted == needed and count == len(tensors) and match(tensors):
                try:
                    return replay(*arrays[:2], *numbers, *arrays[2:], cotangent, kept)
                except Diverged:
                    break
        operands = self._operands(arrays, numbers)
        among_all = (*needed[:2], *[False] * len(numbers), *needed[2:])
        found, used = pull(self._call, operands, (cotangent,), kept, among_all, self._options)
        if used and cotangent is not None and len(self._replays) < NEWEST:
            replay = used.on_numbers(self._places, getattr(torch, self._call.working)).run
            self._replays += ((needed, len(tensors), LIBRARY.matcher(tensors), replay),)
        return found


class _Known(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        known: tuple[KnownCall, Sequence[float]],
        made: tuple[Sequence[Array], Kept | None],
        *arrays: Array,
    ) -> tuple[Array, ...]:
        ctx.known, (results, ctx.kept) = known, made
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*arrays)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, cotangent: Array | None) -> tuple[Array | None, ...]:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(_Known.backward)(ctx, cotangent)
        (call, numbers), arrays, kept = ctx.known, ctx.saved_tensors, ctx.kept and ctx.kept.array
        if kept is not None and not _keeps_graph():
            ctx.kept = None
        found = call.gradients(arrays, numbers, cotangent, kept, ctx.needs_input_grad[2:])
        return None, None, found[0], found[1], *found[2 + len(numbers) :]


# As `torch_autograd.record`.
_record = super(torch.autograd.Function, _Known).apply
# What autograd calls would otherwise only look up this function.
_Known._backward_cls.apply = _Known.backward
