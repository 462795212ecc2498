"""Why a forward computes its padded rows, though it was asked to skip them."""

from coda_inductor.findings import Code

UNKNOWN = Code(
    "padding-unknown",
    "No mask of a self-attention tells, before the first fused layer, which of that layer's rows are padding.",
    "Pass an `attention_mask`, with no earlier tokens in a cache and no CUDA graphs, and leave the kind `mask` on.",
)
READ = Code(
    "padding-read",
    "An operation may carry a padded row into a real one, or is not defined for a row of zeros.",
    "Pack the batch instead of padding it. The backward skips padded rows anyway.",
)
FRAGMENT = Code(
    "padding-fragment",
    "The graph is only a part of the compiled function, whose other parts may read its padded rows.",
    "Remove the graph break, which `TORCH_LOGS=graph_breaks` shows, or use `coda_inductor.compile`. If the layers are "
    "of several kinds, compile the whole model with `backend='coda'`.",
)
