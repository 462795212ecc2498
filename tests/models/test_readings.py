"""What other families add to Llama's programs, in the two readings that `test_families` leaves out."""

import os

import pytest
import torch
from models.test_families import FAMILIES
from reparam.test_llama import traced_with_kernels
from support import Traced, step

from bench import families
from bench.tiny_models import tiny_batch, tiny_model
from coda_inductor.findings import EPILOGUE_KINDS
from coda_inductor.lowering.choice import Target, family

pytest.importorskip("triton")


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="Triton's interpreter is off")
@pytest.mark.parametrize("name", ["gemma2", "olmo2", "gpt_neox"])
def test_the_triton_kernels_agree_with_eager(name):
    options, fused, _ = FAMILIES[name]
    model, backend = tiny_model(name, **options), Traced(kernels="triton", disable="mask")
    found = step(model, call=torch.compile(model, backend=backend, fullgraph=True), **tiny_batch())
    assert backend.fused == fused
    assert {site.kernel for site in backend.results[0].fused} == {"triton"}
    assert families.worst_error(found, step(model, **tiny_batch()))[0] < families.TOLERANCE


@pytest.mark.parametrize(
    ("name", "region"), [("gemma2", "LossHead"), ("olmo2", "Projection"), ("gpt_neox", "Projection")]
)
def test_hopper_gets_cute_kernels(name, region):
    pytest.importorskip("cutlass")
    options, fused, _ = FAMILIES[name]
    model = tiny_model(name, **options, hidden_size=256, vocab_size=256, head_dim=64, max_position_embeddings=128)
    backend = traced_with_kernels(model.bfloat16(), Target("auto", 90), length=64)
    assert backend.fused == fused
    assert {site.kernel for site in backend.results[0].fused if site.kind in EPILOGUE_KINDS} == {"cute"}
    program, plan, _ = next(record for record in backend.regions if record.region == region).forward[0]
    assert "wgmma" in family("cute").binary(program, plan, 90).ptx
