"""Kernels compiled for GPUs that need not be here."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import sweep, traced_only

from bench import grouped
from coda_inductor import torch_private as private
from coda_inductor.epilogue.build import build
from coda_inductor.epilogue.language import gemm, store
from coda_inductor.lowering.choice import Target
from tests.kernels import cases, test_masks

pytest.importorskip("triton")
from tests.kernels import binaries

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 103: 227, 110: 227, 120: 99}
BY_NAME = {case.name: case for case in cases.CASES + cases.FULL_SIZE}
GEMMS = [case.name for case in cases.FULL_GEMMS]
VARIANTS = [
    "plain-transposed-both",
    "residual-fp32-stream",
    "rope-96",
    "rope-partial-interleaved",
    "head-norm-128",
    "activation",
    "alternating",
    "dropout",
    "modulated",
    "head-odd",
    "maps-neg",
    "maps-rsqrt",
    "maps-minimum",
    "non-finite",
    "broadcasts",
]


def deepened(name):
    """The case's program with so long a K that its mainloop is a loop."""
    program, _ = BY_NAME[name].build("meta")
    operands = (
        x._replace(width=x.width + 2048) if x.role in ("a", "b") and x.width < 512 else x for x in program.operands
    )
    return program._replace(operands=tuple(operands))


@pytest.fixture(scope="module")
def compile_program():
    """Compiles in another process, because one that has Triton's interpreter on cannot."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TRITON_INTERPRET", raising=False)
            pool.submit(int).result()
        yield lambda *args, how=binaries.compile_case: pool.submit(how, *args).result()


@pytest.fixture
def compile_case(compile_program):
    return lambda name, *args: compile_program(deepened(name), *args)


def assert_fits_and_does_not_spill(compiled, capability):
    assert 0 < compiled.shared_bytes <= SHARED_KIB[capability] * 1024
    loops = binaries.mainloops(compiled.sass)
    assert loops
    assert [binaries.spills(loop) for loop in loops] == [[]] * len(loops)


def assert_loads_vectors(compiled):
    """A load of single elements would not be asynchronous either."""
    lines = (line for loop in binaries.mainloops(compiled.sass) for line in loop)
    assert [line for line in lines if re.search(r"\bLDG\.E\.[US](8|16)\b", line)] == []


@pytest.mark.parametrize("name", sweep(GEMMS, quick=[name for name in GEMMS if name.startswith("1B")]))
@pytest.mark.parametrize("family", ["triton", "cute"])
def test_hopper_kernel_fits_and_its_mainloop_does_not_spill(compile_case, family, name):
    compiled = compile_case(name, family, 90)
    assert "HGMMA" in compiled.sass
    assert "UTMALDG" in compiled.sass
    assert_fits_and_does_not_spill(compiled, 90)


@pytest.mark.parametrize("name", sweep(list(grouped.NAMES), quick=["gate_up", "gate_up_weights"]))
@pytest.mark.parametrize("family", ["triton", "cute"])
def test_a_grouped_kernel_fits_and_its_mainloop_does_not_spill(compile_program, family, name):
    compiled = compile_program(grouped.shipped(grouped.SHAPES["moe"])[name].program, family, 90)
    assert "HGMMA" in compiled.sass
    assert (
        "UTMALDG.3D" in compiled.sass or "UTMASTG.3D" in compiled.sass or (family, name[-7:]) == ("triton", "weights")
    )
    assert_fits_and_does_not_spill(compiled, 90)


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "name"),
    [(family, name) for family in ("triton", "cute") for name in VARIANTS]
    + [("triton", name) for name in ("plain-odd-transposed", "accumulate-odd", "rope-20", "three-accumulators")],
)
def test_every_operation_compiles_for_hopper(compile_case, family, name):
    # CuTe spells out sin, cos and erf for each of a thread's elements, which takes minutes on a large tile.
    # And beside the fp32 outputs of `non-finite`, Triton's largest tile keeps one address in local memory.
    rows = 128 if (family, name.partition("-")[0]) in (("cute", "maps"), ("triton", "non")) else None
    assert_fits_and_does_not_spill(compile_case(name, family, 90, rows), 90)


@pytest.mark.parametrize(("name", "rows"), [("1B-head_backward", 1), ("1B-out_residual", 512)])
def test_triton_fits_at_few_rows(compile_case, name, rows):
    assert_fits_and_does_not_spill(compile_case(name, "triton", 90, rows), 90)


@pytest.mark.parametrize("name", [*(case.name for case in cases.FULL_SIZE), *grouped.NAMES])
@pytest.mark.parametrize("capability", [80, 86, 89, 100, 103, pytest.param(110, marks=pytest.mark.long), 120])
def test_every_shipped_program_fits_every_other_gpu(compile_program, capability, name):
    if capability == 110 and binaries.triton.__version__.startswith("3.6."):
        pytest.skip("this Triton's ptxas has no sm_110")
    program = grouped.shipped(grouped.SHAPES["mixtral"])[name].program if name in grouped.NAMES else deepened(name)
    compiled = compile_program(program, "triton", capability)
    if program.a:
        assert_fits_and_does_not_spill(compiled, capability)
        assert_loads_vectors(compiled)
    else:
        assert compiled.shared_bytes <= SHARED_KIB[capability] * 1024
        assert not binaries.spills(compiled.sass.splitlines())


@pytest.mark.parametrize(
    "target", sweep(["triton-89", "cute-90", "triton-90", "triton-100", "triton-120"], quick=["triton-89"])
)
def test_the_gemms_of_an_mlp_in_fp8_fit(compile_program, target):
    def mlp(x, gain, gate, up, down):
        normed = F.rms_norm(x, (2048,), gain)
        return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)

    family, capability = target.split("-")
    with private.without_data():
        shapes = (8192, 2048), (2048,), (8192, 2048), (8192, 2048), (2048, 8192)
        operands = [torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
        backend = traced_only(mlp, Target(family, int(capability)), *operands, options={"precision": "fp8"})
    programs = dict.fromkeys(launch.program for launch in backend.results[0].launches if launch.program.a)
    assert [(program.is_fp8, len(program.a)) for program in programs] == [(True, n) for n in (2, 2, 1, 1, 2, 1)]
    for program in programs:
        compiled = compile_program(program, family, int(capability))
        assert_fits_and_does_not_spill(compiled, int(capability))
        assert_loads_vectors(compiled)


@pytest.mark.parametrize(("depth", "share"), [(32, 0.5), pytest.param(48, 1, marks=pytest.mark.long)])
def test_a_shallow_term_beside_fp8_multiplies_half_a_stage(compile_program, depth, share):
    d = cases.Data(256, cases.BF16, "contiguous", "meta")
    narrow = d.a(2048).to(torch.float8_e4m3fn), d.b(256, 2048).to(torch.float8_e4m3fn)
    program, _ = build([store(gemm(narrow, (d.a(depth), d.b(256, depth))), d.dtype)])
    in_fp8, beside = binaries.mainloops(compile_program(program, "cute", 90).sass)
    assert sum("HGMMA" in line for line in beside) == share * sum("QGMMA" in line for line in in_fp8) > 0


@pytest.mark.parametrize("capability", sweep([80, 86, 90, 100, 120], quick=[90]))
@pytest.mark.parametrize(
    "job",
    [
        ("cast", torch.bfloat16, 14336, 32, False),
        ("cast", torch.float16, 2**15, 0, True),
        ("unpack", torch.bfloat16, 64, True),
    ],
    ids=["input", "weight", "unpack"],
)
def test_a_plain_kernel_stores_vectors_and_does_not_spill(compile_program, job, capability):
    sass = compile_program(max(capability, 89 * (job[0] == "cast")), *job, how=binaries.compile_plain).sass
    assert re.search(r"STG\.E\.(64|128)", sass)
    assert binaries.spills(sass.splitlines()) == []


@pytest.mark.parametrize("capability", sweep([80, 86, 90, 100, 120], quick=[90]))
def test_narrow_gemms_fit_and_load_vectors(compile_program, capability):
    masked = test_masks.along_rows(8, 16, 2048), test_masks.along_depth("1111", 16, 16, 8)
    for program, _ in (*masked, *test_masks.narrow_products(depth=2048)):
        compiled = compile_program(program, "triton", capability)
        assert_fits_and_does_not_spill(compiled, capability)
        assert_loads_vectors(compiled)


@pytest.mark.parametrize("capability", sweep([86, 90], quick=[90]))
def test_a_split_that_stores_in_slots_compiles(compile_case, capability):
    options = {"splits": 2, "slots": 0b110, "slot_axis": 2, "slot_width": 64}
    compiled = compile_case("1B-qkv_rope", "triton", capability, 1, options)
    assert compiled.shared_bytes <= SHARED_KIB[capability] * 1024
    assert "MMA" in compiled.sass
    assert not binaries.spills(compiled.sass.splitlines())  # anywhere, since so short a loop may be unrolled
    assert "__assertfail" in compiled.ptx
    assert ("griddepcontrol.wait" in compiled.ptx) == (capability == 90)


@pytest.mark.parametrize("name", ["1B-rope_backward", "1B-loss_backward", "head-norm-backward-96"])
def test_a_pass_moves_its_tiles_in_16_byte_vectors(compile_case, name):
    compiled = compile_case(name, "triton", 90)
    accesses = set(re.findall(r"(?:ld|st)\.global\S*", compiled.ptx))
    # Tiles are bf16 here. What moves in single words are the fp32 values of rows.
    assert accesses - {"ld.global.b32", "st.global.b32"} == {"ld.global.v4.b32", "st.global.v4.b32"}
    # The loss's pass reads the count of live blocks, a live one, a dead one, and where each row's logits lie.
    listed = 4 if "loss" in name else 0
    assert compiled.ptx.count("ld.global.b32") <= 8 + listed
    assert not binaries.spills(compiled.sass.splitlines())


def test_a_spill_is_found_in_the_mainloop_and_nowhere_else():
    listing = """\
.L_0:
    /*00*/ HGMMA.64x256x16.F32.BF16 R24, gdesc[UR20], R24 ;
    /*10*/ @P0 BRA `(.L_1) ;
    /*20*/ STL [R1], R4 ;
.L_1:
    /*30*/ {} ;
    /*40*/ @P1 BRA `(.L_0) ;
    /*50*/ EXIT ;
"""
    assert [binaries.spills(loop) for loop in binaries.mainloops(listing.format("NOP"))] == [[]]
    assert [binaries.spills(loop) for loop in binaries.mainloops(listing.format("LDL R4, [R1]"))] == [["LDL R4, [R1]"]]
