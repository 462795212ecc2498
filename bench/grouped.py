"""The grouped kernels of experts, beside ``torch._grouped_mm`` and a dense GEMM of the same work.

python -m bench.grouped
"""

import argparse
import functools
import statistics
from typing import NamedTuple

import torch
from torch import Tensor

from coda_inductor import torch_private as private
from coda_inductor.epilogue import reference
from coda_inductor.epilogue.language import argument, call, formula
from coda_inductor.epilogue.program import Program
from coda_inductor.lowering import timing
from coda_inductor.lowering.choice import HOPPER, Target, family
from coda_inductor.lowering.op import Kernel, finish
from coda_inductor.lowering.run import Launch, recording
from coda_inductor.operands import Linear, Routing
from coda_inductor.reparam.algebra.norm import Input
from coda_inductor.reparam.algebra.route import Route
from coda_inductor.reparam.regions.experts import Experts
from coda_inductor.reparam.runtime.layout import Layout
from coda_inductor.reparam.runtime.runner import Runner

BF16 = torch.bfloat16
NAMES = ("gate_up", "down", "swiglu_backward", "down_weights", "gate_up_backward", "gate_up_weights")
"""In the order of a step. The last one runs twice, for the gate and for up."""
COLUMNS = ("dense", "torch", "triton", "cute")
_TOLERANCE = 1e-2


class Shape(NamedTuple):
    tokens: int
    hidden: int
    inner: int
    experts: int
    per_token: int


SHAPES = {"moe": Shape(16384, 2048, 768, 128, 8), "mixtral": Shape(8192, 4096, 14336, 8, 2)}


@functools.cache
def shipped(sizes: Shape) -> dict[str, Launch]:
    """The launches of a step of SwiGLU experts that have no memory."""
    tokens, hidden, inner, experts, per_token = sizes
    with private.without_data(), recording() as launches:
        shapes = (tokens, hidden), (tokens, per_token), (experts, 2 * inner, hidden), (experts, hidden, inner)
        x, weights, first, last = (torch.empty(shape, dtype=BF16, requires_grad=True) for shape in shapes)
        halves = tuple(Linear(first, None, (), BF16, features=(start, start + inner)) for start in (0, inner))
        gate, routing = argument(0), Routing(weights.long(), weights, per_token)
        swiglu, tail = formula(gate * call("sigmoid", gate) * argument(1)), Linear(last, None, (), BF16)
        region = Experts(Input(x), routing, halves, swiglu, tail, None, Layout(x.shape, BF16))
        (y,) = region.apply(Runner(Target("reference", None))).values
        torch.autograd.grad(y, (x, weights, first, last), torch.empty_like(y))
    return dict(zip(NAMES, (launch for launch in launches if launch.program.a), strict=False))


def choices(sizes: Shape, skewed: bool, device: str) -> Tensor:
    """If `skewed`, a tenth of the experts, or one, get half of them. A token may choose an expert twice."""
    busy, shares = max(1, sizes.experts // 10), torch.ones(sizes.experts)
    shares[:busy] = (sizes.experts - busy) / busy if skewed else 1
    drawn = torch.multinomial(shares, sizes.tokens * sizes.per_token, True, generator=torch.Generator().manual_seed(0))
    return drawn.view(sizes.tokens, -1).to(device)


def contenders(launch: Launch, sizes: Shape, chosen: Tensor, kinds: tuple[str, ...]) -> dict[str, timing.Call]:
    """Ours have been checked against the reference. The others compute no epilogue."""
    program, device = launch.program, str(chosen.device)
    route = Route.of(Routing(chosen, None, sizes.per_token), sizes.tokens, sizes.experts)
    runner, rows = route.runner(Runner(Target("reference", None))), launch.rows or 0
    assert runner.blocks is not None and runner.segments is not None
    operands = timing.operands(program._replace(operands=program.operands[:-2]), rows, device, len(route.choice))
    for i in (i for i, operand in enumerate(program.operands) if operand.stacked):
        operands[i] = _stack(operands[i], sizes.experts)
    operands += [runner.segments[program.stacks_output], runner.blocks]

    calls: dict[str, timing.Call] = {}
    capability, expected = Target.on(chosen.device, "auto").capability or HOPPER, reference.evaluate(program, operands)
    live = slice(None) if program.stacks_output else route.real
    for kind in kinds:
        calls[kind] = functools.partial(Kernel(program, family(kind).plan(program, rows, capability)), operands)
        found = finish(program, calls[kind]())  # type: ignore[arg-type]
        errors = [timing.error(got[live], want[live]) for got, want in zip(found, expected, strict=True)]
        if not all(error < _TOLERANCE for error in errors):
            raise SystemExit(f"{kind} disagrees with the reference: relative errors {errors}")
    return calls | _peers(program, operands, route, chosen.flatten().bincount(minlength=sizes.experts).cumsum(0).int())


def _stack(matrix: Tensor, count: int) -> Tensor:
    stored = matrix if matrix.is_contiguous() else matrix.t()
    stack = stored.new_empty(count, *stored.shape).normal_(std=matrix.shape[1] ** -0.25)
    return stack if stored is matrix else stack.mT


def _peers(program: Program, operands: list[Tensor], route: Route, ends: Tensor) -> dict[str, timing.Call]:
    if program.stacks_output:
        a, b = (operands[i].t()[route.real] for i in (program.a[0], program.parts[0].b[0][0]))
        return {"dense": lambda: a.t() @ b, "torch": lambda: torch._grouped_mm(a.t(), b, offs=ends)}
    a, accumulators = torch.cat([operands[i][route.real] for i in program.a], 1), program.parts[0].b
    if program.operands[accumulators[0][0]].transposed:
        b = torch.cat([operands[i].mT for i in accumulators[0]], 1)
    else:
        b = torch.cat([operands[i] for (i,) in accumulators], 1).mT
    return {"dense": lambda: a @ b[0], "torch": lambda: torch._grouped_mm(a, b, offs=ends)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "bench.grouped needs a CUDA GPU\n")
    columns = COLUMNS[: 3 + (Target.on(torch.device("cuda"), "auto").capability == HOPPER)]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Median TFLOPS, over the rows that are real.\n")
    print(f"| Shape | Routing | Kernel | {' | '.join(columns)} |\n" + "|---" * (3 + len(columns)) + "|")
    for shape in arguments.shapes:
        sizes = SHAPES[shape]
        for routing in ("balanced", "skewed"):
            chosen = choices(sizes, routing == "skewed", "cuda")
            for name, launch in shipped(sizes).items():
                times = timing.interleaved(contenders(launch, sizes, chosen, columns[2:]), arguments.rounds)
                flops = (
                    2 * chosen.numel() * sizes.hidden * sizes.inner * (1 + (name in ("gate_up", "gate_up_backward")))
                )
                cells = (f"{flops / statistics.median(times[column]) / 1e6:.0f}" for column in columns)
                print(f"| {shape} | {routing} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
