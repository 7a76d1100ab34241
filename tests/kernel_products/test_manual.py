"""The code on the manual's page about kernel products."""

import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "kernel-products.md"


def test_the_examples_run_and_their_assertions_hold():
    pytest.importorskip("torch")
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    names = {"__name__": "example"}
    exec("\n".join(blocks), names)
    assert names["sigma"].grad.shape == (3,)
