"""Python's object model: attributes, descriptors, `super`, instances and classes."""

from __future__ import annotations

import abc
import collections
import functools
import operator
import types
from typing import Any

import torch

from pycompile.capture import polyfills
from pycompile.capture.bytecode import intrinsics
from pycompile.capture.guards import queries
from pycompile.capture.guards.sources import MISSING
from pycompile.capture.interpreter import purity
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import LazyValue, Raised
from pycompile.capture.python_types import (
    C_FIELDS,
    IMMUTABLE_TYPE_FLAG,
    is_a,
    is_library,
    is_numpy_call,
    is_scalar,
    is_tensor_getter,
)
from pycompile.capture.registry import TailCall, handler
from pycompile.capture.replay import set_tensor_field
from pycompile.errors import Unsupported
from pycompile.tracing.standin import StandIn

FUNCTIONS = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType, functools._lru_cache_wrapper)
# Modules whose types in C look attributes up as `object` does, apart from those in `OWN_LOOKUP`.
ORDINARY_MODULES = ("builtins", "collections", "functools", "itertools", "types", "_contextvars", "operator")
NAMESPACES = (types.ModuleType, torch._ops.OpOverloadPacket)
OWN_LOOKUP = (types.MethodType, types.GenericAlias, types.UnionType)
READ_BY_GUARDS = (torch.cuda._CudaDeviceProperties,)  # their attributes are properties in C, which have no effects
NOT_GENERIC = (*NAMESPACES, *READ_BY_GUARDS)
# The classes in C whose instances capture can create, and rebuild afterwards.
CREATABLE = (
    object,
    dict,
    list,
    set,
    types.SimpleNamespace,
    collections.OrderedDict,
    collections.deque,
    collections.defaultdict,
)


def _no_attribute(t: Trace, value: Any, name: str) -> Raised:
    if is_a(value, (type, types.ModuleType)):
        owner = f"{'type object' if is_a(value, type) else 'module'} '{value.__name__}'"
    else:
        owner = f"'{t.type_of(value).__name__}' object"
    return Raised(AttributeError(f"{owner} has no attribute '{name}'", name=name))


def bind(t: Trace, attribute: Any, instance: Any, owner: type) -> Any:
    """The descriptor protocol. `instance` is `MISSING` for a lookup on the class."""
    kind = t.type_of(attribute)
    if (kind is types.FunctionType or kind is types.MethodDescriptorType) and instance is not MISSING:  # the commonest
        return types.MethodType(t.realize(attribute), instance)
    if t.heap.lookup(kind, "__get__") is MISSING:
        return attribute
    attribute = t.realize(attribute)
    if kind is staticmethod:
        return t.heap.field(attribute, "__func__")
    if kind in (classmethod, types.ClassMethodDescriptorType):
        return types.MethodType(
            t.realize(t.heap.field(attribute, "__func__")) if kind is classmethod else attribute, owner
        )
    if instance is MISSING and kind in (*FUNCTIONS, *C_FIELDS, property, polyfills.TUPLE_FIELD):
        return attribute
    is_of_field = kind is types.WrapperDescriptorType and type(instance) is types.GetSetDescriptorType
    if is_of_field and is_tensor_getter(getter := attribute.__get__(instance)):
        return getter
    if kind in FUNCTIONS:
        return types.MethodType(attribute, instance)
    if kind is types.GetSetDescriptorType and attribute.__objclass__ is torch._C.TensorBase:
        return t.call(attribute.__get__, instance)
    if kind in C_FIELDS and is_numpy_call(attribute):
        return t.call(attribute, instance)
    if kind in C_FIELDS:
        return read_field(t, instance, attribute.__name__)
    if kind is polyfills.TUPLE_FIELD:
        t.heap.guard_identity(attribute)
        return tuple.__getitem__(t.heap.contents(instance), attribute.__reduce__()[1][0])
    if t.lookup_special(attribute, "__get__") is property.__get__:
        return attribute if instance is MISSING else t.call(t.heap.field(attribute, "fget"), instance)
    return t.call(t.lookup_special(attribute, "__get__"), attribute, None if instance is MISSING else instance, owner)


def read_field(t: Trace, instance: Any, name: str) -> Any:
    """An attribute that a descriptor in C provides."""
    if name == "__class__":
        return t.type_of(instance)
    if type(instance) is StandIn:
        return t.recorder.attribute(instance, name)
    if name == "__dict__" and not is_a(instance, type):
        return t.heap.instance_dict(instance)
    if type(instance) is torch.SymInt:
        instance = int(instance)
    elif is_a(instance, type):
        t.heap.track_external(instance)
    if type(instance) is not t.type_of(instance):
        raise Unsupported(f"the attribute {name} of a {t.type_of(instance).__name__}")
    if (value := t.heap.field(instance, name)) is MISSING:
        raise _no_attribute(t, instance, name)
    return value


def _is_data_descriptor(t: Trace, attribute: Any) -> bool:
    if (kind := t.type_of(attribute)) is types.FunctionType:
        return False
    return t.heap.lookup(kind, "__set__") is not MISSING or t.heap.lookup(kind, "__delete__") is not MISSING


def _instance_dict(t: Trace, value: Any, cls: type) -> dict[str, Any] | None:
    if not cls.__dictoffset__ or (type(value) is not cls and not t.heap.source_of(value)):
        return None
    return t.heap.instance_dict(value)


def _generic(t: Trace, value: Any, name: str) -> Any:
    """`object.__getattribute__` and `type.__getattribute__`, giving `MISSING` in place of an error."""
    cls = t.type_of(value)
    inherited = t.heap.lookup(cls, name)
    if inherited is not MISSING and (type(value) is StandIn or _is_data_descriptor(t, inherited)):
        return bind(t, inherited, value, cls)
    if issubclass(type(value), type):
        if (own := t.heap.lookup(value, name)) is not MISSING:
            return bind(t, own, MISSING, value)
    elif (fields := _instance_dict(t, value, cls)) is not None and (own := t.heap.entry(fields, name)) is not MISSING:
        return own
    return inherited if inherited is MISSING else bind(t, inherited, value, cls)


def _lazily(t: Trace, value: Any, name: str) -> Any:
    """An attribute of a module or an operator packet.

    A `__getattr__` that only loads things lazily really runs. Any other is interpreted.
    """
    if (id(value), name) in t.loaded_attributes and (found := _generic(t, value, name)) is not MISSING:
        return found
    hook = vars(value).get("__getattr__")
    if type(hook) is types.FunctionType and not (is_library(hook) or purity.may_import(hook)):
        found = _generic(t, t.heap.track_external(value), name)
        return t.call(_generic(t, value, "__getattr__"), name) if found is MISSING else found
    t.heap.once(queries.load_lazy_attribute, [t.heap.track_external(value)], name)
    t.loaded_attributes.add((id(value), name))
    found = _generic(t, value, name)
    is_computed = found is MISSING and ("__getattr__" in vars(value) or hasattr(type(value), "__getattr__"))
    return t.heap.guard_call(queries.attribute_or_missing, value, name) if is_computed else found


def _of_super(t: Trace, proxy: Any, name: str) -> Any:
    start, instance, owner = (
        t.realize(t.heap.field(proxy, field)) for field in ("__thisclass__", "__self__", "__self_class__")
    )
    for base in owner.__mro__[owner.__mro__.index(start) + 1 :]:
        # The lookup on each base guards against that base gaining the name.
        found = t.heap.lookup(base, name)
        if name in vars(base):
            return bind(t, found, MISSING if instance is owner else instance, owner)
        t.realize(found)
    return MISSING


def _find(t: Trace, value: Any, name: str) -> Any:
    lookup = t.lookup_special(value, "__getattribute__")
    if lookup is object.__getattribute__ and not issubclass(type(value), NOT_GENERIC):  # the commonest, first
        return _generic(t, value, name)
    if type(lookup) is not types.WrapperDescriptorType:
        return t.call(lookup, value, name)
    owner = lookup.__objclass__
    if owner is super:
        return _of_super(t, value, name)
    if is_a(value, NAMESPACES):
        return _lazily(t, value, name)
    if owner is types.MethodType:
        own = _generic(t, value, name)
        return _attribute(t, t.realize(t.heap.field(value, "__func__")), name) if own is MISSING else own
    is_ordinary = owner.__module__ in ORDINARY_MODULES and owner not in OWN_LOOKUP and not is_a(value, READ_BY_GUARDS)
    if is_ordinary or is_scalar(value):
        return _generic(t, value, name)
    if not t.heap.is_external(value):
        raise Unsupported(f"the attribute {name} of a {owner.__name__}")
    return t.heap.guard_call(queries.attribute_or_missing, value, name)


def _attribute(t: Trace, value: Any, name: str, tail: bool = False) -> Any:
    try:
        found = _find(t, value, name)
    except Raised as raised:
        if not isinstance(raised.exception, AttributeError) or t.lookup_special(value, "__getattr__") is MISSING:
            raise
        found = MISSING
    if found is not MISSING or (fallback := t.lookup_special(value, "__getattr__")) is MISSING:
        return found
    if is_a(value, NAMESPACES):
        return found
    return TailCall(fallback, (value, name)) if tail else t.call(fallback, value, name)


@handler(getattr)
def get_attribute(t: Trace, value: Any, name: Any, *default: Any) -> Any:
    value = t.realize(value) if type(value) is LazyValue else value
    name = name if type(name) is str else t.as_constant(name)
    if len(default) > 1 or not isinstance(name, str):
        raise Unsupported("getattr is called with unusual arguments")
    try:
        found = _attribute(t, value, name, tail=not default)
    except Raised as raised:
        if not default or not isinstance(raised.exception, AttributeError):
            raise
        found = MISSING
    if found is MISSING and not default:
        raise _no_attribute(t, value, name)
    return default[0] if found is MISSING else found


@handler(hasattr)
def has_attribute(t: Trace, value: Any, name: Any) -> bool:
    return get_attribute(t, value, name, MISSING) is not MISSING


@handler(
    object.__getattribute__, type.__getattribute__, dict.__getattribute__, tuple.__getattribute__, list.__getattribute__
)
def generic_attribute(t: Trace, value: Any, name: Any) -> Any:
    if (found := _generic(t, t.realize(value), t.as_constant(name))) is MISSING:
        raise _no_attribute(t, value, t.as_constant(name))
    return found


@handler(intrinsics.special_method)
def special_method(t: Trace, manager: Any, name: str) -> Any:
    if (method := t.lookup_special(manager, name)) is MISSING:
        raise Unsupported(f"a {t.type_of(manager).__name__} is not a context manager")
    return bind(t, method, t.realize(manager), t.type_of(manager))


handler(setattr)(lambda t, value, name, new: TailCall(t.lookup_special(value, "__setattr__"), (value, name, new)))
handler(delattr)(lambda t, value, name: TailCall(t.lookup_special(value, "__delattr__"), (value, name)))
handler(vars)(lambda t, value: TailCall(getattr, (value, "__dict__")))
handler(callable)(lambda t, value: t.heap.lookup(t.type_of(value), "__call__") is not MISSING)
handler(types.FunctionType.__get__)(
    lambda t, f, instance, owner=None: f if t.realize(instance) is None else types.MethodType(t.realize(f), instance)
)
handler(types.MethodType)(lambda t, function, instance: types.MethodType(t.realize(function), t.realize(instance)))


@handler(
    object.__setattr__,
    object.__delattr__,
    BaseException.__setattr__,
    types.SimpleNamespace.__setattr__,
    types.ModuleType.__setattr__,
)
def set_attribute(t: Trace, value: Any, name: Any, new: Any = MISSING) -> Any:
    value, name, cls = t.realize(value), t.as_constant(name), t.type_of(value)
    if is_a(value, torch.Tensor) and (type(value) is StandIn or name in vars(torch._C.TensorBase)):
        return TailCall(set_tensor_field, (value, name, new))
    if t.wrappers.is_part(value, name):
        raise Unsupported(f"the part {name} of a {cls.__name__} that the graph computes is replaced", "Make a new one.")
    inherited = t.heap.lookup(cls, name)
    arguments = () if new is MISSING else (new,)
    if inherited is not MISSING and _is_data_descriptor(t, inherited):
        return _set_through(t, t.realize(inherited), value, name, arguments)
    fields = _instance_dict(t, value, cls)
    if fields is None or (new is MISSING and t.heap.entry(fields, name) is MISSING):
        raise Unsupported(f"a {cls.__name__} has no attribute {name} to change")
    return t.heap.write(
        fields, dict.__delitem__ if new is MISSING else dict.__setitem__, name, *arguments, key=name, value=new
    )


def _set_through(t: Trace, descriptor: Any, value: Any, name: str, arguments: tuple[Any, ...]) -> Any:
    if type(descriptor) is property:
        return TailCall(t.heap.field(descriptor, "fset" if arguments else "fdel"), (value, *arguments))
    if not is_a(descriptor, C_FIELDS):
        return TailCall(
            t.lookup_special(descriptor, "__set__" if arguments else "__delete__"), (descriptor, value, *arguments)
        )
    is_slot = (
        not descriptor.__objclass__.__flags__ & IMMUTABLE_TYPE_FLAG and type(descriptor) is types.MemberDescriptorType
    )
    if not arguments or name == "__class__" or (t.heap.is_external(value) and not is_slot):
        raise Unsupported(f"changing the attribute {name} of a {t.type_of(value).__name__}")
    new = arguments[0] if is_slot else t.realize(arguments[0])
    return t.call_native(t.heap.write, value, object.__setattr__, name, new, key=(name,), value=new)


@handler(super)
def make_super(t: Trace, cls: Any, instance: Any) -> Any:
    instance = t.realize(instance)
    if type(instance) is not t.type_of(instance):
        raise Unsupported("super() on a tensor")
    return t.call_native(super, t.realize(cls), instance)


@handler(type)
def type_of(t: Trace, value: Any) -> type:
    return t.type_of(value)


@handler(*[vars(kind)["__or__"] for kind in (type, types.UnionType, types.GenericAlias)])
def union_of(t: Trace, left: Any, right: Any) -> Any:
    """`A | B`, which also runs when a nested function is annotated."""
    return t.heap.guard_call(operator.or_, t.realize(left), t.realize(right))


def _classes(t: Trace, classes: Any) -> list[Any]:
    classes = t.realize(classes)
    if type(classes) is types.UnionType:
        classes = t.realize(get_attribute(t, classes, "__args__"))
    return [cls for item in classes for cls in _classes(t, item)] if type(classes) is tuple else [classes]


def _is_subclass(t: Trace, cls: type, base: Any, check: str, subject: Any) -> bool:
    method = t.lookup_special(base, check)
    if method is vars(type)[check]:
        return type.__subclasscheck__(base, cls)
    if method is vars(abc.ABCMeta)[check] or (type(base).__module__ == "typing" and not is_a(base, type)):
        return t.realize(t.heap.guard_call(issubclass, cls, base))
    return t.call(bool, t.call(method, base, subject))


@handler(isinstance)
def is_instance(t: Trace, value: Any, classes: Any) -> bool:
    cls = t.type_of(value)
    return any(cls is base or _is_subclass(t, cls, base, "__instancecheck__", value) for base in _classes(t, classes))


@handler(issubclass)
def is_subclass(t: Trace, cls: Any, classes: Any) -> bool:
    if not is_a(cls := t.realize(cls), type):
        raise Unsupported("issubclass of something that is not a class")
    return any(_is_subclass(t, cls, base, "__subclasscheck__", cls) for base in _classes(t, classes))


handler(vars(type)["__instancecheck__"])(lambda t, cls, value: type.__subclasscheck__(t.realize(cls), t.type_of(value)))
handler(vars(type)["__subclasscheck__"])(lambda t, cls, other: type.__subclasscheck__(t.realize(cls), t.realize(other)))


@handler(vars(type)["__call__"])
def instantiate(t: Trace, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    if issubclass(t.realize(cls), BaseException):  # it cannot be rebuilt, so no break may come in the middle
        return t.call(polyfills.construct, cls, *args, **kwargs)
    return TailCall(polyfills.construct, (cls, *args), kwargs)


@handler(object.__init__)
def initialise(t: Trace, instance: Any, /, *args: Any, **kwargs: Any) -> None:
    if (args or kwargs) and (
        t.lookup_special(instance, "__init__") is not object.__init__
        or t.lookup_special(instance, "__new__") is object.__new__
    ):
        raise Unsupported(f"{t.type_of(instance).__name__}() takes no arguments")


@handler(object.__reduce_ex__)
def reduce_instance(t: Trace, instance: Any, protocol: Any) -> Any:
    cls = t.type_of(instance)
    base = next(base for base in cls.__mro__ if base.__flags__ & IMMUTABLE_TYPE_FLAG)
    if base not in (object, dict, list, tuple) or t.heap.lookup(cls, "__getnewargs_ex__") is not MISSING:
        raise Unsupported(f"copying a {cls.__name__} object")
    return TailCall(polyfills.reduce_instance, (instance,))


def create(t: Trace, base: type, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`base.__new__(cls, ...)`, for a base in C."""
    cls = t.realize(cls)
    if t.heap.lookup(cls, "__del__") is not MISSING:
        raise Unsupported(f"{cls.__name__} has a finalizer")
    if issubclass(base, BaseException) and not issubclass(base, BaseExceptionGroup):
        return t.note_created(base.__new__(cls, *map(t.realize, args)))
    if base is tuple:
        return tuple.__new__(cls, t.call(list, *args))
    if base.__module__ == "torch.return_types":
        return t.call_native(base, t.call(list, *args))
    if base.__module__ == "torch.return_types" and cls is base:
        return t.call_native(cls, t.call(list, *args))
    if base not in CREATABLE:
        raise Unsupported(f"creating a {cls.__name__} object", "Create it outside the compiled code.")
    return t.call_native(base.__new__, cls)
