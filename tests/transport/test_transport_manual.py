"""The code on the manual's page about optimal transport."""

import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "transport.md"


@pytest.mark.filterwarnings("error::xkern.ConvergenceWarning")
def test_the_examples_run_and_their_assertions_hold():
    pytest.importorskip("torch")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)), names)
    assert names["logits"].grad.shape == (64,)
