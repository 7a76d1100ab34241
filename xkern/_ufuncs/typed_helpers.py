"""Calls to a jitted helper whose signatures name arrays, which a read-only row would not match."""

from __future__ import annotations

from typing import Any

from numba.core import types
from numba.core.registry import CPUDispatcher


def takes_declared_arrays(value: Any) -> bool:
    if not isinstance(value, CPUDispatcher) or value._can_compile:
        return False
    return any(isinstance(x, types.Array) for arguments in value.signatures for x in arguments)


class ReadOnlyVariants(CPUDispatcher):
    """`declared`, with each signature compiled again for the read-only arrays that it meets."""

    def __init__(self, python: Any, declared: Any) -> None:
        super().__init__(python, locals=declared.locals, targetoptions=declared.targetoptions)
        self._declared = declared.nopython_signatures
        for compiled in declared.overloads.values():
            self.add_overload(compiled)
        self.disable_compile()

    def get_call_template(self, args: Any, kws: Any) -> Any:
        _, given = self._compiler.fold_argument_types(args, kws)
        plain = [x.copy(readonly=False) if _is_read_only(x) else x for x in given]
        if chosen := self.typingctx.resolve_overload(self.py_func, self._declared, plain, {}):
            pairs = zip(chosen.args, given, strict=True)
            wanted = tuple(x.copy(readonly=True) if _is_read_only(y) else x for x, y in pairs)
            # An array that it returns may be a view of one of these.
            is_array = isinstance(chosen.return_type, types.Array)
            self.disable_compile(False)
            try:
                self.compile(wanted if is_array else chosen.return_type(*wanted))
            finally:
                self.disable_compile()
        return super().get_call_template(args, kws)


def _is_read_only(numba_type: Any) -> bool:
    return isinstance(numba_type, types.Array) and not numba_type.mutable
