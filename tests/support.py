"""Models, and ways to compile and compare them, that the tests share."""

import copy
import json
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode

from coda_inductor.findings import EPILOGUE_KINDS
from coda_inductor.graph.four_bit import unpack_again
from coda_inductor.options import split
from coda_inductor.reparam.rewrite.checkpoints import save_block_outputs
from coda_inductor.transform import transform

_TINY = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "use_cache": False,
    "initializer_range": 0.1,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
}


def sweep(values, *, quick):
    """Parameters of which those that are not `quick` run only under ``-m long``."""
    assert set(quick) <= set(values)
    return [pytest.param(value, marks=() if value in quick else pytest.mark.long) for value in values]


def unsettle(model):
    """Moves norm weights away from one and biases away from zero, where a dropped one would go unnoticed."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.3 * torch.randn_like(parameter))
    return model


def tiny_llama(dtype=torch.float32, **config):
    """For any other family, see ``bench/tiny_models.py``."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    return unsettle(AutoModelForCausalLM.from_config(LlamaConfig(**_TINY | config))).to(dtype)


def pretrained(name, dtype, head="CausalLM", **config):
    """A model from the Hub and its tokenizer, which pads on the left. Skips the test if they cannot be had."""
    import transformers

    try:
        model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(name, dtype=dtype, **config)
        return model, transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    except OSError as failure:
        pytest.skip(f"{name} cannot be loaded: {failure}")


LAYER = {"rmsnorm": 2, "residual": 2, "gated": 1, "rope": 1}
"""The sites in one layer of a Llama."""


def llama_counts(layers=2, *, loss=True):
    counts = {"rmsnorm": 2 * layers + 1, "residual": 2 * layers, "gated": layers, "rope": layers}
    return counts | ({"loss": 1} if loss else {})


def batch(model, rows=2, length=9):
    """Token ids, and labels of which some are ignored."""
    ids = torch.randint(model.config.vocab_size, (rows, length), device=model.device)
    labels = ids.clone()
    labels[:1, : length // 3] = -100
    return {"input_ids": ids, "labels": labels}


def dumping(directory):
    """The real backend, for `fused_in` to tell what it did."""
    return {"backend": "coda", "options": {"coda.dump": directory}}


def fused_in(directory):
    """For each graph, how many sites of each kind fused, attention aside."""
    graphs = json.loads((directory / "report.json").read_text())["graphs"]
    return [Counter(site["kind"] for site in graph["fused"] if site["kind"] in EPILOGUE_KINDS) for graph in graphs]


class Traced:
    """A backend that runs the pass, AOTAutograd and Inductor's partitioner, but generates no code.

    ``Traced(disable="rope")`` sets ``coda.disable``. It keeps what it saw of each graph.
    """

    def __init__(self, target=None, same_random=False, **options):
        self.options = split({f"coda.{name}": value for name, value in options.items()})[0]
        self.target, self.same_random = target, same_random
        self.results, self.graphs, self.forwards, self.backwards = [], [], [], []

    def __call__(self, module, inputs):
        result = transform(module, self.options, self.target, same_random=self.same_random)
        compiled = self._compile(module, inputs)
        self.results.append(result)
        self.graphs.append(module)
        return result.wrap(compiled)

    def _compile(self, module, inputs):
        forward, backward = self._keeping(self.forwards), self._keeping(self.backwards)
        return aot_autograd(fw_compiler=forward, bw_compiler=backward, partition_fn=_partition)(module, inputs)

    @staticmethod
    def _keeping(kept):
        def keep(module, inputs):
            kept.append(module)
            return make_boxed_func(module.forward)

        return keep

    @property
    def fused(self):
        """How many sites of each kind fused, attention aside."""
        return dict(
            Counter(site.kind for result in self.results for site in result.fused if site.kind in EPILOGUE_KINDS)
        )

    @property
    def declined(self):
        """The kind and code of each declined site, attention aside."""
        return [(s.kind, s.code.name) for result in self.results for s in result.declined if s.kind in EPILOGUE_KINDS]

    @property
    def regions(self):
        return [record for result in self.results for records in result.regions.values() for record in records]


class Rewritten(Traced):
    """Runs the rewritten graph as it is. The arithmetic is the same, and AOTAutograd takes a second for each layer."""

    def _compile(self, module, inputs):
        return module.forward


def without_code(graph, inputs, *_):
    """Stands in for `compile_with_inductor` under the real backend. It makes the graphs that `Traced` makes."""
    return Traced()._compile(graph, inputs)


def _partition(joint, inputs, **settings):
    save_block_outputs(joint.graph)
    unpack_again(joint.graph)
    return min_cut_rematerialization_partition(joint, inputs, **settings)


class NotRun(Exception):
    pass


def traced_only(model, target, *args, options=None, **arguments):
    """The forward and backward graphs for `target`, whose kernels could not run here."""
    backend = Traced(target, **options or {})

    def halt(*_):
        raise NotRun

    def trace(module, inputs):
        backend(module, inputs)
        return halt

    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True), pytest.raises(NotRun):
        torch.compile(model, backend=trace, fullgraph=True)(*args, **arguments)
    return backend


class Accumulating(TorchDispatchMode):
    """Multiplies bf16 matrices as a GPU does: in fp32, with one rounding. Many CPUs take ten times as long in bf16."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and args[0].dtype == torch.bfloat16:
            return function(*(x.float() for x in args), **(kwargs or {})).bfloat16()
        return function(*args, **(kwargs or {}))


def step(model, *args, call=None, context=nullcontext, **kwargs):
    """Every output and gradient of one step, by name. A model with no loss gets a fixed random one."""
    model.zero_grad(set_to_none=True)
    args = [x.detach().requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x for x in args]
    with context():
        result = (model if call is None else call)(*args, **kwargs)
    if hasattr(result, "logits"):
        outputs = {"logits": result.logits} | ({} if result.loss is None else {"loss": result.loss})
    else:
        outputs = {f"output {i}": x for i, x in enumerate(result if isinstance(result, tuple) else [result])}
    if tracked := [x for x in outputs.values() if x.requires_grad]:
        random = torch.Generator().manual_seed(1)
        weighted = ((x * torch.randn(x.shape, generator=random).to(x)).sum() for x in tracked)
        (outputs["loss"] if "loss" in outputs else sum(weighted)).backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    gradients |= {f"input {i}": x.grad for i, x in enumerate(args) if isinstance(x, torch.Tensor)}
    return outputs | {f"d {name}": gradient for name, gradient in gradients.items()}


def error(value, reference):
    """The relative error, in the 2-norm."""
    return ((value.double() - reference.double()).norm() / reference.double().norm().clamp_min(1e-30)).item()


def assert_same(found, expected, tolerance):
    assert found.keys() == expected.keys()
    for name, reference in expected.items():
        value = found[name]
        assert (value is None) == (reference is None), name
        if reference is not None:
            kinds = [(x.shape, x.dtype, x.requires_grad) for x in (value, reference)]
            assert kinds[0] == kinds[1], name
            assert error(value, reference) <= tolerance, name


def check(model, *args, tolerance=None, backend=None, dynamic=None, context=nullcontext, **kwargs):
    """Asserts that a compiled step equals an eager one in fp64 or fp32, and returns the backend."""
    backend = backend or Traced()
    tolerance = tolerance or {torch.float64: 1e-12, torch.float32: 2e-5}[next(model.parameters()).dtype]
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)
    expected = step(model, *args, context=context, **kwargs)
    assert_same(step(model, *args, call=compiled, context=context, **kwargs), expected, tolerance)
    return backend


def error_ratios(model, compiled, *args, context=nullcontext, **kwargs):
    """For each output and gradient of a low-precision step: its error against fp32, over eager's."""
    wide = [x.float() if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in args]
    exact = step(copy.deepcopy(model).float(), *wide, **kwargs)
    eager = step(model, *args, context=context, **kwargs)
    found = step(model, *args, call=compiled, context=context, **kwargs)
    assert [x is None or x.dtype for x in found.values()] == [x is None or x.dtype for x in eager.values()]
    names = [name for name, value in exact.items() if value is not None and value.dim()]
    return {name: error(found[name], exact[name]) / error(eager[name], exact[name]) for name in names}


def counting_batches(model, steps, rows, length, tokens=64):
    """Sequences that count up in steps of one to three, which a small model learns quickly."""
    random = torch.Generator().manual_seed(2)
    starts = torch.randint(tokens, (steps, rows, 1), generator=random)
    strides = torch.randint(1, 4, (steps, rows, 1), generator=random)
    return ((starts + strides * torch.arange(length)) % tokens).to(model.device)


def train(model, batches, backend=None, lr=1e-3, **settings):
    """The losses of training a copy of `model` with AdamW, and how far each parameter moved.

    The optimizer holds fp32 weights, so that bf16 does not round its updates away.
    """
    model = copy.deepcopy(model)
    call = model if backend is None else torch.compile(model, backend=backend, fullgraph=True, **settings)
    names, parameters = zip(*model.named_parameters(), strict=True)
    starts = [parameter.detach().float().clone() for parameter in parameters]
    masters = [start.clone() for start in starts]
    optimizer = torch.optim.AdamW(masters, lr=lr, weight_decay=0.0)
    losses = []
    for ids in batches:
        loss = call(input_ids=ids, labels=ids).loss
        for master, gradient in zip(masters, torch.autograd.grad(loss, parameters), strict=True):
            master.grad = gradient.float()
        optimizer.step()
        with torch.no_grad():
            for parameter, master in zip(parameters, masters, strict=True):
                parameter.copy_(master)
        losses.append(loss.detach())
    return torch.stack(losses), {name: m - s for name, m, s in zip(names, masters, starts, strict=True)}
