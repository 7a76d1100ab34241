"""Lets a known call give its sigma, gamma and beta as numbers, without making arrays of them."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any

from xkern.plugin import ITEMSIZE, Plan, Spec
from xkern_numba_cpu._pair_call import BETA, GAMMA, SIGMA

_TYPECODES = {"float32": "f", "float64": "d"}


def offer_numbers(plan: Plan, spec: Spec) -> None:
    """Give the plan's `run` an `on_numbers`, if each of them is one number of the working type."""
    layouts = [z for z in spec.operands[SIGMA : BETA + 1] if z]
    if any(z.dtype != spec.working or any(z.strides) for z in layouts):
        return
    run, typecode, size = plan.run, _TYPECODES[spec.working], ITEMSIZE[spec.working]
    distance = spec.operands[SIGMA] is not None

    def on_numbers(given: Sequence[Any], scratch: int, stream: int) -> None:
        addresses, numbers = [*given], array(typecode, given[SIGMA : BETA + 1])
        start = numbers.buffer_info()[0]
        if distance:
            addresses[SIGMA] = start
        else:
            addresses[GAMMA], addresses[BETA] = start + size, start + 2 * size
        run(addresses, scratch, stream)

    vars(run)["on_numbers"] = on_numbers
