"""Autograd constructs: custom Functions and hooks on tensors."""

from __future__ import annotations

import builtins
import contextlib
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from pycompile.capture.interpreter.heap import Effect
from pycompile.capture.interpreter.subgraphs import free_nodes, region, size_arguments, size_inputs
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import Raised, Unbuilt
from pycompile.capture.proxies import FunctionContext
from pycompile.capture.registry import handler
from pycompile.capture.stdlib.operators import items_of
from pycompile.errors import Unsupported
from pycompile.graph import Graph, Node
from pycompile.graph.custom_function import CustomFunction
from pycompile.tracing.control_flow import ControlFlow
from pycompile.tracing.standin import StandIn

MAX_OPTIONAL_GRADIENTS = 4  # a backward that can see absent gradients is traced for each combination of them


@contextlib.contextmanager
def _region(t: Trace, grad: bool = False) -> Iterator[list[Node]]:
    with region(t, "a custom autograd Function") as nodes:
        torch.set_grad_enabled(grad)
        yield nodes
    if any(isinstance(node.target, ControlFlow) for node in nodes):
        raise Unsupported("control flow inside a custom autograd Function")


def _tensors(t: Trace, values: Any) -> list[Any]:
    values = t.realize(values)
    items = [t.realize(item) for item in (items_of(t, values) if isinstance(values, tuple) else [values])]
    if any(item is not None and type(item) is not StandIn for item in items):
        raise Unsupported("a custom autograd Function gives something other than tensors")
    return items


def _nodes(tensors: Sequence[Any]) -> list[Node | None]:
    return [None if tensor is None else tensor._node for tensor in tensors]


_APPLY = vars(torch.autograd.Function)["apply"]  # a class method, in Python or in C depending on the release
_ONCE_DIFFERENTIABLE = torch.autograd.function.once_differentiable(lambda context: None).__code__


@handler(getattr(_APPLY, "__func__", _APPLY))
def apply_function(t: Trace, cls: Any, *args: Any) -> Any:
    args = tuple(t.realize(arg) if issubclass(t.type_of(arg), torch.Tensor) else arg for arg in args)
    others = [arg for arg in args if isinstance(arg, torch.Tensor) and type(arg) is not StandIn]
    if torch.is_grad_enabled() and any(t.call(getattr, arg, "requires_grad") for arg in others):
        raise Unsupported("a custom autograd Function is given a tensor subclass that requires gradients")
    given = [arg for arg in args if type(arg) is StandIn]
    t.recorder.stand_ins |= {arg._node: arg for arg in given}
    context = FunctionContext(
        tuple(type(arg) is StandIn and arg.requires_grad and torch.is_grad_enabled() for arg in args)
    )
    forward, set_up = (t.realize(t.call(getattr, cls, name)) for name in ("forward", "setup_context"))
    with _region(t) as forward_nodes:
        if set_up is torch.autograd.Function.setup_context:
            result = t.call(forward, context, *args)
        else:
            t.call(set_up, context, args, result := t.call(forward, *args))
    if not any(context.needs_input_grad):
        t.recorder.graph.nodes += forward_nodes
        return result
    outputs = _tensors(t, result)
    constant = {id(t.realize(x)) for x in t.realize(context._non_differentiable)}
    differentiable = [
        x is not None and id(x) not in constant and (x.is_floating_point() or x.is_complex()) for x in outputs
    ]
    backward = t.realize(t.call(getattr, cls, "backward"))
    is_once = isinstance(backward, types.FunctionType) and backward.__code__ is _ONCE_DIFFERENTIABLE
    backwards = dict(_trace_backwards(t, cls, context, outputs, args, [False] if is_once else [False, True]))

    # The backward gets what it uses from the forward, which passes on whatever came from further outside.
    kept = list(
        dict.fromkeys(x for tangents, *part in backwards.values() for x in free_nodes(*part) if x not in tangents)
    )
    sizes = size_inputs(t)
    ends = [*_nodes(outputs), *kept]
    operands = list(dict.fromkeys([*_nodes(given), *free_nodes(forward_nodes, ends)]))
    if len(set(_nodes(given))) != len(given):
        raise Unsupported("a custom autograd Function is given one tensor twice")
    function = CustomFunction(
        t.realize(cls).__name__,
        Graph.of([*operands, *sizes], forward_nodes, ends),  # type: ignore[list-item]
        {case: Graph.of([*tangents, *kept, *sizes], *part) for case, (tangents, *part) in backwards.items()},
        differentiable,
        materializes=t.as_constant(context._materializes),
        is_once_differentiable=is_once,
        argument_count=len(given),
        size_count=len(sizes),
    )
    tensors = [t.recorder.stand_ins[node] for node in operands]
    results = t.recorder.call(function, [*tensors, *size_arguments(t)], {})
    return tuple(results) if isinstance(t.realize(result), tuple) else results[0]


@handler(builtins.__build_class__)
def define_function_class(t: Trace, body: Any, name: Any, *bases: Any) -> Unbuilt:
    """Defers the definition of a custom Function until something uses it.

    Libraries define some that only a rare path needs. A body of nothing but methods has no effect.
    """
    code = t.realize(body).__code__
    methods = {constant.co_name for constant in code.co_consts if isinstance(constant, types.CodeType)}
    is_inert = all(word in (*methods, "staticmethod") or word.startswith("__") for word in code.co_names)
    if [t.realize(base) for base in bases] != [torch.autograd.Function] or not is_inert:
        raise Unsupported("a class is defined", "Define it outside the compiled code.")
    return t.note_created(Unbuilt())


def _trace_backwards(
    t: Trace,
    cls: Any,
    context: FunctionContext,
    outputs: Sequence[Any],
    args: Sequence[Any],
    grad_modes: Sequence[bool],
) -> Iterator[Any]:
    """For each grad mode and pattern of absent gradients that the backward can take: its inputs, nodes and outputs.

    `create_graph` runs it with gradients on, which it may look at or turn off in places.
    """
    may_be_absent = [False] if t.as_constant(context._materializes) else [False, True]
    choices = [[True] if x is None else may_be_absent for x in outputs]
    if sum(len(choice) > 1 for choice in choices) > MAX_OPTIONAL_GRADIENTS:
        raise Unsupported("a custom autograd Function has too many optional gradients")
    fields = dict(vars(context))
    for grad, *absent in itertools.product(grad_modes, *choices):
        tangents = [
            None if missing else t.recorder.placeholder(x._meta.like(x._meta.shape))
            for x, missing in zip(outputs, absent, strict=True)
        ]
        context.__dict__ = dict(fields)
        start = len(t.recorder.graph.nodes)
        try:
            with _region(t, grad) as nodes, torch._C._DisableAutocast(), t.overrides.with_modes([]):
                gradients = _tensors(t, t.call(t.call(getattr, cls, "backward"), context, *tangents))
        except (Unsupported, Raised) as error:
            # As in eager, what fails only with gradients on makes only `create_graph` fail.
            is_refused = grad and (isinstance(error, Raised) or error.eager_raises)
            if not is_refused and (not any(absent) or t.as_constant(context._materializes)):
                raise Unsupported(f"the backward of {t.realize(cls).__name__}: {error}") from None
            del t.recorder.graph.nodes[start:]
            continue
        if len(gradients) < len(args) or any(x is not None for x in gradients[len(args) :]):
            raise Unsupported("a custom backward gives the wrong number of gradients")
        wanted = [gradient for gradient, arg in zip(gradients, args, strict=False) if type(arg) is StandIn]
        yield (grad, *absent), ([x._node for x in tangents if x is not None], nodes, _nodes(wanted))


class HookHandle:
    """What `register_hook` gives while it is traced. Code that keeps or uses it needs a graph break."""

    stands_for = torch.utils.hooks.RemovableHandle


def _after_graph(t: Trace, tensor: Any, method: Any, *args: Any) -> None:
    """Calls a method of the real tensor after the graph. It is then an output, at which autograd cuts the graph."""
    tensor = t.realize(tensor)
    if type(tensor) is not StandIn or not tensor.requires_grad:
        raise Unsupported(f"{method.__name__} on a tensor that does not require gradients")
    t.recorder.watched.add(tensor._memory)
    t.heap.effects.append(Effect(method, (tensor, *args)))


handler(torch.Tensor.retain_grad)(lambda t, tensor: _after_graph(t, tensor, torch.Tensor.retain_grad))


@handler(torch.utils.hooks.RemovableHandle.remove)
def remove_hook(t: Trace, handle: Any) -> None:
    raise Unsupported("a hook is removed")


@handler(torch.Tensor.register_hook)
def register_hook(t: Trace, tensor: Any, hook: Any) -> Any:
    _after_graph(t, tensor, torch.Tensor.register_hook, hook)
    return t.note_created(HookHandle())
