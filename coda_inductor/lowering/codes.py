"""Why no kernel runs a program."""

from coda_inductor.findings import Code

DTYPE = Code(
    "kernel-dtype",
    "The kernels do not take this dtype.",
    "Use bf16 or fp16, directly or under autocast.",
)
ALIGNMENT = Code(
    "kernel-alignment",
    "A width is no multiple of 8, which the CuTe kernels need for experts and for adaLN.",
    "Pad the width to a multiple of 8, or leave `coda.kernels` at `auto`.",
)
PAIR_CROSSES_TILE = Code(
    "pair-crosses-tile",
    "Columns that are read together do not fit one tile of the kernel.",
    "Use a head size of at most 256 that is a multiple of 16.",
)
PROGRAM = Code(
    "kernel-program",
    "The epilogue needs more shared memory than the GPU has, or a layout that this kernel family lacks.",
    "Leave `coda.kernels` at `auto`.",
)
DEVICE = Code(
    "kernel-device",
    "There are no kernels for this device. They are made for NVIDIA GPUs from Ampere (sm_80) on.",
    "Run the model on an NVIDIA GPU from Ampere on.",
)
SLOWER = Code(
    "inductor-is-faster",
    "Inductor is faster at this size, dtype or GPU. No site is declined for this at present.",
    "Set `coda.kernels` to fuse the site regardless.",
)
