"""Prints the fused and declined sites of a report."""

from collections import Counter
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from coda_inductor.debug import report


def console(*, stderr: bool = False) -> Console:
    """Names and source text from a model are never markup."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def show(graphs: Sequence[report.Entry]) -> None:
    out = console()
    table = Table("Kind", "Fused", "Kernels", "Declined", "Why", box=box.SIMPLE_HEAD, pad_edge=False)
    for row in report.tally(graphs):
        declined = row["declined"]
        cells = row["fused"], ", ".join(row["kernels"]), sum(declined.values()), ", ".join(declined)
        table.add_row(row["kind"], *map(str, cells))
    out.print(table if table.rows else "\nNothing in this model looks like one of the patterns.\n")
    for site in report.distinct_declines(graphs):
        out.print(f"{site['source']}  {site['count']} x {site['kind']} declined [{site['code']}]", style="bold red")
        out.print(f"  {site['text']}\n  Why: {site['reason']}\n  To fuse it: {site['remedy']}\n", soft_wrap=True)
    _show_precision([site for graph in graphs for site in graph["fused"]])
    if len(graphs) > 1:
        out.print(f"The model breaks into {len(graphs)} graphs. TORCH_LOGS=graph_breaks shows where.\n")


def _show_precision(fused: Sequence[report.Entry]) -> None:
    kept = Counter((x["source"], x["kind"], *x["not_fp8"].values()) for x in fused if "not_fp8" in x)
    if (count := sum("precision" in site for site in fused)) or kept:
        console().print(f"{count} sites are in FP8.")
    for (source, kind, code, reason), times in kept.items():
        console().print(f"{source}  {times} x {kind} not in FP8 [{code}]: {reason}", soft_wrap=True)
