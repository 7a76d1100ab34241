"""The host's side of `pair_join.cu`, which writes K from what slices of the features gave.

The error of each part is small beside that part, so their sum keeps the bound.
"""

from __future__ import annotations

from typing import NamedTuple

from xkern.plugin import ITEMSIZE, Spec
from xkern_cupy_rawkernel._pair_methods import Method, Sweep
from xkern_cupy_rawkernel._pair_plan import bind_to
from xkern_cupy_rawkernel._pair_problem import Window, lay_out
from xkern_cupy_rawkernel._pair_specs import profile_of
from xkern_cupy_rawkernel._pair_times import LAUNCH, moving
from xkern_cupy_rawkernel._pair_totals import MOST_ALONG_Y
from xkern_cupy_rawkernel._rounding import ceil_div, power_of_two_above
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu, Kernel, Launch

_THREADS, _RESIDENT = 256, 1536
_WIDEST = 64
# The pairs of a thread, if there are enough. Finding its place takes longer than one does.
_EACH = 4
_SHORTEST = 128
_MOST_BYTES = 256 << 20
# A thread of `pair_join_dense` has so many pairs, and reads so many parts at once.
_NEIGHBOURS, _AT_ONCE = 4, 8
# It takes so many nanoseconds, and those of moving this share of the parts: L2 has the rest.
_DENSE_START, _UNCACHED = 4500, 0.7


class Cut(NamedTuple):
    """The join itself takes any features that follow the last slice."""

    slices: int
    length: int


def part_bytes(spec: Spec) -> int:
    """Those of one slice of one problem."""
    return spec.sizes["i"] * spec.sizes["j"] * ITEMSIZE[spec.working]


def room(spec: Spec, share: float) -> int:
    """The bytes that slices may take, with that share of the budget."""
    return (
        _MOST_BYTES if spec.max_memory is None else min(int(share * spec.max_memory), _MOST_BYTES)
    )


def most_slices(spec: Spec, batches: int, share: float) -> int:
    return min(room(spec, share) // (batches * part_bytes(spec)), spec.sizes["k"] // _SHORTEST)


def is_dense(spec: Spec, cut: Cut, batches: int) -> bool:
    """Whether `pair_join_dense` can join so many problems."""
    out = spec.results[0]
    (g, n, m), (batch, row, column) = out.shape, out.strides
    dense = (n == 1 or row == m) and (m == 1 or column == 1)
    aligned = out.alignment == 16 and batch % _NEIGHBOURS == n * m % _NEIGHBOURS == 0
    whole = cut.slices > 1 and cut.slices * cut.length >= spec.sizes["k"] and batches == g
    return dense and aligned and whole and g <= MOST_ALONG_Y and not spec.params["symmetric"]


def time(spec: Spec, gpu: Gpu, cut: Cut, batches: int) -> float:
    """With that of allocating and storing the parts."""
    parts = batches * part_bytes(spec)
    if is_dense(spec, cut, batches):
        return _DENSE_START + moving(_UNCACHED * cut.slices * parts, gpu)
    return 2 * LAUNCH + moving((cut.slices + 2) * parts, gpu)


def _lanes(pairs: int, slices: int, gpu: Gpu) -> int:
    """Those that share a pair. More threads than run at once would take longer to start."""
    most = min(_RESIDENT * gpu.multiprocessors // pairs, slices)
    return next((x for x in (32, 8, 4, 2) if x <= most), 1)


def _bind_dense(spec: Spec, gpu: Gpu, slices: int) -> Launch:
    window = Window(*(spec.sizes[axis] for axis in "gij"))
    pairs = window.rows * window.columns
    threads = pairs // _NEIGHBOURS
    lanes = _lanes(window.batches * threads, 2 * ceil_div(slices, _AT_ONCE) - 1, gpu)
    entry = f"pair_join_dense<{profile_of(spec)}, {CTYPE[spec.results[0].dtype]}, {lanes}>"
    sweep = Sweep(Kernel("pair_join.cu", entry), _THREADS, 0, *window[1:])
    problem = lay_out(spec, Method("", (sweep,), sweep.columns, 1), window, None).problem
    grid = ceil_div(threads * lanes, _THREADS), window.batches
    return bind_to(gpu, problem, sweep.kernel, grid, _THREADS, slices, pairs)


def bind(spec: Spec, gpu: Gpu, cut: Cut, batches: int) -> Launch:
    if is_dense(spec, cut, batches):
        return _bind_dense(spec, gpu, cut.slices)
    window = Window(batches, spec.sizes["i"], spec.sizes["j"])
    pairs = batches * window.rows * window.columns
    lanes = _lanes(pairs, cut.slices, gpu)
    each = _EACH if lanes == 1 and pairs >= _EACH * _THREADS * gpu.multiprocessors else 1
    kernel = Kernel("pair_join.cu", f"pair_join<{profile_of(spec)}, {lanes}, {each}>")
    width = min(power_of_two_above(window.columns), _THREADS // lanes, _WIDEST)
    sweep = Sweep(kernel, _THREADS, 0, _THREADS // lanes // width * each, width)
    problem = lay_out(spec, Method("", (sweep,), sweep.columns, 1), window, None).problem
    return bind_to(gpu, problem, kernel, problem.blocks(sweep), _THREADS, *cut)
