"""Trains a small torch autoencoder of digits with a Wasserstein loss, and saves a picture.

The images are scikit-learn's copy of the UCI optical digits (E. Alpaydin and C. Kaynak).
"""

import argparse

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import xkern

EPS = 0.5  # in squared pixels
HELD_OUT = 200
SHOWN = 12


def digits(device):
    """Squared distances between the 64 pixels, and each image as a histogram."""
    images = torch.tensor(load_digits().data, dtype=torch.float32, device=device)
    pixels = torch.cartesian_prod(*[torch.arange(8.0, device=device)] * 2)
    return (pixels[:, None] - pixels).square().sum(-1), images / images.sum(1, keepdim=True)


class Autoencoder(torch.nn.Module):
    """From a histogram, through a few numbers, to a histogram."""

    def __init__(self, width=128, code=8):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(64, width),
            torch.nn.GELU(),
            torch.nn.Linear(width, code),
            torch.nn.Linear(code, width),
            torch.nn.GELU(),
            torch.nn.Linear(width, 64),
        )

    def forward(self, histograms):
        return self.layers(32 * histograms - 0.5).softmax(-1)


def loss(cost, model, histograms):
    """About the mean squared distance, in pixels, by which the model misplaces ink."""
    return xkern.sinkhorn_divergence(cost, model(histograms), histograms, eps=EPS).mean()


def draw(losses, originals, copies):
    figure = Figure(figsize=(9, 5), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=(3, 2))
    curve = top.subplots()
    curve.semilogy(losses)
    curve.set(xlabel="step", ylabel="Sinkhorn divergence")
    bottom.suptitle("unseen digits, and below them their reconstructions")
    for row, images in zip(bottom.subplots(2, SHOWN), (originals, copies), strict=True):
        for axes, image in zip(row, images.cpu().numpy(), strict=True):
            axes.imshow(image.reshape(8, 8), cmap="Greys")
            axes.set_axis_off()
    return figure


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600, help="how many batches to train on")
    parser.add_argument("--device", default="cpu", help="where to train, such as cuda")
    parser.add_argument("--output", default="wasserstein_autoencoder.png", help="the picture")
    args = parser.parse_args(arguments)

    torch.manual_seed(0)
    cost, histograms = digits(args.device)
    seen, unseen = histograms[:-HELD_OUT], histograms[-HELD_OUT:]
    model = Autoencoder().to(args.device)
    optimiser = torch.optim.Adam(model.parameters(), lr=5e-3)
    with torch.no_grad():
        before = loss(cost, model, unseen).item()
    losses = []
    for _ in range(args.steps):
        optimiser.zero_grad()
        value = loss(cost, model, seen[torch.randint(len(seen), (64,))])
        value.backward()
        optimiser.step()
        losses.append(value.item())
    with torch.no_grad():
        after = loss(cost, model, unseen).item()
        draw(losses, unseen[:SHOWN], model(unseen[:SHOWN])).savefig(args.output)
    print(f"the loss on unseen digits fell from {before:.3f} to {after:.3f}")
    print(f"wrote {args.output}")
    return before, after


if __name__ == "__main__":
    main()
