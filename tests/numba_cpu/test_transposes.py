"""`copy_transposed` takes one of several ways by the sizes and pitches."""

import itertools

import numpy as np
import pytest

from xkern_numba_cpu._jit import kernel
from xkern_numba_cpu._simd import pointer
from xkern_numba_cpu._trace import traced
from xkern_numba_cpu._transposes import copy_transposed


@traced
def _traced_copy(*arguments):
    copy_transposed(*arguments)


@kernel
def _copy(source, source_pitch, lines, count, target, target_pitch, like):
    source, target = pointer(source, like), pointer(target, like)
    _traced_copy(source, source_pitch, lines, count, target, target_pitch)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("margins", [(0, 0), (0, 3), (1, 0), (2, 1)], ids=str)
def test_every_shape_moves_its_own_elements_and_no_others(margins, dtype):
    sizes = [*range(1, 20), 31, 32, 33, 50]
    for lines, count in itertools.product(sizes, repeat=2):
        source = np.arange(lines * (count + margins[0]), dtype=dtype).reshape(lines, -1)
        target, wanted = np.full((2, count + 2, lines + margins[1]), -1, dtype)
        wanted[1:-1, :lines] = source[:, :count].T
        given = source.ctypes.data, source.shape[1], lines, count
        _copy(*given, target[1:].ctypes.data, target.shape[1], dtype(0))
        np.testing.assert_array_equal(target, wanted)
