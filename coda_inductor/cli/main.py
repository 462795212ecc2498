"""The commands and their options. PyTorch is imported only once a command runs, so ``--help`` is quick."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from coda_inductor.cli.problem import Problem

app = typer.Typer(
    help='Shows what torch.compile(backend="coda") does to a Hugging Face causal language model.',
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


class Dtype(str, Enum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


Model = Annotated[str, typer.Argument(help="A name on the Hugging Face Hub, or a local folder.", show_default=False)]
Batch = Annotated[int, typer.Option(min=1, help="Sequences in a batch.")]
Length = Annotated[
    int | None,
    typer.Option(
        min=2, help="Tokens in a sequence.", show_default="2048 on a GPU, 128 on the CPU, or the model's limit"
    ),
]
Train = Annotated[bool, typer.Option("--train/--inference", help="With a loss and a backward, or under no_grad.")]
DtypeOption = Annotated[
    Dtype | None,
    typer.Option(case_sensitive=False, help="The model's dtype.", show_default="bfloat16 on a GPU, float32 on the CPU"),
]
Dump = Annotated[Path | None, typer.Option(metavar="DIR", help="Write the graphs, the kernels and a page about them.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


@app.command()
def explain(
    model: Model,
    batch: Batch = 4,
    length: Length = None,
    train: Train = True,
    dtype: DtypeOption = None,
    gpu: Annotated[
        str | None,
        typer.Option(help="The target: a name such as a100, sm_89, or cpu.", show_default="this GPU, or else h100"),
    ] = None,
    dump: Dump = None,
    as_json: Json = False,
) -> None:
    """Show what would fuse, and why the rest would not. Needs only config.json: no weights and no GPU."""
    from coda_inductor.cli import explain as command
    from coda_inductor.cli.workload import Request

    command.run(Request(model, batch, length, train, dtype and dtype.value), gpu, dump, as_json)


@app.command()
def compare(
    model: Model,
    batch: Batch = 2,
    length: Length = None,
    train: Train = True,
    dtype: DtypeOption = None,
    steps: Annotated[int, typer.Option(min=1, help="Timed steps of each contender.")] = 5,
    random_weights: Annotated[bool, typer.Option("--random-weights", help="Read only config.json.")] = False,
    dump: Dump = None,
    as_json: Json = False,
) -> None:
    """Run a few steps beside eager and Inductor, and show error, time and memory. Exits with 1 if coda disagrees."""
    from coda_inductor.cli import compare as command
    from coda_inductor.cli.workload import Request

    request = Request(model, batch, length, train, dtype and dtype.value)
    if not command.run(request, steps, random_weights, dump, as_json):
        raise typer.Exit(1)


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="coda-inductor")
    except Problem as problem:
        typer.echo(f"coda-inductor: {problem}", err=True)
        raise SystemExit(2) from None
