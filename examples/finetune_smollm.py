"""Fine-tunes SmolLM2-135M on Python's language reference, through the Trainer, with `coda_inductor.compile`.

It needs transformers and accelerate, and downloads the model (270 MB).
"""

import argparse
import os
import tempfile
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import coda_inductor

NAME = "HuggingFaceTB/SmolLM2-135M"


def examples(length):
    """The text behind ``help()``, cut into rows of `length` tokens."""
    tokens = AutoTokenizer.from_pretrained(NAME)("\n".join(topics.values()), verbose=False).input_ids
    rows = (tokens[start : start + length] for start in range(0, len(tokens) - length + 1, length))
    return [{"input_ids": row, "labels": row} for row in rows]


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=positive, default=30, help="optimizer steps")
    parser.add_argument("--layers", type=positive, help="keep only the first layers, which is quicker on a CPU")
    parser.add_argument("--eager", action="store_true", help="do not compile, to compare the losses")
    parser.add_argument("--save", metavar="DIR", help="where to write the trained model")
    options = parser.parse_args(arguments)
    gpu = torch.cuda.is_available()

    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, use_cache=False)
    if options.layers:
        del model.model.layers[options.layers :]
        model.config.num_hidden_layers = len(model.model.layers)
    if not options.eager:
        coda_inductor.compile(model)  # the only line that coda needs

    with tempfile.TemporaryDirectory() as scratch:
        settings = TrainingArguments(
            scratch,
            max_steps=options.steps,
            per_device_train_batch_size=8 if gpu else 2,
            dataloader_drop_last=True,
            learning_rate=1e-4,
            bf16=gpu,
            use_cpu=not gpu,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
        )
        trainer = Trainer(model, settings, train_dataset=examples(1024 if gpu else 64))
        trainer.train()
    if options.save:
        trainer.save_model(options.save)
    return trainer.state.log_history


if __name__ == "__main__":
    # Given several GPUs, the Trainer would use DataParallel, whose replicas cannot share a compiled model.
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    main()
