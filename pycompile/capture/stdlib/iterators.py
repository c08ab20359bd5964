"""`zip`, `map`, `reversed`, `itertools` and their kin. The real iterators run, over items that are traced."""

from __future__ import annotations

import enum
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch

from pycompile.capture import polyfills
from pycompile.capture.guards.sources import MISSING
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import Raised
from pycompile.capture.registry import TailCall, handler
from pycompile.capture.stdlib.operators import items_of, iterate
from pycompile.errors import Unsupported
from pycompile.records import NamedTuple


class Form(enum.Enum):
    """How an iterator's constructor is given one of its arguments."""

    ITERABLE = enum.auto()
    CONSTANT = enum.auto()  # as plain data
    VALUE = enum.auto()  # as it is: the iterator only yields it
    FUNCTION = enum.auto()
    PREDICATE = enum.auto()


class Signature(NamedTuple):
    """The forms of a constructor's positional arguments."""

    leading: tuple[Form, ...] = ()
    rest: Form | None = None  # of any further positional arguments


ITERATORS: dict[Callable[..., object], Signature] = {
    enumerate: Signature((Form.ITERABLE, Form.CONSTANT)),
    zip: Signature(rest=Form.ITERABLE),
    map: Signature((Form.FUNCTION,), rest=Form.ITERABLE),
    filter: Signature((Form.PREDICATE, Form.ITERABLE)),
    itertools.chain: Signature(rest=Form.ITERABLE),
    itertools.islice: Signature((Form.ITERABLE,), rest=Form.CONSTANT),
    itertools.zip_longest: Signature(rest=Form.ITERABLE),
    itertools.product: Signature(rest=Form.ITERABLE),
    itertools.repeat: Signature((Form.VALUE, Form.CONSTANT)),
    itertools.count: Signature(rest=Form.CONSTANT),
    itertools.cycle: Signature((Form.ITERABLE,)),
    itertools.pairwise: Signature((Form.ITERABLE,)),
    itertools.combinations: Signature((Form.ITERABLE, Form.CONSTANT)),
    itertools.combinations_with_replacement: Signature((Form.ITERABLE, Form.CONSTANT)),
    itertools.permutations: Signature((Form.ITERABLE, Form.CONSTANT)),
    itertools.takewhile: Signature((Form.PREDICATE, Form.ITERABLE)),
    itertools.dropwhile: Signature((Form.PREDICATE, Form.ITERABLE)),
    itertools.filterfalse: Signature((Form.PREDICATE, Form.ITERABLE)),
    itertools.tee: Signature((Form.ITERABLE, Form.CONSTANT)),
}


class Callback:
    """A function of the traced program that C code can call."""

    def __init__(self, t: Trace, function: Any, finish: Any = None) -> None:
        self.trace = t
        self.function = function
        self.finish = finish

    def __call__(self, *args: Any) -> Any:
        try:
            result = args[0] if self.function is None else self.trace.call(self.function, *args)
            return self.finish(result) if self.finish else result
        except Raised as raised:  # a StopIteration ends the iterator, as in `map(next, iterators)`
            raise raised.exception if isinstance(raised.exception, StopIteration) else raised from None


CONVERSIONS: dict[Form, Callable[[Trace, object], object]] = {
    Form.ITERABLE: iterate,
    Form.CONSTANT: Trace.as_constant,
    Form.VALUE: lambda t, value: value,
    Form.FUNCTION: Callback,
    Form.PREDICATE: lambda t, value: Callback(t, t.realize(value), functools.partial(t.call, bool)),
}


def _iterator(kind: Callable[..., object], signature: Signature, t: Trace, /, *args: Any, **kwargs: Any) -> object:
    """The handler of every constructor in the table."""
    if signature.rest is None and len(args) > len(signature.leading):
        raise Unsupported(f"{kind.__name__} is called with unusual arguments")
    forms = itertools.chain(signature.leading, itertools.repeat(signature.rest or Form.VALUE))
    options = {name: value if name == "fillvalue" else t.as_constant(value) for name, value in kwargs.items()}
    arguments = [CONVERSIONS[form](t, arg) for form, arg in zip(forms, args, strict=False)]
    return t.note_created(t.call_native(kind, *arguments, **options))


for _kind, _signature in ITERATORS.items():
    handler(_kind)(functools.partial(_iterator, _kind, _signature))
handler(vars(itertools.chain)["from_iterable"])(
    lambda t, cls, groups: t.note_created(
        itertools.chain.from_iterable(iterate(t, group) for group in iterate(t, groups))
    )
)
handler(itertools.starmap)(
    lambda t, f, rows: t.note_created(itertools.starmap(Callback(t, f), (items_of(t, row) for row in iterate(t, rows))))
)
handler(itertools.groupby)(
    lambda t, items, key=None: t.note_created(
        itertools.groupby(iterate(t, items), Callback(t, t.realize(key), t.as_constant))
    )
)
handler(itertools.accumulate)(
    lambda t, items, func=None, *, initial=None: t.note_created(
        itertools.accumulate(
            iterate(t, items), Callback(t, t.realize(func) or operator.add), initial=t.realize(initial)
        )
    )
)


@handler(reversed)
def reverse(t: Trace, sequence: Any) -> Any:
    if indices := t.loops.indices_of(sequence, backwards=True):
        return t.note_created(indices)
    if t.type_of(sequence) in (tuple, torch.Size, str):
        return reversed(t.realize(sequence))
    method = t.lookup_special(sequence, "__reversed__")
    return TailCall(polyfills.iterate_backwards if method is MISSING else method, (sequence,))
