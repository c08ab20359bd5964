"""Traces a part of the program into a graph of its own."""

from __future__ import annotations

import contextlib
import gc
import types
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.python_types import is_a
from pycompile.errors import Unsupported
from pycompile.graph import Graph, Modes, Node, TensorMeta, leaves, leaves_of
from pycompile.graph.gradients import Gradients
from pycompile.graph.wrappers import Unwrap, Wrap, flatten
from pycompile.prims.core import DTYPES
from pycompile.symbolic.node import to_torch
from pycompile.symbolic.scope import depends_on_data
from pycompile.tracing.control_flow import ControlFlow
from pycompile.tracing.standin import StandIn
from pycompile.tracing.triton_launch import TracedLaunch

MOVABLE = DTYPES | {torch.complex64, torch.complex128}  # by kernels
FUNCTION_PARTS = ("__closure__", "__defaults__", "__kwdefaults__", "__dict__")


def tensor_writes(t: Trace) -> Callable[[], bool]:
    """Gives a test of whether a tensor that exists now has been written to since."""
    start = len(t.recorder.graph.nodes)
    writes = dict(t.recorder.writes)

    def happened() -> bool:
        older = [t.recorder.stand_ins.get(node) for node in free_nodes(t.recorder.graph.nodes[start:], ())]
        memories = [x._memory for tensor in older for x in leaves_of(StandIn, flatten(tensor).tensors)]
        return any(t.recorder.writes.get(x) != writes.get(x) for x in memories)

    return happened


def restrides_older(t: Trace, start: int) -> bool:
    """Whether a call from this position on has changed the shape or strides of an older tensor, as `t_` does."""
    stand_ins = t.recorder.stand_ins
    older = free_nodes(t.recorder.graph.nodes[start:], ())
    return any(node in stand_ins and stand_ins[node]._node is not node for node in older)


@contextlib.contextmanager
def region(t: Trace, what: str) -> Iterator[list[Node]]:
    """Moves the nodes that are recorded inside the block to the list that it yields. A side effect is a break."""
    t.recorder.transforms.refuse(what)
    nodes: list[Node] = []
    start = len(t.recorder.graph.nodes)
    effects = len(t.heap.effects)
    wrote = tensor_writes(t)
    switched = t.recorder.switches.changed
    with Modes.restored():
        yield nodes
    has_changed_tensors = wrote() or restrides_older(t, start)
    if len(t.heap.effects) != effects or has_changed_tensors or t.recorder.switches.changed != switched:
        raise Unsupported(f"{what} has side effects")
    nodes += t.recorder.graph.nodes[start:]
    del t.recorder.graph.nodes[start:]


def reaches(t: Trace, roots: list[Any], targets: Sequence[Any]) -> bool:
    """Whether one of these objects that the trace made is in reach of the roots."""
    wanted, seen = set(map(id, targets)), set()
    pending: list[Any] = [*roots] if wanted else []
    while pending:
        value = pending.pop()
        if id(value) in wanted:
            return True
        is_ours = type(value).__module__.startswith("pycompile.")
        if id(value) in seen or is_ours or t.heap.source_of(value) or is_a(value, (type, types.ModuleType)):
            continue
        seen.add(id(value))
        is_function = type(value) is types.FunctionType  # whose globals are external, yet may have no source
        pending += [getattr(value, x) for x in FUNCTION_PARTS] if is_function else gc.get_referents(value)
    return False


def is_in_reach(t: Trace, objects: Sequence[object]) -> bool:
    """Whether the running frames can get at one of these objects that the trace made, also through an external one."""
    stored = [effect.args for effect in t.heap.effects], t.context_changes, t.cached_calls, t.handled
    return reaches(t, [*stored, *[(x.slots, x.stack) for x in t.stack.frames]], objects)


def ambient_state(t: Trace) -> object:
    """What code that may not run must leave as it is, beside tensors and the objects that the trace made."""
    recorder = t.recorder
    modes = Modes.current(), recorder.switches.changed, recorder.autocast_depth, id(t.handled)
    tokens = [token for changes in t.context_changes.values() for token, _ in changes]
    return len(t.heap.effects), modes, tokens, [*map(id, t.grads.written.values())]


def free_nodes(nodes: Sequence[Node], outputs: Sequence[Node | None]) -> list[Node]:
    """The nodes outside `nodes` that they use, or that are among the outputs."""
    used = dict.fromkeys([*[operand for node in nodes for operand in node.operands], *filter(None, outputs)])
    inside = set(nodes)
    return [node for node in used if node not in inside]


def size_inputs(t: Trace) -> list[Node]:
    """The inputs by which a subgraph learns the graph's symbols."""
    return [Node(None, (), {}, symbol.expr) for symbol in (*t.inputs.symbols, *t.loops.indices)]


def size_arguments(t: Trace) -> list[int | torch.SymInt]:
    """What a call passes for `size_inputs`."""
    return [to_torch(symbol.expr) for symbol in (*t.inputs.symbols, *t.loops.indices)]


def can_nest(t: Trace, body: Graph, recorded: Collection[Node]) -> bool:
    """Whether a body, made of these calls, can be a nested plan, as far as their arguments and results tell."""
    nodes = (*body.inputs, *body.nodes)
    if any(node in t.recorder.checkpoints for node in recorded):
        return False
    if any(isinstance(x.target, (ControlFlow, Gradients, TracedLaunch, Wrap, Unwrap)) for x in nodes):
        return False
    values = [*leaves([(x.args, x.kwargs, x.meta) for x in nodes])]
    metas = [x for x in values if isinstance(x, TensorMeta)]
    sizes = [*[getattr(x, "bits", x) for x in values], *[size for x in metas for size in x.shape]]
    return not any(map(depends_on_data, sizes)) and all(x.dtype in MOVABLE and 0 not in x.shape for x in metas)
