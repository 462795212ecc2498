"""Compiles a program with no GPU, and reads its machine code."""

import heapq
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton

from coda_inductor.lowering.choice import family
from coda_inductor.lowering.plan import Binary


class Compiled(NamedTuple):
    ptx: str
    sass: str
    shared_bytes: int


def compile_case(program, family_name, capability, rows=None, options=()):
    kernels = family(family_name)
    plan = kernels.plan(program, rows, capability)
    plan = plan._replace(options=tuple((dict(plan.options) | dict(options)).items()))
    return _read(kernels.binary(program, plan, capability))


def compile_plain(capability, *job):
    """A kernel that is no program, as a worker builds it."""
    from coda_inductor.lowering.triton import ahead

    compiled = ahead._compiled(capability, job[0], job[1:])[0]
    return _read(Binary(compiled.asm["cubin"], compiled.asm["ptx"], compiled.metadata.shared))


def _read(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.cubin)
        file.flush()
        command = [_disassembler(), "-c", file.name]
        sass = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return Compiled(binary.ptx, sass, binary.shared_bytes)


def _disassembler():
    """Triton 3.6's own cannot read sm_103. CuTe DSL of the same age installs one that can."""
    newer = Path(triton.__file__).parents[1] / "nvidia" / "cu13" / "bin" / "nvdisasm"
    return newer if newer.exists() else triton.knobs.nvidia.nvdisasm.path


def mainloops(sass):
    """The instructions of the shortest cycle through each matrix instruction that lies on one.

    A persistent kernel may fold its epilogue into the loop over K, behind a branch. That cycle leaves it out.
    A cycle that starts an accumulator from zero is the loop over tiles, and does not count, unless there is no other
    in FP8: Triton starts each step of a promoted sum from zero.
    """
    code, successors = _flow(sass)
    loops, covered = [], set()
    product = r"\b([HQ]G?MMA|UTC\w*MMA)\b" if any("MMA" in x and "HFMA" not in x for x in code) else r"\bFFMA\b"
    for i, instruction in enumerate(code):
        if re.search(product, instruction) and i not in covered:
            cycle = _shortest_cycle(successors, i)
            covered.update(cycle)
            loops += [[code[j] for j in cycle]] if cycle else []
    inner = [loop for loop in loops if not any(re.search(r"GMMA.*, RZ, !UPT", line) for line in loop)]
    return inner or [loop for loop in loops if any("QGMMA" in line for line in loop)]


def spills(instructions):
    return [instruction for instruction in instructions if re.search(r"\b(LDL|STL)\b", instruction)]


def _flow(sass):
    code, labels = [], {}
    for line in sass.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(code)
        elif instruction := re.match(r"\s+/\*[0-9a-f]+\*/\s+(.*?)\s*;", line):
            code.append(instruction[1])
    successors = []
    for i, instruction in enumerate(code):
        target = re.search(r"\bBRA\b.*`\((\.L\w+)\)", instruction)
        leaves = re.match(r"EXIT|RET|BRA(\.U)? `", instruction) or i + 1 == len(code)
        successors.append(([labels[target[1]]] if target else []) + ([] if leaves else [i + 1]))
    return code, successors


def _shortest_cycle(successors, start):
    previous, frontier = {}, [(1, i, start) for i in successors[start]]
    while frontier and start not in previous:
        distance, i, origin = heapq.heappop(frontier)
        if i not in previous:
            previous[i] = origin
            for following in successors[i]:
                heapq.heappush(frontier, (distance + 1, following, i))
    if start not in previous:
        return []
    cycle = [previous[start]]
    while cycle[-1] != start:
        cycle.append(previous[cycle[-1]])
    return cycle[::-1]
