"""What lets the step of one of torch's optimizers be a single graph that is never compiled again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from pycompile.capture.guards import queries
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import LazyValue
from pycompile.capture.registry import TailCall, named_handler
from pycompile.errors import Unsupported
from pycompile.tracing.standin import StandIn


@named_handler("torch._dynamo.decorators", "graph_break")
def graph_break(t: Trace, *args: Any, **kwargs: Any) -> None:
    """torch's own `graph_break`. It is ignored in optimizers, which ask for breaks around their step."""
    if t.stack.frames[-1].function.__globals__.get("__name__") != "torch.optim.optimizer":
        raise Unsupported("graph_break() is called", "Remove the call.")


@named_handler("torch.optim.optimizer", "_get_value")
def step_count(t: Trace, value: Any) -> Any:
    """An optimizer's step count, as a float64 tensor. Eager computes its bias corrections in Python floats."""
    return TailCall(torch.Tensor.double, (value,)) if type(t.realize(value)) is StandIn else value


@named_handler("torch.optim.optimizer", "_stack_if_compiling")
def keep_apart(t: Trace, values: object) -> object:
    """Leaves the parameters' step sizes in a list, as eager does."""
    return values


@named_handler("pycompile.runtime.frozen", "_after_step")
def after_step(t: Trace, *args: object) -> None:
    """The hook that tells `freezing` of a step. A graph reports its own writes, but those at a break ran in eager."""
    if t.follows_a_break:
        raise Unsupported("an optimizer's step has a graph break, and `freezing` must be told of its writes")


def gather_group(inline: Callable[..., Any], t: Trace, optimizer: Any, group: Any, *lists: Any) -> Any:
    """Interprets an optimizer's `_init_group`. Its first state is created for real, unless the trace could tell."""
    optimizer, group = t.realize(optimizer), t.realize(group)
    if t.heap.is_external(optimizer) and t.heap.is_external(group):
        fields = t.heap.instance_dict(optimizer)
        state = t.heap.entry(fields, "state")
        is_unseen = type(state) is LazyValue and state.value is fields["state"] and not t.heap.is_external(state.value)
        is_torchs = type(optimizer)._init_group.__module__.startswith("torch.optim.") and "_init_group" not in fields
        if is_unseen and is_torchs and not any(map(t.heap.was_written, optimizer.param_groups)):
            assigned = {id(t.heap.real(x)): gradient is not None for x, gradient in t.grads.written.values()}
            has_grads = tuple(assigned.get(id(x)) for each in optimizer.param_groups for x in each["params"])
            t.call_native(t.heap.once, queries.create_optimizer_state, [optimizer], len(lists), has_grads)
        if type(rate := t.heap.entry(group, "lr")) is LazyValue and t.inputs.dynamism.setting is not False:
            t.inputs.derived.add(rate.source)  # a schedule will change it
    return inline(t, args=(optimizer, group, *lists), kwargs={})
