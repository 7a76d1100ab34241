"""Derivatives of primitives, written once for every library that records them.

A primitive declares one reverse-mode rule, `Primitive.derivative(backward)`. From it torch and JAX
get gradients of any order, forward mode, `vmap` and compilation, on every backend:

    def derivative(backward):                           # of O[i] = Σ_j M[i,j] · x[j]
        (m, x), (seed,) = backward.operands, backward.cotangents
        of_m = of_x = None
        if backward.needed[0]:
            (of_m,) = backward.run(outer_call(m.labels), [seed, x])
        if backward.needed[1]:
            (of_x,) = backward.run(product_call(x.labels), [m, seed])
        return [of_m, of_x]

- A rule works with labels, never with positions of axes: `vmap` adds a label, anywhere, to some
  operands, and first to the results. `Backward.align` lines arrays up for element-wise code.
- A rule is traced. It reads no values and hashes no length, which may be symbolic. It overwrites
  only a fresh result that nothing else reads, if its library is `mutable` and `intercepts` nothing.
  A loop that looks at values belongs in a primitive of its own, which the rule runs.
- In eager torch, a rule that `replays` runs twice for each set of layouts. Later passes repeat its
  steps, so it takes them only through `xp` and `Backward`, and reads no state that can change.
  A shortcut for concrete values must be chosen by `Library.decide`.
- A rule is differentiated in turn, so it detaches nothing. A second derivative is right if every
  primitive that the rule runs has a rule, and raises `NotImplementedError` otherwise.
- A rule is linear in the cotangents, since forward mode is its transpose.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xkern._call import Call, Label, Labels
from xkern._contract import Array
from xkern._dispatch import Dispatch, run
from xkern._dtypes import FLOATS
from xkern._interop.library import Library
from xkern._options import Options

_INEXACT = FLOATS | {"complex64", "complex128"}


class Labelled(NamedTuple):
    """An array with a label for each axis."""

    array: Array
    labels: Labels

    def varying(self) -> Labels:
        """The labels of its axes that are not of length 1."""
        shape = self.array.shape
        if 1 not in shape:
            return self.labels
        return tuple(x for x, n in zip(self.labels, shape, strict=True) if n != 1)


class Backward(NamedTuple):
    """What a primitive's derivative rule is given.

    A rule returns a `Labelled` gradient, or None for zero, for each operand that is `needed`.
    A gradient may have any labels and floating type: it is then summed, broadcast and cast to
    its operand's. A rule uses only `run`, `dispatch` and the namespace `xp`, so it can be
    differentiated too.

    A cotangent has its result's shape and type, and any strides. It is None if the result is not
    used or not floating, but never are all of them None. Omitted operands are None.
    """

    library: Library
    call: Call
    operands: Sequence[Labelled | None]
    results: Sequence[Labelled]
    cotangents: Sequence[Labelled | None]
    needed: Sequence[bool]
    options: Options
    dispatch: Dispatch = run
    """What runs a call that has its operands' labels already."""
    kept: Labelled | None = None
    """The last result of `Primitive.keeping`, if it was kept and nothing records this pass."""

    @property
    def xp(self) -> Any:
        return self.library.xp

    def sizes(self) -> dict[Label, int]:
        return self.call.label_sizes(x and x.array.shape for x in self.operands)

    def run(self, call: Call, operands: Sequence[Labelled | None]) -> list[Labelled]:
        """`call` on `operands`, whose labels replace the call's, with the forward's options."""
        call = call._replace(operands=tuple(x and x.labels for x in operands))
        results = self.dispatch(call, [x and x.array for x in operands], self.options)
        return list(map(Labelled, results, call.results))

    def align(self, x: Labelled, labels: Labels) -> Array:
        """`x` with one axis for each of `labels`, of length 1 where it does not vary."""
        if x.labels == labels:
            return x.array
        lengths = dict(zip(x.labels, x.array.shape, strict=True))
        position = {label: at for at, label in enumerate(labels)}
        order = sorted(range(len(x.labels)), key=lambda at: position.get(x.labels[at], -1))
        array = x.array
        if order != sorted(order):
            array = self.xp.permute_dims(array, tuple(order))
        if tuple(x.labels[at] for at in order) != labels:
            array = self.xp.reshape(array, tuple(lengths.get(label, 1) for label in labels))
        return array

    def cast(self, array: Array, dtype: str) -> Array:
        if self.library.dtype(array) == dtype:
            return array
        return self.xp.astype(array, self.library.native_dtype(dtype))


def pull_back(
    library: Library,
    call: Call,
    operands: Sequence[Array | None],
    results: Sequence[Array],
    cotangents: Sequence[Array | None],
    needed: Sequence[bool],
    options: Options,
    dispatch: Dispatch = run,
    kept: Array | None = None,
) -> list[Array | None]:
    """The gradient of each needed operand, with its shape and type; None where it is zero."""
    if all(cotangent is None for cotangent in cotangents):
        return [None] * len(operands)
    if call.primitive.derivative is None:
        raise NotImplementedError(
            f"xkern has no derivative of {call.primitive}; stop the gradient of its inputs, or "
            "ask for a derivative of lower order"
        )
    keeping = None if kept is None else call.primitive.keeping and call.primitive.keeping(call)
    backward = Backward(
        library,
        call,
        _labelled(operands, call.operands),
        list(map(Labelled, results, call.results)),
        _labelled(cotangents, call.results),
        needed,
        options,
        dispatch,
        Labelled(kept, keeping.results[-1]) if keeping else None,
    )
    gradients = call.primitive.derivative(backward)
    return [
        _shaped_like(backward, gradient, operand) if need and gradient and operand else None
        for gradient, operand, need in zip(gradients, backward.operands, needed, strict=True)
    ]


def push_forward(
    library: Library,
    vjp: Callable[..., Any],
    call: Call,
    operands: Sequence[Array | None],
    results: Sequence[Array],
    tangents: Sequence[Array | None],
    options: Options,
) -> list[Array | None]:
    """The tangent of each result, given the library's `vjp`; None for integers.

    `pull_back` is linear in the cotangents, so its own pull-back is the forward derivative.
    """
    xp = library.xp
    inexact = [at for at, x in enumerate(results) if library.dtype(x) in _INEXACT]
    needed = [tangent is not None for tangent in tangents]

    def gradients(*seeds: Array) -> list[Array]:
        given = dict(zip(inexact, seeds, strict=True))
        cotangents = [given.get(at) for at in range(len(results))]
        found = pull_back(library, call, operands, results, cotangents, needed, options)
        return [
            xp.zeros_like(operand) if gradient is None else gradient
            for gradient, operand, need in zip(found, operands, needed, strict=True)
            if need
        ]

    pushed = [xp.zeros_like(results[at]) for at in inexact]
    if inexact and any(needed):
        try:
            _, transposed = vjp(gradients, *(xp.ones_like(results[at]) for at in inexact))
            pushed = transposed([tangent for tangent in tangents if tangent is not None])
        except NotImplementedError as error:
            raise NotImplementedError(
                f"xkern has no forward-mode derivative of {call.primitive}; use reverse mode"
            ) from error
    by_position = dict(zip(inexact, pushed, strict=True))
    return [by_position.get(at) for at in range(len(results))]


def _labelled(
    arrays: Sequence[Array | None], labels: Sequence[Labels | None]
) -> list[Labelled | None]:
    pairs = zip(arrays, labels, strict=True)
    return [None if x is None or names is None else Labelled(x, names) for x, names in pairs]


def _shaped_like(backward: Backward, gradient: Labelled, operand: Labelled) -> Array:
    if gradient.labels == operand.labels and gradient.array.shape == operand.array.shape:
        return backward.cast(gradient.array, backward.library.dtype(operand.array))
    xp, kept = backward.xp, operand.varying()
    if extra := [label for label in gradient.varying() if label not in kept]:
        axes = tuple(map(gradient.labels.index, extra))
        gradient = Labelled(xp.sum(gradient.array, axis=axes, keepdims=True), gradient.labels)
    array = backward.align(gradient, operand.labels)
    array = backward.cast(array, backward.library.dtype(operand.array))
    if tuple(array.shape) != tuple(operand.array.shape):
        array = xp.broadcast_to(array, tuple(operand.array.shape))
    return array
