"""Reads another library's arrays in traced code, through DLPack's table of C functions."""

from __future__ import annotations

from typing import Any

from numba.core import types

from xkern_numba_cpu._objects import TYPE, item, none, python, size, words
from xkern_numba_cpu._simd import address_of, minimum, pointer, stack
from xkern_numba_cpu._trace import call_at, span, when

READERS: dict[type, int] = {}
"""The `reader` of the `Access`, for each class that a known call has had."""
MOST_TENSORS = 16
"""Only so many of the first operands are read."""

# The words of a `DLTensor`, and one that tells whether it was filled in.
_DATA, _, _RANK_AND_TYPE, _SHAPE, _STRIDES, _OFFSET, _FOUND, _WORDS = range(8)


def read_tensors(readers: Any, ndarray: Any, operands: Any) -> Any:
    """What `Tensor` takes, for a tuple of any objects."""
    tensors = stack(MOST_TENSORS * _WORDS, types.int64)
    for index in span(0, minimum(size(operands), MOST_TENSORS)):
        x, tensor = item(operands, index), tensors + index * _WORDS
        tensor[_FOUND] = 0
        with when((x != none()) & (words(x)[TYPE] != ndarray)):
            reader = python("PyDict_GetItem", readers, words(x)[TYPE])
            with when(reader != 0):
                function = python("PyLong_AsSsize_t", reader)
                tensor[_FOUND] = call_at(function, types.int32, x, address_of(tensor)) == 0
                with when(tensor[_FOUND] == 0):
                    python("PyErr_Clear", result=None)
    return tensors


class Tensor:
    """What was read of an operand. The other fields mean nothing unless it was `found`."""

    def __init__(self, tensors: Any, index: Any) -> None:
        own = tensors + minimum(index, MOST_TENSORS - 1) * _WORDS
        self.found = (index < MOST_TENSORS) & (own[_FOUND] != 0) & (own[_DATA] != 0)
        self.address, self.rank_and_type = own[_DATA] + own[_OFFSET], own[_RANK_AND_TYPE]
        self.rank = pointer(own + _RANK_AND_TYPE, types.int32)[0]
        self.shape, self.strides = own[_SHAPE], own[_STRIDES]
