"""`fold`. A reorderable one is a tree that is bound by memory, and takes one or two launches.

A team of threads shares an output. Each member folds its share of the elements, with several wide
loads in flight, and the team joins in shared memory. Members are neighbours if the elements are
denser than the outputs; otherwise neighbours take neighbouring outputs. Where there are too few
teams to fill the device, the elements are cut into segments, whose results a second launch folds.
No value stands in for a missing element, so the function needs no identity.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from xkern.plugin import ITEMSIZE, Plan, Spec, UserFunction, nest
from xkern_numba_cuda import _user_code as user
from xkern_numba_cuda._driver import Launch
from xkern_numba_cuda._intrinsics import WARP
from xkern_numba_cuda._kernel import Kernel, grid, kernel_factory, multiprocessors
from xkern_numba_cuda._numba import cuda, device
from xkern_numba_cuda._user_chains import plan_chains
from xkern_numba_cuda._user_code import THREADS, locate

_BLOCK_BITS = THREADS.bit_length() - 1
_IN_FLIGHT = 4
_BLOCKS_PER_MULTIPROCESSOR = 32
_LEAST_LOADS = 16


@kernel_factory
def tree(
    function: UserFunction, source: str, dtype: str, target: str, width: int, ranks: tuple[int, int]
) -> Kernel:
    """The folded loops count *units* of `width` adjacent elements; `tail` elements follow them."""
    apply, convert = user.callable_form(function), user.converter(function, (dtype,) * 2, dtype)
    read, read_one = (user.reader((source,), (dtype,), (1,), n) for n in (width, 1))
    write, unpack, kind = user.writer(target, 1), user.unpacker(dtype), np.dtype(dtype).type

    @device
    def join(x: Any, y: Any) -> Any:
        return convert(apply(x, y))

    @device
    def joined(unit: Any) -> Any:
        value = unit[0][0]
        for lane in range(1, width):
            value = join(value, unit[lane][0])
        return value

    @device
    def share(at: Any, folded: Any, k: int, stop: int, team: int) -> Any:
        value = joined(read(locate(at, k, folded), 0, at))
        k += team
        while k + (_IN_FLIGHT - 1) * team < stop:
            p = read(locate(at, k, folded), 0, at)
            q = read(locate(at, k + team, folded), 0, at)
            r = read(locate(at, k + 2 * team, folded), 0, at)
            s = read(locate(at, k + 3 * team, folded), 0, at)
            value = join(value, join(join(joined(p), joined(q)), join(joined(r), joined(s))))
            k += _IN_FLIGHT * team
        while k < stop:
            value = join(value, joined(read(locate(at, k, folded), 0, at)))
            k += team
        return value

    def body(first: Any, kept: Any, folded: Any, sizes: Any, teams: Any, start: Any) -> None:
        partial = cuda.shared.array(THREADS, kind)
        outputs, units, tail, segments, segment_length, segment_step, started = sizes
        thread, team, slot_bits = cuda.threadIdx.x, 1 << teams[0], _BLOCK_BITS - teams[0]
        if teams[1]:
            member, slot, spacing = thread & (team - 1), thread >> teams[0], 1
        else:
            spacing = 1 << slot_bits
            member, slot = thread >> slot_bits, thread & (spacing - 1)
        groups = ((outputs - 1) >> slot_bits) + 1
        for task in range(cuda.blockIdx.x, groups * segments, cuda.gridDim.x):
            segment, group = divmod(task, groups)
            output, k = (group << slot_bits) + slot, segment * segment_length
            stop = min(k + segment_length, units)
            members = min(team, stop - k) if output < outputs else 0
            at = locate(first, min(output, outputs - 1), kept)
            if member < members:
                partial[thread] = share(at, folded, k + member, stop, team)
            half = team >> 1
            while half:
                cuda.syncthreads()  # The upper half of each team has written what the lower reads.
                if member < half and member + half < members:
                    partial[thread] = join(partial[thread], partial[thread + half * spacing])
                half >>= 1
            if member == 0 and members > 0:
                value = partial[thread]
                for n in range(tail if segment == 0 else 0):
                    value = join(value, read_one(at, units * width + n, at)[0][0])
                write(
                    at[1], segment * segment_step, join(unpack(start), value) if started else value
                )
            cuda.syncthreads()  # The last step of the tree has read before the next task writes.

    parameters = f"2q {3 * ranks[0]}q {3 * ranks[1]}q 7q 2q 2q"
    return Kernel(body, parameters, threads=THREADS, float64=user.is_wide([dtype]))


class _Pass(NamedTuple):
    launch: Launch
    blocks: int
    values: tuple[int, ...]
    segments: int


def _plan_pass(
    spec: Spec,
    source: str,
    alignment: int,
    kept: list[nest.Loop],
    folded: list[nest.Loop],
    most_segments: int,
) -> _Pass:
    function, dtype, initial = (spec.params[name] for name in ("function", "dtype", "initial"))
    *outer, inner = folded
    size, outputs = ITEMSIZE[source], nest.positions(kept)
    width = user.widest([source]) if inner.strides[0] == size else 1
    while width > 1 and (
        alignment % (width * size) or inner.length < width or (outer and inner.length % width)
    ):
        width //= 2
    whole, tail = divmod(inner.length, width)
    folded = [*outer, nest.Loop(whole, (inner.strides[0] * width, 0))]
    units = nest.positions(folded)

    # Teams are wide enough for whole cache lines, and wider while the device has room.
    wanted = _BLOCKS_PER_MULTIPROCESSOR * multiprocessors(spec.device)
    adjacent = outputs == 1 or abs(inner.strides[0]) < abs(kept[-1].strides[0])
    team = min(WARP, 1 << max(0, units.bit_length() - 2)) if adjacent else 1
    most = THREADS if adjacent else THREADS // min(WARP, 1 << (outputs - 1).bit_length())
    while team < most and team * _IN_FLIGHT < units and outputs * team < wanted * THREADS:
        team *= 2
    groups = -(-outputs * team // THREADS)
    segments = max(1, min(wanted // groups, units // (team * _LEAST_LOADS), most_segments))
    segment_length = -(-units // (segments * team)) * team
    segments = -(-units // segment_length)

    target = spec.results[0].dtype
    if segments > 1:
        kept, target, initial = nest.retargeted(kept, ITEMSIZE[dtype]), dtype, None
    kernel = tree(function, source, dtype, target, width, (len(kept), len(folded)))
    sizes = outputs, units, tail, segments, segment_length, outputs, initial is not None
    teams = team.bit_length() - 1, adjacent
    values = (*nest.flattened(kept), *nest.flattened(folded), *sizes, *teams, *nest.words(initial))
    launch = user.launcher(kernel, spec.device, function, (dtype, dtype))
    return _Pass(launch, grid(groups * segments), values, segments)


def plan(spec: Spec) -> Plan:
    if not spec.params["reorderable"]:
        return plan_chains(spec, running=False)
    function, dtype, x = spec.params["function"], spec.params["dtype"], nest.arrays_of(spec)[0]
    kept, folded = nest.loops(spec, "parallel", by=0), nest.loops(spec, "reduced", by=0)
    size = ITEMSIZE[dtype]
    segment_bytes = nest.positions(kept) * size
    most = nest.positions(folded) if spec.max_memory is None else spec.max_memory // segment_bytes
    first = _plan_pass(spec, x.dtype, nest.alignment(x, 0, kept + folded[:-1]), kept, folded, most)
    if first.segments == 1:
        return Plan(
            lambda addresses, _, stream: first.launch(
                stream, first.blocks, *addresses, *first.values
            ),
            description=f"{function} as a tree, in 1 launch",
        )
    kept = nest.resumed(nest.retargeted(kept, size), kept)
    # Only a lone output has its totals side by side, and those start where the scratch does.
    second = _plan_pass(spec, dtype, 16, kept, [nest.Loop(first.segments, (segment_bytes, 0))], 1)

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        first.launch(stream, first.blocks, addresses[0], scratch, *first.values)
        second.launch(stream, second.blocks, scratch, addresses[1], *second.values)

    description = f"{function} as a tree over {first.segments} segments, in 2 launches"
    return Plan(run, first.segments * segment_bytes, description)


def kernels() -> Iterator[Kernel]:
    yield tree(UserFunction(lambda x, y: x + y, {}), "float32", "float32", "float16", 4, (1, 2))
