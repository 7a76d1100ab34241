"""Records a known call whose parameters are numbers, in both passes with the fewest steps.

Autograd gets only the user's tensors. Backward recognises them by guards, and goes straight to the
replay that it has used for others like them.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from xkern._call import Call
from xkern._contract import Array
from xkern._dispatch import NEWEST
from xkern._interop.torch_arrays import LIBRARY
from xkern._interop.torch_autograd import pull
from xkern._interop.torch_constants import shared, sharing_stream
from xkern._interop.torch_keeping import keeper_for
from xkern._interop.torch_replay import Diverged, Replay
from xkern._options import Options
from xkern._runners import Operands

_has_torch_function = torch.overrides.has_torch_function_unary
_autocasts = torch._C._is_any_autocast_enabled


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
        self._dtype = getattr(torch, call.working)
        self._end = len(operands) - count + 2
        self._places = [at for at in range(2, self._end) if operands[at] is not None]
        # Their bytes tell 0.0 from −0.0.
        self._pack = struct.Struct(f"{self._end - 2}d").pack
        self._last: tuple[object, Operands] = None, ()
        self._replays: tuple[tuple[Sequence[bool], Callable[..., Any], Replay], ...] = ()

    def run(self, arrays: Operands, given: list[Any], like: Array, out: None) -> Sequence[Array]:
        keeper = self._keeper
        if keeper and not keeper.declined and (results := keeper(self._operands(arrays, given))):
            return results
        # The kernel starts first, so that a GPU is busy while the host records the call.
        made = self._runner(arrays, given, like, None)
        # A checkpoint's hooks must see the same tensors whether or not the call is known yet.
        if _has_torch_function(like) or (stream := sharing_stream(like)) is None:
            return LIBRARY.record(self._call, self._operands(arrays, given), made, self._options)
        key, (last, constants) = (stream, self._pack(*given[2 : self._end])), self._last
        if key != last:
            constants = [
                shared(given[at], self._dtype, like) if at in self._places else None
                for at in range(2, self._end)
            ]
            self._last = key, constants
        return _record((self, constants), made, *arrays)

    def _operands(self, arrays: Operands, given: Sequence[Any]) -> Operands:
        constants = (
            LIBRARY.constant(given[at], arrays[0], self._call.working)
            if at in self._places
            else None
            for at in range(2, self._end)
        )
        return (*arrays[:2], *constants, *arrays[2:])

    def gradients(
        self, arrays: Operands, constants: Operands, cotangent: Array | None, needed: Sequence[bool]
    ) -> Operands:
        """Those of all the operands. Only the `arrays` have an entry in `needed`."""
        operands, tensors = (*arrays[:2], *constants, *arrays[2:]), (*arrays, cotangent)
        for wanted, match, replay in () if _autocasts() else self._replays:
            if wanted == needed and match(tensors):
                try:
                    return replay((*operands, cotangent, None))
                except Diverged:
                    break
        among_all = (*needed[:2], *[False] * len(constants), *needed[2:])
        found, used = pull(self._call, operands, (cotangent,), None, among_all, self._options)
        if used and cotangent is not None and len(self._replays) < NEWEST:
            self._replays += ((needed, LIBRARY.matcher(tensors), used),)
        return found


class _Known(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, known: tuple[KnownCall, Operands], results: Sequence[Array], *arrays: Array
    ) -> tuple[Array, ...]:
        ctx.known = known
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*arrays)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, cotangent: Array | None) -> tuple[Array | None, ...]:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(_Known.backward)(ctx, cotangent)
        (call, constants), needed = ctx.known, ctx.needs_input_grad[2:]
        found = call.gradients(ctx.saved_tensors, constants, cotangent, needed)
        return None, None, found[0], found[1], *found[2 + len(constants) :]


# As `torch_autograd.record`.
_record = super(torch.autograd.Function, _Known).apply
# What autograd calls would otherwise only look up this function.
_Known._backward_cls.apply = _Known.backward
