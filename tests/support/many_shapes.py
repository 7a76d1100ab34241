"""Ten thousand calls of varying shapes, over every family of operations."""

import numpy as np

import xkern
from support.operations import K, add, dot
from xkern import _dispatch


def verify_bounded(array, compilations, memory):
    """Once the first calls have met every kernel, nothing compiles and nothing grows.

    `array` converts from NumPy, and `compilations()` counts. `memory` maps functions that measure
    bytes to the growth that each is allowed.
    """
    rng = np.random.default_rng(0)
    shapes = [(100, 300), (24, 300), (300, 3), (24, 100, 4)]
    a, c, x, u = (array(rng.random(shape, np.float32)) for shape in shapes)
    operations = [
        lambda g, n, m: xkern.exp_matmul(a[:n, :m], c[:g, :m]),
        lambda g, n, m: xkern.log_exp_matmul(a[:n, :m], c[:g, :m]),
        lambda g, n, m: xkern.sinkhorn(a[:n, :m], eps=1.0, n_iter=2),
        lambda g, n, m: xkern.kernel_matrix(K, x[:n], x[:m]),
        lambda g, n, m: xkern.kernel_matmul(K, x[:n], x[:m], c[0, :m]),
        lambda g, n, m: xkern.linear_scan(a[:n, :m], c[0, :m], axis=1),
        lambda g, n, m: xkern.rrnn(u[:g, :n], axis=1),
        lambda g, n, m: add(a[:n, :m], c[0, :m]),
        lambda g, n, m: add.reduce(a[:n, :m], axis=1),
        lambda g, n, m: dot(a[:n, :m], c[0, :m]),
    ]

    def calls(count):
        for at, sizes in enumerate(rng.integers([2, 8, 8], [25, 101, 301], (count, 3)).tolist()):
            operations[at % len(operations)](*sizes)

    calls(4000)
    compiled, before = compilations(), {measure: measure() for measure in memory}
    calls(6000)
    assert compilations() == compiled
    assert len(_dispatch._runners) <= _dispatch.CACHE_LIMIT
    for measure, allowed in memory.items():
        growth = measure() - before[measure]
        assert growth <= allowed, f"{measure.__name__} grew by {growth} bytes"


def resident():
    """This process's bytes in memory, on Linux."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmRSS"))
