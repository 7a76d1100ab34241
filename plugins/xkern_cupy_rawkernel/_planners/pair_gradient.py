"""`pair_gradient`, where it saves a pass: a Gaussian's weights for one vector also sum to KᵀG.

It takes a moment from each side, of which the second gives KᵀG in place of R. The core composes
every other case.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from xkern.plugin import ITEMSIZE, Decline, FrozenMap, Layout, Plan, Spec
from xkern_cupy_rawkernel import _pair_plan
from xkern_cupy_rawkernel._pair_specs import BETA, GAMMA, SIGMA, C, D, G, V, W, X, Y
from xkern_cupy_rawkernel._rounding import round_up
from xkern_cupy_rawkernel._runtime import CTYPE, Kernel, gpu_for

_MIRROR = (Y, X, SIGMA, GAMMA, BETA, D, C, G, V, W)
_MOST_THREADS = 1024
_MOST_BLOCKS = 2**31 - 1

KERNELS = [
    Kernel("pair_total.cu", "pair_total<float>"),
    Kernel("pair_rows.cu", "pair_rows<Profile<float, kGaussian>, kWithProduct, 3, 1, 1, 1>"),
]


def plan(spec: Spec) -> Plan | Decline:
    g, n, m, d, t = (spec.sizes[axis] for axis in "gijkt")
    gaussian = spec.params["profile"] == "gaussian"
    if not gaussian or t > 1 or len(spec.results) < 4 or spec.params["per_feature"]:
        return Decline("it would save no pass over the pairs")
    if g > _MOST_BLOCKS:
        return Decline("it has more problems than a grid has blocks")
    of_x, of_y, squares, product = spec.results
    rows = Layout((g, n), (n * (g > 1), int(n > 1)), spec.working, 16)
    rows_bytes = round_up(g * n * ITEMSIZE[spec.working], 256)
    first = dataclasses.replace(
        spec,
        primitive="pair_moment",
        results=(of_x, rows),
        result_axes=(("g", "i", "k"), ("g", "i")),
        params=FrozenMap(spec.params, power=1),
        max_memory=spec.max_memory and max(spec.max_memory - rows_bytes, 0),
    )
    second = dataclasses.replace(
        first,
        sizes=FrozenMap(spec.sizes, i=m, j=n),
        operands=tuple(spec.operands[at] for at in _MIRROR),
        results=(of_y, product),
        params=FrozenMap(first.params, with_product=True),
    )
    along_rows, along_columns = _pair_plan.plan(first), _pair_plan.plan(second)
    if isinstance(along_rows, Decline) or isinstance(along_columns, Decline):
        return Decline("its moments do not fit beside R")
    total = gpu_for(spec.device).bind(
        Kernel("pair_total.cu", f"pair_total<{CTYPE[spec.working]}>"),
        grid=g,
        block=min(round_up(n, 32), _MOST_THREADS),
        pointers=2,
        constants=(n, d, *squares.strides),
    )

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        *operands, x_moments, y_moments, totals, transposed = addresses
        along_rows.run((*operands, x_moments, scratch), scratch + rows_bytes, stream)
        total(stream, scratch, totals)
        mirrored = (operands[at] for at in _MIRROR)
        along_columns.run((*mirrored, y_moments, transposed), scratch + rows_bytes, stream)

    scratch_bytes = rows_bytes + max(along_rows.scratch_bytes, along_columns.scratch_bytes)
    return Plan(run, scratch_bytes, f"{along_rows.description}, from each side")
