"""Padded batches, and the GEMM work that the reference does on them."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from coda_inductor.epilogue import reference
from coda_inductor.padding import rewrite as padding

IGNORED = -100


def chat(lengths, length=None, *, left=False, prompt=0.4, vocabulary=96):
    """Rows of so many real tokens, of which the first have no label."""
    length, real = length or max(lengths), torch.tensor(lengths)[:, None]
    position = torch.arange(length) - (length - real if left else 0)
    mask = (position >= 0) & (position < real)
    ids = torch.randint(1, vocabulary, mask.shape) * mask
    labels = ids.masked_fill(~mask | (position < real * prompt), IGNORED)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def live(inputs):
    """The real positions, and each one before a real one."""
    real = inputs["attention_mask"].bool()
    return real | torch.nn.functional.pad(real[:, 1:], (0, 1))


@contextmanager
def counting():
    """The multiplications in the reference's GEMMs and the elements of its passes, where it is not compiled."""
    work, whole = SimpleNamespace(gemms=0, passes=0), reference._whole

    def counted(program, operands):
        rows = operands[program.row_operand].shape[0]
        if type(operands[0]) in (torch.Tensor, torch.nn.Parameter):
            columns = sum(part.width * len(part.b) for part in program.parts)
            work.gemms += columns * sum(operands[a].numel() for a in program.a)
            work.passes += 0 if program.a else rows * sum(part.width for part in program.parts)
        return whole(program, operands)

    with mock.patch.object(reference, "_whole", counted):
        yield work


@contextmanager
def skipping():
    """The graphs whose forward skips its padding. The report shows them as it does those whose backward skips."""
    graphs, rewrite = [], padding.rewrite

    def noted(module, *args, **kwargs):
        logits = rewrite(module, *args, **kwargs)
        graphs.append(module)
        return logits

    with mock.patch.object(padding, "rewrite", noted):
        yield graphs


def sites(backend):
    """The kernels of the fused sites of the kind `rows`, and the codes of the declined ones."""
    found = [site for result in backend.results for site in (*result.fused, *result.declined) if site.kind == "rows"]
    return [getattr(site, "kernel", None) or site.code.name for site in found]
