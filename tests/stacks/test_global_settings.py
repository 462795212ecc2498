"""Importing and using the backend changes no global setting. That takes a process which has not imported it yet."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import logging, sys, torch, torch._functorch.config, torch._inductor.compile_fx

def settings():
    cuda, configs = torch.backends.cuda, (torch._dynamo.config, torch._functorch.config, torch._inductor.config)
    return {f"{c.__name__}.{name}": value for c in configs for name, value in c.get_config_copy().items()} | {
        "precision": (torch.get_default_dtype(), torch.get_float32_matmul_precision()),
        "reductions": cuda.matmul.allow_bf16_reduced_precision_reduction,
        "attention": (cuda.flash_sdp_enabled(), cuda.cudnn_sdp_enabled(), cuda.mem_efficient_sdp_enabled()),
        "modes": (torch.is_grad_enabled(), torch.autograd.is_multithreading_enabled(), torch.get_num_threads()),
        "random": torch.get_rng_state().tolist(),
        "logging": (logging.root.level, list(logging.root.handlers)),
    }

x, w = torch.randn(4, 16), torch.randn(16, 16, requires_grad=True)
before = settings()
assert "coda_inductor" not in sys.modules
layer = lambda x, w: torch.nn.functional.linear(x, w).tanh()
torch.compile(layer, backend="coda", options={"coda.kernels": "triton"})(x, w).sum().backward()
assert any(kernel.launches for kernel in sys.modules["coda_inductor.lowering.op"].kernels.values())
import coda_inductor.lowering.cute.family
changed = {name: value for name, value in settings().items() if value != before.get(name)}
assert not changed, changed
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Triton and CuTe DSL")
def test_no_global_setting_changes():
    variables = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run([sys.executable, "-c", SCRIPT], env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
