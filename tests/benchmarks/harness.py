"""Times xkern beside its peers.

A module `rows_*.py` in this folder lists its rows in `ROWS`. It may also have `BESIDE(device)`,
which gives cases of other shapes, types and layouts, in which xkern should lose to no peer.
"""

import importlib
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

BESIDE_PREFIXES = {"cpu": "cpu-", "cuda": "gpu-"}


@dataclass
class Contest:
    """One row's calls, on inputs that are already made.

    `verify(result)` raises AssertionError if xkern's result misses the accuracy bound. A peer is
    a function of no arguments that sets up and returns the call to time; one that raises is
    recorded as such. `verify_peer(result)` rejects a peer whose answer is plainly wrong.
    `floors` are like peers, but do other work and are recorded only for orientation.
    """

    xkern: Callable
    verify: Callable
    peers: dict[str, Callable]
    verify_peer: Callable | None = None
    floors: dict[str, Callable] = field(default_factory=dict)
    bytes_moved: int | None = None


@dataclass
class Row:
    """`target` is the least ratio of the fastest peer's time to xkern's.

    Without one, `build` makes a single long run, checks it, and returns a sentence on it.
    """

    name: str
    case: str
    device: str
    target: float | None
    build: Callable[[], Contest | str]
    slow_peers: tuple[str, ...] = ()
    """Peers that take long to start or run, and that `--quick` leaves out."""


def natural_order(name):
    """A key that sorts G2 before G10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(4), name)


def all_rows():
    rows = []
    for path in Path(__file__).parent.glob("rows_*.py"):
        module = importlib.import_module(f"benchmarks.{path.stem}")
        rows += module.ROWS
        for device, prefix in BESIDE_PREFIXES.items() if hasattr(module, "BESIDE") else ():
            rows += (replace(row, name=prefix + row.name) for row in module.BESIDE(device))
    return sorted(rows, key=lambda row: natural_order(row.name))


def synchronised(call, device):
    """`call`, followed by a wait for its result."""
    if device == "cuda":
        import torch

        synchronise = torch.cuda.synchronize
    else:
        synchronise = None

    def run():
        result = call()
        if hasattr(result, "block_until_ready"):
            result.block_until_ready()
        elif synchronise:
            synchronise()
        return result

    return run


def measure(call, seconds):
    """Wall times of a warm call in ms: at least 5 runs, or as many as pass 5 seconds."""
    times, total = [], 0.0
    while total < seconds or (len(times) < 5 and total < 5):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        total += times[-1]
    low, median, high = np.quantile(times, [0.25, 0.5, 0.75])
    milliseconds = {"median": median, "q1": low, "q3": high}
    return {name: float(f"{t * 1e3:.4g}") for name, t in milliseconds.items()} | {
        "runs": len(times)
    }


def run_row(row, seconds, skipped=lambda name: False):
    """The record of one row."""
    contest = row.build()
    if row.target is None:
        return {"case": row.case, "outcome": contest}
    ours = synchronised(contest.xkern, row.device)
    contest.verify(ours())
    record = {"case": row.case, "target": row.target, "xkern": measure(ours, seconds)}

    def rival(setup, verify):
        try:
            call = synchronised(setup(), row.device)
            result = call()
            if verify:
                verify(result)
            return measure(call, seconds)
        except Exception as error:
            return {"failed": f"{type(error).__name__}: {str(error).strip()[:120]}"}

    record["peers"] = {
        name: rival(setup, contest.verify_peer)
        for name, setup in contest.peers.items()
        if not skipped(name)
    }
    if left_out := [name for name in contest.peers if skipped(name)]:
        record["left_out"] = left_out
    if contest.floors:
        record["floors"] = {name: rival(setup, None) for name, setup in contest.floors.items()}
    timed = {name: peer["median"] for name, peer in record["peers"].items() if "median" in peer}
    if timed:
        record["best_peer"] = min(timed, key=timed.get)
        record["ratio"] = float(f"{min(timed.values()) / record['xkern']['median']:.3g}")
    if contest.bytes_moved:
        record["gb_per_s"] = round(contest.bytes_moved / record["xkern"]["median"] / 1e6, 1)
    return record


def median_run(records):
    """Of several records of one row, that with the middle ratio, or the lower of two."""
    if len(records) == 1 or any("ratio" not in record for record in records):
        return records[0]
    ordered = sorted(records, key=lambda record: record["ratio"])
    return ordered[(len(ordered) - 1) // 2] | {"ratios": [r["ratio"] for r in ordered]}
