"""The exponential products as plain formulas, and inputs on which to compare their derivatives."""

import math

import numpy as np
from hypothesis import strategies as st

from support.targets import MAIN, OTHERS, params
from xkern.testing._drawing import generators, lengths

OPERATIONS = {"exp_matmul": 4, "log_exp_matmul": 3, "exp_cost_sum": 3}
"""How many arrays each takes."""


def targets_of(library, devices=("cpu", "cuda"), without=()):
    """Each backend that serves `library`, on each of its devices, as pytest parameters."""
    found = [t for t in MAIN + OTHERS if t.library == library and t.device in devices]
    return params([target for target in found if target.backend not in without])


def fastest_targets_of(library):
    """One backend on each device, for what acts above the backends."""
    return targets_of(library, without=["reference", "torch-streamed", "numba-cuda"])


def formula(xp, name, a, c=None, d=None, u=None):
    """The operation `name` in the arithmetic of `xp`, which holds every term."""

    def along(x, axis):
        return 0.0 if x is None else x if x.ndim == 0 else x[(..., *axis)]

    rows, columns = (slice(None), None), (None, slice(None))
    terms = xp.exp(-a + along(c, columns) + along(d, rows))
    if name == "exp_cost_sum":
        return (terms * a).sum((-2, -1))
    sums = (terms if u is None else terms * along(u, columns)).sum(-1)
    return xp.log(sums) if name == "log_exp_matmul" else sums


def inputs(name="exp_matmul", batch=(2,), n=3, m=4, own_a=False, dtype="float64"):
    """Standard normal NumPy arguments of the operation `name`."""
    rng = np.random.default_rng(0)
    shapes = [(*batch * own_a, n, m), (*batch, m), (*batch, n), (*batch, m)]
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes[: OPERATIONS[name]]]


@st.composite
def problems(draw):
    """An operation's name and float64 arguments: omitted, single numbers, or broadcast anyhow."""
    rng = draw(generators)
    name = str(rng.choice(list(OPERATIONS)))
    batch = tuple(map(int, rng.integers(1, 5, rng.integers(0, 4))))
    n, m = draw(lengths(2, 20_000 // math.prod(batch)))

    def argument(*core):
        leading = [length if rng.random() < 0.6 else 1 for length in batch]
        return rng.standard_normal((*leading[rng.integers(0, len(batch) + 1) :], *core))

    arrays = [argument(n, m)]
    for length in (m, n, m)[: OPERATIONS[name] - 1]:
        kind = rng.choice(3, p=[0.15, 0.1, 0.75])
        arrays.append([None, np.asarray(rng.standard_normal()), argument(length)][kind])
    return name, arrays


def masked_inputs(name):
    """Arguments with NaN and infinities under every kind of mask, and the same with plain ones.

    In the second list a mask is an exponent so low that its term is 0 in float64.
    """
    hostile, tame = inputs(name, (3,), 4, 5), inputs(name, (3,), 4, 5)
    for (a, c, d, *_), low in ((hostile, -np.inf), (tame, -2000.0)):
        a[0, 1] = -low
        c[:, 4] = low
        d[:, 3] = low
    hostile[0][1, 4], hostile[0][3, 0], hostile[0][3, 2] = np.nan, -np.inf, np.nan
    return hostile, tame


def assert_close(actual, expected, tolerance=1e-10):
    """Equal shapes, and values within `tolerance` of the largest expected one."""
    actual, expected = (
        np.asarray(x.detach().cpu().double() if hasattr(x, "detach") else x, np.float64)
        for x in (actual, expected)
    )
    assert actual.shape == expected.shape
    scale = np.abs(expected).max(initial=1.0, where=np.isfinite(expected))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=False)
