"""Public calls in real processes: threads, children, signals, affinity and memory."""

import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xkern
from support.processes import run_code
from xkern._options import usable_cores

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")
two_cores = pytest.mark.skipif(usable_cores() < 2, reason="it needs two cores")

_SETUP = """
import os, signal, sys, threading, time
import numpy as np
import xkern

rng = np.random.default_rng(0)
a, c = rng.random((400, 700), np.float32), rng.random((64, 700), np.float32)
exact = np.exp(c.astype(float)) @ np.exp(-a.T.astype(float))

def check(**options):
    np.testing.assert_allclose(xkern.exp_matmul(a, c, **options), exact, rtol=1e-5)

def workers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("xkern")]
"""


def scenario(code, **keywords):
    """Run `code` in a new process, where `check` makes a call large enough for several threads."""
    return run_code(_SETUP + textwrap.dedent(code), env={"XKERN_THREADS": ""}, **keywords)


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


def test_spawned_workers_after_a_first_call():
    scenario("""
        import multiprocessing
        first = xkern.exp_matmul(a, c)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            np.testing.assert_array_equal(pool.apply(xkern.exp_matmul, (a, c)), first)
    """)


@linux_only
def test_data_loader_workers_and_torch_settings():
    pytest.importorskip("torch")
    scenario("""
        import torch

        def settings():
            return torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()

        def collate(rows):
            return xkern.exp_matmul(torch.from_numpy(a), torch.stack(rows))

        torch.set_num_threads(1)
        rows, before = list(torch.from_numpy(c)), settings()
        collate(rows)
        assert settings() == before
        loader = torch.utils.data.DataLoader(
            rows, 32, collate_fn=collate, num_workers=2, multiprocessing_context="fork"
        )
        for _ in range(2):
            np.testing.assert_allclose(torch.cat(list(loader)), exact, rtol=1e-5)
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

        def state():
            subnormal = np.float32(1e-38) / np.float32(16)
            return {
                "numpy": (np.geterr(), np.get_printoptions(), np.random.get_state()[1].tolist()),
                "numba": {k: v for k, v in vars(numba.config).items() if k.isupper()},
                "numba's pool": parallel._is_initialized,
                "blas": threadpoolctl.threadpool_info()[:1],
                "process": (dict(os.environ), signal.getsignal(signal.SIGINT), subnormal > 0),
                "python": (sys.getrecursionlimit(), sys.getswitchinterval(), warnings.filters[:]),
            }

        before = state()
        check()
        xkern.log_exp_matmul(a[:1] * np.nan, c)
        changed = [name for name, value in state().items() if value != before[name]]
        assert not changed, changed
    """)


@linux_only
def test_ten_thousand_shapes_compile_nothing_and_leave_memory_bounded():
    scenario("""
        from numba.core import event
        from xkern import _dispatch

        def resident():
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        def calls(count):
            for batch, n, m in rng.integers(1, [24, 100, 300], (count, 3)):
                xkern.exp_matmul(a[:n, :m], c[:batch, :m])

        check()
        calls(2000)
        before = resident()
        with event.install_recorder("numba:compile") as recorder:
            calls(8000)
        assert not recorder.buffer
        assert len(_dispatch._runners) <= _dispatch.CACHE_LIMIT
        assert resident() - before < 8 * 2**20
    """)


@linux_only
def test_a_result_too_large_for_memory_fails_with_its_size():
    message = scenario("""
        import resource
        check()
        resource.setrlimit(resource.RLIMIT_AS, (2**36, 2**36))
        rows, batch = (np.broadcast_to(x[0], (2**20, 700)) for x in (a, c))
        try:
            xkern.exp_matmul(rows, batch)
        except MemoryError as error:
            print(error)
        check()
    """)
    assert "4.00 TiB" in message
