"""The plan of all three pair primitives: a loop over windows, with a few launches for each."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from xkern.plugin import Decline, Plan, Spec
from xkern_cupy_rawkernel._pair_methods import PACK_THREADS, Method, methods, repays_preparing
from xkern_cupy_rawkernel._pair_problem import SURVEY_PAIRS, Arrangement, Problem, arrange, widths
from xkern_cupy_rawkernel._pair_specs import SIGMA, C, W, is_log
from xkern_cupy_rawkernel._rounding import ceil_div
from xkern_cupy_rawkernel._runtime import CTYPE, Dim, Gpu, Kernel, Launch, gpu_for

# `Window` in `pair_problem.cuh`: twelve arrays, the scratch, a flag and three indices.
_WINDOW_FIELDS = 17
_AS_FLOATS, _AS_BITS = struct.Struct("3d").pack, struct.Struct("3Q").unpack
_SURVEY_THREADS = 1024
_PACK_POINTS = {"float32": 64, "float64": 16}
_MERGE_THREADS = 256


def refusal(spec: Spec) -> Decline | None:
    """Why no pair kernel can run the spec, whatever its budget."""
    if spec.params["profile"] == "user":
        return Decline("it cannot compile a Python function, as numba-cuda does")
    return None


def plan(spec: Spec) -> Plan | Decline:
    if refused := refusal(spec):
        return refused
    gpu = gpu_for(spec.device)
    for method in methods(spec, gpu):
        found = arrange(spec, method, slots(gpu, method))
        fits = spec.max_memory is None or found.scratch_bytes <= spec.max_memory
        pairs = math.prod(found.problem.window)
        if fits and (not method.prepares or repays_preparing(spec, gpu, pairs)):
            return _bind(spec, gpu, method, found)
    least = found.scratch_bytes
    return Decline(f"the sums of one row need {least} bytes", min_memory=least)


def slots(gpu: Gpu, method: Method) -> int:
    """How many of the method's blocks run at once."""
    sweep = method.sweeps[0]
    return gpu.resident_blocks(sweep.kernel, sweep.threads, sweep.shared)


def _repair_limit(spec: Spec) -> int:
    """How many of the sampled pairs may need repair before differences are the faster."""
    share = min(1 / 12, spec.sizes["k"] / 700)
    return int(SURVEY_PAIRS * (share if spec.working == "float32" else share / 3))


def bind_to(
    gpu: Gpu, problem: Problem, kernel: Kernel, grid: Dim, block: int, *more: Any, **options: Any
) -> Launch:
    """A launch of a kernel that takes a `Window`, the problem and `more` constants.

    `options` go to `Gpu.bind`.
    """
    return gpu.bind(
        kernel,
        grid=grid,
        block=block,
        pointers=_WINDOW_FIELDS,
        constants=(problem, *more),
        record=True,
        early=True,
        **options,
    )


def _merges(spec: Spec, gpu: Gpu, problem: Problem) -> Iterator[Launch]:
    """The launches that join a window's partial sums, for each result that has any."""
    for result, width in enumerate(widths(spec)):
        if problem.partials[result].parts >= 0:
            outputs = problem.window.batches * problem.window.rows * width
            lanes = 32 if problem.segments >= 32 and outputs < 64 * gpu.multiprocessors else 1
            entry = f"pair_merge<{CTYPE[spec.working]}, {str(is_log(spec)).lower()}, {lanes}>"
            grid = ceil_div(outputs * lanes, _MERGE_THREADS)
            merge = Kernel("pair_merge.cu", entry)
            yield bind_to(gpu, problem, merge, grid, _MERGE_THREADS, result, width)


def launches(spec: Spec, gpu: Gpu, method: Method, problem: Problem) -> tuple[list[Launch], ...]:
    """What to launch for each window of batches, within it for each of rows, and of columns."""
    window, expansion = problem.window, method.expansion
    bind = functools.partial(bind_to, gpu, problem)

    for_batches: list[Launch] = []
    for_rows: list[Launch] = []
    for_columns: list[Launch] = []
    # What is prepared for all the columns serves every window of rows.
    preparing_columns = for_batches if window.columns == spec.sizes["j"] else for_columns
    if expansion:
        if expansion.survey:
            (survey, verdict), slices = expansion.survey, problem.survey.slices
            limit = _repair_limit(spec) if problem.verdicts >= 0 else -1
            for_batches.append(bind(survey, window.batches * slices, _SURVEY_THREADS, limit))
            if slices > 1 and limit >= 0:
                for_batches.append(bind(verdict, window.batches, _SURVEY_THREADS, limit))
        (pack_x, pack_y), threads = expansion.packs, expansion.pack_threads
        x, y = (window.batches * z.points // _PACK_POINTS[spec.working] for z in problem.packed)
        layout = expansion.chunk, int(expansion.levels)
        whole = window.rows >= spec.sizes["i"] and window.columns == spec.sizes["j"]
        if whole and pack_x == pack_y:
            for_batches.append(bind(pack_x, x + y, threads, x, *layout))
        else:
            for_rows.append(bind(pack_x, x, threads, x, *layout))
            preparing_columns.append(bind(pack_y, y, threads, 0, *layout))
    if method.vector_pack:
        values = window.batches * problem.packed_columns * problem.passes * problem.pass_width
        preparing_columns.append(
            bind(method.vector_pack, values // 4 // PACK_THREADS, PACK_THREADS)
        )
    for sweep in method.sweeps:
        grid = problem.blocks(sweep)
        for_columns.append(bind(sweep.kernel, grid, sweep.threads, shared=sweep.shared))
    for_columns += _merges(spec, gpu, problem)
    return for_batches, for_rows, for_columns


def _bind(spec: Spec, gpu: Gpu, method: Method, found: Arrangement) -> Plan:
    problem = found.problem
    run = running(spec, problem, launches(spec, gpu, method, problem))
    return Plan(run, found.scratch_bytes, describe(method, problem))


def describe(method: Method, problem: Problem) -> str:
    windows = count_windows(problem)
    return method.name + (f", in {windows} windows" if windows > 1 else "")


def count_windows(problem: Problem) -> int:
    return math.prod(map(len, _starts(problem)))


def _starts(problem: Problem) -> list[range]:
    return [range(0, size, step) for size, step in zip(problem.sizes, problem.window, strict=False)]


def running(spec: Spec, problem: Problem, each: Sequence[list[Launch]]) -> Callable[..., None]:
    """A plan's `run`, given its `launches`."""
    (for_batches, for_rows, for_columns), starts = each, _starts(problem)
    count = len(spec.operands)
    absent_operands, absent_results = (0,) * (W + 1 - count), (0,) * (2 - len(spec.results))
    # Without the loops, a small call starts sooner.
    at_once = (*for_batches, *for_rows, *for_columns) if count_windows(problem) == 1 else ()

    def run(addresses: Sequence[int], scratch: int, stream: int, by_value: int = 0) -> None:
        operands, results = addresses[:count], addresses[count:]
        head = (stream, *operands, *absent_operands, *results, *absent_results, scratch, by_value)
        if at_once:
            head += 0, 0, 0
            for launch in at_once:
                launch(*head)
            return
        for batch in starts[0]:
            for launch in for_batches:
                launch(*head, batch, 0, 0)
            for row in starts[1]:
                for launch in for_rows:
                    launch(*head, batch, row, 0)
                for column in starts[2]:
                    for launch in for_columns:
                        launch(*head, batch, row, column)

    if not at_once:
        return taking_numbers(run)
    operands = f"{SIGMA}Q 3d {count - C}Q {8 * len(absent_operands)}x"
    fields = f"{operands} {len(spec.results)}Q {8 * len(absent_results)}x 2Q 24x"
    by_value = [gpu_for(spec.device).taking(launch, fields) for launch in at_once]

    def on_numbers(given: Sequence[Any], scratch: int, stream: int) -> None:
        for launch in by_value:
            launch(stream, *given, scratch, 1)

    vars(run)["on_numbers"] = on_numbers
    return run


def _as_bits(sigma: float, gamma: float, beta: float) -> tuple[int, ...]:
    """What stands for their addresses in a window that has them by value."""
    return _AS_BITS(_AS_FLOATS(sigma, gamma, beta))


PLAIN_DOTS = _as_bits(0, 1, 0)


def taking_numbers(run: Callable[..., None]) -> Callable[..., None]:
    """Gives `on_numbers` to a plan's `run`, whose fourth parameter is a window's `by_value`."""

    def on_numbers(given: Sequence[Any], scratch: int, stream: int) -> None:
        given = [*given]
        given[SIGMA:C] = _as_bits(*given[SIGMA:C])
        run(given, scratch, stream, 1)

    vars(run)["on_numbers"] = on_numbers
    return run
