"""Every operation, as a function of two arrays."""

import functools

import numpy as np

import xkern

K = xkern.kernels.Gaussian(2.0)
SETTINGS = {"eps": 1.0, "n_iter": 8}


@xkern.vectorize(identity=0)
def add(x, y):
    return x + y


@xkern.guvectorize("(n),(n)->()")
def dot(x, y, out):
    out[0] = 0
    for at in range(len(x)):
        out[0] += x[at] * y[at]


# Each takes two square arrays whose rows have equal sums. The first is symmetric.
OPERATIONS = {
    "exp_matmul": xkern.exp_matmul,
    "log_exp_matmul": xkern.log_exp_matmul,
    "exp_cost_sum": xkern.exp_cost_sum,
    "sinkhorn": lambda x, y: xkern.sinkhorn(x, x, y, **SETTINGS).cost,
    "point cloud": lambda x, y: xkern.sinkhorn(xkern.PointCloud(x, y), **SETTINGS).map(),
    "sinkhorn_divergence": lambda x, y: xkern.sinkhorn_divergence(x, x, y, **SETTINGS),
    "barycenter": lambda x, y: xkern.barycenter(x, y, **SETTINGS).histogram,
    "kernel_matrix": functools.partial(xkern.kernel_matrix, K),
    "kernel_matmul": lambda x, y: xkern.kernel_matmul(K, x, y, y),
    "kernel_normal_matmul": lambda x, y: xkern.kernel_normal_matmul(K, x, y, x, y),
    "linear_scan": functools.partial(xkern.linear_scan, axis=0),
    "rrnn": lambda x, y: xkern.rrnn(y, axis=0)[0],
    "ufunc": add,
    "reduce": lambda x, y: add.reduce(y),
    "gufunc": dot,
}


def large_inputs():
    """Arrays for `OPERATIONS` that are worth several threads."""
    steps = abs(np.arange(200) - np.arange(200)[:, None])
    x = np.minimum(steps, 200 - steps).astype(np.float32) / 200
    return x, np.roll(x, 1, axis=0)


def run_all(x, y):
    """The bits of every operation's result."""
    return {name: np.asarray(run(x, y)).tobytes() for name, run in OPERATIONS.items()}
