"""Lets a selective checkpoint's policy decide by the model's own operations, not by those that replace them."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.traceback import get_current_meta
from torch.utils.checkpoint import CheckpointPolicy

from coda_inductor import torch_private as private
from coda_inductor.epilogue.program import Program
from coda_inductor.graph.memory import is_inserted
from coda_inductor.graph.replay import Operation, Replays, tensors
from coda_inductor.graph.spelling import OPAQUE, spell

_KEY = "coda_operations"
_ORDER = ("PREFER_RECOMPUTE", "MUST_RECOMPUTE", "PREFER_SAVE", "PREFER_CPU_OFFLOAD", "MUST_CPU_OFFLOAD", "MUST_SAVE")
"""A launch stands for several operations, and takes the last of these that the policy gives to any."""


def remember(body: GraphModule, replays: Replays) -> dict[str, list[Operation]]:
    """Before a body is rewritten: the operations of each node that may be replaced, by its name."""
    found = {}
    for node in body.graph.nodes if private.CHECKPOINT_CONTEXTS in body.meta else ():
        replaceable = spell(node) is not OPAQUE or node.target is torch.nn.functional.scaled_dot_product_attention
        if replaceable and tensors(node) and (replay := replays.of(node)):
            found[node.name] = node.meta[_KEY] = replay.operations
    return found


def honour(body: GraphModule, operations: Mapping[str, list[Operation]], replaced: Mapping[str, Iterable[str]]) -> None:
    """Afterwards. `replaced` names the nodes that each region stands for. An attention call has kept its own record."""
    if not operations:
        return
    for node in body.graph.nodes:
        own = node.meta.pop(_KEY, [])
        if is_inserted(node):
            node.meta[_KEY] = [x for name in replaced.get(node.name, ()) for x in operations.get(name, ())] or own
    original = body.meta[private.CHECKPOINT_CONTEXTS]

    def contexts() -> tuple[Any, Any]:
        forward, recomputation = original()
        if hasattr(forward, "policy_fn"):
            forward.policy_fn = _Policy(forward.policy_fn)
        return forward, recomputation

    vars(contexts).update(getattr(original, "__dict__", {}))  # such as the hash by which PyTorch caches it
    body.meta[private.CHECKPOINT_CONTEXTS] = contexts


class _Policy:
    """The user's policy is asked once about each original operation, in order, so one that counts still works."""

    def __init__(self, policy: Callable[..., Any]) -> None:
        self._policy = policy
        self._current: tuple[object, dict[Any, CheckpointPolicy]] = (None, {})

    def __call__(self, context: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        if (operations := get_current_meta().get(_KEY)) is None:
            return self._policy(context, op, *args, **kwargs)
        if self._current[0] is not operations:
            self._current = operations, self._decide(context, operations)
        decided = self._current[1]
        if (work := _work(op, args)) is None:
            return CheckpointPolicy.PREFER_RECOMPUTE
        return decided.get(work) or _strongest(decided.values() if work == "attention" else ())

    def _decide(self, context: Any, operations: list[Operation]) -> dict[Any, CheckpointPolicy]:
        """What follows a product counts with it, as it runs in that product's epilogue."""
        decided: dict[Any, CheckpointPolicy] = {}
        work, context = None, copy.copy(context)
        for op, args, kwargs, context.op_output in operations:
            if private.is_shown_to_policies(op):
                verdict, work = self._policy(context, op, *args, **kwargs), _work(op, args) or work
                if work is not None and verdict is not False and not op.is_view:
                    verdict = CheckpointPolicy.MUST_SAVE if verdict is True else verdict
                    decided[work] = _strongest([verdict, decided.get(work, verdict)])
        return decided


def _strongest(verdicts: Iterable[CheckpointPolicy]) -> CheckpointPolicy:
    return max(verdicts, key=lambda verdict: _ORDER.index(verdict.name), default=CheckpointPolicy.PREFER_RECOMPUTE)


def _work(op: Any, args: tuple[Any, ...]) -> str | None:
    """What tells a region's products apart: their depth. None for an operation that is cheap to run again."""
    name = getattr(op, "__name__", "").partition(".")[0]
    if "attention" in name:
        return "attention"
    if private.is_grouped_product(op):
        return str(private.number_hint(args[1].shape[-2]))
    if op in (torch.ops.coda.launch.default, torch.ops.coda.evaluate.default):
        program = Program.loads(args[1])
        return str(program.operands[program.a[0]].width) if program.a else None
    return str(private.number_hint(args[-1].shape[-2])) if name in ("mm", "addmm", "bmm") else None
