"""No module that a user can import has a public name by accident."""

import importlib
import pkgutil
from importlib.metadata import entry_points

import pytest

import xkern

MODULES = ["estimators", "kernels", "plugin", "testing"]
PLUGINS = sorted({e.module for e in entry_points(group="xkern.backends") if e.dist.name == "xkern"})


def public(module):
    """Its names, and the modules in it whether they are loaded or not."""
    inner = [found.name for found in pkgutil.iter_modules(getattr(module, "__path__", []))]
    return {name for name in (*vars(module), *inner) if not name.startswith("_")}


def test_the_package_has_its_listed_names_and_modules():
    assert public(xkern) == {*xkern.__all__, *MODULES}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_has_its_listed_names(name):
    if name == "estimators":
        pytest.importorskip("sklearn")
    module = importlib.import_module(f"xkern.{name}")
    assert public(module) == set(module.__all__)


@pytest.mark.parametrize("name", PLUGINS)
def test_a_plugin_has_only_its_backend(name):
    assert public(importlib.import_module(name)) == {"backend"}
