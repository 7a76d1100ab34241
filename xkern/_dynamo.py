"""Tells what the front end of `torch.compile` is doing, without importing torch unasked."""

from __future__ import annotations

import sys

untraced_blocks: list[str] = []
"""Describes the open `options` blocks that compiled functions ran without tracing them.

Dynamo compiles the operations in such a block one by one, and would reuse that code wherever they
are called. It cannot guard a context variable, so it guards this list.
"""


def is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


# As `torch.compiler.assume_constant_result` does. Dynamo would otherwise walk through all of
# `sys.modules`, and fail if that made some lazy module import another.
vars(is_loaded)["_dynamo_marked_constant"] = True


def is_tracing() -> bool:
    """Whether Dynamo is reading this code, and so cannot follow caches or context variables."""
    if not is_loaded():
        return False
    import torch

    return bool(torch.compiler.is_dynamo_compiling())


def is_watching() -> bool:
    """Whether Dynamo, which is loaded, will try to compile the functions that this one calls."""
    return bool(sys.modules["torch"]._C._dynamo.eval_frame.get_eval_frame_callback())
