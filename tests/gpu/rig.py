"""Where the GPU tests run. ``CODA_REHEARSE=1`` runs the same code on the CPU, with Triton's interpreter."""

import os
from collections import Counter

import pytest
import torch

from coda_inductor.lowering import op

REHEARSAL = os.environ.get("CODA_REHEARSE") == "1"
DEVICE = "cpu" if REHEARSAL else "cuda"

gpu = [] if REHEARSAL else [pytest.mark.gpu]
FAMILIES = [pytest.param("cute", marks=pytest.mark.hopper), pytest.param("triton", marks=gpu)]


def best_family():
    """What ``auto`` picks for an aligned GEMM."""
    return "cute" if not REHEARSAL and torch.cuda.get_device_capability() == (9, 0) else "triton"


def gemm_launches(plain=False):
    """Of the GEMMs with an epilogue, or else of the `plain` ones, which run on our kernels to skip rows."""
    counts = Counter()
    for kernel in op.kernels.values():
        counts[kernel.plan.family] += (
            kernel.launches if kernel.program.a and kernel.program.has_epilogue != plain else 0
        )
    return counts
