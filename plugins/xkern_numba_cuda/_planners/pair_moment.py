"""`pair_moment`. All three pair primitives share one planner."""

from collections.abc import Iterator

from xkern_numba_cuda._kernel import Kernel
from xkern_numba_cuda._pair_operands import Variant
from xkern_numba_cuda._pair_plan import plan
from xkern_numba_cuda._pair_rows import rows

__all__ = ["kernels", "plan"]


def kernels() -> Iterator[Kernel]:
    yield rows(Variant("moment", None, offsets=True, outputs=128))
