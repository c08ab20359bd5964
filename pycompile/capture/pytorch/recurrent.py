"""`torch.lstm` and its kin: `tracing.recurrent.layers` where eager would call cuDNN, and on the CPU a loop."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from pycompile.capture.interpreter.counted import is_long
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.pytorch import scans
from pycompile.capture.registry import TailCall, handler
from pycompile.capture.stdlib.operators import items_of
from pycompile.graph import Modes
from pycompile.symbolic.scope import same_shape
from pycompile.tracing import recurrent
from pycompile.tracing.standin import StandIn

ARGUMENTS = ("input", "hx", "params", "has_biases", "num_layers", "dropout", "train", "bidirectional", "batch_first")
GATES = {"lstm": 4, "gru": 3}


def _suits_cudnn(x: StandIn) -> bool:
    if torch.version.hip or not torch.cudnn_is_acceptable(x):
        return False
    if x.dtype == torch.bfloat16:
        return (torch.backends.cudnn.version() or 0) >= 91300 and torch.cuda.get_device_capability(x.device) >= (8, 0)
    return x.dtype in (torch.float16, torch.float32, torch.float64)


def _suits_a_loop(t: Trace, name: str, x: StandIn, batch_first: bool) -> bool:
    """ATen unrolls the steps, except that oneDNN has an LSTM of its own, whose sizes cannot be symbolic."""
    if not x.is_cpu or Modes.current().casts:
        return False
    is_static = all(isinstance(t.scope.simplify(size), int) for size in x._meta.shape)
    is_fused = name == "lstm" and x.dtype == torch.float32 and is_static
    if is_fused and not t.loops.dynamism.has_library:
        return 0 not in x._meta.shape
    return not is_fused and 0 not in x._meta.shape and (not is_static or is_long(x._meta.shape[int(batch_first)]))


def _layers(name: str, t: Trace, /, *args: object, **kwargs: object) -> object:
    given = dict(zip(ARGUMENTS, args, strict=False)) | kwargs
    x = t.realize(given.get("input"))
    is_padded = given.keys() == {*ARGUMENTS} and type(x) is StandIn and x.ndim == 3  # a packed sequence has 2
    if is_padded and x.is_cuda and t.call(torch._C._get_cudnn_enabled) and _suits_cudnn(x):
        tensors, options = [given[key] for key in ARGUMENTS[:3]], [given[key] for key in ARGUMENTS[4:]]
        return t.recorder.call(recurrent.layers, (name, *tensors, *t.as_constant(options)), {}, must=True)
    if is_padded and t.may_roll and _suits_a_loop(t, name, x, t.as_constant(given["batch_first"])):
        return TailCall(scans.recurrent_layers, (scans.CELLS[name], *[given[key] for key in ARGUMENTS]))
    return t.recorder.call(getattr(torch, name), args, kwargs, must=True)


for _name in recurrent.MODES:
    handler(getattr(torch, _name))(functools.partial(_layers, _name))


def _cell(name: str, t: Trace, /, *args: object, **kwargs: object) -> object:
    """On the CPU, ATen's cells would fix a symbolic batch. Any call that is not plainly valid is left to them."""
    if len(args) == 6 and not kwargs and not Modes.current().casts:
        x, hidden, *params = map(t.realize, args)
        states = [*map(t.realize, items_of(t, hidden))] if type(hidden) in (tuple, list) else [hidden]
        if (type(hidden) is StandIn) == (name == "gru") and _suits_a_step(name, x, states, params):
            return TailCall(scans.single_step, (scans.CELLS[name], x, tuple(states), tuple(params)))
    return t.recorder.call(getattr(torch, f"{name}_cell"), args, kwargs, must=True)


def _suits_a_step(name: str, x: object, states: Sequence[object], params: Sequence[object]) -> bool:
    tensors = [y._meta for y in (x, *params[:2], *states) if type(y) is StandIn and y.is_cpu and y.ndim == 2]
    if len(tensors) != (5 if name == "lstm" else 4) or len(tensors) != 3 + len(states):
        return False
    (batch, _), (rows, _), (gates, width), *shapes = (meta.shape for meta in tensors)
    is_usual = rows == gates == GATES[name] * width and len({meta.dtype for meta in tensors}) == 1
    return is_usual and not isinstance(batch, int) and all(same_shape(shape, (batch, width)) for shape in shapes)


for _name in GATES:
    handler(getattr(torch, f"{_name}_cell"))(functools.partial(_cell, _name))
