"""A kernel matrix that lies in memory, times very many vectors, across those vectors.

The plain product would read all of them for each few rows, and has too few tiles for many threads.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from xkern.plugin import ITEMSIZE, FrozenMap, Layout, Plan, Spec
from xkern_numba_cpu import _pair_across_plan
from xkern_numba_cpu._pair_across_sides import cheaper_sides
from xkern_numba_cpu._pair_call import V
from xkern_numba_cpu._pair_given import plain_dots
from xkern_numba_cpu._pair_sides import suits
from xkern_numba_cpu._simd import VECTOR_BYTES

_WIDE = 16
"""The fewest SIMD vectors in a row of V."""
_ROUNDINGS = 96
"""Those that a term may pass through up to 64 features. That is three quarters of the bound, which
then grows as √d."""


def plan(spec: Spec, values: Layout) -> Plan | None:
    """For a `pair_matmul` with this K, if it pays. `run` takes K, V and the result."""
    (g, m, d, t), vectors, size = (
        (spec.sizes[x] for x in "gjkt"),
        spec.operands[V],
        ITEMSIZE[spec.working],
    )
    if not vectors or t * size < _WIDE * VECTOR_BYTES:
        return None
    batch, down, across = vectors.strides
    columns = vectors._replace(shape=(g, t, m), strides=(batch, across, down))
    number = Layout((g,), (0,), spec.working, size)
    matrix = dataclasses.replace(
        spec,
        primitive="pair_matrix",
        sizes=FrozenMap(spec.sizes, j=t, k=m),
        operands=(values, columns, None, number, number, None, None),
        params=FrozenMap(form="dot", profile="polynomial", degree=1, symmetric=False),
    )
    if not suits(matrix):
        return None
    roundings = int(_ROUNDINGS * max(math.sqrt(d) / 8, 1))
    work = _pair_across_plan.work(cheaper_sides(matrix), matrix, roundings)
    if work is None:
        return None
    found, numbers = work.plan(), plain_dots(spec.working)

    def launch(addresses: Sequence[int], scratch: int, stream: int) -> None:
        k, v, result = addresses
        found.run((k, v, 0, *numbers, 0, 0, result), scratch, stream)

    return dataclasses.replace(found, run=launch)
