"""What kernels are built on: the probe, memory access, the launcher and the disk cache."""

import gc
import subprocess
import sys
import threading

import numpy as np
import pytest

from support.simulator import run_simulated
from xkern.plugin import Device
from xkern_numba_cuda import _cache, _driver, _probe

REALS = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float16", "float32", "float64"]


def converter(working):
    """A kernel that copies between any two types, swapping neighbours on the way."""
    from xkern_numba_cuda._intrinsics import shuffle_xor
    from xkern_numba_cuda._kernel import Kernel
    from xkern_numba_cuda._memory import load, store
    from xkern_numba_cuda._numba import cuda, device

    real = np.dtype(working).type

    @device
    def read(x, i):
        return load(real, x[0], i, x[1])

    def body(x, out, scale):
        i = cuda.threadIdx.x
        store(out[0], i ^ 1, out[1], shuffle_xor(read(x, i), 1) * real(scale))

    return Kernel(body, "2q 2q f", threads=32, float64=working == "float64")


def check_conversions(on_gpu):
    from xkern_numba_cuda._memory import DTYPE_CODE

    xp = pytest.importorskip("cupy") if on_gpu else np

    def convert(launch, values, source, target):
        x = xp.asarray(np.resize(values, 32))
        out = xp.zeros(32, "uint16" if target == "bfloat16" else target)
        first, second = (a.data.ptr if on_gpu else a.ctypes.data for a in (x, out))
        launch(0, 1, first, DTYPE_CODE[source], second, DTYPE_CODE[target], 1.0)
        return (out.get() if on_gpu else out)[: len(values)]

    for working in ("float32", "float64"):
        launch = converter(working).launcher(Device("cuda"))
        for name in REALS + FLOATS:
            values = np.array([0, 1, -3, 100]).astype(name)
            got = convert(launch, values, name, working)
            np.testing.assert_array_equal(got, values.astype(working))
        bits = np.array([0x3F80, 0xC020, 0x7F80], np.uint16)
        np.testing.assert_array_equal(convert(launch, bits, "bfloat16", working), [1, -2.5, np.inf])
        ties = np.array([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, -np.inf], working)
        assert list(convert(launch, ties, working, "bfloat16")) == [0x3F80, 0x3F82, 0x7F80, 0xFF80]
        assert convert(launch, np.array([np.nan], working), working, "bfloat16") & 0x7FFF > 0x7F80

    # Just above a tie: going through float32 would land on the tie and round down.
    assert convert(launch, np.array([1 + 2**-8 + 2**-40]), "float64", "bfloat16") == 0x3F81
    assert convert(launch, np.array([1 + 2**-11 + 2**-40]), "float64", "float16") == 1 + 2**-10


@pytest.mark.cuda_toolchain
def test_conversions_in_the_simulator():
    run_simulated(check_conversions, False)


@pytest.mark.gpu
def test_conversions():
    check_conversions(True)


@pytest.mark.gpu
def test_launch_from_a_thread_without_a_context_leaves_it_without():
    import ctypes

    from xkern_numba_cuda._memory import DTYPE_CODE

    cupy = pytest.importorskip("cupy")
    x, out, code = cupy.ones(32, "float32"), cupy.zeros(32, "float32"), DTYPE_CODE["float32"]
    context = ctypes.c_void_p(1)

    def work():
        launch = converter("float32").launcher(Device("cuda"))
        launch(0, 1, x.data.ptr, code, out.data.ptr, code, 3.0)
        _driver._library().cuCtxGetCurrent(ctypes.byref(context))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert context.value is None
    assert (out.get() == 3).all()


@pytest.mark.gpu
def test_first_launch_under_graph_capture():
    from xkern_numba_cuda._memory import DTYPE_CODE

    cupy = pytest.importorskip("cupy")
    x, out, code = cupy.ones(32, "float32"), cupy.zeros(32, "float32"), DTYPE_CODE["float32"]
    # Freeing what earlier tests left on the device would invalidate the capture.
    gc.collect()
    cupy.cuda.Device().synchronize()
    stream = cupy.cuda.Stream(non_blocking=True)
    # This forbids what the global mode does, but not to the threads of other libraries.
    stream.begin_capture(cupy.cuda.runtime.streamCaptureModeThreadLocal)
    try:
        launch = converter("float32").launcher(Device("cuda"))
        launch(stream.ptr, 1, x.data.ptr, code, out.data.ptr, code, 2.0)
    finally:
        graph = stream.end_capture()
    assert (out.get() == 0).all()
    graph.launch(stream)
    stream.synchronize()
    assert (out.get() == 2).all()


@pytest.mark.cuda_toolchain
def test_compiling_leaves_numpy_as_it_was():
    pytest.importorskip("numba_cuda._version")
    script = (
        "import runpy, sys, numpy\n"
        "sys.path[:] = sys.argv[2:]\n"
        "before = vars(numpy).get('row_stack')\n"
        "assert runpy.run_path(sys.argv[1])['converter']('float64').binary((9, 0))\n"
        "assert vars(numpy).get('row_stack') is before\n"
    )
    subprocess.run([sys.executable, "-c", script, __file__, *sys.path], check=True)


def test_probe_names_the_missing_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    assert "`cuda13` extra" in _probe.probe()


@pytest.mark.parametrize(
    ("version", "status", "fix"),
    [(None, 0, "install one"), (11080, 0, "too old"), (13000, 100, "CUDA_VISIBLE_DEVICES")],
)
def test_probe_names_what_the_driver_lacks(monkeypatch, version, status, fix):
    class Driver:
        def __init__(self):
            if version is None:
                raise OSError

        def cuDriverGetVersion(self, pointer):
            pointer._obj.value = version

        def cuInit(self, flags):
            return status

    monkeypatch.setattr(_driver, "_library", Driver)
    assert fix in _driver.why_unusable()


@pytest.mark.cuda_toolchain
def test_cache_survives_damage_and_an_unusable_folder(monkeypatch, tmp_path):
    pytest.importorskip("numba_cuda._version")
    monkeypatch.setenv("XKERN_CACHE_DIR", str(tmp_path))
    assert _cache.cached("key", lambda: b"first") == b"first"
    assert _cache.cached("key", lambda: b"second") == b"first"
    (entry,) = (tmp_path / "numba-cuda").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert _cache.cached("key", lambda: b"third") == b"third"
    monkeypatch.setattr(_cache, "_SOURCES", b"edited")
    assert _cache.cached("key", lambda: b"fourth") == b"fourth"
    monkeypatch.setenv("XKERN_CACHE_DIR", str(entry))
    assert _cache.cached("key", lambda: b"fifth") == b"fifth"
