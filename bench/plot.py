"""Draws the results of ``bench.steps --json``: ``python -m bench.plot docs/benchmarks.png RESULTS.json ...``."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench.workloads import SWEEP

_COLOURS = {
    "inductor": "#9aa0a6",
    "liger": "#e0a030",
    "tuned": "#4a6fa5",
    "torchao-tensorwise": "#a56aa0",
    "coda-mask-only": "#9cc9b4",
    "coda": "#1b8a5a",
    "coda-layers": "#0e5c3a",
    "coda-skip": "#63c08f",
    "coda-fp8": "#8fbf26",
}
Results = dict[str, dict[str, dict[str, Any]]]
"""By workload, and then by contender."""


def steps(axes: Axes, results: Results) -> None:
    """One bar for each contender, with the range of its steps."""
    names, labelled = [name for name in results if name not in SWEEP], set()
    for place, name in enumerate(names):
        rows = {label: results[name][label] for label in _COLOURS if "median_ms" in results[name].get(label, {})}
        for i, (label, row) in enumerate(rows.items()):
            y, median = place + 0.26 * (i - (len(rows) - 1) / 2), row["median_ms"]
            spread = [[median - min(row["milliseconds"])], [max(row["milliseconds"]) - median]]
            legend = None if label in labelled else label
            axes.barh(y, median, 0.23, xerr=spread, color=_COLOURS[label], label=legend, error_kw={"linewidth": 0.6})
            axes.text(max(row["milliseconds"]) + 4, y, f"{median:.0f}", va="center", fontsize=7)
            labelled.add(label)
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.set(xlabel="ms for one step (shorter is better)", title="Whole steps")
    axes.legend(frameon=False)


def sweep(axes: Axes, results: Results) -> None:
    """For each width, `tuned`'s time over coda's: of the step, and if it was profiled, of its kernels."""
    lines: dict[int, dict[int, list[dict[str, Any]]]] = {}
    for name in (name for name in SWEEP if name in results):
        width, tokens = map(int, name.split("@"))
        lines.setdefault(width, {})[tokens] = [results[name][label] for label in ("tuned", "coda")]
    for width, pairs in lines.items():
        ratios = [tuned["median_ms"] / coda["median_ms"] for tuned, coda in pairs.values()]
        (line,) = axes.semilogx(list(pairs), ratios, marker="o", base=2, label=f"width {width}")
        busy = [[sum(kernel["ms"] for kernel in row.get("kernels", ())) for row in pair] for pair in pairs.values()]
        if all(map(all, busy)):
            axes.plot(list(pairs), [tuned / coda for tuned, coda in busy], ":", color=line.get_color())
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xlabel="tokens in a training step", ylabel="times as fast as tuned Inductor")
    axes.set_title("One or two layers (dotted: the GPU's time alone)")
    axes.legend(frameon=False)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.plot", description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("results", type=Path, nargs="+")
    args = parser.parse_args(argv)
    reports = [json.loads(path.read_text()) for path in args.results]
    results = {name: each["contenders"] for report in reports for name, each in report["workloads"].items()}
    panels = [draw for draw, swept in ((steps, False), (sweep, True)) if any((n in SWEEP) == swept for n in results)]
    figure = Figure(figsize=(7 * len(panels), 5.5), layout="constrained")
    for draw, axes in zip(panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True):
        draw(axes, results)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(" and ".join(sorted({report["machine"]["device"] for report in reports})))
    figure.savefig(args.image, dpi=100)


if __name__ == "__main__":
    main()
