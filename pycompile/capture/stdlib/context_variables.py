"""Context variables. A `set` that is reset within the trace has no side effect, and any other is a graph break."""

from __future__ import annotations

import contextvars
from typing import Any

from pycompile.capture.guards import queries
from pycompile.capture.guards.sources import MISSING
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import Raised
from pycompile.capture.registry import handler
from pycompile.errors import Unsupported


class Token:
    """What `ContextVar.set` gives while it is traced."""

    stands_for = contextvars.Token


@handler(contextvars.ContextVar.get)
def get_variable(t: Trace, variable: Any, *default: Any) -> Any:
    variable = t.realize(variable)
    if changes := t.context_changes.get(id(variable)):
        _, value = changes[-1]
    elif default:
        value = t.heap.guard_call(contextvars.ContextVar.get, variable, MISSING)
    else:
        value = t.heap.guard_call(queries.context_value, variable)
    if value is MISSING and not default:
        raise Raised(LookupError(variable.name))
    return default[0] if value is MISSING else value


@handler(contextvars.ContextVar.set)
def set_variable(t: Trace, variable: Any, value: Any) -> Token:
    token = t.note_created(Token())
    t.heap.compare_identity(t.realize(variable))
    t.context_changes.setdefault(id(t.realize(variable)), []).append((token, value))
    return token


@handler(contextvars.ContextVar.reset)
def reset_variable(t: Trace, variable: Any, token: Any) -> None:
    changes = t.context_changes.get(id(t.realize(variable)))
    if not changes or changes[-1][0] is not token:
        raise Unsupported("a context variable is reset to before the trace")
    changes.pop()
