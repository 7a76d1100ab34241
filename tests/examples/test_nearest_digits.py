import numpy as np
import pytest

from support.examples import load_example


@pytest.fixture(scope="module")
def example():
    return load_example("nearest_digits", "sklearn", "matplotlib")


def test_the_distances_are_those_of_pot(example):
    ot = pytest.importorskip("ot")
    cost, histograms, _ = example.digits()
    queries, library = histograms[-3:], histograms[:12]
    got = example.transport_costs(cost, queries[:, None], library)
    for (row, column), value in np.ndenumerate(got):
        a, b = (x.astype(float) for x in (queries[row], library[column]))
        part = cost[a > 0][:, b > 0].astype(float)
        a, b = (x[x > 0] / x.sum() for x in (a, b))
        assert value == pytest.approx(ot.sinkhorn2(a, b, part, example.EPS, numItermax=9999), 1e-4)


def test_it_finds_digits_of_the_same_kind_and_draws_them(example, tmp_path, capsys):
    example.main(["--queries", "2", "--output", str(tmp_path / "digits.png")])
    timing, *found, _ = capsys.readouterr().out.splitlines()
    assert "on numba-cpu" in timing
    assert [line[:19] for line in found] == ["a 9 is nearest to 9", "a 8 is nearest to 8"]
    assert (tmp_path / "digits.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
def test_cuda_tensors_give_the_same_distances(example):
    torch = pytest.importorskip("torch")
    cost, histograms, _ = example.digits()
    arrays = cost, histograms[-3:, None], histograms[:500]
    got = example.transport_costs(*(torch.tensor(x).cuda() for x in arrays))
    assert got.is_cuda
    np.testing.assert_allclose(got.cpu(), example.transport_costs(*arrays), rtol=1e-4)
