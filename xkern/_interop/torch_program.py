"""Makes one Python function of the steps that `torch_replay` has recorded.

A loop over them would take longer than small kernels do.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from xkern._interop.torch_constants import shared
from xkern._runners import PARAMETERS, NativeCall, Operands, PointerRunner, Runner

NOTHING = -1
"""The place of None."""


class Diverged(Exception):
    """The values at hand would take the rule down another branch than the recorded one."""


class Step(NamedTuple):
    function: Callable[..., Any]
    arguments: Sequence[int]
    results: int | slice
    """These two are places among the values."""
    has_effect: bool = False
    """Whether it may change an argument, or raise `Diverged`."""
    runner: Runner | None = None
    """That of a primitive on known layouts. The function then takes a runner's arguments."""

    @property
    def made(self) -> Sequence[int]:
        results = self.results
        return range(results.start, results.stop) if isinstance(results, slice) else [results]


class Program(NamedTuple):
    """Straight steps over values: so many inputs, and then constants and results."""

    inputs: int
    values: Sequence[Any]
    steps: Sequence[Step]
    outputs: Sequence[int]
    floats: Collection[int] = ()
    """The places of the values that are numbers in place of tensors."""

    def function(self, given: Sequence[int], returned: Sequence[int]) -> Callable[..., Operands]:
        """With these of its inputs and outputs, in this order. An output may be `NOTHING`.

        It leaves out the steps whose results nothing reads, and frees each after its last use.
        """
        outputs = [at if at == NOTHING else self.outputs[at] for at in returned]
        names = {_name(at): value for at, value in enumerate(self.values, self.inputs)}
        lines, results = [f"return ({_names(outputs)})"], {at for x in self.steps for at in x.made}
        # Going backwards, a value that has not been seen yet is read for the last time.
        alive = set(outputs)
        for number, step in reversed(list(enumerate(self.steps))):
            if not step.has_effect and alive.isdisjoint(step.made):
                continue
            if dead := sorted({*step.arguments, *step.made} & results - alive):
                lines.append(f"del {_names(dead)}")
            alive.update(dead)
            names[f"f{number}"] = step.function
            target = _names(step.made) if isinstance(step.results, slice) else _name(step.results)
            lines.append(f"{target} = f{number}({_arguments(step, self.floats)})")
        source = "\n    ".join([f"def replay({_names(given)}):", *reversed(lines)])
        names["address"] = torch.Tensor.data_ptr
        exec(compile(source, "<xkern replay>", "exec"), names)
        return names.pop("replay")

    def on_numbers(self, places: Sequence[int], dtype: torch.dtype) -> Program:
        """The same for floats at these places among the inputs, which had 0-d tensors of `dtype`.

        It makes tensors of numbers only for the steps that cannot take them by value.
        """
        inputs, values = self.inputs, [*self.values]

        def new(value: object) -> int:
            values.append(value)
            return inputs + len(values) - 1

        tensors = {at: new(None) for at in places}
        steps = [Step(shared, (at, new(dtype), 0), tensors[at]) for at in places]
        floats = {tensors[at]: at for at in places} | {NOTHING: NOTHING}
        for step in self.steps:
            function, arguments = step.function, [tensors.get(at, at) for at in step.arguments]
            if function is shared:
                floats[step.made[0]] = new(float(values[arguments[0] - inputs]))
            run = isinstance(step.runner, PointerRunner) and step.runner.on_numbers()
            if run and floats.keys() >= {*arguments[PARAMETERS]}:
                function = run
                arguments[PARAMETERS] = [floats[at] for at in arguments[PARAMETERS]]
            steps.append(step._replace(function=function, arguments=arguments))
        outputs = [tensors.get(at, at) for at in self.outputs]
        return Program(inputs, values, steps, outputs, floats.values())

    def natively(self, inputs: Operands) -> Program | None:
        """The same in native calls, if each step is one that reads only inputs and constants.

        They check their own operands, and it raises `Diverged` unless those are like these.
        """
        values, steps = [*inputs, *self.values], []
        made = {at for step in self.steps if step.function is not shared for at in step.made}
        for step in self.steps:
            operands: Any = tuple(None if at == NOTHING else values[at] for at in step.arguments)
            if not made.isdisjoint(step.arguments):
                return None
            if step.function is shared:
                values[step.made[0]] = shared(*operands)
            elif make := step.runner and step.runner.native_maker():
                steps.append(Step(_or_diverging(make(operands)), step.arguments, step.results))
            else:
                return None
        return Program(self.inputs, values[self.inputs :], steps, self.outputs)


class Replay:
    """A program, and `run`, which takes all of its inputs and gives all of its outputs."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.run = program.function(range(program.inputs), range(len(program.outputs)))


def _or_diverging(native: NativeCall) -> Callable[..., Operands]:
    def call(*operands: Any) -> Operands:
        if results := native(operands):
            return results
        raise Diverged

    return call


def _name(at: int) -> str:
    return "None" if at == NOTHING else f"v{at}"


def _names(places: Sequence[int]) -> str:
    return "".join(f"{_name(at)}, " for at in places)


def _arguments(step: Step, floats: Collection[int]) -> str:
    if step.runner is None:
        return _names(step.arguments)
    addresses = (
        "0" if at == NOTHING else _name(at) if at in floats else f"address({_name(at)})"
        for at in step.arguments
    )
    like = next(at for at in step.arguments if at != NOTHING)
    return f"({_names(step.arguments)}), [{', '.join(addresses)}], {_name(like)}, None"
