"""Every kernel that a planner lists compiles without a GPU, and keeps to its floating type."""

import importlib
import re

import numpy as np
import pytest

from xkern_numba_cuda import backend

pytest.importorskip("numba_cuda._version")
pytestmark = pytest.mark.cuda_toolchain

CAPABILITIES = [(7, 5), (8, 0), (9, 0)]
# Several planners may list one kernel.
PASSED = set()

# Converting, moving, loading and storing are how float32 kernels serve float64 arrays.
FLOAT64_ARITHMETIC = re.compile(r"^\s*(?:@\S+\s+)?(?!cvt|mov|ld|st|selp)[a-z][\w.]*\.f64\b.*", re.M)


@pytest.mark.parametrize("primitive", sorted(backend.planners))
def test_kernels_compile(primitive):
    from xkern_numba_cuda._numba import assemble

    kernels = list(importlib.import_module(f"xkern_numba_cuda._planners.{primitive}").kernels())
    assert kernels
    for kernel in (kernel for kernel in kernels if kernel not in PASSED):
        # The source does not depend on the architecture, and later ones accept sm_75's PTX.
        ptx = kernel.ptx(CAPABILITIES[0])
        if not kernel.float64:
            assert not FLOAT64_ARITHMETIC.findall(ptx), kernel
        for capability in CAPABILITIES:
            assert assemble(ptx, capability).startswith(b"\x7fELF"), kernel
        PASSED.add(kernel)


def test_a_promotion_to_float64_is_noticed():
    from xkern_numba_cuda._kernel import Kernel
    from xkern_numba_cuda._memory import load, store

    def ptx(factor):
        def body(x, code):
            store(x, 0, code, load(np.float32, x, 0, code) * factor)

        return Kernel(body, "q q", threads=32, float64=False).ptx((9, 0))

    assert FLOAT64_ARITHMETIC.search(ptx(0.1))
    assert not FLOAT64_ARITHMETIC.search(ptx(np.float32(0.1)))
