"""Writes one part's epilogue as Triton statements, for the tile at ``tile_m`` and ``tile_n``."""

import math
from collections.abc import Iterator, Sequence

from coda_inductor.epilogue.program import BLOCK, FP8, LOADS, Op, Output, Pairing, Part
from coda_inductor.lowering.triton.signature import Buffer, Signature
from coda_inductor.lowering.triton.tiling import Tiling

_MAPS = {
    **{name: f"tl.{name}({{}})" for name in ("abs", "log", "rsqrt", "erf", "sin", "cos")},
    "neg": "{} * -1.0",  # Triton's minus subtracts from zero, which loses the sign of a zero
    "sqrt": "tl.sqrt_rn({})",
    "exp": "exp({})",
    "expm1": "expm1({})",
    "log1p": "log1p({})",
    "tanh": "tanh({})",
    "ndtr": "ndtr({})",
    "sigmoid": "sigmoid({})",
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "maximum": "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "where": "tl.where({}, {}, {})",
}
_PER_ELEMENT = ("accumulator", "tile", "column", "lookup", "index", "partner", "group_sum")


class Epilogue:
    """Values keep the smallest shape that broadcasts to the strip, so work on a vector is done once."""

    def __init__(self, part: Part, tiling: Tiling, signature: Signature, outputs: Sequence[Buffer]) -> None:
        self.part, self.tiling, self.operands = part, tiling, signature.operands
        self.skips, self.stacked = signature.skips, any(buffer.stacked for buffer in outputs)
        self.slotted = [signature.outputs[i].name for i in tiling.slotted]
        self.outputs = list(zip(part.outputs, (buffer.name for buffer in outputs), strict=True))
        self.ragged = part.width % tiling.columns != 0 or tiling.columns != tiling.lanes
        self.inside = "in_rows & in_columns" if self.ragged else "in_rows"

    def eager_loads(self) -> Iterator[str]:
        """What goes before the mainloop, so that the loads' latency passes during it. The tile is one strip."""
        if self.tiling.eager_loads:
            yield from self._rows()
            yield from self._columns(0)
            yield from (f"loaded{i} = {self._load(op)}" for i, op in enumerate(self.part.ops) if op.name in LOADS)
            yield from self._positions()

    def lines(self) -> Iterator[str]:
        rows, strip = self.tiling.rows, self.tiling.strip
        if not self.tiling.eager_loads:
            yield from self._rows()
            yield from self._positions()
        varying = self._varying()
        yield from self._values([i for i in range(len(self.part.ops)) if i not in varying], 0)
        for output, name in self.outputs:
            if output.sink in ("row_sum", "row_logsumexp"):
                yield f"{name}_total = tl.full(({rows},), 0.0, tl.float32)"
            if output.sink == "row_peak":
                yield f"{name}_total = tl.full(({rows},), 0, tl.int32)"
            if output.sink == "row_logsumexp":
                yield f'{name}_peak = tl.full(({rows},), float("-inf"), tl.float32)'
        for j in range(len(self.part.b)):
            yield from self._split(f"acc{j}", 0, self.tiling.lanes)
        for first in range(0, min(self.tiling.lanes, self.part.width), strip):
            if not self.tiling.eager_loads:
                yield from self._columns(first)
            yield from self._values(sorted(varying), first)
            for output, name in self.outputs:
                yield self._sink(output, name)
        for output, name in self.outputs:
            pointer = f"{name} + tile_n.to(tl.int64) * M + m"
            if output.sink == "row_sum":
                yield f"tl.store({pointer}, {name}_total, m < M)"
            elif output.sink == "row_peak":
                yield f"tl.store({pointer}, {name}_total.to(tl.float32, bitcast=True), m < M)"
            elif output.sink == "row_logsumexp":
                yield f"tl.store({pointer}, tl.log({name}_total) + shift({name}_peak), m < M)"

    def _rows(self) -> Iterator[str]:
        yield f"m = tile_m * {self.tiling.rows} + tl.arange(0, {self.tiling.rows})"
        yield "in_rows = (m < M)[:, None]"
        yield "row = m.to(tl.int64)[:, None]" + " + share * M" * (self.skips == "depth" and not self.stacked)

    def _columns(self, first: int) -> Iterator[str]:
        yield f"lane = tl.arange({first}, {first + self.tiling.strip})[None, :]"
        yield f"n = tile_n * {self.tiling.columns} + lane"
        if self.ragged:
            spare = f" & (lane < {self.tiling.columns})" * (self.tiling.columns != self.tiling.lanes)
            yield f"in_columns = (n < {self.part.width}){spare}"

    def _positions(self) -> Iterator[str]:
        return (f"{name}_at = tl.load({name}_position)" for _, name in self.outputs if name in self.slotted)

    def _varying(self) -> set[int]:
        """The values that differ from strip to strip. A table whose width divides the strip's does not."""
        varying: set[int] = set()
        for i, op in enumerate(self.part.ops):
            if (op.name in _PER_ELEMENT and not self._repeats(op)) or varying.intersection(op.args):
                varying.add(i)
        return varying

    def _repeats(self, op: Op) -> bool:
        if op.name != "tile":
            return False
        width = self.operands[op.attrs[0]].width
        return width < self.part.width and self.tiling.strip % width == self.tiling.columns % width == 0

    def _split(self, name: str, first: int, lanes: int) -> Iterator[str]:
        if lanes > self.tiling.strip:
            half = lanes // 2
            whole = self._lanes(name, first, lanes)
            yield f"{self._lanes(name, first, half)}, {self._lanes(name, first + half, half)} = halves({whole})"
            yield from self._split(name, first, half)
            yield from self._split(name, first + half, half)

    def _lanes(self, name: str, first: int, lanes: int) -> str:
        return name if lanes == self.tiling.lanes else f"{name}_{first}_{first + lanes}"

    def _values(self, positions: Sequence[int], first: int) -> Iterator[str]:
        for i in positions:
            yield f"v{i} = {self._value(i, first)}"

    def _value(self, position: int, first: int) -> str:
        op = self.part.ops[position]
        args = [f"v{i}" for i in op.args]
        match op.name:
            case "constant":
                return _constant(op.attrs[0])
            case "accumulator":
                return self._lanes(f"acc{op.attrs[0]}", first, self.tiling.strip)
            case "tile" | "row" | "column":
                loaded = f"widen({f'loaded{position}' if self.tiling.eager_loads else self._load(op)})"
                summed = f"tl.sum({loaded}, 0)" if self.operands[op.attrs[0]].role == "partials" else loaded
                return summed + "[:, None]" * (op.name == "row")
            case "lookup":
                name = self.operands[op.attrs[0]].name
                return f"widen(tl.load({name} + {args[0]}.to(tl.int64) * {name}_stride + n, {self.inside}))"
            case "index":
                return "n.to(tl.float32)"
            case "round":
                return args[0] if op.attrs[0] == "float64" else f"widen(narrow({args[0]}, tl.{op.attrs[0]}))"
            case "pack":
                return f"pack({args[0]}, {args[1]}, tl.{op.attrs[0]})"
            case "unpack":
                return f"unpack({args[0]}, tl.{op.attrs[0]}, {op.attrs[1]})"
            case "partner":
                return self._partner(self._whole(args[0]), Pairing(*op.attrs))
            case "group_sum":
                return f"group_sum({self._whole(args[0])}, {op.attrs[0]})"
        return _MAPS[op.name].format(*args)

    def _load(self, op: Op) -> str:
        name, _, role, width, *_ = self.operands[op.attrs[0]]
        match role:
            case "row":
                return f"tl.load({name} + m, m < M)"
            case "partials":
                terms = f"tl.arange(0, {1 << (width - 1).bit_length()})[:, None]"
                return f"tl.load({name} + {terms} * M + m[None, :], ({terms} < {width}) & (m < M)[None, :], 0.0)"
            case "column":
                return f"tl.load({self.operands[op.attrs[0]].start} + n{', in_columns' * self.ragged})"
        return f"tl.load({self._tile(op)})"

    def _tile(self, op: Op) -> str:
        name, width = self.operands[op.attrs[0]].name, self.operands[op.attrs[0]].width
        start = f"{name} + row * {name}_stride"
        if self._repeats(op):
            return f"{start} + tl.arange(0, {self.tiling.strip})[None, :] % {width}, in_rows"
        return f"{start} + n, {self.inside}" if width == self.part.width else f"{start} + n % {width}, in_rows"

    def _partner(self, value: str, pairing: Pairing) -> str:
        distance, span, period = pairing
        if distance & (distance - 1) or period % (2 * distance):
            return f"gather_partner({value}, {distance}, {span}, {period})"
        swapped = f"swap({value}, {distance})"
        return swapped if span == period else f"tl.where(lane % {period} < {span}, {swapped}, {value})"

    def _sink(self, output: Output, name: str) -> str:
        value, width = self._whole(f"v{output.value}"), self.part.width
        dtype = "tl.float8e4nv" if output.dtype == FP8 else f"tl.{output.dtype}"
        match output.sink:
            case "store" if output.transposed:
                place = f"{name} + n.to(tl.int64) * ((M + {BLOCK - 1}) // {BLOCK} * {BLOCK}) + row"
                stored = f"narrow(tl.where(in_rows, {value}, 0.0), {dtype})"
                return f"tl.store({place}, {stored}{', in_columns' * self.ragged})"
            case "store" if name in self.slotted:
                group = self.tiling.slot_width
                start = f"{name} + row * {name}_row_stride + n // {group} * {name}_group_stride + n % {group}"
                slot = f"{name}_at, {name}_slots, {name}_slot_stride"
                return f"store_in_slot({start}, {slot}, narrow({value}, {dtype}), {self.inside})"
            case "store":
                offset = f"share * {name}_segment + row * {name}_stride" if self.stacked else f"row * {width}"
                return f"tl.store({name} + {offset} + n, narrow({value}, {dtype}), {self.inside})"
            case "row_sum":
                return f"{name}_total += tl.sum({self._padded(value, '0.0')}, 1)"
            case "row_logsumexp":
                state = f"{name}_peak, {name}_total"
                return f"{state} = absorb({state}, {self._padded(value, _number(-math.inf))})"
            case "row_peak":
                return f"{name}_total = tl.maximum({name}_total, tl.max(magnitude({self._padded(value, '0.0')}), 1))"
            case "column_sum" | "column_peak":
                real = f"tl.where(in_rows, {value}, 0.0)"
                peaks = f"tl.max(magnitude({real}), 0).to(tl.float32, bitcast=True)"
                sums = (peaks if output.is_peak else f"tl.sum({real}, 0)") + "[None, :]"
                # The tiles of a whole last block are taken, even those past M.
                exists = [f"(tile_m * {self.tiling.rows} + 0 * n < M)"] * (self.skips == "rows")
                masks = " & ".join(["in_columns"] * self.ragged + exists)
                bands, mask = self.tiling.bands, masks and f", {masks}"
                return "; ".join(
                    f"tl.store({name} + (tile_m.to(tl.int64) * {bands} + {band}) * {width} + n, {partial}{mask})"
                    for band, partial in enumerate((sums, "0.0")[:bands])
                )

    def _padded(self, value: str, neutral: str) -> str:
        return f"tl.where(in_columns, {value}, {neutral})" if self.ragged else value

    def _whole(self, value: str) -> str:
        return f"tl.broadcast_to({value}, ({self.tiling.rows}, {self.tiling.strip}))"


def _number(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def _constant(value: float) -> str:
    if value == 0 and math.copysign(1, value) < 0:  # tl.full drops the sign of a zero
        return f"{_constant(0.0)} * -1.0"
    return f"tl.full((1, 1), {_number(value)}, tl.float32)"
