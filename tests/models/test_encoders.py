"""Encoders and vision towers, each against eager. ``python -m bench.families`` runs all that there are."""

import os

import pytest
import torch
from support import Traced, dumping, error_ratios, fused_in, step, sweep, traced_only

from bench import families
from bench.tasks import TASKS
from coda_inductor.findings import EPILOGUE_KINDS
from coda_inductor.lowering.choice import Target, family

ONE_LAYER = {"num_hidden_layers": 1}
BLOCK = {"layernorm": 2, "activation": 1, "residual": 2}
MODELS = {
    "dinov2": ("image", ONE_LAYER | {"drop_path_rate": 0.5}, BLOCK | {"loss": 1}),
    "modernbert": (
        "masked",
        ONE_LAYER | {"layer_types": ["full_attention"]},
        {"layernorm": 4, "rope": 1, "gated": 1, "activation": 1, "residual": 2, "loss": 1},
    ),
}


def built(name, **settings):
    task, options, fused = MODELS[name]
    model = TASKS[task].model(name, **options | settings)
    return model, TASKS[task].batch(model), fused


def assert_agrees(model, compiled, batch):
    """Both draw the same drop-paths."""
    found, expected = (torch.manual_seed(0) and step(model, call=call, **batch) for call in (compiled, model))
    error, where = families.worst_error(found, expected)
    assert error < families.TOLERANCE, where


@pytest.mark.parametrize("name", sweep(MODELS, quick=["modernbert"]))
def test_through_inductor(name, tmp_path):
    (model, batch, fused), settings = built(name), dumping(tmp_path)
    settings["options"]["fallback_random"] = True
    assert_agrees(model, torch.compile(model, fullgraph=True, **settings), batch)
    assert fused_in(tmp_path) == [fused]


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="Triton's interpreter is off")
@pytest.mark.parametrize("name", MODELS)
def test_the_triton_kernels_agree_with_eager(name):
    pytest.importorskip("triton")
    (model, batch, fused), backend = built(name), Traced(kernels="triton", disable="mask")
    assert_agrees(model, torch.compile(model, backend=backend, fullgraph=True), batch)
    assert backend.fused == fused
    assert {site.kernel for site in backend.results[0].fused} == {"triton"}


def test_hopper_gets_a_cute_kernel_for_a_layer_scale():
    pytest.importorskip("cutlass")
    model, batch, _ = built("dinov2", hidden_size=256, image_size=112)
    backend = traced_only(model.bfloat16(), Target("auto", 90), pixel_values=batch["pixel_values"].bfloat16())
    assert backend.fused == BLOCK
    assert {site.kernel for site in backend.results[0].fused if site.kind in EPILOGUE_KINDS} == {"cute"}
    program, plan, _ = next(record for record in backend.regions if record.region == "Residual").forward[0]
    assert "wgmma" in family("cute").binary(program, plan, 90).ptx


def test_a_layer_scale_in_bf16_is_as_exact_as_eagers():
    model, _, _ = built("dinov2", drop_path_rate=0.0)
    model, backend = model.dinov2.encoder.layer[0].bfloat16(), Traced()
    ratios = error_ratios(model, torch.compile(model, backend=backend), torch.randn(4, 64, 64).bfloat16())
    assert backend.fused == BLOCK
    assert max(ratio for name, ratio in ratios.items() if "lambda" in name or name == "output 0") < 1.25


@pytest.mark.long
@pytest.mark.parametrize("name", ["masked/bert", "seq2seq/t5", "image/vit", "vision-language/qwen2_5_vl"])
def test_each_task_of_the_sweep(name):
    outcome = families.compare(*reversed(name.split("/")))
    assert outcome.status == "agrees", outcome.note
    assert outcome.fused["residual"] >= 4
