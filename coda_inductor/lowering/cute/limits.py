"""What the CuTe kernels cannot take, whatever the tiling."""

from coda_inductor.epilogue.program import FP8, Part, Program
from coda_inductor.findings import Refusal
from coda_inductor.lowering import codes
from coda_inductor.lowering.cute.tiling import is_ragged


def check(program: Program) -> None:
    """Raises a `Refusal` for a program that no tiling runs."""
    if not program.a:
        raise Refusal(codes.PROGRAM, "the program has no GEMM")
    if program.mask is not None:
        raise Refusal(codes.PROGRAM, "its A operand has a mask")
    allowed: dict[str, tuple[str, ...]] = {
        "a": ("bfloat16", "float16", FP8),
        "b": ("bfloat16", "float16", FP8),
        "tile": ("bfloat16", "float16", "float32", "bool"),
        "row": ("float32",),
        "lookup": ("float32",),
    }
    allowed |= dict.fromkeys(("segments", "blocks"), ("int32",))
    stored = ("bfloat16", "float16", "float32")
    for operand in program.operands:
        if operand.role == "partials":
            raise Refusal(codes.PROGRAM, "a row vector is given as partial sums")
        if operand.dtype not in allowed.get(operand.role, stored):
            raise Refusal(codes.DTYPE, f"an operand ({operand.role}) is {operand.dtype}")
        if operand.dtype == FP8 and operand.transposed:
            raise Refusal(codes.PROGRAM, "the tensor cores read FP8 only along K")
    for role in ("a", "b"):
        if len({operand.transposed for operand in program.operands if operand.role == role}) > 1:
            raise Refusal(codes.PROGRAM, f"only some of the {role.upper()} operands are transposed")
    for part in program.parts:
        if is_ragged(part) and (program.segmented or any(op.name == "lookup" for op in part.ops)):
            raise Refusal(codes.ALIGNMENT, f"the output is {part.width} wide")
        for output in part.outputs:
            if output.dtype not in stored:
                raise Refusal(codes.DTYPE, f"an output is {output.dtype}")
        _check_neighbours(part)


def _check_neighbours(part: Part) -> None:
    """A thread reaches the columns that it holds itself, and a loaded tile only for the step at hand."""
    reads_tile: list[bool] = []
    for name, args, attrs in part.ops:
        reads_tile.append(name == "tile" or any(reads_tile[i] for i in args))
        if name in ("partner", "group_sum"):
            if reads_tile[-1]:
                raise Refusal(codes.PROGRAM, f"{name} reads a loaded tile")
            distance, *lengths = attrs if name == "partner" else (1, *attrs)
            if (distance != 1 and distance % 8) or any(length % 8 for length in lengths):
                raise Refusal(codes.PAIR_CROSSES_TILE, f"{name}{attrs} joins columns that different threads hold")
