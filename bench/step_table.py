"""The whole-step benchmark's results, as text."""

from typing import Any

from bench import step_profile

_BASELINES = ("inductor", "tuned", "liger")


def table(name: str, result: dict[str, Any]) -> str:
    """A row for each contender. A ratio above 1 means that the row is faster than the column's baseline."""
    rows = result["contenders"]
    baselines = {each: rows[each]["median_ms"] for each in _BASELINES if "median_ms" in rows.get(each, {})}
    grid = [["", "ms", "spread", *(f"vs {each}" for each in baselines), "peak GiB", "first step", "value", "gradients"]]
    remarks = list(result["notes"])
    for label, row in rows.items():
        remarks += [f"{label}: {text}" for text in (row.get("skipped"), row.get("fused")) if text]
        remarks += [f"{label}: saves {row['saved_bytes'] / 2**30:.2f} GiB"] if row.get("saved_bytes") else []
        remarks += [f"{label}: PROBLEM: {text}" for text in row["problems"]]
        if "first_step_s" in row:
            grid.append([label + " (!)" * bool(row["problems"]), *_timing(row, baselines), _first(row), *_errors(row)])
    widths = [max(len(line[column]) for line in grid) for column in range(len(grid[0]))]
    lines = [
        "  ".join(
            [line[0].ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(line[1:], widths[1:], strict=True))]
        )
        for line in grid
    ]
    return "\n".join([f"\n{name}: {result['description']}", *lines, *(f"  {text}" for text in remarks)])


def _timing(row: dict[str, Any], baselines: dict[str, float]) -> list[str]:
    if "median_ms" not in row:
        return ["-"] * (3 + len(baselines))
    ratios = [f"{ms / row['median_ms']:.3f}" for ms in baselines.values()]
    peak = "-" if row["peak_bytes"] is None else f"{row['peak_bytes'] / 2**30:.2f}"
    return [f"{row['median_ms']:.1f}", f"{row['spread_ms']:.1f}", *ratios, peak]


def _first(row: dict[str, Any]) -> str:
    text = f"{row['first_step_s']:.1f} s" + (f" ({row['caches']})" if row["caches"] else "")
    return f"{row['cold_first_step_s']:.1f} s (cold), {text}" if "cold_first_step_s" in row else text


def _errors(row: dict[str, Any]) -> list[str]:
    """The relative difference from the reference of the loss or logits, and of the median and the worst gradient."""
    if not (found := row.get("agreement")):
        return ["-", "-"]
    gradients = f"{found['median_gradient']:.1e} / {found['worst_gradient']:.1e}" if found["worst_parameter"] else "-"
    return [f"{found['value']:.1e}", gradients]


def profiles(name: str, result: dict[str, Any], top: int) -> str:
    kernels = {label: row["kernels"] for label, row in result["contenders"].items() if "kernels" in row}
    lines = [f"\n{name}, {label}: " + "\n".join(step_profile.lines(each, top)) for label, each in kernels.items()]
    # Only a contender whose GEMMs carry no epilogue, and whose attention has no dense mask, shows the floor.
    if label := next((each for each in ("tuned", "coda-mask-only") if each in kernels), None):
        groups = step_profile.by_group(kernels[label])
        lines.append(
            f"\n{name}: the floor (GEMMs and attention of {label}) is {groups['gemm'] + groups['attention']:.1f} ms"
        )
    return "\n".join(lines)
