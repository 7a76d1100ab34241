"""Which backend gets a call, and what happens to one that is broken or cannot run."""

import textwrap

import numpy as np
import pytest

import xkern
from support.backends import installed
from support.processes import path_with, python
from xkern.plugin import ArrayPlan, Decline

A = np.zeros((2, 3), np.float32)
BUNDLED = {"numba-cpu", "cupy-rawkernel", "numba-cuda", "torch-streamed", "reference"}


def filling(value):
    def run(operands, results):
        results[0][...] = value
        return results

    return lambda spec: ArrayPlan(run)


def test_priority_decides_and_then_the_name():
    with installed("b", filling(1)), installed("c", filling(2), priority=2000):
        assert xkern.exp_matmul(A)[0] == 2
    with installed("b", filling(1)), installed("a", filling(2)):
        assert xkern.exp_matmul(A)[0] == 2
        assert xkern.exp_matmul(A, backend="b")[0] == 1


def test_first_for_comes_before_priority():
    with installed("humble", filling(5), priority=-1, first_for=frozenset({"numpy"})):
        assert xkern.exp_matmul(A)[0] == 5


def test_declining_passes_the_call_on_unless_the_backend_was_named():
    with installed("choosy", lambda spec: Decline("it is too small")):
        np.testing.assert_allclose(xkern.exp_matmul(A), [3, 3])
        report = str(xkern.explain(xkern.exp_matmul, A))
        with pytest.raises(xkern.BackendError, match=r"'choosy' cannot .* it is too small"):
            xkern.exp_matmul(A, backend="choosy")
    assert "runs on numba-cpu" in report and "choosy declined: it is too small" in report


def test_an_error_in_a_backend_reaches_the_caller():
    failing = ArrayPlan(lambda operands, results: 1 / 0)
    with installed("failing", lambda spec: failing), pytest.raises(ZeroDivisionError):
        xkern.exp_matmul(A)


def test_a_plan_is_made_once_for_each_layout():
    specs = []
    with installed("counting", lambda spec: specs.append(spec) or filling(0)(spec)):
        for a in (A, A, np.asfortranarray(A), A):
            xkern.exp_matmul(a)
    assert len(specs) == 2


def test_explain_runs_nothing():
    out = np.zeros(2, np.float32)
    assert xkern.explain(xkern.exp_matmul, A, out=out).backend == "numba-cpu"
    assert not out.any()


def test_an_unavailable_backend_gives_its_reason():
    with installed("absent", filling(0), probe=lambda: "install the absent extra"):
        (status,) = (b for b in xkern.list_backends() if b.name == "absent")
        assert (status.available, status.reason) == (False, "install the absent extra")
        np.testing.assert_allclose(xkern.exp_matmul(A), [3, 3])
        with pytest.raises(xkern.BackendError, match="install the absent extra"):
            xkern.exp_matmul(A, backend="absent")


@pytest.mark.parametrize("backend", ["cupy-rawkernel", "numba-cuda"])
def test_host_arrays_do_not_move_to_a_gpu_backend(backend):
    with pytest.raises(xkern.BackendError, match=backend):
        xkern.exp_matmul(A, backend=backend)


def test_without_a_gpu_its_backends_name_the_fix():
    report = python("-m", "xkern", "info", env={"CUDA_VISIBLE_DEVICES": ""}).stdout
    lines = dict(line.strip().split(": ", 1) for line in report.split("backends\n")[1].splitlines())
    assert lines.keys() >= BUNDLED
    assert lines["numba-cpu"] == "available"
    for backend in ("cupy-rawkernel", "numba-cuda"):
        assert lines[backend].startswith("unavailable")
        assert any(fix in lines[backend] for fix in ("install", "CUDA_VISIBLE_DEVICES"))


@pytest.mark.gpu
def test_every_backend_is_available_with_a_gpu():
    assert [b for b in xkern.list_backends() if not b.available and b.name != "dask"] == []


def test_broken_plugins_are_reported_and_skipped(tmp_path):
    (tmp_path / "odd.py").write_text(
        "from xkern.plugin import Backend\n"
        "fields = dict(priority=0, devices=None, planners={})\n"
        "future = Backend(name='future', contract=99, **fields)\n"
        "twin = Backend(name='reference', contract=1, **fields)\n"
        "double = Backend(name='double', contract=1, **fields)\n"
    )
    info = tmp_path / "odd-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: odd\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[xkern.backends]\nlost = no_such_module:backend\n"
        "future = odd:future\ntwin = odd:twin\nother = odd:fields\n"
        "once = odd:double\nagain = odd:double\n"
    )
    code = """
        import xkern
        print(xkern.exp_matmul([[0.0]], backend="reference"))
        for backend in xkern.list_backends():
            print(backend.name, backend.reason)
    """
    done = python("-c", textwrap.dedent(code), env={"PYTHONPATH": path_with(tmp_path)})
    printed = done.stdout
    assert printed.startswith("[1.]")
    assert done.stderr.count("UserWarning: xkern skips the backend") == 5
    for line in [
        "lost loading no_such_module:backend raised ModuleNotFoundError",
        "future it is written for contract 99",
        "twin the name 'reference' is taken",
        "double None",
        "again the name 'double' is taken",
        "other its entry point gives a dict",
    ]:
        assert line in printed
