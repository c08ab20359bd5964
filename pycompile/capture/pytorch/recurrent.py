"""Records `torch.lstm` and its kin as `tracing.recurrent.layers` where eager would call cuDNN."""

from __future__ import annotations

import functools

import torch

from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.registry import handler
from pycompile.tracing import recurrent
from pycompile.tracing.standin import StandIn

ARGUMENTS = ("input", "hx", "params", "has_biases", "num_layers", "dropout", "train", "bidirectional", "batch_first")


def _suits_cudnn(x: StandIn) -> bool:
    if torch.version.hip or not torch.cudnn_is_acceptable(x):
        return False
    if x.dtype == torch.bfloat16:
        return (torch.backends.cudnn.version() or 0) >= 91300 and torch.cuda.get_device_capability(x.device) >= (8, 0)
    return x.dtype in (torch.float16, torch.float32, torch.float64)


def _layers(name: str, t: Trace, /, *args: object, **kwargs: object) -> object:
    given = dict(zip(ARGUMENTS, args, strict=False)) | kwargs
    x = t.realize(given.get("input"))
    is_padded = given.keys() == {*ARGUMENTS} and type(x) is StandIn and x.ndim == 3  # a packed sequence has 2
    if is_padded and x.is_cuda and t.call(torch._C._get_cudnn_enabled) and _suits_cudnn(x):
        tensors, options = [given[key] for key in ARGUMENTS[:3]], [given[key] for key in ARGUMENTS[4:]]
        return t.recorder.call(recurrent.layers, (name, *tensors, *t.as_constant(options)), {}, must=True)
    return t.recorder.call(getattr(torch, name), args, kwargs, must=True)


for _name in recurrent.MODES:
    handler(getattr(torch, _name))(functools.partial(_layers, _name))
