"""Checks and labels the arguments of the kernel products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from xkern._arguments import Arguments, gather
from xkern._call import Labels, Shape, batch_labels
from xkern._ops.kernel_parameters import check_sigma
from xkern._ops.shapes import broadcast_batches
from xkern._options import Options
from xkern._primitives.pairs import Profile
from xkern.kernels import Kernel

_NAMES = ("x", "y", "sigma", "gamma", "beta", "v", "w")
_PARAMETERS = frozenset(_NAMES[2:5])
NO_OFFSETS = (None, None)

Shapes = Sequence[Shape | None]


def gather_points(
    options: Options, k: Any, x: Any, y: Any, v: Any = None, w: Any = None, arithmetic: bool = False
) -> tuple[Profile, Arguments]:
    """A call's arrays, in the order x, y, sigma, gamma, beta, v, w. An omitted `y` is `x`."""
    if not isinstance(k, Kernel):
        raise TypeError(
            f"k is {k!r}; expected a kernel from xkern.kernels, such as Gaussian(sigma=1.0)"
        )
    if x is None:
        raise TypeError("x is None; expected an array of shape (..., n, d)")
    profile, parameters = k._profile(), k._parameters()
    distance = hasattr(k, "sigma")
    if not distance and (parameters[1] is None or parameters[2] is None):
        raise TypeError("gamma or beta is None; expected a number")
    unchecked = distance and not check_sigma(parameters[0])
    args = _gather(options, (x, y, v, w), parameters, arithmetic or unchecked)
    x, y, sigma, *rest = args.arrays
    y = x if y is None else y
    if unchecked:
        sigma = args.library.positive_or_nan(sigma)
    elif distance and args.working == "float32":
        check_sigma(parameters[0], args.working)
    if min(x.ndim, y.ndim) > 1 and x.shape[-1] == y.shape[-1] == 0:
        # Without features, all points lie at the origin.
        x, y = (_filled(args, z, (*z.shape[:-1], 1), 0.0) for z in (x, y))
        sigma = sigma if sigma is None else _filled(args, sigma, (), 1.0)
    return profile, args._replace(arrays=(x, y, sigma, *rest))


def _filled(args: Arguments, replaced: Any, shape: Shape, value: float) -> Any:
    """What stands for an array that plays no part. Autograd gives that a gradient of zeros."""
    library = args.library
    filled = library.full(shape, value, args.working, args.like)
    if not (library.records([replaced]) and library.only_records([replaced])):
        return filled
    return filled + library.xp.sum(library.xp.reshape(replaced, (-1,))[:0], dtype=filled.dtype)


def _gather(
    options: Options, arrays: Sequence[Any], parameters: Sequence[Any], arithmetic: bool
) -> Arguments:
    x, y, v, w = arrays
    if not all(p is None or (type(p) in (float, int) and abs(p) < 1e38) for p in parameters):
        values = (x, y, *parameters, v, w)
        return gather(_NAMES, values, options, parameters=_PARAMETERS, arithmetic=arithmetic)
    # Without the numbers, arrays of one library take `gather`'s short way.
    args = gather(("x", "y", "v", "w"), arrays, options, arithmetic=arithmetic)
    x, y, v, w = args.arrays
    numbers = (
        None if p is None else args.library.from_host(np.array(p, args.working), args.like)
        for p in parameters
    )
    return args._replace(arrays=(x, y, *numbers, v, w))


def label_arrays(shapes: Shapes) -> tuple[list[Labels | None], Labels]:
    """Check the shapes of x, y, sigma, gamma, beta, v and w; label their axes and the batch's."""
    x, y, sigma, gamma, beta, v, w = (None if shape is None else tuple(shape) for shape in shapes)
    assert x is not None and y is not None
    labels: list[Labels | None] = []
    for name, shape, axis, count in (("x", x, "i", "n"), ("y", y, "j", "m")):
        if len(shape) < 2:
            raise ValueError(
                f"{name} has shape {shape}; expected (..., {count}, d): use {name}[:, None] for "
                f"points with one feature, or {name}[None] for one point"
            )
        labels.append((*batch_labels(len(shape) - 2), axis, "k"))
    if x[-1] != y[-1]:
        raise ValueError(
            f"y has {y[-1]} features but x has {x[-1]}; x is (..., n, d) and y is (..., m, d)"
        )
    if sigma and (len(sigma) > 1 or sigma[0] not in (1, x[-1])):
        raise ValueError(
            f"sigma has shape {sigma} but the points have {x[-1]} features; expected one number, "
            f"or one for each feature: shape ({x[-1]},)"
        )
    labels.append(None if sigma is None else ("k",) * len(sigma))
    for name, number in (("gamma", gamma), ("beta", beta)):
        if number not in (None, (), (1,)):
            raise ValueError(f"{name} has shape {number}; expected one number")
        labels.append(None if number is None else ("one",) * len(number))
    batches = {"x": x[:-2], "y": y[:-2]}
    for name, given, points, axis, count in (("v", v, "y", "j", "m"), ("w", w, "x", "i", "n")):
        if given is None:
            labels.append(None)
            continue
        length = (y if points == "y" else x)[-2]
        if not given or given[-2:][0] != length:
            raise ValueError(
                f"{name} has shape {given} but {points} has {length} points; expected "
                f"({count},) or (..., {count}, t) with {count} = {length}"
            )
        batches[name] = given[:-2]
        columns = ("columns",) * (len(given) > 1)
        labels.append((*batch_labels(len(given[:-2])), axis, *columns))
    if v and w and v[1:][-1:] != w[1:][-1:]:
        raise ValueError(
            f"v has shape {v} but w has {w}; expected (m,) and (n,), or (..., m, t) and "
            "(..., n, t) with one t"
        )
    return labels, batch_labels(len(broadcast_batches(batches)))
