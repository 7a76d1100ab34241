"""Calls on tensors run on torch's OpenMP threads, where that is safe."""

import sys
import textwrap

import pytest

from support.processes import path_with, run_code
from xkern._options import usable_cores

pytest.importorskip("torch")
from xkern_numba_cpu import _torch_team

pytestmark = [
    pytest.mark.skipif(
        sys.platform != "linux" or usable_cores() < 2, reason="it needs Linux and two cores"
    ),
    pytest.mark.skipif(not _torch_team._runtime(), reason="torch's threads cannot be borrowed"),
]

_SETUP = """
import ctypes, os, signal, sys, threading, time
import numpy as np, torch

torch.set_num_threads(2)
rng = np.random.default_rng(0)
a, c = rng.random((400, 700), np.float32), rng.random((64, 700), np.float32)
exact = np.exp(c.astype(float)) @ np.exp(-a.T.astype(float))
x, y = np.ones((3000, 100), np.float32), np.ones((8, 100), np.float32)

def check(array=torch.from_numpy):
    import xkern
    np.testing.assert_allclose(xkern.exp_matmul(array(a), array(c), threads=2), exact, rtol=1e-5)
    # These become one native function.
    for _ in range(4):
        found = xkern.kernel_matrix(xkern.kernels.Linear(), array(x), array(y), threads=2)
        assert (np.asarray(found) == 100).all()

def borrows(*arguments):
    from xkern_numba_cpu import _torch_team
    runtime = _torch_team._runtime()
    teams = [_torch_team._team(size, *runtime.functions) for size in (1, 2, 3) if runtime]
    for team in teams:
        team.ended = team.debt = team.rests_until = 0
    check(*arguments)
    return any(team.ended for team in teams)

def in_a_child(function):
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        return
    status = 1
    try:
        signal.alarm(100)
        function()
        status = 0
    finally:
        os._exit(status)

def with_own_workers():
    assert not borrows()
"""


def scenario(code):
    run_code(_SETUP + textwrap.dedent(code), env={"XKERN_THREADS": "", "PYTHONPATH": path_with()})


def test_tensors_borrow_the_team_and_a_child_can_still_use_torch():
    scenario("""
        def child():
            with_own_workers()
            assert torch.ones(2**20).sum() == 2**20
            in_a_child(with_own_workers)

        for _ in range(2):
            assert borrows()
            in_a_child(child)

        done, thread = [], threading.Thread(target=lambda: done.append(borrows()))
        thread.start()
        thread.join()
        assert done == [False] and torch.get_num_threads() == 2
    """)


def test_a_child_does_not_borrow_a_team_that_it_has_lost():
    """The parent forks before it imports xkern."""
    scenario("""
        torch.ones(2**20).sum()
        in_a_child(with_own_workers)
    """)


def test_arrays_and_teams_of_other_sizes_get_the_workers():
    scenario("""
        import xkern
        from xkern_numba_cpu import _torch_team

        assert borrows() and not borrows(np.asarray)
        for count in (1, 3):
            torch.set_num_threads(count)
            assert not borrows()
        torch.set_num_threads(2)
        os.environ["OMP_STACKSIZE"] = "32K"
        assert _torch_team._runtime() and not _torch_team._runtime.__wrapped__()
    """)


def test_helpers_follow_the_callers_flushing_of_subnormal_numbers():
    scenario("""
        import xkern
        x, y = np.full((3000, 100), 1e-39, np.float32), np.full((500, 100), 1e30, np.float32)
        for flushes in (True, False, True):
            torch.set_flush_denormal(flushes)
            for array in (torch.from_numpy, np.asarray):
                found = xkern.kernel_matrix(xkern.kernels.Linear(), array(x), array(y), threads=2)
                np.testing.assert_allclose(found, 0 if flushes else 1e-7, rtol=1e-4)
    """)


def test_the_team_changes_no_bit_wherever_it_hands_over():
    """Paused tasks go on to the workers, or to the caller if those are busy."""
    scenario("""
        import xkern
        from xkern_numba_cpu import _pool

        costs, points = torch.rand(2, 60, 60), torch.rand(3000, 3)

        def results(**options):
            return (
                xkern.sinkhorn(costs, eps=0.01, n_iter=20_000, **options).f,
                xkern.kernel_matmul(xkern.kernels.Gaussian(), points, points, points, **options),
            )

        alone = results(threads=1)
        for seconds in 100.0, 0.0, 0.003:
            assert borrows()
            _pool._SECONDS_WITH_A_TEAM = seconds
            torch.testing.assert_close(results(threads=2), alone, rtol=0, atol=0)
        (pool,) = _pool._pools.values()
        pool.mailboxes[0, _pool.MAIL] = 0
        torch.testing.assert_close(results(threads=2), alone, rtol=0, atol=0)
    """)


def test_a_team_that_keeps_the_caller_waiting_gets_a_rest():
    """The clock is the test's. It runs only when a region is closed."""
    scenario("""
        from xkern_numba_cpu import _torch_team

        now, closed, real = [0.0], [], _torch_team._runtime()

        def close():
            ctypes.CFUNCTYPE(None)(real.functions[1])()
            closed.append(now[0])
            now[0] += 0.004

        mocks = ctypes.CFUNCTYPE(None)(close), ctypes.CFUNCTYPE(ctypes.c_double)(lambda: now[0])
        addresses = list(real.functions)
        addresses[1:3] = (ctypes.cast(f, ctypes.c_void_p).value for f in mocks)
        _torch_team._runtime = lambda: real._replace(functions=tuple(addresses))
        for _ in range(4):
            check()
        before = len(closed)
        assert 5 <= before <= 6

        def rest():
            # The seconds until it is borrowed again. It then keeps the caller waiting anew.
            start, count = now[0], len(closed)
            while len(closed) == count:
                now[0] += 0.03
                check()
            for _ in range(4):
                check()
            return closed[count] - start

        rests = [rest() for _ in range(6)]
        np.testing.assert_allclose(rests, [0.1, 0.2, 0.4, 0.8, 1.6, 2], 0, 0.04)
        now[0] += 5
        rest()
        assert 0.1 <= rest() <= 0.14
    """)


def test_a_signal_is_handled_outside_the_parallel_region():
    scenario("""
        import xkern

        def handle(*_):
            assert not ctypes.CDLL(None).omp_in_parallel()
            raise KeyboardInterrupt

        signal.signal(signal.SIGINT, handle)

        def interrupt():
            main, seen = threading.main_thread().ident, 0
            while seen < 10:
                time.sleep(0.005)
                seen += sys._current_frames()[main].f_code.co_filename.endswith("_pool.py")
            os.kill(os.getpid(), signal.SIGINT)

        points, cost, weights = torch.rand(3 * 10**6, 3), torch.from_numpy(a), torch.rand(64, 400)
        for call in [
            lambda: xkern.kernel_matmul(xkern.kernels.Gaussian(), points, points, points[:, 0]),
            lambda: xkern.sinkhorn(cost, weights, eps=0.1, rho=1.0, n_iter=10**9),
        ]:
            threading.Thread(target=interrupt, daemon=True).start()
            try:
                with xkern.options(threads=2):
                    call()
                sys.exit("the call ran to its end")
            except KeyboardInterrupt:
                check()
    """)
