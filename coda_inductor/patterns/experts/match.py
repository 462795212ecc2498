"""Grouped products around an elementwise function, with as much of their routing as can be shown."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from coda_inductor.findings import Refusal
from coda_inductor.graph.barriers import Cover, at, check
from coda_inductor.graph.codes import DETACH, IN_PLACE, SIZE
from coda_inductor.graph.nodes import source
from coda_inductor.graph.spelling import indices
from coda_inductor.graph.survey import Survey
from coda_inductor.graph.values import dtype, equal, has_features, same_shape, shape
from coda_inductor.operands import Routing
from coda_inductor.patterns import codes
from coda_inductor.patterns.elementwise import differentiated, express, is_elementwise
from coda_inductor.patterns.experts.chain import Chain, Taken
from coda_inductor.patterns.experts.sorting import Sorting
from coda_inductor.patterns.layers.linears import is_partition, pieces
from coda_inductor.patterns.ledger import Ledger
from coda_inductor.patterns.matches import Experts, Layer, Residual
from coda_inductor.patterns.residuals import find_residual


def find_experts(survey: Survey, covers: Collection[Cover], ledger: Ledger) -> list[Experts]:
    """`covers` are those of the other matches. The products that share their offsets are one site."""
    sites: dict[Node, list[Node]] = defaultdict(list)
    for node in survey.named("grouped_mm"):
        sites[survey.origin(survey[node]["offs"], node, survey.is_lossless)[0]].append(node)
    found, others = [], Cover().union(covers if sites else ())
    for offsets, products in sites.items():
        between = survey.spread(products[:-1], lambda node, last=products[-1]: node < last)  # type: ignore[misc]
        ledger.explained.update(between)
        if not ledger.wants("experts"):
            continue
        try:
            found.append(_Site(survey, offsets, products, Taken(others.nodes, others.inputs), ledger).match())
            others |= found[-1].cover
        except Refusal as refusal:
            ledger.decline("experts", source(products[0]), refusal)
    return found


class _Site:
    def __init__(self, survey: Survey, offsets: Node, products: list[Node], taken: Taken, ledger: Ledger) -> None:
        self._survey, self._taken, self._ledger = survey, taken, ledger
        self._offsets, self._products = offsets, products
        _check_products(survey, products)
        self._sorting = Sorting(survey, offsets, int(shape(offsets)[0]), shape(products[0])[0])
        self._chain = Chain(survey, self._sorting, taken)

    def match(self) -> Experts:
        core = self._core()
        with suppress(Refusal):  # What is around the products may be anything.
            if routed := self._routed(core):
                return self._checked(routed)
        return self._checked(core)

    def _core(self) -> Experts:
        """On rows that come sorted."""
        survey = self._survey
        *first, tail = map(self._chain.layer, self._products)
        if len({layer.input for layer in first}) > 1:
            raise Refusal(codes.EXPERTS_PATH, f"{at(self._products[1])} reads other rows than the product before it")
        arguments, layers = self._arguments(first)
        known = dict.fromkeys(arguments)
        for node in survey.spread(arguments, lambda node: is_elementwise(survey, node, known)):
            known[node] = None
        if tail.input not in (reached := known.keys() - arguments):
            before = survey.spread(arguments, lambda node: node <= tail.input)
            step = next((node for node in before if node not in reached), tail.input)
            raise Refusal(codes.EXPERTS_PATH, f"{at(step)} is no elementwise function of the first products")
        nodes = survey.cone(tail.input, reached)
        formula = express(survey, arguments, nodes)
        if differentiated(formula) != set(range(len(arguments))):
            raise Refusal(DETACH, f"a result of {at(self._products[0])} is unused, or only compared")
        cover = Cover.of([*arguments, *nodes], [self._offsets]).union(layer.cover for layer in first)
        linears, tail = tuple(layer.linear for layer in layers), replace(tail, cover=cover | tail.cover.unshared())
        return Experts(first[0].input, Routing(ends=self._offsets), linears, formula, tail, first[0].source)

    def _arguments(self, first: list[Layer]) -> tuple[list[Node], list[Layer]]:
        """What the function reads, and the layers that make it. One makes two if they take turns in its columns."""
        survey, whole = self._survey, first[0]
        slices = [node for node in survey.readers[whole.output] if survey[node].name == "slice"]
        if len(first) > 1 or not slices:
            return [layer.output for layer in first], first
        if len(split := pieces(survey, whole)) == 2 and is_partition(survey, whole, split):
            return [piece.output for piece in split], split
        width = int(shape(whole.output)[1])
        by_columns = {indices(cut, width): x for x in slices for cut in survey[x]["cuts"] if cut.axis == 1}
        turns = [by_columns.get(range(start, width, 2)) for start in (0, 1)]
        halves = [x for x in turns if x and same_shape(shape(x), (shape(whole.output)[0], width // 2))]
        if len(halves) != 2:
            raise Refusal(codes.SPLIT, f"the readers of {at(whole.output)} take neither halves nor every other column")
        return halves, first

    def _routed(self, core: Experts) -> Experts | None:
        """From the tokens to their sums."""
        chosen = self._sorting.chosen
        gathered = chosen and self._chain.gathered(core.input)
        combined = gathered and self._chain.combined(core.tail, gathered[1])
        if not gathered or not combined:
            return None
        (x, count, gather), (tail, weights) = gathered, combined
        cover = tail.cover | gather | Cover.of([], [chosen], self._sorting.with_unread() - {chosen, weights, x})
        return replace(core, input=x, routing=Routing(chosen, weights, count), tail=replace(tail, cover=cover))

    def _checked(self, found: Experts) -> Experts:
        """With the sum that it goes into, if that is sound too."""
        if not self._sorting.is_settled:
            raise Refusal(IN_PLACE, f"the routing of {at(self._products[0])} is overwritten while it is in use")
        if found.tail.output in self._chain.leaks:
            raise Refusal(codes.EXPERTS_PATH, f"{at(found.tail.output)} keeps a bias in rows that belong to no expert")
        self._check(found.cover, found.tail.output)
        return replace(found, residual=self._residual(found.tail))

    def _residual(self, tail: Layer) -> Residual | None:
        if not self._ledger.wants("residual") or tail.output in self._taken.inputs:
            return None
        try:
            found = find_residual(self._survey, tail)
            if not found or found.vectors or any(node in self._taken.nodes for node in found.cover.nodes):
                return None
            if found.dropout:
                raise Refusal(codes.DROPOUT, f"the experts' result is dropped with p={found.dropout.p}")
            self._check(found.cover, found.output)
        except Refusal as refusal:
            self._ledger.decline("residual", tail.source, refusal)
            return None
        return found

    def _check(self, cover: Cover, output: Node) -> None:
        inert = {x for x in cover.shared if x in self._sorting.nodes or not dtype(x).is_floating_point}
        check(self._survey, cover, [output], dtype(self._products[0]), inert)


def _check_products(survey: Survey, products: list[Node]) -> None:
    if len(products) not in (2, 3):
        raise Refusal(codes.EXPERTS_PATH, f"the offsets of {at(products[0])} serve {len(products)} of them, not 2 or 3")
    for node in products:
        call = survey[node]
        if len(shape(call.input)) != 2 or len(shape(call["mat2"])) != 3:
            raise Refusal(codes.EXPERTS_PATH, f"{at(node)} does not multiply rows by a stack of matrices")
        is_empty = equal(shape(node)[0], 0) or not (has_features(node) and has_features(call.input))
        if is_empty or int(shape(call["mat2"])[0]) < 2:
            raise Refusal(codes.EXPERTS_PATH, f"{at(node)} has one expert, or is empty")
        if not statically_known_true(shape(node)[0] > 0):
            raise Refusal(SIZE, f"the number of rows of {at(node)} depends on data, and may be zero")
        if dtype(node) != dtype(products[0]) or dtype(call.input) != dtype(node):
            raise Refusal(codes.EXPERTS_PATH, f"{at(node)} runs in another dtype than its operands, or its neighbours")
