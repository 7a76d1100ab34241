"""Public calls in real processes: threads, children, signals, affinity and memory."""

import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xkern
from support.operations import large_inputs, run_all
from support.processes import path_with, run_code
from xkern._options import usable_cores

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")
two_cores = pytest.mark.skipif(usable_cores() < 2, reason="it needs two cores")

_SETUP = """
import os, signal, sys, threading, time
import numpy as np
import xkern
from support.operations import OPERATIONS, K, add, dot, large_inputs, run_all

rng = np.random.default_rng(0)
a, c = rng.random((400, 700), np.float32), rng.random((64, 700), np.float32)
exact = np.exp(c.astype(float)) @ np.exp(-a.T.astype(float))

def check(**options):
    np.testing.assert_allclose(xkern.exp_matmul(a, c, **options), exact, rtol=1e-5)

def workers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("xkern")]

signalled = []

def interrupt_a_kernel():
    main, seen = threading.main_thread().ident, 0
    while seen < 10:
        time.sleep(0.005)
        seen += sys._current_frames()[main].f_code.co_filename.endswith("_pool.py")
    signalled.append(time.process_time())
    os.kill(os.getpid(), signal.SIGINT)
"""


def scenario(code, **keywords):
    """Run `code` in a new process, where `check` makes a call large enough for several threads."""
    env = {"XKERN_THREADS": "", "OMP_NUM_THREADS": "2", "PYTHONPATH": path_with()}
    return run_code(_SETUP + textwrap.dedent(code), env=env, **keywords)


def test_eight_threads_with_different_options():
    rng = np.random.default_rng(0)
    a, c = rng.random((300, 600), np.float32), rng.random((8, 40, 600), np.float32)

    def calls(caller, count):
        budget, working = [None, "64KiB"][caller % 2], [None, "float64"][caller // 4]
        with xkern.options(threads=1 + caller % 3, max_memory=budget, compute_dtype=working):
            return {xkern.exp_matmul(a, c[caller]).tobytes() for _ in range(count)}

    with ThreadPoolExecutor(8) as callers:
        together = list(callers.map(calls, range(8), [25] * 8))
    assert together == [calls(caller, 1) for caller in range(8)]


def test_every_operation_from_four_threads_with_different_options():
    def calls(caller):
        with xkern.options(threads=1 + caller % 2, max_memory=[None, "16MiB"][caller // 2 % 2]):
            return run_all(*large_inputs())

    with ThreadPoolExecutor(4) as callers:
        together = list(callers.map(calls, range(12)))
    assert together == [calls(caller) for caller in range(4)] * 3


def test_first_calls_from_eight_threads_at_once():
    scenario("""
        from concurrent.futures import ThreadPoolExecutor
        start = threading.Barrier(8)
        with ThreadPoolExecutor(8) as callers:
            list(callers.map(lambda _: (start.wait(), check()), range(8)))
        assert len(workers()) < xkern._options.usable_cores()
    """)


@linux_only
def test_children_forked_while_other_threads_plan_and_compute():
    scenario("""
        check()
        threaded, stop = bool(workers()), threading.Event()

        def keep_busy():
            while not stop.is_set():
                xkern.exp_matmul(a[: rng.integers(200, 400)], c[: rng.integers(20, 64)])

        def fork(generations):
            if child := os.fork():
                assert os.waitpid(child, 0)[1] == 0
                return
            status = 1
            try:
                signal.alarm(200)
                check()
                assert bool(workers()) == threaded
                if generations:
                    fork(generations - 1)
                status = 0
            finally:
                os._exit(status)

        for _ in range(2):
            threading.Thread(target=keep_busy, daemon=True).start()
        for n in range(12):
            fork(n % 2)
        stop.set()
        check()
    """)


@linux_only
@two_cores
def test_a_native_call_follows_the_affinity_and_a_fork():
    scenario("""
        x, y = np.ones((3000, 100), np.float32), np.ones((8, 100), np.float32)

        def threaded():
            for _ in range(4):
                assert (xkern.kernel_matrix(xkern.kernels.Linear(), x, y, threads=2) == 100).all()
            return bool(workers())

        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {min(cores)})
        assert not threaded()
        os.sched_setaffinity(0, cores)
        assert threaded()
        if not (child := os.fork()):
            os._exit(not threaded())
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_forked_and_spawned_workers_after_a_first_call():
    scenario("""
        import multiprocessing
        first = run_all(*large_inputs())
        for method in {"fork", "spawn"} & set(multiprocessing.get_all_start_methods()):
            with multiprocessing.get_context(method).Pool(1) as pool:
                assert pool.apply(run_all, large_inputs()) == first
    """)


@linux_only
def test_data_loader_workers_and_torch_settings():
    pytest.importorskip("torch")
    scenario("""
        import torch

        def settings():
            return (
                (torch.get_num_threads(), torch.get_num_interop_threads()),
                (torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_default_device()),
                (torch.get_float32_matmul_precision(), torch.get_rng_state().tolist()),
            )

        def collate(rows):
            return xkern.exp_matmul(torch.from_numpy(a), torch.stack(rows))

        torch.set_num_threads(1)
        torch.set_float32_matmul_precision("medium")
        rows, before = list(torch.from_numpy(c)), settings()
        collate(rows)
        for backend in ("numba-cpu", "torch-streamed"):
            leaf = torch.from_numpy(c).requires_grad_()
            xkern.exp_matmul(torch.from_numpy(a), leaf, backend=backend).sum().backward()
        assert settings() == before
        loader = torch.utils.data.DataLoader(
            rows, 32, collate_fn=collate, num_workers=2, multiprocessing_context="fork"
        )
        for _ in range(2):
            np.testing.assert_allclose(torch.cat(list(loader)), exact, rtol=1e-5)
    """)


def test_no_setting_of_jax_changes():
    pytest.importorskip("jax")
    scenario("""
        import jax

        x = jax.numpy.asarray(a)
        before = dict(jax.config.values), dict(os.environ)
        xkern.exp_matmul(x)
        jax.jit(jax.grad(lambda x: xkern.exp_matmul(x).sum()))(x).block_until_ready()
        assert (dict(jax.config.values), dict(os.environ)) == before
    """)


@linux_only
def test_ctrl_c_stops_a_long_call():
    """The signal comes once the call has begun to write `out`, most of which stays unwritten."""
    scenario("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for batch, n, m in [(8000, 4000, 8000), (1, 10**7, 10**6)]:
            view = np.lib.stride_tricks.sliding_window_view
            long_a = view(np.zeros(n + m - 1, np.float32), m)
            long_c = view(np.zeros(batch + m - 1, np.float32), m)
            out = np.zeros((batch, n), np.float32)

            def interrupt():
                while not out[0, 0]:
                    time.sleep(0.001)
                os.kill(os.getpid(), signal.SIGINT)

            threading.Thread(target=interrupt, daemon=True).start()
            try:
                xkern.exp_matmul(long_a, long_c, out=out, threads=2)
                sys.exit("the call ran to its end")
            except KeyboardInterrupt:
                written = np.count_nonzero(out)
            check()
            assert np.count_nonzero(out) == written < out.size / 2
    """)


@linux_only
def test_ctrl_c_stops_a_scan():
    """Of many sequences, and of one. The signal comes once the call is seen in its kernels."""
    scenario("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for shape in [(2**14, 2**15), (1, 2**27)]:
            x, out = np.broadcast_to(np.float32(1), shape), np.zeros(shape, np.float32)
            xkern.linear_scan(x[:64, :2**13], x[:64, :2**13], axis=1, semiring="log")
            threading.Thread(target=interrupt_a_kernel, daemon=True).start()
            try:
                xkern.linear_scan(x, x, axis=1, semiring="log", out=out, threads=2)
                sys.exit("the call ran to its end")
            except KeyboardInterrupt:
                sample = out.reshape(-1)[:: 2**16]
                written = np.count_nonzero(sample)
            check()
            assert np.count_nonzero(sample) == written < sample.size / 2
    """)


@linux_only
def test_ctrl_c_stops_every_kind_of_call():
    """Each call would take minutes. The signal comes once it has been seen in its kernels."""
    scenario("""
        signal.signal(signal.SIGINT, signal.default_int_handler)

        @xkern.vectorize
        def slow(x, y):
            for _ in range(20_000):
                x = np.cos(x)
            return x

        @xkern.guvectorize("()->()")
        def slower(x, out):
            for _ in range(10**6):
                x = np.cos(x)
            out[0] = x

        def ones(*shape):
            return np.broadcast_to(np.float32(1), shape)

        points, out = rng.random((3 * 10**6, 3), np.float32), np.zeros(2**27, np.float32)
        for call in [
            lambda: xkern.kernel_matmul(K, points, points, points[:, 0]),
            lambda: xkern.sinkhorn(xkern.PointCloud(points, points), eps=1.0),
            lambda: xkern.sinkhorn(a[:20, :20], eps=0.1, n_iter=2 * 10**9),
            lambda: xkern.sinkhorn(a, c[:, :400], eps=0.1, rho=1.0, n_iter=10**9),
            lambda: add.reduce(ones(2**23, 2**23), axis=1, max_memory="1MiB"),
            lambda: add.reduce(ones(2**46), max_memory=1),
            lambda: slow.reduce(ones(2**46)),
            lambda: slow.reduce(ones(2**46, 8)),
            lambda: slow.accumulate(ones(len(out)), out=out),
            lambda: xkern.barycenter(a[:20, :20], ones(2, 20), eps=0.1, n_iter=2 * 10**9),
            lambda: dot(ones(2**22, 2**16), ones(2**16)),
            lambda: slower(ones(2**15)),
            lambda: slow(ones(len(out)), ones(1), out=out),
        ]:
            threading.Thread(target=interrupt_a_kernel, daemon=True).start()
            try:
                call()
                sys.exit("the call ran to its end")
            except KeyboardInterrupt:
                assert time.process_time() - signalled[-1] < 5 * (1 + len(workers()))
                check()
        # A cheap function gets tasks of two million elements.
        assert np.count_nonzero(out) < 2**21
    """)


def test_a_process_exits_while_a_daemon_thread_computes():
    scenario("""
        check()
        threading.Thread(target=lambda: [check() for _ in range(10**9)], daemon=True).start()
        check()
    """)


@linux_only
@two_cores
def test_threads_and_affinity_are_obeyed():
    scenario("""
        def runs(thread):
            with open(f"/proc/self/task/{thread.native_id}/status") as status:
                return [line for line in status if "ctxt_switches" in line]

        every = os.sched_getaffinity(0)
        check(threads=1)
        with xkern.options(threads=1):
            run_all(*large_inputs())
        assert not workers()
        check(threads=2)
        (worker,) = workers()
        check()
        assert all(os.sched_getaffinity(w.native_id) == every for w in workers())

        # The plan is cached for every core, and the workers may run anywhere.
        os.sched_setaffinity(0, {min(every)})
        before = None
        while before != (before := {w: runs(w) for w in workers()}):
            time.sleep(0.5)
        for _ in range(20):
            check()
        assert {w: runs(w) for w in workers()} == before
    """)


def test_no_global_state_changes():
    pytest.importorskip("threadpoolctl")
    scenario("""
        import warnings
        import numba, threadpoolctl
        from numba.np.ufunc import parallel

        # The libraries that are loaded now. Compiling loads SciPy's too.
        blas = threadpoolctl.ThreadpoolController()
        assert blas.info()

        def state():
            subnormal = np.float32(1e-38) / np.float32(16)
            return {
                "numpy": (np.geterr(), np.get_printoptions(), np.random.get_state()[1].tolist()),
                "numba": {k: v for k, v in vars(numba.config).items() if k.isupper()},
                "numba's pool": parallel._is_initialized,
                "blas": blas.info(),
                "process": (dict(os.environ), signal.getsignal(signal.SIGINT), subnormal > 0),
                "python": (sys.getrecursionlimit(), sys.getswitchinterval(), warnings.filters[:]),
            }

        before = state()
        check()
        run_all(*large_inputs())
        xkern.log_exp_matmul(a[:1] * np.nan, c)
        changed = [name for name, value in state().items() if value != before[name]]
        assert not changed, changed
    """)


@linux_only
def test_ten_thousand_shapes_compile_nothing_and_leave_memory_bounded():
    scenario("""
        from numba.core import event
        from support.many_shapes import resident, verify_bounded

        with event.install_recorder("numba:compile") as recorder:
            verify_bounded(np.asarray, lambda: len(recorder.buffer), {resident: 8 * 2**20})
    """)


@linux_only
def test_a_result_too_large_for_memory_fails_with_its_size():
    messages = scenario(
        """
        import resource
        check()
        resource.setrlimit(resource.RLIMIT_AS, (2**36, 2**36))

        def ones(*shape):
            return np.broadcast_to(np.float32(1), shape)

        n = 2**20
        rows = ones(n, 3)
        for call in [
            lambda: xkern.exp_matmul(rows, rows),
            lambda: xkern.log_exp_matmul(rows, rows),
            lambda: xkern.exp_cost_sum(ones(n, 1, 1, 3), rows),
            lambda: xkern.sinkhorn(ones(1, 1), ones(n, 1, 1), ones(n, 1), eps=1.0),
            lambda: xkern.kernel_matrix(K, rows),
            lambda: xkern.kernel_matmul(K, rows, rows, ones(n, n)),
            lambda: xkern.kernel_normal_matmul(K, rows, rows, ones(n, n)),
            lambda: xkern.linear_scan(ones(n, 1), ones(n), axis=0),
            lambda: xkern.rrnn(ones(n, n, 2), axis=0),
            lambda: add.outer(ones(n), ones(n)),
            lambda: dot(rows[:, None], rows),
        ]:
            try:
                call()
            except MemoryError as error:
                print(error)
        check()
    """,
        timeout=120,
    )
    assert messages.count("4.00 TiB") == 11, messages
