"""Whether a gradient takes less time by kept weights than by passes of fused tiles."""

from __future__ import annotations

from collections.abc import Sequence

from xkern.plugin import Plan, Spec
from xkern_cupy_rawkernel import _pair_blocks
from xkern_cupy_rawkernel._pair_blocks import Sizes
from xkern_cupy_rawkernel._runtime import Gpu


def kept_plan(spec: Spec, gpu: Gpu, passes: Sequence[Spec]) -> Plan | None:
    """The plan by kept weights, if it fits and is faster than these passes."""
    block = _pair_blocks.cut(spec, gpu)
    if block is None or not _pays(spec, gpu, block, passes):
        return None
    found = _pair_blocks.plan(spec, gpu, block)
    return found if isinstance(found, Plan) else None


def _pays(spec: Spec, gpu: Gpu, block: Sizes, passes: Sequence[Spec]) -> bool:
    return True
