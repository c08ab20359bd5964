"""Tells kinds of Python objects apart, without running any of the user's code."""

from __future__ import annotations

import collections
import enum
import numbers
import re
import sys
import types
from typing import Any, cast

import torch

# Immutable, and compared by value.
SCALARS = frozenset(
    {type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range, re.Pattern}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo}
    | {torch._C._SDPBackend}
)
PLACEMENTS = ("Shard", "Replicate", "Partial")  # of a DTensor, which are scalars too
C_CALLABLES = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)
C_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType)
# Known by identity alone.
SINGULAR = (type, types.ModuleType, types.CodeType, enum.Enum, *C_CALLABLES, *C_FIELDS)
CONTAINERS = (collections.OrderedDict, dict, list, tuple, collections.deque, set, frozenset)
KNOWN_PACKAGES = frozenset({"pycompile", "torch", *sys.stdlib_module_names})
IMMUTABLE_TYPE_FLAG = 1 << 8
C_MODULES = ("torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft")
PYTHON_MODULES = ("torch.nn.functional", "torch.functional", "torch._tensor")
INTERPRETED = frozenset(
    "__iter__ __hash__ __deepcopy__ __format__ __repr__ __reduce_ex__ __setstate__ backward share_memory_ module_load "
    "register_post_accumulate_grad_hook rename_ __torch_function__ _convert gaussian_nll_loss "
    "upsample upsample_nearest upsample_bilinear".split()
)


def is_scalar(value: object) -> bool:
    kind = type(value)
    if kind in SCALARS:
        return True
    if kind is types.MethodWrapperType:
        return is_tensor_getter(value)
    if (module := kind.__module__) == "torch.distributed.tensor.placement_types":
        return kind.__name__ in PLACEMENTS
    return module == "numpy" and is_numpy_scalar(kind)


def is_numpy_scalar(kind: type) -> bool:
    return kind.__module__ == "numpy" and (issubclass(kind, numbers.Number) or kind.__name__ in ("bool", "bool_"))


def is_numpy_call(function: Any) -> bool:
    """Whether a function, a class, a method or an attribute's descriptor is NumPy's."""
    if type(function) is types.FunctionType:
        return package_of(function) == "numpy"
    if is_a(function, (*C_CALLABLES, *C_FIELDS)):
        function = getattr(function, "__objclass__", function)
    elif not is_a(function, type):
        function = type(function)
    return str(function.__module__).partition(".")[0] == "numpy"


def may_vary(kind: type) -> bool:
    """Whether a scalar of this type can change between calls of one variant."""
    return kind in (int, float, str) or is_numpy_scalar(kind)


def is_tensor_getter(value: object) -> bool:
    """Whether the value is one such as `Tensor.shape.__get__`, by which overrides know the read of an attribute."""
    if type(value) is not types.MethodWrapperType or value.__name__ != "__get__":
        return False
    return type(value.__self__) is types.GetSetDescriptorType and value.__self__.__objclass__ is torch._C.TensorBase


def has_own_dispatch(cls: Any) -> bool:
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_plain_class(cls: Any) -> bool:
    """Whether the class is a tensor's that changes no torch call, as `Parameter` is."""
    if cls is torch.Tensor or not issubclass(cls, torch.Tensor):
        return cls is torch.Tensor
    return cls.__torch_function__ is torch._C._disabled_torch_function_impl and not has_own_dispatch(cls)


def is_nan(value: object) -> bool:
    """Whether the value is a NaN. Containers tell those apart by identity, which no guard on a scalar covers."""
    return is_scalar(value) and bool(value != value)


def is_told_apart_by_repr(scalar: object) -> bool:
    """Whether `==` ignores part of the scalar: a range's bounds, or NumPy's signs of zero and units of time."""
    return type(scalar) is range or type(scalar).__module__ == "numpy"


def is_bound_builtin(value: object) -> bool:
    """Whether the value is a bound method in C, such as `[].append`, which is a new object at each lookup."""
    if type(value) is types.MethodWrapperType:
        return True
    owner = value.__self__ if type(value) is types.BuiltinFunctionType else None
    return not (
        owner is None
        or isinstance(owner, (type, types.ModuleType))
        or "pybind11" in repr(type(owner))
        or type(owner).__name__ == "PyCapsule"
    )


def is_a(value: object, kinds: type | tuple[type, ...]) -> bool:
    """`isinstance` that runs none of the user's code."""
    return issubclass(type(value), kinds)


def container_kind(value: object) -> Any:
    """The builtin container type that the value is an instance of, or None."""
    cls = type(value)
    if cls is tuple or cls is list or cls is dict:
        return cls
    for kind in CONTAINERS if issubclass(cls, CONTAINERS) else ():
        if issubclass(cls, kind):
            return kind
    return None


def name_of(function: Any) -> str:
    if is_a(function, (type, types.FunctionType, types.MethodType, *C_CALLABLES)):
        return str(function.__qualname__)
    return f"a {type(function).__qualname__} object"


def package_of(function: types.FunctionType) -> str:
    """The package that a function was written in. Its `__module__` may be that of a function which it wraps."""
    return str(function.__globals__.get("__name__")).partition(".")[0]


def is_library_module(name: object) -> bool:
    """Whether a module belongs to torch or to the standard library."""
    package = str(name).partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names


def is_library(function: types.FunctionType) -> bool:
    return is_library_module(package_of(function))


def is_ours(function: types.FunctionType) -> bool:
    return package_of(function) == "pycompile"


def is_users(function: types.FunctionType) -> bool:
    return package_of(function) not in KNOWN_PACKAGES


def is_foreign(value: object) -> bool:
    """Whether calling the value may run Python that is neither torch's nor the standard library's."""
    if value is None or (is_a(value, C_CALLABLES) and not is_bound_builtin(value)):
        return False
    if type(value) is types.FunctionType:
        return not is_library(value)
    if is_a(value, type):
        is_in_python = not cast(type, value).__flags__ & IMMUTABLE_TYPE_FLAG
        return is_in_python and (not is_library_module(value.__module__) or value.__module__ == "unittest.mock")
    return type(value).__module__.partition(".")[0] not in ("torch", "typing")


def is_torch_call(function: Any) -> bool:
    """Whether the function is one of torch's that is recorded as one node, and not interpreted."""
    if type(function) is types.FunctionType:
        # `__module__` alone would also match a user's wrapper of such a function.
        home = function.__globals__.get("__name__")
        is_torchs = home in PYTHON_MODULES or (home == "torch._jit_internal" and function.__module__ in PYTHON_MODULES)
        return is_torchs and function.__name__ not in INTERPRETED
    if type(function) in (types.MethodDescriptorType, types.WrapperDescriptorType):
        return function.__objclass__ is torch._C.TensorBase
    if is_a(function, C_CALLABLES):
        is_operator = function.__qualname__.startswith("_VariableFunctionsClass.")
        return (
            is_operator
            or getattr(function, "__objclass__", None) is torch._C.TensorBase
            or getattr(function, "__module__", None) in C_MODULES
        )
    return is_a(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)) or is_tensor_getter(function)
