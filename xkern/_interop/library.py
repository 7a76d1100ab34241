"""What the core needs of an array library. The defaults use the array API alone."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from xkern._contract import Array, Device
from xkern._wiring import MAX_ALIGNMENT, View

if TYPE_CHECKING:
    from xkern._call import Call, Shape
    from xkern._options import Options


class Access(NamedTuple):
    """Native functions by which native code handles the host arrays of one call."""

    checks: tuple[Callable[[object], bool] | None, ...]
    """For each operand, whether an object is laid out like it and as plain. Alignment is aside.

    It ends the process on a tensor that has no shape or strides, and which `reader` refuses.
    """
    address: Callable[[Array], int]
    reader: int
    """The address of the library's `dltensor_from_py_object_no_sync`, as DLPack defines it."""
    makers: tuple[Callable[[], Array], ...]
    """Of the results."""
    probes: tuple[tuple[Callable[[], object], object], ...]
    """Each returns its value while the call is plain, and recorded only if it has a `finish`."""
    finish: Callable[[Any, Any], tuple[Array, ...]] | None
    """It records the new results, given them and the operands."""


class Library:
    """An adapter for one array library. `like` is always an array on the device meant."""

    name: str
    """The namespace that backends route by."""
    title: str
    """What messages call it."""
    addressable = True
    """Whether kernels can reach its arrays' memory."""
    mutable = True
    has_namespace = True
    matches = False
    """Whether it has a `matcher`."""
    lazy = False
    """Whether its arrays are graphs of blocks, to each of which the options apply."""

    @property
    def xp(self) -> Any:
        """Its array-API namespace."""
        raise NotImplementedError

    # Reading arrays.

    def kind(self, x: Array) -> Hashable:
        """A cheap key that decides `dtype`, `device` and `refusal`."""
        return x.dtype, self.device(x)

    def dtype(self, x: Array) -> str:
        return str(x.dtype.name)

    def device(self, x: Array) -> Device:
        raise NotImplementedError

    def place(self, x: Array) -> str | None:
        """The device's name, which a call's arrays must share; None if it could be on any."""
        return str(self.device(x))

    def refusal(self, x: Array) -> str | None:
        """What is wrong with an array that no operation takes, and the remedy."""
        return None

    def is_number(self, x: Array) -> bool:
        """Whether `x` stands for a Python number, and so never widens a result."""
        return False

    def default_float(self) -> str:
        return "float64"

    def view(self, x: Array) -> View:
        return View.contiguous(x.shape, self.dtype(x))

    def address(self, x: Array) -> int:
        return 0

    def scan(self, arrays: Sequence[Array | None]) -> tuple[Hashable, list[int]]:
        """A cheap key that decides the arrays' views and device, and their addresses."""
        key = tuple(None if x is None else (self.view(x), self.device(x)) for x in arrays)
        return key, [0 if x is None else self.address(x) for x in arrays]

    def is_plain_on_host(self, x: Array) -> bool:
        """Whether `x` is a dense array in host memory, which nothing traces or transforms."""
        return False

    def extremes(self, x: Array) -> tuple[float, float]:
        """The least and the greatest entry, or NaN if any is. It waits for the device."""
        return float(self.xp.min(x)), float(self.xp.max(x))

    def stream(self, like: Array) -> int:
        """The handle of the stream on which the library would now work."""
        return 0

    # Making and writing arrays.

    def native_dtype(self, name: str) -> Any:
        return getattr(self.xp, name)

    def empty(self, shape: Shape, dtype: str, like: Array) -> Array:
        return self.xp.empty(shape, dtype=self.native_dtype(dtype), device=like.device)

    def allocator(self, view: View, device: Device) -> Callable[[Array], Array] | None:
        """A faster `empty` for a contiguous `view`, if any. Off the host, `like` has that type."""
        return None

    def direct_run(
        self, result: View, device: Device, scratch_bytes: int, launch: Any, otherwise: Any
    ) -> Callable[..., Sequence[Array]]:
        """A faster `otherwise`: a runner of `launch` on the current stream, without `out`."""
        return otherwise

    def accessor(self, results: Sequence[View]) -> Callable[..., Access] | None:
        """What makes the `Access`, from host operands that `glance` takes and its `finish`."""
        return None

    def full(self, shape: Shape, value: float, dtype: str, like: Array) -> Array:
        return self.xp.full(shape, value, dtype=self.native_dtype(dtype), device=like.device)

    def number(self, value: float, like: Array, dtype: str | None = None) -> Array:
        """A 0-d array, by default of the type of `like`."""
        return self.full((), value, dtype or self.dtype(like), like)

    def constant(self, value: float, like: Array, dtype: str | None = None) -> Array:
        """A `number` that calls may share, as it is never written or handed to the user."""
        return self.number(value, like, dtype)

    def positive_or_nan(self, x: Array) -> Array:
        """`x`, with NaN where it is not positive."""
        # Selecting NaN in place of x would give it a gradient of 0.
        return x + self.xp.where(x > 0, self.xp.zeros_like(x), math.nan)

    def from_host(self, value: np.ndarray, like: Array) -> Array:
        """A copy of `value` on the device of `like`."""
        if value.ndim == 0:
            return self.full((), value.item(), value.dtype.name, like)
        return self.xp.asarray(value, device=like.device)

    def to_device(self, x: Array, like: Array) -> Array:
        """A host array of this library on the device of `like`."""
        return x.to_device(like.device)

    def compact(self, x: Array) -> Array:
        """A direct, contiguous copy, in which broadcast axes stay broadcast."""
        raise NotImplementedError

    def writable(self, x: Array) -> bool:
        return self.mutable

    def assign(self, target: Array, value: Array) -> None:
        target[...] = value

    def wrote(self, x: Array) -> None:
        """Tell the library that a kernel changed `x`."""

    def computing(self, like: Array) -> contextlib.AbstractContextManager[Any]:
        """The setting in which array code computes exactly what it says, on the right device."""
        return contextlib.nullcontext()

    # Derivatives and tracing.

    def detach(self, x: Array) -> Array:
        """`x` as a constant, through which no derivative passes."""
        return x

    def concrete(self, x: Array) -> bool:
        """Whether the values of `x` can be read now."""
        return True

    def decide(self, question: Callable[..., bool], *arrays: Array) -> bool:
        """`question(*arrays)`, for a derivative rule that branches on concrete values.

        A replay of the rule asks again, so `question` may hold no arrays of its own.
        """
        return question(*arrays)

    def vjp(self, function: Callable[..., Any], *primals: Array) -> tuple[Any, Callable[..., Any]]:
        """The value of `function`, and its pull-back, which can itself be differentiated."""
        raise NotImplementedError(f"xkern cannot differentiate {self.title} arrays")

    def records(self, arrays: Sequence[Array | None]) -> bool:
        """Whether a call on `arrays` is being recorded for a derivative."""
        return False

    def intercepts(self, arrays: Sequence[Array | None]) -> bool:
        """Whether a call on `arrays` is being recorded or traced."""
        return False

    def only_records(self, arrays: Sequence[Array | None]) -> bool:
        """Whether an intercepted call may run as a plain one, and go to `record` afterwards."""
        return False

    def glance(self, arrays: Sequence[Array | None]) -> tuple[Hashable, list[int], bool] | None:
        """A key and addresses like those of `scan`, and whether a call must go to `record`.

        None if more than that may intercept the call, or if some array has no layout. One of
        `arrays` is this library's. The others may be any objects, for which the answer is None.
        """
        if len({type(x) for x in arrays if x is not None}) > 1:
            return None
        if self.intercepts(arrays):
            return None
        try:
            key, addresses = self.scan(arrays)
        except Exception:
            return None
        return key, addresses, False

    def matcher(self, arrays: Sequence[Array]) -> Callable[[Sequence[Any]], list[int] | None]:
        """A faster `glance` for arrays like these, which are recorded only if these would be now.

        It gives only the addresses, and may refuse any call. Its arguments must have shapes.
        """
        raise NotImplementedError

    def record(
        self, call: Call, operands: Sequence[Array | None], made: Sequence[Array], options: Options
    ) -> Sequence[Array]:
        """The new arrays `made` as the differentiable results of `call`."""
        raise NotImplementedError(f"xkern cannot record {self.title} arrays")

    def keeper(self, call: Call, operands: Sequence[Array | None], options: Options) -> Any:
        """A `torch_keeping.Keeper`, which is offered such calls before they go to `record`."""
        return None

    def recording_numbers(
        self, call: Call, operands: Sequence[Array | None], count: int, options: Options, run: Any
    ) -> Any:
        """A `torch_known.KnownCall` for `run`, a runner of `_by_value` for `count` arrays."""
        return None

    def run_intercepted(
        self, call: Call, operands: Sequence[Array | None], options: Options
    ) -> Sequence[Array]:
        raise NotImplementedError(f"xkern cannot record or trace {self.title} arrays")


def strided_view(shape: Shape, byte_strides: Sequence[int], dtype: np.dtype, address: int) -> View:
    """The view of an array that is described as NumPy describes its own."""
    size = dtype.itemsize
    strides = [stride if n > 1 else 0 for n, stride in zip(shape, byte_strides, strict=True)]
    if not dtype.isnative or any(offset % size for offset in (address, *strides)):
        return View(shape, tuple(strides), dtype.name, 1, direct=False)
    return View(shape, tuple(s // size for s in strides), dtype.name, alignment_of(address))


def alignment_of(address: int) -> int:
    bits = address | MAX_ALIGNMENT
    return bits & -bits


def numpy_dtype(name: str) -> np.dtype:
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)
