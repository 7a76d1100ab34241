"""`Kᵀ(K v + w)`, as two products or one fused primitive."""

from __future__ import annotations

import math
from typing import Any

from xkern._arguments import Arguments
from xkern._call import Call
from xkern._contract import Array
from xkern._dispatch import is_taken, least_budget, run
from xkern._dtypes import ITEMSIZE
from xkern._errors import BudgetError
from xkern._ops.kernel_arguments import NO_OFFSETS, Shapes, gather_points, label_arrays
from xkern._ops.shapes import broadcast_batches, cached_by_shape
from xkern._options import Options
from xkern._output import Output, deliver
from xkern._primitives.pairs import PAIR_NORMAL, Profile, matmul_call
from xkern._primitives.pairs_derivative import EXCHANGE
from xkern._registry import registry
from xkern._routing import local_budget

_SURELY_FITS = 1 << 28
# With fewer features, a GPU evaluates a kernel faster than it stores and reads it.
_DEEP = 128


def normal_matmul(options: Options, k: Any, x: Any, y: Any, v: Any, w: Any, out: Any) -> Array:
    if v is None and w is None:
        raise TypeError("v and w are both None; give at least one")
    cut = options.max_memory is not None
    profile, args = gather_points(options, k, x, y, v, w, v is not None and (w is not None or cut))
    calls = _normal_calls(profile, args.shapes, args.dtype, args.working)
    x, y, *parameters, v, w = args.arrays
    if v is None:
        return deliver(args, calls[1], (y, x, *parameters, *NO_OFFSETS, w), out)
    if _may_fuse(args, out):
        call = _fused_call(profile, args.shapes, args.dtype, args.working)
        operands = (x, y, *parameters, *NO_OFFSETS, v, w)
        # On a GPU, composing it would add to the time of a launch.
        if _on_host(args) or is_taken(call, operands, args.options):
            return deliver(args, call, operands, out)
    return _NormalProduct(args, *calls).deliver(out)


def _on_host(args: Arguments) -> bool:
    return args.library.device(args.like).kind == "cpu"


def _may_fuse(args: Arguments, out: Any) -> bool:
    """`pair_normal` has no derivative and cannot be cut, and its composition heeds no budget."""
    library, options = args.library, args.options
    if library.lazy or library.intercepts(args.arrays) or not library.has_namespace:
        return False
    if options.device:
        return False
    if _on_host(args):
        if options.max_memory is not None:
            return False
    elif args.arrays[0].shape[-1] < _DEEP or not library.addressable:
        return False
    elif options.max_memory is not None and out is not None:
        # `is_taken` speaks only for a contiguous result.
        return False
    named = registry().backends.get(options.backend or "")
    return options.backend is None or (named is not None and PAIR_NORMAL.name in named.planners)


@cached_by_shape
def _fused_call(profile: Profile, shapes: Shapes, dtype: str, working: str) -> Call:
    (*points, v, w), batch = label_arrays(shapes)
    result = (*batch, "j", *(["columns"] if "columns" in (v or ()) else []))
    operands = (*points, *NO_OFFSETS, v, w)
    return Call(PAIR_NORMAL, operands, (result,), (dtype,), working, profile.params())


@cached_by_shape
def _normal_calls(profile: Profile, shapes: Shapes, dtype: str, working: str) -> tuple[Call, Call]:
    """The calls of `K v` and of `Kᵀ u`."""
    (*points, v, w), batch = label_arrays(shapes)
    columns = ("columns",) if "columns" in (v or w or ()) else ()
    inner_batch = label_arrays((*shapes[:-1], None))[1]
    inner = matmul_call(
        profile, (*points, *NO_OFFSETS, v), (*inner_batch, "i", *columns), working, working
    )
    x, y = (tuple(EXCHANGE.get(label, label) for label in z or ()) for z in points[:2])
    u = (*(batch if v else (w or ())[: -1 - len(columns)]), "j", *columns)
    operands = (y, x, *points[2:], *NO_OFFSETS, u)
    return inner, matmul_call(profile, operands, (*batch, "i", *columns), dtype, working)


class _NormalProduct:
    """`Kᵀ(K v + w)`, over ranges of the rows of K where `K v + w` would exceed the budget."""

    def __init__(self, args: Arguments, inner: Call, outer: Call) -> None:
        self.args, self.inner, self.outer = args, inner, outer
        self.columns = inner.results[0][-1] == "columns"
        x, y, *parameters, v, w = args.shapes
        sizes = inner.label_sizes((x, y, *parameters, *NO_OFFSETS, v))
        batches = {"x": [sizes[label] for label in inner.results[0] if isinstance(label, int)]}
        self.batch = broadcast_batches({**batches, "w": (w or ())[:-2]})
        self.tail = (sizes["columns"],) if self.columns else ()
        self.shape = (*self.batch, sizes["j"], *self.tail)
        self.rows = sizes["i"]
        # Half of a budget holds K v and K v + w.
        budget = local_budget(args.library, args.like, args.options)
        self.share = None if budget is None else budget // 2
        self.options = args.options._replace(
            max_memory=args.options.max_memory if budget is None else self.share
        )
        self.row_bytes = 2 * math.prod((*self.batch, *self.tail)) * ITEMSIZE[args.working]

    def deliver(self, out: Any) -> Array:
        args = self.args._replace(options=self.options)
        output = None if out is None else Output(args, out, self.shape, args.dtype)
        if output is None and math.prod(self.shape) > _SURELY_FITS:
            self.try_allocating()
        try:
            if self.share is None or self.rows * self.row_bytes <= self.share:
                operands = self.outer_operands(slice(None))
                if output is None:
                    return deliver(args, self.outer, operands)
                return output.fill(self.outer, operands)
            result = self.in_pieces(self.share)
        except BudgetError as error:
            if self.share is None:
                raise
            raise self.refusal(error) from None
        return args.restore(result) if output is None else output.assign(result)

    def try_allocating(self) -> None:
        """A result that is too large for the host fails now, and not after `K v`."""
        library, like = self.args.library, self.args.like
        eager = library.mutable and not library.lazy and not library.intercepts(self.args.arrays)
        if eager and not self.options.explain and library.device(like).kind == "cpu":
            library.empty(self.shape, self.args.dtype, like)

    def in_pieces(self, share: int) -> Array:
        library, working = self.args.library, self.args.working
        partial = self.outer._replace(result_dtypes=(working,))
        step = share // self.row_bytes
        if step == 0:
            raise BudgetError(share, "K v", self.row_bytes)
        total = error = 0
        for start in range(0, self.rows, step):
            # A compensated sum, whose accuracy does not depend on the number of pieces.
            part = run(partial, self.outer_operands(slice(start, start + step)), self.options)[0]
            part = part - error
            before, total = total, total + part
            error = library.detach((total - before) - part)
            error = library.xp.where(library.xp.isfinite(error), error, 0.0)
        return library.xp.astype(total, library.native_dtype(self.args.dtype), copy=False)

    def outer_operands(self, rows: slice) -> tuple[Array | None, ...]:
        x, y, *parameters, v, w = self.args.arrays
        if rows != slice(None):
            rows = slice(rows.start, min(rows.stop, self.rows))
            x = x[..., rows, :]
            w = w if w is None else w[..., rows, :] if self.columns else w[rows]
        (u,) = run(self.inner, (x, y, *parameters, *NO_OFFSETS, v), self.options)
        if w is not None:
            u = u + self.args.library.xp.astype(w, u.dtype, copy=False)
        return (y, x, *parameters, *NO_OFFSETS, u)

    def refusal(self, error: BudgetError) -> BudgetError:
        args = self.args
        x, y, *parameters, v, _ = args.arrays
        one = args.library.full((), 0.0, args.working, args.like)
        u = args.library.xp.broadcast_to(one, (*self.batch, self.rows, *self.tail))
        least = max(
            error.least,
            self.row_bytes,
            least_budget(self.inner, (x, y, *parameters, *NO_OFFSETS, v), self.options),
            least_budget(self.outer, (y, x, *parameters, *NO_OFFSETS, u), self.options),
        )
        return BudgetError(args.options.max_memory, "kernel_normal_matmul", 2 * least)
