"""What only a GPU shows: 64-bit offsets, graph capture and the absence of waits."""

import pytest

pytest.importorskip("torch")

import torch

import xkern

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("backend", ["cupy-rawkernel", "numba-cuda"]),
]


def test_more_than_2_to_the_32_elements(backend):
    ones = torch.ones((1, 1), device="cuda").expand(65537, 65536)
    states = xkern.linear_scan(ones, ones, axis=1, backend=backend)
    assert (states[:, -1] == 65536).all()
    assert (states[-1] == torch.arange(1, 65537, device="cuda")).all()
    corners = states[::4096, 1::4096]
    for axis in (0, 1):
        found = xkern.linear_scan(0.5, corners, axis=axis, backend=backend)
        assert (found == xkern.linear_scan(0.5, corners.clone(), axis=axis, backend=backend)).all()
    del corners
    xkern.linear_scan(ones, ones, axis=0, reverse=True, backend=backend, out=states)
    assert (states[0] == 65537).all()
    assert (states[:, -1] == torch.arange(65537, 0, -1, device="cuda")).all()


def test_a_graph_replays_on_new_values(backend):
    gate, x = torch.rand((2, 2, 300_000), device="cuda")
    xkern.linear_scan(gate, x, axis=1, backend=backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        states = xkern.linear_scan(gate, x, axis=1, backend=backend)
    gate[0], x[0] = 2, 0
    x[1].neg_()
    graph.replay()
    assert not states[0].any()
    assert (states == xkern.linear_scan(gate, x, axis=1, backend=backend)).all()
