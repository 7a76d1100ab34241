"""Finds the handwritten digits nearest to a query by Wasserstein distance, and saves a picture.

The images are scikit-learn's copy of the UCI optical digits (E. Alpaydin and C. Kaynak).
"""

import argparse
import time

import numpy as np
from array_api_compat import array_namespace
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import xkern

EPS = 0.5  # in squared pixels
ITERATIONS = 300


def transport_costs(cost, a, b, eps=EPS, iterations=ITERATIONS):
    """The cost of the entropic plan between each pair of histograms; a and b broadcast."""
    xp = array_namespace(cost, a, b)
    scaled = cost / eps
    f = g = xp.zeros_like(a + b)
    for _ in range(iterations):
        # Both potentials stay inside the exponent, so each sum is near 1 and nothing overflows.
        f = f - xp.log(xkern.exp_matmul(scaled, g, f, b))
        g = g - xp.log(xkern.exp_matmul(scaled.T, f, g, a))
    with np.errstate(divide="ignore"):  # An empty pixel's -inf masks its terms.
        return eps * xkern.exp_cost_sum(scaled, g + xp.log(b), f + xp.log(a))


def digits():
    """Squared distances between the 64 pixels, each image as a histogram, and the labels."""
    images, labels = load_digits(return_X_y=True)
    pixels = np.indices((8, 8)).reshape(2, 64).T
    cost = ((pixels[:, None] - pixels) ** 2).sum(-1)
    histograms = images / images.sum(1, keepdims=True)
    return cost.astype(np.float32), histograms.astype(np.float32), labels


def draw(queries, library, distances, nearest):
    figure = Figure(figsize=(1 + nearest.shape[1], len(queries)), layout="constrained")
    grid = figure.subplots(len(queries), 1 + nearest.shape[1], squeeze=False)
    for row, query, found, distance in zip(grid, queries, nearest, distances, strict=True):
        titles = ["query", *(f"{distance[at]:.2f}" for at in found)]
        for axes, image, title in zip(row, [query, *library[found]], titles, strict=True):
            axes.imshow(image.reshape(8, 8), cmap="Blues" if title == "query" else "Greys")
            axes.set_title(title, fontsize=9)
            axes.set_axis_off()
    return figure


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, default=6, help="how many images to look up")
    parser.add_argument("--device", help="use torch tensors on this device, such as cuda")
    parser.add_argument("--output", default="nearest_digits.png", help="the picture to write")
    args = parser.parse_args(arguments)

    cost, histograms, labels = digits()
    queries, library = histograms[-args.queries :], histograms[: -args.queries]
    arrays = [cost, queries[:, None], library]
    if args.device:
        import torch

        arrays = [torch.as_tensor(x, device=args.device) for x in arrays]
    transport_costs(*arrays, iterations=1)  # The first call compiles.
    start = time.perf_counter()
    distances = np.sqrt(transport_costs(*arrays).tolist())
    seconds = time.perf_counter() - start

    backend = xkern.explain(xkern.exp_matmul, arrays[0], arrays[2]).backend
    print(
        f"{distances.size} distances, {ITERATIONS} iterations each, on {backend}: {seconds:.2f} s"
    )
    nearest = np.argsort(distances)[:, :7]
    for label, found in zip(labels[-args.queries :], nearest, strict=True):
        print(f"a {label} is nearest to", *labels[found])
    draw(queries, library, distances, nearest).savefig(args.output)
    print(f"wrote {args.output}")


if __name__ == "__main__":
    main()
