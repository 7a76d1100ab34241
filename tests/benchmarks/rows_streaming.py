"""Host data through a GPU: streamed products, prefetching and kernel ridge regression."""

import time

import numpy as np

import xkern
from benchmarks.harness import Contest, Row, measure, synchronised


def host_normal(rows, columns, scale=1.0):
    """Pageable memory. The numbers are drawn on the GPU, and repeat after 256 MiB."""
    import torch

    whole = torch.empty(rows, columns)
    generator = torch.Generator("cuda").manual_seed(0)
    count = min(rows, (64 << 20) // columns)
    part = (torch.randn(count, columns, generator=generator, device="cuda") * scale).cpu()
    for piece in whole.split(count):
        piece.copy_(part[: len(piece)])
    return whole


def within(budget, call):
    """`call`, which fails if it takes more GPU memory than `budget`."""
    import torch

    def checked():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = call()
        assert torch.cuda.max_memory_allocated() - before <= budget
        return result

    return checked


def cheap_primitive():
    import torch

    a, budget = host_normal(32768, 65536), 512 << 20

    def verify(result):
        rows = a[::1021].double()
        bound = 8 * 2.0**-23 * ((-rows).exp() * (8 + rows.abs())).sum(1)
        assert ((result[::1021] - (-rows).exp().sum(1)).abs() <= bound).all()

    def per_tile():
        return torch.cat([xkern.exp_matmul(tile.to("cuda")) for tile in a.split(1024)]).cpu()

    ours = within(budget, lambda: xkern.exp_matmul(a, device="cuda", max_memory=budget))
    peers = {'.to("cuda") per tile': lambda: per_tile}
    return Contest(ours, verify, peers, verify, bytes_moved=a.nbytes)


def compute_bound():
    import torch

    x, v = host_normal(4_000_000, 64, 1 / 8), host_normal(100_000, 1)
    y, k = x[:100_000].flip(1), xkern.kernels.Gaussian(1.0)
    budget = (x.nbytes + y.nbytes + v.nbytes) // 10

    def verify(result):
        squares = torch.cdist(x[::50_021].double(), y.double()) ** 2
        terms = (-squares / 2).exp() * v.T
        bound = 8 * 2.0**-23 * (terms.abs() * (8 + squares)).sum(1)
        assert ((result[::50_021, 0].cpu() - terms.sum(1)).abs() <= bound).all()

    def in_memory():
        arrays = [z.cuda() for z in (x, y, v)]
        return lambda: xkern.kernel_matmul(k, *arrays)

    ours = within(budget, lambda: xkern.kernel_matmul(k, x, y, v, device="cuda", max_memory=budget))
    return Contest(ours, verify, {"the same call in GPU memory": in_memory}, verify)


def prefetching():
    """Each step takes as long as a plain copy of its batch, so hiding 90% of that gives 1.82×."""
    import torch

    batches = [torch.full((256, 3, 224, 224), at, dtype=torch.uint8) for at in range(10)] * 10
    copy = measure(synchronised(lambda: [x.to("cuda") for x in batches[:10]], "cuda"), 0.2)
    idle = measure(synchronised(lambda: torch.cuda._sleep(10**7), "cuda"), 0.1)
    cycles = round(10**7 * copy["median"] / 10 / idle["median"])

    def epoch(loader):
        total = 0
        for batch in loader:
            torch.cuda._sleep(cycles)
            total = total + batch[-1, -1, -1, -1].int()
            # As a loop does that logs its loss.
            torch.cuda.current_stream().synchronize()
        return total

    def verify(total):
        assert total == 450

    def steps_alone():
        moved = [x.to("cuda") for x in batches[:10]] * 10
        return lambda: epoch(moved)

    return Contest(
        lambda: epoch(xkern.prefetch(batches, "cuda")),
        verify,
        {'.to("cuda") in the loop': lambda: lambda: epoch(x.to("cuda") for x in batches)},
        verify,
        floors={"the steps alone": steps_alone},
    )


def ridge():
    import torch

    from xkern.estimators import KernelRidge

    def truth(x):
        return np.sin(x[:, 0] * x[:, 1]) + np.cos(x[:, 2:].sum(1))

    rng = np.random.default_rng(0)
    x, new = (rng.random((n, 6), np.float32) * 4 - 2 for n in (10_000_000, 100_000))
    y = truth(x) + 0.1 * rng.standard_normal(len(x), np.float32)
    model = KernelRidge(xkern.kernels.Gaussian(1.0), 1.0, 20_000, random_state=0, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    model.fit(x, y)
    seconds, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated() - before
    error = float(np.sqrt(np.mean((model.predict(new) - truth(new)) ** 2)))
    assert error < 0.05, error
    return (
        f"{seconds:.1f} s for {model.n_iter_} iterations, at a peak of {peak / 2**20:.0f} MiB on "
        f"the GPU. With noise of 0.1 on the targets, the RMS test error is {error:.4f}"
    )


ROWS = [
    Row("G15", "exp_matmul of 8 GiB on the host, under 512 MiB", "cuda", 3, cheap_primitive),
    Row(
        "G16",
        "Gaussian product, 4M × 100k, d = 64, on the host, under a tenth of its data",
        "cuda",
        0.9,
        compute_bound,
    ),
    Row("G-prefetch", "100 batches of 37 MiB, a step as long as a copy", "cuda", 1.82, prefetching),
    Row("G-ridge", "KernelRidge, 10M host points, d = 6, 20k centres", "cuda", None, ridge),
]
