"""Times `Linear` matrices of random shapes on a GPU, beside `torch.matmul`.

    python tests/benchmarks/random_shapes.py float16 float32 --seed 1

The fixed rows cannot show how well a planner chooses for shapes that it was not fitted to.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import xkern
from benchmarks.harness import measure, synchronised
from xkern.kernels import Linear

# The least and the most operations, which take an H100 from some ten to some hundred microseconds.
OPERATIONS = dict.fromkeys(("float16", "bfloat16"), (2e9, 1.2e11))
OPERATIONS |= dict.fromkeys(("float32", "float64"), (1e8, 2e10))
TRANSPOSED = [""] * 5 + ["x", "y", "xy"]
ROUNDS, SECONDS, TARGET = 3, 0.003, 0.9


def shapes(seed, dtype):
    """Each size is a multiple of 8 from 48 to 20,000, whose logarithm is uniform."""
    rng, (least, most) = np.random.default_rng(seed), OPERATIONS[dtype]
    while True:
        n, m, d = (int(np.exp(rng.uniform(np.log(48), np.log(20_000)))) // 8 * 8 for _ in "nmd")
        if least < 2 * n * m * d < most and n * m < 6e7:
            yield n, m, d, str(rng.choice(TRANSPOSED))


def points(count, d, dtype, transposed):
    z = torch.randn(count, d, dtype=getattr(torch, dtype), device="cuda")
    return z.T.contiguous().T if transposed else z


def ratio(shape, dtype):
    """Torch's time over xkern's."""
    n, m, d, transposed = shape
    x, y = points(n, d, dtype, "x" in transposed), points(m, d, dtype, "y" in transposed)
    kernel, turned = Linear(), y.T
    calls = (lambda: x @ turned), (lambda: xkern.kernel_matrix(kernel, x, y))
    wanted = x.double() @ turned.double()
    allowed = max(2 * torch.finfo(x.dtype).eps, 1e-5) * wanted.abs().max()
    for call in calls * 3:
        assert (call() - wanted).abs().max() <= allowed, shape
    calls = [synchronised(call, "cuda") for call in calls]
    times = [[measure(call, SECONDS)["median"] for call in calls] for _ in range(ROUNDS)]
    theirs, ours = np.median(times, axis=0)
    return theirs / ours


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dtypes", nargs="+", choices=OPERATIONS)
    parser.add_argument("--count", type=int, default=100, help="shapes for each type")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for dtype in args.dtypes:
        drawn = zip(range(args.count), shapes(args.seed, dtype), strict=False)
        found = sorted((ratio(shape, dtype), shape) for _, shape in drawn)
        short = [f"{shape}: {value:.2f}" for value, shape in found if value < TARGET]
        mean = np.exp(np.mean([np.log(value) for value, _ in found]))
        print(f"{dtype}: geometric mean {mean:.3f}, lowest {found[0][0]:.2f}, {len(short)} short")
        print("  " + "; ".join(short), flush=True)


if __name__ == "__main__":
    main()
