"""Each kind of kernel once, at small ragged sizes, for compute-sanitizer.

Every buffer is an allocation of its own that ends with its last element, and the reference runs on the CPU.
"""

from types import SimpleNamespace

import pytest
import torch

from coda_inductor.epilogue import reference
from coda_inductor.lowering.choice import Target, family
from coda_inductor.lowering.cute.tiling import Placement, Tiling
from coda_inductor.lowering.op import Kernel, finish
from tests.gpu.rig import DEVICE, FAMILIES, gpu
from tests.kernels import cases, test_masks
from tests.kernels.test_segments import along_depth, along_rows, gate
from tests.kernels.test_skipping import planned

BY_NAME = {case.name: case for case in cases.CASES}
GEMMS = [
    "residual-ragged",
    "rope-64",
    "head-norm-128",
    "gated-ragged",
    "gating",
    "gating-backward",
    "activation",
    "head",
    "gated-backward-ragged",
    "norm-backward-ragged",
    "accumulate",
]
TRITON_ONLY = [
    "head-odd",
    "accumulate-odd",
    "norm-backward-misaligned",
    "rope-backward-80",
    "head-norm-backward-96",
    "loss-backward-odd",
]
SCHEDULES = {
    "pingpong": Tiling(64, 128, 1, 1, 1, step=64),
    "pingpong-sharing-b": Tiling(128, 192, 1, 2, 1),
    "cooperative-sharing-a": Tiling(128, 128, 0, 1, 2),
    "cooperative-sharing-b": Tiling(64, 256, 0, 2, 1, step=16),
}


@pytest.fixture(autouse=True)
def two_multiprocessors(monkeypatch):
    """A persistent block then takes several tiles of a small problem, and reuses its shared memory for them."""
    if DEVICE == "cuda":
        real = torch.cuda.get_device_properties(0)
        fields = {name: getattr(real, name) for name in dir(real) if not name.startswith("_")}
        small = SimpleNamespace(**fields | {"multi_processor_count": 2})
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device=None: small)


def launch(program, operands, plan):
    moved = [x.new_empty_strided(x.shape, x.stride(), device=DEVICE).copy_(x) for x in operands]
    kernel = Kernel(program, plan)
    outputs = kernel.allocate(moved)
    kernel.fill(moved, outputs)
    results = finish(program, [output.cpu() for output in outputs])
    for found, expected in zip(results, reference.evaluate(program, operands), strict=True):
        noise = cases.FP32_NOISE * max(expected.abs().max().item(), 1)
        torch.testing.assert_close(found, expected, rtol=torch.finfo(found.dtype).eps + cases.FP32_NOISE, atol=noise)


def launch_as_planned(name, kernels, rows=None):
    program, operands = BY_NAME[name].build("cpu")
    capability = Target.on(torch.device(DEVICE), kernels).capability or 90
    launch(program, operands, family(kernels).plan(program, rows, capability))


@pytest.mark.parametrize("kernels", FAMILIES)
@pytest.mark.parametrize("name", GEMMS)
def test_a_gemm(name, kernels):
    launch_as_planned(name, kernels, BY_NAME[name].rows if kernels == "cute" else None)


@pytest.mark.parametrize("kernels", FAMILIES)
@pytest.mark.parametrize("along", ["rows", "depth"])
def test_a_grouped_gemm(along, kernels):
    program, operands = along_rows(gate, "0-0233") if along == "rows" else along_depth("0-0112")
    launch(program, [x.cpu() for x in operands], planned(kernels, program, None))


@pytest.mark.parametrize("name", [pytest.param(name, marks=gpu) for name in TRITON_ONLY])
def test_what_only_triton_runs(name):
    launch_as_planned(name, "triton")


@pytest.mark.gpu
def test_masked_gemms_and_the_draws_of_a_mask():
    for program, operands in (test_masks.along_rows(141, 16, 200), test_masks.along_depth("1011", 144, 16, 3)):
        launch(program, [x.cpu() for x in operands], planned("triton", program, None))
    assert test_masks.draws.drawn(torch.tensor(7, device=DEVICE), 4099, 0.0).all()


@pytest.mark.hopper
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_cute_schedule(schedule):
    program, operands = cases.Case("norm-backward", lambda d: cases.norm_backward(d, 392, (264, 72)), 523).build("cpu")
    launch(program, operands, Placement(program, SCHEDULES[schedule]).plan())
