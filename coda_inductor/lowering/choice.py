"""Which kernel family runs a program."""

from __future__ import annotations

import functools
import importlib
import logging
import os
from typing import NamedTuple, cast

import torch

from coda_inductor.epilogue.program import FP8, Program
from coda_inductor.findings import Refusal
from coda_inductor.lowering import codes
from coda_inductor.lowering.plan import FEW_ROWS, Family, Plan, capability_of
from coda_inductor.tree import record

KERNELS = ("auto", "cute", "triton", "reference")
HOPPER = 90
_AMPERE, _ADA = 80, 89

log = logging.getLogger(__name__)
_cute_problems: list[str] = []


class KernelUnavailable(RuntimeError):
    """The family that ``coda.kernels`` forces, or the precision that was asked for, cannot run on this machine."""


@record
class Target(NamedTuple):
    kernels: str
    """The value of ``coda.kernels``."""
    capability: int | None
    """The GPU's compute capability: 90 for Hopper, and None without an NVIDIA GPU."""
    search: bool = False
    """Whether to time some tilings, where the default one would do."""
    rows: int | None = None
    """How many rows to expect where their number is symbolic. None for many."""
    device: str = ""
    """Its name, if it is neither the CPU nor an NVIDIA GPU."""
    skips: bool = False
    """Whether launches may skip dead rows."""
    fp8: bool = False
    """Whether the layers multiply in FP8."""
    races: bool = False
    """Whether a Triton GEMM, for which no card's timings are shipped, is timed against cuBLAS and a pass."""

    @property
    def has_kernels(self) -> bool:
        """Whether anything but the reference runs."""
        return self.kernels != "reference" and (self.kernels != "auto" or self.capability is not None)

    @staticmethod
    def on(device: torch.device, kernels: str) -> Target:
        if device.type != "cuda" or torch.version.hip:
            return Target(kernels, None, device={"cpu": "", "cuda": "ROCm"}.get(device.type, device.type))
        return Target(kernels, capability_of(device))


def family(name: str) -> Family:
    return cast(Family, importlib.import_module(f"coda_inductor.lowering.{name}.family"))


def choose(program: Program, rows: int | None, target: Target) -> Plan | None:
    """The plan for `program`, or None for the reference. Raises a `Refusal` to leave the site to Inductor."""
    require(target)
    if target.kernels == "auto" and target.device:
        raise Refusal(codes.DEVICE, f"the model is on {target.device}")
    if target.kernels == "auto" and (target.capability or _AMPERE) < _AMPERE:
        raise Refusal(codes.DEVICE, f"the GPU is sm_{target.capability}")
    if not target.has_kernels:
        return None
    capability = target.capability or _AMPERE  # Triton's interpreter
    if target.kernels == "triton" or not program.a or program.is_narrow:
        return family("triton").plan(program, rows, capability)
    if target.kernels == "cute":
        return family("cute").plan(program, rows, capability)
    dtype = program.operands[program.a[0]].dtype
    if dtype not in ("bfloat16", "float16", FP8):
        raise Refusal(codes.DTYPE, f"the GEMM is in {dtype}")
    if capability == HOPPER and (rows is None or rows > FEW_ROWS or program.skips == "depth") and _cute_works():
        try:
            return family("cute").plan(program, rows, capability)._replace(replaceable=True)
        except Refusal as refusal:
            log.info("Triton runs a program that the CuTe kernels cannot take: %s", refusal)
    return family("triton").plan(program, rows, capability)


def require(target: Target) -> None:
    """Raises `KernelUnavailable` if `target` forces a family that cannot run there."""
    found = f"an sm_{target.capability} GPU" if target.capability else "a device that is no NVIDIA GPU"
    if target.fp8 and (target.device or (target.capability or _ADA) < _ADA):
        raise KernelUnavailable(
            f"coda.precision='fp8' needs an NVIDIA GPU from sm_{_ADA} on (Ada, Hopper, Blackwell), and the model is on "
            f"{target.device or found}. Use 'model'."
        )
    problem = None
    if target.kernels == "cute":
        problem = _broken("cute") if target.capability == HOPPER else f"it needs a Hopper GPU (sm_90), not {found}"
    elif target.kernels == "triton":
        runs = target.capability or os.environ.get("TRITON_INTERPRET") == "1"
        problem = (
            _broken("triton") if runs else f"it needs a CUDA GPU or TRITON_INTERPRET=1, and the model is on {found}"
        )
    if problem:
        raise KernelUnavailable(f"coda.kernels={target.kernels!r} cannot run: {problem}. Use 'auto' or 'reference'.")


@functools.cache
def _broken(name: str) -> str | None:
    try:
        family(name)
    except Exception as error:  # half an install raises anything
        return f"its library does not import ({type(error).__name__}: {error})"
    return None


def _cute_works() -> bool:
    if problem := _broken("cute"):
        give_up_cute(problem)
    return not _cute_problems


def give_up_cute(problem: str) -> None:
    """From now on ``auto`` chooses Triton in this process."""
    if not _cute_problems:
        _cute_problems.append(problem)
        log.warning("coda uses its Triton kernels instead of CuTe DSL, because %s.", problem)


def start_compiling(program: Program, plan: Plan | None) -> None:
    """A CuTe kernel takes seconds, so those of a graph compile side by side, while Inductor works on the rest."""
    if plan and plan.family == "cute":
        importlib.import_module("coda_inductor.lowering.cute.family").start_compiling(program, plan)
