"""A tile's reductions. Each takes its values a step at a time, and writes partial results in a fixed order."""

import math
from collections.abc import Callable
from functools import reduce
from operator import add
from typing import Any, NamedTuple

from cutlass import Float32, Int64

from coda_inductor.epilogue.program import ITEMSIZE, Output, Part
from coda_inductor.lowering.cute import dsl
from coda_inductor.lowering.cute.primitives import LOG2_E, MAPS, absolute, exp2, largest, log2
from coda_inductor.lowering.cute.values import across_row


class Place(NamedTuple):
    """Where a thread is in the output. The partial results are contiguous fp32 matrices."""

    lane: Any
    rows: Any
    width: Any
    first_row: Any
    """This thread's."""
    first_column: Any
    """The tile's."""
    tile_index: Any
    band: Any
    band_exists: Any
    ragged: bool

    def row(self, r: int) -> Any:
        return self.first_row + (r // 2 * 64 + r % 2 * 8)

    def has_column(self, c: int) -> Any:
        """Unless it is `ragged`, the whole warp agrees, for 8 columns at a time."""
        left = self.width - self.first_column
        return left - (self.lane & 3) * 2 > c if self.ragged else left > c - c % 8


class Fold(NamedTuple):
    """How a total, which starts at zero, takes a value in, and what is stored of it."""

    combine: Callable[[Any, Any], Any]
    rounding: str | None = None

    def stored(self, total: Any) -> Any:
        return total if self.rounding is None else dsl.unpack(dsl.pack(total, total, self.rounding), self.rounding)[0]


class Reduction:
    def __init__(self, place: Place, address: Any, fold: Fold) -> None:
        self.place, self.address, self.fold = place, address, fold
        self.state: dict[int, Any] = {}

    def add(self, r: int, values: dict[int, Any]) -> None:
        raise NotImplementedError

    def end_columns(self) -> None:
        """Every row of the columns added so far is in."""

    def end_tile(self) -> None:
        """Every column is in."""


class RowReduction(Reduction):
    def result(self, state: Any) -> Any:
        raise NotImplementedError

    def end_tile(self) -> None:
        place = self.place
        writes = ((place.lane & 3) == 0) & place.has_column(0)
        for r, state in self.state.items():
            index = Int64(place.tile_index) * Int64(place.rows) + Int64(place.row(r))
            dsl.store_global(writes & (place.row(r) < place.rows), self.address + index * 4, self.result(state))


class RowFold(RowReduction):
    def add(self, r: int, values: dict[int, Any]) -> None:
        total, run = self.state.get(r, Float32(0.0)), 1 if self.place.ragged else 2
        for c in list(values)[::run]:
            more = reduce(self.fold.combine, (values[c + i] for i in range(run)), total)
            total = dsl.select(self.place.has_column(c), more, total)
        self.state[r] = total

    def result(self, state: Any) -> Any:
        return self.fold.stored(across_row(state, self.fold.combine))


class RowLogSumExp(RowReduction):
    """The state is a maximum, and the sum of ``exp(value - _shift(maximum))``."""

    def add(self, r: int, values: dict[int, Any]) -> None:
        real = [dsl.select(self.place.has_column(c), value, -math.inf) for c, value in values.items()]
        peak = reduce(largest, real + list(self.state.get(r, ())[:1]))
        shift = _shift(peak)
        terms = [exp2((value - shift) * LOG2_E) for value in real]
        if r in self.state:
            terms.append(_rescaled(self.state[r], shift))
        self.state[r] = (peak, reduce(add, terms))

    def result(self, state: Any) -> Any:
        shift = _shift(across_row(state[0], largest))
        return shift + log2(across_row(_rescaled(state, shift), add)) * math.log(2)


def _shift(peak: Any) -> Any:
    return dsl.select(absolute(peak) < math.inf, peak, 0.0)


def _rescaled(state: tuple[Any, Any], shift: Any) -> Any:
    peak, total = state
    return total * exp2((peak - shift) * LOG2_E)


class ColumnFold(Reduction):
    def add(self, r: int, values: dict[int, Any]) -> None:
        real = self.place.row(r) < self.place.rows
        for c, value in values.items():
            total = self.state.get(c, Float32(0.0))
            self.state[c] = dsl.select(real, self.fold.combine(total, value), total)

    def end_columns(self) -> None:
        """Folds over the eight lanes that share columns. Each exchange halves the columns that a lane looks after."""
        place, start, totals = self.place, min(self.state), list(self.state.values())
        self.state = {}
        first, combine = 0, self.fold.combine
        for lanes in (16, 8, 4):
            half, upper = len(totals) // 2, (place.lane & lanes) != 0
            if not half:
                totals = [combine(totals[0], dsl.exchange(totals[0], lanes))]
                continue
            pairs = zip(totals[:half], totals[half:], strict=True)
            totals = [combine(dsl.select(upper, y, x), dsl.exchange(dsl.select(upper, x, y), lanes)) for x, y in pairs]
            first = first + dsl.select(upper, half, 0, type(place.lane))
        for i, total in enumerate(totals):
            column = place.first_column + start + ((first + i) >> 1) * 8 + (place.lane & 3) * 2 + ((first + i) & 1)
            index = Int64(place.band) * Int64(place.width) + Int64(column)
            exists = place.band_exists & (column < place.width)
            dsl.store_global(exists, self.address + index * 4, self.fold.stored(total))


def reduction(part: Part, output: Output, place: Place, address: Any) -> tuple[Reduction, int]:
    """What gives `output`, and the value that it takes in."""
    kind = RowLogSumExp if output.sink == "row_logsumexp" else RowFold if output.by_rows else ColumnFold
    if not output.is_peak:
        return kind(place, address, Fold(add)), output.value
    name, args, attrs = part.ops[output.value]
    if name == "round" and ITEMSIZE[attrs[0]] == 2:  # Rounding keeps the order, so only the peak needs it.
        return kind(place, address, Fold(_higher, attrs[0])), args[0]
    return kind(place, address, Fold(_higher)), output.value


def _higher(peak: Any, value: Any) -> Any:
    return MAPS["maximum"](peak, absolute(value))
