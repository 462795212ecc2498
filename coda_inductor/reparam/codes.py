"""Why a match was not rewritten."""

from coda_inductor.findings import Code

HEADROOM = Code(
    "fp16-headroom",
    "Delaying a norm's scale puts the unnormalised rows into the GEMM, and they can overflow fp16.",
    "Use bf16. The other kinds fuse in fp16 too.",
)
SIZE = Code(
    "unknown-size",
    "A size of the site depends on a tensor's values, or cannot be read from the site's inputs.",
    "Make the number of rows independent of the data, if the model allows it.",
)
