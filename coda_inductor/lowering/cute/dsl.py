"""What the kernels need below CuTe DSL's public functions: control flow as context managers, and a few instructions.

The kernels are traced as plain Python, without the DSL's source rewriting, so a Python ``for`` or ``if`` always runs at
trace time. `loop`, `when` and `either` run on the GPU. No value made inside them may be used after them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith, llvm, scf
from cutlass.cutlass_dsl import LoopUnroll, if_generate

from coda_inductor.epilogue.program import FP8

DTYPES = {FP8: cutlass.Float8E4M3FN, "bfloat16": cutlass.BFloat16, "float16": cutlass.Float16, "float32": Float32}
DTYPES["bool"] = cutlass.Uint8
_CONSTRAINTS = {Float32: "f", Int32: "r", Int64: "l"}
_PAIRS = {"bfloat16": "bf16x2", "float16": "f16x2"}


@contextmanager
def when(condition: Any) -> Iterator[None]:
    if condition is True:
        yield
        return
    with ir.InsertionPoint(scf.IfOp(Boolean(condition).ir_value()).then_block):
        yield
        scf.yield_([])


def either(condition: Any, yes: Callable[[], None], no: Callable[[], None]) -> None:
    if_generate(condition, yes, no)


@contextmanager
def loop(start: Any, stop: Any, step: Any = 1) -> Iterator[Any]:
    op = scf.ForOp(*(Int32(bound).ir_value() for bound in (start, stop, step)))
    op.attributes["loop_annotation"] = LoopUnroll(count=1)
    with ir.InsertionPoint(op.body):
        yield Int32(op.induction_variable)
        scf.yield_([])


def select(condition: Any, yes: Any, no: Any, dtype: Any = Float32) -> Any:
    return dtype(arith.select(Boolean(condition).ir_value(), dtype(yes).ir_value(), dtype(no).ir_value()))


def smallest(x: Any, y: Any) -> Any:
    return select(x < y, x, y, Int32)


def ptx(text: str, results: Sequence[Any], *args: Any, memory: bool = False) -> list[Any]:
    """Inline PTX. ``$0`` onwards name the results and then the arguments. `memory` keeps it in program order."""
    constraints = ["=" + _CONSTRAINTS[kind] for kind in results] + [_CONSTRAINTS[type(arg)] for arg in args]
    types = [kind.mlir_type for kind in results]
    returned = llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None)
    value = llvm.inline_asm(
        returned,
        [arg.ir_value() for arg in args],
        text,
        ",".join(constraints + ["~{memory}"] * memory),
        has_side_effects=memory,
    )
    if len(results) > 1:
        return [kind(llvm.extractvalue(kind.mlir_type, value, [i])) for i, kind in enumerate(results)]
    return [kind(value) for kind in results]


def shared(address: Any, dtype: Any, align: int) -> Any:
    return cute.make_ptr(dtype, address, cutlass.AddressSpace.smem, assumed_align=align)


def barrier_at(address: Any) -> Any:
    return shared(address, Int64, 8)


def moved(register: Any, kind: Any) -> Any:
    """The same 32 bits as another type."""
    return ptx("mov.b32 $0, $1;", [kind], register)[0]


def pack(low: Any, high: Any, dtype: str) -> Any:
    """Two floats, rounded to a 16-bit dtype, in one register."""
    return ptx(f"cvt.rn.{_PAIRS[dtype]}.f32 $0, $2, $1;", [Int32], low, high)[0]


def unpack(pair: Any, dtype: str) -> list[Any]:
    if dtype == "bfloat16":
        text = "{.reg .b32 l, h; shl.b32 l, $2, 16; and.b32 h, $2, 0xffff0000; mov.b32 $0, l; mov.b32 $1, h;}"
    else:
        text = "{.reg .b16 l, h; mov.b32 {l, h}, $2; cvt.f32.f16 $0, l; cvt.f32.f16 $1, h;}"
    return ptx(text, [Float32] * 2, pair)


def load_pair(address: Any, dtype: str) -> list[Any]:
    """Two neighbouring elements of shared memory, as floats."""
    if dtype == "float32":
        return ptx("ld.shared.v2.f32 {$0, $1}, [$2];", [Float32] * 2, address, memory=True)
    if dtype == "bool":  # Multiplying a byte by the bits of 1.0 is faster than converting it.
        pair = load_bits(address, 2)
        return [moved(byte * 0x3F800000, Float32) for byte in (pair & 1, pair >> 8)]
    return unpack(load_bits(address, 4), dtype)


def load_float(address: Any) -> Any:
    return ptx("ld.shared.f32 $0, [$1];", [Float32], address, memory=True)[0]


def load_bits(address: Any, size: int) -> Any:
    return ptx(f"ld.shared.u{8 * size} $0, [$1];", [Int32], address, memory=True)[0]


def store_pair(address: Any, low: Any, high: Any) -> None:
    ptx("st.shared.v2.f32 [$0], {$1, $2};", [], address, low, high, memory=True)


def load_matrices(address: Any) -> list[Any]:
    """A 16 x 16 block of 16-bit elements, spread over the warp as an accumulator is."""
    return ptx("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];", [Int32] * 4, address, memory=True)


def store_matrices(address: Any, pairs: Sequence[Any]) -> None:
    ptx("stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};", [], address, *pairs, memory=True)


def copy_async(target: Any, source: Any, size: int) -> None:
    ptx(f"cp.async.ca.shared.global [$0], [$1], {size};", [], target, source, memory=True)


def load_global(address: Any) -> Any:
    return ptx("ld.global.s32 $0, [$1];", [Int32], address, memory=True)[0]


def load_global_pair(address: Any) -> list[Any]:
    return ptx("ld.global.v2.f32 {$0, $1}, [$2];", [Float32] * 2, address, memory=True)


def store_zeros(address: Any, size: int) -> None:
    kind = "v4.b32 [$0], {$1, $1, $1, $1}" if size == 16 else f"b{8 * size} [$0], $1"
    ptx(f"st.global.{kind};", [], address, Int32(0), memory=True)


def store_global(condition: Any, address: Any, value: Any, size: int = 4) -> None:
    text = f"{{.reg .pred p; setp.ne.s32 p, $2, 0; @p st.global.b{8 * size} [$0], $1;}}"
    ptx(text, [], address, value, Int32(condition), memory=True)


def exchange(value: Any, lanes: int) -> Any:
    """`value` in the lane whose index differs from ours by the bits of `lanes`."""
    return ptx(f"shfl.sync.bfly.b32 $0, $1, {lanes}, 31, -1;", [Float32], value, memory=True)[0]


def ceil_div(x: Any, y: Any) -> Any:
    return divide(x + (y - 1), y)[0]


def divide(x: Any, y: Any) -> tuple[Any, Any]:
    """Quotient and remainder of numbers that are not negative."""
    if isinstance(y, int) and y == 1:
        return x, 0
    quotient = Int32(Int32(x).to(Uint32) // Int32(y).to(Uint32))
    return quotient, x - quotient * y
