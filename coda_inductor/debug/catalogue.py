"""Every reason to decline a site. ``python -m coda_inductor.debug.catalogue > docs/codes.md`` documents them."""

from coda_inductor.attention import codes as attention
from coda_inductor.findings import Code
from coda_inductor.graph import codes as graph
from coda_inductor.lowering import codes as lowering
from coda_inductor.padding import codes as padding
from coda_inductor.patterns import codes as patterns
from coda_inductor.reparam import codes as reparam

FOLDERS = {
    "No one call can stand for the nodes": graph,
    "The region is not quite a pattern": patterns,
    "The match cannot be rewritten": reparam,
    "No kernel should run it": lowering,
    "The attention call stays as written": attention,
    "The forward computes its padding": padding,
}

_INTRODUCTION = """\
# Decline codes

A site that looks fusable and is left to Inductor is *declined*. It still computes what it did before. Each decline has
one of these stable codes, the model's source line and the offending fact. They appear in
[`coda-inductor explain`](explain.md), in [the dump](dump.md), and in the log at level `INFO`.

`python -m coda_inductor.debug.catalogue > docs/codes.md` writes this page from the package's `codes.py` files.
"""


def codes() -> dict[str, list[Code]]:
    return {title: [x for x in vars(folder).values() if isinstance(x, Code)] for title, folder in FOLDERS.items()}


def markdown() -> str:
    lines = [_INTRODUCTION]
    for title, own in codes().items():
        rows = ((f"`{code.name}`", code.meaning, code.remedy) for code in own)
        lines += [f"## {title}", "", "| Code | Meaning | What makes it fuse |", "|---|---|---|"]
        lines += ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows]
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(markdown(), end="")
