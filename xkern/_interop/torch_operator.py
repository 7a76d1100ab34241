"""The one torch operator that stands for every call of a primitive in a traced graph.

`xkern::run(operands, sizes, key)` takes the call's tensors, the lengths in `Call.sizes`, which
may be symbolic, and a text under which this process remembers the rest of the call. The text is
the same in each run of a program, so that the compiler's disk cache keeps working.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Sequence

import torch

from xkern._call import Call
from xkern._contract import Array
from xkern._interop.torch_arrays import LIBRARY
from xkern._interop.torch_autograd import Recorded, compute
from xkern._options import Options
from xkern._runners import Operands

_keys: dict[tuple[Call, Options], str] = {}
_calls: dict[str, tuple[Call, Options]] = {}
_insertion = threading.Lock()


def arguments(
    call: Call, operands: Operands, options: Options
) -> tuple[list[Array | None], list[int], str]:
    """What the operator takes in order to run `call`."""
    entry = call._replace(sizes=tuple((label, 0) for label, _ in call.sizes)), options
    with _insertion:
        if entry not in _keys:
            key = _describe(*entry)
            while key in _calls:
                key += "+"
            _keys[entry], _calls[key] = key, entry
    return list(operands), [length for _, length in call.sizes], _keys[entry]


def _describe(call: Call, options: Options) -> str:
    given = {name: value for name, value in options._asdict().items() if value is not None}
    text = f"{call.primitive} {call[1:]} {given}"
    # Generated code quotes the key, so it keeps to harmless characters, and to no address.
    return re.sub(r"[^\w.,:=()+-]+", "", re.sub(r" at 0x\w+|FrozenMap", "", text), flags=re.ASCII)


def _look_up(sizes: Sequence[int], key: str) -> tuple[Call, Options]:
    if key not in _calls:
        raise RuntimeError(
            "this graph calls xkern but was traced in another process; trace it again in this one"
        )
    call, options = _calls[key]
    if sizes:
        labels = (label for label, _ in call.sizes)
        call = call._replace(sizes=tuple(zip(labels, sizes, strict=True)))
    return call, options


def _real(operands: Operands, sizes: Sequence[int], key: str) -> list[Array]:
    call, options = _look_up(sizes, key)
    with torch.no_grad():
        return compute(call, operands, options)


def _fake(operands: Operands, sizes: Sequence[int], key: str) -> list[Array]:
    call, _ = _look_up(sizes, key)
    like = next(x for x in operands if x is not None)
    shapes = call.result_shapes(None if x is None else x.shape for x in operands)
    pairs = zip(shapes, call.result_dtypes, strict=True)
    return [like.new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in pairs]


def _differentiable(operands: Operands, sizes: Sequence[int], key: str) -> list[Array]:
    """For graphs that are differentiated after they were traced."""
    if LIBRARY.records(operands):
        return list(Recorded.apply(*_look_up(sizes, key), *operands))
    with torch._C._AutoDispatchBelowAutograd():
        return OPERATOR(operands, sizes, key)


_library = torch.library.Library("xkern", "DEF")
_library.define(
    "run(Tensor?[] operands, SymInt[] sizes, str key) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
_library.impl("run", _real, "CompositeExplicitAutograd")
_library.impl("run", _differentiable, "Autograd")
torch.library.register_fake("xkern::run", _fake, lib=_library)

OPERATOR = torch.ops.xkern.run.default
