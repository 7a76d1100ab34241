"""The plan of all three pair primitives: one kernel, and a merge if the columns are cut."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence

from xkern.plugin import ITEMSIZE, Layout, Plan, Spec, UserFunction
from xkern_numba_cuda._kernel import grid, multiprocessors
from xkern_numba_cuda._memory import DTYPE_CODE
from xkern_numba_cuda._pair_operands import OPERANDS, THREADS, Variant, merge
from xkern_numba_cuda._pair_profiles import PROFILES
from xkern_numba_cuda._pair_rows import rows

_X, _Y, _SIGMA, _GAMMA, _BETA, _C, _D, _V, _G, _W, _RESULT = range(11)
_FEW = 8
# Below this much work for a multiprocessor, a general kernel saves a compilation and loses little.
_SMALL = 2**21
_MOST_OUTPUTS = 128
_BLOCKS_PER_MULTIPROCESSOR = 64
_MAX_SEGMENTS = 1024
_LEAST_SEGMENT = 128
# Beyond so many features, a plain sum of a distance's chunks could miss the bound.
_LONG = 2048
# And beyond so many vectors, a plain sum of `G·V`.
_MANY_VECTORS = 64


@functools.lru_cache(maxsize=256)
def _user_function(python: Callable[[float], float]) -> UserFunction:
    return UserFunction(python, {})


def _variant(spec: Spec, form: str, vectors: int, width: int) -> Variant:
    params = spec.params
    g, n, m, d = (spec.sizes[axis] for axis in "gijk")
    general = Variant(
        form,
        _user_function(params["function"]) if params["profile"] == "user" else None,
        spec.working,
        dot=params["form"] == "dot",
        offsets=True,
        power=params.get("power", 1),
        dense=form == "moment" and spec.operands[_W] is not None,
        outputs=_MOST_OUTPUTS if form in ("sum", "moment") else 1,
        compensated=params["form"] != "dot" and d > _LONG,
        many_vectors=form == "moment" and vectors > _MANY_VECTORS,
    )
    if g * n * m * (d + vectors) < _SMALL * multiprocessors(spec.device):
        return general
    special = general._replace(
        profile=general.profile or params["profile"],
        degree=params["degree"],
        offsets=form == "log" or any(spec.operands[at] is not None for at in (_C, _D)),
    )
    if max(d, vectors) > _FEW:
        return special
    return special._replace(features=d, vectors=vectors, outputs=width)


def _operand(layout: Layout | None, axes: tuple[str, ...]) -> list[int]:
    if layout is None:
        return [0] * 5
    batch, *rest = layout.strides
    row, inner = (0, *rest) if axes == ("g", "k") else (*rest, 0, 0)[:2]
    return [0, DTYPE_CODE[layout.dtype], batch, row, inner]


def plan(spec: Spec) -> Plan:
    form = {"pair_matrix": "matrix", "pair_matmul": "sum", "pair_moment": "moment"}[spec.primitive]
    form = "log" if spec.params.get("log") else form
    g, n, m, d = (spec.sizes[axis] for axis in "gijk")
    vectors = spec.sizes.get("t", 1)
    width = d if form == "moment" else vectors
    variant = _variant(spec, form, vectors, width)

    # Each of the call's addresses, and the kernel's operand that it belongs to.
    slots = [*range(len(spec.operands)), *range(_RESULT, _RESULT + len(spec.results))]
    operands = [_operand(None, ()) for _ in range(OPERANDS)]
    layouts, axes = (*spec.operands, *spec.results), (*spec.operand_axes, *spec.result_axes)
    if form == "matrix" and abs(spec.results[0].strides[2]) < abs(spec.results[0].strides[1]):
        # The formula is symmetric in its two clouds, and neighbouring threads store along i.
        slots[_X], slots[_Y], slots[_C], slots[_D], n, m = _Y, _X, _D, _C, m, n
        batch, down, across = spec.results[0].strides
        layouts = (*spec.operands, spec.results[0]._replace(strides=(batch, across, down)))
    for slot, layout, own_axes in zip(slots, layouts, axes, strict=True):
        operands[slot] = _operand(layout, own_axes)

    tasks = g * -(-n // THREADS) * -(-width // variant.outputs)
    segment_bytes = 0 if form == "matrix" else ITEMSIZE[spec.working] * g * n * (width + 1)
    wanted = _BLOCKS_PER_MULTIPROCESSOR * multiprocessors(spec.device)
    segments = min(-(-wanted // tasks), _MAX_SEGMENTS, m // _LEAST_SEGMENT)
    if spec.max_memory is not None and segment_bytes:
        segments = min(segments, spec.max_memory // segment_bytes)
    span = variant.span
    length = -(-m // (max(segments, 1) * span)) * span
    segments = -(-m // length)

    user = variant.profile
    with (
        user.compiling([spec.working])
        if isinstance(user, UserFunction)
        else contextlib.nullcontext()
    ):
        launches = [(rows(variant).launcher(spec.device), grid(tasks * segments))]
    merged = segments > 1 and form != "matrix"
    if merged:
        launch = merge(spec.working, form == "log").launcher(spec.device)
        launches.append((launch, grid(g * n * (width + 1), THREADS)))
    template = [value for operand in operands for value in operand]
    template += [g, n, m, d, vectors, width, spec.params.get("symmetric", 0)]
    code = 0 if isinstance(user, UserFunction) else PROFILES.index(spec.params["profile"])
    template += [code, spec.params["degree"], segments, length]

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        values = [*template, scratch]
        for slot, address in zip(slots, addresses, strict=True):
            values[5 * slot] = address
        for launch, blocks in launches:
            launch(stream, blocks, *values)

    description = f"a thread for each row, in {spec.working}"
    if not merged:
        return Plan(run, 0, description)
    return Plan(run, segments * segment_bytes, f"{description}, columns in {segments} segments")
