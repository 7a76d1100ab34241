"""What may be passed as an array, what type comes back, and what is refused."""

import array

import numpy as np
import pytest
import scipy.sparse

import xkern

RNG = np.random.default_rng(0)
A, C = RNG.normal(size=(4, 6)), RNG.normal(size=(3, 6))
EXPECTED = np.exp(C[:, None] - A).sum(-1)
BACKENDS = pytest.mark.parametrize("backend", ["numba-cpu", "reference"])


class OnlyDLPack:
    def __init__(self, x):
        self._x = x

    def __dlpack__(self, **keywords):
        return self._x.__dlpack__(**keywords)

    def __dlpack_device__(self):
        return self._x.__dlpack_device__()


class OnlyInterface:
    def __init__(self, x):
        self.owner, self.__array_interface__ = x, x.__array_interface__


def unaligned(x):
    shifted = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    shifted[...] = x
    return shifted


def field_of_records(x):
    records = np.zeros(x.shape, [("flag", np.uint8), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


def data_frame(x):
    return pytest.importorskip("pandas").DataFrame(x)


@BACKENDS
@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.matrix,
        memoryview,
        data_frame,
        OnlyDLPack,
        OnlyInterface,
        unaligned,
        field_of_records,
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: np.flip(np.flip(x).astype(x.dtype.newbyteorder())),
    ],
)
def test_host_objects_give_numpy_arrays(convert, backend):
    got = xkern.exp_matmul(convert(A), convert(C), backend=backend)
    assert type(got) is np.ndarray
    np.testing.assert_allclose(got, EXPECTED, rtol=1e-13, strict=True)


@BACKENDS
def test_a_read_only_memory_map(tmp_path, backend):
    np.save(tmp_path / "a.npy", A)
    got = xkern.exp_matmul(np.load(tmp_path / "a.npy", mmap_mode="r"), C, backend=backend)
    assert type(got) is np.ndarray
    np.testing.assert_allclose(got, EXPECTED, rtol=1e-13)


def test_only_arrays_that_kernels_cannot_read_are_copied():
    assert xkern.explain(xkern.exp_matmul, A.T.copy().T, C[::-1]).copied_bytes == 0
    shared = np.broadcast_to(unaligned(A), (3, *A.shape))
    assert xkern.explain(xkern.exp_matmul, shared, C).copied_bytes == A.nbytes


@pytest.mark.parametrize(
    ("a", "c", "result"),
    [
        ("float16", np.zeros(6, "float16"), "float16"),
        ("float16", np.zeros(6, "float32"), "float32"),
        ("float32", np.zeros(6, "float64"), "float64"),
        ("float32", np.zeros(6, "int64"), "float32"),
        ("float16", np.zeros(6, "bool"), "float16"),
        ("int8", np.zeros(6, "bool"), "float64"),
        ("float32", 0.0, "float32"),
        ("float32", [0.0] * 6, "float32"),
        ("float32", np.float64(0), "float32"),
        ("float32", array.array("f", [0] * 6), "float32"),
    ],
)
def test_result_types(a, c, result):
    got = xkern.exp_matmul(np.zeros((4, 6), a), c)
    np.testing.assert_allclose(got, np.full(4, 6, result), rtol=1e-6, strict=True)


def test_float16_with_bfloat16_gives_float32():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    assert xkern.exp_matmul(A.astype("float16"), C.astype(bfloat16)).dtype == np.float32


@pytest.mark.parametrize("name", ["torch", "jax.numpy", "array_api_strict"])
def test_numbers_join_the_other_library_and_arrays_do_not(name):
    xp = pytest.importorskip(name)
    a = xp.asarray(A.astype(np.float32))
    got = xkern.exp_matmul(a, C.tolist(), np.float64(0), 1)
    assert type(got) is type(a) and got.dtype == xp.float32
    assert float(xp.max(xp.abs(got / xp.asarray(EXPECTED.astype(np.float32)) - 1))) < 1e-5
    with pytest.raises(TypeError, match=r"c is a NumPy array but a is a \w+ array"):
        xkern.exp_matmul(a, C)


def test_integer_tensors_take_the_default_float():
    torch = pytest.importorskip("torch")
    assert xkern.exp_matmul(torch.zeros(2, 3, dtype=torch.int64)).dtype == torch.float32


def test_a_lazily_negated_tensor_keeps_its_sign():
    torch = pytest.importorskip("torch")
    a = (torch.tensor(-A) * 1j).conj().imag
    assert a.is_neg()
    np.testing.assert_allclose(xkern.exp_matmul(a, torch.tensor(C)), EXPECTED, rtol=1e-13)


@pytest.mark.parametrize(
    ("c", "remedy"),
    [
        (C.astype(complex), "real and imaginary"),
        (C.astype(object), "convert it"),
        (C.astype(str), "convert it"),
        (C.astype("datetime64[s]"), "convert it"),
        (np.ma.masked_less(C, 0), "filled"),
        (scipy.sparse.csr_array(C), "dense"),
        ("text", "expected an array"),
        ({"c": 1}, "expected an array"),
        (1j, "real and imaginary"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_kinds_are_refused_with_a_remedy(c, remedy):
    with pytest.raises(TypeError, match=f"^c .*{remedy}"):
        xkern.exp_matmul(A, c)


def test_sparse_tensors_are_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match="to_dense"):
        xkern.exp_matmul(torch.eye(3).to_sparse())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"a": A[0]}, r"a has shape \(6,\); expected \(\.\.\., n, m\)"),
        ({"a": A, "c": C[:, :5]}, "c has 5 entries on its last axis but a has 6 columns"),
        ({"a": A, "d": C}, "d has 6 entries on its last axis but a has 4 rows"),
        ({"a": A, "u": C[:, :1]}, "u has 1 entries"),
        ({"a": A, "c": C, "u": C[:2]}, r"u has batch shape \(2,\) but c has \(3,\)"),
        ({"a": [[1, 2], [3]]}, "a has rows of different lengths"),
    ],
)
def test_wrong_shapes_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        xkern.exp_matmul(**arguments)


@BACKENDS
def test_batch_axes_that_do_not_merge(backend):
    rng = np.random.default_rng(1)
    shapes = [(2, 1, 3, 1, 4, 6), (5, 1, 2, 6), (2, 5, 1, 1, 4), (3, 2, 6)]
    a, c, d, u = (np.asfortranarray(rng.normal(size=shape)) for shape in shapes)
    terms = np.exp(-a + c[..., None, :] + d[..., None])
    got = xkern.exp_matmul(a, c, d, u, backend=backend)
    np.testing.assert_allclose(got, (terms * u[..., None, :]).sum(-1), atol=1e-11)
    got = xkern.exp_cost_sum(a, c, d, backend=backend)
    np.testing.assert_allclose(got, (terms * a).sum((-1, -2)), atol=1e-11)


def test_a_python_integer_may_exceed_64_bits():
    np.testing.assert_allclose(xkern.exp_matmul(A, C, u=10**25), EXPECTED * 1e25)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_repeated_call_sees_what_has_changed(library):
    xp = pytest.importorskip(library)
    a, c = xp.asarray(A.copy()), xp.asarray(C)
    first = xkern.exp_matmul(a, c)
    a += 1
    np.testing.assert_allclose(xkern.exp_matmul(a, c), EXPECTED / np.e)
    np.testing.assert_allclose(first, EXPECTED)
    np.testing.assert_allclose(xkern.log_exp_matmul(a, c), np.log(EXPECTED) - 1)
    with xkern.options(backend="absent"), pytest.raises(xkern.BackendError):
        xkern.exp_matmul(a, c)
    if library == "torch":
        assert xkern.exp_matmul(a.requires_grad_(), c).requires_grad
