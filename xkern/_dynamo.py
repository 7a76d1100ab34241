"""Tells what the front end of `torch.compile` is doing, without importing torch unasked."""

from __future__ import annotations

import sys
from collections.abc import Callable

untraced_blocks: list[str] = []
"""Describes the open `options` blocks that compiled functions ran without tracing them.

Dynamo compiles the operations in such a block one by one, and would reuse that code wherever they
are called. It cannot guard a context variable, so it guards this list.
"""

# These become torch's own functions when `is_loaded` first says yes, so they are read from this
# module after that. Finding them in torch for each call would take a fifth of a small call.
is_reading: Callable[[], object] = bool
"""`is_tracing`, where Dynamo is loaded."""
is_watching: Callable[[], object] = bool
"""Whether Dynamo, which is loaded, will try to compile the functions that this one calls."""


def is_loaded() -> bool:
    global is_reading, is_watching
    if "torch._dynamo" not in sys.modules:
        return False
    if is_watching is bool:
        torch = sys.modules["torch"]
        is_reading = torch.compiler.is_dynamo_compiling
        is_watching = torch._C._dynamo.eval_frame.get_eval_frame_callback
    return True


# As `torch.compiler.assume_constant_result` does. Dynamo would otherwise walk through all of
# `sys.modules`, and fail if that made some lazy module import another.
vars(is_loaded)["_dynamo_marked_constant"] = True


def is_tracing() -> bool:
    """Whether Dynamo is reading this code, and so cannot follow caches or context variables."""
    return is_loaded() and bool(is_reading())
