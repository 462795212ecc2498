"""The commands and their options. PyTorch is imported only once a command runs, so ``--help`` is quick."""

from enum import Enum
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from coda_inductor.cli.problem import Problem

app = typer.Typer(
    help='Shows what torch.compile(backend="coda") does to a Hugging Face language model.',
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


class Dtype(str, Enum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"
    bf16 = "bf16"
    fp16 = "fp16"
    fp32 = "fp32"

    @property
    def in_torch(self) -> str:
        return {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}.get(self.value, self.value)


class Padding(str, Enum):
    exact = "exact"
    skip = "skip"


Model = Annotated[
    str,
    typer.Argument(help="A model or an adapter: its name on the Hugging Face Hub, or its folder.", show_default=False),
]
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
Lora = Annotated[int | None, typer.Option(min=1, metavar="RANK", help="Train adapters on all linear layers.")]
PaddingOption = Annotated[
    Padding | None, typer.Option(case_sensitive=False, help="Pad the batch, and use this value of coda.padding.")
]
Checkpointing = Annotated[bool, typer.Option("--checkpointing", help="Turn gradient checkpointing on.")]
Dump = Annotated[Path | None, typer.Option(metavar="DIR", help="Write the graphs, the kernels and a page about them.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"coda-inductor {metadata.version('coda-inductor')}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def explain(
    model: Model,
    batch: Batch = 4,
    length: Length = None,
    train: Train = True,
    dtype: DtypeOption = None,
    lora: Lora = None,
    padding: PaddingOption = None,
    checkpointing: Checkpointing = False,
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

    request = Request(
        model, batch, length, train, dtype and dtype.in_torch, lora, padding and padding.value, checkpointing
    )
    command.run(request, gpu, dump, as_json)


@app.command()
def compare(
    model: Model,
    batch: Batch = 2,
    length: Length = None,
    train: Train = True,
    dtype: DtypeOption = None,
    lora: Lora = None,
    padding: PaddingOption = None,
    checkpointing: Checkpointing = False,
    steps: Annotated[int, typer.Option(min=1, help="Timed steps of each contender.")] = 5,
    random_weights: Annotated[bool, typer.Option("--random-weights", help="Read only config.json.")] = False,
    dump: Dump = None,
    as_json: Json = False,
) -> None:
    """Run a few steps beside eager and Inductor, and show error, time and memory. Exits with 1 if coda disagrees."""
    from coda_inductor.cli import compare as command
    from coda_inductor.cli.workload import Request

    request = Request(
        model, batch, length, train, dtype and dtype.in_torch, lora, padding and padding.value, checkpointing
    )
    if not command.run(request, steps, random_weights, dump, as_json):
        raise typer.Exit(1)


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="coda-inductor")
    except Problem as problem:
        typer.echo(f"coda-inductor: {problem}", err=True)
        raise SystemExit(2) from None
