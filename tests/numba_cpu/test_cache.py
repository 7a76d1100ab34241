"""The disk cache of kernels: whatever is wrong with it costs only a compilation."""

import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import xkern
import xkern_numba_cpu
from support.processes import run_code
from xkern_numba_cpu import _cache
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


def test_a_function_from_outside_the_package_is_not_kept(folder):
    assert kernel(lambda x: x + 1)(1) == 2
    assert not folder.exists()


def test_processes_fill_one_empty_cache_together(folder):
    with ThreadPoolExecutor(2) as launcher:
        compiled = [int(text) for text in launcher.map(run_code, [FIRST_CALL] * 2)]
    assert max(compiled) > 0
    assert {path.suffix for path in folder.iterdir()} == {".bin"}
    assert int(run_code(FIRST_CALL)) == 0


def test_a_read_only_install_and_home(tmp_path):
    site, home = tmp_path / "site", tmp_path / "home"
    for package in (xkern, xkern_numba_cpu):
        source = Path(package.__file__).parent
        shutil.copytree(source, site / source.name, ignore=shutil.ignore_patterns("__pycache__"))
    # Permissions do not stop the superuser, but a file in the place of the folder does.
    home.touch()
    before = sorted(tmp_path.rglob("*"))
    for path in before:
        path.chmod(stat.S_IRUSR | stat.S_IXUSR)
    env = {
        "HOME": home,
        "XDG_CACHE_HOME": "",
        "XKERN_CACHE_DIR": "",
        "PYTHONDONTWRITEBYTECODE": 1,
        "PYTHONPATH": os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")]),
    }
    where = "import xkern_numba_cpu; print(xkern_numba_cpu.__file__)"
    compiled, file = run_code(FIRST_CALL + where, env=env, cwd=site).splitlines()
    assert int(compiled) > 0
    assert Path(file).is_relative_to(site)
    assert sorted(tmp_path.rglob("*")) == before
