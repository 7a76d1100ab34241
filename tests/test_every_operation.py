"""The table of every operation against every kind of array, layout and type."""

import numpy as np
import pytest

from support.operations import OPERATIONS
from support.targets import require
from xkern._dtypes import working_type
from xkern.testing import Target
from xkern.testing._drawing import LAYOUTS, laid_out, limits, rounded
from xkern.testing._target import KINDS

X = np.array([[0, 1, 2, 1], [1, 0, 1, 2], [2, 1, 0, 1], [1, 2, 1, 0]])
Y = np.array([[2, 1, 1, 0], [0, 0, 3, 1], [1, 1, 1, 1], [0, 3, 0, 1]])


def bare(x, *names):
    """An object with one protocol of the array `x`, and nothing else."""
    members = {name: getattr(x, name) for name in names}
    if "__dlpack__" in members:
        members["__dlpack__"] = lambda self, **keywords: x.__dlpack__(**keywords)
    return type("Bare", (), {"_owner": x, **members})()


DLPACK, CUDA_INTERFACE = ("__dlpack__", "__dlpack_device__"), ("__cuda_array_interface__",)
WRAPPERS = {
    "pandas": ("numpy", "cpu", lambda x: pytest.importorskip("pandas").DataFrame(x)),
    "matrix": ("numpy", "cpu", np.asmatrix),
    "swapped": ("numpy", "cpu", lambda x: x.astype(x.dtype.newbyteorder())),
    "dlpack": ("numpy", "cpu", lambda x: bare(x, *DLPACK)),
    "gpu-dlpack": ("cupy", "cuda", lambda x: bare(x, *DLPACK)),
    "gpu-interface": ("cupy", "cuda", lambda x: bare(x, *CUDA_INTERFACE)),
}
ARRAYS = {f"{name}-{device}": (name, device, lambda x: x) for name, device in KINDS} | WRAPPERS


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize(
    "kind",
    [pytest.param(k, marks=[pytest.mark.gpu] * (v[1] == "cuda")) for k, v in ARRAYS.items()],
)
def test_an_operation_gives_its_kind_of_array_and_the_float64_values(kind, name):
    library, device, wrap = ARRAYS[kind]
    target, operation = require(Target(None, library, device)), OPERATIONS[name]
    expected = operation(X.astype(float), Y.astype(float))
    cases = [("float32", "contiguous")]
    # Adapters differ in how they read layouts. Kernels are compiled for each type, whatever the
    # adapter, so one library on each device goes through those.
    if kind not in WRAPPERS and library in ("numpy", "torch", "cupy", "numba"):
        cases += [("float32", layout) for layout in LAYOUTS[1:]]
    if kind in ("numpy-cpu", "torch-cuda"):
        cases += [(dtype, "contiguous") for dtype in target.floats[1:]]
    for dtype, layout in cases:
        arrays = [wrap(target.array(laid_out(rounded(z, dtype), layout))) for z in (X, Y)]
        got = target.numpy(operation(*arrays))
        assert got.dtype.name == dtype
        error = 100 * np.finfo(working_type(dtype, None)).eps + 2 * float(limits(dtype).eps)
        np.testing.assert_allclose(
            got.astype(float), expected, atol=error * abs(expected).max(), err_msg=layout
        )
