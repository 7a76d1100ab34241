"""Records calls of primitives for torch's autograd and its function transforms."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._C import _autograd, _functorch
from torch.autograd import forward_ad

from xkern import _dispatch
from xkern._call import Call
from xkern._contract import Array
from xkern._derivatives import pull_back, push_forward
from xkern._dispatch import Dispatch, execute, keep, run
from xkern._interop.torch_arrays import LIBRARY, is_traced
from xkern._interop.torch_keeping import keeper_for
from xkern._interop.torch_program import Diverged, Replay
from xkern._interop.torch_replay import recorded
from xkern._options import Options
from xkern._runners import Operands

# Recording a rule takes longer than running it, so it waits until the same layouts come again.
_UNSEEN, _SEEN = object(), object()


def run_intercepted(call: Call, operands: Operands, options: Options) -> Sequence[Array]:
    if torch._C._are_functorch_transforms_active():
        return _Transformed.apply(call, options, *operands)
    operands = _unwrapped(operands)
    if not LIBRARY.records(operands):
        return _evaluate(call, operands, options)
    if call.primitive.keeping and LIBRARY.glance(operands):
        keeper = keeper_for(call, operands, options)
        if keeper and (results := keeper(operands)):
            return results
    return Recorded.apply(call, options, *operands)


def compute(call: Call, operands: Operands, options: Options) -> list[Array]:
    """The results for real tensors, each contiguous and in memory of its own."""
    operands = [x.clone() if x is not None and x._is_zerotensor() else x for x in operands]
    present = [x for x in operands if x is not None]
    results = list(execute(LIBRARY, present[0], call, operands, options))
    if call.primitive.compose is None:
        return results
    taken = {x.untyped_storage().data_ptr() for x in present}
    for at, x in enumerate(results):
        if x.untyped_storage().data_ptr() in taken or x.storage_offset() or not x.is_contiguous():
            x = x.clone(memory_format=torch.contiguous_format)
        taken.add(x.untyped_storage().data_ptr())
        results[at] = x.detach()
    return results


def vjp(function: Callable[..., Any], *primals: Array) -> tuple[Any, Callable[..., Any]]:
    """`torch.func.vjp`, which by itself refuses to run under hooks on saved tensors."""
    with _without_saving_hooks():
        value, pull = torch.func.vjp(function, *primals)
    return value, _without_saving_hooks()(pull)


@contextlib.contextmanager
def _without_saving_hooks() -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        while hooks := _autograd._top_saved_tensors_default_hooks(True):
            _autograd._pop_saved_tensors_default_hooks()
            restore.callback(_autograd._push_saved_tensors_default_hooks, *hooks)
        yield


def _evaluate(call: Call, operands: Operands, options: Options) -> tuple[Array, ...]:
    if is_traced(operands) and not options.explain:
        from xkern._interop.torch_operator import OPERATOR, arguments

        return tuple(OPERATOR(*arguments(call, operands, options)))
    return tuple(compute(call, operands, options))


def _save(ctx: Any, call: Call, options: Options, operands: Operands, results: Operands) -> None:
    ctx.call, ctx.options, ctx.kept = call, options, None
    ctx.set_materialize_grads(False)
    saved = (*operands, *results) if call.primitive.reads_results(call) else operands
    ctx.save_for_backward(*saved)
    # A compiled graph starts forward mode without setting the level.
    if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        ctx.save_for_forward(*saved)


def _split(call: Call, saved: Operands) -> tuple[Operands, Operands]:
    """The operands and results. Results that were not saved have only their shape and type."""
    saved, count = _unwrapped(saved), len(call.operands)
    if saved[count:]:
        return saved[:count], saved[count:]
    like = next(x for x in saved if x is not None)
    shapes = call.result_shapes(None if x is None else x.shape for x in saved)
    pairs = zip(shapes, call.result_dtypes, strict=True)
    return saved, [LIBRARY.empty((), dtype, like).expand(shape) for shape, dtype in pairs]


def _unwrapped(tensors: Operands) -> list[Array | None]:
    """Without the wrappers of transforms that have ended."""
    return [None if x is None else _functorch.unwrap_if_dead(x) for x in tensors]


def _seeds(tensors: Operands) -> list[Array | None]:
    """Tangents or cotangents, with None for symbolic zeros."""
    return _unwrapped([None if x is None or x._is_zerotensor() else x for x in tensors])


def _without_autocast(like: Array) -> contextlib.AbstractContextManager[Any]:
    active = torch._C._is_any_autocast_enabled()
    return LIBRARY.computing(like) if active else contextlib.nullcontext()


def _backward(ctx: Any, *cotangents: Array | None) -> tuple[Array | None, ...]:
    if torch.compiler.is_dynamo_compiling():
        # A compiled function has called `backward` on a graph that was recorded eagerly.
        return torch.compiler.disable(_backward)(ctx, *cotangents)
    saved, kept = ctx.saved_tensors, ctx.kept and ctx.kept.array
    if ctx.kept and not _autograd._get_current_graph_task_keep_graph():
        ctx.kept = None
    needed = ctx.needs_input_grad[2:]
    return None, None, *pull(ctx.call, saved, cotangents, kept, needed, ctx.options)[0]


def pull(
    call: Call,
    saved: Operands,
    cotangents: Operands,
    kept: Array | None,
    needed: Sequence[bool],
    options: Options,
) -> tuple[Operands, Replay | None]:
    """The operands' gradients, and the replay that gave them, if one did."""
    arrays = (*saved, *cotangents, kept)
    seen = LIBRARY.glance(arrays) if call.primitive.replays else None
    if not seen or seen[2]:
        kept = None
    elif not torch._C._is_any_autocast_enabled():
        key = (call, needed, options, seen[0])
        replay = _dispatch._runners.get(key, _UNSEEN)
        if type(replay) is Replay:
            try:
                return replay.run(*arrays), replay
            except Diverged:
                pass
        elif replay is _SEEN:
            gradients, replay = _record(call, saved, (*cotangents, kept), needed, options)
            keep(key, replay)
            return gradients, None
        # Under a budget or in a stream, a rule may look at what fits.
        elif replay is _UNSEEN and options.max_memory is None and not options.device:
            keep(key, _SEEN)
    return _pull_by_rule(call, saved, cotangents, kept, needed, options), None


def _record(
    call: Call, saved: Operands, others: Operands, needed: Sequence[bool], options: Options
) -> tuple[Operands, Replay | None]:
    """The `others` are the cotangents, and what was kept."""
    count, placeholders = len(call.operands), _split(call, saved)[1]

    def rule(inputs: Operands, dispatch: Dispatch) -> Operands:
        operands, results = inputs[:count], inputs[count : len(saved)] or placeholders
        *seeds, kept = inputs[len(saved) :]
        return pull_back(LIBRARY, call, operands, results, seeds, needed, options, dispatch, kept)

    return recorded(rule, (*saved, *others))


def _pull_by_rule(
    call: Call,
    saved: Operands,
    cotangents: Operands,
    kept: Array | None,
    needed: Sequence[bool],
    options: Options,
) -> Operands:
    operands, results = _split(call, saved)

    def by_rule(seeds: Operands) -> Operands:
        return pull_back(LIBRARY, call, operands, results, seeds, needed, options, kept=kept)

    with _without_autocast(results[0]):
        gradients = _over_legacy_batches(by_rule, _seeds(cotangents))
    if not any(x is not None and x._is_zerotensor() for x in cotangents):
        return gradients
    # Autograd takes None for an operand that was not used, and a zero is a use.
    return [
        torch.zeros_like(x) if need and x is not None and gradient is None else gradient
        for x, need, gradient in zip(operands, needed, gradients, strict=True)
    ]


def _over_legacy_batches(pull: Callable[[Operands], Operands], seeds: Operands) -> Operands:
    """`pull(seeds)`. With `is_grads_batched`, autograd's own older vmap has wrapped the seeds."""
    if not any(x is not None and _functorch.is_legacy_batchedtensor(x) for x in seeds):
        return pull(seeds)
    # A tensor that is not mapped at level 1, the outermost, comes out with an empty first axis.
    opened = {at: torch._remove_batch_dim(x, 1, 0, 0) for at, x in _given(seeds).items()}
    mapped = {at: x for at, x in opened.items() if x.shape[0]}
    if not mapped or any(map(_functorch.is_legacy_batchedtensor, mapped.values())):
        raise NotImplementedError("xkern cannot nest is_grads_batched; use torch.func.vmap")
    count = 0

    def one(replaced: dict[int, Array]) -> dict[int, Array]:
        nonlocal count
        gradients = pull([replaced.get(at, x) for at, x in enumerate(seeds)])
        count = len(gradients)
        return _given(gradients)

    found = torch.func.vmap(one)(mapped)
    return [torch._add_batch_dim(found[at], 0, 1) if at in found else None for at in range(count)]


def _given(tensors: Operands) -> dict[int, Array]:
    return {at: x for at, x in enumerate(tensors) if x is not None}


def _jvp(ctx: Any, *tangents: Array | None) -> tuple[Array | None, ...]:
    kinds = [level.key() for level in _functorch.get_interpreter_stack() or ()]
    if kinds.count(_functorch.TransformType.Jvp) > 1:
        # torch does not pass outer tangents through this method, and would give zeros.
        raise NotImplementedError(
            "xkern has no forward-mode derivative of a forward-mode derivative in torch; "
            "take one of the two in reverse mode, as torch.func.hessian does"
        )
    operands, results = (
        [None if x is None else forward_ad.unpack_dual(x, level=0).primal for x in part]
        for part in _split(ctx.call, ctx.saved_tensors)
    )
    with _without_autocast(results[0]):
        pushed = push_forward(
            LIBRARY, vjp, ctx.call, operands, results, _seeds(tangents[2:]), ctx.options
        )
    return tuple(pushed)


class Recorded(torch.autograd.Function):
    """A call under autograd alone. It has no `setup_context`, which triples the cost of `apply`."""

    @staticmethod
    def forward(ctx: Any, call: Call, options: Options, *operands: Array) -> tuple[Array, ...]:
        results = _evaluate(call, operands, options)
        _save(ctx, call, options, operands, results)
        return results

    backward = staticmethod(_backward)
    jvp = staticmethod(_jvp)


class _Finished(torch.autograd.Function):
    """A call under reverse-mode autograd alone, whose kernel has been started already."""

    @staticmethod
    def forward(
        ctx: Any, described: tuple[Call, Options], results: Sequence[Array], *operands: Array
    ) -> tuple[Array, ...]:
        call, options = described
        _save(ctx, call, options, operands, results)
        return tuple(results)

    backward = staticmethod(_backward)


# `Function.apply` adds only what concerns the transforms of `torch.func`.
record = super(torch.autograd.Function, _Finished).apply


class _Transformed(torch.autograd.Function):
    """A call under the transforms of `torch.func`."""

    @staticmethod
    def forward(call: Call, options: Options, *operands: Array) -> tuple[Array, ...]:
        return _evaluate(call, operands, options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Array, ...]) -> None:
        _save(ctx, inputs[0], inputs[1], inputs[2:], output)

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[Any, ...], call: Call, options: Options, *operands: Array
    ) -> tuple[tuple[Array, ...], int]:
        return tuple(run(call.mapped(in_dims[2:]), operands, options)), 0

    backward = staticmethod(_backward)
    jvp = staticmethod(_jvp)
