"""Dicts and their views. Single entries are read and written without guarding the rest."""

from __future__ import annotations

import itertools
import operator
import types
from collections import OrderedDict, defaultdict
from typing import Any

from pycompile.capture import polyfills
from pycompile.capture.bytecode import intrinsics
from pycompile.capture.guards import queries
from pycompile.capture.guards.sources import MISSING
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import LazyValue, Raised
from pycompile.capture.python_types import container_kind, is_a
from pycompile.capture.registry import TailCall, handler
from pycompile.capture.stdlib.containers import VIEWS, keys_of, own_methods, stored
from pycompile.capture.stdlib.operators import mapping_entries, mapping_items
from pycompile.errors import Unsupported

KEY_VIEWS: tuple[type, ...] = tuple(type(kind().keys()) for kind in (dict, OrderedDict))


@handler(dict.get)
def get(t: Trace, mapping: Any, key: Any, default: Any = None) -> Any:
    value = t.heap.entry(t.realize(mapping), t.heap.key(key))
    return default if value is MISSING else value


@handler(dict.__contains__)
def has_key(t: Trace, mapping: Any, key: Any) -> bool:
    mapping = t.realize(mapping)
    if type(key) is LazyValue and t.type_of(key) is int and t.heap.is_untouched(mapping) and not dict.__len__(mapping):
        t.heap.require_equal(t.heap.guard_call(dict.__len__, mapping))
        return False  # whatever the number, so it is free to change
    return get(t, mapping, key, MISSING) is not MISSING


@handler(dict.__getitem__)
def get_entry(t: Trace, mapping: Any, key: Any) -> Any:
    if (value := get(t, mapping, key, MISSING)) is not MISSING:
        return value
    if (missing := t.lookup_special(mapping, "__missing__")) is not MISSING:
        return TailCall(missing, (mapping, key))
    raise Raised(KeyError(t.heap.key(key)))


@handler(defaultdict.__missing__)
def make_default(t: Trace, mapping: Any, key: Any) -> Any:
    if (factory := t.realize(t.heap.field(t.realize(mapping), "default_factory"))) is None:
        raise Raised(KeyError(t.heap.key(key)))
    t.call(operator.setitem, mapping, key, value := t.call(factory))
    return value


@handler(dict.__setitem__, OrderedDict.__setitem__)
def set_entry(t: Trace, mapping: Any, key: Any, value: Any) -> None:
    mapping = t.realize(mapping)
    key = t.heap.key(key)
    t.heap.write(mapping, container_kind(mapping).__setitem__, key, value, key=key, value=value)


@handler(dict.pop, OrderedDict.pop)
def pop(t: Trace, mapping: Any, key: Any, *default: Any) -> Any:
    mapping = t.realize(mapping)
    key = t.heap.key(key)
    if (value := t.heap.entry(mapping, key)) is not MISSING:
        t.heap.write(mapping, container_kind(mapping).__delitem__, key, key=key)
    elif not default:
        raise Raised(KeyError(key))
    return default[0] if value is MISSING else value


handler(dict.__delitem__, OrderedDict.__delitem__)(lambda t, mapping, key: pop(t, mapping, key))


def _assign(t: Trace, mapping: Any, key: Any, value: Any) -> None:
    """Sets an entry as `update` does. Unlike `dict`, `OrderedDict` goes through a subclass's `__setitem__`."""
    t.call(operator.setitem if is_a(t.realize(mapping), OrderedDict) else dict.__setitem__, mapping, key, value)


@handler(dict.setdefault, OrderedDict.setdefault)
def set_default(t: Trace, mapping: Any, key: Any, default: Any = None) -> Any:
    if (value := get(t, mapping, key, MISSING)) is MISSING:
        _assign(t, mapping, key, value := default)
    return value


@handler(dict.update, OrderedDict.update, dict.__init__, OrderedDict.__init__, intrinsics.update_dict)
def update(t: Trace, mapping: Any, other: Any = (), /, **more: Any) -> None:
    for key, value in itertools.chain(mapping_entries(t, other), more.items()):
        _assign(t, mapping, key, value)


@handler(intrinsics.merge_keywords)
def merge_keywords(t: Trace, mapping: Any, other: Any) -> None:
    for key, value in mapping_items(t, other):
        if t.heap.entry(t.realize(mapping), key) is not MISSING:
            raise Unsupported(f"the keyword argument {key} is given twice")
        set_entry(t, mapping, key, value)


@handler(defaultdict.__init__)
def initialise_defaultdict(t: Trace, mapping: Any, factory: Any = None, /, *args: Any, **more: Any) -> None:
    t.realize(mapping).default_factory = t.realize(factory)
    update(t, mapping, *args, **more)


@handler(dict.__eq__, OrderedDict.__eq__)
def equal_mappings(t: Trace, a: Any, b: Any) -> Any:
    if not is_a(b := t.realize(b), dict):
        return NotImplemented
    if is_a(b, OrderedDict) and is_a(t.realize(a), OrderedDict) and not t.call(operator.eq, stored(t, a), stored(t, b)):
        return False
    return TailCall(polyfills.equal_mappings, [dict(dict.items(t.heap.contents(t.realize(d)))) for d in (a, b)])


handler(dict.__ne__, OrderedDict.__ne__)(lambda t, a, b: TailCall(object.__ne__, (a, b)))
handler(dict)(lambda t, other=(), /, **more: dict(mapping_items(t, other)) | more)
handler(dict.__or__)(
    lambda t, a, b: dict(mapping_items(t, a) + mapping_items(t, b)) if is_a(t.realize(b), dict) else NotImplemented
)
handler(vars(dict)["fromkeys"])(lambda t, cls, keys, value=None: t.call(cls, dict.fromkeys(keys_of(t, keys), value)))
handler(types.SimpleNamespace.__init__)(lambda t, self, /, **fields: vars(t.realize(self)).update(fields))


def _mapping_of(t: Trace, view: Any) -> Any:
    view = t.realize(view)
    return (
        t.realize(t.heap.guard_call(queries.underlying_mapping, view))
        if t.heap.is_external(view)
        else queries.underlying_mapping(view)
    )


def _view(t: Trace, view: Any) -> Any:
    """The same view of the traced dict, in place of a view that came from outside."""
    view = t.realize(view)
    if not t.heap.is_external(view):
        return view
    mapping = _mapping_of(t, view)
    return t.call(getattr(container_kind(mapping), type(view).__name__.partition("_")[2]), mapping)


for _function in (iter, reversed):
    handler(*own_methods(VIEWS, f"__{_function.__name__}__"))(
        lambda t, view, function=_function: t.derived_from(function, _view(t, view))
    )
handler(*own_methods(VIEWS, "__len__"))(lambda t, view: len(_view(t, view)))
handler(*own_methods(KEY_VIEWS, "__contains__"))(
    lambda t, view, key: TailCall(dict.__contains__, (_mapping_of(t, view), key))
)
handler(*own_methods([kind for kind in VIEWS if kind not in KEY_VIEWS], "__contains__"))(
    lambda t, view, item: TailCall(list.__contains__, (list(_view(t, view)), item))
)
for _name in "get keys values items copy __getitem__ __contains__ __iter__ __len__".split():
    handler(getattr(types.MappingProxyType, _name))(
        lambda t, proxy, *args, name=_name: TailCall(t.call(getattr, _mapping_of(t, proxy), name), args)
    )
