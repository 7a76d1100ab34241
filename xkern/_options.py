"""The keywords that every operation takes, and their defaults."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import math
import numbers
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict, Unpack

from xkern import _dynamo
from xkern._contract import Device


class OptionKeywords(TypedDict, total=False):
    """The options as users spell them. None stands for the default."""

    backend: str | None
    device: str | Sequence[str] | None
    max_memory: int | float | str | None
    compute_dtype: Any
    stream: Any
    threads: int | None
    progress: bool | None


@dataclasses.dataclass(frozen=True)
class Stream:
    """A CUDA stream's handle, with the object that keeps it alive until a backward pass."""

    handle: int
    owner: object = dataclasses.field(default=None, compare=False, repr=False)


class Options(NamedTuple):
    """Checked options. They are part of the key of a cached plan."""

    backend: str | None = None
    device: tuple[Device, ...] | None = None
    max_memory: int | None = None
    compute_dtype: str | None = None
    stream: Stream | None = None
    threads: int | None = None
    progress: bool = False
    explain: bool = False
    """Raise `Explained` in place of running a primitive."""
    namespace: str | None = None
    """The library to route by, where the arrays are views of another library's."""


class _Scope(NamedTuple):
    """What the open blocks have set, and the options that this gives where no variable is set."""

    settings: Mapping[str, Any]
    options: Options
    key: frozenset[tuple[str, Any]] = frozenset()
    """The items of `settings`, in a form that keeps its hash."""

    def updated(self, settings: Mapping[str, Any]) -> _Scope:
        merged = {**self.settings, **settings}
        return _Scope(merged, self.options._replace(**settings), frozenset(merged.items()))


_DEFAULTS = Options()
_OUTERMOST = _Scope({}, _DEFAULTS)
_scoped = contextvars.ContextVar("xkern_options", default=_OUTERMOST)
current_scope = _scoped.get
_VARIABLES = {
    "backend": "XKERN_BACKEND",
    "max_memory": "XKERN_MAX_MEMORY",
    "threads": "XKERN_THREADS",
}
_LITERALS = frozenset({type(None), bool, int, float, str})
_BACKEND, _MAX_MEMORY, _THREADS = (
    x if os.name == "nt" else x.encode() for x in _VARIABLES.values()
)


@contextlib.contextmanager
def options(**keywords: Unpack[OptionKeywords]) -> Iterator[None]:
    """Set default options for the current thread or task, inside a `with` block.

    Blocks nest. A keyword given to an operation wins over a block, and a block wins over the
    variables `XKERN_BACKEND`, `XKERN_MAX_MEMORY` and `XKERN_THREADS`. Giving None here undoes
    an outer setting.

    backend
        A backend's name, or "reference". It runs the call, or `BackendError` says why it cannot.
    device
        Where to compute: "cuda", "cuda:1" or a list. Host arrays stream through it in tiles.
    max_memory
        A bound on scratch and copies, results aside: bytes, or a text such as "512MiB".
    compute_dtype
        "float32" or "float64": the working type, where it should differ from the result's.
    stream
        A torch, CuPy or Numba stream, or an integer handle.
    threads
        CPU threads; by default, the cores that the process may use.
    progress
        Whether to show a bar over tiles or iterations.
    """
    if _dynamo.is_tracing():
        from xkern._interop.torch_compile import open_blocks

        open_blocks.append(keywords)
        try:
            yield
        finally:
            open_blocks.pop()
        return
    scope = _scoped.get().updated(_parse(keywords))
    description = repr(scope.settings) if _dynamo.is_loaded() and _dynamo.is_watching() else None
    token = _scoped.set(scope)
    if description:
        _dynamo.untraced_blocks.append(description)
    try:
        yield
    finally:
        if description:
            _dynamo.untraced_blocks.remove(description)
        _scoped.reset(token)


def resolve(keywords: Mapping[str, Any]) -> Options:
    """The options of a call that was given `keywords`."""
    # `os.environ.get` raises and catches an error for each variable that is not set, which takes
    # a quarter of a small call. `_data` is the dict behind it, unless it has been replaced.
    data = getattr(os.environ, "_data", None)
    scope = _scoped.get()
    if data is None:
        found = _over_environment(scope, *map(os.environ.get, _VARIABLES.values()))
    elif _BACKEND in data or _MAX_MEMORY in data or _THREADS in data:
        found = _over_environment(scope, *map(data.get, (_BACKEND, _MAX_MEMORY, _THREADS)))
    else:
        found = scope.options
    if not keywords:
        return found
    # Equal streams may have different owners, and the cache must keep none of them alive.
    if found.stream is None and _LITERALS.issuperset(map(type, keywords.values())):
        return _overridden_by_literals(found, **keywords)
    return _overridden(found, **keywords)


def environment() -> tuple[tuple[dict[Any, Any], Any, Any], ...] | None:
    """All that `resolve` reads of the environment: dicts, each with a key and its value or None.

    A replacement for `os.environ` that has no such dicts gives None.
    """
    environ = os.environ
    data = getattr(environ, "__dict__", {}).get("_data")
    if type(data) is not dict:
        return None
    variables = [(data, name, data.get(name)) for name in (_BACKEND, _MAX_MEMORY, _THREADS)]
    return (vars(os), "environ", environ), (vars(environ), "_data", data), *variables


def _overridden(found: Options, /, **keywords: Any) -> Options:
    parsed = _parse(keywords)
    return found._replace(**{k: v for k, v in parsed.items() if keywords[k] is not None})


_overridden_by_literals = functools.lru_cache(maxsize=64, typed=True)(_overridden)


def explaining() -> None:
    """Make every later call in the current context stop with its explanation."""
    _scoped.set(_scoped.get().updated({"explain": True}))


def usable_cores() -> int:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _over_environment(scope: _Scope, *texts: str | bytes | None) -> Options:
    found = _from_environment(*texts)
    return found._replace(**scope.settings) if scope.settings else found


@functools.lru_cache(maxsize=8)
def _from_environment(*texts: str | bytes | None) -> Options:
    values = {}
    for (name, variable), given in zip(_VARIABLES.items(), texts, strict=True):
        if given and (text := os.fsdecode(given).strip()):
            value = int(text) if text.isdecimal() and name != "backend" else text
            try:
                values[name] = _PARSERS[name](value)
            except (TypeError, ValueError) as error:
                raise ValueError(f"the variable {variable} is not usable: {error}") from None
    return _DEFAULTS._replace(**values)


def _parse(keywords: Mapping[str, Any]) -> dict[str, Any]:
    parsed = {}
    for name, value in keywords.items():
        if name not in _PARSERS:
            raise TypeError(f"unexpected keyword {name!r}; the options are {', '.join(_PARSERS)}")
        parsed[name] = getattr(_DEFAULTS, name) if value is None else _PARSERS[name](value)
    return parsed


def _backend(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"backend is {value!r}; expected a name from xkern.list_backends()")
    return value


def _devices(value: object) -> tuple[Device, ...]:
    devices = []
    for item in value if isinstance(value, list | tuple) else [value]:
        match = re.fullmatch(r"(cpu|cuda|mps|xpu)(?::(\d+))?", str(item))
        if match is None:
            raise ValueError(f'device is {item!r}; expected "cpu", "cuda" or "cuda:1"')
        # Without an ordinal, any device of the kind will do.
        devices.append(Device(match[1], -1 if match[2] is None else int(match[2])))
    if not devices:
        raise ValueError('device is an empty list; name at least one, such as "cuda"')
    return tuple(devices)


def _size(value: object) -> int:
    expected = 'expected a number of bytes, or a size such as "512MiB" or "2 GB"'
    if isinstance(value, str):
        match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?", value.strip().lower())
        if match is None:
            raise ValueError(f"max_memory is {value!r}; {expected}")
        power = " kmgt".index(match[2] or " ")
        return int(float(match[1]) * (1024 if match[3] else 1000) ** power)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"max_memory is {value!r}; {expected}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"max_memory is {value!r}; {expected}")
    return int(float(value))


def _compute_dtype(value: object) -> str:
    name = getattr(value, "__name__", None) or str(value).rpartition(".")[2]
    if name not in ("float32", "float64"):
        raise ValueError(f'compute_dtype is {value!r}; expected "float32" or "float64"')
    return name


def parse_stream(value: Any) -> Stream:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        if int(value) < 0:
            raise ValueError(f"stream is {value}; a stream's handle is not negative")
        return Stream(int(value))
    if hasattr(value, "__cuda_stream__"):
        return Stream(int(value.__cuda_stream__()[1]), value)
    for name in ("cuda_stream", "ptr", "handle"):
        if hasattr(value, name):
            handle = getattr(value, name)
            return Stream(int(getattr(handle, "value", handle) or 0), value)
    raise TypeError(
        f"stream is {value!r}; expected a torch, CuPy or Numba stream, or an integer handle"
    )


def _threads(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"threads is {value!r}; expected a positive integer")
    if int(value) < 1:
        raise ValueError(f"threads is {value}; expected at least 1, or None for every core")
    return int(value)


def _progress(value: object) -> bool:
    if getattr(value, "ndim", 0) or value not in (True, False):
        raise TypeError(f"progress is {value!r}; expected True or False")
    return bool(value)


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "backend": _backend,
    "device": _devices,
    "max_memory": _size,
    "compute_dtype": _compute_dtype,
    "stream": parse_stream,
    "threads": _threads,
    "progress": _progress,
}
