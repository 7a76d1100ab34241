"""Runs benchmark rows by name: `python tests/benchmarks/run.py C1 G1 --record`."""

import argparse
import datetime
import fnmatch
import importlib.metadata
import json
import os
import platform
import re
import sys
import traceback
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
# These hold BLAS to a narrower instruction set, and are read when it loads.
for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
sys.path.insert(0, str(FOLDER.parent))

from benchmarks import report  # noqa: E402
from benchmarks.harness import all_rows, median_run, run_row  # noqa: E402
from xkern._interop.streams import device_names  # noqa: E402
from xkern._options import usable_cores  # noqa: E402

LIBRARIES = ("numpy", "numba", "numba-cuda", "torch", "jax", "cupy-cuda13x", "pot", "pykeops")


def hardware(device):
    if device == "cuda":
        return device_names()[0]
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    model = re.search(r"model name\s*: (.*)", text)
    # Virtual machines give several generations the same name.
    narrow = ", AVX2" * ("avx2" in text and "avx512f" not in text)
    return f"{model[1] if model else platform.processor()}, {usable_cores()} cores{narrow}"


def versions():
    installed = {d.name.lower(): d.version for d in importlib.metadata.distributions() if d.name}
    found = {name: installed[name] for name in LIBRARIES if name in installed}
    return {"python": platform.python_version()} | found


def save(folder, row, record):
    """Replace the row in this machine's results file."""
    machine = hardware(row.device)
    words = re.findall(r"[a-z0-9]+", re.sub(r"\((r|tm)\)", "", machine.lower()))
    path = folder / f"{'-'.join(words)}.json"
    rows = json.loads(path.read_text())["rows"] if path.exists() else {}
    rows[row.name] = record | {"date": datetime.date.today().isoformat()}
    folder.mkdir(parents=True, exist_ok=True)
    content = {"hardware": machine, "versions": versions(), "rows": rows}
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n")


def summary(row, record):
    if "outcome" in record:
        return f"{row.name}: {record['outcome']}"
    others = record["peers"] | record.get("floors", {})
    times = ", ".join(f"{name} {t.get('median', t.get('failed'))}" for name, t in others.items())
    ratio = f"{record['ratio']}× (target {row.target}×)" if "ratio" in record else "no peer"
    ratio += f" of {record['ratios']}" if "ratios" in record else ""
    return f"{row.name}: {ratio}; ms: xkern {record['xkern']['median']}, {times}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="rows or patterns, as C1 or 'G*'; none lists them")
    parser.add_argument("--seconds", type=float, default=1.0, help="least time for each contender")
    parser.add_argument("--repeats", type=int, default=1, help="runs, of which the median counts")
    parser.add_argument("--quick", action="store_true", help="leave out the slow peers")
    parser.add_argument("--no-peers", action="store_true", help="time xkern alone")
    parser.add_argument("--record", action="store_true", help="write the results")
    parser.add_argument("--folder", type=Path, default=report.RESULTS, help="where to write them")
    args = parser.parse_args()
    rows = all_rows()
    if not args.names:
        print("\n".join(f"{row.name:28} {row.case}" for row in rows))
    for name in args.names:
        if not fnmatch.filter([row.name for row in rows], name):
            parser.error(f"no row is named {name}")
    failed = False
    for row in (r for r in rows if any(fnmatch.fnmatch(r.name, name) for name in args.names)):

        def skipped(name, row=row):
            return args.no_peers or (args.quick and name in row.slow_peers)

        repeats = range(1 if row.target is None else args.repeats)
        try:
            record = median_run([run_row(row, args.seconds, skipped) for _ in repeats])
        except Exception:
            failed = True
            print(f"{row.name} FAILED\n{traceback.format_exc()}", flush=True)
            continue
        print(summary(row, record), flush=True)
        if args.record:
            save(args.folder, row, record)
    if args.record and args.folder == report.RESULTS:
        report.write()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
