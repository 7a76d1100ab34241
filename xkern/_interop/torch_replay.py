"""Records what a derivative rule does to tensors, and repeats just that for others like them.

A rule takes far longer to work through its labels than its few small kernels take to run. Since it
reads no values but through `Library.decide`, its steps follow from the call, the tensors' layouts
and those answers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from xkern._call import Call
from xkern._contract import Array
from xkern._dispatch import Dispatch, execute, runner_for
from xkern._interop.torch_arrays import LIBRARY, ask
from xkern._interop.torch_program import NOTHING, Diverged, Program, Replay, Step
from xkern._options import Options
from xkern._runners import Operands, PointerRunner

# What these tell of tensors follows from their layouts. `__get__` reads an attribute.
_LAYOUT_QUERIES = frozenset(
    {"__get__", "size", "dim", "numel", "is_floating_point", "is_complex", "_is_zerotensor"}
    | {"result_type", "can_cast", "promote_types"}
)


def recorded(
    rule: Callable[[Operands, Dispatch], Operands], inputs: Operands
) -> tuple[Operands, Replay | None]:
    """What `rule` gives, and its replay unless it did anything that cannot be repeated.

    The inputs are ordinary tensors, for which nothing records gradients.
    """
    # An input may be given twice now, and not later.
    inputs = [None if x is None else x.detach() for x in inputs]
    with _Recorder(inputs) as recorder:
        outputs = rule(inputs, recorder.dispatch)
    places = [recorder.place_of(x) for x in outputs]
    if not recorder.sound:
        return outputs, None
    program = Program(len(inputs), recorder.values[len(inputs) :], recorder.steps, places)
    return outputs, Replay(program)


class _Recorder(TorchFunctionMode):
    def __init__(self, inputs: Operands) -> None:
        super().__init__()
        self.values: list[Any] = []
        self.steps: list[Step] = []
        self.sound = True
        self._places = WeakIdKeyDictionary()
        self._in_primitive = False
        self._layouts_repeat = True
        self._add(inputs)

    def _add(self, tensors: Operands) -> slice:
        start = len(self.values)
        self._places.update((x, at) for at, x in enumerate(tensors, start) if x is not None)
        self.values += [None] * len(tensors)
        return slice(start, len(self.values))

    def _step(
        self, function: Any, args: Sequence[Any], result: Array | None, has_effect: bool = False
    ) -> int:
        """Gives the place of its one result."""
        arguments, at = list(map(self.place_of, args)), self._add([result]).start
        self.steps.append(Step(function, arguments, at, has_effect))
        return at

    def place_of(self, value: Any) -> int:
        """That of a known tensor, or of a new constant."""
        if value is None:
            return NOTHING
        if isinstance(value, torch.Tensor) and value in self._places:
            return int(self._places[value])
        if type(value) in (list, tuple) and _has_tensor(value):
            return self._step(lambda *items: items, value, None)
        self.sound &= not _has_tensor(value)
        self.values.append(value)
        return len(self.values) - 1

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if self._in_primitive:
            return result
        if isinstance(result, torch.Tensor):
            self.sound &= not _has_tensor(kwargs)
            function = functools.partial(func, **kwargs) if kwargs else func
            self._step(function, args, result, has_effect=any(result is x for x in args))
        elif func is ask:
            check = functools.partial(_expect, result, args[0])
            self._step(check, args[1:], None, has_effect=True)
        else:
            self.sound &= getattr(func, "__name__", None) in _LAYOUT_QUERIES
        return result

    def dispatch(self, call: Call, operands: Operands, options: Options) -> Sequence[Array]:
        self._in_primitive = True
        try:
            first = next(at for at, x in enumerate(operands) if x is not None)
            results = execute(LIBRARY, operands[first], call, operands, options)
            runner = runner_for(LIBRARY, operands[first], call, operands, options)
        finally:
            self._in_primitive = False

        def by_layouts(*given: Any) -> Sequence[Array]:
            return execute(LIBRARY, given[first], call, given, options)

        step = Step(by_layouts, list(map(self.place_of, operands)), self._add(results))
        # Array code may take another path for other values, and give its results other strides.
        if self._layouts_repeat:
            step = step._replace(function=runner.__call__, runner=runner)
        self._layouts_repeat &= type(runner) is PointerRunner
        self.steps.append(step)
        return results


def _expect(answer: bool, question: Callable[..., bool], *arrays: Array) -> None:
    if question(*arrays) != answer:
        raise Diverged


def _has_tensor(value: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(value))
