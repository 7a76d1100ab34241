"""Runs work that is so brief that Python's share of a call matters, and Ctrl-C can wait."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from numba.core import types

from xkern_numba_cpu._jit import kernel
from xkern_numba_cpu._jobs import MOST_WORDS, Job, opened, table_of, take_jobs
from xkern_numba_cpu._objects import (
    OBJECT,
    TYPE,
    compiled,
    item,
    python,
    release,
    size,
    static,
    words,
)
from xkern_numba_cpu._pool import ALONE, Crew, crew_probes, recruit
from xkern_numba_cpu._simd import minimum, stack
from xkern_numba_cpu._trace import Value, Variable, cast, either, span, traced, when
from xkern_numba_cpu._whole_call import MOST_NUMBERS, check_probes, place_number, whole_call
from xkern_numba_cpu._whole_find import findable


class Brief(functools.partial[bool]):
    """A `Plan.run` that is one native function. It tells whether it has run.

    A float among its addresses stands for that of such a number.
    """

    @classmethod
    def of(
        cls,
        jobs: Sequence[Job],
        first: int | None,
        keeps_gil: bool,
        working: str = "float64",
        crew: Crew = ALONE,
    ) -> Brief:
        """Numbers have the `working` type. The other arguments are those of `table_of`."""
        table = table_of(jobs, crew, first, keeps_gil)
        return cls(compiled(_run, 6), table, working == "float32", ())

    def only_if(self, probes: Any) -> Brief:
        """One that runs only if each function returns its value."""
        return Brief(self.func, *self.args[:2], probes)

    def for_arrays(self, operands: Any, *rest: Any, probes: Any = ()) -> Callable[[Any], Any]:
        return findable(whole_call(self.args[0], probes, operands, *rest), operands)


class SharedBrief:
    """A `Brief` for the calling thread's workers. It is compiled at need, and not for `explain`."""

    def __init__(
        self, jobs: Sequence[Job], first: int | None, keeps_gil: bool, working: str = "float64"
    ) -> None:
        self._threads = max(min(job.threads, job.tasks) for job in jobs)
        self._brief = functools.cache(functools.partial(Brief.of, jobs, first, keeps_gil, working))

    def __call__(self, addresses: Sequence[int], scratch: int, stream: int) -> None:
        self._brief(recruit(self._threads))(addresses, scratch, stream)

    def while_unchanged(self) -> Brief:
        """One that runs as long as the caller would get the same workers as now."""
        probes = crew_probes(self._threads)
        return self._brief(recruit(self._threads)).only_if(probes)

    def for_arrays(self, *arguments: Any) -> Callable[[Any], Any]:
        probes = crew_probes(self._threads)
        return self._brief(recruit(self._threads)).for_arrays(*arguments, probes=probes)


def _address(x: Any, index: Any, single: Any) -> Any:
    """An integer's value, or the place of a float."""
    address = Variable(cast(0, types.int64))
    is_number = (words(x)[TYPE] == static("PyFloat_Type")) & (index < MOST_NUMBERS)
    with either(is_number) as (number, other):
        with number:
            value = python("PyFloat_AsDouble", x, result=types.float64)
            address.value = place_number(value, index, single)
        with other:
            address.value = python("PyLong_AsLongLong", x)
    return address.value


@traced
def _trace_run(*arguments: Any) -> Any:
    table, single, probes, given, *numbers = (Value(types.int64, x.ir) for x in arguments)
    given, result = python("PySequence_Tuple", given), Variable(cast(0, types.int64))
    with when(given != 0):
        fits = Variable(cast(True, types.boolean))
        check_probes(probes, fits)
        scratch, stream = (python("PyLong_AsLongLong", number) for number in numbers)
        addresses, count = stack(MOST_WORDS, types.int64), minimum(size(given), MOST_WORDS)
        for index in span(0, count):
            addresses[index] = _address(item(given, index), index, single)
        release(given)
        with when(python("PyErr_Occurred") == 0):
            with when(fits.value):
                take_jobs(opened(table), addresses, count, scratch, stream)
            result.value = python("PyBool_FromLong", fits.value)
    return Value(OBJECT, result.value.ir)


@kernel(nogil=False)
def _run(table: Any, single: Any, probes: Any, addresses: Any, scratch: Any, stream: Any) -> Any:
    return _trace_run(table, single, probes, addresses, scratch, stream)
