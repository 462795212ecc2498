"""The transformers `Trainer` and TRL's `SFTTrainer`, with their default settings."""

import copy

import pytest
import torch
from stacks.trainers import SETTINGS, assert_same_updates, examples, tokenizer
from support import Traced, dumping, error, fused_in, llama_counts, tiny_llama
from torch.nn.utils import parameters_to_vector as to_vector
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

pytest.importorskip("accelerate")


@pytest.mark.long
def test_the_trainer_trains_evaluates_saves_and_resumes(tmp_path):
    def trainer(model, folder):
        arguments = TrainingArguments(tmp_path / folder, save_steps=2, **SETTINGS)
        return Trainer(model, arguments, train_dataset=examples(), eval_dataset=examples()[:4])

    start, dump = tiny_llama(num_hidden_layers=1), tmp_path / "dump"
    eager, compiled, resumed = (copy.deepcopy(start) for _ in range(3))
    compiled.compile(**dumping(dump))
    theirs, ours = trainer(eager, "eager"), trainer(compiled, "coda")
    assert ours.train().training_loss == pytest.approx(theirs.train().training_loss, rel=1e-5)
    assert fused_in(dump) == [llama_counts(1)]
    assert_same_updates(start, compiled, eager)
    assert ours.evaluate()["eval_loss"] == pytest.approx(theirs.evaluate()["eval_loss"], rel=1e-4)
    assert fused_in(dump) == [llama_counts(1)] * 2  # evaluation has its own graph

    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path / "coda" / "checkpoint-3", output_loading_info=True)
    assert not any(report.values())
    assert_same_updates(start, loaded, eager)
    resumed.compile(**dumping(dump))
    trainer(resumed, "resumed").train(resume_from_checkpoint=str(tmp_path / "coda" / "checkpoint-2"))
    assert_same_updates(start, resumed, eager)


@pytest.mark.parametrize("precision", [{}, {"bf16": False}], ids=["default", "fp32"])
@pytest.mark.long
def test_the_sft_trainer(precision, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

    def trained(model, **settings):
        data = datasets.Dataset.from_list([{"input_ids": example["input_ids"]} for example in examples()])
        arguments = trl.SFTConfig(tmp_path, save_strategy="no", **SETTINGS, **settings)
        return trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer()).train().training_loss

    start, backend = tiny_llama(num_hidden_layers=1), Traced()
    exact, eager, compiled = (copy.deepcopy(start) for _ in range(3))
    compiled.compile(backend=backend)
    loss = trained(exact, bf16=False)
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        found = trained(compiled, **precision)
    assert compiled.is_gradient_checkpointing and any(result.checkpointed for result in backend.results)
    assert backend.fused == {"rmsnorm": 2, "residual": 2, "gated": 1, "rope": 1}
    if precision:
        assert found == pytest.approx(loss, rel=1e-5)
        assert_same_updates(start, compiled, exact)
        return
    trained(eager)
    moved = [to_vector(model.parameters()) - to_vector(start.parameters()) for model in (exact, eager, compiled)]
    assert found == pytest.approx(loss, rel=torch.finfo(torch.bfloat16).eps)
    assert 1e-3 < error(moved[2], moved[0]) <= 1.25 * error(moved[1], moved[0])
