"""Plans `grid_solve`."""

import functools

from xkern_numba_cpu._sinkhorn.geometries import on_grid
from xkern_numba_cpu._sinkhorn.plan import plan as plan_arrays

plan = functools.partial(on_grid, plan_arrays)
