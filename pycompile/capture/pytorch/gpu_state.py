"""Questions about GPUs, and the functions that choose the current one or the kernels of attention."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast

import torch

from pycompile.capture.guards import queries
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.registry import handler
from pycompile.errors import Unsupported
from pycompile.graph.switches import ACCESSORS, Switch

C: Any = torch._C

# Asked again by the guards on every call. A build without CUDA lacks some.
OBSERVED = (
    "_cuda_isInBadFork _cuda_isCurrentStreamCapturing _is_flash_attention_available _get_fp32_precision_getter "
    "_get_cublas_allow_tf32 _get_cublas_allow_fp16_reduced_precision_reduction _get_cublas_allow_fp16_accumulation "
    "_get_cublas_allow_bf16_reduced_precision_reduction _get_cudnn_allow_tf32 _get_cudnn_benchmark "
    "_get_cudnn_deterministic"
).split()


def _in_this_build(*names: str) -> list[Callable[..., object]]:
    return [getattr(C, name) for name in names if hasattr(C, name)]


def _observe(function: Callable[..., object], t: Trace, /, *args: object) -> object:
    try:
        return t.heap.guard_call(t.recorder.switches.around(function), *t.as_constant(args))
    except (RuntimeError, AssertionError) as error:  # there may be no such GPU
        raise Unsupported(f"{function.__name__} fails: {error}") from None


for _function in _in_this_build(*OBSERVED):
    handler(_function)(functools.partial(_observe, _function))


@handler(torch.cuda.get_device_properties)
def properties(t: Trace, device: object = None) -> object:
    index = t.call(torch.cuda._get_device_index, device, optional=True)
    return _observe(queries.gpu_properties, t, index)


@handler(torch.cuda._lazy_init)
def initialize(t: Trace) -> None:
    t.recorder.switches.read(Switch.GPU)  # which has the guards initialize CUDA


# The current GPU.


def _require_gpus(function: Callable[..., object]) -> Callable[..., object]:
    """For the functions of `torch.accelerator`, which mean the same if that is CUDA."""

    def checked(t: Trace, *args: object) -> object:
        if getattr(t.call(C._get_accelerator), "type", None) != "cuda":
            raise Unsupported("the accelerator is not a CUDA GPU")
        return function(t, *args)

    return checked


def current_gpu(t: Trace) -> object:
    return t.recorder.switches.read(Switch.GPU)


def exchange_gpu(t: Trace, index: object) -> object:
    """Gives the previous one. A negative index changes nothing."""
    number = t.as_constant(index)
    if type(number) is int and number < 0:
        return -1
    previous = current_gpu(t)
    if type(number) is not int or number >= t.call(torch.cuda.device_count):
        raise Unsupported(f"there is no GPU {number!r}")
    t.recorder.switches.write(Switch.GPU, number)
    return previous


def set_gpu(t: Trace, index: object) -> None:
    exchange_gpu(t, index)


for _function, _for_cuda, _for_accelerators in (
    (current_gpu, ["getDevice"], ["getDeviceIndex"]),
    (set_gpu, ["setDevice"], ["setDeviceIndex"]),
    (exchange_gpu, ["exchangeDevice", "maybeExchangeDevice"], ["exchangeDevice", "maybeExchangeDevice"]),
):
    handler(*_in_this_build(*[f"_cuda_{name}" for name in _for_cuda]))(_function)
    handler(*_in_this_build(*[f"_accelerator_{name}" for name in _for_accelerators]))(_require_gpus(_function))


# The kernels of attention.


def _get(switch: Switch, t: Trace, /) -> object:
    value = t.recorder.switches.read(switch)
    return list(value) if isinstance(value, tuple) else value


def _set(switch: Switch, t: Trace, value: object, /) -> None:
    old = _get(switch, t)
    new = t.as_constant(value)
    if type(new) is not type(old) or (isinstance(new, list) and sorted(new) != sorted(cast("list[int]", old))):
        raise Unsupported(f"the choice of attention is set to {new!r}")
    t.recorder.switches.write(switch, tuple(new) if isinstance(new, list) else new)


for _switch, (_getter, _setter) in ACCESSORS.items():
    if _switch is not Switch.GPU:
        handler(_getter)(functools.partial(_get, _switch))
        handler(_setter)(functools.partial(_set, _switch))
