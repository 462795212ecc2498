"""The contents of ``report.json``."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from coda_inductor.debug.estimate import Estimate
from coda_inductor.findings import KINDS, Declined, Fused, Source
from coda_inductor.transform import Transformed

VERSION = 1

Entry = dict[str, Any]


def document(graphs: Iterable[Entry]) -> Entry:
    return {"version": VERSION, "graphs": list(graphs)}


def entry(transformed: Transformed, estimate: Estimate) -> Entry:
    """What happened to one graph."""
    return {
        "fused": [_fused(site) for site in transformed.fused],
        "declined": [_declined(site) for site in transformed.declined],
        "estimate": estimate._asdict(),
    }


def tally(graphs: Iterable[Mapping[str, Any]]) -> list[Entry]:
    """For each kind that occurs: how many sites fused, on which kernels, and how many were declined under each code."""
    graphs = list(graphs)
    rows = []
    for kind in KINDS:
        fused, declined = ([s for g in graphs for s in g[key] if s["kind"] == kind] for key in ("fused", "declined"))
        if fused or declined:
            kernels, codes = sorted({s["kernel"] for s in fused}), Counter(s["code"] for s in declined)
            rows.append({"kind": kind, "fused": len(fused), "kernels": kernels, "declined": dict(codes)})
    return rows


def total_estimate(graphs: Iterable[Mapping[str, Any]]) -> Estimate:
    return Estimate(*map(sum, zip(*(Estimate(**graph["estimate"]) for graph in graphs), strict=True)))


def distinct_declines(graphs: Iterable[Mapping[str, Any]]) -> list[Entry]:
    """The declined sites with a count, since every layer repeats them."""
    counts = Counter(tuple(site.items()) for graph in graphs for site in graph["declined"])
    return [dict(site, count=count) for site, count in counts.items()]


def size(count: float) -> str:
    """A number of bytes, for people."""
    for unit in ("B", "KiB", "MiB"):
        if abs(count) < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def _fused(site: Fused) -> Entry:
    optional = {
        "provider": site.provider,
        "gemm": site.cublas and "cublas",
        "precision": site.fp8 and "fp8",
        "not_fp8": site.not_fp8 and {"code": site.not_fp8[0].name, "reason": site.not_fp8[1]},
    }
    return {"kind": site.kind, **_place(site.source), "kernel": site.kernel} | {k: x for k, x in optional.items() if x}


def _declined(site: Declined) -> Entry:
    code = site.code
    return {"kind": site.kind, **_place(site.source), "code": code.name, "reason": site.reason, "remedy": code.remedy}


def _place(source: Source) -> Entry:
    return {"source": str(source), "path": source.path, "text": source.text}
