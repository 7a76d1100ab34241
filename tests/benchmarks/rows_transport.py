"""Sinkhorn: a fixed count of iterations on a line, and the time to a tolerance on digit images.

`BESIDE` has the time to the default tolerance on other costs, shapes and types.
"""

import functools
import warnings

import numpy as np
from array_api_compat import array_namespace
from scipy.spatial.distance import cdist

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


def scaling_kernel(cost, eps, like):
    """The products `K v` and `Kᵀ u` with a batch of rows, as one would write them by hand."""
    xp = array_namespace(like)
    if isinstance(cost, xkern.Grid):
        (side, _) = cost.shape
        x = xp.linspace(0, 1, side, dtype=like.dtype, device=like.device)
        factor = xp.exp((x[:, None] - x) ** 2 * (-1 / eps))
        return [lambda v: (factor @ v.reshape(-1, side, side) @ factor).reshape(v.shape)] * 2
    if isinstance(cost, xkern.PointCloud):
        x, y = (xp.astype(z, like.dtype, copy=False) for z in (cost.x, cost.y))
        cost = (x * x).sum(-1)[:, None] + (y * y).sum(-1) - 2 * x @ y.T
    kernel = xp.exp(xp.astype(cost, like.dtype, copy=False) * (-1 / eps))
    if kernel.ndim == 2:
        return (lambda v: v @ kernel.T), (lambda u: u @ kernel)
    return (lambda v: (kernel @ v[..., None])[..., 0]), (lambda u: (u[:, None] @ kernel)[:, 0])


def scaling_loop(cost, a, b, eps, tol):
    """The logarithm of the second scaling. It looks at the error every five iterations."""
    xp, (rows, columns) = array_namespace(a), scaling_kernel(cost, eps, a)
    sums = rows(b)
    for count in range(1, 10_001):
        u = a / sums
        v = b / columns(u)
        sums = rows(v)
        if count % 5 == 0 and not abs(u * sums - a).sum(-1).max() > tol:
            break
    return xp.log(v)


def projection_loop(cost, histograms, eps, tol):
    xp, (rows, columns) = array_namespace(histograms), scaling_kernel(cost, eps, histograms)
    sums = rows(xp.ones_like(histograms))
    for count in range(1, 10_001):
        u = histograms / sums
        found = columns(u)
        barycenter = xp.exp(xp.log(found).mean(0))
        sums = rows(barycenter / found)
        if count % 5 == 0 and not abs(u * sums - histograms).sum(-1).max() > tol:
            break
    return barycenter


def pot_one(cost, a, b, eps, tol, method):
    """Its threshold is on a Euclidean norm, which is at least the sum over √m."""
    import ot

    if isinstance(cost, xkern.PointCloud):
        cost = ot.dist(cost.x, cost.y)
    threshold = tol / len(b) ** 0.5
    log = ot.sinkhorn(a, b, cost, eps, method, 20_000, threshold, log=True, warn=False)[1]
    return log["log_v"] if "log_v" in log else array_namespace(b).log(log["v"])


def quiet(function, *arguments):
    """A peer's set-up. One that overflows is rejected for its answer."""

    def call():
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return function(*arguments)

    return lambda: call


def converted(cost, convert):
    if isinstance(cost, xkern.PointCloud):
        return xkern.PointCloud(convert(cost.x), convert(cost.y))
    return cost if isinstance(cost, xkern.Grid) else convert(cost)


def beside_inputs(kind, batch, n, m, dtype):
    """Costs up to about 1 (2 on a grid), and histograms that lean opposite ways.

    On a grid n and m are its sides, and between clouds m is the number of features.
    """
    rng = np.random.default_rng(0)
    if kind == "grid":
        cost, n, m = xkern.Grid((n, m)), n * m, n * m
    elif kind == "cloud":
        cost, m = xkern.PointCloud(*rng.random((2, n, m)) / m**0.5), n
    else:
        x, y = rng.random((*[batch] * (kind == "own"), n, 1, 2)), rng.random((m, 2))
        cost = ((x - y) ** 2).mean(-1)
    a, b = (
        np.exp(rng.normal(size=(batch, length))) * np.linspace(*ends, length)
        for length, ends in ((n, (0.1, 1)), (m, (1, 0.1)))
    )
    a, b = ((x / x.sum(-1, keepdims=True)).astype(dtype) for x in (a, b))
    return converted(cost, lambda x: x.astype(dtype)), a, b


def true_error(cost, a, b, eps, f, g):
    """The largest in float64. Without `f`, that after its update."""
    # Costs up to 1 are then within the range of plain scalings.
    if isinstance(cost, xkern.Grid) or eps > 5e-3:
        a, b, g = map(np.float64, (a, b, g))
        (rows, columns), v = scaling_kernel(cost, eps, a), b * np.exp(g / eps)
        u = a / rows(v) if f is None else a * np.exp(np.float64(f) / eps)
        return (abs(u * rows(v) - a).sum(-1) + abs(v * columns(u) - b).sum(-1)).max()
    if isinstance(cost, xkern.PointCloud):
        cost = cdist(cost.x, cost.y, "sqeuclidean")
    problems = Transports(cost.reshape(-1, *cost.shape[-2:]), a, b, eps)
    return problems.measure(problems.softmin(0, g) if f is None else f, g)[1].max()


def beside_contest(kind, batch, n, m, eps, dtype, device):
    cost, a, b = beside_inputs(kind, batch, n, m, dtype)
    eps, tol = float(np.dtype(dtype).type(eps)), 1e-3 if dtype == "float32" else 1e-4
    floor = np.finfo(dtype).eps / eps
    weights = on_device([x[0] if batch == 1 else x for x in (a, b)], device)
    inputs = converted(cost, lambda x: on_device([x], device)[0]), *weights

    def verify(t):
        f, g = (to_numpy(x).reshape(batch, -1) for x in (t.f, t.g))
        assert to_numpy(t.converged).all()
        error = true_error(cost, a, b, eps, f, g)
        assert error <= max(tol, floor) + floor, f"an error of {error:.3g}"

    def verify_peer(log_v):
        g = eps * (np.float64(to_numpy(log_v)).reshape(batch, -1) - np.log(b))
        error = true_error(cost, a, b, eps, None, g)
        assert error <= 1.05 * max(tol, floor) + floor, f"an error of {error:.3g}"

    peers = {"scaling loop": quiet(scaling_loop, *inputs, eps, tol)}
    if dtype == "float32" and eps < 5e-3:
        wide = on_device([np.float64(to_numpy(x)) for x in weights], device)
        peers["scaling loop, float64"] = quiet(scaling_loop, inputs[0], *wide, eps, tol)
    if batch == 1 and kind != "grid":
        method = "sinkhorn" if eps > 5e-3 else "sinkhorn_log"
        peers[f"POT {method}"] = quiet(pot_one, *inputs, eps, max(tol, floor), method)
    return Contest(lambda: xkern.sinkhorn(*inputs, eps=eps), verify, peers, verify_peer)


def barycenter_contest(kind, size, eps, device):
    cost, a, b = beside_inputs(kind, 2, size, size, "float32")
    given = np.concatenate([a, b])
    expected = projection_loop(cost, np.float64(given), eps, 1e-7)
    cost, (histograms,) = (
        converted(cost, lambda x: on_device([x], device)[0]),
        on_device([given], device),
    )

    def verify_peer(found):
        gap = abs(to_numpy(found).ravel() - expected).sum()
        assert gap <= 5 * TOLERANCE, f"off by {gap:.3g}"

    def verify(r):
        assert to_numpy(r.converged)
        verify_peer(r.histogram)

    def pot():
        import ot

        if kind != "grid":
            return ot.bregman.barycenter(histograms.T, cost, eps, stopThr=TOLERANCE)
        images = histograms.reshape(-1, size, size)
        return ot.bregman.convolutional_barycenter2d(images, eps, stopThr=TOLERANCE)

    peers = {
        "scaling loop": quiet(projection_loop, cost, histograms, eps, TOLERANCE),
        "POT convolutional" if kind == "grid" else "POT barycenter": quiet(pot),
    }
    return Contest(lambda: xkern.barycenter(cost, histograms, eps=eps), verify, peers, verify_peer)


def BESIDE(device):
    """Calls at the defaults, where no peer may be more than a tenth faster."""
    cases = [
        ("small", "1 problem of 50 × 50", ("shared", 1, 50, 50, 1e-2, "float32")),
        ("smooth", "1 problem of 1,000 × 1,000", ("shared", 1, 1000, 1000, 1e-1, "float32")),
        ("sharp", "1 problem of 100 × 100", ("shared", 1, 100, 100, 1e-4, "float32")),
        ("skinny", "1 problem of 37 × 3,001", ("shared", 1, 37, 3001, 1e-2, "float32")),
        ("batch-4", "4 problems of 500 × 500", ("shared", 4, 500, 500, 1e-3, "float32")),
        ("batch-64", "64 problems of 200 × 200", ("shared", 64, 200, 200, 1e-1, "float32")),
        ("float64", "16 problems of 300 × 300", ("shared", 16, 300, 300, 1e-3, "float64")),
        ("own-costs", "16 costs of 200 × 200", ("own", 16, 200, 200, 1e-2, "float32")),
        ("images", "64 pairs on a grid of 28 × 28", ("grid", 64, 28, 28, 1e-2, "float32")),
        ("grid", "1 pair on a grid of 128 × 128", ("grid", 1, 128, 128, 1e-3, "float32")),
        ("cloud-small", "200 points each, d = 2", ("cloud", 1, 200, 2, 1e-2, "float32")),
        ("cloud", "1,000 points each, d = 64", ("cloud", 1, 1000, 64, 1e-2, "float32")),
        ("two-points", "1 problem of 2 × 100,000", ("shared", 1, 2, 100_000, 1e-2, "float32")),
        ("tiny", "10,000 problems of 8 × 8", ("shared", 10_000, 8, 8, 1e-1, "float32")),
        ("tiny-costs", "10,000 costs of 8 × 8", ("own", 10_000, 8, 8, 1e-1, "float32")),
        ("cloud-large", "1,500 points each, d = 64", ("cloud", 1, 1500, 64, 1e-2, "float32")),
        ("cloud-huge", "6,000 points each, d = 64", ("cloud", 1, 6000, 64, 1e-2, "float32")),
        ("large", "1 problem of 4,000 × 4,000", ("shared", 1, 4000, 4000, 1e-2, "float32")),
    ]
    if device == "cpu":
        cases += [
            ("least", "1 problem of 5 × 5", ("shared", 1, 5, 5, 1e-1, "float32")),
            ("least-costs", "4 costs of 10 × 10", ("own", 4, 10, 10, 1e-1, "float32")),
            ("few-points", "64 problems of 2,000 × 3", ("shared", 64, 2000, 3, 1e-1, "float32")),
            (
                "few-points-short",
                "1,000 problems of 200 × 2",
                ("shared", 1000, 200, 2, 1e-1, "float32"),
            ),
            (
                "cloud-batch",
                "32 problems on 5,000 points each, d = 64",
                ("cloud", 32, 5000, 64, 1e-2, "float32"),
            ),
        ]
    if device == "cuda":
        for name, batch, n, eps, dtype in [
            ("batch-8-large", 8, 4000, 1e-2, "float32"),
            ("batch-16-smooth", 16, 4000, 1e-1, "float32"),
            ("batch-64-large", 64, 2000, 1e-2, "float32"),
            ("batch-64-smooth", 64, 2000, 1e-1, "float32"),
            ("batch-64-smooth-large", 64, 4000, 1e-1, "float32"),
            ("batch-256-smooth", 256, 2000, 1e-1, "float32"),
            ("large-smooth", 1, 4000, 1e-1, "float32"),
            ("large-float64", 1, 4000, 1e-2, "float64"),
        ]:
            what = f"{batch} problem{'s' * (batch > 1)} of {n:,} × {n:,}"
            cases.append((name, what, ("shared", batch, n, n, eps, dtype)))
        cases += [
            ("grid-large", "1 pair on a grid of 512 × 512", ("grid", 1, 512, 512, 1e-2, "float32")),
        ]
    rows = [
        Row(
            f"sinkhorn-{name}",
            f"Sinkhorn to a tolerance, {what}, eps {case[-2]:g}, {case[-1]}",
            device,
            0.9,
            functools.partial(beside_contest, *case, device),
        )
        for name, what, case in cases
    ]
    for name, what, kind, size in [
        ("barycenter", "images of 64 × 64", "grid", 64),
        ("barycenter-array", "histograms, with a cost of 500 × 500", "shared", 500),
        ("barycenter-large", "histograms, with a cost of 3,000 × 3,000", "shared", 3000),
    ]:
        build = functools.partial(barycenter_contest, kind, size, 1e-2, device)
        rows.append(
            Row(f"sinkhorn-{name}", f"Barycenter of 4 {what}, eps 0.01", device, 0.9, build)
        )
    return rows
