"""Chooses the backend for a call, and turns its plan into a runner."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from xkern._call import Call, Composition
from xkern._contract import Array, ArrayPlan, Backend, Decline, Device, FrozenMap, Plan, Spec
from xkern._dtypes import ITEMSIZE
from xkern._errors import BackendError, BudgetError
from xkern._explain import Explained, Explanation
from xkern._interop.library import Library
from xkern._options import Options, usable_cores
from xkern._registry import REFERENCE, load_planner, registry, why_unavailable
from xkern._runners import (
    SCRATCH_ALIGNMENT,
    ArrayRunner,
    CopyingRunner,
    FillingRunner,
    PointerRunner,
    Runner,
)
from xkern._tiler import tiled_plan
from xkern._wiring import View, Wiring


class _Choice(NamedTuple):
    name: str
    plan: Plan | ArrayPlan
    spec: Spec
    wiring: Wiring


def prepare(
    call: Call,
    operands: Sequence[View | None],
    results: Sequence[View] | None,
    library: Library,
    device: Device,
    options: Options,
) -> Runner:
    """A runner for arrays with these layouts. Results are contiguous unless they are given."""
    check_backend(options)
    targets = streaming_targets(options, device)
    shapes = [view and view.shape for view in operands]
    if results is None:
        results = list(map(View.contiguous, call.result_shapes(shapes), call.result_dtypes))
    lengths = call.label_sizes(shapes)
    if any(n == 0 and label not in call.primitive.may_be_empty for label, n in lengths.items()):
        if options.explain:
            name = options.backend or REFERENCE
            raise Explained(Explanation(name, call.primitive.name, device, "an empty call"))
        return FillingRunner(results, call.primitive.empty_value(call.params), library)

    search = _Search(call, operands, results, library, device, targets, options)
    choice = search.among_backends() or search.reference()
    copied = search.copied if choice.name != REFERENCE else []
    if options.explain:
        raise Explained(
            Explanation(
                choice.name,
                call.primitive.name,
                device,
                choice.plan.description,
                scratch_bytes=choice.plan.scratch_bytes,
                copied_bytes=search.copy_bytes if any(copied) else 0,
                launches=choice.wiring.length(choice.wiring.loops),
                declined={name: why.reason for name, why in search.declined.items()},
            )
        )
    search.warn_of_fallback(choice.name)
    runner: Runner
    if isinstance(choice.plan, Plan):
        runner = PointerRunner(choice.plan, choice.spec, choice.wiring, library, options.stream)
    else:
        composed = choice.name == REFERENCE and call.primitive.compose is not None
        runner = ArrayRunner(choice.plan, choice.wiring, library, in_place=not composed)
    runner.backend = choice.name
    return CopyingRunner(runner, library, copied) if any(copied) else runner


def streaming_targets(options: Options, device: Device) -> tuple[Device, ...]:
    """The devices to stream through; none if the arrays are computed on where they are."""
    wanted = options.device or ()
    if all(d.kind == device.kind and d.ordinal in (-1, device.ordinal) for d in wanted):
        return ()
    if device.kind != "cpu":
        raise ValueError(
            f"device names another device than the arrays' {device}, and only host arrays are "
            "streamed; move the arrays, or leave out device"
        )
    return wanted


def local_budget(library: Library, like: Array, options: Options) -> int | None:
    """The bound on the arrays that an operation makes beside `like`, between its primitives.

    There is none if they are lazy, or stay on the host while the budget is another device's.
    """
    if options.max_memory is None or library.lazy:
        return None
    device = library.device(like)
    return (
        None if device.kind == "cpu" and streaming_targets(options, device) else options.max_memory
    )


def first_to_offer(
    primitives: frozenset[str], library: Library, device: Device, options: Options
) -> str | None:
    """The name of the first backend that would be asked for one of them, on arrays not streamed."""
    for backend in _in_order(options.namespace or library.name):
        named = options.backend in (None, backend.name)
        serves = backend.devices is None or device.kind in backend.devices
        serves &= backend.namespaces is None or library.name in backend.namespaces
        if named and serves and primitives & {*backend.planners} and not why_unavailable(backend):
            return backend.name
    return None


def _in_order(namespace: str) -> list[Backend]:
    return sorted(registry().backends.values(), key=lambda each: namespace not in each.first_for)


def check_backend(options: Options) -> None:
    found = registry()
    if options.backend in (None, REFERENCE, *found.backends):
        return
    for status in found.skipped:
        if status.name == options.backend:
            raise BackendError(f"the backend {status.name!r} was skipped: {status.reason}")
    names = ", ".join([*found.backends, REFERENCE])
    raise BackendError(f"backend is {options.backend!r}, which is not installed; choose {names}")


class _Search:
    """Asks the backends in turn, and keeps their reasons for declining."""

    def __init__(
        self,
        call: Call,
        operands: Sequence[View | None],
        results: Sequence[View],
        library: Library,
        device: Device,
        targets: tuple[Device, ...],
        options: Options,
    ) -> None:
        self.targets = targets
        self.call, self.operands, self.results = call, operands, results
        self.library, self.device, self.options = library, device, options
        self.namespace = options.namespace or library.name
        self.declined: dict[str, Decline] = {}
        self.copied = [view is not None and not view.direct for view in operands]
        self.copy_bytes = sum(
            math.prod(view.distinct_shape()) * ITEMSIZE[view.dtype]
            for view in operands
            if view is not None and not view.direct
        )

    def among_backends(self) -> _Choice | None:
        named, budget = self.options.backend, self.options.max_memory
        # When a call is streamed, the name is that of the backend for its tiles.
        backends = [
            backend
            for backend in _in_order(self.namespace)
            if (backend.scheduler if self.targets else named in (None, backend.name))
        ]
        # What the core itself takes out of the budget.
        taken = self.copy_bytes + (SCRATCH_ALIGNMENT if self.device.kind == "cpu" else 0)
        taken = 0 if self.targets else taken
        wiring = Wiring(self.call, [view and _plain(view) for view in self.operands], self.results)
        spec = self._spec(wiring, None if budget is None else max(budget - taken, 0))
        for backend in backends:
            reason = self._mismatch(backend)
            planner = backend.scheduler if self.targets else backend.planners.get(spec.primitive)
            plan = Decline(reason or "") if reason or not planner else load_planner(planner)(spec)
            if isinstance(plan, Decline):
                least = None if plan.min_memory is None else plan.min_memory + taken
                self.declined[backend.name] = Decline(plan.reason, least)
            elif isinstance(plan, ArrayPlan) and not self.library.has_namespace:
                self.declined[backend.name] = Decline("it needs arrays with a namespace")
            elif (
                budget is not None
                and not self.targets
                and (need := self._need(plan, taken)) > budget
            ):
                self.declined[backend.name] = Decline(f"it needs {need} bytes", need)
            else:
                return _Choice(backend.name, plan, spec, wiring)
        return None

    def reference(self) -> _Choice:
        """The core's own code, if the call may use it; otherwise the error."""
        primitive, library, options = self.call.primitive, self.library, self.options
        wiring = Wiring(self.call, self.operands, self.results)
        spec = self._spec(wiring, options.max_memory)
        plan: ArrayPlan | Decline
        if not library.has_namespace:
            plan = Decline(f"{library.title} arrays have no array namespace")
        elif compose := primitive.compose:
            inner = Composition(spec, library, options)
            plan = ArrayPlan(lambda x, _: inner.in_full(compose(inner, x)), 0, "other primitives")
            return _Choice(REFERENCE, plan, spec, wiring)
        elif self.targets or options.backend not in (None, REFERENCE):
            raise self._failure()
        elif primitive.reference is None:
            plan = Decline(f"{primitive} needs a compiler")
        else:
            plan = tiled_plan(spec, primitive.reference(library.xp, spec))
        if isinstance(plan, ArrayPlan):
            return _Choice(REFERENCE, plan, spec, wiring)
        if options.backend in (None, REFERENCE):
            self.declined[REFERENCE] = plan
        raise self._failure()

    def warn_of_fallback(self, name: str) -> None:
        if self.device.kind != "cuda" or self.options.backend or self.call.primitive.compose:
            return
        if name == REFERENCE or registry().backends[name].fallback:
            _warn_once(name)

    def _need(self, plan: Plan | ArrayPlan, taken: int) -> int:
        return plan.scratch_bytes + taken if plan.scratch_bytes else self.copy_bytes

    def _mismatch(self, backend: Backend) -> str | None:
        if self.targets:
            hidden = f"{self.library.title} arrays do not expose their memory"
            return why_unavailable(backend) if self.library.addressable else hidden
        if backend.devices is not None and self.device.kind not in backend.devices:
            kinds = " or ".join(sorted(backend.devices))
            absent = self.options.backend and why_unavailable(backend)
            return absent or f"it runs on {kinds}, and the arrays are on {self.device}"
        if backend.namespaces is not None and self.library.name not in backend.namespaces:
            return f"it takes {' or '.join(sorted(backend.namespaces))} arrays"
        if not self.library.addressable and backend.namespaces is None:
            return f"{self.library.title} arrays do not expose their memory"
        if self.call.primitive.name not in backend.planners:
            return f"it does not offer {self.call.primitive}"
        return why_unavailable(backend)

    def _spec(self, wiring: Wiring, budget: int | None) -> Spec:
        primitive, params = self.call.primitive, dict(self.call.params)
        # A plugin may rely on getting just the params that its primitive lists.
        may_wait, hints = params.pop("may_wait", None), params.pop("hints", FrozenMap())
        return Spec(
            primitive=primitive.name,
            namespace=self.namespace,
            device=self.device,
            sizes=FrozenMap({a: wiring.length(group) for a, group in wiring.groups.items()}),
            roles=primitive.roles,
            operands=tuple(array and wiring.layout(array) for array in wiring.operands),
            operand_axes=primitive.operand_axes,
            results=tuple(map(wiring.layout, wiring.results)),
            result_axes=primitive.result_axes,
            params=FrozenMap(params),
            working=self.call.working,
            max_memory=budget,
            threads=self.options.threads or usable_cores(),
            requested=self.options.backend is not None,
            progress=self.options.progress,
            targets=self.targets,
            may_wait=may_wait,
            hints=hints,
            _origin=(primitive, self.options),
        )

    def _failure(self) -> Exception:
        needs = [why.min_memory for why in self.declined.values() if why.min_memory is not None]
        if needs:
            return BudgetError(self.options.max_memory, self.call.primitive.name, min(needs))
        reasons = "; ".join(f"{name}: {why.reason}" for name, why in self.declined.items())
        named = self.options.backend and not self.targets
        who = f"the backend {self.options.backend!r} cannot" if named else ""
        return BackendError(f"{who or 'no backend can'} run this call ({reasons})")


def _plain(view: View) -> View:
    """The layout that `Library.compact` gives to an array that kernels cannot read."""
    if view.direct:
        return view
    copy = View.contiguous(view.distinct_shape(), view.dtype)
    strides = tuple(new if old else 0 for old, new in zip(view.strides, copy.strides, strict=True))
    return copy._replace(shape=view.shape, strides=strides)


@functools.cache
def _warn_once(name: str) -> None:
    warnings.warn(
        f"xkern is using {name!r} for GPU arrays, which is much slower than its CUDA kernels; "
        "install its `cuda12` or `cuda13` extra, or see why with xkern.explain",
        RuntimeWarning,
        stacklevel=2,
    )
