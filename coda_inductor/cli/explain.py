"""``coda-inductor explain``: takes a model without weights through the pass, and stops before Inductor."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.node import map_arg

from coda_inductor import torch_private as private
from coda_inductor.cli import quantised, settings, sites
from coda_inductor.cli.problem import Problem, cause
from coda_inductor.cli.workload import Request, Workload
from coda_inductor.debug import dump, estimate, report, snapshot
from coda_inductor.graph.nodes import example
from coda_inductor.lowering.choice import HOPPER, Target
from coda_inductor.options import Options
from coda_inductor.transform import transform

GPUS = {
    **{"t4": 75, "a100": 80, "a10": 86, "rtx3090": 86, "l4": 89, "l40s": 89, "rtx4090": 89},
    **{"h100": 90, "h200": 90, "b200": 100, "rtx5090": 120},
}


def run(request: Request, gpu: str | None, directory: Path | None, as_json: bool) -> None:
    capability = _capability(gpu)
    options = settings.checked(directory, request.padding, capability)
    workload = Workload(request, on_gpu=capability is not None)
    with sites.console(stderr=True).status("Tracing the model"):
        graphs = _trace(workload, options, Target(options.kernels, capability))
    total = report.total_estimate(graphs)
    target = f"sm_{capability}" if capability else "cpu"
    if as_json:
        summary = {**workload.settings(), "target": target, "kinds": report.tally(graphs), "estimate": total._asdict()}
        summary["quantisation"] = quantised.method(workload.quantisation) if workload.quantisation else None
        print(json.dumps(summary | report.document(graphs), indent=1))
        return
    out = sites.console()
    out.print(f"{workload}, for {target}", style="bold", soft_wrap=True)
    if workload.quantisation:
        method = quantised.method(workload.quantisation)
        fuses = quantised.fuses(workload.quantisation)
        effect = "its layers fuse as plain ones do" if fuses else "nothing fuses into such a layer"
        out.print(f"The checkpoint is quantised ({method}), and {effect}.", soft_wrap=True)
    sites.show(graphs)
    before, after, saved = total
    if before:
        traffic = f"{report.size(before - after)} less ({report.size(before)} -> {report.size(after)})"
        out.print("Estimated from the graph, against one fused pass between each two GEMMs:")
        out.print(f"  forward traffic in the fused regions  {traffic}")
    if saved:
        out.print(f"  activations saved for the backward    {report.size(saved)} less")
    if before and workload.train:
        out.print("The backward's traffic is not estimated.")
    if options.dump:
        out.print(f"\nThe page is {dump.into(options.dump).folder.path / 'index.html'}", soft_wrap=True)


def _capability(gpu: str | None) -> int | None:
    if gpu is None:
        return (torch.cuda.is_available() and Target.on(torch.device("cuda"), "auto").capability) or HOPPER
    name = re.sub(r"[\s_-]", "", gpu.lower())
    if name == "cpu":
        return None
    if numbered := re.fullmatch(r"(?:sm)?([1-9]\d{1,2})a?", name):
        return int(numbered[1])
    if name not in GPUS:
        raise Problem(f"unknown GPU {gpu!r}: give cpu, a compute capability such as sm_90, or one of {', '.join(GPUS)}")
    return GPUS[name]


def _trace(workload: Workload, options: Options, target: Target) -> list[report.Entry]:
    graphs: list[report.Entry] = []
    failures: list[Exception] = []

    def backend(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        results: Any = map_arg(module.graph.output_node().args[0], example)
        try:
            before = snapshot.Snapshot.of(module)
            transformed = transform(module, options, target)
            graphs.append(report.entry(transformed, estimate.estimate(before, transformed)))
            if options.dump:
                dump.into(options.dump).add(before, snapshot.code(module), transformed)
        except Exception as error:
            failures.append(error)
            raise
        return lambda *_: tuple(map(_stand_in, results))

    model = workload.untrained("meta").train(workload.train)
    try:
        with private.without_data():
            _move_to_cpu(model)
            workload.forward(torch.compile(model, backend=backend, dynamic=False), workload.inputs("cpu"))
    except Exception as error:
        if failures:  # a fault of this package deserves its traceback
            raise
        why = f"{type(error).__name__}: {cause(error)}"
        raise Problem(f"cannot trace {workload.name} without weights ({why}); `compare` runs it with them") from error
    return graphs


def _move_to_cpu(model: torch.nn.Module) -> None:
    """As ``to_empty`` does, but tied weights stay tied."""
    moved: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, old in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if old not in moved:
                new = torch.empty_strided(old.shape, old.stride(), dtype=old.dtype)
                moved[old] = torch.nn.Parameter(new, old.requires_grad) if isinstance(old, torch.nn.Parameter) else new
            setattr(module, name, moved[old])


def _stand_in(value: Any) -> Any:
    """A graph's result, without running the graph: the code after it only needs shapes and dtypes."""
    if not isinstance(value, Tensor):
        return private.number_hint(value)
    shape, strides = ([private.number_hint(size) for size in sizes] for sizes in (value.shape, value.stride()))
    return torch.empty_strided(shape, strides, dtype=value.dtype, requires_grad=value.requires_grad).clone()
