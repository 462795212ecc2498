"""One small layer and a head. As a program, it saves them in PyTorch's two ways of precompiling, or loads them."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F

LENGTH = 24
FUSED = {"rmsnorm": 3, "residual": 2, "gated": 1, "loss": 1, "mask": 1, "rows": 1}


def layer(h, mask, gain, w):
    n = F.rms_norm(h, (16,), gain)
    q, k, v = (F.linear(n, w * scale).unflatten(-1, (2, 8)).transpose(1, 2) for scale in (1.0, 0.5, 2.0))
    h = h + F.linear(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2), w)
    gate, up, down = w.repeat(2, 1), w.t().repeat(2, 1), w.repeat(1, 2)
    n = F.rms_norm(h, (16,), gain)
    return h + F.linear(F.silu(F.linear(n, gate)) * F.linear(n, up), down)


def head(h, mask, gain, w, labels):
    logits = F.linear(F.rms_norm(h, (16,), gain), w)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits


def model(h, mask, gain, w, labels):
    return head(layer(h, mask, gain, w), mask, gain, w, labels)


def inputs():
    random = torch.Generator().manual_seed(0)
    shapes = (2, LENGTH, 16), (16,), (16, 16)
    h, gain, w = ((torch.randn(shape, generator=random) * 0.3).requires_grad_() for shape in shapes)
    mask = torch.ones(2, 1, LENGTH, LENGTH, dtype=torch.bool).tril().triu(-5)
    return h, mask, gain, w, torch.randint(16, (2, LENGTH), generator=random)


def results(function, overwrite=False):
    given = inputs()
    loss, logits = function(*given)
    if overwrite:
        logits *= 2
    trained = [x for x in given if x.requires_grad]
    return loss, logits, *torch.autograd.grad(loss + logits.square().mean(), trained, allow_unused=True)


def main(run, folder):
    torch._dynamo.config.enable_aot_compile = True
    file = Path(folder, "function")
    if run == "save":
        torch.compile(model, backend="coda", fullgraph=True).aot_compile((inputs(), {})).save_compiled_function(file)
    with file.open("rb") as saved:
        functions = [torch.compiler.load_compiled_function(saved, f_globals=globals())]
    torch.testing.assert_close(results(functions[0]), results(model), rtol=2e-4, atol=2e-5)
    torch._dynamo.config.caching_precompile = True
    functions.append(torch.compile(model, backend="coda"))
    with torch.compiler.set_stance("default" if run == "save" else "fail_on_recompile"):
        for function in functions:
            torch.testing.assert_close(results(function, True), results(model, True), rtol=2e-4, atol=2e-5)
    torch.compiler.save_cache_artifacts()


if __name__ == "__main__":
    main(*sys.argv[1:])
