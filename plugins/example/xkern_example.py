"""An example backend: `exp_dot` summed term by term in NumPy's `longdouble`.

It is slow and very accurate. It works on raw memory, so it serves every library's host arrays, and
their gradients too. Install this folder, and run `python -m xkern check long-double`.
"""

import ctypes
import math
from collections.abc import Sequence

import numpy as np

from xkern.plugin import ArrayPlan, Backend, Decline, Layout, Plan, Spec, TileKernel, tiled_plan

Sum = tuple[np.ndarray, np.ndarray]
"""(shift, total) stands for `exp(shift) · total`. Only the log form needs a shift."""

# Puts operands with the axes gik, gkj and gij on the axes gijk.
ALIGN = (lambda x: x[:, :, None], lambda x: x.swapaxes(1, 2)[:, None], lambda x: x[..., None])


def probe() -> str | None:
    if np.finfo(np.longdouble).maxexp < 16384:
        return "longdouble is no wider than float64 on this platform"
    return None


def plan_exp_dot(spec: Spec) -> Plan | Decline:
    log = spec.params["log"]

    def compute(tiles: Sequence[np.ndarray | None]) -> Sum:
        exponent, weight, masked = np.longdouble(0), np.longdouble(spec.params["sign"]), np.False_
        for at, tile in enumerate(tiles):
            if tile is None:
                continue
            x = ALIGN[at % 3](tile.astype(np.float64).astype(np.longdouble))
            if at < 3:
                x = x * spec.params["signs"][at]
                exponent, masked = exponent + x, masked | (x == -np.inf)
            else:
                weight = weight * x
                masked = masked | (x == 0) & (at == 5 or spec.params["zero_masks"])
        exponents = np.where(masked, -np.inf, exponent)
        shift = exponents.max(-1) if log else np.zeros((1, 1, 1))
        # Neither underflow nor overflow may turn an infinite or zero weight into NaN.
        decided = (np.isinf(weight) | (weight == 0)) & np.isfinite(exponents)
        terms = np.where(decided, 1, scale(exponents, shift[..., None])) * weight
        return shift, np.where(masked, 0, terms).sum(-1)

    def merge(first: Sum, second: Sum) -> Sum:
        shift = np.maximum(first[0], second[0])
        return shift, first[1] * scale(first[0], shift) + second[1] * scale(second[0], shift)

    def finish(partial: Sum) -> list[np.ndarray]:
        shift, total = partial
        return [(shift + np.log(total) if log else total).astype(np.float64)]

    # At most a dozen arrays with an entry for each term are alive at once.
    kernel = TileKernel(compute, lambda tile: 12 * 16 * math.prod(tile.values()), merge, finish)
    tiled = tiled_plan(spec, kernel)
    if not isinstance(tiled, ArrayPlan):
        return tiled

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        pairs = zip(spec.operands, addresses, strict=False)
        operands = [layout and view(layout, address) for layout, address in pairs]
        with np.errstate(all="ignore"):
            tiled.run(operands, [view(spec.results[0], addresses[-1])])

    return Plan(run, description=tiled.description)


def scale(exponent: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """`exp(exponent − shift)`, which is 1 if both are the same infinity."""
    return np.exp(np.where(exponent == shift, 0, exponent - shift))


def view(layout: Layout, address: int) -> np.ndarray:
    import ml_dtypes

    dtype = np.dtype(getattr(ml_dtypes, layout.dtype, layout.dtype))
    first = np.asarray((ctypes.c_uint8 * dtype.itemsize).from_address(address)).view(dtype)
    strides = [stride * dtype.itemsize for stride in layout.strides]
    return np.lib.stride_tricks.as_strided(first, layout.shape, strides)


backend = Backend(
    name="long-double",
    contract=1,
    priority=200,  # above the bundled backends, so installing it sends host calls here
    devices=frozenset({"cpu"}),
    planners={"exp_dot": plan_exp_dot},
    probe=probe,
)
