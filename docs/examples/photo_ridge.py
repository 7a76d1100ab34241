"""Fills in a photograph from a quarter of its pixels by kernel ridge regression.

The photograph is scikit-learn's `flower.jpg`, by the Flickr user vultilion (CC BY 2.0).
"""

import argparse
import time

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image

from xkern.estimators import KernelRidge
from xkern.kernels import Laplacian


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--centers", type=int, default=3000, help="how many centres to draw")
    parser.add_argument("--device", help="stream the pixels through this device, such as cuda")
    parser.add_argument("--output", default="photo_ridge.png", help="the picture to write")
    args = parser.parse_args(arguments)

    photo = load_sample_image("flower.jpg")[60:400, 140:480] / np.float32(255)
    places = np.indices(photo.shape[:2], np.float32).reshape(2, -1).T
    colours = photo.reshape(-1, 3)
    known = np.random.default_rng(0).random(len(places)) < 0.25

    model = KernelRidge(Laplacian(30.0), 0.1, args.centers, random_state=0, device=args.device)
    start = time.perf_counter()
    filled = model.fit(places[known], colours[known]).predict(places)
    seconds = time.perf_counter() - start
    score = model.score(places[~known], colours[~known])
    print(f"{known.sum()} pixels, {model.n_iter_} iterations, {seconds:.1f} s; R² = {score:.3f}")

    figure = Figure(figsize=(9, 3.3), layout="constrained")
    pictures = {"given": colours * known[:, None], "filled in": filled, "original": colours}
    for axes, (title, picture) in zip(figure.subplots(1, 3), pictures.items(), strict=True):
        axes.imshow(picture.clip(0, 1).reshape(photo.shape))
        axes.set_title(title)
        axes.set_axis_off()
    figure.savefig(args.output)
    print(f"wrote {args.output}")
    return score


if __name__ == "__main__":
    main()
