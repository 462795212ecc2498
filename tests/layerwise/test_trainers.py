"""The trainers of transformers and TRL on a model that `coda_inductor.compile` has had, with no other change."""

import copy

import pytest
from rows.chats import skipping
from stacks.trainers import SETTINGS, assert_same_updates, examples, texts, tokenizer
from support import LAYER, error, sweep, tiny_llama
from torch.nn.utils import parameters_to_vector as to_vector
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")


def test_the_trainer_trains_evaluates_saves_and_resumes(coda, tmp_path):
    def trainer(model, folder):
        arguments = TrainingArguments(tmp_path / folder, save_steps=2, gradient_checkpointing=True, **SETTINGS)
        return Trainer(model, arguments, train_dataset=examples(), eval_dataset=examples()[:4])

    start = tiny_llama(use_cache=True)
    eager, model = copy.deepcopy(start), coda(copy.deepcopy(start), logits="lazy")
    resumed, theirs, ours = copy.deepcopy(model), trainer(eager, "eager"), trainer(model, "coda")
    assert ours.train().training_loss == pytest.approx(theirs.train().training_loss, rel=1e-5)
    assert (coda.fused, coda.declined) == ([LAYER, {"loss": 1}], [])
    assert ours.evaluate()["eval_loss"] == pytest.approx(theirs.evaluate()["eval_loss"], rel=1e-4)
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path / "coda" / "checkpoint-3", output_loading_info=True)
    assert not any(report.values())
    trainer(resumed, "resumed").train(resume_from_checkpoint=str(tmp_path / "coda" / "checkpoint-2"))
    for each in (model, loaded, resumed):
        assert_same_updates(start, each, eager)


def sft(model, folder, **settings):
    data, arguments = datasets.Dataset.from_dict({"text": texts()}), trl.SFTConfig(folder, **settings)
    return trl.SFTTrainer(model, arguments, train_dataset=data, eval_dataset=data, processing_class=tokenizer())


def dpo(model, folder, **settings):
    data = datasets.Dataset.from_dict({name: texts(seed=i) for i, name in enumerate(("prompt", "chosen", "rejected"))})
    arguments = trl.DPOConfig(folder, **settings)
    return trl.DPOTrainer(model, copy.deepcopy(model), arguments, train_dataset=data, processing_class=tokenizer())


def grpo(model, folder, **settings):
    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    settings |= {"max_steps": 7, "num_generations": 2, "max_completion_length": 6}
    data, arguments = datasets.Dataset.from_dict({"prompt": texts()}), trl.GRPOConfig(folder, **settings)
    return trl.GRPOTrainer(model, reward, arguments, train_dataset=data, processing_class=tokenizer())


def trained(make, model, folder, **settings):
    make(model, folder, save_strategy="no", **SETTINGS, **settings).train()
    return model


@pytest.mark.parametrize("make", sweep([sft, dpo, grpo], quick=[sft]))
def test_trl_in_fp32_with_skipped_padding(coda, tmp_path, make):
    start = tiny_llama(use_cache=True)
    models = coda(copy.deepcopy(start), padding="skip"), copy.deepcopy(start)
    with skipping() as skipped:
        assert_same_updates(start, *(trained(make, model, tmp_path, bf16=False) for model in models))
    assert skipped
    assert 1 <= coda.fused.count(LAYER) <= 4
    assert set(coda.declined) <= {"padding-unknown"}  # transformers drops the mask of a batch with no padding
    assert any(not graph["declined"] and graph["fused"] for graph in coda.graphs)


@pytest.mark.parametrize("make", sweep([sft, dpo], quick=[dpo]))
def test_trl_with_its_default_autocast(coda, tmp_path, make):
    """Under GRPO a rounding would change the samples."""
    start = tiny_llama(use_cache=True)
    exact, eager = (trained(make, copy.deepcopy(start), tmp_path, bf16=bf16) for bf16 in (False, True))
    found = trained(make, coda(copy.deepcopy(start)), tmp_path)
    assert 1 <= coda.fused.count(LAYER) <= 4 and not coda.declined
    moved = [to_vector(model.parameters()) - to_vector(start.parameters()) for model in (exact, eager, found)]
    assert 1e-3 < error(moved[2], moved[0]) <= 1.25 * error(moved[1], moved[0])
