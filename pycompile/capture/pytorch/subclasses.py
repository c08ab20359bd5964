"""Torch calls on instances of tensor subclasses, once no `__torch_function__` has a say, and the making of them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pycompile.capture.guards import queries
from pycompile.capture.guards.snapshots import snapshot
from pycompile.capture.guards.sources import MISSING
from pycompile.capture.interpreter.overrides import Enabled
from pycompile.capture.interpreter.recorder import BYPASS_DISPATCH, METADATA, QUERIES, VIEW_ATTRIBUTES
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.python_types import has_own_dispatch, is_a, is_tensor_getter, name_of
from pycompile.capture.pytorch.foreach import with_factor_applied
from pycompile.capture.registry import handler
from pycompile.capture.stdlib.operators import items_of, mapping_items
from pycompile.errors import EagerByDesign, Unsupported
from pycompile.graph.wrappers import Flat, joined
from pycompile.tracing.standin import StandIn

TENSOR: Any = torch._C.TensorBase
OUTER_QUERIES = QUERIES - {"item", "__setitem__", "result_type", "is_same_size", "broadcast_shapes", "type"}
NEEDS_DATA = BYPASS_DISPATCH | {"requires_grad_", "register_hook", "retain_grad", "as_subclass"}


def _is_wrapper(t: Trace, value: object) -> bool:
    """Whether the value is a tensor with a `__torch_dispatch__` of its own."""
    cls = t.type_of(value)
    if cls is torch.Tensor or not issubclass(cls, torch.Tensor):
        return False
    t.realize(t.heap.lookup(cls, "__torch_dispatch__"))
    return has_own_dispatch(cls)


def _mapped(t: Trace, function: Callable[[Trace, object], object], value: object) -> object:
    """An argument, with the function applied to each tensor in it."""
    cls = t.type_of(value)
    if issubclass(cls, (list, tuple)) and cls is not torch.Size:
        items = [_mapped(t, function, item) for item in items_of(t, value)]
        return items if issubclass(cls, list) else tuple(items)
    if issubclass(cls, torch.Tensor):
        return function(t, value)
    if t.heap.lookup(cls, "__torch_function__") is not MISSING:
        raise Unsupported(f"a torch call is given a {cls.__name__}, whose __torch_function__ is turned off")
    return value


def _stand_in(t: Trace, value: object) -> StandIn:
    if _is_wrapper(t, value):
        raise Unsupported(f"a {t.type_of(value).__name__} is used in place of a plain tensor")
    tensor = t.realize(value)
    return tensor if type(tensor) is StandIn else t.overrides.tensor_of(tensor)


def real_data(t: Trace, value: object) -> Any:
    """Metadata as the real objects that a subclass's own code can be given. All that they hold is guarded."""
    value = t.realize(value)
    if is_a(value, (list, tuple, dict)) and type(value) is not torch.Size:
        if type(value) is dict:
            return {t.as_constant(key): real_data(t, item) for key, item in mapping_items(t, value)}
        if type(value) in (list, tuple):
            return type(value)([real_data(t, item) for item in items_of(t, value)])
    if not t.heap.is_external(value) and t.is_plain_data(value):
        return t.as_constant(value)
    try:
        if t.heap.is_external(value) and not t.heap.was_written(getattr(value, "__dict__", value)):
            t.heap.require_equal(t.heap.guard_call(snapshot, value))
        elif t.heap.is_external(value):
            raise TypeError("the compiled code has changed it")
        else:
            snapshot(value)  # which refuses what has not been guarded yet
    except (TypeError, RecursionError) as error:
        raise Unsupported(
            f"a {type(value).__name__} in the metadata of a subclass cannot be guarded: {error}"
        ) from None
    return value


def _outside_of(t: Trace, wrapper: torch.Tensor) -> torch.Tensor:
    """A tensor with a wrapper's own metadata. Reading that needs none of the guards on what is inside."""
    source = t.heap.source_of(wrapper)
    return t.inputs.outside_of(source, wrapper) if source else wrapper


def _flat(t: Trace, value: object) -> Flat:
    """Interprets `__tensor_flatten__`, which guards what it reads."""
    if not _is_wrapper(t, value):
        return Flat(None, [], [_stand_in(t, value)])
    wrapper = t.realize(value)
    cls = type(wrapper)
    if t.lookup_special(wrapper, "__tensor_flatten__") is MISSING:
        raise EagerByDesign(f"a {cls.__name__}, which has a __torch_dispatch__ and does not flatten")
    if not queries.is_dense(wrapper):
        raise EagerByDesign(f"a {cls.__name__} that is sparse, nested, meta or lazily conjugated")
    t.realize(t.call(getattr, cls, "__tensor_unflatten__"))
    t.realize(t.call(getattr, cls, "__torch_dispatch__"))
    before = t.overrides.enabled
    t.overrides.enabled = Enabled(subclasses=False, modes=False)
    try:
        names, context = items_of(t, t.call(t.call(getattr, wrapper, "__tensor_flatten__")))
        members = {name: t.call(getattr, wrapper, name) for name in t.as_constant(names)}
    finally:
        t.overrides.enabled = before
    parts = {name: _flat(t, x) for name, x in members.items() if issubclass(t.type_of(x), torch.Tensor)}
    objects = {name: real_data(t, x) for name, x in members.items() if name not in parts}
    outside = _outside_of(t, wrapper)
    return joined(cls, (tuple(outside.shape), outside.stride()), parts, objects, real_data(t, context))


def operand(t: Trace, value: object) -> torch.Tensor:
    """A tensor as a call on wrappers takes it."""
    if not _is_wrapper(t, value):
        return _stand_in(t, value)
    wrapper = t.realize(value)
    if t.wrappers.is_traced(wrapper):
        return wrapper
    return t.wrappers.put_together(wrapper, _flat(t, wrapper), _outside_of(t, wrapper).requires_grad)


def call(t: Trace, function: Any, args: Sequence[object], kwargs: dict[str, object]) -> object:
    if is_tensor_getter(function):
        return _field(t, t.realize(args[0]), function.__self__.__name__)
    found: list[bool] = []
    _mapped(t, lambda t, x: found.append(_is_wrapper(t, x)), (args, [*kwargs.values()]))
    if any(found):
        return _call_on_wrappers(t, function, *with_factor_applied(t, function, args, kwargs))
    args = [_mapped(t, _stand_in, arg) for arg in args]
    kwargs = {name: _mapped(t, _stand_in, value) for name, value in kwargs.items()}
    with t.overrides.with_modes([]):
        result = t.invoke(function, args, kwargs)
    if type(result) is tuple:
        return tuple(map(t.overrides.instance_or_same, result))
    return t.overrides.instance_or_same(result)


def _call_on_wrappers(t: Trace, function: Any, args: Sequence[object], kwargs: dict[str, object]) -> object:
    name = getattr(function, "__name__", "")
    if name in OUTER_QUERIES and len(args) > 0 and _is_wrapper(t, args[0]):
        outside = _outside_of(t, t.realize(args[0]))
        return t.call_native(function, outside, *t.as_constant(tuple(args[1:])), **t.as_constant(kwargs))
    if name in NEEDS_DATA or not t.recorder.may_record(function):
        raise Unsupported(f"{name_of(function)} cannot be traced on a tensor subclass")
    operands: dict[int, torch.Tensor] = {}

    def once(t: Trace, value: object) -> torch.Tensor:
        key = id(t.realize(value))
        return operands[key] if key in operands else operands.setdefault(key, operand(t, value))

    def argument(value: object) -> object:
        if type(value) is list or type(value) is tuple:
            return type(value)(map(argument, value))
        if is_a(value, torch.Tensor):
            return value
        if (converted := t.recorder.arguments({"value": t.realize(value)})) is None:
            raise Unsupported(f"{name_of(function)} is given a {t.type_of(value).__name__}")
        return converted["value"]

    args = [argument(_mapped(t, once, arg)) for arg in args]
    kwargs = {key: argument(_mapped(t, once, value)) for key, value in kwargs.items()}
    return t.overrides.instance_or_same(t.wrappers.call(function, args, kwargs))


def _field(t: Trace, tensor: Any, name: str) -> object:
    if type(tensor) is StandIn:
        return t.grads.read(tensor) if name == "grad" else t.recorder.attribute(tensor, name)
    if t.heap.is_external(tensor) and name in ("grad", "is_leaf") and not t.recorder.writes:
        return t.heap.guard_call(queries.tensor_field, tensor, name)
    if name not in METADATA and name not in VIEW_ATTRIBUTES:
        raise Unsupported(f"the attribute {name} of a {type(tensor).__name__}")
    if not _is_wrapper(t, tensor):
        return t.overrides.instance_or_same(t.recorder.attribute(_stand_in(t, tensor), name))
    if name in METADATA:
        return getattr(_outside_of(t, tensor), name)
    return _call_on_wrappers(t, getattr, (tensor, name), {})


def _instance(t: Trace, cls: Any, data: object, view: object) -> object:
    """A new tensor of this class that shares the data's memory, as `view` has it."""
    cls = t.realize(cls)
    if not is_a(cls, type) or not issubclass(cls, torch.Tensor) or has_own_dispatch(cls):
        raise Unsupported("a tensor is given a class that has a __torch_dispatch__, or that is no tensor's")
    if t.heap.lookup(cls, "__del__") is not MISSING:
        raise Unsupported(f"{cls.__name__} has a finalizer")
    tensor = t.recorder.call(view, [_stand_in(t, data)], {}, must=True)
    if cls is torch.Tensor:
        return tensor
    return t.overrides.attach(TENSOR._make_subclass(cls, torch.empty(0, device="cpu")), tensor)


handler(TENSOR.as_subclass)(lambda t, data, cls: _instance(t, cls, data, torch.ops.aten.alias.default))


@handler(TENSOR._make_subclass)
def make_subclass(t: Trace, cls: object, data: object, require_grad: object = False) -> object:
    if t.as_constant(require_grad):
        raise Unsupported("a new leaf of the autograd graph is made")
    return _instance(t, cls, data, TENSOR.detach)


@handler(TENSOR.__new__)
def construct(t: Trace, cls: object, data: object) -> object:
    """`Subclass(tensor)`. With sizes or lists, the constructor is left to Python."""
    if not issubclass(t.type_of(data), torch.Tensor):
        raise Unsupported("a tensor is made by calling its class", "Use torch.tensor or torch.empty.")
    return _instance(t, cls, data, torch.ops.aten.alias.default)


@handler(TENSOR._make_wrapper_subclass)
def make_wrapper(t: Trace, cls: object, /, *args: object, **kwargs: object) -> object:
    """The real wrapper, which has no data anyway. Its constructor goes on to give it the inner tensors."""
    cls = t.realize(cls)
    given = t.recorder.arguments({"": tuple(args), **kwargs})
    if given is None or given.get("requires_grad") or t.heap.lookup(cls, "__del__") is not MISSING:
        raise Unsupported("a wrapper subclass is made that requires gradients, or that has a finalizer")
    positional = given.pop("")
    wrapper = t.note_created(t.call_native(TENSOR._make_wrapper_subclass, cls, *positional, **given))
    if wrapper.requires_grad:
        raise Unsupported("a new leaf of the autograd graph is made")
    return wrapper


@handler(TENSOR.storage_offset)
def storage_offset(t: Trace, tensor: object) -> object:
    """Constructors of wrappers ask for it. A stand-in counts from the start of the input that it views."""
    tensor = _stand_in(t, tensor)
    memory = tensor._memory
    if not memory.is_input:
        return tensor.storage_offset()
    if tensor.dtype != memory.layout.dtype:
        raise Unsupported("the storage offset of a view of an input that has another dtype")
    return t.call(operator.add, t.heap.guard_call(TENSOR.storage_offset, memory.base), tensor.storage_offset())
