"""One compiled variant of a frame, and its life on disk. A process that loads one neither traces nor builds."""

from __future__ import annotations

import functools
import hashlib
import os
import pickle
import platform
import sys
import time
import traceback
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

import torch

from pycompile.capture.guards.checks import GuardList
from pycompile.capture.guards.dynamism import Dynamism
from pycompile.capture.guards.sources import describe
from pycompile.capture.python_types import is_a
from pycompile.diagnostics import log
from pycompile.diagnostics.stats import counters
from pycompile.graph.convention import Fallbacks
from pycompile.graph.modes import WithoutOverrides
from pycompile.recipes import Deferred
from pycompile.runtime.cache import pickling, store
from pycompile.runtime.cpu.isa import Host, host

MAX_STORED = 32  # variants under one key. Each that does not fit costs a check.


class FrameCode(NamedTuple):
    """The source of `compiled_frame`, which stands in for a frame, and the objects that it names."""

    source: str
    constants: dict[str, object]

    def function(self, variants: object) -> Callable[..., object]:
        scope = self.constants | {"variants": variants}
        exec(compile(self.source, "<pycompile>", "exec"), scope)
        return cast("Callable[..., object]", scope.pop("compiled_frame"))


class Variant(NamedTuple):
    """One compiled version of a frame: its guards, and the code that runs when they hold."""

    guards: GuardList
    # What led to its graph break. A break is right without that too, but must not outlive its cause on disk.
    break_guards: GuardList | None
    code: Deferred[FrameCode]
    dynamism: Dynamism
    # It breaks where eager raised. Its guards may also admit good calls, which must keep their own variants.
    is_for_error: bool
    # For `stats()`.
    has_graph: bool
    breaks: bool
    fallbacks: Fallbacks
    # The models of those that its graph uses, which have decided its attention, its tuning and its machine code. They
    # are not part of the key, since asking for them starts CUDA, which code for the CPU must not do.
    gpus: Mapping[torch.device, object]
    notice: str = ""  # what it leaves to eager by design

    def binds_to(self, roots: Sequence[object]) -> bool:
        guard_lists = filter(None, (self.guards, self.break_guards))
        return all(guard_list.binds_to(roots) for guard_list in guard_lists) and gpu_models(self.gpus) == self.gpus


def gpu_models(gpus: Iterable[torch.device]) -> dict[torch.device, object]:
    return {gpu: (torch.cuda.get_device_name(gpu), torch.cuda.get_device_capability(gpu)) for gpu in gpus}


@functools.cache
def _host_key(isa: Host) -> tuple[object, ...]:
    """The instruction set and its templates, whose table of micro-kernels stored plans refer to by row."""
    return isa.vector_bytes, isa.flags, isa.features, hashlib.sha256(isa.templates.read_bytes()).hexdigest()


def key_for(function: types.FunctionType, values: Sequence[object], *context: object) -> str:
    """The cache key of a frame's variants: a hash of all that guards do not check.

    The outline of the values only keeps unrelated variants apart.
    """
    environment = [os.environ.get(name) for name in ("PYCOMPILE_TARGET", "TRITON_INTERPRET")]
    versions = store.source_digest(), torch.__version__, torch.version.git_version, sys.version_info, sys.flags.optimize
    is_sharded = "torch.distributed.tensor" in sys.modules and torch.distributed.is_initialized()
    rank = torch.distributed.get_rank() if is_sharded else None  # code on a DTensor is for one rank
    machine = platform.machine(), _host_key(host()), environment, rank
    outline = WithoutOverrides(_outline)(values, 2)
    return f"frames/{store.digest(versions, machine, describe(function.__code__), context, outline)}"


def _outline(value: object, depth: int) -> object:
    if is_a(value, torch.nn.Module):
        return [type(module).__qualname__ for module in torch.nn.Module.modules(cast(torch.nn.Module, value))]
    if type(value) is torch.Tensor:
        return value.dtype, value.ndim, sorted(getattr(value, "_dynamo_dynamic_indices", ()))
    return [_outline(item, depth - 1) for item in value[:8]] if type(value) is tuple and depth else None


def save(key: str, variant: Variant) -> None:
    if pickling.save(f"{key}/{time.time_ns():x}-{os.getpid():x}", variant):
        for name in store.listing(key)[:-MAX_STORED]:
            store.remove(name)


def load(key: str, roots: Sequence[object], trusts_data: bool) -> Variant | None:
    """The oldest variant that fits, as that is the one that tracing would give."""
    for name in store.listing(key):
        was_in_use = name in store.in_use
        kernels = counters.kernels
        try:
            with torch._C.DisableTorchFunction():  # a default device is not meant for stored constants
                variant: Variant | None = (data := store.read(name)) and pickle.loads(data)  # type: ignore[assignment]
            if variant and variant.dynamism.trusts_data <= trusts_data and variant.binds_to(roots):
                WithoutOverrides(variant.code.get)()
                return variant
        except Exception:
            log.stage("cache", traceback.format_exc)
            counters.kernels = kernels
        if not was_in_use:
            store.in_use.pop(name, None)
    return None
