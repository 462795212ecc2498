"""The Triton kernel family."""

from triton.compiler import CompiledKernel

from coda_inductor.epilogue.program import Program
from coda_inductor.lowering.plan import Binary, Launcher, Plan
from coda_inductor.lowering.triton import compiler, device, kernel, launch, tiling
from coda_inductor.lowering.triton.signature import Signature


def plan(program: Program, rows: int | None, capability: int) -> Plan:
    return tiling.choose(program, rows, capability).plan()


def candidates(program: Program, rows: int, capability: int) -> list[Plan]:
    return [each.plan() for each in tiling.neighbours(program, tiling.choose(program, rows, capability))]


def launcher(program: Program, plan: Plan) -> Launcher:
    kind = launch.Interpreted if device.INTERPRETED else launch.Compiled
    return kind(program, tiling.Tiling.of(plan))


def compiled(program: Program, plan: Plan, capability: int) -> CompiledKernel:
    """The kernel for contiguous operands. Triton cannot compile in a process that runs its interpreter."""
    return compiler.build(program, tiling.Tiling.of(plan), Signature(program).aligned_if_contiguous(), capability)


def binary(program: Program, plan: Plan, capability: int) -> Binary:
    built = compiled(program, plan, capability)
    return Binary(built.asm["cubin"], built.asm["ptx"], built.metadata.shared)


def source(program: Program, plan: Plan) -> tuple[str, str]:
    return ".py", kernel.write(program, tiling.Tiling.of(plan)).text
