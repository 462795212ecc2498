"""This lowering's side of `coda_inductor.lowering.plan.Family`. It rounds each product once more, as eager does."""

from collections.abc import Sequence

from torch import Tensor

from coda_inductor.epilogue.program import Op, Operand, Program
from coda_inductor.findings import Refusal
from coda_inductor.lowering import codes
from coda_inductor.lowering.plan import Binary, Launcher, Plan
from coda_inductor.lowering.triton import family as triton


def as_pass(program: Program) -> Program:
    """The epilogues, which find each accumulator in a further operand. Those take the place of A and B."""
    kept = [i for i, operand in enumerate(program.operands) if operand.role not in ("a", "b")]
    operands, parts = [program.operands[i] for i in kept], []

    def loaded(op: Op) -> Op:
        return Op("tile", (), (len(operands) + op.attrs[0],)) if op.name == "accumulator" else op.among(kept)

    for part in program.parts:
        parts.append(part._replace(b=(), ops=tuple(map(loaded, part.ops))))
        operands += [Operand("tile", program.operands[program.a[0]].dtype, part.width)] * len(part.b)
    return Program(tuple(operands), (), tuple(parts))


def pass_operands(program: Program, operands: Sequence[Tensor]) -> list[Tensor]:
    """Those of `as_pass`."""
    found = [x for operand, x in zip(program.operands, operands, strict=True) if operand.role not in ("a", "b")]
    for terms in (terms for part in program.parts for terms in part.b):
        (a, b), *rest = ((operands[a], operands[b].t()) for a, b in zip(program.a, terms, strict=True))
        found.append(a @ b)
        for a, b in rest:
            found[-1].addmm_(a, b)
    return found


def plan(program: Program, rows: int | None, capability: int) -> Plan:
    if not program.a or program.skips or program.is_fp8 or program.mask is not None:
        raise Refusal(codes.PROGRAM, "cuBLAS would read every element, in the operands' own dtype")
    return triton.plan(as_pass(program), rows, capability)._replace(family="cublas")


def candidates(program: Program, rows: int, capability: int) -> list[Plan]:
    return []


def launcher(program: Program, plan: Plan) -> Launcher:
    epilogue = triton.launcher(as_pass(program), plan)

    def launch(operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        epilogue(pass_operands(program, operands), outputs)

    return launch


def binary(program: Program, plan: Plan, capability: int) -> Binary:
    return triton.binary(as_pass(program), plan, capability)


def source(program: Program, plan: Plan) -> tuple[str, str]:
    return triton.source(as_pass(program), plan)
