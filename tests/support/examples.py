"""The programs in docs/examples, as modules."""

import importlib.util
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "docs" / "examples"


def load_example(name, *needs):
    """The example's module; the test is skipped unless the modules in `needs` are installed."""
    for module in needs:
        pytest.importorskip(module)
    spec = importlib.util.spec_from_file_location(name, FOLDER / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
