"""The `torch-streamed` backend: tiles computed in torch, under a memory budget, on any device."""

import importlib.util

from xkern.plugin import Backend, planners_in


def _probe() -> str | None:
    if importlib.util.find_spec("torch") is None:
        return "PyTorch is not installed; install xkern's `torch` extra"
    return None


backend = Backend(
    name="torch-streamed",
    contract=1,
    priority=10,
    devices=None,
    namespaces=frozenset({"torch", "numpy"}),
    planners=planners_in("xkern_torch_streamed._planners"),
    probe=_probe,
    fallback=True,
)
