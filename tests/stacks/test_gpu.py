"""Mixed precision, LoRA, checkpointing and NCCL, with the kernels that ``auto`` picks."""

import copy

import pytest
import torch
from stacks.launch import torchrun
from stacks.on_gpu import DEVICE, LENGTH, ROWS, Watched, assert_as_exact, gradients, small_llama
from support import batch, llama_counts

pytestmark = pytest.mark.gpu


def checked(model, folder, **precision):
    arguments, wide, watched = batch(model, ROWS, LENGTH), copy.deepcopy(model).float(), Watched(folder)
    found = gradients(model, torch.compile(model, fullgraph=True, **watched.settings), arguments, **precision)
    assert_as_exact(found, gradients(model, model, arguments, **precision), gradients(wide, wide, arguments))
    return watched


def test_autocast_in_bf16(tmp_path):
    checked(small_llama(torch.float32), tmp_path, autocast=torch.bfloat16).assert_fused(llama_counts(1), gemms=8)


def test_autocast_in_fp16_with_a_gradient_scaler(tmp_path):
    scaler = torch.amp.GradScaler(DEVICE, init_scale=1024)
    watched = checked(small_llama(torch.float32), tmp_path, autocast=torch.float16, scaler=scaler)
    watched.assert_fused(llama_counts(1), gemms=8)
    assert scaler.get_scale() == 1024  # it would have halved on an overflow


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=["plain", "autocast"])
def test_lora_with_fp32_adapters_on_bf16_weights(autocast, tmp_path):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(small_llama(torch.bfloat16), settings)
    checked(model, tmp_path, autocast=autocast).assert_fused(llama_counts(1), gemms=8)


def test_gradient_checkpointing(tmp_path):
    model = small_llama(torch.bfloat16)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        checked(model, tmp_path).assert_fused(llama_counts(1), gemms=8 + 3)


@pytest.mark.parametrize("setup", ["ddp", "fsdp"])
def test_one_rank_over_nccl(setup, tmp_path):
    assert f"{setup} agrees over nccl" in torchrun("nccl_rank.py", setup, tmp_path, ranks=1)
