"""What the tracer does with the ATen calls that belong to a wrapper subclass, and with those that its code makes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from pycompile.tracing.standin import StandIn

C: Any = torch._C
KERNELS = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
# Eager puts off the wait for a collective by wrapping its result. In a graph, a pass moves the wait instead.
DEFERRED_WAIT = "_c10d_functional::_wrap_tensor_autograd"


@functools.cache
def _is_composite(op: OpOverload) -> bool:
    if not C._dispatch_has_kernel(op.name()):
        return False
    has_kernel = functools.partial(C._dispatch_has_kernel_for_dispatch_key, op.name())
    return has_kernel("CompositeImplicitAutograd") and not any(map(has_kernel, KERNELS))


def wrapper_classes(types: Sequence[type]) -> tuple[type, ...]:
    return tuple([cls for cls in types if cls is not StandIn and hasattr(cls, "__tensor_flatten__")])


def dispatch_to_wrappers(classes: Sequence[Any], op: OpOverload, /, *args: object, **kwargs: object) -> object:
    """Asks the classes in turn. Unlike torch's own dispatch, it does not tell them that there are stand-ins."""
    for cls in classes:
        if (result := cls.__torch_dispatch__(op, tuple(classes), args, kwargs)) is not NotImplemented:
            return result
    raise TypeError(f"no __torch_dispatch__ implements {op}")


def is_dispatched_natively(classes: Sequence[type]) -> bool:
    """Whether torch runs the dispatch of one of these classes in C++, as it does DTensor's."""
    return any(base.__module__.startswith("torch.distributed.tensor") for cls in classes for base in cls.__mro__)


def is_on_fakes() -> bool:
    """Whether a subclass is working out shapes on torch's fake tensors, which is no part of the program."""
    return C._get_dispatch_mode(C._TorchDispatchModeKey.FAKE) is not None


def spelled_out(op: OpOverload) -> Any:
    """What to trace in place of a call that a wrapper's code makes, or None.

    That code runs below autograd, where composite operators have not been taken apart yet.
    """
    if op.name() == DEFERRED_WAIT:
        return torch.ops._c10d_functional.wait_tensor.default
    return functools.partial(op._op_dk, C.DispatchKey.CompositeImplicitAutograd) if _is_composite(op) else None
