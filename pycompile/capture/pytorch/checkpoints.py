"""`torch.utils.checkpoint`, inside compiled code and around it. Eager runs its function again during the backward."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils.checkpoint

from pycompile.capture.guards.sources import SourceKind
from pycompile.capture.interpreter.heap import Effect
from pycompile.capture.interpreter.recorder import TrackedCall
from pycompile.capture.interpreter.subgraphs import reaches, tensor_writes
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import LazyValue
from pycompile.capture.python_types import is_scalar
from pycompile.capture.registry import handler
from pycompile.capture.stdlib.operators import items_of
from pycompile.errors import Unsupported
from pycompile.graph import Modes, Node, Provenance, map_nodes
from pycompile.graph.checkpoint import CheckpointCall
from pycompile.graph.custom_function import CustomFunction
from pycompile.graph.ir import hashable
from pycompile.tracing.saved_tensors import allow_early_stop, following, saves_tensors
from pycompile.tracing.standin import StandIn
from pycompile.tracing.tracer import node_of

REMEDY = "Move them out of the function, as the backward makes them a second time."


@handler(torch.utils.checkpoint.checkpoint)
def checkpoint(t: Trace, function: Any, /, *args: Any, use_reentrant: Any = None, **kwargs: Any) -> Any:
    """Traces the function into the graph, and notes which calls are its own, for `outline_checkpoints`."""
    t.recorder.transforms.refuse("checkpoint")
    for option in ("preserve_rng_state", "determinism_check", "debug", "early_stop"):
        kwargs.pop(option, None)
    is_reentrant = t.as_constant(use_reentrant)
    if "context_fn" in kwargs or is_reentrant is None or (is_reentrant and kwargs):
        raise Unsupported("checkpoint with context_fn, without use_reentrant, or with keywords that it refuses")
    needs_grad = (
        t.call(getattr, arg, "requires_grad", False) for arg in args if issubclass(t.type_of(arg), torch.Tensor)
    )
    if is_reentrant and not any(needs_grad):
        raise Unsupported("a reentrant checkpoint none of whose inputs requires gradients")
    if not torch.is_grad_enabled():
        return t.call(function, *args, **kwargs)

    def run() -> Any:
        modes = Modes.current()
        wrote = tensor_writes(t)
        tracked = len(t.recorder.tracked)
        effects = len(t.heap.effects)
        t.heap.local_writes.append([])
        start = len(t.recorder.graph.nodes)
        try:
            result = t.call(function, *args, **kwargs)
        finally:
            written = t.heap.local_writes.pop()
        older = [function, args, kwargs, *[effect.args for effect in t.heap.effects[:effects]]]
        runs_twice = is_reentrant or len(t.recorder.tracked) > tracked
        if runs_twice and (wrote() or not _cancel_out(t, effects) or reaches(t, older, written)):
            raise Unsupported("a checkpointed function has side effects", REMEDY)
        if len(t.recorder.tracked) > tracked:
            call = CheckpointCall(_tensor_nodes(args), Provenance(t.stack.origin(), t.stack.break_step), modes)
            for node in t.recorder.graph.nodes[start:]:
                t.recorder.checkpoints.setdefault(node, []).append(call)
        return result

    return _reentrant(t, run) if is_reentrant else run()


def _tensor_nodes(values: Sequence[object]) -> list[Node]:
    """The nodes of the tensors among the values. One that nothing has looked at has none, and stays unguarded."""
    traced = [value.traced if type(value) is LazyValue else value for value in values]
    return [value._node for value in traced if type(value) is StandIn and value._node]


def _cancel_out(t: Trace, start: int) -> bool:
    """Whether the side effects from this one on only set attributes or entries, and put their old values back."""
    entries: dict[tuple[int, str], tuple[Any, Any]] = {}
    for function, args in t.heap.effects[start:]:
        if function is not dict.__setitem__ or type(args[1]) is not str:
            return False
        entries[id(args[0]), args[1]] = args[0], args[2]
    for (_, key), (mapping, new) in entries.items():
        earlier = [effect for effect in t.heap.effects[:start] if effect.args and effect.args[0] is mapping]
        if any(effect.function is not dict.__setitem__ for effect in earlier):
            return False
        values = [args[2] for _, args in earlier if type(args[1]) is str and args[1] == key]
        old = values[-1] if values else t.heap.fetch(SourceKind.ENTRY, mapping, operand=key)
        if old is not new and t.realize(old) is not t.realize(new):
            return False
    return True


def _reentrant(t: Trace, run: Callable[[], Any]) -> Any:
    """Traces a reentrant checkpoint, if its passes with and without gradients compute the same results.

    Eager takes the values from the pass without, and gives a history to each tensor that is returned bare.
    """
    known = len(t.scope.data_symbols)
    start, effects = len(t.recorder.graph.nodes), len(t.heap.effects)
    with torch.no_grad():
        untracked_items = _items(t, run())
    untracked = _dataflow(t.recorder.graph.nodes[start:], untracked_items)
    del t.recorder.graph.nodes[start:], t.heap.effects[effects:]  # these cancel out, and may hold its tensors
    result = run()
    items = _items(t, result)
    if len(t.scope.data_symbols) > known or untracked != _dataflow(t.recorder.graph.nodes[start:], items):
        raise Unsupported("what a reentrant checkpoint's function computes depends on the grad mode, or on data")
    computed = set(t.recorder.graph.nodes[start:])
    if any(type(x) is StandIn and node_of(x) not in computed for x in items):
        raise Unsupported("a reentrant checkpoint returns a tensor that it has not computed")  # eager gives a view
    if any(type(x) is StandIn and (x.is_floating_point() or x.is_complex()) and not x.requires_grad for x in items):
        raise Unsupported("a reentrant checkpoint returns a tensor without gradients")
    return result


def _items(t: Trace, result: Any) -> list[Any]:
    items = [t.realize(item) for item in (items_of(t, t.realize(result)) if t.type_of(result) is tuple else [result])]
    if not all(type(item) is StandIn or is_scalar(item) for item in items):
        raise Unsupported("a reentrant checkpoint returns a container")
    return items


def _dataflow(nodes: Sequence[Node], results: Sequence[object]) -> object:
    """The calls with their operands, and the results, in a form that is equal for two traces of one computation."""
    calls: list[object] = []
    names: dict[Node, object] = {}  # what comes from outside stands for itself

    def named(value: Any) -> Any:
        return map_nodes(lambda node: names.get(node, node), value)

    def add(node: Node) -> None:
        args = named(node.args)
        if isinstance(node.target, CustomFunction):  # which is not a node where it needs no gradients
            forward = node.target.forward
            names.update(zip(forward.inputs, args, strict=True))
            for inner in forward.nodes:
                add(inner)
            names[node] = named(list(forward.outputs))
        elif node.target is operator.getitem and isinstance(args[0], list):
            names[node] = args[0][args[1]]
        else:
            names[node] = f"%{len(calls)}"
            calls.append((node.target, hashable((args, named(node.kwargs)))))

    for node in nodes:
        add(node)
    return calls, hashable(named([node_of(result) for result in results]))


def place_early_stop(t: Trace, breaks_in_block: bool) -> None:
    """Has a checkpoint around this code repeat the side effects that precede the last call that saves a tensor.

    An exception there would run the exits of the `with` and `try` blocks around that call, so then all are repeated.
    Blocks that a graph break leaves open have no exits here, and must not be entered.
    """
    if t.recorder.tracked:
        last = next(filter(_saves, reversed(t.recorder.tracked)), None) if t.heap.effects else None
        if last is None or breaks_in_block:
            count = 0
        elif last.is_in_block:
            count = len(t.heap.effects)
        else:
            count = last.effect_count
        t.heap.effects.insert(count, Effect(allow_early_stop, ()))


def _saves(call: TrackedCall) -> bool:
    pending = list(call.histories)
    seen = set()
    while pending:
        function = pending.pop()
        if function not in seen and function._sequence_nr() >= call.first_sequence_number:
            if saves_tensors(function):
                return True
            seen.add(function)
            pending += following(function)
    return False
