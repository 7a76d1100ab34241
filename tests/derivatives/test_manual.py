"""The code on the manual's page about derivatives."""

import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "derivatives.md"


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_the_example_runs(library):
    pytest.importorskip(library)
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    (code,) = (block for block in blocks if f"import {library}\n" in block)
    names = {"__name__": "example"}
    exec(code, names)
    gradient = names["a"].grad if library == "torch" else names["gradient"]
    # The shares of each row's terms add up to 1.
    assert float(gradient.sum()) == pytest.approx(-1, rel=1e-4)
