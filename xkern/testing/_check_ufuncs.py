"""User-defined ufuncs, gufuncs and reductions, against NumPy's own.

Values are small whole numbers wherever the order of a sum is free, so that results are exact.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, mutually_broadcastable_shapes, valid_tuple_axes
from numpy.testing import assert_array_equal

from xkern._ops.ufuncs import guvectorize, vectorize
from xkern.testing._drawing import for_all, generators, laid_out, layouts, rounded
from xkern.testing._target import Target, every_library, needs

PRIMITIVES = ("map", "fold", "accumulate", "gufunc")
NEEDS_COMPILER = True


@vectorize(identity=0)
def add(x: Any, y: Any) -> Any:
    return x + y


@vectorize
def subtract(x: Any, y: Any) -> Any:
    return x - y


@vectorize(identity="reorderable")
def maximum(x: Any, y: Any) -> Any:
    return x if x >= y or x != x else y


@guvectorize("(n),(n)->()")
def dot(x: Any, y: Any, out: Any) -> None:
    out[0] = 0
    for i in range(len(x)):
        out[0] += x[i] * y[i]


@guvectorize("(m,n),(n),()->(m),()")
def scaled_product(a: Any, x: Any, scale: Any, product: Any, total: Any) -> None:
    total[0] = 0
    for i in range(a.shape[0]):
        product[i] = 0
        for j in range(a.shape[1]):
            product[i] += a[i, j] * x[j] * scale
        total[0] += product[i]


def _same(got: Any, expected: Any) -> None:
    assert_array_equal(got, np.asarray(expected), strict=True)


def _whole(rng: np.random.Generator, shape: Any, dtype: str = "float32") -> np.ndarray:
    values = rng.integers(0 if dtype.startswith("u") else -3, 4, shape)
    if dtype.startswith("complex"):
        return np.asarray(values + 1j * rng.integers(-3, 4, shape), dtype)
    return rounded(values, dtype)


@every_library
@needs("map")
def check_broadcasting(target: Target) -> None:
    def test(drawn: Any) -> None:
        rng, shapes, orders = drawn
        x, y = map(laid_out, (_whole(rng, s) for s in shapes.input_shapes), orders)
        _same(target.call(subtract, x, y), np.subtract(x, y))

    shapes = mutually_broadcastable_shapes(num_shapes=2, max_dims=4, min_side=0, max_side=8)
    for_all(target, st.tuples(generators, shapes, st.tuples(layouts, layouts)), test)


@needs("map")
def check_long_maps(target: Target) -> None:
    """Lengths that take several tasks or blocks, with tails, unaligned starts and a transpose."""
    rng = np.random.default_rng(0)
    for first, second in [(70_003, 70_003), ((300, 260), (300, 1)), ((9001, 3), 3)]:
        x, y = _whole(rng, first), _whole(rng, second)
        _same(target.call(subtract, x, y), x - y)
        _same(target.call(subtract, x, laid_out(y, "offset")), x - y)
    wide = _whole(rng, (2, 130, 164))
    _same(target.call(subtract, wide.mT.copy().mT, wide[0]), wide - wide[0])
    _same(target.call(subtract.outer, x[:70], y), np.subtract.outer(x[:70], y))


def check_types(target: Target) -> None:
    rng = np.random.default_rng(0)
    pairs = [("int8", "uint8"), ("bool", "float64"), ("complex64", "float32")]
    for first, second in pairs + [(name, name) for name in target.floats[2:]]:
        x, y = _whole(rng, 37, first), _whole(rng, 37, second)
        _same(target.call(add, x, y), x + y)
    x = _whole(rng, 37)
    _same(target.call(add, x, 0.1), x + 0.1)
    x = _whole(rng, (3, 700), "complex64")
    _same(target.call(add.reduce, x, axis=None, initial=2j), x.sum() + 2j)
    _same(target.call(add.reduce, x.real > 0, axis=1), (x.real > 0).sum(1))
    for name in target.floats[2:]:
        # A sum in the half type itself would stop growing.
        ones = rounded(np.ones((2, 4096)), name)
        _same(target.call(dot, ones, ones), rounded([4096, 4096], name))
    _same(target.call(add.reduce, ones, axis=1), rounded([4096, 4096], name))


@every_library
@needs("fold")
def check_reductions(target: Target) -> None:
    def test(drawn: Any) -> None:
        rng, (shape, axes), order, keepdims, start = drawn
        x = laid_out(_whole(rng, shape), order)
        keywords = {"axis": axes, "keepdims": keepdims, **start}
        _same(target.call(add.reduce, x, **keywords), np.add.reduce(x, **keywords))

    shapes = array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=9)
    placed = shapes.flatmap(lambda s: st.tuples(st.just(s), st.none() | valid_tuple_axes(len(s))))
    starts = st.sampled_from([{}, {"initial": 5}])
    for_all(target, st.tuples(generators, placed, layouts, st.booleans(), starts), test)


@needs("fold")
def check_long_reductions(target: Target) -> None:
    rng = np.random.default_rng(0)
    cases: list[tuple[Any, Any]] = [
        (300_007, 0),
        ((3, 140_001), 1),
        ((50_001, 3), 0),
        ((1100, 1031), 0),
        ((1100, 1031), 1),
        ((70, 5, 132), (0, 2)),
    ]
    for (shape, axis), budget in itertools.product(cases, (None, 0)):
        x = _whole(rng, shape)
        got = target.call(add.reduce, x, axis=axis, initial=7, max_memory=budget)
        _same(got, np.add.reduce(x, axis, initial=7))
    x = -1 - rng.random((5, 9001), np.float32)
    x[3, 8999] = np.nan
    _same(target.call(maximum.reduce, x, axis=1), x.max(1))


@needs("fold", "accumulate")
def check_left_folds(target: Target) -> None:
    """Without an identity, every rounding is NumPy's."""
    rng = np.random.default_rng(0)
    for shape in [(1,), (2,), (1003,), (37, 1100), (3, 19, 9)]:
        x = rng.standard_normal(shape, np.float32)
        for axis in range(x.ndim):
            running = np.subtract.accumulate(x, axis)
            _same(target.call(subtract.accumulate, x, axis=axis), running)
            _same(target.call(subtract.reduce, x, axis=axis), running.take(-1, axis))
    _same(target.call(subtract.reduce, x, axis=1, initial=2), np.subtract.reduce(x, 1, initial=2))
    x = _whole(rng, (2, 50_003))
    _same(target.call(add.accumulate, x, axis=1), x.cumsum(1))


@needs("fold")
def check_reductions_repeat_and_leave_their_input(target: Target) -> None:
    for values in (np.ones(10**7), np.arange(1.0, 5), np.random.default_rng(0).random(10**6)):
        with target.precision():
            x = target.array(values.copy())
            sums = {
                target.numpy(add.reduce(x, backend=target.backend, threads=threads)).item()
                for threads in (1, 2, 3, None)
            }
        assert len(sums) == 1
        np.testing.assert_allclose(sums.pop(), values.sum(), rtol=1e-14)
        _same(target.numpy(x), values)
    # A running float32 sum stops at 2^24.
    ones = np.broadcast_to(np.float32(1), 2**25)
    _same(target.call(add.reduce, ones), np.float32(2**25))


@every_library
@needs("gufunc")
def check_gufuncs(target: Target) -> None:
    def test(drawn: Any) -> None:
        rng, shapes, order = drawn
        a, x = (_whole(rng, shape) for shape in shapes.input_shapes)
        a = laid_out(a, order)
        expected = 2 * (a * x[..., None, :]).sum(-1)
        product, total = target.call(scaled_product, a, x, 2.0)
        _same(product, expected)
        _same(total, expected.sum(-1))

    shapes = mutually_broadcastable_shapes(
        signature="(m,n),(n)->(m)", max_dims=2, min_side=0, max_side=5
    )
    for_all(target, st.tuples(generators, shapes, layouts), test)


@needs("gufunc")
def check_known_rows(target: Target) -> None:
    rows = np.arange(10, dtype=np.float32).reshape(2, 5)[:, :4]
    _same(target.call(dot, rows, np.ones(4, np.float32)), np.array([6, 26], "f4"))
    x, y = np.arange(6, dtype="f4").reshape(3, 1, 2), np.arange(8, dtype="f4").reshape(1, 4, 2)
    _same(target.call(dot, x, y), np.array([[1, 3, 5, 7], [3, 13, 23, 33], [5, 23, 41, 59]], "f4"))
    _same(target.call(dot, rows, rows, axis=0, keepdims=True), (rows**2).sum(0, keepdims=True))
    _same(target.call(dot, rows[:, :0], rows[:, :0]), np.array([0, 0], "f4"))


@needs("gufunc")
def check_many_short_rows(target: Target) -> None:
    """Sizes at which a backend keeps rows in registers."""
    rng = np.random.default_rng(0)
    x, y = _whole(rng, (40_001, 16)), _whole(rng, (40_001, 16))
    _same(target.call(dot, x, laid_out(y, "offset")), (x * y).sum(1))
    a, x = laid_out(_whole(rng, (40_001, 2, 3)), "transposed"), _whole(rng, 3, "int8")
    product, total = target.call(scaled_product, a, x, 1.0)
    _same(product, a @ x)
    _same(total, (a @ x).sum(1))


@every_library
@needs("map")
def check_outputs(target: Target) -> None:
    """`out` may be an input, overlap one, be strided, and broadcast the inputs."""
    if target.library in ("jax", "dask"):
        return
    values = np.arange(3000, dtype=np.float32)
    everything, head, rest = slice(None), slice(None, -1), slice(1, None)
    for first, second, into in [(everything,) * 3, (head, head, rest), (rest, head, head)]:
        x, expected = target.array(values.copy()), values.copy()
        out = x[into]
        assert add(x[first], x[second], out=out, backend=target.backend) is out
        np.add(expected[first], expected[second], out=expected[into])
        _same(target.numpy(x), expected)
    wide = laid_out(np.zeros((2, 3000), np.float32), "sliced")
    _same(target.call(add, values, values, out=wide), np.stack([2 * values] * 2))
