"""Evaluates a part's operations on one thread's registers, on demand and once each.

A thread's *row* ``r`` is row ``64 * (r // 2) + 8 * (r % 2)`` from its first. Its *column* ``c`` is that many columns
from its first, and it holds those with ``c % 8 < 2``. So it also holds a partner that is one column away, or a multiple
of eight.
"""

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import Any

from cutlass import Float32, Int32

from coda_inductor.epilogue.program import Pairing, Part
from coda_inductor.lowering.cute import dsl
from coda_inductor.lowering.cute.primitives import MAPS

Loader = Callable[[str, Any, int, int], dict[tuple[int, int], Any]]
"""From a leaf's name and attribute, a row and a column, to the values at those and at any other rows and columns."""


def own_columns(start: int, stop: int) -> list[int]:
    return [c for c in range(start, stop) if c % 8 < 2]


def across_row(value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combines `value` over the four lanes that share a row."""
    for lanes in (1, 2):
        value = combine(value, dsl.exchange(value, lanes))
    return value


class Values:
    def __init__(self, part: Part, load: Loader) -> None:
        self._ops, self._load = part.ops, load
        self._known: dict[tuple[Any, ...], Any] = {}
        self._by_row: list[bool] = []
        self._by_column: list[bool] = []
        for name, args, _ in part.ops:
            self._by_row.append(name in ("accumulator", "tile", "row") or any(self._by_row[i] for i in args))
            along = name in ("accumulator", "tile", "column", "lookup", "index")
            self._by_column.append(along or any(self._by_column[i] for i in args))

    def at(self, op: int, r: int, c: int) -> Any:
        r, c = r * self._by_row[op], c * self._by_column[op]
        if (op, r, c) not in self._known:
            for (row, column), value in self._compute(op, r, c).items():
                self._known[op, row, column] = value
        return self._known[op, r, c]

    def packed(self, op: int, r: int, c: int, dtype: str) -> Any:
        """Columns `c` and ``c + 1`` in a 16-bit dtype."""
        name, args, attrs = self._ops[op]
        if name == "round" and attrs[0] == dtype:
            return self.packed(args[0], r, c, dtype)
        if (op, r, c, dtype) not in self._known:
            self._known[op, r, c, dtype] = dsl.pack(self.at(op, r, c), self.at(op, r, c + 1), dtype)
        return self._known[op, r, c, dtype]

    def _compute(self, op: int, r: int, c: int) -> dict[tuple[int, int], Any]:
        name, args, attrs = self._ops[op]
        match name:
            case "constant":
                return {(r, c): Float32(attrs[0])}
            case "round" if attrs[0] in ("float32", "float64"):
                return {(r, c): self.at(args[0], r, c)}
            case "round":
                even = c - c % 2
                low, high = dsl.unpack(self.packed(args[0], r, even, attrs[0]), attrs[0])
                return {(r, even): low, (r, even + 1): high}
            case "pack":
                low, high = (self.at(arg, r, c) for arg in args)
                return {(r, c): dsl.moved(dsl.pack(low, high, attrs[0]), Float32)}
            case "unpack":
                return {(r, c): dsl.unpack(dsl.moved(self.at(args[0], r, c), Int32), attrs[0])[attrs[1]]}
            case "lookup":
                return self._load(name, (attrs[0], self.at(args[0], r, c)), r, c)
            case "partner":
                return {(r, c): self.at(args[0], r, Pairing(*attrs).partner(c))}
            case "group_sum":
                start = c - c % attrs[0]
                columns = own_columns(start, start + attrs[0])
                total = across_row(reduce(add, (self.at(args[0], r, column) for column in columns)), add)
                return {(r, column): total for column in columns}
        if name in MAPS:
            return {(r, c): MAPS[name](*(self.at(arg, r, c) for arg in args))}
        return self._load(name, attrs[0] if attrs else None, r, c)
