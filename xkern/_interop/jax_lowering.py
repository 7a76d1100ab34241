"""Lowers a call for XLA: to a callback that launches a backend's plan, or to array code.

A backend is chosen when the function is compiled, since only then is the platform known.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.interpreters import mlir

from xkern._call import Call
from xkern._contract import Array, Device
from xkern._interop import dlpack, streams
from xkern._interop.jax_arrays import LIBRARY
from xkern._interop.library import alignment_of
from xkern._options import Options
from xkern._routing import prepare
from xkern._runners import SCRATCH_ALIGNMENT, ArrayRunner, PointerRunner, Runner
from xkern._wiring import MAX_ALIGNMENT, View

Views = tuple[View | None, ...]


def spread(call: Call, present: Sequence[Any], absent: Any = None) -> list[Any]:
    """One item for each of the call's operands, given those of the operands that it has."""
    items = iter(present)
    return [absent if labels is None else next(items) for labels in call.operands]


def views_of(call: Call, arrays: Sequence[Array]) -> Views:
    return tuple(spread(call, [LIBRARY.view(x) for x in arrays]))


def result_types(call: Call, arrays: Sequence[Array]) -> list[Any]:
    shapes = call.result_shapes(spread(call, [x.shape for x in arrays]))
    return list(map(jax.ShapeDtypeStruct, shapes, map(jnp.dtype, call.result_dtypes)))


@functools.lru_cache(maxsize=1024)
def runner_for(call: Call, views: Views, device: Device, options: Options) -> Runner:
    return prepare(call, views, None, LIBRARY, device, options)


def lower(ctx: Any, *values: Any, call: Call, options: Options) -> Any:
    platform, *others = ctx.platforms or ctx.module_context.platforms
    if others:
        raise NotImplementedError("xkern compiles for one platform at a time; export for each")
    named = [d for d in options.device or () if d.kind == platform and d.ordinal >= 0]
    device = named[0] if named else Device(platform)
    views = views_of(call, ctx.avals_in)
    runner = runner_for(call, views, device, options)
    setting: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
    code: Callable[..., Sequence[Array]]
    if isinstance(runner, PointerRunner):
        code = _Callback(call, views, device, options, runner).stage
    else:
        code = functools.partial(array_code, call, runner)
        if call.working == "float64" and call.primitive.compose is None:
            setting = jax.enable_x64(True)
    with setting:
        return mlir.lower_fun(code, multiple_results=True)(ctx, *values)


def array_code(call: Call, runner: Runner, *arrays: Array) -> Sequence[Array]:
    """The results of a runner that needs no addresses."""
    operands = spread(call, arrays)
    if isinstance(runner, ArrayRunner):
        return runner.compute(operands)
    return runner(operands, [], arrays[0], None)


class _Callback:
    """Launches a plan on XLA's buffers and stream. Calling JAX from there could deadlock."""

    def __init__(
        self, call: Call, views: Views, device: Device, options: Options, runner: PointerRunner
    ) -> None:
        self._call, self._views, self._options = call, views, options
        self._device, self._runner = device, runner
        self._on_host = device.kind == "cpu"
        self._several_gpus = not self._on_host and len(streams.device_names()) > 1
        self._replanned: dict[tuple[Any, ...], PointerRunner] = {}

    def stage(self, *arrays: Array) -> Sequence[Array]:
        types = result_types(self._call, arrays)
        if size := self._runner.scratch_bytes:
            # In rows, because a length must fit 32 bits unless x64 is enabled.
            rows = -(-size // SCRATCH_ALIGNMENT) + 1
            types.append(jax.ShapeDtypeStruct((rows, SCRATCH_ALIGNMENT), np.uint8))
        return buffer_callback(self._launch, types)(*arrays)[: len(self._call.results)]

    def _launch(self, context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        addresses = [*spread(self._call, list(map(_address, inputs)), 0), *map(_address, outputs)]
        runner, scratch = self._runner, 0
        if runner.scratch_bytes:
            scratch = -(-addresses.pop() // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
        device = streams.device_of(addresses[-1]) if self._several_gpus else self._device
        if device != self._device or any(x % MAX_ALIGNMENT for x in addresses):
            runner = self._replan(device, tuple(map(alignment_of, addresses)))
        runner.launch(addresses, scratch, 0 if self._on_host else context.stream)

    def _replan(self, device: Device, alignments: tuple[int, ...]) -> PointerRunner:
        """A plan within the same scratch, for buffers that are not where they were expected."""
        if (device, alignments) not in self._replanned:
            call, count = self._call, len(self._views)
            shapes = call.result_shapes(view and view.shape for view in self._views)
            plain = [*self._views, *map(View.contiguous, shapes, call.result_dtypes)]
            views: list[Any] = [
                view and view._replace(alignment=alignment)
                for view, alignment in zip(plain, alignments, strict=True)
            ]
            runner = prepare(call, views[:count], views[count:], LIBRARY, device, self._options)
            room = self._runner.scratch_bytes
            if not isinstance(runner, PointerRunner) or runner.scratch_bytes > room:
                raise RuntimeError(
                    f"xkern planned {call.primitive} for aligned arrays on {self._device}, and "
                    f"that plan does not suit these on {device}; name it with device=, or copy them"
                )
            self._replanned[device, alignments] = runner
        return self._replanned[device, alignments]


def _address(buffer: Any) -> int:
    # Unlike the array interfaces, DLPack has bfloat16 and is the same on every device.
    return dlpack.address_in(buffer.__dlpack__())
