"""Plans `point_cloud_steps`."""

import functools

from xkern_numba_cpu import _sinkhorn_plan
from xkern_numba_cpu._sinkhorn_geometries import on_cloud

plan = functools.partial(on_cloud, _sinkhorn_plan.plan)
