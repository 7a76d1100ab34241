"""Runs work that is so brief that Python's share of a call matters, and Ctrl-C can wait."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from numba.core import types

from xkern_numba_cpu._jit import kernel
from xkern_numba_cpu._jobs import MOST_WORDS, Job, opened, table_of, take_jobs
from xkern_numba_cpu._objects import OBJECT, compiled, item, none, owned, python, release, size
from xkern_numba_cpu._pool import ALONE, Crew, crew_probes, recruit
from xkern_numba_cpu._simd import minimum, stack
from xkern_numba_cpu._trace import Value, Variable, cast, span, traced, when
from xkern_numba_cpu._whole_call import whole_call
from xkern_numba_cpu._whole_find import findable


class Brief(functools.partial[None]):
    """A `Plan.run` that is one native function."""

    @classmethod
    def of(cls, jobs: Sequence[Job], first: int, keeps_gil: bool, crew: Crew = ALONE) -> Brief:
        """The arguments are those of `table_of`."""
        return cls(compiled(_run, 4), table_of(jobs, crew, first, keeps_gil))

    def for_arrays(self, operands: Any, *rest: Any, probes: Any = ()) -> Callable[[Any], Any]:
        return findable(whole_call(self.args[0], probes, operands, *rest), operands)


class SharedBrief:
    """A `Brief` for the calling thread's workers. It is compiled at need, and not for `explain`."""

    def __init__(self, jobs: Sequence[Job], first: int, keeps_gil: bool, threads: int) -> None:
        self.threads = threads
        self._brief = functools.cache(functools.partial(Brief.of, jobs, first, keeps_gil))

    def __call__(self, addresses: Sequence[int], scratch: int, stream: int) -> None:
        self._brief(recruit(self.threads))(addresses, scratch, stream)

    def for_arrays(self, *arguments: Any) -> Callable[[Any], Any]:
        brief = self._brief(recruit(self.threads))
        return brief.for_arrays(*arguments, probes=crew_probes(self.threads))


@traced
def _trace_run(*arguments: Any) -> Any:
    table, given, *numbers = (Value(types.int64, x.ir) for x in arguments)
    given, result = python("PySequence_Tuple", given), Variable(cast(0, types.int64))
    with when(given != 0):
        scratch, stream = (python("PyLong_AsLongLong", number) for number in numbers)
        addresses, count = stack(MOST_WORDS, types.int64), minimum(size(given), MOST_WORDS)
        for index in span(0, count):
            addresses[index] = python("PyLong_AsLongLong", item(given, index))
        release(given)
        with when(python("PyErr_Occurred") == 0):
            take_jobs(opened(table), addresses, count, scratch, stream)
            result.value = owned(none())
    return Value(OBJECT, result.value.ir)


@kernel(nogil=False)
def _run(table: Any, addresses: Any, scratch: Any, stream: Any) -> Any:
    return _trace_run(table, addresses, scratch, stream)
