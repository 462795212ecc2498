"""Why a region that looks like one of the patterns is not matched."""

from coda_inductor.findings import Code

SPLIT = Code(
    "split-weight",
    "The slices of a linear layer's result overlap, leave a gap, or are not its only readers.",
    "Split the result once, into pieces that cover it.",
)
TORCHAO = Code(
    "torchao-fp8",
    "The layer is torchao's `Float8Linear`, whose casts and GEMMs lie in an `autograd.Function` of its own.",
    'Leave the model unconverted, and set `coda.precision="fp8"`.',
)
QUANTISED = Code(
    "quantised-layer",
    "A layer has quantised weights, and is not one of bitsandbytes' 4-bit layers with enough rows to repay unpacking.",
    "Use NF4 or FP4 from bitsandbytes.",
)
DORA = Code(
    "dora-adapter",
    "A DoRA adapter rescales its layer's result by the norms of the adapted weight.",
    "Use plain LoRA.",
)
NORM_AXIS = Code(
    "norm-axis",
    "The norm's statistic is not taken over exactly the last axis.",
    "Normalise over the last axis, and keep it (`keepdim=True`).",
)
NORM_FORM = Code(
    "norm-form",
    "The norm is not `x * rsqrt(mean(x^2) + eps)`, with or without centring.",
    "Add a constant eps under the root, and use the biased variance.",
)
NORM_NO_LINEAR = Code(
    "norm-feeds-no-linear",
    "No linear layer reads the norm's result, and it does not lie between one and its residual add or rotation.",
    "Let a linear layer read the norm directly, if the architecture allows it.",
)
NORM_ROWS = Code(
    "norm-rows-sliced",
    "Only some of the normalised rows reach the linear layer, as under `logits_to_keep`.",
    "Slice the rows before the norm. Little is gained, because Inductor normalises only those rows.",
)
NORM_SHARED = Code(
    "norm-readers-differ",
    "The linear layers that read the norm cannot share a launch: their dtypes differ, or one is a head with a loss.",
    "Give them one dtype, or the head a norm of its own.",
)
ROPE_LAYOUT = Code(
    "rope-layout",
    "The rotation does not pair one aligned run of each head's columns at one distance and leave the rest in place.",
    "Store each head's rotated columns first.",
)
ROPE_TABLE = Code(
    "rope-table",
    "The rotation's factors are not two tables indexed by row and by column of the head.",
    "Use one cosine and one sine table for all heads.",
)
ROPE_TABLE_GRADIENT = Code(
    "rope-table-gradient",
    "A table of the rotation needs a gradient.",
    "Compute the tables under `torch.no_grad()`, unless they are learned.",
)
ROPE_PATH = Code(
    "rope-path",
    "Between a plain linear layer and the rotation lies more than a view as heads and one norm of all those heads.",
    "Split q, k and v off before viewing them as heads, and scale or clamp after the rotation.",
)
GATE_PATH = Code(
    "gate-path",
    "The two sides of a gate are not the results of two plain linear layers that read the same rows.",
    "Let linear layers, with or without LoRA adapters, feed the gate directly.",
)
EXPERTS_PATH = Code(
    "experts-path",
    "The grouped products with the same offsets are not one or two layers, an elementwise function, and a last layer.",
    "Keep adapters, norms and dropout out from between the experts' layers.",
)
DROPOUT = Code(
    "active-dropout",
    "The dropout before a residual add works in place, drops everything, is one of two, or follows experts.",
    "Set its probability to zero, or call `eval()`.",
)
LOSS_AXIS = Code(
    "loss-axis",
    "The loss's classes are not the linear layer's output features.",
    "Flatten the logits to `[tokens, vocabulary]`.",
)
LOSS_OPTIONS = Code(
    "loss-options",
    "The loss has class weights, no single label for each row, a smoothing outside 0 to 1, or the deprecated "
    "`size_average` or `reduce`.",
    "Use int64 class indices and `reduction`. Weight the result of `reduction='none'` instead.",
)
LOSS_NO_HEAD = Code(
    "loss-without-head",
    "No plain linear layer in the loss's graph makes the logits, as after a graph break.",
    "Compile the head together with the loss. `fullgraph=True` names the cause of a break.",
)
LOSS_PATH = Code(
    "loss-path",
    "Between the head and the loss lies something other than casts, slices of rows and functions of each logit.",
    "Mask tokens with `ignore_index`, and keep the vocabulary whole.",
)
