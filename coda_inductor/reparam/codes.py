"""Why a match was not rewritten."""

from coda_inductor.findings import Code

HEADROOM = Code(
    "fp16-headroom",
    "Delaying a norm's scale puts the unnormalised rows into the GEMM, and they can overflow fp16.",
    "Use bf16. The other kinds fuse in fp16 too.",
)
LOGITS_READ = Code(
    "logits-stored",
    "The logits were to be lazy, but the graph reads them, or no wrapper around it could compute them later.",
    "Take metrics from the returned logits, outside the compiled function, and do not precompile it.",
)
