"""Writes docs/performance.md and its plot from the results files."""

import json
from pathlib import Path

from benchmarks.harness import BESIDE_PREFIXES, all_rows, natural_order

RESULTS = Path(__file__).resolve().parent / "results"
PAGE = RESULTS.parents[2] / "docs" / "performance.md"

METHOD = """\
# Performance

Each time is the median wall time, in ms, of a whole warm call with its synchronisation, in float32.
Peers are timed in the same run on the same inputs, and the ratio is the fastest correct peer's time
over xkern's. A row is recorded only if xkern's result meets its accuracy bound in that run. Bold
marks a row that is short of its target. A "backward" row's peer is its own forward, so 0.2× means
five times as long. Entries "for scale" do other work, or have no guard against under- and overflow,
and their results are not checked.

Inputs are standard normal. Shapes of `exp_matmul` are (batch, n, m); "wide" draws `a` and `c` from
[0, 10⁴], with `d` such that each row's largest exponent is 0. GPU rows use torch tensors.

```sh
pip install ".[benchmarks]"                  # for a GPU also ".[cuda13]" and flash-sinkhorn
python tests/benchmarks/run.py               # lists the rows
python tests/benchmarks/run.py 'C*' 'cpu-*' --record
python tests/benchmarks/run.py 'G*' 'gpu-*' --record
```

`--record` updates this machine's file in `tests/benchmarks/results`, which has quartiles too, and
generates this page. `--quick` leaves out the slowest peers, which are then listed as not timed. A
contender runs at least five times, unless five seconds pass first. The "scaling loop" and the
"Numba loop" are plain loops written for this benchmark.

With `--repeats`, a row shows the run with the median ratio, and the range of all runs. The two-core
CPU is a virtual Zen 5 with AVX-512, on which a ratio can halve or double between runs. It was timed
with `--seconds 0.5` and, but for the slowest rows, `--repeats 5`. C8 has 25 repeats, as the time
that this machine takes to fault in its result swings fourfold. The small and the transposed
`Linear` matrices have 15. The one with AVX2 is a virtual Zen 3, which has the `cpu-kernel-*` rows
alone, timed likewise with 5 repeats. The H100 was timed with 0.1 to 0.3 seconds. Most of its rows
were compiled side by side, and then timed with the GPU to themselves. Where a call takes under
0.2 ms, its ratio can move by a tenth with the host's speed.

The 16 cores are those of that host, a virtual Xeon with AMX. It has the `cpu-kernel-*`
rows, with 0.12 seconds, 3 repeats and `OPENBLAS_THREAD_TIMEOUT=20`, so that NumPy's threads do not
spin while others are timed. Other machines load it, so its ratios move by a third or more, and rows
near their target are short in some runs only.

The plot has the main rows, and of the other shapes, types and layouts those that are short.

![Each row's ratio to the fastest peer, with its target](performance.png)
"""


def machines():
    paths = sorted(RESULTS.glob("*.json"), key=lambda path: path.stem)
    return [json.loads(path.read_text()) for path in paths]


def rows_of(machine, beside=False):
    rows = [pair for pair in machine["rows"].items() if is_beside(pair[0]) == beside]
    return sorted(rows, key=lambda pair: natural_order(pair[0]))


def is_beside(name):
    return name.startswith(tuple(BESIDE_PREFIXES.values()))


def is_short(record):
    return record.get("ratio", record["target"]) < record["target"]


def times(contenders):
    ordered = sorted(contenders.items(), key=lambda pair: pair[1].get("median", float("inf")))
    return "; ".join(
        f"{name} {t['median']:,g}" if "median" in t else f"{name} failed" for name, t in ordered
    )


def cells(name, record):
    ratio = f"{record['ratio']:g}×" if "ratio" in record else "no peer"
    if is_short(record):
        ratio = f"**{ratio}**"
    if runs := record.get("ratios"):
        ratio += f" ({runs[0]:g}–{runs[-1]:g})"
    ours = f"{record['xkern']['median']:,g}"
    if "gb_per_s" in record:
        ours += f" ({record['gb_per_s']:,.0f} GB/s)"
    peers = times(record["peers"])
    if "left_out" in record:
        peers += f"; not timed: {', '.join(record['left_out'])}"
    found = {
        "row": name,
        "case": record["case"],
        "ratio": ratio,
        "target": f"{record['target']:g}×",
    }
    return found | {"xkern": ours, "peers": peers, "for scale": times(record.get("floors", {}))}


def table(rows, columns):
    lines = [columns, ["---"] * len(columns), *([row[name] for name in columns] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def section(machine):
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    yield f"## {machine['hardware']}\n\nWith {versions}.\n"
    rows = rows_of(machine)
    if timed := [cells(name, record) for name, record in rows if "xkern" in record]:
        yield table(timed, list(timed[0]))
    if others := [{"row": name} | record for name, record in rows if "outcome" in record]:
        yield table(others, ["row", "case", "outcome"])
    if beside := [cells(*pair) for pair in rows_of(machine, beside=True)]:
        yield "Other shapes, types and layouts, in which xkern should lose by no more than 10%:\n"
        yield table(beside, ["row", "case", "ratio", "xkern", "peers"])


def unrecorded():
    recorded = {name for machine in machines() for name in machine["rows"]}
    names = [row.name for row in all_rows() if row.name not in recorded]

    def shortened(name):
        """A family of which no row is recorded is named as a whole."""
        family = "-".join([*name.split("-")[:2], ""])
        whole = is_beside(name) and not any(other.startswith(family) for other in recorded)
        return f"{family}*" if whole else name

    families = dict.fromkeys(map(shortened, names))
    if families:
        yield f"## Not measured\n\nNo run is recorded of {', '.join(f'`{n}`' for n in families)}.\n"


def page():
    sections = (part for machine in machines() for part in section(machine))
    return "\n".join([METHOD, *sections, *unrecorded()])


def plot(path):
    from matplotlib.figure import Figure

    def shown(machine):
        short = (pair for pair in rows_of(machine, beside=True) if is_short(pair[1]))
        return [pair for pair in (*rows_of(machine), *short) if "ratio" in pair[1]]

    panels = {machine["hardware"]: shown(machine) for machine in machines()}
    panels = {title: rows for title, rows in panels.items() if rows}
    most = max(map(len, panels.values()))
    figure = Figure(figsize=(6 * len(panels), 1.2 + 0.22 * most), layout="constrained")
    for axes, (title, rows) in zip(
        figure.subplots(1, len(panels), sharex=True, squeeze=False)[0], panels.items(), strict=True
    ):
        names = [name for name, _ in rows]
        colours = ["tab:orange" if is_short(r) else "tab:blue" for _, r in rows]
        axes.barh(names, [r["ratio"] - 1 for _, r in rows], left=1, color=colours)
        axes.scatter([r["target"] for _, r in rows], names, marker="|", c="black", label="target")
        axes.set(xscale="log", xlabel="times as fast as the fastest peer", ylim=(most, -1))
        axes.set_title(title, fontsize=10)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.legend(loc="upper right")
    figure.savefig(path, dpi=90)


def write():
    PAGE.write_text(page())
    plot(PAGE.with_suffix(".png"))
