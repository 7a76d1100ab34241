"""Gives each of two photos the colours of the other by optimal transport, and saves a picture.

The photos are scikit-learn's samples, by the Flickr users danielbuechele (the palace) and
vultilion (the flower), under the licence CC BY 2.0.
"""

import argparse
import time

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_images

import xkern

EPS = 0.01  # in squared RGB distance, with channels in [0, 1]


def recolour(source, target, samples, eps=EPS):
    """The pixels `source`, (n, 3), moved to where the colours of `target` lie."""
    x, y = (pixels[:: max(1, len(pixels) // samples)] for pixels in (source, target))
    transport = xkern.sinkhorn(xkern.PointCloud(x, y), eps=eps)
    # The plan is solved between samples, and its map extends to every pixel.
    return transport.map(source)


def draw(photos, results):
    figure = Figure(figsize=(7.2, 5.3), layout="constrained")
    titles = "palace", "flower", "palace in the flower's colours", "flower in the palace's colours"
    for axes, image, title in zip(
        figure.subplots(2, 2).flat, photos + results, titles, strict=True
    ):
        axes.imshow(image.clip(0, 1))
        axes.set_title(title, fontsize=10)
        axes.set_axis_off()
    return figure


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=4000, help="pixels to solve between")
    parser.add_argument("--device", help="use torch tensors on this device, such as cuda")
    parser.add_argument("--output", default="colour_transfer.jpg", help="the picture to write")
    args = parser.parse_args(arguments)

    photos = [image.astype(np.float32) / 255 for image in load_sample_images().images]
    pixels = [photo.reshape(-1, 3) for photo in photos]
    if args.device:
        import torch

        pixels = [torch.as_tensor(x, device=args.device) for x in pixels]
    recolour(pixels[0][:99], pixels[1][:99], 99)  # The first call compiles.
    start = time.perf_counter()
    moved = [recolour(*pair, args.samples) for pair in (pixels, pixels[::-1])]
    moved = [x.cpu().numpy() if args.device else x for x in moved]
    print(f"{sum(map(len, moved))} pixels recoloured in {time.perf_counter() - start:.2f} s")

    results = [x.reshape(photo.shape) for x, photo in zip(moved, photos, strict=True)]
    draw(photos, results).savefig(args.output)
    print(f"wrote {args.output}")


if __name__ == "__main__":
    main()
