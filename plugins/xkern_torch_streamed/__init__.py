"""The `torch-streamed` backend: tiles under a memory budget.

It computes tiles in torch, on any device. It also schedules host arrays through a GPU, where each
tile goes to the best backend there.
"""

import importlib.util as _util

from xkern import plugin as _plugin


def _probe() -> str | None:
    if _util.find_spec("torch") is None:
        return "PyTorch is not installed; install xkern's `torch` extra"
    return None


def _schedule(spec: _plugin.Spec) -> _plugin.Plan | _plugin.Decline:
    if len({target.kind for target in spec.targets}) > 1:
        return _plugin.Decline("it does not share one call between the host and a GPU")
    return _plugin.streamed_plan(spec)


backend = _plugin.Backend(
    name="torch-streamed",
    contract=1,
    priority=10,
    devices=None,
    namespaces=frozenset({"torch", "numpy"}),
    planners=_plugin.planners_in("xkern_torch_streamed._planners"),
    scheduler=_schedule,
    probe=_probe,
    fallback=True,
)
