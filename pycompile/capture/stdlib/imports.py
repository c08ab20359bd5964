"""Imports. A module is an entry of `sys.modules` like any other, and is guarded as one.

Importing for the first time is the one side effect that happens while tracing, and only then.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Sequence

from pycompile.capture.bytecode import intrinsics
from pycompile.capture.guards import queries
from pycompile.capture.guards.sources import MISSING
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.registry import handler
from pycompile.errors import Unsupported


def _module(t: Trace, name: str, package: object = None, members: Sequence[str] = ()) -> object:
    name = t.call_native(importlib.util.resolve_name, name, package)
    modules = t.realize(t.heap.entry(t.heap.instance_dict(t.heap.track_external(sys)), "modules"))
    if not t.heap.was_written(modules):
        try:
            t.heap.once(queries.load_module, (), name, members)
        except Exception as error:  # no guard could show that it would fail again
            raise Unsupported(f"importing {name} raises {type(error).__name__}") from None
    module = t.realize(t.heap.entry(modules, name))
    if module is MISSING or module is None:
        raise Unsupported(f"{name} is imported after a change to sys.modules")
    return module


@handler(intrinsics.import_name)
def import_name(t: Trace, level: object, members: object, name: str, scope: dict[str, object]) -> object:
    dots = "." * t.as_constant(level)
    package = t.heap.entry(scope, "__package__") if dots else None
    module = _module(
        t, dots + name, None if package is MISSING else t.as_constant(package), t.as_constant(members) or ()
    )
    return module if t.as_constant(members) else _module(t, name.partition(".")[0])


@handler(importlib.import_module)
def import_module(t: Trace, name: object, package: object = None) -> object:
    return _module(t, t.as_constant(name), t.as_constant(package))
