"""What the set-ups' GPU tests share: a Llama large enough for ``auto``, and checks of the kernels that ran it."""

import json
import statistics
from collections import Counter

import torch
from support import error, tiny_llama

from coda_inductor.findings import EPILOGUE_KINDS
from coda_inductor.lowering import op

DEVICE = "cuda"
ROWS, LENGTH = 2, 200
LAYER = {"rmsnorm": 2, "residual": 2, "gated": 1, "rope": 1}


def small_llama(dtype):
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8, "num_key_value_heads": 2}
    model = tiny_llama(dtype, num_hidden_layers=1, vocab_size=4096, head_dim=64, initializer_range=0.02, **sizes)
    return model.to(DEVICE).train()


class Watched:
    """``backend="coda"`` with its default choice of kernels, and a record of what they did."""

    def __init__(self, folder):
        self.folder, self.before = folder, self._launches()
        self.settings = {"backend": "coda", "options": {"coda.dump": folder}}

    @staticmethod
    def _launches():
        """Of the GEMMs with an epilogue. The plain ones are ours only where rows are skipped."""
        gemms = {key: x for key, x in op.kernels.items() if x.program.a and x.program.has_epilogue}
        return Counter({key: kernel.launches for key, kernel in gemms.items()})

    def assert_fused(self, counts, gemms):
        graphs = json.loads((self.folder / "report.json").read_text())["graphs"]
        sites = [site for graph in graphs for site in graph["fused"] if site["kind"] in EPILOGUE_KINDS]
        assert Counter(site["kind"] for site in sites) == counts, [graph["declined"] for graph in graphs]
        assert (self._launches() - self.before).total() == gemms


def assert_as_exact(found, eager, exact):
    """Against fp32, the gradients' errors are about eager's."""
    ratios = {name: error(found[name], value) / error(eager[name], value) for name, value in exact.items()}
    assert [x.dtype for x in found.values()] == [x.dtype for x in eager.values()]
    assert all(ratio <= 2 for ratio in ratios.values()), ratios
    assert statistics.median(ratios.values()) <= 1.25, ratios


def gradients(model, call, arguments, autocast=None, scaler=None):
    model.zero_grad(set_to_none=True)
    with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
        loss = call(**arguments).loss
    (scaler.scale(loss) if scaler else loss).backward()
    if scaler:
        scaler.unscale_(torch.optim.SGD(model.parameters()))
        scaler.update()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}
