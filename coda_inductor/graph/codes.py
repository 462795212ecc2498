"""Why no one call can stand for some nodes."""

from coda_inductor.findings import Code

SECOND_READER = Code(
    "second-reader",
    "Something else reads a value that the fused kernel would never store.",
    "Compute the other use from the region's input or result.",
)
RETURNED = Code(
    "intermediate-returned",
    "A value that the fused kernel would never store leaves the graph: it is returned, or a graph break follows.",
    "Stop returning it (as `output_hidden_states` does), or remove the graph break.",
)
IN_PLACE = Code(
    "in-place-write",
    "A tensor that the region reads or makes is overwritten, directly or through a view.",
    "Use the out-of-place operation: `x = x + y` for `x += y`.",
)
LAYOUT = Code(
    "layout-observed",
    "A result is a part of a larger tensor, and a reader could tell if it were stored alone, as `as_strided` can.",
    "Give that reader a clone.",
)
HOOK = Code(
    "tensor-hook",
    "A hook observes the gradient of a tensor that the region reads or makes.",
    "Remove the hook when it is not needed.",
)
MODE = Code(
    "mode-changes",
    "The grad mode, the autocast state or the stream changes inside the region.",
    "Put the whole region under the same context managers.",
)
TRANSFORM = Code(
    "inside-transform",
    "The region is inside control flow, or is differentiated in another way than by one ordinary backward.",
    "Move the layers out of `torch.cond`, `torch.func`, forward mode and `autograd.grad(create_graph=True)`.",
)
SUBCLASS = Code(
    "tensor-subclass",
    "An operand is not a plain dense tensor: a DTensor, or a quantised, sparse or nested one.",
    "Use plain local tensors here.",
)
DETACH = Code(
    "detached",
    "The gradient is cut inside the region.",
    "Detach before or after the region.",
)
NARROWING = Code(
    "narrowing-cast",
    "A value inside the region is rounded to a dtype that is coarser than the GEMM's.",
    "Compute the region in the GEMM's dtype or a wider one.",
)
ORDER = Code(
    "late-operand",
    "A result of the region is read before one of its operands is computed, so no one launch can stand for it.",
    "Compute the operands (tables, labels, adapters) before using any result.",
)
SIZE = Code(
    "unknown-size",
    "A size of the site depends on a tensor's values, or cannot be read from the site's inputs.",
    "Make the number of rows independent of the data, if the model allows it.",
)
