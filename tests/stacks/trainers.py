"""Data, a tokenizer and settings for the trainers of transformers and TRL."""

import torch
from support import error

SETTINGS = {
    "max_steps": 3,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 1e-2,
    "use_cpu": True,
    "report_to": [],
    "disable_tqdm": True,
}


def examples():
    """Each has its own number of labels, so that micro-batches weigh differently."""
    ids = torch.randint(96, (12, 16), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row.tolist(), "labels": [-100] * i + row[i:].tolist()} for i, row in enumerate(ids)]


def texts(count=12, shortest=3, seed=0):
    """Of as many lengths."""
    ids = torch.randint(3, 96, (count, shortest + count), generator=torch.Generator().manual_seed(seed))
    return ["".join(f" {x}" for x in row[: shortest + i].tolist()) + " " for i, row in enumerate(ids)]


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(i): i for i in range(96)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="2")


def assert_same_updates(start, found, expected):
    for (name, before), ours, theirs in zip(
        start.named_parameters(), found.parameters(), expected.parameters(), strict=True
    ):
        assert error(ours - before, theirs - before) < 2e-3, name
