"""Records a known call whose parameters are numbers, in both passes with the fewest steps.

Autograd gets only the user's tensors. Backward recognises them by guards, and goes straight to the
replay that it has used for others like them. On the host, that may be native calls, which have
guards of their own and are made for the same numbers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from xkern._call import Call
from xkern._contract import Array
from xkern._dispatch import NEWEST
from xkern._interop.torch_arrays import LIBRARY
from xkern._interop.torch_autograd import pull
from xkern._interop.torch_keeping import Kept, keeper_for
from xkern._interop.torch_program import NOTHING, Diverged
from xkern._options import Options
from xkern._runners import NativeCall, Operands

_is_compiling = torch.compiler.is_dynamo_compiling
_LARGEST = 2**53
"""A native function takes only smaller numbers."""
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
        self.replays: tuple[tuple[Sequence[bool], int, Callable[..., Any], Any], ...] = ()
        self.natives: tuple[tuple[Sequence[bool], Sequence[float], Callable[..., Any]], ...] = ()

    def run(self, arrays: Operands, given: list[Any], like: Array, out: None) -> Sequence[Array]:
        keeper, numbers = self._keeper, tuple(given[2 : self._end])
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
        return _record((self, numbers, kept), made, *arrays)

    def native(self, make: Any, arrays: Operands, numbers: Sequence[float]) -> NativeCall | None:
        """`run` as one native function, given the `native_maker` of a matrix of dot products."""
        if (
            make is None
            or self._keeper
            or _saving_hooks(True)
            or max(map(abs, numbers)) >= _LARGEST
        ):
            return None
        return make(self._operands(arrays, numbers), self._finish)

    def _finish(self, made: Sequence[Array], operands: Sequence[Any]) -> Sequence[Array]:
        x, y, _, gamma, beta, _, _ = operands
        return _record((self, (0, float(gamma), float(beta), 0, 0), None), made, x, y)

    def _operands(self, arrays: Operands, numbers: Sequence[float]) -> Operands:
        constants = (
            LIBRARY.constant(value, arrays[0], self._call.working) if at in self._places else None
            for at, value in enumerate(numbers, 2)
        )
        return (*arrays[:2], *constants, *arrays[2:])

    def gradients(
        self, tensors: Operands, numbers: Sequence[float], needed: Sequence[bool]
    ) -> Operands:
        """As `_Known.backward`. The `tensors` are the arrays, the cotangent and any kept one."""
        count, end = len(needed) - 2, self._end
        operands = self._operands(tensors[:count], numbers)
        cotangent, kept = (*tensors, None)[count : count + 2]
        among_all = (*needed[2:4], *[False] * len(numbers), *needed[4:])
        found, used = pull(self._call, operands, (cotangent,), kept, among_all, self._options)
        if used and cotangent is not None and len(self.replays) < NEWEST:
            program = used.program.on_numbers(self._places, getattr(torch, self._call.working))
            inputs = *range(2, end), 0, 1, *range(end, end + len(tensors) - 2)
            outputs = NOTHING, NOTHING, 0, 1, *range(end, len(operands))
            run = program.function(inputs, outputs)
            self.replays += ((needed, len(tensors), LIBRARY.matcher(tensors), run),)
            if not self._keeper and (native := used.program.natively((*operands, cotangent, None))):
                run = functools.partial(native.function(inputs, outputs), *operands[2:end])
                self.natives += ((needed, numbers, run),)
        return None, None, *found[:2], *found[end:]


class _Known(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        known: tuple[KnownCall, Sequence[float], Kept | None],
        results: Sequence[Array],
        *arrays: Array,
    ) -> tuple[Array, ...]:
        ctx.known = known
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*arrays)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, cotangent: Array | None) -> Operands:
        if _is_compiling():
            return torch.compiler.disable(_Known.backward)(ctx, cotangent)
        call, numbers, kept = ctx.known
        tensors, needed = (*ctx.saved_tensors, cotangent), ctx.needs_input_grad
        if kept is not None:
            tensors += (kept.array,)
            if not _keeps_graph():
                ctx.known = call, numbers, None
        if _autocasts():
            return call.gradients(tensors, numbers, needed)
        for wanted, constants, replay in call.natives:
            if wanted == needed and constants == numbers:
                try:
                    return replay(*tensors)
                except Diverged:
                    pass
        for wanted, count, match, replay in call.replays:
            if wanted == needed and count == len(tensors) and match(tensors):
                try:
                    return replay(*numbers, *tensors)
                except Diverged:
                    break
        return call.gradients(tensors, numbers, needed)


# As `torch_autograd.record`.
_record = super(torch.autograd.Function, _Known).apply
# What autograd calls would otherwise only look up this function.
_Known._backward_cls.apply = _Known.backward
