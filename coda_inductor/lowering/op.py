"""``coda::launch``, the custom op through which every generated kernel runs.

The program and its plan travel as text, so a graph from a warm cache needs nothing that tracing registered.
``coda::launch_into`` is the same, but fills outputs that it is given.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from coda_inductor import torch_private as private
from coda_inductor.epilogue.program import Program
from coda_inductor.lowering.choice import family
from coda_inductor.lowering.plan import Launcher, Plan

_library = torch.library.Library("coda", "FRAGMENT")
_library.define("launch(Tensor[] operands, str program, str plan) -> Tensor[]", tags=(torch.Tag.needs_exact_strides,))
_library.define(
    "launch_into(Tensor[] operands, Tensor(a!)[] outputs, str program, str plan) -> ()",
    tags=(torch.Tag.needs_exact_strides,),
)


class Kernel:
    """All that the launches of one program have in common, worked out once."""

    def __init__(self, program: Program, plan: Plan) -> None:
        self.program, self.plan = program, plan
        self.launches = 0
        self._row_operand = program.row_operand
        self._outputs = [(part, out, getattr(torch, out.dtype)) for part in program.parts for out in part.outputs]
        self._launchers: dict[int, Launcher] = {}
        self._last: tuple[int, list[tuple[Any, ...]]] = (-1, [])

    def __call__(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """`allocate` and `fill`. A step of few tokens waits for the host, so the usual case takes a short way."""
        like = operands[self._row_operand]
        (rows, layouts), device = self._last, like.get_device()
        if rows == like.shape[0] and device in self._launchers and device == private.current_device():
            outputs = [private.empty_strided_on_gpu(*layout) for layout in layouts]
            self.launches += 1
            self._launchers[device](operands, outputs)
            return outputs
        outputs = self.allocate(operands)
        self.fill(operands, outputs)
        if like.is_cuda and like.shape[0]:
            self._last = (like.shape[0], [(tuple(x.shape), x.stride(), x.dtype) for x in outputs])
        return outputs

    def allocate(self, operands: Sequence[Tensor]) -> list[Tensor]:
        like = operands[self._row_operand]
        rows, shape = like.shape[0], self.plan.shape
        return [like.new_empty(shape(part, output, rows), dtype=dtype) for part, output, dtype in self._outputs]

    def fill(self, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        like = operands[self._row_operand]
        if not like.shape[0]:
            return
        device = like.get_device()
        if device >= 0 and device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self.fill(operands, outputs)
        if device not in self._launchers:
            self._launchers[device] = family(self.plan.family).launcher(self.program, self.plan)
        self.launches += 1
        self._launchers[device](operands, outputs)


def finish(program: Program, buffers: Sequence[Tensor]) -> list[Tensor]:
    """Combines the tiles' partial results. Inductor fuses this with whatever reads them."""
    sinks = [output.sink for part in program.parts for output in part.outputs]
    return [
        buffer if sink == "store" else buffer.logsumexp(0) if sink == "row_logsumexp" else buffer.sum(0)
        for sink, buffer in zip(sinks, buffers, strict=True)
    ]


kernels: dict[tuple[str, str], Kernel] = {}
"""Every kernel that this process has traced or run."""


def _kernel(program: str, plan: str) -> Kernel:
    key = (program, plan)
    return kernels.get(key) or kernels.setdefault(key, Kernel(Program.loads(program), Plan.loads(plan)))


def launch(operands: Sequence[Tensor], program: str, plan: str) -> list[Tensor]:
    return _kernel(program, plan)(operands)


def _fake(operands: Sequence[Tensor], program: str, plan: str) -> list[Tensor]:
    return _kernel(program, plan).allocate(operands)


def launch_into(operands: Sequence[Tensor], outputs: Sequence[Tensor], program: str, plan: str) -> None:
    _kernel(program, plan).fill(operands, outputs)


_library.impl("launch_into", launch_into, "CompositeExplicitAutograd")
torch.library.register_fake("coda::launch_into", lambda operands, outputs, program, plan: None, lib=_library)
_library.impl("launch", launch, "CompositeExplicitAutograd")
torch.library.register_fake("coda::launch", _fake, lib=_library)


def call_directly() -> None:
    """Spares compiled graphs the dispatcher, which takes longer than all the rest of a launch."""
    private.call_directly(torch.ops.coda.launch.default, launch)
    private.call_directly(torch.ops.coda.launch_into.default, launch_into)
