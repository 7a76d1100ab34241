"""Lets a known call give its sigma, gamma and beta as numbers, without making arrays of them."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from typing import Any

from xkern.plugin import ITEMSIZE, Spec
from xkern_numba_cpu._pair_call import BETA, SIGMA

_TYPECODES = {"float32": "f", "float64": "d"}


def takes_numbers(spec: Spec) -> bool:
    """Whether each of them is one number of the working type."""
    layouts = filter(None, spec.operands[SIGMA : BETA + 1])
    return all(z.dtype == spec.working and not any(z.strides) for z in layouts)


def on_numbers(run: Callable[..., object], spec: Spec) -> Callable[..., object]:
    """`run`, for which each of their addresses may be a float instead."""
    typecode, size = _TYPECODES[spec.working], ITEMSIZE[spec.working]

    def launch(given: Sequence[Any], scratch: int, stream: int) -> None:
        addresses, numbers = [*given], array(typecode, given[SIGMA : BETA + 1])
        start = numbers.buffer_info()[0] - SIGMA * size
        for at in range(SIGMA, BETA + 1):
            if type(given[at]) is float:
                addresses[at] = start + at * size
        run(addresses, scratch, stream)

    return launch
