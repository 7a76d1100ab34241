"""Routing, interchange and stream order for arrays on a GPU."""

import numpy as np
import pytest

import xkern
from support.processes import run_code
from support.targets import require
from xkern.testing import Target

pytestmark = pytest.mark.gpu

RNG = np.random.default_rng(0)
A, C = RNG.normal(size=(70, 90)).astype(np.float32), RNG.normal(size=(50, 90)).astype(np.float32)
EXPECTED = np.exp(C[:, None].astype(float) - A).sum(-1)
BACKENDS = pytest.mark.parametrize("backend", ["cupy-rawkernel", "numba-cuda", "torch-streamed"])
# Cycles of the GPU's clock: far longer than a warm call takes to enqueue.
DELAY = 500_000_000


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


class OnlyInterface:
    def __init__(self, x, **changes):
        self.owner, self.__cuda_array_interface__ = x, {**x.__cuda_array_interface__, **changes}


class OnlyDLPack:
    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


def late_copy(torch, stream, values):
    """A tensor of NaN that gets `values` only after `stream` has idled."""
    source = torch.tensor(values).cuda()
    copy = torch.full_like(source, torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(DELAY)
        copy.copy_(source)
    source.record_stream(stream)
    return copy


@pytest.mark.parametrize(
    ("library", "backend"),
    [
        ("torch", "cupy-rawkernel"),
        ("cupy", "cupy-rawkernel"),
        ("jax", "cupy-rawkernel"),
        ("numba", "numba-cuda"),
    ],
)
def test_each_library_gets_its_first_choice(library, backend):
    target = require(Target(backend, library, "cuda"))
    a, c = target.array(A), target.array(C)
    told = xkern.explain(xkern.exp_matmul, a, c)
    assert (told.backend, told.copied_bytes) == (backend, 0)
    np.testing.assert_allclose(target.numpy(xkern.exp_matmul(a, c)), EXPECTED, rtol=1e-5)
    got = xkern.exp_matmul(a, C.tolist(), 0.0, np.float32(1))
    np.testing.assert_allclose(target.numpy(got), EXPECTED, rtol=1e-5)


@pytest.mark.parametrize("wrap", [OnlyInterface, OnlyDLPack])
def test_an_object_without_a_namespace_gets_cupy_back(wrap, cupy):
    a, c = wrap(cupy.asarray(A.T.copy()).T), wrap(cupy.asarray(C))
    assert xkern.explain(xkern.exp_matmul, a, c).backend == "numba-cuda"
    got = xkern.exp_matmul(a, c)
    assert isinstance(got, cupy.ndarray)
    np.testing.assert_allclose(got.get(), EXPECTED, rtol=1e-5)


def test_without_cupy_numba_serves_every_array():
    code = """
        import sys
        sys.modules["cupy"] = None
        import torch, xkern
        a = torch.zeros(2, 3, device="cuda")
        bare = type("Bare", (), {"__cuda_array_interface__": a.__cuda_array_interface__})()
        print(xkern.explain(xkern.exp_matmul, a).backend, round(xkern.exp_matmul(a)[0].item(), 4))
        print(round(float(xkern.exp_matmul(bare).copy_to_host()[0]), 4))
    """
    assert run_code(code).split() == ["numba-cuda", "3.0", "3.0"]


def test_an_unaligned_cupy_array(cupy):
    raw = cupy.asarray(np.concatenate([np.zeros(1, np.uint8), A.ravel().view(np.uint8)]))
    a = cupy.ndarray(A.shape, A.dtype, raw.data + 1)
    np.testing.assert_allclose(xkern.exp_matmul(a, cupy.asarray(C)).get(), EXPECTED, rtol=1e-5)


def test_nothing_moves_between_devices_or_libraries(torch, cupy):
    a = torch.tensor(A).cuda()
    with pytest.raises(ValueError, match="c is on cpu but a is on cuda:0"):
        xkern.exp_matmul(a, torch.tensor(C))
    with pytest.raises(TypeError, match="c is a CuPy array but a is a torch array"):
        xkern.exp_matmul(a, cupy.asarray(C))
    with pytest.raises(ValueError, match="out is on cpu"):
        xkern.exp_matmul(a, out=torch.empty(70))
    with pytest.raises(xkern.BackendError, match="it runs on cpu"):
        xkern.exp_matmul(a, backend="numba-cpu")


@BACKENDS
def test_the_current_stream_is_looked_up_in_each_call_and_not_waited_for(backend, torch):
    a, c, stream = torch.tensor(A).cuda(), torch.tensor(C).cuda(), torch.cuda.Stream()
    xkern.exp_matmul(a, c, backend=backend)
    with torch.cuda.stream(stream):
        # torch's allocator has a pool for each stream, and filling one may wait.
        xkern.exp_matmul(a, c, backend=backend)
    c = late_copy(torch, stream, C)
    with torch.cuda.stream(stream):
        got = xkern.exp_matmul(a, c, backend=backend)
        assert not stream.query()
        np.testing.assert_allclose(got.cpu(), EXPECTED, rtol=1e-5)


@BACKENDS
@pytest.mark.parametrize("kind", ["torch", "cupy", "numba", "handle"])
def test_a_given_stream_orders_the_call(kind, backend, torch, cupy):
    from xkern_numba_cuda._numba import cuda

    a, stream = torch.tensor(A).cuda(), torch.cuda.Stream()
    given = {
        "torch": stream,
        "cupy": cupy.cuda.Stream.from_external(stream),
        "numba": cuda.external_stream(stream.cuda_stream),
        "handle": stream.cuda_stream,
    }[kind]
    xkern.exp_matmul(a, torch.tensor(C).cuda(), backend=backend, stream=given)
    got = xkern.exp_matmul(a, late_copy(torch, stream, C), backend=backend, stream=given)
    with torch.cuda.stream(stream):
        np.testing.assert_allclose(got.cpu(), EXPECTED, rtol=1e-5)


def test_cupy_and_numba_arrays_follow_their_streams(torch, cupy):
    from xkern_numba_cuda._numba import cuda

    stream = torch.cuda.Stream()
    a = torch.tensor(A).cuda()

    def as_numba(x):
        interface = OnlyInterface(x, stream=stream.cuda_stream, version=3).__cuda_array_interface__
        return cuda.from_cuda_array_interface(interface, x, sync=False)

    for c in (lambda: torch.tensor(C).cuda(), lambda: late_copy(torch, stream, C)):
        with cupy.cuda.Stream.from_external(stream):
            got = xkern.exp_matmul(cupy.asarray(a), cupy.asarray(c()))
            np.testing.assert_allclose(got.get(), EXPECTED, rtol=1e-5)
        got = xkern.exp_matmul(cuda.as_cuda_array(a), as_numba(c()))
        np.testing.assert_allclose(got.copy_to_host(), EXPECTED, rtol=1e-5)
        bare = OnlyInterface(c(), stream=stream.cuda_stream, version=3)
        got = xkern.exp_matmul(OnlyInterface(a), bare)
        np.testing.assert_allclose(got.get(), EXPECTED, rtol=1e-5)


@BACKENDS
def test_tf32_settings_change_no_bit(backend, torch, monkeypatch):
    a, c = torch.randn(1024, 1024, device="cuda"), torch.randn(256, 1024, device="cuda")
    results = []
    for allowed in (False, True):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", allowed)
        results.append(xkern.exp_matmul(a, c, backend=backend))
    assert torch.equal(*results)
