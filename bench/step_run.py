"""One workload in one process: each contender's first step, the checks, and then the interleaved timing."""

import gc
import sys
import traceback
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.utils import counters

from bench import step_profile
from bench.contenders import CONTENDERS, launches
from bench.turns import Turns, graph_count
from bench.workloads import Workload
from coda_inductor.measure import Bench, Outcome, Step, agreement

Row = dict[str, Any]

_LIGHT_BYTES = 3 * 2**30
_PEER_SLACK, _ERRORS = 1.25, ("median_gradient", "worst_gradient")


def configure(*, compile_backward_early: bool) -> None:
    """Settings for every contender alike. An early backward is the same code, compiled before any memory is taken."""
    dynamo = torch._dynamo.config
    dynamo.recompile_limit = max(dynamo.recompile_limit, 4 * len(CONTENDERS))
    dynamo.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    torch._functorch.config.force_non_lazy_backward_lowering = compile_backward_early


def run(
    name: str,
    workload: Workload,
    contenders: list[str],
    device: torch.device,
    *,
    rounds: int,
    profile: bool,
    dumps: Path | None,
    turns: Turns,
) -> dict[str, Any]:
    """The first contender that runs is the reference. With no `rounds`, only first steps are run."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    light = workload.rough_bytes()[1] < _LIGHT_BYTES
    with turns.gpu(light=light):
        model, inputs = workload.build(device), workload.inputs(device)
    bench = Bench(model)
    rows: dict[str, Row] = {contender: {"problems": []} for contender in contenders}
    steps: dict[str, Step] = {}
    reference: tuple[str, Outcome] | None = None

    def fail(contender: str, error: Exception) -> None:
        print(f"{name}: {contender} failed", *traceback.format_exception(error), sep="\n", file=sys.stderr, flush=True)
        rows[contender]["problems"].append(f"{type(error).__name__}: {error}".splitlines()[0][:300])

    for label, row in rows.items():
        contender = CONTENDERS[label]
        if reason := contender.unsuited(workload, device):
            row["skipped"] = reason
            continue
        dump = dumps / name / label if dumps and contender.backend == "coda" else None
        try:
            if dump:
                (dump / "report.json").unlink(missing_ok=True)
            step = contender.prepare(workload, model, inputs, dump)
            launched, caches = launches(), Counter(counters["aot_autograd"])
            turns.waited = 0.0
            with turns.gpu(once_compiled=contender.backend is not None, light=light):
                waited_before = turns.waited
                seconds, outcome = bench.first_step(step)
                row["first_step_s"] = seconds - (turns.waited - waited_before)
                row["caches"] = _cache_state(Counter(counters["aot_autograd"]) - caches) if contender.backend else ""
                if workload.drops:
                    row["skipped"] = "not compared, since each contender's dropout draws other numbers"
                elif reference is not None:
                    dtype = torch.float8_e4m3fn if contender.in_fp8 else workload.compute_dtype(device)
                    found = agreement(outcome, reference[1], dtype)
                    row["agreement"] = asdict(found) | {"reference": reference[0]}
                elif len(rows) > 1:
                    reference = label, outcome.to("cpu")
                del outcome
            steps[label] = step
            if dump:
                row["fused"], problems = contender.audit(workload, device, dump, launches() - launched)
                row["problems"] += problems
            print(f"{name}: {label} ran its first step in {row['first_step_s']:.1f} s", *row["problems"], flush=True)
        except Exception as error:
            fail(label, error)

    for label, row in rows.items():  # Only now, because the peer that excuses one may run after it.
        if "agreement" in row and not (row["agreement"]["holds"] or _as_near_as_a_peer(label, rows, workload)):
            row["problems"].append(f"DISAGREES with {row['agreement']['reference']}: {row['agreement']}")

    notes = ["first steps shared the host with other processes"] if turns.shared else []
    if rounds:
        with turns.machine():
            graphs, retries = graph_count(), _allocator_retries(device)
            for label, timing in bench.interleaved(steps, rounds, on_error=fail).items():
                rows[label] |= {"median_ms": timing.median, "spread_ms": timing.spread} | asdict(timing)
            if graph_count() > graphs:
                notes.append(f"{graph_count() - graphs} graph(s) were compiled after the first steps")
            if retried := _allocator_retries(device) - retries:
                notes.append(f"the allocator emptied its cache {retried} time(s): time fewer contenders together")
            for label in (label for label in steps if profile and "median_ms" in rows[label]):
                try:
                    rows[label]["kernels"] = step_profile.kernel_times(bench, steps[label])
                    rows[label]["saved_bytes"] = step_profile.saved_bytes(bench, steps[label])
                except Exception as error:
                    fail(label, error)
    return {"description": workload.describe(), "notes": notes, "contenders": rows}


def _as_near_as_a_peer(label: str, rows: dict[str, Row], workload: Workload) -> bool:
    """Where rounding alone moves the gradients far: in FP8, and where it sends some tokens to other experts."""
    peers = ("torchao-rowwise",) if CONTENDERS[label].in_fp8 else ("inductor", "tuned") * workload.is_routed
    own, others = rows[label]["agreement"], (rows.get(peer, {}).get("agreement") for peer in peers)
    return any(all(own[x] <= _PEER_SLACK * peer[x] for x in _ERRORS) for peer in others if peer)


def _allocator_retries(device: torch.device) -> int:
    return torch.cuda.memory_stats(device)["num_alloc_retries"] if device.type == "cuda" else 0


def _cache_state(events: Counter[str]) -> str:
    """After a miss the graph is compiled afresh, but its kernels may well be cached: that is neither warm nor cold."""
    if events["autograd_cache_bypass"]:
        return "uncacheable"
    return "warm" if events["autograd_cache_hit"] and not events["autograd_cache_miss"] else "graph miss"
