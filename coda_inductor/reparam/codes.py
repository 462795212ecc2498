"""Why a match was not rewritten."""

from coda_inductor.findings import Code

LOGITS_READ = Code(
    "logits-stored",
    "The logits were to be lazy, but the graph reads them, or no wrapper around it could compute them later.",
    "Take metrics from the returned logits, outside the compiled function, and do not precompile it.",
)
SMALL_STEP = Code(
    "rows-few",
    "The backward takes all rows: the step is so small that it waits for the host, and a search would add launches.",
    "Nothing. Set `coda.kernels` to skip rows regardless.",
)
FP8_SCORES = Code(
    "fp8-scores",
    "The site is fused in the model's precision: its layer is a head or a router, whose results are compared.",
    "Nothing. These never run in FP8.",
)
FP8_SIZE = Code(
    "fp8-size",
    "The site is fused in the model's precision: a width is no multiple of 16, or the layer is in fp64.",
    "Pad the layer's widths to multiples of 16.",
)
FP8_SLOWER = Code(
    "fp8-slower",
    "The site is fused in the model's precision: the casts would cost more than its GEMMs would gain.",
    "Use more tokens in a step, or set `coda.kernels` to run it in FP8 regardless.",
)
