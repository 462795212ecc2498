"""Writes a program as the source of a Triton kernel: for each tile, the mainloop and then the epilogue."""

import hashlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from coda_inductor.epilogue.program import BLOCK, Op, Part, Program
from coda_inductor.lowering.triton import device
from coda_inductor.lowering.triton.epilogue import Epilogue
from coda_inductor.lowering.triton.schedule import indented, walk
from coda_inductor.lowering.triton.signature import Buffer, Signature
from coda_inductor.lowering.triton.tiling import Tiling


class Source(NamedTuple):
    name: str
    text: str


def write(program: Program, tiling: Tiling) -> Source:
    """A module with one kernel. Its grid has one axis: a block for each tile, or any number if it is persistent."""
    signature = Signature(program)
    lines = list(_Writer(program, tiling, signature).lines())
    digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()[:8]
    name = f"coda_{'gemm' if program.a else 'pass'}_{'_'.join(str(part.width) for part in program.parts)}_{digest}"
    return module(name, signature.names(tiling), lines, str(tiling))


def module(name: str, parameters: list[str], lines: list[str], about: str = "") -> Source:
    body = "\n".join(indented(lines))
    called = sorted(set(re.findall(r"(?<![\w.])(\w+)\(", body)) & set(vars(device)))
    header = [
        f'"""{about}"""',
        "",
        "import triton",
        "import triton.language as tl",
        "",
        f"from {device.__name__} import {', '.join(called)}",
        "",
        "",
        f"@triton.jit(do_not_specialize={[size for size in ('M', 'K') if size in parameters]})",
        f"def {name}({', '.join(parameters)}):",
    ]
    return Source(name, "\n".join([*header, body, ""]))


class _Writer:
    def __init__(self, program: Program, tiling: Tiling, signature: Signature) -> None:
        self.program, self.tiling, self.signature = program, tiling, signature

    def lines(self) -> Iterator[str]:
        buffers, parts = iter(self.signature.outputs), self.program.parts
        outputs = [[next(buffers) for _ in part.outputs] for part in parts]
        live, dead = (lambda i: self._tile(parts[i], outputs[i])), (lambda i: self._zeros(parts[i], outputs[i]))
        return walk(self.program, self.tiling, live, dead)

    def _zeros(self, part: Part, outputs: list[Buffer]) -> Iterator[str]:
        sinks = {buffer: x._replace(value=0) for x, buffer in zip(part.outputs, outputs, strict=True) if not x.scratch}
        zero = Part(part.width, (), (Op("constant", (), (0.0,)),), tuple(sinks.values()))
        return Epilogue(zero, self.tiling, self.signature, list(sinks)).lines()

    def _tile(self, part: Part, outputs: list[Buffer]) -> Iterator[str]:
        tiling, epilogue = self.tiling, Epilogue(part, self.tiling, self.signature, outputs)
        if not self.program.a:
            yield from epilogue.lines()
            return
        if tiling.overlap:
            yield "take_turn()"
        yield from epilogue.eager_loads()
        for j in range(len(part.b)):
            yield f"acc{j} = tl.full(({tiling.rows}, {tiling.lanes}), 0.0, tl.float32)"
        for i, a in enumerate(self.program.a):
            yield from self._mainloop(part, a, [terms[i] for terms in part.b])
        if tiling.splits == 1:
            yield from epilogue.lines()
            return
        # Whichever block comes last sums the shares, in their own order, so the result is the same in every run.
        starts = [
            f"shares + (place.to(tl.int64) * {len(part.b)} + {j}) * {self._share_size}" for j in range(len(part.b))
        ]
        live = f"M - tile_m * {tiling.rows}"
        yield from (f"hand_in({start}, share, acc{j}, {live})" for j, start in enumerate(starts))
        yield f"if is_last(arrivals + place, {tiling.splits}):"
        yield from indented(
            f"acc{j} = collect({start}, {tiling.splits}, acc{j}, {live})" for j, start in enumerate(starts)
        )
        yield from indented(epilogue.lines())

    @property
    def _share_size(self) -> int:
        return self.tiling.splits * self.tiling.rows * self.tiling.lanes

    def _share(self, buffer: Buffer) -> int:
        """The whole steps along K that one block takes."""
        return -(-(buffer.width // buffer.depth(self.tiling)) // self.tiling.splits)

    def _mainloop(self, part: Part, a: int, bs: list[int]) -> Iterator[str]:
        left, rights = self.signature.operands[a], [self.signature.operands[b] for b in bs]
        depth = left.depth(self.tiling)
        mask = [] if self.program.mask is None else [self.signature.operands[self.program.mask]]
        buffers = (left, *mask, *rights)
        for buffer in () if self.tiling.tma else buffers:
            yield from self._pointers(buffer)
        if self.program.skips == "depth":
            yield from self._listed_steps(part, buffers)
            return
        if self.tiling.tma:  # a descriptor fills what lies past an edge with zeros
            yield f"for k in range({-(-left.width // depth)}):"
            yield from indented(self._step(left, [self._copy(buffer) for buffer in buffers]))
            return
        # The ragged end of K is a step of its own, because a mask along K can break the loop's vector loads up.
        steps, rest = divmod(left.width, depth)
        splits, share = self.tiling.splits, self._share(left)
        if steps:
            bounds = steps if splits == 1 else f"share * {share}, tl.minimum((share + 1) * {share}, {steps})"
            yield f"for k in range({bounds}):"
            yield from indented(self._step(left, [self._load(part, buffer, "k", "") for buffer in buffers]))
        if rest:
            end = str(rest) if splits == 1 else f"(share == {splits - 1}) * {rest}"
            yield from self._step(left, [self._load(part, buffer, str(steps), end) for buffer in buffers])

    def _listed_steps(self, part: Part, buffers: tuple[Buffer, ...]) -> Iterator[str]:
        """Each step looks the next one up: Triton halves the stages of loads that wait for another in their step."""
        blocks, depth, shares = self.signature.operands[-1].name, buffers[0].depth(self.tiling), self.program.shares
        each = BLOCK // depth
        if self.program.segmented:
            edge = f"{self.signature.operands[-2].name} + share"
            yield f"begin, end = tl.load({edge}) * {each}, tl.load({edge} + 1) * {each}"
            yield f"k = listed({blocks}, tl.where(begin < end, begin, 0), {each})"
        else:
            yield f"steps = tl.load({blocks}) * {each}"
            yield f"begin, end = steps * share // {shares}, steps * (share + 1) // {shares}"
            yield f"k = listed({blocks}, begin, {each})"
        yield "for step in range(begin, end):"
        loads = [self._copy(x) if self.tiling.tma else self._load(part, x, "k", f"K - k * {depth}") for x in buffers]
        yield from indented(self._step(buffers[0], loads))
        yield f"    k = listed({blocks}, tl.minimum(step + 1, end - 1), {each})"

    def _step(self, left: Buffer, loads: list[str]) -> Iterator[str]:
        precision = "ieee" if left.dtype == "float32" and not self.tiling.tf32 else "tf32"
        yield f"{left.name}_block = {loads[0]}"
        if self.program.mask is not None:
            yield f"{left.name}_block = tl.where({loads[1]}, {left.name}_block, tl.zeros_like({left.name}_block))"
            loads = loads[1:]
        promoted = f", {left.depth(self.tiling)}" * (self.program.is_fp8 and self.program.skips == "depth")
        for j, load in enumerate(loads[1:]):
            yield f'acc{j} = dot({left.name}_block, {load}, acc{j}, "{precision}"{promoted})'

    def _copy(self, buffer: Buffer) -> str:
        outer = f"tile_m * {self.tiling.rows}" if buffer.role == "a" else f"tile_n * {self.tiling.columns}"
        inner = f"k * {buffer.depth(self.tiling)}"
        corner = f"{inner}, {outer}" if buffer.transposed else f"{outer}, {inner}"
        box = f"{buffer.name}.load([{corner}])"
        if buffer.stacked:
            box = f"tl.reshape({buffer.name}.load([segment, {corner}]), {tuple(buffer.block(self.tiling)[1:])})"
        return box + ".T" * ((buffer.role == "a") == buffer.transposed)

    def _pointers(self, buffer: Buffer) -> Iterator[str]:
        name, tiling = buffer.name, self.tiling
        if buffer.role != "b":
            outer, inner = f"(tile_m * {tiling.rows} + tl.arange(0, {tiling.rows}))[:, None]", "[None, :]"
        else:
            outer, inner = f"(tile_n * {tiling.columns} + tl.arange(0, {tiling.lanes}))[None, :]", "[:, None]"
        yield f"{name}_outer = {outer}"
        yield f"{name}_inner = tl.arange(0, {buffer.depth(tiling)}){inner}"
        slow, fast = ("inner", "outer") if buffer.transposed else ("outer", "inner")
        yield f"{name}_start = {buffer.start} + {name}_{slow}.to(tl.int64) * {name}_stride + {name}_{fast}"

    def _load(self, part: Part, buffer: Buffer, step: str, end: str) -> str:
        name = buffer.name
        masks = [f"({name}_inner < {end})"] if end else []
        if buffer.role != "b":
            masks.append(f"({name}_outer < M)")
        elif part.width % self.tiling.columns or self.tiling.columns != self.tiling.lanes:
            masks.append(f"({name}_outer < {part.width})")
        advance = f"{step} * {buffer.depth(self.tiling)}" + f" * {name}_stride" * buffer.transposed
        return f"tl.load({name}_start + {advance}" + (f", {' & '.join(masks)}, 0.0)" if masks else ")")
