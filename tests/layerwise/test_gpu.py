"""`coda_inductor.compile` on the kernels, with 4-bit layers and reinforcement learning's losses."""

import copy
import statistics

import pytest
import torch
import torch.nn.functional as F
from rows.chats import chat
from support import LAYER, dumping, error, fused_in, step, tiny_llama

from bench.four_bit import quantise
from coda_inductor.attention.kernels import choice
from tests.gpu.rig import best_family, gemm_launches

pytestmark = pytest.mark.gpu
SIZES = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4, "num_key_value_heads": 2}


def llama():
    return tiny_llama(torch.bfloat16, vocab_size=1000, head_dim=64, initializer_range=0.02, **SIZES).cuda().train()


def assert_as_exact_as_eager(found, eager, exact):
    names = [name for name, value in exact.items() if value is not None and value.dim() and name != "logits"]
    ratios = {name: error(found[name], exact[name]) / error(eager[name], exact[name]) for name in names}
    assert statistics.median(ratios.values()) <= 1.25 and max(ratios.values()) <= 2, ratios


def batches():
    return [{name: x.cuda() for name, x in chat(own).items()} for own in ((700, 300, 40), (129, 333, 200, 7))]


@pytest.mark.parametrize("padding", ["exact", "skip"])
def test_checkpointed_layers_at_changing_lengths(really, padding):
    eager, before = llama(), gemm_launches()
    eager.gradient_checkpointing_enable({"use_reentrant": False})
    model, wide = really(copy.deepcopy(eager), padding=padding), copy.deepcopy(eager).float()
    for inputs in batches():
        assert_as_exact_as_eager(*(step(each, **inputs) for each in (model, eager, wide)))
    assert (really.fused.count(LAYER), really.declined, choice.broken) == (1, [], set())
    assert set(gemm_launches() - before) == {best_family()}


def test_qlora_with_eagers_dropout(really):
    peft, bitsandbytes = pytest.importorskip("peft"), pytest.importorskip("bitsandbytes")
    settings = peft.LoraConfig(r=16, target_modules="all-linear", lora_dropout=0.1, init_lora_weights=False)
    eager, results = peft.get_peft_model(quantise(llama()), settings).train(), []
    model, wide = really(copy.deepcopy(eager)), copy.deepcopy(eager)
    for parameter in (x for x in wide.parameters() if x.is_floating_point()):
        parameter.data = parameter.data.float()
    for layer in (x for x in wide.modules() if isinstance(x, bitsandbytes.nn.Linear4bit)):
        layer.compute_dtype = torch.float32
    inputs = batches()[0]
    for each in (model, eager, wide):
        torch.manual_seed(1)
        with torch._inductor.config.patch(fallback_random=True):
            results.append(step(each, **inputs))
    assert_as_exact_as_eager(*results)
    assert (really.fused, really.declined) == ([LAYER, {"loss": 1}], [])


def test_an_entropy_and_a_temperature_behind_a_norm_with_another_reader(tmp_path):
    def objective(h, gain, w, temperature, labels):
        n = F.rms_norm(h, (256,), gain)
        log_p = (F.linear(n, w).float() / temperature).log_softmax(-1)
        return log_p.gather(-1, labels[..., None])[..., 0] - 0.3 * (log_p.exp() * log_p).sum(-1), n.float().sin()

    sizes = (((3, 300, 256), 1), ((256,), 1), ((20000, 256), 0.1))
    operands = [(torch.randn(size, device="cuda") * scale).bfloat16().requires_grad_() for size, scale in sizes]
    rest = (torch.rand(3, 300, 1, device="cuda") + 0.5).requires_grad_(), torch.randint(20000, (3, 300), device="cuda")
    wide, compiled = (
        [x.detach().float().requires_grad_() for x in operands],
        torch.compile(objective, **dumping(tmp_path)),
    )
    runs = ((compiled, operands), (objective, operands), (objective, wide))
    assert_as_exact_as_eager(*(step(torch.nn.Module(), *own, *rest, call=call) for call, own in runs))
    assert fused_in(tmp_path) == [{"rmsnorm": 1, "loss": 1}]
