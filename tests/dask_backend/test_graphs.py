"""Dask arrays give lazy results that meet the bounds of in-memory calls, however they are cut."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import strategies as st

import xkern
from support.large_transport import COSTS, every_result
from support.targets import EXAMPLES
from xkern.testing import Target
from xkern.testing._drawing import for_all, generators
from xkern.testing._exp_problems import problems

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

RNG = np.random.default_rng(0)
EFFORT = Target("dask", examples=EXAMPLES)
FEWER = Target("dask", examples=max(EXAMPLES // 4, 1))
K = xkern.kernels.Laplacian(2.0)


@xkern.vectorize(identity=0)
def add(x, y):
    return x + y


@xkern.vectorize
def subtract(x, y):
    return x - y


@xkern.guvectorize("(n),(n)->(),(n)")
def dot_and_sum(x, y, dot, total):
    dot[0] = 0
    for at in range(len(x)):
        dot[0] += x[at] * y[at]
        total[at] = x[at] + y[at]


def chunked(rng, x):
    """`x`, cut at up to two random places on each axis. Some chunks may be empty."""
    if not isinstance(x, np.ndarray):
        return x
    cuts = [np.sort(rng.integers(n + 1, size=rng.integers(3))) for n in x.shape]
    sizes = [np.diff([0, *at, n]).tolist() for at, n in zip(cuts, x.shape, strict=True)]
    return da.from_array(x, tuple(map(tuple, sizes)))


def lazily(rng, operation, *args, **keywords):
    """The computed results of a call on chunked arrays, which itself computes nothing."""
    args = [chunked(rng, x) for x in args]
    with dask.config.set(scheduler=lambda *args, **keywords: pytest.fail("it computed")):
        result = operation(*args, **keywords)
    lazy = result if isinstance(result, tuple) else (result,)
    computed = dask.compute(*lazy)
    for x, value in zip(lazy, computed, strict=True):
        assert isinstance(x, da.Array) and (x.shape, x.dtype) == (value.shape, value.dtype)
    return computed if isinstance(result, tuple) else computed[0]


def test_exponential_products_meet_the_bound():
    def check(drawn):
        rng, problem = drawn
        operation = getattr(xkern, problem.operation)
        got = lazily(rng, operation, *problem.arguments, **problem.options)
        problem.expected().verify(np.asarray(got))

    for_all(EFFORT, st.tuples(generators, problems(("float32", "float64", "float16"))), check)


X, Y, V, W = (RNG.normal(size=shape) for shape in [(2, 30, 5), (40, 5), (40, 3), (30, 3)])
GATE = RNG.uniform(0, 1, (30, 1))
CALLS = {
    "matrix": (xkern.kernel_matrix, (K, X, Y), {}),
    "matmul": (xkern.kernel_matmul, (K, X, Y, V), {}),
    "vector": (xkern.kernel_matmul, (xkern.kernels.Gaussian([1, 2, 3, 4, 5]), X, Y, V[:, 0]), {}),
    "normal": (xkern.kernel_normal_matmul, (K, X, Y, V, W), {}),
    "scan": (xkern.linear_scan, (GATE, X, X[:, 0]), {"axis": 1}),
    "reverse": (xkern.linear_scan, (0.5, X), {"axis": 1, "reverse": True, "semiring": "log"}),
    "rrnn": (xkern.rrnn, (X[..., :4],), {"axis": 1}),
    "carried rrnn": (
        xkern.rrnn,
        (X[..., :4], X[0, 0, :2]),
        {"axis": 1, "epsilon": 0.5, "reverse": True, "semiring": "log"},
    ),
    "map": (subtract, (X, GATE), {}),
    "gufunc": (dot_and_sum, (X, Y[:30]), {}),
    "tree": (add.reduce, (X,), {"axis": (0, 1), "initial": 7.0, "keepdims": True}),
    "total": (add.reduce, (np.arange(1000),), {}),
    "left fold": (subtract.reduce, (X,), {"axis": 1}),
    "started fold": (subtract.reduce, (X,), {"axis": 1, "initial": 7.0, "keepdims": True}),
    "widened fold": (subtract.reduce, ((50 * X).astype(np.int8),), {"axis": 1, "dtype": int}),
    "narrowed": (add.accumulate, (9 * Y[:, 0],), {"dtype": np.int8}),
    "accumulate": (subtract.accumulate, (X,), {"axis": 1}),
    "outer": (add.outer, (W, Y[0]), {}),
}


@pytest.mark.parametrize("name", CALLS)
def test_any_chunking_gives_the_in_memory_result(name):
    operation, args, keywords = CALLS[name]
    expected = operation(*args, **keywords)

    def check(rng):
        got = lazily(rng, operation, *args, **keywords)
        pairs = zip(got, expected, strict=True) if isinstance(got, tuple) else [(got, expected)]
        for x, y in pairs:
            np.testing.assert_allclose(x, y, rtol=1e-11, atol=1e-11, strict=True)

    for_all(FEWER, generators, check)


def test_a_kernel_matrix_is_exactly_symmetric():
    x = RNG.normal(size=(90, 70)).astype(np.float32)
    got = xkern.kernel_matrix(K, da.from_array(x, (25, 30))).compute()
    np.testing.assert_allclose(got, xkern.kernel_matrix(K, x), rtol=1e-5)
    assert (got == got.T).all() and (got.diagonal() == 1).all()


def test_a_half_precision_scan_keeps_its_state_between_chunks():
    x = da.full(4000, 1 / 8, dtype=np.float16, chunks=3)[:4000].rechunk(250)
    assert xkern.linear_scan(1.0, x, 2048.0).compute()[-1] == 2548


def test_half_precision_is_rounded_once_in_every_chain():
    x = np.full(4000, 1 / 8, np.float16)
    x[0] = 2048
    lazy, u = da.from_array(x, 50), da.from_array(np.stack([x, x**0], 1), (50, 1))
    assert subtract.reduce(lazy).compute() == np.float16(2048 - 3999 / 8)
    assert add.accumulate(lazy).compute()[-1] == np.float16(2048 + 3999 / 8)
    assert xkern.rrnn(u, axis=0)[1].compute() == np.float16(2048 + 3999 / 8)


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        (lambda x: xkern.rrnn(x, axis=0)[0][-1], 2**22),
        (lambda x: xkern.rrnn(x, axis=0, reverse=True)[1], 2**22),
        (subtract.reduce, 2 - 2**22),
        (lambda x: subtract.accumulate(x)[-1], 2 - 2**22),
    ],
    ids=["rrnn", "last", "left fold", "accumulate"],
)
def test_a_chain_holds_a_few_chunks_at_once(operation, expected):
    x = da.ones((2**22, 2), chunks=(2**16, 2)).map_blocks(np.copy)
    lazy = operation(x)
    assert len(lazy.dask) - len(x.dask) <= 3 * 64 + 3
    lazy.compute(scheduler="synchronous")
    tracemalloc.start()
    try:
        assert (lazy.compute(scheduler="synchronous") == expected).all()
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 8
    finally:
        tracemalloc.stop()


def test_a_batch_of_transport_problems_is_solved_chunk_by_chunk():
    cost, a, b = RNG.random((6, 7)), RNG.dirichlet([1] * 6, 10), RNG.dirichlet([1] * 7, 10)
    expected = xkern.sinkhorn(cost, a, b, eps=0.1, tol=1e-10)
    lazy = [da.from_array(x, (4, 3)) for x in (cost, a, b)]
    got = xkern.sinkhorn(*lazy, eps=0.1, tol=1e-10)
    assert got.value.chunks == ((4, 4, 2),)
    assert got.converged.compute().all()
    np.testing.assert_allclose(got.value.compute(), expected.value, atol=1e-8)
    np.testing.assert_allclose(got.cost.compute(), expected.cost, atol=1e-8)
    np.testing.assert_allclose(got.plan().compute(), expected.plan(), atol=1e-8)


@pytest.mark.parametrize("kind", COSTS)
def test_every_transport_result_is_lazy(kind):
    with dask.config.set(scheduler=lambda *args, **keywords: pytest.fail("it computed")):
        lazy = every_result(kind, lambda x: da.from_array(x, [n // 2 + 1 for n in x.shape]))
    for got, expected in zip(dask.compute(*lazy), every_result(kind, np.asarray), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-7, strict=True)


def test_a_cost_that_must_be_symmetric_and_is_not_gives_nan():
    cost, h = da.from_array(RNG.random((4, 4)), 2), da.full((2, 4), 0.25)
    assert np.isnan(xkern.sinkhorn_divergence(cost, h, h, eps=1.0).compute()).all()
    assert np.isnan(xkern.barycenter(cost, h, eps=1.0, debias=True).histogram.compute()).all()


def test_a_budget_for_each_block_adds_no_tasks():
    x, costs = da.ones((10**6, 3), chunks=(10**5, 3)), da.ones((8, 4000, 4000), chunks=(1, -1, -1))
    for call in [
        lambda **more: xkern.exp_cost_sum(x, **more),
        lambda **more: xkern.kernel_normal_matmul(K, x, x[:9], x[:9], **more),
        lambda **more: xkern.sinkhorn(costs, eps=1.0, **more).plan(),
    ]:
        assert len(call(max_memory="1MB").dask) == len(call().dask) < 500


def test_a_broadcast_gate_costs_a_few_tasks_for_each_chunk():
    def scan(length):
        gate = da.broadcast_to(da.ones(()), (length,))
        return xkern.linear_scan(gate, da.ones(length, chunks=length // 10))

    assert len(scan(10**12).dask) <= 6 * 10 + 3
    np.testing.assert_array_equal(scan(100).compute(), np.arange(1, 101))


def test_sums_are_trees_of_few_tasks():
    a = da.zeros((4, 6400), chunks=(4, 100))
    graph = dict(xkern.exp_matmul(a).dask)
    assert len(graph) - len(a.dask) <= 64 + 8 + 1 + 2
    # Each task also refers to the call.
    assert max(len(dask.core.get_dependencies(graph, key)) for key in graph) == 8 + 1


def test_options_reach_the_blocks():
    a = da.zeros((4, 6), chunks=2)
    assert xkern.explain(xkern.exp_matmul, a).backend == "dask"
    np.testing.assert_allclose(xkern.exp_matmul(a, backend="dask").compute(), 6)
    with pytest.raises(MemoryError):
        xkern.exp_matmul(a, backend="reference", max_memory=1).compute()
    with pytest.raises(xkern.BackendError, match="takes dask arrays"):
        xkern.exp_matmul(a.compute(), backend="dask")


def test_empty_axes():
    np.testing.assert_array_equal(xkern.exp_matmul(da.zeros((3, 0), chunks=2)).compute(), [0] * 3)
    assert xkern.linear_scan(0.5, da.zeros(0)).compute().shape == (0,)


def test_what_cannot_work_is_refused():
    a = da.ones((4, 6), chunks=2)
    for keywords, message in [
        ({"a": a[a[:, 0] > 0]}, "compute_chunk_sizes"),
        ({"a": da.ma.masked_less(a, 0)}, "masked"),
        ({"a": a, "c": np.zeros(6)}, "c is a NumPy array but a is a Dask array"),
        ({"a": a, "out": da.zeros(4)}, "cannot be written"),
        ({"a": dask.delayed(3)}, "not an array"),
    ]:
        with pytest.raises(TypeError, match=message):
            xkern.exp_matmul(**keywords)


@pytest.mark.gpu
def test_cupy_chunks_stay_on_the_gpu():
    cupy = pytest.importorskip("cupy")
    x, y, v = (da.from_array(cupy.asarray(z), 16, asarray=False) for z in (X, Y, V))
    got = xkern.kernel_matmul(K, x, y, v).compute()
    np.testing.assert_allclose(got.get(), xkern.kernel_matmul(K, X, Y, V), atol=1e-11)
