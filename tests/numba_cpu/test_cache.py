"""The disk cache of kernels: whatever is wrong with it costs only a compilation."""

import shutil
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import xkern
import xkern_numba_cpu
from support.processes import path_with, run_code
from xkern_numba_cpu import _cache, _pair_across, _pair_half, _pair_split
from xkern_numba_cpu._jit import kernel

# Prints how many functions it had to compile.
FIRST_CALL = """
import numpy as np, xkern
from numba.core import event

with event.install_recorder("numba:compile") as recorder:
    v = xkern.exp_matmul(np.zeros((5, 1), np.float32), None, None, np.full((3, 1), 2, np.float32))
assert v.tolist() == [[2] * 5] * 3
print(len(recorder.buffer) // 2)
"""

# The superuser ignores permissions until it gives up its capabilities. Taking another user's
# number instead would shut the child out of an interpreter that lies in the superuser's home.
AS_AN_ORDINARY_USER = """
import ctypes, os, sys

if sys.platform == "linux" and os.geteuid() == 0:
    version_3_of_this_process, nothing = (ctypes.c_uint32 * 2)(0x20080522, 0), bytes(24)
    assert ctypes.CDLL(None).capset(version_3_of_this_process, nothing) == 0
try:
    open(os.path.join(os.environ["HOME"], "written"), "w")
    sys.exit("the home is writable")
except PermissionError:
    pass
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XKERN_CACHE_DIR", str(tmp_path))
    return tmp_path / "numba-cpu"


def is_loaded():
    """Whether a new copy of a small kernel comes from the cache. Either way it must be right."""
    double = kernel(lambda x: 2 * x)
    double._cache = _cache.DiskCache("double", "the test's kernel")
    assert double(21) == 42
    return bool(double.stats.cache_hits)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:],
        lambda data: np.random.default_rng(0).bytes(len(data)),
    ],
    ids=["empty", "truncated", "one bit", "noise"],
)
def test_a_damaged_file_is_replaced(folder, damage):
    assert [is_loaded(), is_loaded()] == [False, True]
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [is_loaded(), is_loaded()] == [False, True]


def test_a_file_of_an_older_version_is_replaced(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_cache, "_SOURCES", b"older sources")
        assert [is_loaded(), is_loaded()] == [False, True]
    assert [is_loaded(), is_loaded()] == [False, True]
    assert len(list(folder.iterdir())) == 1


def test_a_file_of_another_compiler_is_ignored(folder, monkeypatch):
    is_loaded()
    monkeypatch.setattr(_cache, "_toolchain", lambda: "another Numba")
    assert not is_loaded()


def test_a_failed_write_leaves_nothing_behind(folder):
    is_loaded()
    (path,) = folder.iterdir()
    path.unlink()
    path.mkdir()
    assert not is_loaded()
    assert list(folder.iterdir()) == [path]


def test_a_read_only_cache_is_still_read(folder):
    is_loaded()
    folder.chmod(0o500)
    assert is_loaded()


def test_a_file_in_the_place_of_the_folder_is_left_alone(folder):
    folder.write_text("mine")
    assert [is_loaded(), is_loaded()] == [False, False]
    assert folder.read_text() == "mine"


def test_a_function_from_outside_the_package_is_not_kept(folder):
    assert kernel(lambda x: x + 1)(1) == 2
    assert not folder.exists()


def test_processes_fill_one_empty_cache_together(folder, tmp_path):
    with ThreadPoolExecutor(2) as launcher:
        compiled = [int(text) for text in launcher.map(run_code, [FIRST_CALL] * 2)]
    assert max(compiled) > 0
    assert {path.suffix for path in folder.iterdir()} == {".bin"}
    # Another installation of the same sources reads them too.
    shutil.copytree(Path(xkern_numba_cpu.__file__).parent, tmp_path / "site" / "xkern_numba_cpu")
    assert int(run_code(FIRST_CALL, env={"PYTHONPATH": path_with(tmp_path / "site")})) == 0


@pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX permissions")
def test_a_read_only_install_and_home(tmp_path):
    site, home = tmp_path / "site", tmp_path / "home"
    for package in (xkern, xkern_numba_cpu):
        source = Path(package.__file__).parent
        shutil.copytree(source, site / source.name, ignore=shutil.ignore_patterns("__pycache__"))
    home.mkdir()
    before = sorted(tmp_path.rglob("*"))
    for path in before:
        path.chmod(stat.S_IRUSR | stat.S_IXUSR)
    env = {
        "HOME": home,
        "XDG_CACHE_HOME": "",
        "XKERN_CACHE_DIR": "",
        "PYTHONPATH": path_with(site),
    }
    where = "import xkern_numba_cpu; print(xkern_numba_cpu.__file__)"
    printed = run_code(AS_AN_ORDINARY_USER + FIRST_CALL + where, env=env, cwd=site)
    compiled, file = printed.splitlines()
    assert int(compiled) > 0
    assert Path(file).is_relative_to(site)
    assert sorted(tmp_path.rglob("*")) == before


def test_the_tasks_of_matrices_are_kept():
    """A closure over anything that the sources do not determine would silently not be."""
    tasks = (
        _pair_across.worker(np.float32),
        _pair_half.worker("bfloat16", _pair_half.BLOCKS),
        _pair_split.worker(),
    )
    assert all(isinstance(task.dispatcher._cache, _cache.DiskCache) for task in tasks)
