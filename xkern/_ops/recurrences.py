"""`linear_scan` and `rrnn`."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
from numpy import ndarray  # Python cannot cache the lookup of `np.ndarray`.

from xkern._arguments import Arguments, gather
from xkern._call import Call, Labels, Shape, batch_labels
from xkern._contract import Array, FrozenMap
from xkern._dispatch import Learn, remember, repeat, run
from xkern._entry import enter
from xkern._interop import BY_TYPE
from xkern._interop.library import Library
from xkern._ops.shapes import cached_by_shape
from xkern._options import OptionKeywords, Options
from xkern._output import deliver
from xkern._primitives.scan import RRNN, SCAN
from xkern._primitives.scan_semirings import SEMIRINGS
from xkern._recall import enter_host

_SCAN_NAMES = ("gate", "x", "initial")
_RRNN_NAMES = ("u", "initial", "epsilon")
# Higher orders may be composed of scans, which takes arrays that have arithmetic.
_FUSED_ORDERS = 32
_NUMBERS = frozenset({float, int, np.float64, np.float32})
_EXACT_INTEGERS = 2**53

_Given = tuple[Any, ...]


def linear_scan(
    gate: Array,
    x: Array,
    initial: Array | None = None,
    *,
    axis: int | None = None,
    reverse: bool = False,
    semiring: str = "real",
    out: Array | None = None,
    **options: Unpack[OptionKeywords],
) -> Array:
    """The states `s[t] = gate[t] ⊗ s[t-1] ⊕ x[t]` along the time axis `axis`.

    `gate` and `x` broadcast, and `axis` must be given if they have more than one dimension.
    `initial` is the state before the first step, by default the semiring's zero. It broadcasts to
    the states' shape without the time axis. With `reverse`, the first step is the last index.

    `semiring` chooses (⊕, ⊗): "real" is (+, ×), "log" is (logaddexp, +), "max-plus" is (max, +)
    and "max-times" is (max, ×), for values that are not negative. To pad a sequence, use the
    semiring's one as the gate and its zero as the input.

    The result is finite wherever the step-by-step loop is. In the real semiring its error at
    step t is at most `4ε·E[t]`, with `E[t] = |gate[t]|·E[t-1] + M[t]` and M the scan of absolute
    values. It has the library and device of the inputs, and goes into `out` if that is given.
    `xkern.options` describes the other keywords.
    """
    if type(x) is ndarray and out is None:
        settings = axis, reverse, semiring, out
        return enter_host(_linear_scan, options, (gate, x, initial), settings)
    return enter(_linear_scan, options, gate, x, initial, axis, reverse, semiring, out)


def rrnn(
    u: Array,
    initial: Array | None = None,
    *,
    axis: int,
    epsilon: Array | None = None,
    reverse: bool = False,
    semiring: str = "real",
    **options: Unpack[OptionKeywords],
) -> tuple[Array, Array]:
    """The rational recurrence of order q along the time axis `axis`, as `(states, last)`.

    The last axis of `u` has 2q entries: the inputs x¹ … x^q and then the gates f¹ … f^q.

        c¹[t] = f¹[t] ⊗ c¹[t-1] ⊕ x¹[t]
        cʲ[t] = fʲ[t] ⊗ cʲ[t-1] ⊕ (epsilon ⊕ cʲ⁻¹[t-1]) ⊗ xʲ[t]

    `states` has the shape of `u` with a last axis of q. `last` is the state after the final step,
    without the time axis: pass it as `initial` to continue the sequence. `initial` broadcasts to
    the shape of `last`, and `epsilon` to that shape without its last axis. Both default to the
    semiring's zero. `reverse` and `semiring` are as in `linear_scan`, and `xkern.options`
    describes the other keywords.
    """
    if type(u) is ndarray:
        return enter_host(_rrnn, options, (u, initial, epsilon), (axis, reverse, semiring))
    return enter(_rrnn, options, u, initial, epsilon, axis, reverse, semiring)


def _linear_scan(
    options: Options,
    gate: Any,
    x: Any,
    initial: Any,
    axis: Any,
    reverse: Any,
    name: Any,
    out: Any,
    learn: Learn | None = None,
) -> Array:
    if gate is None or x is None:
        raise TypeError(f"{'gate' if gate is None else 'x'} is None; expected an array or a number")
    given: _Given = gate, x, initial
    key = _settings("linear_scan", axis, reverse, name)
    if type(gate) in _NUMBERS or type(initial) in _NUMBERS:
        given = _numbers_as_arrays(given, x, options)
    if out is None and (results := repeat(key, given, x, options, learn)):
        return results[0]
    args = gather(_SCAN_NAMES, given, options)
    call = _scan_call(args.shapes, args.dtype, args.working, *key[1:])
    states = deliver(args, call, args.arrays, out)
    if out is None and args.arrays is given:
        remember(key, call, given, x, options)
    return states


def _rrnn(
    options: Options,
    u: Any,
    initial: Any,
    epsilon: Any,
    axis: Any,
    reverse: Any,
    name: Any,
    learn: Learn | None = None,
) -> tuple[Array, Array]:
    if u is None:
        raise TypeError("u is None; expected an array of shape (..., 2q)")
    given: _Given = u, initial, epsilon
    key = _settings("rrnn", axis, reverse, name)
    if type(initial) in _NUMBERS or type(epsilon) in _NUMBERS:
        given = _numbers_as_arrays(given, u, options)
    if results := repeat(key, given, u, options, learn):
        return results[0], results[1]
    args = gather(_RRNN_NAMES, given, options)
    call = _rrnn_call(args.shapes, args.dtype, args.working, *key[1:])
    if not args.library.has_namespace and args.arrays[0].shape[-1] > 2 * _FUSED_ORDERS:
        args = gather(_RRNN_NAMES, given, options, arithmetic=True)
    states, last = run(call, args.arrays, args.options)
    if states.shape[axis] == 0:
        last = _unchanged_state(args, call, tuple(last.shape))
    elif args.arrays is given:
        remember(key, call, given, u, options)
    return args.restore(states), args.restore(last)


def _numbers_as_arrays(given: _Given, like: Any, options: Options) -> _Given:
    """Numbers as `gather` would convert them, where that is plain to see.

    `repeat` then knows the call, which takes a fifth of the time for a short sequence.
    """
    library = BY_TYPE.get(type(like))
    if library is None or not library.mutable or options.compute_dtype:
        return given
    if like.dtype not in _working_dtypes(library) or library.refusal(like):
        return given
    if library.intercepts([like]) and not library.only_records([like]):
        return given
    arrays = []
    for x in given:
        if type(x) in _NUMBERS:
            if not abs(x) < _EXACT_INTEGERS:
                return given
            x = library.number(float(x), like)
        elif x is not None and x is not like:
            alike = BY_TYPE.get(type(x)) is library and library.kind(x) == library.kind(like)
            if not alike:
                return given
        arrays.append(x)
    return tuple(arrays)


@functools.cache
def _working_dtypes(library: Library) -> frozenset[Any]:
    return frozenset(map(library.native_dtype, ("float32", "float64")))


def _unchanged_state(args: Arguments, call: Call, shape: Shape) -> Array:
    """The initial state, broadcast and rounded, as one step of padding leaves it."""
    semiring = SEMIRINGS[call.params["semiring"]]
    gate = args.library.full((1,), semiring.one, args.working, args.like)
    x = args.library.full(shape, semiring.zero, args.working, args.like)
    initial = args.arrays[1]
    labels = batch_labels(len(shape))
    operands = (("t",), labels, None if initial is None else batch_labels(initial.ndim))
    padding = Call(SCAN, operands, ((*labels, "t"),), (args.dtype,), args.working, call.params)
    (states,) = run(padding, (gate, x, initial), args.options)
    return (
        args.library.xp.reshape(states, shape)
        if args.library.has_namespace
        else states.reshape(shape)
    )


def _settings(
    operation: str, axis: Any, reverse: Any, semiring: Any
) -> tuple[str, int | None, bool, str]:
    """The arguments, checked and in Python's own types, which is how `repeat` knows a call."""
    if type(axis) is not int and axis is not None:
        if isinstance(axis, bool) or not isinstance(axis, numbers.Integral):
            raise TypeError(f"axis is {axis!r}; expected an integer, the position of the time axis")
        axis = int(axis)
    if type(reverse) is not bool:
        if not isinstance(reverse, np.bool_):
            raise TypeError(f"reverse is {reverse!r}; expected True or False")
        reverse = bool(reverse)
    if not isinstance(semiring, str) or semiring not in SEMIRINGS:
        error = ValueError if isinstance(semiring, str) else TypeError
        raise error(f"semiring is {semiring!r}; expected one of {', '.join(map(repr, SEMIRINGS))}")
    return operation, axis, reverse, semiring


@cached_by_shape
def _scan_call(
    shapes: Sequence[Any], dtype: str, working: str, axis: int | None, reverse: bool, semiring: str
) -> Call:
    gate, x, initial = shapes
    shape = _broadcast(tuple(gate), tuple(x))
    if not shape:
        raise ValueError("gate and x are both single numbers; expected one to have a time axis")
    if axis is None and len(shape) > 1:
        raise ValueError(
            f"axis is missing, but gate and x broadcast to shape {shape}; "
            "name the time axis, as in axis=0 or axis=-1"
        )
    labels, state = _timed(shape, axis or 0, "gate and x broadcast to")
    operands = (
        labels[len(shape) - len(gate) :],
        labels[len(shape) - len(x) :],
        _fitted("initial", initial, state, batch_labels(len(state)), "the time axis"),
    )
    params = FrozenMap[object](semiring=semiring, reverse=reverse)
    return Call(SCAN, operands, (labels,), (dtype,), working, params)


@cached_by_shape
def _rrnn_call(
    shapes: Sequence[Any], dtype: str, working: str, axis: int | None, reverse: bool, semiring: str
) -> Call:
    u, initial, epsilon = tuple(shapes[0]), shapes[1], shapes[2]
    if len(u) < 2:
        raise ValueError(f"u has shape {u}; expected a time axis, and a last axis of 2q entries")
    if u[-1] % 2 or not u[-1]:
        raise ValueError(
            f"u has {u[-1]} entries on its last axis; expected a positive even number: "
            "q inputs and then q gates"
        )
    if axis is None:
        raise ValueError(f"axis is None, and u has shape {u}; name the time axis, as in axis=0")
    if axis in (-1, len(u) - 1):
        raise ValueError(
            f"axis is {axis}, the last axis of u, which holds inputs and gates; name the time axis"
        )
    labels, state = _timed(u, axis, "u has")
    steps, order = tuple(x - 1 if isinstance(x, int) else x for x in labels[:-1]), u[-1] // 2
    batch = batch_labels(len(u) - 2)
    operands = (
        (*steps, "k"),
        _fitted("initial", initial, (*state[:-1], order), (*batch, "q"), "the time axis"),
        _fitted("epsilon", epsilon, state[:-1], batch, "the time and last axes"),
    )
    params = FrozenMap[object](semiring=semiring, reverse=reverse)
    results = ((*steps, "q"), (*batch, "q"))
    return Call(RRNN, operands, results, (dtype, dtype), working, params, (("q", order),))


def _broadcast(gate: Shape, x: Shape) -> Shape:
    rank = max(len(gate), len(x))
    pairs = list(zip(*((1,) * (rank - len(shape)) + shape for shape in (gate, x)), strict=True))
    if any(m != n and m != 1 and n != 1 for m, n in pairs):
        raise ValueError(
            f"gate has shape {gate} and x has shape {x}, which do not broadcast; "
            "counted from the last, their axes must be equal or 1"
        )
    return tuple(n if m == 1 else m for m, n in pairs)


def _timed(shape: Shape, axis: int, subject: str) -> tuple[Labels, Shape]:
    """Labels for `shape` with time at `axis`, and the shape without that axis."""
    rank = len(shape)
    if not -rank <= axis < rank:
        raise ValueError(
            f"axis is {axis}, but {subject} shape {shape}; expected {-rank} to {rank - 1}"
        )
    at, batch = axis % rank, batch_labels(rank - 1)
    return (*batch[:at], "t", *batch[at:]), shape[:at] + shape[at + 1 :]


def _fitted(
    name: str, shape: Shape | None, target: Shape, labels: Labels, without: str
) -> Labels | None:
    """The labels of an argument that must broadcast to `target`, which has `labels`."""
    if shape is None:
        return None
    extra = len(target) - len(shape)
    if extra < 0 or any(n != 1 and n != m for n, m in zip(shape, target[extra:], strict=True)):
        raise ValueError(
            f"{name} has shape {tuple(shape)}; expected one that broadcasts to {target}, "
            f"the states' shape without {without}"
        )
    return labels[extra:]
