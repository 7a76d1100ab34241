"""Plans `grid_barycenter`."""

import functools

from xkern_numba_cpu._sinkhorn.barycenter_plan import plan as plan_arrays
from xkern_numba_cpu._sinkhorn.geometries import on_grid

plan = functools.partial(on_grid, plan_arrays)
