"""Records what a derivative rule does to tensors, and repeats just that for others like them.

A rule takes far longer to work through its labels than its few small kernels take to run. Since it
reads no values but through `Library.decide`, its steps follow from the call, the tensors' layouts
and those answers.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from xkern._call import Call
from xkern._contract import Array
from xkern._dispatch import Dispatch, execute, runner_for
from xkern._interop.torch_arrays import LIBRARY, ask
from xkern._interop.torch_constants import shared
from xkern._options import Options
from xkern._runners import PARAMETERS, Operands, PointerRunner

# What these tell of tensors follows from their layouts. `__get__` reads an attribute.
_LAYOUT_QUERIES = frozenset(
    {"__get__", "size", "dim", "numel", "is_floating_point", "is_complex", "_is_zerotensor"}
    | {"result_type", "can_cast", "promote_types"}
)
_address = torch.Tensor.data_ptr
_NOTHING = -1
"""The place of None."""


class Diverged(Exception):
    """The values at hand would take the rule down another branch than the recorded one."""


class _Step(NamedTuple):
    function: Callable[..., Any]
    arguments: Sequence[int]
    results: int | slice
    """These two are places among the values."""
    has_effect: bool = False
    """Whether it may change an argument, or raise `Diverged`."""
    runner: PointerRunner | None = None
    """That of a primitive, whose operands always have the same layouts."""


class Replay:
    """A straight program over a list of values: the inputs, then constants and results.

    It leaves out the steps whose results nothing reads, and frees each value after its last use.
    """

    def __init__(
        self, inputs: int, values: Sequence[Any], steps: Sequence[_Step], outputs: Sequence[int]
    ) -> None:
        self._program = inputs, steps, outputs
        self._values, self._outputs = values, _picker(outputs)
        self._steps = []
        # Going backwards, a value that has not been seen yet is read for the last time.
        alive = set(outputs)
        for function, arguments, results, has_effect, _ in reversed(steps):
            made = range(results.start, results.stop) if type(results) is slice else [results]
            if not has_effect and alive.isdisjoint(made):
                continue
            dead = {*arguments, *made} - alive - {_NOTHING}
            alive |= dead
            self._steps.append((function, _picker(arguments), results, tuple(dead)))
        self._steps.reverse()

    def __call__(self, inputs: Operands) -> Operands:
        values = [*inputs, *self._values, None]
        for function, pick, results, dead in self._steps:
            values[results] = function(*pick(values))
            for at in dead:
                values[at] = None
        return self._outputs(values)

    def on_numbers(self, places: Sequence[int], dtype: torch.dtype) -> Replay:
        """The same for floats at these places among the inputs, which had 0-d tensors of `dtype`.

        It makes tensors of numbers only for the steps that cannot take them by value.
        """
        (inputs, recorded, outputs), values = self._program, [*self._values]

        def new(value: object) -> int:
            values.append(value)
            return inputs + len(values) - 1

        tensors = {at: new(None) for at in places}
        steps = [_Step(shared, (at, new(dtype), 0), tensors[at]) for at in places]
        numbers = {tensors[at]: at for at in places} | {_NOTHING: _NOTHING}
        for step in recorded:
            function, arguments = step.function, [tensors.get(at, at) for at in step.arguments]
            if function is shared and type(step.results) is int:
                numbers[step.results] = new(float(values[arguments[0] - inputs]))
            run = step.runner and step.runner.on_numbers()
            if run and numbers.keys() >= {*arguments[PARAMETERS]}:
                function = _by_value(run)
                arguments[PARAMETERS] = [numbers[at] for at in arguments[PARAMETERS]]
            steps.append(step._replace(function=function, arguments=arguments))
        return Replay(inputs, values, steps, [tensors.get(at, at) for at in outputs])


def _by_value(run: Callable[..., Sequence[Array]]) -> Callable[..., Sequence[Array]]:
    def by_value(*given: Any) -> Sequence[Array]:
        addresses = [0 if x is None else x if type(x) is float else _address(x) for x in given]
        return run(given, addresses, given[0], None)

    return by_value


def _picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1 or None) if places else slice(0))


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
    return outputs, Replay(len(inputs), recorder.values[len(inputs) :], recorder.steps, places)


class _Recorder(TorchFunctionMode):
    def __init__(self, inputs: Operands) -> None:
        super().__init__()
        self.values: list[Any] = []
        self.steps: list[_Step] = []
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
        self.steps.append(_Step(function, arguments, at, has_effect))
        return at

    def place_of(self, value: Any) -> int:
        """That of a known tensor, or of a new constant."""
        if value is None:
            return _NOTHING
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
        run = runner.__call__

        def directly(*given: Any) -> Sequence[Array]:
            addresses = [0 if x is None else _address(x) for x in given]
            return run(given, addresses, given[first], None)

        def by_layouts(*given: Any) -> Sequence[Array]:
            return execute(LIBRARY, given[first], call, given, options)

        function = directly if self._layouts_repeat else by_layouts
        step = _Step(function, list(map(self.place_of, operands)), self._add(results))
        # Array code may take another path for other values, and give its results other strides.
        if self._layouts_repeat and type(runner) is PointerRunner:
            step = step._replace(runner=runner)
        self._layouts_repeat = step.runner is not None
        self.steps.append(step)
        return results


def _expect(answer: bool, question: Callable[..., bool], *arrays: Array) -> None:
    if question(*arrays) != answer:
        raise Diverged


def _has_tensor(value: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(value))
