"""The adapter for PyTorch."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch._C import _functorch
from torch.autograd import forward_ad

from xkern._contract import Array, Device
from xkern._dtypes import ITEMSIZE
from xkern._interop import PLAIN_TENSORS, dlpack, torch_constants, torch_launch
from xkern._interop.library import Access, Library, alignment_of
from xkern._wiring import View

if TYPE_CHECKING:
    from xkern._call import Call, Shape
    from xkern._options import Options

_HUGE_PAGE = 2**21
_NO_MEMORY = (
    "a tensor has no memory; its storage was freed, or it has outlived torch.func.functionalize"
)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_READER = dlpack.reader_of(torch.Tensor)
_transforms_active = torch._C._are_functorch_transforms_active
PLAIN_TENSORS.update(dict.fromkeys(_PLAIN, (_transforms_active, torch.is_grad_enabled)))
_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_tracing = torch._C._is_tracing
_has_storage = torch._C._has_storage
_is_grad_enabled = torch.is_grad_enabled
# Nothing is recorded there, even where gradients are enabled again.
_in_inference = torch.is_inference_mode_enabled
# Looking a method up on a tensor adds half to the time of calling it.
_address, _strides = torch.Tensor.data_ptr, torch.Tensor.stride
_is_zero, _is_neg, _is_conj = torch.Tensor._is_zerotensor, torch.Tensor.is_neg, torch.Tensor.is_conj
# What the code of `torch.compile` allocates with. They skip the dispatcher and its device guard.
_empty_on_host = torch._C._dynamo.guards._empty_strided_cpu
_empty_on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda
# And what guards that code. It compares a tensor's class, dispatch keys, type, device, shape,
# strides and `requires_grad`, and keeps no tensor alive.
_guards = functools.partial(
    torch._C._dynamo.guards.TensorGuards, dynamic_dims_sizes=None, dynamic_dims_strides=None
)


class Torch(Library):
    name = "torch"
    title = "torch"
    matches = True

    @property
    def xp(self) -> Any:
        import array_api_compat.torch

        return array_api_compat.torch

    def kind(self, x: Array) -> Hashable:
        return x.dtype, x.device, x.layout, x.is_nested

    def dtype(self, x: Array) -> str:
        return str(x.dtype).removeprefix("torch.")

    def device(self, x: Array) -> Device:
        kind = x.device.type
        if kind == "cuda" and torch.version.hip:
            kind = "rocm"
        return Device(kind, x.device.index or 0)

    def refusal(self, x: Array) -> str | None:
        if x.is_nested:
            return "is a nested tensor; pad it with torch.nested.to_padded_tensor"
        if x.layout != torch.strided:
            return "is a sparse tensor; make it dense with .to_dense()"
        return None

    def default_float(self) -> str:
        return str(torch.get_default_dtype()).removeprefix("torch.")

    def view(self, x: Array) -> View:
        alignment = alignment_of(x.data_ptr())
        # A lazily negated or conjugated tensor shares memory with its opposite.
        direct = not (x.is_neg() or x.is_conj()) and alignment >= x.element_size()
        return View(tuple(x.shape), x.stride(), self.dtype(x), alignment, direct)

    address = staticmethod(torch.Tensor.data_ptr)

    def scan(self, arrays: Sequence[Array | None]) -> tuple[Hashable, list[int]]:
        key: list[Hashable] = []
        addresses = []
        for x in arrays:
            if x is None:
                key.append(None)
                addresses.append(0)
            else:
                address = x.data_ptr()
                if not address and x.numel() and _are_ordinary([x]):
                    raise ValueError(_NO_MEMORY)
                lazy = x.is_neg() or x.is_conj()
                key.append((x.shape, x.stride(), x.dtype, x.device, address & 15, lazy))
                addresses.append(address)
        return tuple(key), addresses

    def is_plain_on_host(self, x: Array) -> bool:
        return x.is_cpu and not self.refusal(x) and self.only_records([x])

    def extremes(self, x: Array) -> tuple[float, float]:
        least, greatest = torch.aminmax(x.detach())
        return float(least), float(greatest)

    def stream(self, like: Array) -> int:
        # torch.cuda.current_stream builds a Stream object, which takes longer than a launch.
        return torch._C._cuda_getCurrentRawStream(like.get_device())

    def empty(self, shape: Shape, dtype: str, like: Array) -> Array:
        # Without the keyword, torch takes longer to parse the arguments.
        x = torch.empty(size=shape, dtype=getattr(torch, dtype), device=like.device)
        if type(x) is torch.Tensor and x.is_cpu and x.nbytes >= 2 * _HUGE_PAGE:
            return x if self.intercepts([x]) else _with_huge_pages(x)
        return x

    def allocator(self, view: View, device: Device) -> Callable[[Array], Array] | None:
        shape, strides, dtype = tuple(view.shape), tuple(view.strides), getattr(torch, view.dtype)
        if device.kind == "cpu":
            if make := _host_maker(view):
                return lambda like: make()
            return lambda like: _with_huge_pages(_empty_on_host(shape, strides, dtype))
        # It takes no keywords, and parsing those is a third of the time of `torch.empty`.
        anywhere = operator.methodcaller("new_empty_strided", shape, strides)
        if device.kind != "cuda":
            return anywhere
        current_device, ordinal = torch._C._cuda_getDevice, device.ordinal

        def on_gpu(like: Array) -> Array:
            if current_device() == ordinal:
                return _empty_on_current_gpu(shape, strides, dtype)
            return anywhere(like)

        return on_gpu

    def direct_run(
        self, result: View, device: Device, scratch_bytes: int, launch: Any, otherwise: Any
    ) -> Callable[..., Sequence[Array]]:
        if device.kind == "cpu" and not scratch_bytes and (make := _host_maker(result)):
            return torch_launch.on_host(make, launch)
        if device.kind != "cuda":
            return otherwise
        return torch_launch.direct_run(result, device.ordinal, scratch_bytes, launch, otherwise)

    def accessor(self, results: Sequence[View]) -> Callable[..., Access] | None:
        makers: Any = tuple(map(_host_maker, results))
        return functools.partial(_access, makers) if _READER and all(makers) else None

    def number(self, value: float, like: Array, dtype: str | None = None) -> Array:
        return like.new_full((), value, dtype=dtype and getattr(torch, dtype))

    def constant(self, value: float, like: Array, dtype: str | None = None) -> Array:
        if not _are_ordinary((like,)):
            return self.full((), value, dtype or self.dtype(like), like)
        given = value, getattr(torch, dtype) if dtype else like.dtype, like
        # A mode, such as the one that records a rule, sees it as one function.
        if torch.overrides.has_torch_function_unary(like):
            return torch.overrides.handle_torch_function(torch_constants.shared, (like,), *given)
        return torch_constants.shared(*given)

    def positive_or_nan(self, x: Array) -> Array:
        seen = self.glance((x,))
        if not seen or not x.is_floating_point():
            return super().positive_or_nan(x)
        if seen[2]:
            return x + torch.threshold(x.detach(), 0, math.nan).clamp_max_(0)
        return torch.threshold(x, 0, math.nan)

    def from_host(self, value: np.ndarray, like: Array) -> Array:
        if value.ndim == 0:
            return self.full((), value.item(), value.dtype.name, like)
        return torch.tensor(value).to(like.device, non_blocking=True)

    def to_device(self, x: Array, like: Array) -> Array:
        return x.to(like.device)

    def compact(self, x: Array) -> Array:
        distinct = x[(*(slice(None if stride else 1) for stride in x.stride()), ...)]
        copy = torch.empty(distinct.shape, dtype=x.dtype, device=x.device)
        return copy.copy_(distinct.detach()).expand(x.shape)

    def wrote(self, x: Array) -> None:
        if not x.is_inference():
            torch.autograd.graph.increment_version(x)

    @contextlib.contextmanager
    def computing(self, like: Array) -> Iterator[None]:
        kind = like.device.type
        with contextlib.ExitStack() as stack:
            if torch.amp.is_autocast_available(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
            yield

    def detach(self, x: Array) -> Array:
        return x.detach()

    def concrete(self, x: Array) -> bool:
        if is_traced([x]):
            return False
        while _functorch.is_gradtrackingtensor(x):
            x = _functorch.get_unwrapped(x)
        return not (_functorch.is_functorch_wrapped_tensor(x) or is_traced([x]))

    def decide(self, question: Callable[..., bool], *arrays: Array) -> bool:
        if torch.overrides.has_torch_function(arrays):
            return bool(torch.overrides.handle_torch_function(ask, arrays, question, *arrays))
        return question(*arrays)

    def vjp(self, function: Callable[..., Any], *primals: Array) -> tuple[Any, Callable[..., Any]]:
        return _autograd().vjp(function, *primals)

    def records(self, arrays: Sequence[Array | None]) -> bool:
        if forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
            return True
        recording = torch.is_grad_enabled() and not _in_inference()
        return recording and any(x is not None and x.requires_grad for x in arrays)

    def intercepts(self, arrays: Sequence[Array | None]) -> bool:
        if forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
            return True
        if torch.is_grad_enabled():
            for x in arrays:
                if x is not None and x.requires_grad:
                    return True
        return not _are_ordinary(arrays)

    def only_records(self, arrays: Sequence[Array | None]) -> bool:
        return forward_ad._current_level < 0 and _are_ordinary(arrays)

    def glance(self, arrays: Sequence[Array | None]) -> tuple[Hashable, list[int], bool] | None:
        # One loop does the work of `only_records`, `scan` and `records`, in half the time.
        if _transforms_active() or _dispatch_modes() or _jit_tracing():
            return None
        if forward_ad._current_level >= 0:
            return None
        key: list[Hashable] = []
        addresses = []
        recording, recorded = _is_grad_enabled(), False
        try:
            for x in arrays:
                if x is None:
                    key.append(None)
                    addresses.append(0)
                    continue
                if type(x) not in _PLAIN or x.is_meta or _is_zero(x):
                    return None
                address, lazy = _address(x), _is_neg(x) or _is_conj(x)
                if not address and x.numel():
                    return None
                key += x.shape, _strides(x), x.dtype, x.device, address & 15, lazy
                addresses.append(address)
                if recording and x.requires_grad:
                    recording, recorded = False, not _in_inference()
        except RuntimeError:
            # It is sparse or nested, or a wrapper without storage.
            return None
        return tuple(key), addresses, recorded

    def matcher(self, arrays: Sequence[Array]) -> Callable[[Sequence[Any]], list[int] | None]:
        expected = [(at, _guards(x).check, _address(x) & 15) for at, x in enumerate(arrays)]
        tracked, recording = any(x.requires_grad for x in arrays), _is_grad_enabled()
        # One guard of several tensors is faster, but refuses the same tensor twice.
        check_pair = len(arrays) == 2 and arrays[0] is not arrays[1] and _guards(*arrays).check
        x_bits, y_bits = expected[0][2], expected[-1][2]

        def match(arrays: Sequence[Any]) -> list[int] | None:
            if _transforms_active() or _dispatch_modes() or _jit_tracing():
                return None
            if forward_ad._current_level >= 0 or (tracked and _is_grad_enabled() != recording):
                return None
            # What has a shape and an address also has strides, so a check can take it.
            try:
                if check_pair:
                    x, y = arrays
                    first, second = _address(x), _address(y)
                    alike = first and second and first & 15 == x_bits and second & 15 == y_bits
                    return [first, second] if alike and check_pair(x, y) else None
                addresses = []
                for at, check, low_bits in expected:
                    address = _address(arrays[at])
                    if not address or address & 15 != low_bits or not check(arrays[at]):
                        return None
                    addresses.append(address)
            except (RuntimeError, TypeError):
                return None
            return addresses

        return match

    def record(
        self, call: Call, operands: Sequence[Array | None], made: Sequence[Array], options: Options
    ) -> Sequence[Array]:
        return _autograd().record((call, options), made, *operands)

    def keeper(self, call: Call, operands: Sequence[Array | None], options: Options) -> Any:
        return call.primitive.keeping and _autograd().keeper_for(call, operands, options)

    def recording_numbers(
        self, call: Call, operands: Sequence[Array | None], count: int, options: Options, run: Any
    ) -> Any:
        from xkern._interop.torch_known import KnownCall

        return KnownCall(call, operands, count, options, run)

    def run_intercepted(
        self, call: Call, operands: Sequence[Array | None], options: Options
    ) -> Sequence[Array]:
        return _autograd().run_intercepted(call, operands, options)


def ask(question: Callable[..., bool], *arrays: Array) -> bool:
    """What a mode of torch's functions sees of `Torch.decide`."""
    return question(*arrays)


@functools.cache
def _autograd() -> Any:
    """The module that imports this one. An import statement takes a microsecond each time."""
    from xkern._interop import torch_autograd

    return torch_autograd


def _host_maker(view: View) -> Callable[[], Array] | None:
    """None for an array that is to have huge pages."""
    if math.prod(view.shape) * ITEMSIZE[view.dtype] >= 2 * _HUGE_PAGE:
        return None
    layout = tuple(view.shape), tuple(view.strides), getattr(torch, view.dtype)
    return functools.partial(_empty_on_host, *layout)


def _access(
    makers: tuple[Callable[[], Array], ...], operands: Sequence[Array | None], finish: Any
) -> Access:
    probes: list[tuple[Callable[[], object], object]] = [
        (_transforms_active, False),
        (_dispatch_modes, 0),
        (_jit_tracing, False),
        (functools.partial(vars(forward_ad).get, "_current_level"), -1),
    ]
    if finish:
        hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, True)
        probes += (_is_grad_enabled, True), (_in_inference, False), (hooks, None)
    elif any(x is not None and x.requires_grad for x in operands):
        probes.append((_is_grad_enabled, False))
    checks = tuple(None if x is None else _guards(x).check for x in operands)
    return Access(checks, _address, _READER, makers, tuple(probes), finish)


@functools.cache
def _madvise() -> Any:
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return prototype(("madvise", ctypes.CDLL(None)))


def _with_huge_pages(x: Array) -> Array:
    """As NumPy does. Faulting in small pages can take longer than the kernel that fills them."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -_address(x) % mmap.PAGESIZE
        _madvise()(_address(x) + skipped, x.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return x


def _are_ordinary(arrays: Sequence[Array | None]) -> bool:
    """Whether nothing transforms or traces them, and they hold their own values.

    Autograd's symbolic zeros do not, nor do tensors that have outlived a transform of `torch.func`.
    """
    if _transforms_active() or _dispatch_modes() or _jit_tracing():
        return False
    for x in arrays:
        if x is not None and (
            type(x) not in _PLAIN or x.is_meta or x._is_zerotensor() or not _has_storage(x)
        ):
            return False
    return True


def is_traced(arrays: Sequence[Array | None]) -> bool:
    """Whether `arrays` may have no memory, or something must see each operator applied to them."""
    if _dispatch_modes() or _jit_tracing():
        return True
    return any(x is not None and (type(x) not in _PLAIN or x.is_meta) for x in arrays)


LIBRARY = Torch()
