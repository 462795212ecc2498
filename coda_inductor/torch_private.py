"""Every private name of PyTorch that the package uses, so that a new release breaks one file."""

from contextlib import AbstractContextManager
from typing import Any

import torch


def cache_directory() -> str:
    """Inductor's cache on disk, which ``TORCHINDUCTOR_CACHE_DIR`` moves."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return cache_dir()


def current_raw_stream(device: int) -> int:
    """The current CUDA stream's handle, without the cost of a `torch.cuda.Stream`."""
    return torch._C._cuda_getCurrentRawStream(device)


# Attention kernels that give their log-sum-exp, their backwards, and the choice that the public function makes.
attention_choice = torch._fused_sdp_choice
cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
cudnn_attention = torch.ops.aten._scaled_dot_product_cudnn_attention.default
cudnn_attention_backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default
efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention.default
efficient_attention_backward = torch.ops.aten._scaled_dot_product_efficient_attention_backward.default
flash_attention = torch.ops.aten._flash_attention_forward.default
flash_attention_backward = torch.ops.aten._flash_attention_backward.default


def pins_attention_kernel(target: object) -> bool:
    """Whether a node with this target is Dynamo's trace of entering or leaving `sdpa_kernel`."""
    from torch.nn.attention import _sdpa_kernel

    return target is _sdpa_kernel


def is_operator(target: object) -> bool:
    """Whether `target` is one of ``torch.ops``, whose name may be anybody's."""
    return isinstance(target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)


def is_plain_example(value: torch.Tensor) -> bool:
    """Whether Dynamo's example stands for an ordinary strided tensor, outside any ``torch.func`` transform."""
    from torch._subclasses.fake_tensor import FakeTensor

    return type(value) is FakeTensor and value.layout is torch.strided and not value.is_nested


def write_count(value: torch.Tensor) -> int:
    """How often `value`, or a view of it, has been written in place."""
    return value._version


def number_hint(value: Any) -> Any:
    """The value that a number had when it was traced, with no guard. None for one that depends on a tensor's data."""
    return value.node.hint if isinstance(value, torch.SymInt | torch.SymFloat) else value


def real_tensors() -> AbstractContextManager[Any]:
    """A context in which tensors are real and nothing is traced, even while compiling."""
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()
