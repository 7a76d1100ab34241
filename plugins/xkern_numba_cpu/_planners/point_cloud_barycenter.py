"""Plans `point_cloud_barycenter`."""

import functools

from xkern_numba_cpu._sinkhorn.barycenter_plan import plan as plan_arrays
from xkern_numba_cpu._sinkhorn.geometries import on_cloud

plan = functools.partial(on_cloud, plan_arrays)
