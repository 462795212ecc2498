"""Writes each graph's code, programs and kernels into a directory, and one ``report.json`` for all of them."""

import json
import os
import threading
from collections import defaultdict
from pathlib import Path
from typing import Any

from torch.fx import GraphModule

from coda_inductor.lowering.choice import family
from coda_inductor.transform import Transformed

_graphs: dict[Path, list[dict[str, Any]]] = defaultdict(list)
"""What this process has reported into each directory."""
_lock = threading.Lock()


def code(module: GraphModule) -> str:
    return module.print_readable(print_output=False)


def write(directory: Path, before: str, after: str, transformed: Transformed) -> None:
    with _lock:
        graphs = _graphs[directory]
        folder = directory / f"graph_{len(graphs)}"
        _write(folder / "before.py", before)
        _write(folder / "after.py", after)
        records = (record for records in transformed.regions.values() for record in records)
        launches = {launch[:2]: None for record in records for launch in record.forward + record.backward}
        for i, (program, plan) in enumerate(launches):
            _write(folder / f"program_{i}.txt", f"{program}\n")
            if plan is not None:
                suffix, text = family(plan.family).source(program, plan)
                _write(folder / f"kernel_{i}_{plan.family}.{suffix.lstrip('.')}", text)
        graphs.append(_report(transformed))
        _write(directory / "report.json", json.dumps({"version": 1, "graphs": graphs}, indent=1))


def _report(transformed: Transformed) -> dict[str, Any]:
    return {
        "fused": [{"kind": s.kind, "source": str(s.source), "kernel": s.kernel} for s in transformed.fused],
        "declined": [
            {"kind": s.kind, "source": str(s.source), "code": s.code.name, "reason": s.reason}
            for s in transformed.declined
        ],
    }


def _write(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)
