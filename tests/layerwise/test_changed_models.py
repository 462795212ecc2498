"""A model keeps eager's results when it is changed after `coda_inductor.compile`, and under PEFT's other methods."""

import copy

import pytest
import torch
from layerwise.test_compile import HEAD, assert_same_step, pair
from rows.chats import chat
from support import LAYER, tiny_llama

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.long

METHODS = {
    "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
    "prefix": peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
    "norms": peft.LNTuningConfig(task_type="CAUSAL_LM"),
    "saved modules": peft.LoraConfig(r=4, init_lora_weights=False, modules_to_save=["lm_head", "input_layernorm"]),
    "tokens": peft.LoraConfig(r=4, init_lora_weights=False, trainable_token_indices=[1, 5, 7]),
    "a scale of its own": peft.LoraConfig(r=4, init_lora_weights=False, alpha_pattern={"1.self_attn.q_proj": 99}),
}


def changed(models, change):
    """Makes the `change` to both models, and compares a step of theirs."""
    for model in models:
        torch.manual_seed(0)
        change(model)
    assert_same_step(models, **chat((20, 7, 2)))


@pytest.mark.parametrize("method", METHODS)
def test_methods_of_peft(coda, method):
    models = [peft.get_peft_model(each, copy.deepcopy(METHODS[method])) for each in pair(coda, tiny_llama())]
    changed(models, lambda model: model.load_state_dict(models[1].state_dict()))
    assert (coda.fused[0], coda.fused[-1], coda.declined) == (LAYER, HEAD, [])


def test_adapters_are_switched_and_merged(coda):
    settings = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(tiny_llama(), settings)
    model.add_adapter("other", settings)
    models = pair(coda, model)
    changed(models, lambda model: None)
    changed(models, lambda model: model.set_adapter("other"))
    with models[0].disable_adapter(), models[1].disable_adapter(), torch.no_grad():
        changed(models, lambda model: None)
    changed([model.merge_and_unload() for model in models], lambda model: model.requires_grad_())
    assert (coda.fused.count(LAYER), coda.declined) == (4, [])


def test_the_vocabulary_grows_and_layers_are_frozen_dropped_and_loaded(coda):
    models = pair(coda, tiny_llama(num_hidden_layers=3))
    changed(models, lambda model: None)
    changed(models, lambda model: model.resize_token_embeddings(101, mean_resizing=False))
    changed(models, lambda model: model.model.layers[1].requires_grad_(False))
    changed(models, lambda model: model.model.layers.pop(0))
    weights = {name: 1.1 * value for name, value in models[1].state_dict().items()}
    changed(models, lambda model: model.load_state_dict(copy.deepcopy(weights), assign=True))
    assert (coda.fused.count(LAYER), coda.fused.count(HEAD), coda.declined) == (2, 2, [])
