"""The ways between tensors and NumPy's arrays."""

from __future__ import annotations

import importlib

import torch

from pycompile.capture.guards.queries import ARRAY_DTYPES
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import TracedArray
from pycompile.capture.registry import handler
from pycompile.errors import Unsupported
from pycompile.tracing.standin import StandIn


def _alias(t: Trace, tensor: StandIn) -> StandIn:
    """Another tensor on the same memory, whose writes autograd does not see."""
    alias: StandIn = t.recorder.attribute(tensor, "data")
    return alias


@handler(torch.Tensor.numpy)
def as_array(t: Trace, value: object, *, force: object = False) -> TracedArray:
    t.recorder.transforms.refuse("numpy")
    tensor = t.realize(value)
    if type(tensor) is not StandIn or tensor.dtype not in ARRAY_DTYPES:
        raise Unsupported("this tensor cannot become an array in a graph")
    if t.as_constant(force):
        tensor = t.recorder.call(torch.Tensor.cpu, (_alias(t, tensor),), {})
    if not tensor.is_cpu or tensor.is_conj() or (tensor.requires_grad and torch.is_grad_enabled()):
        raise Unsupported("NumPy is given a tensor that requires gradients, or is not on the CPU").as_eager_error()
    return TracedArray(_alias(t, tensor), importlib.import_module("numpy").ndarray)


@handler(torch.from_numpy)
def from_array(t: Trace, value: object, /) -> StandIn:
    if not t.arrays.is_array(value) or t.type_of(value).__name__ != "ndarray":
        raise Unsupported(f"from_numpy is given a {t.type_of(value).__name__}")
    return _alias(t, t.arrays.shared_tensor_of(value))


def tensor_from_array(t: Trace, value: object, options: dict[str, object], may_share: bool) -> object:
    """`torch.tensor` or `torch.as_tensor` of an array."""
    tensor = t.arrays.shared_tensor_of(value)
    placement = {name: options[name] for name in ("dtype", "device") if name in options}
    copies = not may_share or t.type_of(value).__name__ != "ndarray"
    result = t.recorder.call(torch.Tensor.to, (_alias(t, tensor),), placement | {"copy": copies})
    if options.keys() - placement.keys() - ({"requires_grad"} if not may_share else set()):
        raise Unsupported("a tensor is made of an array with unusual arguments")
    if options.get("requires_grad"):
        t.recorder.set_requires_grad(result, True)
    return result
