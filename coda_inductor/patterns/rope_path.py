"""Why a rotation that a linear layer's result leads to is out of that layer's reach."""

from collections.abc import Container, Mapping

from torch.fx import Node

from coda_inductor.findings import Refusal
from coda_inductor.graphs import describe
from coda_inductor.patterns import codes
from coda_inductor.patterns.barriers import Found, at
from coda_inductor.patterns.grid import Grid
from coda_inductor.patterns.heads import Heads, Interpreter, Sum, Term, rotated
from coda_inductor.patterns.matches import Norm
from coda_inductor.patterns.survey import Survey
from coda_inductor.patterns.values import has_features, is_tensor, same_shape, shape

_STEPS = ("reshape", "permute", "slice", "cast", "clamp")
_GATHERS = ("getitem", "expand", "broadcast_to")


def blocked_rotation(
    survey: Survey, start: Node, norms: Mapping[Node, Found[Norm]], followed: Container[Node]
) -> Refusal | None:
    """Goes on past what was `followed` from `start`, taking the last axis behind each further step for a head."""
    values: dict[Node, Heads] = {}
    norm_of: dict[Node, Norm] = {}
    interpreter = Interpreter(survey, values)

    def enter(node: Node) -> None:
        if found := norms.get(node):
            norm_of.update(dict.fromkeys(found.region.nodes, found.match))

    def accept(node: Node) -> bool:
        if heads := None if node in norm_of else interpreter.run(node):
            values[node] = heads
        elif node not in norm_of and not _is_step(survey, node, start):
            return False
        elif len(shape(node)) > len(shape(start)) and has_features(node) and not _is_inside(node, norm_of):
            size = int(shape(node)[-1])
            columns = Grid[Sum]((size,), tuple((Term(j),) for j in range(size)))
            values[node] = Heads(tuple(range(len(shape(node)) - 1)), columns)
        enter(node)
        return True

    enter(start)
    reached = set(survey.spread([start], accept))
    for rotation in rotated(values):
        if step := next((node for node in survey.cone(rotation, reached) if node not in followed), None):
            what = f"the norm at {norm_of[step].source}" if step in norm_of else at(step)
            return Refusal(codes.ROPE_PATH, f"{what} lies between the linear layer and the rotation")
    return None


def _is_inside(node: Node, norm_of: Mapping[Node, Norm]) -> bool:
    return node in norm_of and norm_of[node].output is not node


def _is_step(survey: Survey, node: Node, start: Node) -> bool:
    """A range of the features of `start` is none: it is a layer of its own."""
    call = survey[node]
    if call.name == "slice" and call.input is start and same_shape(shape(node)[:-1], shape(start)[:-1]):
        return False
    return is_tensor(node) and (call.name in _STEPS or survey.is_scaling(node) or describe(node) in _GATHERS)
