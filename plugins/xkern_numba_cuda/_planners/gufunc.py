"""`gufunc`: a thread for each position, which calls the function on views of its rows.

Neighbouring threads read addresses a row apart, so short rows are bound by the number of accesses.
They are therefore loaded into registers first, 16 bytes at a time where their alignment allows.
A long row of another type than the function's is converted in the thread's own piece of scratch.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from xkern.plugin import Plan, Spec, UserFunction, nest
from xkern_numba_cuda import _user_code as user
from xkern_numba_cuda._kernel import Kernel, grid, kernel_factory
from xkern_numba_cuda._numba import cuda
from xkern_numba_cuda._user_code import locate

_THREADS = 128
_DEFAULT_SCRATCH = 256 << 20


@kernel_factory
def rowwise(function: UserFunction, rows: tuple[nest.Row, ...], rank: int) -> Kernel:
    apply = user.callable_form(function)
    open_rows, close_rows = user.row_access(rows)

    def body(first: Any, scratch: int, loops: Any, geometry: Any, counts: Any) -> None:
        total, workers, scratch_bytes = counts
        at = cuda.blockIdx.x * _THREADS + cuda.threadIdx.x
        if at >= workers:
            return
        scratch += at * scratch_bytes
        while at < total:
            addresses = locate(first, at, loops)
            arguments = open_rows(addresses, geometry, scratch)
            apply(*arguments)
            close_rows(addresses, geometry, arguments)
            at += workers

    words = sum(2 * len(row.shape) + 1 for row in rows)
    parameters = f"{len(rows)}q q {rank * (len(rows) + 1)}q {words}q 3q"
    return Kernel(body, parameters, threads=_THREADS, float64=user.is_wide([x.seen for x in rows]))


def plan(spec: Spec) -> Plan:
    function, loops = spec.params["function"], nest.loops(spec, "parallel")
    rows, geometry, scratch_bytes, _ = nest.gufunc_rows(spec, loops)
    total = nest.positions(loops)
    workers = min(total, grid(total, _THREADS) * _THREADS)
    if scratch_bytes:
        budget = _DEFAULT_SCRATCH if spec.max_memory is None else spec.max_memory
        workers = max(1, min(workers, budget // scratch_bytes))
    kernel = rowwise(function, rows, len(loops))
    launch = user.launcher(kernel, spec.device, function, [row.seen for row in rows])
    blocks = grid(workers, _THREADS)
    values = (*nest.flattened(loops), *geometry, total, workers, scratch_bytes)

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        launch(stream, blocks, *addresses, scratch, *values)

    return Plan(run, workers * scratch_bytes, f"{function} in each of {workers} threads")


def _dot(x: Any, y: Any, z: Any, out: Any) -> None:
    out[0] = 0
    for i in range(len(x)):
        out[0] += x[i] * y[i] * z[i]


def kernels() -> Iterator[Kernel]:
    row = nest.Row("float32", "float32", (None,), scalar=False, contiguous=False, output=False)
    staged = row._replace(shape=(16,), contiguous=True, width=4)
    result = row._replace(stored="float16", shape=(), contiguous=True, output=True, width=1)
    yield rowwise(UserFunction(_dot, {}), (row, staged, row._replace(stored="int8"), result), 2)
