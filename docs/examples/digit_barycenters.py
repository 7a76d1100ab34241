"""Morphs between four handwritten digits by Wasserstein barycenters, and saves a picture.

The images are scikit-learn's copy of the UCI optical digits (E. Alpaydin and C. Kaynak).
"""

import argparse
import time

import numpy as np
from matplotlib.figure import Figure
from scipy.ndimage import zoom
from sklearn.datasets import load_digits

import xkern

CORNERS = (0, 1, 3, 4)


def corner_images(size):
    """Four digits, enlarged to `size` × `size`, as flat histograms."""
    images = load_digits().images[list(CORNERS)]
    large = zoom(images, (1, size / 8, size / 8), order=3, grid_mode=True, mode="grid-constant")
    ink = np.clip(large - 4, 0, None).reshape(len(CORNERS), -1)
    return np.float32(ink / ink.sum(-1, keepdims=True))


def bilinear_weights(steps):
    """For each cell of a square, how much it has of each corner: (steps, steps, 4)."""
    share = np.linspace(0, 1, steps, dtype=np.float32)
    sides = np.stack([1 - share, share], -1)
    return (sides[:, None, :, None] * sides[None, :, None, :]).reshape(steps, steps, 4)


def draw(panels, size):
    figure = Figure(figsize=(4 * len(panels), 4.3), layout="constrained")
    for axes, (title, cells) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        cells = cells / cells.max(-1, keepdims=True)
        mosaic = cells.reshape(*cells.shape[:2], size, size).swapaxes(1, 2)
        axes.imshow(mosaic.reshape(len(cells) * size, -1), cmap="Greys")
        axes.set_title(title)
        axes.set_axis_off()
    return figure


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=32, help="the side of an image, in pixels")
    parser.add_argument("--steps", type=int, default=5, help="the side of the mosaic, in images")
    parser.add_argument("--output", default="digit_barycenters.png", help="the picture to write")
    args = parser.parse_args(arguments)

    images, weights = corner_images(args.size), bilinear_weights(args.steps)
    grid, eps = xkern.Grid((args.size, args.size)), 1 / args.size**2  # about one squared pixel
    panels = {"mean of the pixels": weights @ images}
    for title, debias in [("barycenter", False), ("debiased barycenter", True)]:
        start = time.perf_counter()
        # One call finds them all: the batch is in the weights, and the images are shared.
        found = xkern.barycenter(grid, images, weights, eps=eps, debias=debias)
        print(f"{title}: {found.n_iter} iterations, {time.perf_counter() - start:.1f} s")
        panels[title] = found.histogram
    draw(panels, args.size).savefig(args.output)
    print(f"wrote {args.output}")
    return panels


if __name__ == "__main__":
    main()
