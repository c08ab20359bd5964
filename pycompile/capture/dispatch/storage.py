"""The life of a variant on disk. A process that loads one neither traces nor builds."""

from __future__ import annotations

import os
import pickle
import sys
import time
import traceback
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import torch

from pycompile.capture.dispatch.variant import Variant
from pycompile.capture.guards.checks import GuardKind, GuardList
from pycompile.capture.guards.sources import Identity, describe
from pycompile.capture.python_types import is_a
from pycompile.diagnostics import log
from pycompile.diagnostics.stats import counters
from pycompile.graph.modes import WithoutOverrides
from pycompile.records import NamedTuple
from pycompile.runtime.cache import pickling, store
from pycompile.runtime.cpu.isa import Host, host
from pycompile.runtime.environment import environment_digest

MAX_STORED = 32  # variants under one key. Each that does not fit costs a check.


class Key(NamedTuple):
    """Where a frame's variants are stored."""

    frame: str  # a hash of all about the frame that guards do not check
    title: str  # what messages call it

    def folder(self, isa: Host) -> str:
        return f"frames/{store.digest(environment_digest(isa), self.frame)}"

    def names(self) -> list[str]:
        """Of the variants that this processor can run, oldest first, as that is the one that tracing would give."""
        own = host()
        hosts = [own, *[own._replace(features=x) for x in sorted(store.bundled_features - {own.features})]]
        return [name for isa in hosts for name in store.listing(self.folder(isa))]


class Stored(NamedTuple):
    key: Key
    name: str
    variant: Variant


in_use: dict[str, Key] = {}  # by the names of variants, for a bundle


def key_for(title: str, function: types.FunctionType, values: Sequence[object], *context: object) -> Key:
    """The outline of the values only keeps unrelated variants apart."""
    is_sharded = "torch.distributed.tensor" in sys.modules and torch.distributed.is_initialized()
    rank = torch.distributed.get_rank() if is_sharded else None  # code on a DTensor is for one rank
    outline = WithoutOverrides(_outline)(values, 2)
    return Key(store.digest(rank, describe(function.__code__), context, outline), title)


def _outline(value: object, depth: int) -> object:
    if is_a(value, torch.nn.Module):
        return [type(module).__qualname__ for module in torch.nn.Module.modules(cast(torch.nn.Module, value))]
    if type(value) is torch.Tensor:
        return value.dtype, value.ndim, sorted(getattr(value, "_dynamo_dynamic_indices", ()))
    return [_outline(item, depth - 1) for item in value[:8]] if type(value) is tuple and depth else None


def save(key: Key, variant: Variant) -> str | None:
    """Its name, unless it cannot be stored."""
    folder = key.folder(host())
    if not pickling.save(name := f"{folder}/{time.time_ns():x}-{os.getpid():x}", variant):
        return None
    in_use[name] = key
    for old in store.listing(folder)[:-MAX_STORED]:
        store.remove(old)
    return name


def unpickled(key: Key, names: Sequence[str]) -> Iterator[Stored]:
    """Those of the variants that can be read. They are not tied to this process's objects yet."""
    for name in names:
        try:
            with torch._C.DisableTorchFunction():  # a default device is not meant for stored constants
                variant = pickle.loads(data) if (data := store.peek(name)) else None
        except Exception:
            log.stage("cache", traceback.format_exc)
            continue
        if variant:
            yield Stored(key, name, variant)


def bind(stored: Stored, roots: Sequence[object], trusts_data: bool) -> bool:
    """If the variant fits the call, ties it to this process's objects and loads its code."""
    kernels = counters.kernels
    try:
        if stored.variant.dynamism.trusts_data > trusts_data or not stored.variant.binds_to(roots):
            return False
        WithoutOverrides(stored.variant.code.get)()
    except Exception:
        log.stage("cache", traceback.format_exc)
        counters.kernels = kernels
        return False
    store.read(stored.name)  # which marks it as in use
    in_use[stored.name] = stored.key
    return True


def load(key: Key, roots: Sequence[object], trusts_data: bool, known: Mapping[str, GuardList]) -> Stored | None:
    """`known` has the guards of the variants that this process holds already, which need not be read again."""
    names = [name for name in key.names() if name not in known or _may_fit_other_objects(known[name], roots)]
    return next((stored for stored in unpickled(key, names) if bind(stored, roots, trusts_data)), None)


def _may_fit_other_objects(guards: GuardList, roots: Sequence[object]) -> bool:
    """Whether a fresh copy might fit, as when a function has been defined again with the same code."""
    if len(guards.roots) != len(roots):
        return False
    if (position := guards.first_failure(roots)) < 0:
        return True
    step = guards.steps[position]
    if type(step.operand) is not Identity:
        return False
    if step.kind is not GuardKind.HAS_TYPE or (cls := step.operand.get()) is None:
        return True
    return describe(type(step.inputs[0].value_for(roots))) == describe(cls)
