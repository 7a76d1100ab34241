"""Dynamo is noticed even if xkern first meets it while it traces."""

import numpy as np
import pytest

import xkern
from support.processes import run_code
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


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("first", ["compiled", "eager"])
def test_short_scans_of_numpy_arrays_add_nothing_to_graphs(monkeypatch, first):
    graphs = []

    def backend(graph, inputs):
        graphs.append([node.op for node in graph.graph.nodes if node.op.startswith("call")])
        return graph

    def scan(x):
        return xkern.linear_scan(0.5, x, axis=0), *xkern.rrnn(x, axis=0)

    @torch.compiler.disable(recursive=False)
    def watched(x):
        return scan(x)

    torch.compiler.reset()
    monkeypatch.setattr("xkern._dispatch._runners", {})
    compiled = [torch.compile(f, backend=backend) for f in (scan, lambda x: watched(x))]
    functions = [*compiled, scan] if first == "compiled" else [scan, *compiled]
    for n in range(12):
        x = np.full((3, 4), n / 8, np.float32)
        results = [function(x) for function in functions]
        with xkern.options(backend="reference"):
            np.testing.assert_equal(results, [scan(x)] * 3)
    assert not any(graphs)
    with xkern.options(backend="absent"), pytest.raises(xkern.BackendError):
        compiled[0](x)


def test_dynamo_is_imported_after_a_call_is_known():
    run_code(
        """
        import sys, warnings
        import numpy as np
        import xkern

        def scan(x):
            return xkern.linear_scan(x, x, axis=0)

        x = np.ones((3, 16), np.float32)
        for _ in range(3):
            scan(x)
        assert "torch._dynamo" not in sys.modules
        import torch

        compiled = torch.compile(scan, backend="eager")
        whole = torch.compile(lambda x: scan(x), backend="eager", fullgraph=True)
        warnings.simplefilter("error", UserWarning)
        for result in compiled(2 * x), whole(torch.asarray(2 * x)), scan(2 * x):
            assert result[:, 0].tolist() == [2, 6, 14]
        """
    )
