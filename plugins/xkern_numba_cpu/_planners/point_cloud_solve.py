"""Plans `point_cloud_solve`."""

import functools

from xkern_numba_cpu._sinkhorn.geometries import on_cloud
from xkern_numba_cpu._sinkhorn.plan import plan as plan_arrays

plan = functools.partial(on_cloud, plan_arrays)
