"""Writes docs/performance.md and its plot from the results files."""

import json
from pathlib import Path

from benchmarks.harness import natural_order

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
pip install ".[benchmarks]"
python tests/benchmarks/run.py               # lists the rows
python tests/benchmarks/run.py C1 'G*' --record
```

`--record` updates this machine's file in `tests/benchmarks/results`, which has quartiles too, and
generates this page. It lists only rows that have been recorded. C5 and C5-digits-1e-2 were run with
`--quick`, which leaves out their slowest peers. The CPU is a virtual machine, on which a row's
ratio can move by a third between runs.

![Each row's ratio to the fastest peer, with its target](performance.png)
"""


def machines():
    return [json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json"))]


def rows_of(machine):
    return sorted(machine["rows"].items(), key=lambda pair: natural_order(pair[0]))


def times(contenders):
    ordered = sorted(contenders.items(), key=lambda pair: pair[1].get("median", float("inf")))
    return "; ".join(
        f"{name} {t['median']:,g}" if "median" in t else f"{name} failed" for name, t in ordered
    )


def line(name, record):
    ratio = f"{record['ratio']:g}×" if "ratio" in record else "no peer"
    if record.get("ratio", record["target"]) < record["target"]:
        ratio = f"**{ratio}**"
    ours = f"{record['xkern']['median']:,g}"
    if "gb_per_s" in record:
        ours += f" ({record['gb_per_s']:,.0f} GB/s)"
    others = times(record["peers"]), times(record.get("floors", {}))
    cells = name, record["case"], ratio, f"{record['target']:g}×", ours, *others
    return f"| {' | '.join(cells)} |"


def page():
    parts = [METHOD]
    for machine in machines():
        versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
        parts += [
            f"## {machine['hardware']}\n\nWith {versions}.\n",
            "| row | case | ratio | target | xkern | peers | for scale |\n" + "|---" * 7 + "|",
            *(line(name, record) for name, record in rows_of(machine) if "xkern" in record),
            "",
            *(
                f"{name}: {record['case']}. {record['outcome']}.\n"
                for name, record in rows_of(machine)
                if "outcome" in record
            ),
        ]
    return "\n".join(parts)


def plot(path):
    from matplotlib.figure import Figure

    panels = {
        machine["hardware"]: [pair for pair in rows_of(machine) if "ratio" in pair[1]]
        for machine in machines()
    }
    height = 1.2 + 0.22 * max(map(len, panels.values()))
    figure = Figure(figsize=(5 * len(panels), height), layout="constrained")
    for axes, (title, rows) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        names = [name for name, _ in rows]
        colours = ["tab:blue" if r["ratio"] >= r["target"] else "tab:orange" for _, r in rows]
        axes.barh(names, [r["ratio"] - 1 for _, r in rows], left=1, color=colours)
        axes.scatter([r["target"] for _, r in rows], names, marker="|", c="black", label="target")
        axes.set(xscale="log", xlabel="times as fast as the fastest peer", ylim=(len(rows), -1))
        axes.set_title(title, fontsize=10)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.legend(loc="lower right")
    figure.savefig(path, dpi=90)


def write():
    PAGE.write_text(page())
    plot(PAGE.with_suffix(".png"))
