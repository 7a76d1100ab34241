"""Serial kernels that are called by address on a record, as `_pool` runs them."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from xkern_numba_cpu._jit import kernel
from xkern_numba_cpu._simd import pointer, select, stack
from xkern_numba_cpu._trace import Value, builder, cast, traced

FLAGGED, RAISED = 1, 2


class Parameters:
    """The record that a task gets. A field is `int`, `float`, or an array such as `(int, 3)`."""

    def __init__(self, **fields: Any) -> None:
        self._fields = {
            name: kind if isinstance(kind, tuple) else (kind, ()) for name, kind in fields.items()
        }
        formats = {int: "i8", float: "f8"}
        layout = [(name, formats[kind], shape) for name, (kind, shape) in self._fields.items()]
        self.dtype = np.dtype(layout, align=True)

    def bind(self, **constants: Any) -> Callable[..., bytes]:
        """Fix the last fields by name. The result packs the first ones, given flat and in order."""
        names = list(self._fields)
        free = names[: len(names) - len(constants)]
        if set(names[len(free) :]) != set(constants):
            raise TypeError(f"expected the last fields of {names}, not {list(constants)}")
        record = np.zeros((), self.dtype)
        for name, value in constants.items():
            record[name] = value
        codes = {int: "q", float: "d"}
        head = struct.Struct("".join(f"{record[n].size}{codes[self._fields[n][0]]}" for n in free))
        pack, tail = head.pack, record.tobytes()[head.size :]
        return lambda *values: pack(*values) + tail


class Task:
    """A function `(record, index, worker)` that returns nothing or a bool, compiled at need."""

    def __init__(self, function: Any, parameters: Parameters, options: dict[str, Any]) -> None:
        self.dispatcher = kernel(function, no_cpython_wrapper=True, **options)
        self._parameters = parameters
        self._address = 0

    # Before Python 3.12, `cached_property` holds a lock that a fork could leave locked.
    @property
    def address(self) -> int:
        """The address of the machine code, which `invoke` can call."""
        if not self._address:
            with global_compiler_lock:
                arguments = numba.from_dtype(self._parameters.dtype), types.int64, types.int64
                self.dispatcher.compile(arguments)
                code = self.dispatcher.overloads[arguments]
                self._address = code.library.get_pointer_to_function(code.fndesc.llvm_func_name)
        return self._address


def task(parameters: Parameters, **options: Any) -> Callable[[Any], Task]:
    """Make a `Task`, cached like a `kernel` and with the same options. It must not raise."""
    return lambda function: Task(function, parameters, options)


@traced
def invoke(function: Any, record: Any, index: Any, worker: Any) -> Any:
    """Call a task by its address and its record's. Gives 1 if it returns true, 2 if it raises."""
    result, exception = stack(1, types.int64), stack(1, types.int64)
    result[0] = 0
    numbers = cast(index, types.int64), cast(worker, types.int64)
    arguments = [x.ir for x in (result, exception, pointer(record, types.uint8), *numbers)]
    prototype = ir.FunctionType(ir.IntType(32), [x.type for x in arguments])
    code = builder().call(builder().inttoptr(function.ir, prototype.as_pointer()), arguments)
    status = Value(types.int32, code)
    raised = (status != 0) & (status != -2)  # Numba's codes for returning a value, and None.
    return select(raised, RAISED, cast(result[0] != 0, types.int64))


@intrinsic
def data_address(context: Any, holder: Any) -> Any:
    """The address of the contents of a record, an array, bytes or a bytearray; or an address."""

    def lower(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        data = arguments[0]
        if isinstance(holder, types.Integer):
            return data
        if not isinstance(holder, types.Record):
            data = cgutils.create_struct_proxy(holder)(context, b, value=data).data
        return b.ptrtoint(data, ir.IntType(64))

    return types.int64(holder), lower


@traced
def atomic_load(p: Any, index: Any) -> Any:
    """Read an int64 that other threads write."""
    b = builder()
    return Value(types.int64, b.load_atomic((p + index).ir, "seq_cst", 8))


@traced
def atomic_add(p: Any, index: Any, x: Any) -> Any:
    """Add to an int64, and return what it was."""
    x = cast(x, types.int64)
    return Value(types.int64, builder().atomic_rmw("add", (p + index).ir, x.ir, "seq_cst"))


@traced
def atomic_exchange(p: Any, index: Any, x: Any) -> Any:
    """Write an int64, and return what it was."""
    x = cast(x, types.int64)
    return Value(types.int64, builder().atomic_rmw("xchg", (p + index).ir, x.ir, "seq_cst"))
