"""Plans `accumulate`."""

from __future__ import annotations

from collections.abc import Iterator

from xkern.plugin import Plan, Spec, UserFunction
from xkern_numba_cuda._kernel import Kernel
from xkern_numba_cuda._user_chains import chain, plan_chains


def plan(spec: Spec) -> Plan:
    return plan_chains(spec, running=True)


def kernels() -> Iterator[Kernel]:
    yield chain(UserFunction(lambda x, y: x + y, {}), "float16", "float32", "float16", 2)
