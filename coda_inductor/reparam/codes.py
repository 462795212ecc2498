"""Why a match was not rewritten."""

from coda_inductor.findings import Code

HEADROOM = Code(
    "fp16-headroom",
    "Delaying a norm's scale puts the unnormalised rows into the GEMM, and they can overflow fp16.",
    "Use bf16. The other kinds fuse in fp16 too.",
)
