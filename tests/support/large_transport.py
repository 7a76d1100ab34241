"""Every transport operation on every kind of cost, for tests of streaming and of Dask."""

import numpy as np

import xkern
from support.transport import histograms, squared_distances

_RNG = np.random.default_rng(0)
_X, _Y, _V = _RNG.random((3, 12, 2))
_A, _B, _STACKS = histograms(_RNG, 3, 12), histograms(_RNG, 3, 12), histograms(_RNG, 2, 3, 12)

COSTS = {
    "array": lambda convert: convert(squared_distances(_X, _X)),
    "grid": lambda convert: xkern.Grid((3, 4)),
    "cloud": lambda convert: xkern.PointCloud(convert(_X), convert(_Y)),
}


def every_result(kind, convert, **options):
    """The results for a cost of that kind, with `convert` applied to each array."""
    cost, (a, b, v, stacks) = COSTS[kind](convert), map(convert, (_A, _B, _V, _STACKS))
    keywords = {"eps": 0.5, "tol": 1e-9, **options}
    t = xkern.sinkhorn(cost, a, b, **keywords)
    return [
        *(t.value, t.f, t.converged, t.cost, t.plan(), *t.marginals),
        t.apply(v, transpose=True),
        *([t.map(), t.map(v[:5])] if kind == "cloud" else []),
        xkern.sinkhorn(cost, a, b, rho=1.0, n_iter=3, **keywords).value,
        xkern.sinkhorn_divergence(cost, a, b, **keywords),
        xkern.barycenter(cost, stacks, debias=True, n_iter=3, **keywords).histogram,
    ]
