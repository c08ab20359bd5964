"""What can be done with a list that a rolled loop has filled. Anything else has the loop unrolled."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import cast

import torch

from pycompile.capture.interpreter.rolled import Stacked
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.registry import handler
from pycompile.errors import Unsupported
from pycompile.graph.assumptions import add_checks
from pycompile.symbolic.expr import Size, total
from pycompile.symbolic.node import from_torch
from pycompile.symbolic.scope import Condition, depends_on_data
from pycompile.tracing.standin import StandIn
from pycompile.tracing.tracer import Tracer


def length(items: Sequence[object]) -> Size:
    return total(x.count if type(x) is Stacked else 1 for x in items)


def _expect_trips(t: Trace, items: Sequence[object]) -> None:
    """Has the graph check that loops whose counts depend on data have run: without items, eager gives no tensor."""
    for count in (x.count for x in items if type(x) is Stacked and depends_on_data(x.count)):
        t.scope.assume(Condition(count - 1, ">="))
    add_checks(t.recorder.graph)


def summands(t: Trace, items: Sequence[object]) -> list[object]:
    """For `sum`: the items, with the sum of a loop's in their place."""
    _expect_trips(t, items)
    found = []
    for x in items:
        if type(x) is Stacked:
            is_plain = x.like and x.like.dtype in (torch.float32, torch.float64) and x.like == x.like.like(x.like.shape)
            x = t.recorder.call(torch.sum, (x.rows, 0), {}) if is_plain else t.heap.refuse_sealed(items)
        found.append(x)
    return found


def _backwards(t: Trace, items: Sequence[object]) -> list[object]:
    refuse = functools.partial(t.heap.refuse_sealed, items)
    found = []
    for x in reversed(items):
        if type(x) is Stacked:
            rows = refuse() if x.rows is None else t.recorder.call(torch.flip, (x.rows, [0]), {})
            x = dataclasses.replace(x, rows=rows, last=refuse)
        found.append(x)
    t.heap.seal(found, refuse)
    return found


def item(t: Trace, items: Sequence[object], index: object) -> object:
    """One that stands for itself, the last of a loop's, or all in reverse."""
    index = t.realize(index)
    if type(index) is slice and t.as_constant(index) == slice(None, None, -1):
        return _backwards(t, items)
    if type(index) in (int, torch.SymInt):
        position = from_torch(cast(int, index))
        for end, found in enumerate(items, 1):
            if position in (length(items[:end]) - 1, -1 - length(items[end:])):
                return found.last() if type(found) is Stacked else found
    t.heap.refuse_sealed(items)


def _joined(function: Callable[..., object], t: Trace, /, *args: object, **kwargs: object) -> object:
    """The handler of `stack` and `cat`."""
    items = args[0] if args and type(args[0]) is list and id(args[0]) in t.heap.sealed else None
    if items is None:
        return t.recorder.call(function, args, kwargs)
    dims = t.as_constant([*args[1:], *[kwargs[name] for name in kwargs]] or [0])
    parts = [t.realize(x.rows if type(x) is Stacked else x) for x in items]
    if kwargs.keys() - {"dim", "axis"} or [*map(type, dims)] != [int] or {*map(type, parts)} != {StandIn}:
        t.heap.refuse_sealed(items)
    _expect_trips(t, items)
    is_many = [type(x) is Stacked for x in items]
    if not _gives_contiguous(t, function, [*map(_sample, items, parts)], dims[0]):
        t.heap.refuse_sealed(items)

    def call(function: object, *args: object) -> StandIn:
        return cast(StandIn, t.recorder.call(function, args, {}))

    is_stack = function is torch.stack
    dim = dims[0] % (parts[0].ndim + is_stack)
    pieces = []
    for part, many in zip(parts, is_many, strict=True):
        piece = call(torch.movedim, part, 0, dim) if many else call(torch.unsqueeze, part, dim) if is_stack else part
        pieces.append(call(torch.flatten, piece, dim, dim + 1) if many and not is_stack else piece)
    return call(torch.Tensor.contiguous, call(torch.cat, pieces, dim))


def _sample(item: object, part: StandIn) -> StandIn:
    return StandIn(item.like if type(item) is Stacked and item.like else part._meta)


def _gives_contiguous(t: Trace, function: Callable[..., object], samples: Sequence[StandIn], dim: int) -> bool:
    """Whether eager accepts tensors like these, and does not lay its result out channels last."""
    try:
        return bool(t.recorder.run(Tracer(), function, (samples, dim), {}).is_contiguous())
    except Unsupported:
        return False


for _function in (torch.stack, torch.cat, torch.concat, torch.concatenate):
    handler(_function)(functools.partial(_joined, _function))
