from support.examples import load_example


def test_it_predicts_the_missing_pixels(tmp_path):
    example = load_example("photo_ridge", "sklearn", "matplotlib", "PIL")
    assert example.main(["--centers", "400", "--output", str(tmp_path / "photo.png")]) > 0.75
    assert (tmp_path / "photo.png").read_bytes().startswith(b"\x89PNG")
