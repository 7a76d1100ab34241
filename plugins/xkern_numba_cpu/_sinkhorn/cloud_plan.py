"""Plans Sinkhorn's primitives on point clouds: in `bands` if they are large, or else as a tile."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from xkern.plugin import ITEMSIZE, Decline, FrozenMap, Layout, Plan, Spec
from xkern_numba_cpu import _pair_plan
from xkern_numba_cpu._access import CODES
from xkern_numba_cpu._pool import run
from xkern_numba_cpu._rounding import ceil_div, round_up
from xkern_numba_cpu._simd import BUNDLE, VECTOR_BYTES
from xkern_numba_cpu._sinkhorn import bands, clouds, distances, operator
from xkern_numba_cpu._sinkhorn.geometries import fields_of, on_cloud, tile_bytes
from xkern_numba_cpu._sinkhorn.grid import GridAnnealing, grid_workspace
from xkern_numba_cpu._sinkhorn.plan import DEFAULT_BUDGET, Attempt, Planner, in_slots, strides_of
from xkern_numba_cpu._sinkhorn.plan import plan as plan_arrays
from xkern_numba_cpu._sinkhorn.scalings import Scalings
from xkern_numba_cpu._sinkhorn.slots import group_bytes
from xkern_numba_cpu._sinkhorn.state import COST, EPS, OMEGA, RHO, START
from xkern_numba_cpu._sinkhorn.turns import Sharing

_FEWEST_ENTRIES, _FEWEST_POINTS = 1 << 20, 256
_BANDS, _ROWS_PER_BAND = (64, 48, 32, 16), 48
_SUMS_BYTES, _STRIP_BYTES = 32 << 20, 16 << 20
_HEIGHTS = 16, 40
"""The rows of a strip by differences, and by the expansion, which has more features to reuse."""
_TILES = 1, 3
"""What is kept of the kernel, likewise. Three are what a cloud of one tile takes in all."""
_LARGEST_GROUP = 16
_FEATURES_PER_EXP, _WORK_PER_TURN = 15, 1 << 27
_BLOCK_BYTES = BUNDLE * VECTOR_BYTES


class _CloudPlanner:
    """For the problems on one pair of sets. Its scratch starts with their packed points."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.itemsize = spec, ITEMSIZE[spec.working]
        self.dtype, self.lengths = getattr(np, spec.working), (spec.sizes["n"], spec.sizes["m"])
        bounds = Layout((spec.sizes["g"], *self.lengths), (0, 0, 0), spec.working, self.itemsize)
        self.inner = Planner(dataclasses.replace(spec, operands=(bounds, *spec.operands[2:])), ())
        self.bounds = operator.Matrix(COST, 0, 0, CODES[spec.working], (0, 1), (1, 2))
        # A pass ends with the error of the side that it did not update, so a solve that may begin
        # with the second saves half an iteration. Rows are best the longer side.
        operands, (n, m) = self.inner.spec.operands, self.lengths
        is_free = not (self.inner.stepping or any(operands[x] for x in (START, RHO, RHO + 1)))
        self.side = int(is_free and n <= 2 * m)
        self.order = (self.side, 1 - self.side)
        sides = [x for at in self.order if (x := spec.operands[at])]
        self.fields = fields = fields_of(sides, spec.params["settings"])
        width = fields["features"] + (fields["metric"] == distances.COSINE)
        rows, columns = fields["lengths"]
        self.shape = clouds.lay_out(rows, columns, width, fields["metric"], self.itemsize)
        self.budget = (spec.max_memory or 2 * DEFAULT_BUDGET) - self.shape.size
        self.row_bytes = round_up(columns * self.itemsize, _BLOCK_BYTES)
        self.sums_bytes = self.row_bytes // self.itemsize * 8
        self.sums_room = min(_SUMS_BYTES, self.budget // 8)

    def preparer(self) -> Callable[[Sequence[int], int], None]:
        shape, threads, (rows, columns) = self.shape, self.spec.threads, self.order
        unused = dict.fromkeys(("pitch", "spares_at", "spare"), 0)
        to_copy = distances.Call.bind(**self.fields, **unused, points_at=shape.points_at)
        to_pack, packing = clouds.Call.bind(shape=shape), clouds.preparation(self.dtype)
        copy = distances.tasks(self.dtype).copy
        copies = ceil_div(sum(self.lengths), distances.POINTS_PER_TASK)
        points = shape.rows + round_up(shape.columns, _BLOCK_BYTES // self.itemsize)
        packs = ceil_div(points, clouds.POINTS_PER_TASK)

        def prepare(addresses: Sequence[int], scratch: int) -> None:
            eps = addresses[1 + EPS]
            run(copy, to_copy(addresses[rows], addresses[columns], eps, scratch), copies, threads)
            for phase, count in (clouds.CENTRING, 1), (clouds.PACKING, packs), (clouds.BOUNDING, 1):
                run(packing, to_pack(scratch, eps, phase), count, threads)

        return prepare

    def first_attempts(self) -> list[Plan]:
        """Those that fit. Only a problem that is alone can move the columns' lifts."""
        most = min(_LARGEST_GROUP, self.sums_room // (_BANDS[-1] * self.sums_bytes))
        batch = self.spec.sizes["g"]
        group = ceil_div(batch, ceil_div(batch, max(1, most)))
        together = self.in_bands(group, is_first=True) if group > 1 else None
        is_balanced_solve = not (
            self.inner.stepping or any(self.inner.spec.operands[RHO : RHO + 2])
        )
        if together and not is_balanced_solve:
            return [together]
        return list(filter(None, [together, self.in_bands(1, is_first=not together)]))

    def in_bands(self, group: int, is_first: bool) -> Plan | None:
        """For so many problems at a time, if it fits. It returns whether any are left over."""
        spec, shape, itemsize, row_bytes = self.spec, self.shape, self.itemsize, self.row_bytes
        most = min(shape.rows // _ROWS_PER_BAND, self.sums_room // (group * self.sums_bytes))
        count = next((x for x in _BANDS if x <= most), _BANDS[-1])
        rows = ceil_div(shape.rows, count)
        height = min(_HEIGHTS[shape.expands], _STRIP_BYTES // row_bytes)
        if height < _HEIGHTS[0]:
            return None
        height = round_up(height, shape.lines)
        work = height * shape.columns * (shape.width + _FEATURES_PER_EXP + 4 * group)

        def lay_out(words: Sequence[int]) -> operator.Layout:
            lifts = row_bytes, shape.rows * itemsize
            return operator.lay_out_cloud(self.bounds, self.side, lifts, words)

        own, kept_at = lay_out(()).size, bands.HEADER_BYTES + group * self.sums_bytes
        start = own + group_bytes(self.lengths, group, itemsize, False)
        range_bytes = 16 * row_bytes // _BLOCK_BYTES
        spare = round_up((height + 2) * row_bytes + range_bytes, 128)
        # The kept rows decide the strips, so they must not depend on the threads.
        room = max(0, self.budget - start - count * kept_at - spare) * 3 // 4
        kept = min(rows, min(room, _TILES[shape.expands] * tile_bytes(spec)) // (count * row_bytes))
        size = round_up(kept_at + kept * row_bytes + ceil_div(kept, height) * range_bytes, 128)
        turn = ceil_div(_WORK_PER_TURN, work)
        words = bands.Bands(start, size, kept_at, kept, height, shape.lines, turn)
        threads, workspace = min(spec.threads, count), start + count * size
        sharing = Sharing(spec.sizes["g"], group, threads, count, workspace, spare, work)
        sharing = sharing.within(self.budget)
        if sharing.scratch_bytes > self.budget:
            return None
        table, task = lay_out([*words, *shape]).table, bands.passes(self.dtype)
        constants = {"operator": table, "operator_bytes": own, "lone": 1}
        attempt = Attempt(Scalings, spec.working, sharing, constants)

        def share_out(record: bytes, addresses: Sequence[int], scratch: int) -> None:
            run(task, record, count, sharing.threads, resume=True)

        method = "repaired expansion" if shape.expands else "differences"
        description = f"{count} bands by {method}, which keep {kept} of {rows} rows: {attempt}"
        runner = self.inner.runner(attempt, is_first, share_out)
        return self._after_points(runner, sharing.scratch_bytes, description)

    def by_pairs(self) -> Plan | None:
        """The solver for any eps, on the log form of `pair_matmul`, if it fits."""
        spec, shape, itemsize = self.spec, self.shape, self.itemsize
        layout = operator.lay_out_cloud(self.bounds, 0, (), ())
        state = grid_workspace(self.lengths, itemsize)
        sharing = Sharing(spec.sizes["g"], 1, 1, 1, layout.size + state.size, 256, 1)
        sigma_at = round_up(sharing.scratch_bytes, 256)
        pairs_at = sigma_at + 256
        plans = [self._log_sums(side, max(0, self.budget - pairs_at)) for side in range(2)]
        products = [x for x in plans if isinstance(x, Plan)]
        if len(products) < 2:
            return None
        columns_at = shape.points_at + shape.rows * shape.width * itemsize
        places = [(shape.points_at, columns_at)[at] for at in self.order]
        numbers = np.ctypeslib.as_ctypes_type(self.dtype) * 3

        def multiply(record: bytes, addresses: Sequence[int], scratch: int) -> None:
            if job := operator.read_job(scratch + sharing.workspace_at):
                cloud = addresses[COST]
                unit = numbers.from_address(cloud)[2]
                sigmas = math.sqrt(job.eps / 2), job.eps / unit, math.sqrt(job.eps)
                numbers.from_address(scratch + sigma_at)[0] = sigmas[shape.metric]
                x, y = (cloud + places[at] for at in (job.side, 1 - job.side))
                operands = x, y, scratch + sigma_at, 0, 0, job.source, 0, 0, job.target
                products[job.side].run(operands, scratch + pairs_at, 0)

        constants = {"operator": layout.table, "operator_bytes": layout.size}
        attempt = Attempt(
            GridAnnealing, spec.working, sharing, constants | {"offsets": state.offsets}
        )
        size = pairs_at + max(x.scratch_bytes for x in products)
        description = f"GridAnnealing on {products[0].description}"
        return self._after_points(self.inner.runner(attempt, False, multiply), size, description)

    def _log_sums(self, side: int, budget: int) -> Plan | Decline:
        i, j, k = self.lengths[side], self.lengths[1 - side], self.shape.width

        def layout(shape: tuple[int, ...], *strides: int) -> Layout:
            steps = tuple(x * (n > 1) for x, n in zip(strides, shape, strict=True))
            return Layout(shape, steps, self.spec.working, self.itemsize)

        x, y = (layout((1, length, k), 0, k, 1) for length in (i, j))
        profile = "laplacian" if self.shape.metric == distances.EUCLIDEAN else "gaussian"
        spec = dataclasses.replace(
            self.spec,
            primitive="pair_matmul",
            sizes=FrozenMap(g=1, i=i, j=j, k=k, t=1),
            operands=(x, y, layout((1, k), 0, 0), None, None, layout((1, j), 0, 1), None, None),
            results=(layout((1, i, 1), 0, 1, 0),),
            params=FrozenMap(form="distance", profile=profile, degree=0, log=True),
            max_memory=budget,
        )
        return _pair_plan.plan(spec)

    def _after_points(
        self, runner: Callable[[Sequence[int], int], bool], size: int, description: str
    ) -> Plan:
        taken, stepping = self.shape.size, self.inner.stepping

        def run_solver(addresses: Sequence[int], scratch: int, stream: int) -> bool:
            return runner(in_slots([scratch, *addresses[2:]], stepping, 0), scratch + taken)

        return Plan(run_solver, taken + size, description)


def _in_bands(spec: Spec, tile: Plan | Decline) -> Plan | None:
    (x, y), batch, lengths = spec.operands[:2], spec.sizes["g"], [spec.sizes[at] for at in "nm"]
    assert x is not None and y is not None
    if spec.progress or math.prod(lengths) < _FEWEST_ENTRIES or min(lengths) < _FEWEST_POINTS:
        return None
    if "steps" in spec.params and (spec.params["steps"] == 0 or spec.operands[1 + OMEGA]):
        return None
    is_shared = x.strides[0] == y.strides[0] == 0
    # A tile's kernel multiplies many problems at once.
    if is_shared and batch > 2 and isinstance(tile, Plan):
        return None
    size = batch if is_shared else 1
    each = dataclasses.replace(spec, sizes=FrozenMap(spec.sizes, g=size))
    planner = _CloudPlanner(each)
    # With few features, one step is over before kept rows repay their memory.
    if spec.params.get("steps") == 1 and not planner.shape.expands:
        return None
    first = planner.first_attempts()
    rest = on_cloud(functools.partial(plan_arrays, left_over=True), each)
    last = rest if isinstance(rest, Plan) else planner.by_pairs()
    if not first or last is None:
        return None
    prepare, attempts = planner.preparer(), [*first, last]
    strides = strides_of([*spec.operands, *spec.results])["batch_strides"]

    def run_all(addresses: Sequence[int], scratch: int, stream: int) -> None:
        for problem in range(0, batch, size):
            moved = [at + problem * step for at, step in zip(addresses, strides, strict=True)]
            prepare(moved, scratch)
            for attempt in attempts:
                if not attempt.run(moved, scratch, stream):
                    break

    description = "; or else ".join(x.description for x in attempts)
    return Plan(run_all, max(x.scratch_bytes for x in attempts), description)


def plan(spec: Spec) -> Plan | Decline:
    """Plan `point_cloud_steps` or `point_cloud_solve`."""
    tile = on_cloud(plan_arrays, spec)
    return _in_bands(spec, tile) or tile
