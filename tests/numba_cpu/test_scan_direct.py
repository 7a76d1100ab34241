"""The CPU's scans straight through their arrays. Each layout costs a compilation."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xkern
from support.scans import draw, operations, scan_loop
from xkern import _dispatch
from xkern_numba_cpu import _scan_direct_choice
from xkern_numba_cpu._planners import scan as planner

GUARD = 777


def along(x):
    """The same values, with time, which is axis 0, last in memory."""
    return np.moveaxis(np.moveaxis(x, 0, -1).copy(), -1, 0)


def backward(x):
    return along(x[::-1])[::-1]


def shared(x):
    return x[..., :1].copy()


across = np.copy


@pytest.mark.parametrize(
    ("shape", "layouts", "dtype", "semiring", "reverse", "cached"),
    [
        ((23, 3, 1103), (shared, across, across), np.float32, "real", True, True),
        ((3, 30_011), (along, backward, along), np.float32, "max-times", False, True),
        ((7, 3, 263), (across, along, backward), np.float64, "max-plus", False, True),
        ((303, 15), (along, across, along), np.float32, "real", True, False),
        ((23, 2999), (along, along, along), np.float64, "real", False, False),
    ],
    ids=["rows", "runs", "one block", "later steps", "next groups"],
)
def test_the_bits_of_the_loop(monkeypatch, shape, layouts, dtype, semiring, reverse, cached):
    monkeypatch.setattr(_dispatch, "_runners", {})
    monkeypatch.setattr(planner, "Sweep", lambda *_: pytest.fail("planned a sweep"))
    monkeypatch.setattr(_scan_direct_choice, "_SERIAL_BYTES", 0)
    if not cached:
        monkeypatch.setattr(_scan_direct_choice, "CACHED_BYTES", 0)
    gate, x, initial = (a.astype(dtype) for a in draw(semiring, shape, shape, shape[1:]))
    gate[-2, ..., 0], x[1, ..., 1], x[1, ..., -1], initial[..., 2] = 0, np.inf, np.nan, np.nan
    gate, x = layouts[0](gate), layouts[1](x)
    zero = np.asarray(operations(np, semiring)[2], dtype)
    keywords = {"axis": 0, "reverse": reverse, "semiring": semiring, "backend": "numba-cpu"}
    guarded = layouts[2](np.full((*shape[:-1], shape[-1] + 2), GUARD, dtype))
    out = guarded[..., 1:-1]

    def loop(start):
        with np.errstate(invalid="ignore"):
            states = scan_loop(np, gate, x, start, semiring, reverse)
        # The loop's maximum drops a NaN that it carries.
        order = slice(None, None, -1 if reverse else 1)
        spoilt = np.logical_or.accumulate((np.isnan(states) | np.isnan(start))[order])[order]
        return np.where(spoilt, np.nan, states)

    for start, threads in (None, 1), (initial, 2), (initial[..., ::-1], 1), (initial[..., :1], 3):
        out[...] = 0
        xkern.linear_scan(gate, x, start, out=out, threads=threads, **keywords)
        assert_array_equal(out, loop(zero if start is None else start))
        assert (guarded[..., [0, -1]] == GUARD).all()


@pytest.mark.parametrize("name", ["gate", "x"])
def test_the_result_may_replace_an_input(name):
    gate, x = (a.astype(np.float32) for a in draw("real", *[(70, 99)] * 2))
    expected = scan_loop(np, gate, x, x[0])
    out = {"gate": gate, "x": x}[name]
    assert_array_equal(xkern.linear_scan(gate, x, x[0], axis=0, out=out), expected)
    plan = xkern.explain(xkern.linear_scan, gate, x, axis=0, backend="numba-cpu")
    assert "direct" in str(plan)
    assert plan.scratch_bytes == 0


@pytest.mark.parametrize("layout", [along, across])
def test_a_small_scan_is_direct_only_if_its_arrays_are_alike(layout):
    gate, x = (layout(a.astype(np.float32)) for a in draw("real", *[(45, 13)] * 2))
    keywords = {"axis": 0, "out": layout(x), "backend": "numba-cpu"}
    assert "direct" in str(xkern.explain(xkern.linear_scan, gate, x, **keywords))
    assert "direct" not in str(xkern.explain(xkern.linear_scan, shared(gate), x, **keywords))
    assert_array_equal(xkern.linear_scan(gate, x, **keywords), scan_loop(np, gate, x, 0 * x[0]))
