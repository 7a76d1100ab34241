"""The code on the manual's page about derivatives."""

import importlib
import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "derivatives.md"


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_the_example_runs(library, tmp_path, monkeypatch):
    pytest.importorskip(library)
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    (code,) = (block for block in blocks if f"import {library}\n" in block)
    (tmp_path / f"derivatives_in_{library}.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    example = importlib.import_module(f"derivatives_in_{library}")
    gradient = example.a.grad if library == "torch" else example.gradient
    # The shares of each row's terms add up to 1.
    assert float(gradient.sum()) == pytest.approx(-1, rel=1e-4)
