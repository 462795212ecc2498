"""The results of the sweep of model types, as docs/models.md."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, get_args

import torch
import transformers

from bench.tasks import TASKS
from bench.tiny_models import LAYERS

Status = Literal["agrees", "agrees only in fp64", "fails", "not run"]
KINDS = ("rmsnorm", "layernorm", "rope", "gated", "activation", "experts", "residual", "loss")
TOLERANCE, FP64_TOLERANCE = 1e-4, 1e-8
_FREQUENT = 3
_INTRODUCTION = f"""# Models

`python -m bench.families` writes this page. It builds a version with {LAYERS} layers of each model type, with norm
weights away from one and biases away from zero, and runs one training step in fp32 on the CPU: in eager, and through
the pass and AOTAutograd with the epilogues' PyTorch reading. One model in ten also goes through Inductor. Outputs are
read after the backward. Masked language models and encoder-decoders get a padded batch, and vision-language models an
image. The samples of timm and diffusers need the extra `bench`.

A model *agrees* if its outputs and every gradient are within {TOLERANCE:g} of eager's, or nearer to fp64 than eager's
are. No GPU kernel runs, and the kernels can decline a site for reasons of their own. Dropout is off.

Batch norms of a few values and ties in a max-pool can amplify fp32's rounding beyond that. Such a model agrees *only in
fp64*, to {FP64_TOLERANCE:g}, with the same sites fused. Beside it stand its difference in fp32,
and eager's own from fp64.

The numbers count fused sites, attention aside. Their share is of the sites that the report lists, fused or declined;
an unfused sum or activation is listed only if it nearly matches. Several graphs mean graph breaks, and a graph that
several layers share counts once. [patterns.md](patterns.md) explains the codes.
"""


@dataclass
class Outcome:
    status: Status
    note: str = ""
    fused: dict[str, int] = field(default_factory=dict)
    declined: dict[str, int] = field(default_factory=dict)
    """How many sites, by code."""
    graphs: int = 0
    error: float = 0.0


def page(outcomes: dict[tuple[str, str], Outcome]) -> str:
    """`outcomes` are by task and family."""
    sections: dict[str, dict[str, Outcome]] = defaultdict(dict)
    for (task, family), outcome in outcomes.items():
        sections[TASKS[task].title][family] = outcome
    lines = [
        _INTRODUCTION,
        f"With torch {torch.__version__} and transformers {transformers.__version__}:",
        "",
        "| Models | Agree | Only in fp64 | Fail | Not run | Sites fused | Most frequent declines, with their sites |",
        "|---|--:|--:|--:|--:|--:|---|",
        *(_summary(title, section.values()) for title, section in sections.items()),
        _summary("All", outcomes.values()),
    ]
    for title, section in sections.items():
        lines += ["", f"## {title}", "", *_table(section), *_left_out(section)]
    return "\n".join(lines) + "\n"


def _summary(title: str, outcomes: Collection[Outcome]) -> str:
    counts = Counter(outcome.status for outcome in outcomes)
    fused = sum(sum(outcome.fused.values()) for outcome in outcomes)
    declined = sum((Counter(outcome.declined) for outcome in outcomes), Counter[str]())
    share = fused / max(fused + declined.total(), 1)
    frequent = ", ".join(f"`{code}` {count}" for code, count in declined.most_common(_FREQUENT))
    statuses = " | ".join(str(counts[status]) for status in get_args(Status))
    return f"| {title} | {statuses} | {share:.0%} | {frequent} |"


def _table(outcomes: dict[str, Outcome]) -> list[str]:
    lines = [f"| Family | {' | '.join(KINDS)} | Graphs | Declined |", f"|---|{'--:|' * (len(KINDS) + 1)}---|"]
    for family, outcome in outcomes.items():
        if outcome.status.startswith("agrees"):
            sites = " | ".join(str(outcome.fused.get(kind, "")) for kind in KINDS)
            lines.append(f"| {family} | {sites} | {outcome.graphs} | {', '.join(f'`{c}`' for c in outcome.declined)} |")
    return lines


def _left_out(outcomes: dict[str, Outcome]) -> list[str]:
    families = defaultdict(list)
    for family, outcome in outcomes.items():
        if outcome.status != "agrees":
            families[f"{outcome.status.capitalize()} ({outcome.note})"].append(family)
    return [line for reason, names in sorted(families.items()) for line in ("", f"{reason}: {', '.join(names)}.")]
