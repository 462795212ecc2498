"""The dump's page: one HTML file with no script, which loads nothing else."""

import functools
import itertools
from collections.abc import Sequence

import jinja2
import pygments
from markupsafe import Markup
from pygments.formatters.html import HtmlFormatter
from pygments.lexers.python import PythonLexer

from coda_inductor.debug import report
from coda_inductor.debug.listings import Listings
from coda_inductor.debug.outline import outline
from coda_inductor.debug.snapshot import Snapshot, Step
from coda_inductor.epilogue.program import Program
from coda_inductor.transform import Transformed

_MOST_OPERATIONS = 14


def section(name: str, before: Snapshot, transformed: Transformed, listings: Listings) -> str:
    """The drawing of one graph."""
    template = _templates().get_template("graph.html")
    return template.render(name=name, blocks=outline(before, transformed), listings=listings)


def whole(entries: Sequence[report.Entry], sections: Sequence[str]) -> str:
    template = _templates().get_template("page.html")
    return template.render(
        kinds=report.tally(entries),
        declines=report.distinct_declines(entries),
        estimate=report.total_estimate(entries),
        sections=map(Markup, sections),
        colours=Markup(HtmlFormatter(style="default").get_style_defs(".code")),
    )


@functools.cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("coda_inductor.debug")
    templates = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters.update(
        python=_python, size=report.size, operations=_operations, product=_product, results=_results
    )
    return templates


def _python(text: object) -> Markup:
    return Markup(pygments.highlight(str(text), PythonLexer(), HtmlFormatter(nowrap=True)).rstrip("\n"))


def _operations(steps: Sequence[Step]) -> str:
    names = [name for name, _ in itertools.groupby(step.operation for step in steps)]
    more = len(names) - _MOST_OPERATIONS
    return ", ".join(names[:_MOST_OPERATIONS]) + (f", … ({more} more)" if more > 0 else "")


def _product(program: Program) -> str:
    """A GEMM's widths, such as ``2048 → 2048 | 512 | 512``."""
    inputs = " + ".join(str(program.operands[a].width) for a in program.a)
    return f"{inputs} → " + " | ".join(str(part.width) for part in program.parts for _ in part.b)


def _results(program: Program) -> str:
    sinks = sorted((output.sink for part in program.parts for output in part.outputs), reverse=True)
    counts = ((sink.replace("_", " "), len(list(run))) for sink, run in itertools.groupby(sinks))
    return ", ".join(sink if count == 1 else f"{count} {sink}s" for sink, count in counts)
