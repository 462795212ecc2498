"""Edits that leave a graph's meaning alone, and spare the matchers some of its spellings."""

import operator
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.node import map_aggregate

from coda_inductor import torch_private as private
from coda_inductor.graph import indexing
from coda_inductor.graph.effects import modes
from coda_inductor.graph.interleaved import stack_halves
from coda_inductor.graph.memory import Memory, fills_its_memory, is_hook
from coda_inductor.graph.nodes import example, insert_like, is_pure, run
from coda_inductor.graph.packed import split_before_viewing
from coda_inductor.graph.replay import Replays
from coda_inductor.graph.spelling import spell
from coda_inductor.graph.values import dtype, is_tensor

_OPERATORS = {
    getattr(operator, f"i{name}"): getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "pow")
}
_WITH_A_MODEL = {"to": "to", "type_as": "to", "view_as": "view", "reshape_as": "reshape", "expand_as": "expand"}
_NEVER_AUTOCAST = ("add", "sub", "mul", "div", "neg")
_LABELS = {"cross_entropy": "target", "nll_loss": "target", "gather": "index"}


def normalise(graph: Graph, replays: Replays, overwritten: Collection[Node] = ()) -> Memory:
    """Edits `graph`, and gives the analysis of what it has become."""
    _read_floats_first(graph)
    _allocate_without_a_model(graph)
    _convert_without_a_model(graph)
    stack_halves(graph)
    memory = Memory(graph, replays, overwritten)
    if _write_out_of_place(graph, memory):
        memory = Memory(graph, replays, overwritten)
    if split_before_viewing(graph, memory):
        memory = Memory(graph, replays, overwritten)
    _make_labels_early(graph, memory)
    return memory


def _read_floats_first(graph: Graph) -> None:
    """Under ``dynamic=True`` a Python float arrives in a tensor, and is read just before its first use.

    That is too late for a norm's eps, which the GEMM before the norm needs. Dynamo can also leave a size's placeholder
    in the middle of the graph, where the rest of the pass takes every argument to exist from the start.
    """
    arguments = graph.find_nodes(op="placeholder")
    for node in reversed(arguments):
        if (first := next(iter(graph.nodes))) is not node:
            first.prepend(node)
    for node in graph.find_nodes(op="call_method", target="item"):
        value, given = example(node), node.all_input_nodes[0].op == "placeholder"
        if given and isinstance(value, torch.SymFloat) and not has_free_unbacked_symbols(value):
            arguments[-1].append(node)


def _allocate_without_a_model(graph: Graph) -> None:
    """``y.new_empty(size)``, into which a drop-path draws, would count as a reader of ``y``."""
    for node in graph.find_nodes(op="call_method", target="new_empty"):
        like, *size = node.args
        if size and not node.kwargs and private.is_plain_example(value := example(like)):
            with graph.inserting_before(node):
                empty = graph.call_function(torch.empty, tuple(size), {"dtype": value.dtype, "device": value.device})
            node.replace_all_uses_with(empty, propagate_meta=True)
            graph.erase_node(node)


def _convert_without_a_model(graph: Graph) -> None:
    """``x.type_as(y)`` or ``x.view_as(y)`` would keep a replaced ``y`` in the graph, and any dropout before it."""
    for name, plain in _WITH_A_MODEL.items():
        for node in graph.find_nodes(op="call_method", target=name):
            given: list[Any] = [*node.args, *node.kwargs.values()]
            if len(given) != 2 or not all(is_tensor(x) and private.is_plain_example(example(x)) for x in given):
                continue
            x, model = given
            like = (example(model).device, dtype(model)) if plain == "to" else (insert_like(node, "size", model),)
            node.target, node.args, node.kwargs = plain, (x, *like), {}


def _make_labels_early(graph: Graph, memory: Memory) -> None:
    """A loss's call stands after its labels. Models shift those after the head, and after a metric has read it."""
    for call in memory.calls.values():
        steps, pending = set(), [call.args.get(_LABELS.get(call.name, ""))]
        while pending:
            step = pending.pop()
            if isinstance(step, Node) and step not in steps and _is_movable(step, memory):
                steps.add(step)
                pending += step.all_input_nodes
        for step in sorted(steps):
            if (last := max(*graph.find_nodes(op="placeholder"), *step.all_input_nodes)).next is not step:
                last.append(step)


def _is_movable(node: Node, memory: Memory) -> bool:
    """Whole numbers are the same in every grad mode and under any autocast."""
    if not is_pure(node) or not node.all_input_nodes or node.meta.get("custom"):
        return False
    values = [x for x in (node, *node.all_input_nodes) if is_tensor(x)]
    return not any(dtype(x).is_floating_point or dtype(x).is_complex or memory.writers(x) for x in values)


def _write_out_of_place(graph: Graph, memory: Memory) -> bool:
    """A write to an intermediate, whose old value nothing reads any more, gets a result of its own."""
    mode, done, replaced = modes(graph), set[Node](), list[Node]()
    routes = any(call.name == "grouped_mm" for call in memory.calls.values())
    for node in reversed(list(graph.nodes)):
        target: Any = next(iter(node.all_input_nodes), None)
        if not (is_tensor(target) and node in memory.writers(target) and private.is_plain_example(example(target))):
            continue
        own = example(target).untyped_storage()
        aliases = [alias for alias in memory.aliases(target) if own in private.memories(example(alias))]
        untracked = mode[node].grad is False and example(target).requires_grad
        if untracked or not _is_private(node, target, aliases, memory, done):
            continue
        result = _out_of_place(node, target) or (_moved_rows(node, target) if routes else None)
        replaced += [node] if result else []
        if result := result or _on_a_copy(node, target):
            for old in (alias for alias in aliases if alias <= node and _is_same(alias, target)):
                old.replace_all_uses_with(result, lambda user, result=result: user > result)  # type: ignore[misc]
            _give_new_memory([result, *(alias for alias in aliases if alias >= node)], example(target))
            done.add(node)
    for node in replaced:
        graph.erase_node(node)
    return bool(done)


def _out_of_place(node: Node, target: Node) -> Node | None:
    """The same arithmetic, where it is of a kind that the patterns know."""
    call, graph = spell(node), node.graph
    if not call.in_place:
        return None
    with graph.inserting_before(node):
        if isinstance(node.target, str):
            result = graph.call_method(node.target.removesuffix("_"), node.args, node.kwargs)
        elif node.target in _OPERATORS:
            result = graph.call_function(_OPERATORS[node.target], node.args)
        else:
            result = graph.call_function(getattr(F, call.name, None) or getattr(torch, call.name), (), call.args)
        with private.faking(example(target)), torch.set_grad_enabled(example(target).requires_grad):
            result.meta.update(node.meta, example_value=run(result, example))
        if dtype(result) != dtype(target) or call.name not in _NEVER_AUTOCAST:
            result = graph.call_method("to", (result, dtype(target)))
    result.meta.update(node.meta)
    return result


def _moved_rows(node: Node, target: Node) -> Node | None:
    """The same for a scatter, which only the pattern of experts reads."""
    if (call := indexing.functional(node, target)) is None:
        return None
    with node.graph.inserting_before(node):
        result = node.graph.call_method(*call, node.kwargs)
    result.meta.update(node.meta, example_value=example(target))
    return result


def _on_a_copy(node: Node, target: Node) -> Node | None:
    """A clone for `node` to write to. Once the graph is functional, Inductor removes it."""
    is_method = isinstance(node.target, str) and private.keeps_shape_in_place(node.target)
    if not ((is_method or node.target is operator.setitem) and dtype(target).is_floating_point):
        return None
    with node.graph.inserting_before(node):
        copy = node.graph.call_method("clone", (target,))
    copy.meta.update(node.meta, example_value=example(target))
    return copy


def _is_same(a: Node, b: Node) -> bool:
    """Whether two nodes are one tensor object, as an operation in place and a cast to the same dtype leave it."""
    return example(a) is example(b)


def _is_private(writer: Node, target: Node, aliases: list[Node], memory: Memory, done: set[Node]) -> bool:
    """Whether the write shows only through `target`. The later writers must be `done`: one may change its shape."""
    if aliases[0].op in ("placeholder", "get_attr") or has_free_unbacked_symbols(example(target)):
        return False
    if any(is_hook(other) or (other > writer and other not in done) for other in memory.writers(target)):
        return False
    for alias in aliases:
        readers = (user for user in alias.users if user > writer and spell(user).name != "metadata")
        if alias < writer and not _is_same(alias, target) and any(readers):
            return False
    returned = any(user.op == "output" for alias in aliases for user in alias.users)
    return fills_its_memory(target) or not (returned or memory.pins_layout(target))


def _give_new_memory(nodes: list[Node], like: torch.Tensor) -> None:
    """Their examples keep their shapes and strides, but share memory with nothing that came before."""
    with private.faking(like):
        memory, fresh = like.new_empty(like.untyped_storage().nbytes() // like.element_size()), {}

        def moved(x: Any) -> Any:
            if id(x) not in fresh and private.memories(x) == private.memories(like):
                view = memory.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())
                fresh[id(x)] = view.detach().requires_grad_(x.requires_grad)
            return fresh.get(id(x), x)

        for node, value in [(node, map_aggregate(example(node), moved)) for node in nodes]:
            node.meta["example_value"] = value
