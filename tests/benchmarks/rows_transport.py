"""Sinkhorn: a fixed count of iterations on a line, and the time to a tolerance on digit images."""

import functools
import warnings

import numpy as np

import xkern
from benchmarks.harness import Contest, Row
from benchmarks.rows_exp_matmul import to_numpy
from xkern.testing._transport_oracle import Transports

EPS = 1e-3
ITERATIONS = 200
PAIRS = 1000
TOLERANCE = 1e-3


def on_device(arrays, device):
    if device == "cpu":
        return arrays
    import torch

    return [torch.tensor(x, device=device) for x in arrays]


def line_inputs(batch, n):
    """Squared distances on [0, 1], and two batches of softmax-of-normal histograms."""
    x = np.linspace(0, 1, n)
    weights = np.exp(np.random.default_rng(0).normal(size=(2, batch, n)))
    a, b = weights / weights.sum(-1, keepdims=True)
    return [np.float32(z) for z in ((x[:, None] - x) ** 2, a, b)]


def torch_compile(arrays, device):
    import torch

    torch.compiler.reset()
    cost, a, b = (torch.tensor(x, device=device) for x in arrays)

    @torch.compile(dynamic=False)
    def step(y, scaled, log_a, log_b):
        x = -torch.logsumexp((y + log_b)[:, None, :] - scaled, 2)
        return -torch.logsumexp((x + log_a)[:, :, None] - scaled, 1)

    def call():
        y, constants = torch.zeros_like(b), (cost / EPS, a.log(), b.log())
        for _ in range(ITERATIONS):
            y = step(y, *constants)
        return EPS * y

    return call


def jax_jit(arrays, device):
    import jax

    @jax.jit
    def solve(cost, a, b):
        scaled, log_a, log_b = cost / EPS, jax.numpy.log(a), jax.numpy.log(b)

        def step(_, y):
            x = -jax.nn.logsumexp((y + log_b)[:, None, :] - scaled, 2)
            return -jax.nn.logsumexp((x + log_a)[:, :, None] - scaled, 1)

        return EPS * jax.lax.fori_loop(0, ITERATIONS, step, 0 * b)

    return functools.partial(solve, *(jax.device_put(x, jax.devices(device)[0]) for x in arrays))


def pot_batch(arrays, device, method):
    import ot
    import torch

    cost, a, b = (torch.tensor(x, device=device) for x in arrays)
    costs = cost.expand(len(a), -1, -1)

    def call():
        with torch.device(device):
            found = ot.solve_batch(costs, EPS, a, b, max_iter=ITERATIONS, tol=0, method=method)
        v = found.potentials[1]
        return EPS * ((v.log() if method == "sinkhorn" else v) - b.log())

    return call


def unguarded_products(arrays, device):
    """Plain scalings by matrix products, which over- or underflow unless the input is mild."""
    import torch

    cost, a, b = (torch.tensor(x, device=device) for x in arrays)

    def call():
        kernel, v = torch.exp(-cost / EPS), b
        for _ in range(ITERATIONS):
            v = b / ((a / (v @ kernel.T)) @ kernel)
        return v

    return call


def in_float64(problems):
    """The potentials, by plain scalings, for which float64 has range enough on these inputs."""
    kernel, (a, b) = np.exp(-np.float64(problems.cost[0]) / problems.eps), problems.weights()
    v = np.ones_like(b)
    for _ in range(ITERATIONS):
        u = 1 / ((v * b) @ kernel.T)
        v = 1 / ((u * a) @ kernel)
    return problems.eps * np.log(u), problems.eps * np.log(v)


def line_contest(batch, n, device):
    arrays = line_inputs(batch, n)
    cost, a, b = arrays
    picked = np.unique([0, batch - 1])
    sample = Transports(cost[None], a[picked], b[picked], float(np.float32(EPS)))
    expected = in_float64(sample)
    inputs = on_device(arrays, device)

    def verify(t):
        results = [to_numpy(x)[picked] for x in (t.f, t.g, t.value, t.error)]
        sample.verify_measures(results)
        for got, wanted in zip(results, expected, strict=False):
            np.testing.assert_allclose(got, wanted, rtol=0, atol=EPS * 1e-3)

    def verify_peer(g):
        # POT starts from other potentials.
        gap = to_numpy(g)[picked] - expected[1]
        assert np.isfinite(to_numpy(g)).all() and np.ptp(gap, axis=-1).max() < EPS

    peers = {
        "torch.compile": torch_compile,
        "jax.jit": jax_jit,
        "POT log_sinkhorn": functools.partial(pot_batch, method="log_sinkhorn"),
        "POT sinkhorn": functools.partial(pot_batch, method="sinkhorn"),
    }
    return Contest(
        lambda: xkern.sinkhorn(*inputs, eps=EPS, n_iter=ITERATIONS),
        verify,
        {name: functools.partial(peer, arrays, device) for name, peer in peers.items()},
        verify_peer,
        floors={"unguarded products": functools.partial(unguarded_products, arrays, device)},
    )


def digit_inputs():
    """Pairs of the UCI optical digits, with squared distances on the unit square."""
    from sklearn.datasets import load_digits

    images = load_digits().data
    pixels = np.indices((8, 8)).reshape(2, 64).T / 7
    first = np.random.default_rng(0).permutation(len(images))[: PAIRS + 1]
    histograms = (images / images.sum(1, keepdims=True))[first]
    return [((pixels[:, None] - pixels) ** 2).sum(-1), histograms[:-1], histograms[1:]]


# POT tests the Euclidean norm of one marginal's error. This is about the loosest threshold under
# which the sum of absolute errors is within the tolerance for every pair.
POT_THRESHOLD = TOLERANCE / 6


def pot_pairs(arrays, eps, method):
    """One pair at a time, in float64 and without its empty pixels, which POT needs and likes."""
    import ot

    cost, first, second = arrays

    def call():
        plans = np.zeros((PAIRS, 64, 64))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for plan, a, b in zip(plans, first, second, strict=True):
                support = np.ix_(a > 0, b > 0)
                plan[support] = ot.sinkhorn(
                    a[a > 0], b[b > 0], cost[support], eps, method, 100_000, POT_THRESHOLD
                )
        return plans

    return call


def pot_pairs_at_once(arrays, eps, device, method):
    import ot
    import torch

    cost, a, b = (torch.tensor(x, device=device) for x in arrays)
    keywords = {"max_iter": 20_000, "tol": POT_THRESHOLD, "method": method}

    def call():
        with torch.device(device):
            return ot.solve_batch(cost.expand(PAIRS, -1, -1), eps, a, b, **keywords).plan

    return call


def digits_contest(eps, device):
    arrays = digit_inputs()
    cost, a, b = narrow = [np.float32(x) for x in arrays]
    inputs, problems = (
        on_device(narrow, device),
        Transports(cost[None], a, b, float(np.float32(eps))),
    )

    def verify(t):
        assert to_numpy(t.converged).all()
        errors = problems.measure(to_numpy(t.f), to_numpy(t.g))[1]
        assert errors.max() <= 1.05 * TOLERANCE, f"an error of {errors.max():.3g}"

    def verify_peer(plans):
        plans = to_numpy(plans)
        errors = np.abs(plans.sum(2) - a).sum(1) + np.abs(plans.sum(1) - b).sum(1)
        assert errors.max() <= 1.05 * TOLERANCE, f"an error of {errors.max():.3g}"

    # A batch runs as long as its slowest pair, which on a CPU takes minutes in other cases.
    at_once = ("sinkhorn", "log_sinkhorn") if device == "cuda" else ("sinkhorn",) * (eps >= 1e-2)
    batched = functools.partial(pot_pairs_at_once, arrays, eps, device)
    peers = {f"POT solve_batch {name}": functools.partial(batched, name) for name in at_once}
    if device == "cpu":
        for method in ("sinkhorn", "sinkhorn_stabilized"):
            peers[f"POT {method}"] = functools.partial(pot_pairs, arrays, eps, method)
    return Contest(lambda: xkern.sinkhorn(*inputs, eps=eps), verify, peers, verify_peer)


def line_row(name, batch, n, target):
    device = "cuda" if name.startswith("G") else "cpu"
    case = f"Sinkhorn, {batch} problem{'s' * (batch > 1)} of {n}, {ITERATIONS} iterations"
    slow = ("POT log_sinkhorn", "POT sinkhorn", "jax.jit" if device == "cpu" else "torch.compile")
    return Row(name, case, device, target, functools.partial(line_contest, batch, n, device), slow)


def digits_row(name, eps):
    device = "cuda" if name.startswith("G") else "cpu"
    case = f"Sinkhorn to a tolerance, {PAIRS:,} pairs of digits, eps {eps:g}"
    slow = ("POT solve_batch log_sinkhorn", "POT sinkhorn_stabilized")
    return Row(name, case, device, 10, functools.partial(digits_contest, eps, device), slow)


ROWS = [
    line_row("C5", 64, 512, 12),
    digits_row("C5-digits-1e-2", 1e-2),
    digits_row("C5-digits-1e-3", 1e-3),
    line_row("G5", 256, 1024, 8),
    line_row("G6", 1, 100, 3),
    digits_row("G5-digits-1e-2", 1e-2),
    digits_row("G5-digits-1e-3", 1e-3),
]
