import pytest

from support.examples import load_example

pytestmark = pytest.mark.filterwarnings("error::xkern.ConvergenceWarning")


def test_debiasing_returns_the_corner_digits_and_the_plain_barycenter_blurs_them(tmp_path):
    example, picture = (
        load_example("digit_barycenters", "sklearn", "matplotlib"),
        tmp_path / "b.png",
    )
    panels = example.main(["--size", "16", "--steps", "3", "--output", str(picture)])
    _, blurred, sharp = (
        abs(cells[::2, ::2].reshape(4, -1) - example.corner_images(16)).sum(-1)
        for cells in panels.values()
    )
    assert sharp.max() < 0.01 and blurred.min() > 0.1
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_autoencoder_learns(device, tmp_path):
    example = load_example("wasserstein_autoencoder", "torch", "sklearn", "matplotlib")
    picture = tmp_path / "autoencoder.png"
    before, after = example.main(["--steps", "80", "--device", device, "--output", str(picture)])
    assert after < before / 4
    assert picture.read_bytes().startswith(b"\x89PNG")
