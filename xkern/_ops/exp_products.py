"""`exp_matmul`, `log_exp_matmul` and `exp_cost_sum`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Unpack

from xkern._arguments import Arguments, gather
from xkern._call import Call, Labels, Shape, batch_labels
from xkern._contract import Array
from xkern._dispatch import least_budget, remember, repeat, run
from xkern._dtypes import ITEMSIZE
from xkern._entry import enter
from xkern._errors import BudgetError
from xkern._ops.shapes import broadcast_batches, cached_by_shape
from xkern._options import OptionKeywords, Options
from xkern._output import Output, deliver
from xkern._primitives.exp_dot import exp_dot_call
from xkern._routing import local_budget

_NAMES = ("a", "c", "d", "u")
_SIGNS = (1, -1, 1)


def exp_matmul(
    a: Array,
    c: Array | None = None,
    d: Array | None = None,
    u: Array | None = None,
    *,
    out: Array | None = None,
    **options: Unpack[OptionKeywords],
) -> Array:
    """`v[..., n] = Σ_m exp(-a[..., n, m] + c[..., m] + d[..., n]) · u[..., m]`.

    The usual call has one `a` of shape (n, m) and a batch of vectors; leading axes broadcast.
    Omitted `c` and `d` are 0 and omitted `u` is 1, and each may be a single number.

    `a`, `c` and `d` may lie far outside the range of `exp`: nothing overflows unless a term or
    the result does. A term with `a = +inf`, `c = -inf`, `d = -inf` or `u = 0` is exactly 0,
    whatever its other parts are. With t the terms and ε the precision of the working type, each
    output's error is at most `8ε · Σ |t| · (8 + |a| + |c| + |d|)`.

    The result has the library and device of the inputs, and goes into `out` if that is given.
    `xkern.options` describes the other keywords.
    """
    return enter(_product, options, a, c, d, u, out, False)


def log_exp_matmul(
    a: Array,
    c: Array | None = None,
    d: Array | None = None,
    *,
    out: Array | None = None,
    **options: Unpack[OptionKeywords],
) -> Array:
    """`log(exp_matmul(a, c, d))`, finite however large the exponents.

    A row whose terms are all masked gives `-inf`. No term is lost to underflow.
    """
    return enter(_product, options, a, c, d, None, out, True)


def exp_cost_sum(
    a: Array,
    c: Array | None = None,
    d: Array | None = None,
    *,
    out: Array | None = None,
    **options: Unpack[OptionKeywords],
) -> Array:
    """`s[...] = Σ_n Σ_m exp(-a + c + d) · a`, with the arguments of `exp_matmul`.

    With `a = cost / eps`, and Sinkhorn's scaled potentials as `c` and `d`, `eps · s` is the cost
    of the transport plan. A term with `a = +inf`, `c = -inf` or `d = -inf` is exactly 0.
    """
    return enter(_cost_sum, options, a, c, d, out)


def _product(options: Options, a: Any, c: Any, d: Any, u: Any, out: Any, log: bool) -> Array:
    name, given = "log_exp_matmul" if log else "exp_matmul", (a, c, d, u)
    if out is None and (results := repeat(name, (c, a, d, u, None, None), a, options)):
        return results[0]
    args = gather(_NAMES, given, options)
    call = _product_call(args.shapes, args.dtype, args.working, log)
    a, c, d, u = args.arrays
    operands = c, a, d, u, None, None
    result = deliver(args, call, operands, out)
    if out is None and args.arrays is given:
        remember(name, call, operands, a, options)
    return result


@cached_by_shape
def _product_call(shapes: Sequence[Shape | None], dtype: str, working: str, log: bool) -> Call:
    (a, c, d, u), batch = _labels(shapes)
    return exp_dot_call(
        (c, a, d, u, None, None), (*batch, "n"), dtype, working, signs=_SIGNS, log=log
    )


def _cost_sum(options: Options, a: Any, c: Any, d: Any, out: Any) -> Array:
    args = gather(_NAMES, (a, c, d, None), options)
    rows, total = _cost_calls(args.shapes, args.dtype, args.working)
    args = _with_wide_costs(args)
    a, c, d, _ = args.arrays
    operands = (c, a, d, None, a, None)
    ((*batch, n),) = rows.result_shapes(None if x is None else x.shape for x in operands)
    output = None if out is None else Output(args, out, tuple(batch), args.dtype)
    budget = local_budget(args.library, args.like, args.options)
    row_bytes = math.prod(batch) * ITEMSIZE[args.working]
    # Half of a budget holds the row sums, and half is for the kernels.
    half = None if budget is None else budget // 2
    if half is not None:
        args = args._replace(options=args.options._replace(max_memory=half))
    try:
        if half is not None and n * row_bytes > half and n > 1 and args.library.has_namespace:
            result = _cost_in_pieces(args, rows, total, row_bytes)
            return args.restore(result) if output is None else output.assign(result)
        sums = (None, None, None, run(rows, operands, args.options)[0], None, None)
        return deliver(args, total, sums) if output is None else output.fill(total, sums)
    except BudgetError as error:
        row = args.library.empty((*(1 for _ in batch), n), args.working, args.like)
        others = ((rows, operands), (total, (None, None, None, row, None, None)))
        least = max(
            error.least, *(least_budget(call, arrays, args.options) for call, arrays in others)
        )
        least *= 1 if half is None else 2
        raise BudgetError(options.max_memory, "exp_cost_sum", least) from None


def _with_wide_costs(args: Arguments) -> Arguments:
    """With a half-precision `a` in float32, if it may be differentiated.

    `a` is both exponent and weight. Its two gradients cancel near 1, so they must be added before
    they are rounded.
    """
    library, (a, *others) = args.library, args.arrays
    if library.dtype(a) not in ("float16", "bfloat16") or library.lazy:
        return args
    # JAX may differentiate a function after it has traced it.
    if not (library.records([a]) if library.mutable else not library.concrete(a)):
        return args
    return args._replace(arrays=[library.xp.astype(a, library.native_dtype("float32")), *others])


def _cost_in_pieces(args: Arguments, rows: Call, total: Call, row_bytes: int) -> Array:
    """The sum over ranges of rows, joined pairwise, where all row sums would exceed the budget."""
    a, c, d, _ = args.arrays
    options = args.options
    share = options.max_memory or 0
    partial = total._replace(result_dtypes=(args.working,))

    def between(start: int, stop: int) -> Array:
        if (stop - start) * row_bytes > share and stop - start > 1:
            middle = (start + stop) // 2
            return between(start, middle) + between(middle, stop)
        part = a[..., start:stop, :]
        shift = d if d is None or d.ndim == 0 else d[..., start:stop]
        (sums,) = run(rows, (c, part, shift, None, part, None), options)
        return run(partial, (None, None, None, sums, None, None), options)[0]

    whole = between(0, a.shape[-2])
    rounding = total._replace(operands=(None, None, None, total.results[0], None, None))
    return run(rounding, (None, None, None, whole, None, None), options)[0]


@cached_by_shape
def _cost_calls(shapes: Sequence[Shape | None], dtype: str, working: str) -> tuple[Call, Call]:
    (a, c, d, _), batch = _labels(shapes)
    rows, operands = (*batch, "n"), (c, a, d, None, a, None)
    return (
        exp_dot_call(operands, rows, working, working, signs=_SIGNS, zero_masks=False),
        exp_dot_call((None, None, None, rows, None, None), batch, dtype, working),
    )


def _labels(shapes: Sequence[Shape | None]) -> tuple[list[Labels | None], Labels]:
    """Check the shapes of a, c, d and u, and label their axes and those of the batch."""
    a = shapes[0]
    if a is None:
        raise TypeError("a is None; expected an array of shape (..., n, m)")
    if len(a) < 2:
        raise ValueError(f"a has shape {tuple(a)}; expected (..., n, m): use a[None] for one row")
    batches = {"a": a[:-2]}
    labels: list[Labels | None] = [(*batch_labels(len(a) - 2), "n", "m")]
    for name, shape in zip(_NAMES[1:], shapes[1:], strict=True):
        if not shape:
            labels.append(None if shape is None else ())
            continue
        axis, length, what = ("n", a[-2], "rows") if name == "d" else ("m", a[-1], "columns")
        if shape[-1] != length:
            raise ValueError(
                f"{name} has {shape[-1]} entries on its last axis but a has {length} {what}; "
                f"a is (..., n, m) and {name} is (..., {axis})"
            )
        batches[name] = shape[:-1]
        labels.append((*batch_labels(len(shape) - 1), axis))
    return labels, batch_labels(len(broadcast_batches(batches)))
