"""A GPU, real or emulated, with memory to match."""

import numpy as np
import pytest

from support import cuda_emulator
from xkern.plugin import Device
from xkern_cupy_rawkernel._runtime import gpu_for


class Machine:
    """Moves NumPy arrays to where the kernels of `gpu` can reach them, and back."""

    def __init__(self, device, xp):
        self.device, self.gpu, self.xp = device, gpu_for(device), xp

    def put(self, array):
        return self.xp.array(np.ascontiguousarray(array).reshape(-1).view(np.uint8))

    def address(self, buffer):
        return buffer.ctypes.data if self.xp is np else buffer.data.ptr

    def get(self, buffer, dtype):
        return (buffer if self.xp is np else buffer.get()).view(dtype)


@pytest.fixture(
    params=[
        pytest.param("emulated", marks=[pytest.mark.cuda_toolchain, cuda_emulator.needs_emulator]),
        pytest.param("real", marks=pytest.mark.gpu),
    ]
)
def machine(request):
    if request.param == "real":
        return Machine(Device("cuda"), pytest.importorskip("cupy"))
    return Machine(cuda_emulator.device_of(cuda_emulator.HOPPER), np)
