import numpy as np
import pytest

from support.examples import load_example


@pytest.fixture(scope="module")
def example():
    return load_example("colour_transfer", "sklearn", "matplotlib", "PIL")


@pytest.fixture(scope="module")
def pixels(example):
    images = example.load_sample_images().images
    return [image.reshape(-1, 3)[::7].astype(np.float32) / 255 for image in images]


def test_the_palace_takes_on_the_statistics_of_the_flower(example, pixels):
    palace, flower = pixels
    moved = example.recolour(palace, flower, 1000)
    assert np.abs(palace.mean(0) - flower.mean(0)).min() > 0.2
    np.testing.assert_allclose(moved.mean(0), flower.mean(0), atol=0.02)
    np.testing.assert_allclose(np.cov(moved.T), np.cov(flower.T), atol=0.02)
    assert np.corrcoef(moved.sum(1), palace.sum(1))[0, 1] > 0.6


def test_it_draws_the_picture(example, tmp_path, capsys):
    example.main(["--samples", "300", "--output", str(tmp_path / "colours.png")])
    assert capsys.readouterr().out.startswith("546560 pixels recoloured")
    assert (tmp_path / "colours.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
def test_cuda_tensors_give_the_same_colours(example, pixels):
    torch = pytest.importorskip("torch")
    moved = example.recolour(*(torch.tensor(x).cuda() for x in pixels), 1000)
    assert moved.is_cuda
    np.testing.assert_allclose(moved.cpu(), example.recolour(*pixels, 1000), atol=5e-3)
