"""Single fused kernels beside a bare cuBLAS GEMM, cuBLAS with Inductor's epilogue, and QuACK.

python -m bench.kernels
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from bench import programs, quack_kernels
from bench.turns import Turns
from coda_inductor.epilogue import reference
from coda_inductor.epilogue.program import Program
from coda_inductor.lowering.choice import HOPPER, Target, family
from coda_inductor.lowering.cublas.family import as_pass, pass_operands
from coda_inductor.lowering.op import Kernel, finish
from coda_inductor.lowering.timing import Call, error, interleaved

COLUMNS = ("inductor", "quack", "triton", "cute")
_COMPILING_TOKENS = 256
_TOLERANCE = 1e-2
"""The unfused GEMM rounds its result to bf16 once more than the fused ones."""


def unfused(program: Program, inputs: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
    """cuBLAS writes each accumulator in bf16, and Inductor compiles the rest of the program."""

    def run(*tensors: Tensor) -> list[Tensor]:
        return reference.evaluate(as_pass(program), pass_operands(program, tensors))

    torch.compiler.reset()
    return partial(torch.compile(make_fx(run, tracing_mode="fake")(*inputs), dynamic=False), *inputs)


def _ours(kernel: Kernel, operands: Sequence[Tensor]) -> list[Tensor]:
    return finish(kernel.program, kernel(operands))


def measure(name: str, shape: programs.Shape, rounds: int, turns: Turns) -> dict[tuple[str, int], list[float]]:
    program, few = programs.problem(name, shape._replace(tokens=_COMPILING_TOKENS), "cuda")
    capability = Target.on(few[0].device, "auto").capability or 0
    kinds = ("triton", "cute")[: 1 + (capability == HOPPER)]
    kernels = {kind: Kernel(program, family(kind).plan(program, shape.tokens, capability)) for kind in kinds}
    peers = partial(quack_kernels.contenders, name, program) if capability == HOPPER else lambda _: ()
    for call in (*(partial(kernel, few) for kernel in kernels.values()), *(peer.call for peer in peers(few))):
        call()  # Compiles, which need not keep others from the GPU.

    operands = programs.problem(name, shape, "cuda")[1]
    calls: dict[tuple[str, int], Call] = {
        (kind, 0): partial(_ours, kernel, operands) for kind, kernel in kernels.items()
    }
    inductor = unfused(program, operands)
    with turns.gpu(once_compiled=True):
        expected = inductor()
        for (kind, _), call in calls.items():
            _check(f"{name}: {kind}", call(), expected)
        for i, peer in enumerate(peers(operands)):
            _check(f"{name}: QuACK", [peer.call()], [expected[peer.output]])
            calls["quack", i] = peer.call
        del expected
        calls |= {("inductor", 0): inductor, ("cublas", 0): partial(torch.mm, *programs.packed(program, operands))}
        return interleaved(calls, rounds)


def row(name: str, shape: programs.Shape, times: dict[tuple[str, int], list[float]]) -> str:
    a, b = programs.packed(*programs.problem(name, shape, "meta"))
    bare = statistics.median(times["cublas", 0])
    cells = [name, f"{a.shape[0]} x {b.shape[1]} x {a.shape[1]}", f"{bare:.0f}"]
    for column in COLUMNS:
        best = min((each for (kind, _), each in times.items() if kind == column), key=statistics.median, default=None)
        cells.append(
            f"{statistics.median(best) / bare:.2f} ({min(best) / bare:.2f}-{max(best) / bare:.2f})" if best else ""
        )
    return "| " + " | ".join(cells) + " |"


def _check(what: str, results: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    errors = [error(got, want) for got, want in zip(results, expected, strict=True)]
    if not all(each < _TOLERANCE for each in errors):
        raise SystemExit(f"{what} disagrees with cuBLAS and Inductor: relative errors {errors}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shapes", nargs="+", type=programs.shape, default=[programs.shape("1B"), programs.shape("8B")]
    )
    parser.add_argument("--programs", nargs="+", choices=programs.PROGRAMS, default=list(programs.PROGRAMS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "bench.kernels needs a CUDA GPU\n")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Time over cuBLAS's: median (least-most).\n")
    print("| Epilogue | M x N x K | cuBLAS, µs | cuBLAS + Inductor | QuACK | Triton | CuTe |\n" + "|---" * 7 + "|")
    turns = Turns()
    for shape in arguments.shapes:
        for name in arguments.programs:
            print(row(name, shape, measure(name, shape, arguments.rounds, turns)), flush=True)


if __name__ == "__main__":
    main()
