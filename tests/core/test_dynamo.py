"""Dynamo is noticed even if xkern first meets it while it traces."""

import numpy as np
import pytest

import xkern
from xkern import _dynamo

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("convert", [np.asarray, torch.asarray], ids=["numpy", "torch"])
def test_a_known_call_in_a_compiled_function(monkeypatch, convert):
    def scan(x):
        return xkern.linear_scan(x, x, axis=0)

    x = convert(np.ones((3, 16), np.float32))
    scan(x)
    monkeypatch.setattr(_dynamo, "is_reading", bool)
    monkeypatch.setattr(_dynamo, "is_watching", bool)
    compiled = torch.compile(scan, backend="eager", fullgraph=convert is torch.asarray)
    assert compiled(x)[:, 0].tolist() == [1, 2, 3]
    assert compiled(2 * x)[:, 0].tolist() == [2, 6, 14]
