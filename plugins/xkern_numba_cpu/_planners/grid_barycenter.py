"""Plans `grid_barycenter`."""

import functools

from xkern_numba_cpu import _sinkhorn_barycenter_plan
from xkern_numba_cpu._sinkhorn_geometries import on_grid

plan = functools.partial(on_grid, _sinkhorn_barycenter_plan.plan)
