"""Where autograd could tell an instance of a subclass from the plain tensor that the graph has in its place.

One of the two is a view of the other, so they have neither a node nor a flag in common.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.python_types import has_own_dispatch
from pycompile.errors import Unsupported
from pycompile.tracing.saved_tensors import history_of
from pycompile.tracing.standin import StandIn

OF_ONE_OBJECT = frozenset({"requires_grad_", "register_hook", "retain_grad"})


def refuse_own_state(t: Trace, function: object, args: Sequence[object], kwargs: dict[str, object]) -> None:
    """Refuses a method that changes what autograd keeps for the instance itself."""
    name = getattr(function, "__name__", "")
    if name not in OF_ONE_OBJECT or not args:
        return
    instance = t.realize(args[0])
    if type(instance) is StandIn or not isinstance(instance, torch.Tensor) or has_own_dispatch(type(instance)):
        return
    if name == "requires_grad_":
        flag = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
        if t.as_constant(flag) is t.overrides.tensor_of(instance).requires_grad:
            return
    raise Unsupported(f"{name} is called on a {type(instance).__name__}", "Call it outside the compiled code.")


def refuse_later_uses(t: Trace, results: Sequence[torch.Tensor]) -> None:
    """A hook on a rebuilt or written instance sees the gradients of its uses only if those are in a later graph."""
    written = [x for x in t.inputs.tensors() if x._memory.writes]
    plain = [x for x in (*map(t.overrides.tensor_of, results), *written) if t.overrides.instance_or_same(x) is not x]
    tracked = [(t.overrides.instance_or_same(x), x) for x in plain if x.grad_fn is not None]
    if not tracked:
        return
    graph, stand_ins = t.recorder.graph, t.recorder.stand_ins
    ends = [*[stand_ins[node] for node in graph.output_nodes if node in stand_ins], *t.inputs.tensors()]
    edges = {edge for node in history_of(ends) for edge in node.next_functions}
    used = {x._node: instance for instance, x in tracked if (x.grad_fn, x.output_nr) in edges}
    for node in graph.nodes if used else ():
        for instance in (used[operand] for operand in node.operands if operand in used):
            t.stack.break_step = node.provenance.break_step
            cause = f"a {type(instance).__name__} with a gradient is both a result and used further"
            raise Unsupported(cause, "Return it detached, or as a plain tensor.").at(node.provenance)
