"""What ufuncs and gufuncs have in common."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeVar

from xkern._ufuncs.function import UserFunction
from xkern._ufuncs.signatures import Signature

_F = TypeVar("_F", bound=Callable[..., Any])

_TARGETS = ("cpu", "parallel", "cuda")
_WITHOUT_EFFECT = ("target", "nopython", "cache", "nogil")
_FOR_THE_COMPILER = ("fastmath", "locals", "boundscheck")
_ONLY_IF_UNSET = ("forceobj", "writable_args")


class Types(NamedTuple):
    """The element types of one call."""

    inputs: tuple[str, ...]
    """As the function sees them."""
    outputs: tuple[str, ...]
    results: tuple[str, ...]
    """The outputs as the caller gets them."""
    boxed: tuple[bool, ...] = ()


class Definition:
    """A user's function that can be called on arrays."""

    __name__: str
    __qualname__: str
    nin: int
    nout: int

    def __init__(self, python: Any, keywords: Mapping[str, Any]) -> None:
        python = getattr(python, "py_func", python)
        if not inspect.isfunction(python):
            raise TypeError(f"{python!r} is not a Python function; wrap it in a def or a lambda")
        functools.update_wrapper(self, python, updated=())  # type: ignore[arg-type]
        self._function = UserFunction(python, _compiler_options(python.__name__, keywords))
        self._names = _parameter_names(python)
        self._types: dict[Hashable, Types] = {}

    @property
    def _signatures(self) -> tuple[Signature, ...]:
        return self._function.signatures

    @property
    def nargs(self) -> int:
        return self.nin + self.nout

    @property
    def py_func(self) -> Callable[..., Any]:
        """The function as it was written."""
        return self._function.python

    def defvjp(self, fn: _F) -> _F:
        """Supply the derivative: `fn(cotangent, *inputs)` returns one gradient for each input.

        It gets arrays of the caller's library, and a tuple of cotangents if there are several
        outputs. Gradients have the broadcast shape, and xkern sums them to each input's shape.
        None stands for zero. `fn` is returned, so this works as a decorator.
        """
        if not callable(fn):
            raise TypeError(f"the derivative of {self.__name__} is {fn!r}; expected a function")
        self._function.vjp = fn
        return fn

    def _declare(self, signatures: tuple[Signature, ...]) -> None:
        self._function.signatures = signatures
        if signatures:
            # Numba compiles signatures at once, so code written for it expects today's globals.
            self._function._freeze()

    def _recipe(self) -> tuple[Any, ...]:
        """The arguments that make an equal definition."""
        raise NotImplementedError

    def __reduce__(self) -> str | tuple[Any, ...]:
        module = sys.modules.get(self.__module__)
        if self.__module__ != "__main__" and getattr(module, self.__qualname__, None) is self:
            return self.__qualname__
        from numba import cloudpickle

        return _rebuild, (type(self), cloudpickle.dumps((self._recipe(), self._function.vjp)))


def _rebuild(cls: type[Definition], pickled: bytes) -> Definition:
    from numba import cloudpickle

    recipe, vjp = cloudpickle.loads(pickled)
    definition = cls(*recipe)
    definition._function.vjp = vjp
    return definition


def _compiler_options(name: str, keywords: Mapping[str, Any]) -> dict[str, Any]:
    for keyword, value in keywords.items():
        if keyword in _ONLY_IF_UNSET and not value:
            continue
        if keyword not in _WITHOUT_EFFECT + _FOR_THE_COMPILER:
            raise TypeError(
                f"{name} is declared with the keyword {keyword!r}; expected identity, "
                f"{', '.join(_WITHOUT_EFFECT + _FOR_THE_COMPILER)}"
            )
    if keywords.get("target", "cpu") not in _TARGETS:
        raise ValueError(
            f"the target of {name} is {keywords['target']!r}; expected {', '.join(_TARGETS)}, or "
            "none, since the arrays decide where it runs"
        )
    return {keyword: keywords[keyword] for keyword in _FOR_THE_COMPILER if keywords.get(keyword)}


def _parameter_names(python: Any) -> tuple[str, ...]:
    code = python.__code__
    varying = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
    if varying or code.co_kwonlyargcount or not code.co_argcount:
        raise TypeError(
            f"{python.__name__} must have at least one parameter, and only plain positional ones"
        )
    return code.co_varnames[: code.co_argcount]
