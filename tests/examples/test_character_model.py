import pytest

from support.examples import load_example


@pytest.fixture
def example():
    """On one thread, as torch's threads spin when the machine is busy with other tests."""
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield load_example("character_model")
    torch.set_num_threads(threads)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_learns_more_than_a_model_without_memory_can(example, device, capsys):
    losses = example.main(["--steps", "80", "--device", device])
    alphabet, text = example.corpus()
    pairs = (text[:-1] * len(alphabet) + text[1:]).bincount(minlength=len(alphabet) ** 2)
    counts = pairs.view(len(alphabet), -1).double()
    given_one_character = -counts.xlogy(counts / counts.sum(1, keepdim=True)).sum() / counts.sum()
    assert sum(losses[-10:]) / 10 < given_one_character - 0.2 < losses[0]
    assert len(capsys.readouterr().out.splitlines()[-1]) == 230
