"""Why an attention call stays as it was written."""

from coda_inductor.findings import Code

ADDITIVE = Code(
    "mask-additive",
    "What is added to the scores is neither boolean nor a floating-point tensor.",
    "Pass a boolean mask, or one in the dtype of the queries.",
)
IRREGULAR = Code(
    "mask-irregular",
    "The mask is the same at every call, and no kernel but the dense one serves it.",
    "Use a causal, padded, packed or windowed mask, if the model allows it.",
)
SHAPE = Code(
    "mask-shape",
    "A boolean mask differs between heads, or the operands do not share one batch and whole groups of heads.",
    "Pass 4-D queries, keys and values, and a mask of shape [batch, 1, queries, keys].",
)
DROPOUT = Code(
    "mask-dropout",
    "No fast kernel has dropout together with the rest, or `fallback_random` asks for eager's random numbers.",
    "Set the attention dropout to 0.",
)
KERNEL = Code(
    "mask-kernel",
    "PyTorch's flash attention does not take this device, dtype, head size, batch size, scale or kind of tensor.",
    "Use plain bf16 or fp16 tensors on an Ampere or later GPU, with a head size that is a multiple of 8, up to 256.",
)
PINNED = Code(
    "mask-kernel-pinned",
    "The attention kernel was chosen by hand, with `sdpa_kernel` or by disabling flash attention.",
    "Leave the choice to PyTorch.",
)
CUDA_GRAPHS = Code(
    "mask-cuda-graphs",
    "The mask depends on an input's values, and a CUDA graph cannot choose a kernel by them.",
    "Compile without CUDA graphs, or pass neither `attention_mask` nor `position_ids`.",
)
FORM = Code(
    "attention-form",
    "Between its two products, an attention does more than scale, cap, mask, add biases or sinks, and drop weights.",
    "Keep to those steps, with a constant scale, a cap before the mask, and a mask that fills with -10,000 or less.",
)
