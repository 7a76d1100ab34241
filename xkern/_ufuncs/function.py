"""A user's Python function on its way to a compiler."""

from __future__ import annotations

import contextlib
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from xkern._ufuncs.signatures import Signature

_ESCAPES = re.compile(r"\x1b\[[0-9;]*m")
_CAUSE_WIDTH = 200


class CompileError(TypeError):
    """A user's function cannot be compiled. Users catch it as a `TypeError`."""


class UserFunction:
    """The `function` of the primitives `map`, `fold`, `accumulate` and `gufunc`.

    It hashes by identity. The globals and closure variables that it reads are frozen once, so that
    every backend and every type sees the same values.
    """

    def __init__(self, python: Any, options: Mapping[str, Any]) -> None:
        self.python: Any = python
        self.name: str = python.__name__
        self.options = dict(options)
        """Keywords for Numba's compiler."""
        self.vjp: Callable[..., Any] | None = None
        self.signatures: tuple[Signature, ...] = ()
        self._frozen: dict[Any, dict[str, Any]] = {}
        self._linked: dict[Any, Any] = {}

    def __repr__(self) -> str:
        return self.name

    def _freeze(self, python: Any = None) -> dict[str, Any]:
        """Remember the values of the names that the function reads and that exist by now."""
        python = python or self.python
        frozen = self._frozen.setdefault(python, {})
        for name in _names(python.__code__) & python.__globals__.keys():
            frozen.setdefault(name, python.__globals__[name])
        for name, cell in zip(python.__code__.co_freevars, python.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                frozen.setdefault(f".{name}", cell.cell_contents)
        return frozen

    def linked(self, jit: Callable[..., Any]) -> Any:
        """`jit(function, **options)`, where the Python functions that it calls get the same."""
        if jit not in self._linked:
            self._linked[jit] = self._link(self.python, jit, {})
        return self._linked[jit]

    def _as_callee(self, jit: Callable[..., Any]) -> Any:
        """What compiled code calls in place of the ufunc: it casts to the signatures, if any."""
        if not self.signatures or self.signatures[0].boxed:
            return self.linked(jit)
        if (jit, "callee") not in self._linked:
            from xkern._ufuncs.casting import with_casts

            self._linked[jit, "callee"] = with_casts(self, jit)
        return self._linked[jit, "callee"]

    def _link(
        self, python: Any, jit: Callable[..., Any], done: dict[Any, Any], declared: Any = None
    ) -> Any:
        """`declared` is the dispatcher with signatures, if any, that `python` belongs to."""
        from numba.core.registry import CPUDispatcher

        from xkern._ufuncs.typed_helpers import ReadOnlyVariants, takes_declared_arrays

        if python in done:
            return done[python]
        code, namespace = python.__code__, dict(python.__globals__)
        cells = {f".{name}": types.CellType() for name in code.co_freevars}
        copy = types.FunctionType(
            code, namespace, python.__name__, python.__defaults__, tuple(cells.values())
        )
        if declared is None:
            done[python] = jit(copy, **(self.options if python is self.python else {}))
        else:
            done[python] = ReadOnlyVariants(copy, declared)
        on_cpu = isinstance(done[python], CPUDispatcher)
        for name, value in self._freeze(python).items():
            other = getattr(value, "_function", None)
            if isinstance(other, UserFunction) and other is not self:
                value = other._as_callee(jit)
            elif on_cpu and takes_declared_arrays(value):
                value = self._link(value.py_func, jit, done, value)
            elif callee := _callee(value):
                value = self._link(callee, jit, done)
            if name in cells:
                cells[name].cell_contents = value
            else:
                namespace[name] = value
        return done[python]

    def refusal(self, dtypes: Sequence[str], cause: str) -> CompileError:
        return CompileError(f"{self.name} cannot be compiled for ({', '.join(dtypes)}): {cause}")

    @contextlib.contextmanager
    def compiling(self, dtypes: Sequence[str]) -> Iterator[None]:
        """Turn a failure to compile for arguments of `dtypes` into a short `TypeError`."""
        try:
            yield
        except CompileError:
            raise
        except Exception as error:
            if not _is_numbas(error):
                raise
            raise self.refusal(dtypes, _cause(error)) from None


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*inner)


def _callee(value: Any) -> Any:
    """The Python function to compile in place of `value`; None if Numba can call it as it is."""
    if isinstance(getattr(value, "_function", None), UserFunction):
        return value._function.python
    if "cuda" in type(value).__module__.split(".") and hasattr(value, "py_func"):
        return value.py_func
    if not isinstance(value, types.FunctionType):
        return None
    from numba.core.registry import cpu_target

    # A function that Numba knows has an overload, which its Python body may only stand in for.
    cpu_target.target_context.refresh()
    with contextlib.suppress(ValueError):
        cpu_target.typing_context.resolve_value_type(value)
        return None
    return value


def _is_numbas(error: BaseException) -> bool:
    if type(error).__module__.startswith("numba"):
        return True
    trace = error.__traceback__
    while trace is not None:
        if trace.tb_frame.f_globals.get("__name__", "").startswith("numba."):
            return True
        trace = trace.tb_next
    return False


def _cause(error: Exception) -> str:
    """The line of Numba's report that tells what is wrong, and where."""
    text = _ESCAPES.sub("", str(error))
    lines = [line.strip() for line in text.splitlines()]
    lines = [line for line in lines if line and not line.startswith("Failed in ")]
    cause = lines[0] if lines else type(error).__name__
    if cause.startswith("No implementation") and len(lines) > 1:
        call = lines[1].removeprefix(">>> ")
        writes = call.startswith("setitem(readonly")
        cause = "it writes to an input or a constant" if writes else f"Numba has no {call}"
    if place := re.search(r'File "(.+)", line (\d+)', text):
        return f"{cause[:_CAUSE_WIDTH]} ({place[1]}, line {place[2]})"
    return cause[:_CAUSE_WIDTH]
