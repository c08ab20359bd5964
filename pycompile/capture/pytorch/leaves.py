"""A tensor's place in autograd: `requires_grad`, `.grad`, and `zero_grad`."""

from __future__ import annotations

import operator

import torch

from pycompile.capture.guards.sources import MISSING, SourceKind
from pycompile.capture.interpreter.heap import Effect
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.registry import handler
from pycompile.capture.replay import set_tensor_field
from pycompile.capture.stdlib.operators import items_of
from pycompile.errors import Unsupported
from pycompile.symbolic.scope import same_shape
from pycompile.tracing.control_flow import ControlFlow
from pycompile.tracing.standin import StandIn


def plain_tensor(t: Trace, value: object) -> StandIn:
    """The stand-in for a tensor that autograd itself follows."""
    tensor = t.realize(value)
    if type(tensor) is not StandIn or tensor._node is None:
        raise Unsupported(f"autograd is given a {t.type_of(value).__name__} that a graph cannot hold")
    return tensor


def input_field(t: Trace, tensor: StandIn, name: str) -> object:
    """A guarded attribute of the real tensor behind an input."""
    return t.realize(t.heap.fetch(SourceKind.ATTRIBUTE, tensor, operand=name))


def require_one_history(t: Trace) -> None:
    """Refuses where autograd's nodes would not all be those of one trace."""
    if t.recorder.transforms.are_active or t.inputs.in_inference_mode:
        raise Unsupported("autograd is used inside a torch.func transform or inference mode")
    if t.wrappers.have_gradients:
        raise Unsupported("autograd is used after a call on a tensor subclass that has a __torch_dispatch__")
    if any(isinstance(node.target, ControlFlow) for node in t.recorder.graph.nodes):
        raise Unsupported("autograd is used after torch.cond or while_loop, which end a segment of the graph")


def is_like(gradient: StandIn, tensor: StandIn) -> bool:
    ours, theirs = gradient._meta, tensor._meta
    return (ours.dtype, ours.device) == (theirs.dtype, theirs.device) and same_shape(ours.shape, theirs.shape)


@handler(torch.Tensor.requires_grad_)
def set_flag(t: Trace, value: object, requires_grad: object = True) -> object:
    t.recorder.transforms.refuse("requires_grad_")
    flag = t.as_constant(requires_grad)
    if t.realize(t.call(getattr, value, "requires_grad")) is flag:
        return value
    tensor = plain_tensor(t, value)
    require_one_history(t)
    can_have_gradients = tensor.is_floating_point() or tensor.is_complex()
    if type(flag) is not bool or not can_have_gradients or not t.realize(t.call(getattr, tensor, "is_leaf")):
        raise Unsupported("requires_grad cannot be changed for this tensor").as_eager_error()
    t.grads.note_change()
    if not t.inputs.source_of(tensor):
        t.recorder.set_requires_grad(tensor, flag)
    elif t.realize(t.heap.guard_call(torch.Tensor.is_inference, tensor)) or not (flag or _has_own_flag(t, tensor)):
        raise Unsupported("requires_grad is changed for an inference tensor or a view")
    else:
        t.inputs.set_requires_grad(tensor, flag)
        t.heap.effects.append(Effect(torch.Tensor.requires_grad_, (tensor, flag)))
    return tensor


@handler(torch.autograd.Variable)
def make_variable(t: Trace, data: object, requires_grad: object = False) -> object:
    """The old spelling of a new leaf."""
    return set_flag(t, t.call(torch.Tensor.detach, plain_tensor(t, data)), requires_grad)


def _has_own_flag(t: Trace, tensor: StandIn) -> bool:
    """A view requires gradients whenever its base does."""
    base = input_field(t, tensor, "_base")
    return base is None or not t.realize(t.call(getattr, base, "requires_grad"))


def _assign_flag(t: Trace, tensor: StandIn, value: object) -> None:
    if value is MISSING or not t.realize(t.call(getattr, tensor, "is_leaf")):
        raise Unsupported("requires_grad cannot be changed for this tensor").as_eager_error()
    set_flag(t, tensor, value)


def _assign_grad(t: Trace, tensor: StandIn, value: object) -> None:
    gradient = None if value is None or value is MISSING else plain_tensor(t, value)
    if gradient is not None and (gradient is tensor or not is_like(gradient, tensor)):
        raise Unsupported("a gradient is assigned that does not fit its tensor").as_eager_error()
    if gradient is not None and t.inputs.source_of(tensor) and input_field(t, tensor, "grad_dtype") != tensor.dtype:
        raise Unsupported("a tensor has a grad_dtype of its own")
    t.grads.write(tensor, gradient)


def _assign_data(t: Trace, tensor: StandIn, value: object) -> None:
    """Admits the assignment that ends `x.data -= y`, which changes nothing."""
    if not (type(value) is StandIn and value._memory is tensor._memory and value._meta == tensor._meta):
        raise Unsupported("a tensor's `.data` is replaced", "Write to it in place, as with `.data.copy_(...)`.")


SETTERS = {"requires_grad": _assign_flag, "grad": _assign_grad, "data": _assign_data}


@handler(set_tensor_field)
def assign(t: Trace, tensor: object, name: str, value: object) -> None:
    if name not in SETTERS or t.lookup_special(tensor, name) is not vars(torch._C.TensorBase)[name]:
        raise Unsupported(f"setting the attribute {name} of a tensor")
    SETTERS[name](t, plain_tensor(t, tensor), t.realize(value))


def _zero_grads(t: Trace, parameters: list[object], set_to_none: object) -> None:
    """Unlike torch's own loop, this drops a gradient unseen, so the first step is the same program as the others."""
    for parameter in parameters:
        if t.call(bool, set_to_none):
            t.call(setattr, parameter, "grad", None)
        elif (gradient := t.realize(t.call(getattr, parameter, "grad"))) is not None:
            if plain_tensor(t, gradient).requires_grad:
                raise Unsupported("a gradient that has a history is zeroed", "Use set_to_none=True.")
            t.call(torch.Tensor.zero_, gradient)


@handler(torch.optim.Optimizer.zero_grad)
def zero_optimizer(t: Trace, optimizer: object, set_to_none: object = True) -> None:
    for group in items_of(t, t.call(getattr, optimizer, "param_groups")):
        _zero_grads(t, items_of(t, t.call(operator.getitem, group, "params")), set_to_none)


@handler(torch.nn.Module.zero_grad)
def zero_module(t: Trace, module: object, set_to_none: object = True) -> None:
    if t.call(bool, t.call(getattr, module, "_is_replica", False)):
        raise Unsupported("a replica of DataParallel has no gradients to zero")
    _zero_grads(t, items_of(t, t.call(t.call(getattr, module, "parameters"))), set_to_none)
