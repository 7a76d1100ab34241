"""Plans a streamed call, and shares its tiles among devices."""

from __future__ import annotations

import contextlib
import ctypes
import threading
import traceback
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from xkern._contract import Decline, Device, Layout, Plan, Spec
from xkern._errors import BudgetError
from xkern._explain import Explained, Explanation
from xkern._interop.torch_arrays import LIBRARY as TORCH
from xkern._progress import with_progress
from xkern._registry import REFERENCE
from xkern._routing import prepare
from xkern._streaming.pipeline import HostArray, free_bytes, pipeline, resolve_device, storage_dtype
from xkern._streaming.tiling import Tile, Tiling
from xkern._streaming.worker import Job, Worker
from xkern._tiler import Window, tile_count, windows
from xkern._wiring import View

# Larger tiles gain nothing, and the first upload and the last download overlap with no work.
_AMPLE_BYTES = 512 << 20
# Tiles leave at least this share of the budget to the scratch of their backend.
_SCRATCH_SHARE = 4


def plan(spec: Spec) -> Plan | Decline:
    primitive, _ = spec._origin
    devices = [resolve_device(target) for target in spec.targets]
    sharers = max(map(devices.count, devices))
    tiling = Tiling(spec, primitive.cuts(spec.params))
    budget = default_budget(devices) if spec.max_memory is None else spec.max_memory
    share = budget // sharers
    tiles = list(tiling.shrinking())
    for tile in _by_preference(tiling, tiles, share, len(devices)):
        job = _job(tiling, tile, share - tiling.held_bytes(tile))
        with contextlib.suppress(BudgetError):
            inner = _explain(job, devices[0])
            # A composition allocates for itself, so its explanation counts no scratch.
            own = primitive.least_memory(spec) if inner.backend == REFERENCE else 0
            if own <= share - tiling.held_bytes(tile):
                break
    else:
        least = sharers * _least_share(tiling, min(tiles, key=tiling.held_bytes), devices[0])
        return Decline(f"its smallest tile needs {least} bytes", least)
    if inner.backend == REFERENCE and primitive.compose and "carried" in spec.roles.values():
        return Decline("its parts can be cut in time, so they are streamed one by one")

    needed = sharers * (tiling.held_bytes(tile) + max(inner.scratch_bytes, own))

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        # Plans are cached, and the current device and its free memory may have changed since.
        moved = devices != [resolve_device(target) for target in spec.targets]
        stale = moved or (spec.max_memory is None and default_budget(devices) < needed)
        if stale and isinstance(fresh := plan(spec), Plan):
            fresh.run(addresses, scratch, stream)
            return
        pairs = zip((*spec.operands, *spec.results), addresses, strict=True)
        arrays = [layout and _host_array(layout, address) for layout, address in pairs]
        _run(job, devices, arrays)

    count = tile_count(spec, tile, "parallel") * job.steps
    shape = " × ".join(f"{axis}={length}" for axis, length in tile.items())
    description = (
        f"{count} tile{'s' * (count != 1)} of {shape} on {', '.join(map(str, devices))}, moving "
        f"{tiling.moved_bytes(tile)} bytes; each runs on {inner.backend}: {inner.description}"
    )
    return Plan(run, needed, description)


def default_budget(devices: Sequence[Device]) -> int:
    """Half of what is free, which leaves room for the allocator's fragments."""
    return min(free_bytes(d) // 2 if d.kind == "cuda" else _AMPLE_BYTES for d in devices)


def _by_preference(tiling: Tiling, tiles: list[Tile], share: int, workers: int) -> list[Tile]:
    """The tiles that fit, without larger ones that would leave a device or the bus idle."""
    fitting = [t for t in tiles if tiling.held_bytes(t) <= share - share // _SCRATCH_SHARE]
    if not fitting:
        return []
    spread = min(workers, tile_count(tiling.spec, fitting[-1], "parallel"))
    fitting = [t for t in fitting if tile_count(tiling.spec, t, "parallel") >= spread]
    moved = tiling.moved_bytes(fitting[0])
    while (
        len(fitting) > 1
        and tiling.held_bytes(fitting[0]) > _AMPLE_BYTES
        and tiling.held_bytes(fitting[1]) < tiling.held_bytes(fitting[0]) * 1.5
        and tiling.moved_bytes(fitting[1]) <= moved * 1.1
    ):
        del fitting[0]
    return fitting


def _least_share(tiling: Tiling, tile: Tile, device: Device) -> int:
    held, scratch = tiling.held_bytes(tile), 0
    try:
        _explain(_job(tiling, tile, 0), device)
    except BudgetError as error:
        scratch = error.least
    return max(held + scratch, held + held // (_SCRATCH_SHARE - 1))


def _job(tiling: Tiling, tile: Tile, scratch: int) -> Job:
    primitive, options = tiling.spec._origin
    inner = options._replace(
        device=None, max_memory=scratch, stream=None, progress=False, explain=False, namespace=None
    )
    return Job(primitive, tiling, tile, inner)


def _explain(job: Job, device: Device) -> Explanation:
    """How a whole tile would run there. Raises if it cannot."""
    spec, views = job.tiling.spec, []
    for layout, axes in zip(spec.operands, spec.operand_axes, strict=True):
        views.append(layout and _sent_view(layout, [job.tile[a] for a in axes], job.tiling))
    try:
        prepare(job.call(job.tile), views, None, TORCH, device, job.options._replace(explain=True))
    except Explained as stop:
        return stop.explanation
    raise AssertionError("a plan was made in place of its explanation")


def _sent_view(layout: Layout, shape: Sequence[int], tiling: Tiling) -> View:
    strides, step = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda axis: abs(layout.strides[axis])):
        if layout.strides[axis]:
            strides[axis], step = step, step * shape[axis]
    return View(tuple(shape), tuple(strides), tiling.sent_dtype(layout))


def _host_array(layout: Layout, address: int) -> HostArray:
    """The memory at `address`, with length 1 along the axes that share it."""
    dtype = storage_dtype(layout.dtype)
    shape = [n if s else min(n, 1) for n, s in zip(layout.shape, layout.strides, strict=True)]
    if 0 in shape:
        return HostArray(np.empty(shape, dtype), layout.dtype)
    first = np.asarray((ctypes.c_uint8 * dtype.itemsize).from_address(address)).view(dtype)
    strides = [stride * dtype.itemsize for stride in layout.strides]
    return HostArray(as_strided(first, shape, strides), layout.dtype)


def _run(job: Job, devices: Sequence[Device], arrays: Sequence[HostArray | None]) -> None:
    spec = job.tiling.spec
    count = tile_count(spec, job.tile, "parallel") * job.steps
    ticks = iter(with_progress(range(count), count, spec.primitive, spec.progress))
    outers = iter(windows(spec, job.tile, "parallel"))
    turn, stop = threading.Lock(), threading.Event()

    def tick() -> None:
        if stop.is_set():
            raise _Abandoned
        with turn:
            next(ticks, None)

    def share() -> Iterator[Window]:
        while True:
            with turn:
                outer = next(outers, None)
            if outer is None:
                return
            yield outer

    def work(device: Device, mine: Iterable[Window]) -> None:
        worker = None
        try:
            with pipeline(device, max(spec.threads // len(devices), 1)) as lane, torch.no_grad():
                worker = Worker(job, lane, arrays, tick)
                worker.run(mine)
        except _Abandoned:
            pass
        except BaseException as error:
            stop.set()
            # The frames hold tiles, and a notebook keeps its last traceback.
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            if worker:
                worker.release()

    with ThreadPoolExecutor(len(devices), "xkern-device") as pool:
        try:
            others = [pool.submit(work, device, share()) for device in devices[1:]]
            work(devices[0], share())
            for future in others:
                future.result()
        finally:
            stop.set()
    for _ in ticks:
        pass


class _Abandoned(Exception):
    """Ends one device's work, because another's has failed."""
