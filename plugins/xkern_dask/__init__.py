"""The `dask` backend: a lazy graph with one in-memory call for each block."""

import importlib.util as _util

from xkern import plugin as _plugin


def _probe() -> str | None:
    if _util.find_spec("dask") is None:
        return "Dask is not installed; install xkern's `dask` extra"
    return None


backend = _plugin.Backend(
    name="dask",
    contract=1,
    priority=20,
    devices=None,
    namespaces=frozenset({"dask"}),
    planners={},
    graph_builder="xkern_dask._graph:build",
    probe=_probe,
)
