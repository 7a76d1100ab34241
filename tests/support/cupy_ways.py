"""Targets on which `cupy-rawkernel` plans a primitive in a given way, on a GPU or emulated."""

import contextlib
import dataclasses

import pytest

import xkern_cupy_rawkernel
from support import cuda_emulator
from support.backends import installed
from support.targets import EXAMPLES, require
from xkern.testing import Target
from xkern_cupy_rawkernel._runtime import gpu_for

EMULATED = [pytest.mark.cuda_toolchain, cuda_emulator.needs_emulator]
MACHINES = [pytest.param("emulated", marks=EMULATED), pytest.param("real", marks=pytest.mark.gpu)]


@contextlib.contextmanager
def forced(machine, primitive, make_plan):
    """A target whose plans for `primitive` are `make_plan(gpu, spec)`."""
    if machine == "real":
        target = require(Target("cupy-rawkernel", "cupy", "cuda", EXAMPLES))
        planners = xkern_cupy_rawkernel.backend.planners
    else:
        target = Target("", examples=max(EXAMPLES // 4, 1))
        planners = cuda_emulator.emulated_backend().planners

    def plan(spec):
        if machine != "real":
            spec = dataclasses.replace(spec, device=cuda_emulator.device_of(cuda_emulator.HOPPER))
        return make_plan(gpu_for(spec.device), spec)

    # A call on host arrays that names no backend must not reach a GPU's kernels.
    with installed("forced", None, devices=frozenset({target.device}), namespaces=None) as backend:
        backend.planners.update({**planners, primitive: plan})
        yield dataclasses.replace(target, backend=backend.name)
