"""What holds for every operation: start-up, growth with size, memory, and the use of threads."""

import functools
import itertools
import statistics
import tempfile
import tracemalloc
from collections.abc import Callable
from typing import NamedTuple

import xkern
from benchmarks import rows_exp_matmul, rows_kernel_products, rows_recurrences, rows_transport
from benchmarks import rows_kernel_products_gpu as rows_gpu
from benchmarks.harness import Contest, Row, measure, synchronised
from support.processes import run_code
from xkern._options import usable_cores

IMPORT = """
    import time
    start = time.perf_counter()
    import {}
    print(time.perf_counter() - start)
"""
FIRST_CALL = """
    import time
    import numpy as np
    a, c = np.zeros((200, 300), np.float32), np.zeros((100, 300), np.float32)
    if {on_gpu}:
        import torch
        a, c = (torch.tensor(x, device="cuda") for x in (a, c))
    start = time.perf_counter()
    import xkern
    assert abs(float(xkern.exp_matmul(a, c)[0, 0]) - 300) < 0.01
    print(time.perf_counter() - start)
"""


class Job(NamedTuple):
    """`build(scale)` gives a contest with `scale` times the work of `case`."""

    case: str
    build: Callable[[int], Contest]


def jobs(device):
    on_gpu = device == "cuda"
    batch, n = (256, 4096) if on_gpu else (64, 1024)
    problems, bins = (128, 1024) if on_gpu else (8, 512)
    points, steps = (50_000, 16_384) if on_gpu else (8_000, 4096)
    pairs = (rows_gpu if on_gpu else rows_kernel_products).contest
    return {
        "exp": Job(
            f"exp_matmul {batch, n, n}",
            lambda scale: rows_exp_matmul.contest((batch, scale * n, n), device),
        ),
        "sinkhorn": Job(
            f"Sinkhorn, {problems} problems of {bins}",
            lambda scale: rows_transport.line_contest(scale * problems, bins, device),
        ),
        "kernel": Job(
            f"Gaussian product, {points} × {points}, d = 64",
            lambda scale: pairs(points, scale * points, 64),
        ),
        "scan": Job(
            f"linear_scan {8, steps, 512}, axis 1",
            lambda scale: rows_recurrences.forward_contest(
                (8, scale * steps, 512), 1, device, "floor"
            ),
        ),
    }


def importing():
    runs = [[float(run_code(IMPORT.format(m))) for m in ("xkern", "numpy")] for _ in range(15)]
    ours, numpy = (1e3 * statistics.median(times) for times in zip(*runs, strict=True))
    return f"{ours:.0f} ms, which is {ours / numpy:.2f} times `import numpy` (at most 2)"


def first_call(device):
    code = FIRST_CALL.format(on_gpu=device == "cuda")
    with tempfile.TemporaryDirectory() as folder:
        caches = dict.fromkeys(("XKERN_CACHE_DIR", "CUPY_CACHE_DIR"), folder)
        cold, *warm = (float(run_code(code, env=caches)) for _ in range(4))
    return (
        f"{cold:.1f} s with an empty cache (at most 15), "
        f"and {statistics.median(warm):.2f} s with a warm one (at most 1.5)"
    )


def growth(job, device):
    small, large = job.build(1), job.build(10)
    call = synchronised(small.xkern, device)

    def ten_calls():
        for _ in range(10):
            call()

    return Contest(large.xkern, large.verify, {"ten small calls": lambda: ten_calls})


def peak_bytes(call, device):
    """What a warm call holds at most, beyond what it returns."""
    call()
    if device == "cuda":
        import torch

        torch.cuda.reset_peak_memory_stats()
        result = call()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    tracemalloc.start()
    try:
        result = call()  # noqa: F841
        held, peak = tracemalloc.get_traced_memory()
        return peak - held
    finally:
        tracemalloc.stop()


def memory(device):
    def mebibytes(job):
        return (f"{peak_bytes(job.build(scale).xkern, device) / 2**20:.1f}" for scale in (1, 10))

    return "; ".join(f"{job.case}: {' and '.join(mebibytes(job))}" for job in jobs(device).values())


def scaling():
    cores = usable_cores()
    counts = [*itertools.takewhile(cores.__gt__, (2**power for power in range(10))), cores]
    rows = [*rows_exp_matmul.ROWS, *rows_transport.ROWS, *rows_kernel_products.ROWS]

    def gains(row):
        call, times = row.build().xkern, []
        for count in counts:
            with xkern.options(threads=count):
                call()
                times.append(measure(call, 0.5)["median"])
        return ", ".join(f"{times[0] / t:.2f}×" for t in times[1:])

    found = (
        f"{row.name} {gains(row)}" for row in rows if row.name in ("C1", "C4", "C5", "C6", "C7")
    )
    return f"With {', '.join(map(str, counts[1:]))} threads: {'; '.join(found)}"


def rows(letter, device):
    yield Row(
        f"{letter}-first-call",
        "`import xkern` and the first `exp_matmul` of a process",
        device,
        None,
        functools.partial(first_call, device),
    )
    yield Row(
        f"{letter}-memory",
        "peak MiB beyond inputs and results, at one and at ten times the size",
        device,
        None,
        functools.partial(memory, device),
    )
    for name, job in jobs(device).items():
        build = functools.partial(growth, job, device)
        yield Row(f"{letter}-growth-{name}", f"ten times {job.case}", device, 0.91, build)


ROWS = [
    Row("C-import", "`import xkern`", "cpu", None, importing),
    Row("C-threads", "speed over that of one thread", "cpu", None, scaling),
    *rows("C", "cpu"),
    *rows("G", "cuda"),
]
