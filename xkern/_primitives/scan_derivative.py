"""The gradients of `scan` and `rrnn`, which are one fused pass each, and of those passes."""

from __future__ import annotations

from collections.abc import Sequence

from xkern._call import Call, Labels, Primitive
from xkern._contract import Array
from xkern._derivatives import Backward, Labelled
from xkern._dtypes import FLOATS, ITEMSIZE
from xkern._primitives.scan_composition import Formulas

Gradients = Sequence[Labelled | None]


def first_derivative(fused: Primitive, backward: Backward) -> Gradients:
    """Runs `fused`, which takes the operands, the states and the cotangents."""
    call, sizes = backward.call, backward.sizes()
    operands = list(backward.operands)
    labels = call.results[0]
    batch = _batch(labels)
    named = [(label, sizes[label]) for label in ("q",) if label in sizes]
    if call.primitive.name == "scan":
        gate = operands[0]
        assert gate is not None
        # The kernel sums the gradient over time if the gate does not vary, or it is not wanted.
        each_step = backward.needed[0] and "t" in gate.varying()
        named.append(("s", sizes["t"] if each_step else 1))
        results = (_renamed(labels, "t", "s"), labels, batch)
    else:
        results = (_renamed(labels, "q", "k"), (*batch, "q"), batch)
    dtypes = tuple(
        _gradient_type(backward, operand, batch + timed)
        for operand, timed in zip(operands, _summed_later(call), strict=True)
    )
    if call.primitive.name == "scan" and call.params["semiring"] == "real":
        operands[1] = None
    fused_call = Call(fused, (), results, dtypes, call.working, call.params, tuple(named))
    found = backward.run(fused_call, [*operands, _states(backward), *backward.cotangents])
    return [Labelled(x.array, _renamed(x.labels, "s", "t")) for x in found]


def second_derivative(scan: Primitive, backward: Backward) -> Gradients:
    """The gradients of a fused backward pass, by differentiating its plain composition."""
    call, xp = backward.call, backward.xp
    primitive = call.primitive
    batch = _batch(call.results[0])
    operand_labels = [(*batch, *_own(axes)) for axes in primitive.operand_axes]
    arrays = [
        None if x is None else backward.align(x, labels)
        for x, labels in zip(backward.operands, operand_labels, strict=True)
    ]
    moving = [at for at, need in enumerate(backward.needed) if need]
    seeded = [at for at, seed in enumerate(backward.cotangents) if seed]
    formulas = Formulas(scan, backward.library, call.params, call.working, backward.options)
    sizes = backward.sizes()

    def gradients(*values: Array) -> list[Array]:
        given = dict(zip(moving, values, strict=True))
        whole = [
            None if x is None else xp.broadcast_to(given.get(at, x), tuple(map(sizes.get, labels)))
            for at, (x, labels) in enumerate(zip(arrays, operand_labels, strict=True))
        ]
        results = formulas.evaluate(primitive.name, whole)
        return [results[at] for at in seeded]

    results, pull = backward.library.vjp(gradients, *(arrays[at] for at in moving))
    seeds = []
    for at, result in zip(seeded, results, strict=True):
        cotangent = backward.cotangents[at]
        assert cotangent is not None
        seed = backward.align(cotangent, (*batch, *_own(primitive.result_axes[at])))
        seeds.append(xp.broadcast_to(xp.astype(seed, result.dtype, copy=False), result.shape))
    pulled = dict(zip(moving, pull(seeds), strict=True))
    return [
        Labelled(pulled[at], labels) if at in pulled else None
        for at, labels in enumerate(operand_labels)
    ]


def _batch(labels: Labels) -> Labels:
    return tuple(label for label in labels if isinstance(label, int))


def _own(axes: tuple[str, ...]) -> Labels:
    """A primitive's axes without the three parallel ones."""
    return axes[3:]


def _renamed(labels: Labels, old: str, new: str) -> Labels:
    return tuple(new if label == old else label for label in labels)


def _summed_later(call: Call) -> tuple[Labels, ...]:
    """For each operand, the labels besides the batch's over which the core may sum its gradient."""
    return ((), ("t",), ()) if call.primitive.name == "scan" else ((), ("q",), ())


def _gradient_type(backward: Backward, operand: Labelled | None, labels: Labels) -> str:
    """The operand's own type if its gradient needs no more summing, so that it is rounded once."""
    sizes = backward.sizes()
    if operand is None or any(sizes[x] != 1 and x not in operand.varying() for x in labels):
        return backward.call.working
    dtype = backward.library.dtype(operand.array)
    return dtype if dtype in FLOATS else backward.call.working


def _states(backward: Backward) -> Labelled:
    """The states, computed again where their rounding would do more than round the gradient.

    Outside the real semiring, the states decide which way a gradient flows.
    """
    call = backward.call
    harmless = call.params["semiring"] == "real" and call.working == "float32"
    if harmless or ITEMSIZE[call.result_dtypes[0]] >= ITEMSIZE[call.working]:
        return backward.results[0]
    precise = call._replace(result_dtypes=(call.working,) * len(call.results))
    return backward.run(precise, backward.operands)[0]
