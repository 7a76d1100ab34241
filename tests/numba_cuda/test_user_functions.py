"""The kernels of user functions: small cases in the simulator, and their limits on a GPU."""

import math

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xkern
from support.simulator import run_simulated
from support.targets import require
from xkern import testing
from xkern.testing._check_ufuncs import add, dot, maximum, scaled_product, subtract


def check_small():
    rng = np.random.default_rng(0)

    def whole(*shape):
        return rng.integers(-9, 9, shape).astype(np.float32)

    x, y = whole(5, 8), whole(23)
    assert_array_equal(subtract(x, x[:, :1]), x - x[:, :1])
    assert_array_equal(subtract(y, y[::-1]), y - y[::-1])
    assert_array_equal(subtract.reduce(x, 1, initial=2), np.subtract.reduce(x, 1, initial=2))
    assert_array_equal(dot(x.astype(np.float16), x[0]), x @ x[0])
    assert_array_equal(scaled_product(x, x, 1.0)[0], x @ x.T)
    assert_array_equal(maximum.reduce(x), x.max(0))
    assert_array_equal(add.reduce(x[:, :6], axis=None), x[:, :6].sum())
    for method, length in [("accumulate", 300), ("reduce", 33_003)]:
        z = whole(length)
        assert "2 launches" in xkern.explain(getattr(add, method), z).description
        assert_array_equal(getattr(add, method)(z), getattr(np.add, method)(z))


def simulate_small():
    with xkern.options(backend="numba-cuda"):
        check_small()


@pytest.mark.cuda_toolchain
def test_in_the_simulator():
    run_simulated(simulate_small)


@numba.njit
def square(x):
    return x * x


@xkern.vectorize(["f4(f4)", "f8(f8)"])
def root(x):
    return math.sqrt(x)


def norm(x, y):
    return root(add(square(x), square(y)))


@pytest.mark.cuda_toolchain
def test_helpers_compile_and_failures_are_short():
    pytest.importorskip("numba_cuda._version")
    from xkern.plugin import UserFunction
    from xkern_numba_cuda._planners.map import elementwise

    def ptx(python, **options):
        function, types = UserFunction(python, options), ("float32",) * 3
        with function.compiling(types[:2]):
            return elementwise(function, types, types, (1, 1), 4, 1).ptx((8, 0))

    assert "ld.global.v4" in ptx(norm).replace(".nc", "")
    with pytest.raises(TypeError, match=r"<lambda> cannot be compiled .*zeros") as info:
        ptx(lambda x, y: np.zeros(3)[0])
    assert "\n" not in str(info.value)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "jax"])
def test_conformance_with_further_libraries(library):
    target = require(testing.Target("numba-cuda", library, "cuda", examples=6))
    for name, check in testing.checks(target.backend).items():
        if name.startswith("ufuncs.") and getattr(check, "every_library", False):
            check(target)


@pytest.mark.gpu
def test_the_same_answers_as_on_the_cpu_and_from_numba():
    cupy = pytest.importorskip("cupy")
    from xkern_numba_cuda._numba import cuda

    x, y = np.random.default_rng(0).random((2, 1 << 18), np.float32)
    ours = xkern.vectorize(["f4(f4, f4)"], target="cuda")(norm)
    np.testing.assert_allclose(ours(cupy.asarray(x), cupy.asarray(y)).get(), ours(x, y), rtol=1e-6)
    theirs = numba.vectorize(["f4(f4, f4)"], target="cuda")(subtract.py_func)
    on_device = cuda.to_device(x), cuda.to_device(y)
    assert_array_equal(subtract(*on_device).copy_to_host(), theirs(*on_device).copy_to_host())


@pytest.mark.gpu
@pytest.mark.parametrize("axis", [None, 0, 3, (0, 2), (1, 3)])
def test_a_tree_takes_at_most_two_launches(axis):
    cupy = pytest.importorskip("cupy")
    x = cupy.ones((40, 50, 60, 70), "float32")[::2, ::3, ::2, 1:]
    told = xkern.explain(add.reduce, x, axis=axis)
    assert told.launches == 1
    assert told.description.endswith(("in 1 launch", "in 2 launches"))
    assert_array_equal(add.reduce(x, axis=axis).get(), x.sum(axis).get())


@pytest.mark.gpu
def test_host_arrays_stream_through_the_device():
    pytest.importorskip("torch")
    x = np.random.default_rng(0).integers(-3, 4, (50_000, 8)).astype(np.float32)
    with xkern.options(device="cuda", max_memory="512KiB"):
        assert_array_equal(subtract(x, 1.0), x - 1, strict=True)
        assert_array_equal(dot(x, x[0]), x @ x[0], strict=True)
        assert add.reduce(x, axis=None, initial=5) == x.sum() + 5


@pytest.mark.gpu
def test_more_elements_than_32_bits_can_count():
    cupy = pytest.importorskip("cupy")
    x = add(cupy.ones((65537, 1), "int8"), cupy.zeros(65536, "int8"))
    assert add.reduce(x, axis=None).item() == 65537 * 65536
    assert (dot(x[::4096, :9], x[-1, :9]) == 9).all()
    assert (add.accumulate(x[::4096, -1]).get() == np.arange(1, 18)).all()
