"""A real cluster on the loopback interface, with worker processes."""

import os

import numpy as np
import pytest

import xkern

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")

RNG = np.random.default_rng(0)
A, C = RNG.normal(size=(60, 80)), RNG.normal(size=(5, 80))


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    settings = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    folder = tmp_path_factory.mktemp("workers")
    with (
        distributed.LocalCluster(n_workers=2, local_directory=folder, **settings) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_operations_and_user_functions_reach_the_workers(client):
    scale = 3.0
    hypot = xkern.vectorize(lambda x, y: (x * x + y * y) ** 0.5, identity=0)
    k = xkern.kernels.Radial(lambda s: 1 / (scale + s))
    for operation in [
        lambda a, c: xkern.linear_scan(0.5, a, axis=0),
        lambda a, c: xkern.kernel_matmul(k, c, a, a[:, 0]),
        lambda a, c: hypot.reduce(a, axis=1),
        lambda a, c: (
            xkern.sinkhorn(a, None, c**2, eps=1, rho=1, n_iter=2, backend="reference").cost
        ),
    ]:
        # Once called here, a function holds compiled code, which must not hinder its journey.
        expected = operation(A, C)
        got = operation(da.from_array(A, 25), da.from_array(C, 25)).compute()
        np.testing.assert_allclose(got, expected, atol=1e-12)


def test_a_worker_that_stops_midway_costs_only_time(client, tmp_path):
    marker = tmp_path / "stopped"

    def stop_once(block, block_id):
        if block_id == (3, 2) and not marker.exists():
            marker.touch()
            os._exit(1)
        return block

    a = da.from_array(A, 10).map_blocks(stop_once, meta=A[:0, :0])
    got = xkern.exp_matmul(a, da.from_array(C, 10)).compute()
    assert marker.exists()
    np.testing.assert_allclose(got, np.exp(C[:, None] - A).sum(-1), rtol=1e-12)
