"""What xkern imports, and when."""

import ast
import importlib.util
import inspect
from importlib.metadata import entry_points
from pathlib import Path

import pytest

import xkern
from support.processes import run_code

PLUGINS = sorted({e.module for e in entry_points(group="xkern.backends") if e.dist.name == "xkern"})


def imported_by(package):
    """Each absolute name that a module of `package` imports, with that module's file."""
    for path in Path(importlib.util.find_spec(package).origin).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((alias.name, path.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level == 0:
                yield from ((f"{node.module}.{alias.name}", path.name) for alias in node.names)


def test_importing_and_a_numpy_call_load_no_framework():
    code = """
        import sys
        import xkern
        heavy = {"numba", "torch", "jax", "cupy", "cuda", "dask", "sklearn", "hypothesis"}
        print(sorted((heavy | {"scipy"}) & sys.modules.keys()))
        xkern.exp_matmul([[0.0, 1.0]])
        print(sorted((heavy - {"numba"}) & sys.modules.keys()))
    """
    assert run_code(code).split() == ["[]", "[]"]


@pytest.mark.gpu
def test_a_numpy_call_makes_no_cuda_context():
    code = """
        import ctypes
        import xkern
        xkern.exp_matmul([[0.0, 1.0]])
        driver, flags, active = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint(), ctypes.c_int(1)
        driver.cuInit(0)
        driver.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active))
        print(active.value)
    """
    assert run_code(code).strip() == "0"


@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_plugin_imports_only_the_contract(plugin):
    ours = [pair for pair in imported_by(plugin) if pair[0].split(".")[0] == "xkern"]
    assert ours
    assert [pair for pair in ours if not pair[0].startswith("xkern.plugin")] == []


def test_the_core_imports_no_plugin():
    assert len(PLUGINS) == 5
    assert [pair for pair in imported_by("xkern") if pair[0].startswith("xkern_")] == []


def test_the_core_names_no_plugin():
    """`info` prints the version of the library numba-cuda, and "dask" is a library's name too."""
    names = {e.name for e in entry_points(group="xkern.backends")} - {"dask"}
    found = set()
    for path in Path(xkern.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = [str(x.value) for x in nodes if isinstance(x, ast.Constant) and x not in docstrings]
        found |= {(path.name, name) for name in (*names, *PLUGINS) if name in " ".join(texts)}
    assert found == {("__main__.py", "numba-cuda")}


def test_every_name_of_the_contract_is_documented():
    from xkern import plugin

    members = [getattr(plugin, name) for name in plugin.__all__]
    # A dataclass or a named tuple without a docstring gets its signature as one.
    texts = {x.__name__: x.__doc__ for x in members if callable(x) or inspect.ismodule(x)}
    assert [name for name, text in texts.items() if not text or text.startswith(f"{name}(")] == []
