"""Learns an operator's results by running it, for want of a rule. Stored guards name this module."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import torch
from torch._ops import OpOverload

from pycompile.errors import Unsupported
from pycompile.graph import TensorMeta, leaves, leaves_of, map_leaves
from pycompile.graph.ir import Meta, filled_like, map_results
from pycompile.records import NamedTuple
from pycompile.symbolic.expr import Expr, Size, Symbol, evaluate
from pycompile.symbolic.scope import specialize
from pycompile.tracing.schemas import OnCopies, is_view, named_arguments, underlying

T = TypeVar("T")
Point = dict[Symbol, int]  # a value for each symbol

REFUSALS = (RuntimeError, IndexError, ValueError, Unsupported)
MAX_VERDICTS = 4096  # that one guard remembers


def infer_by_running(
    op: OpOverload | OnCopies,
    args: Sequence[object],
    kwargs: dict[str, object],
    on_meta: bool,
    fix: Callable[[Size], int] = specialize,
) -> Meta:
    """Runs the operator on zeros, which is exact, or on the meta device. `fix` makes sizes concrete."""
    tensors = leaves_of(TensorMeta, (args, kwargs))
    device = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
    assert isinstance(device, torch.device)

    def example(name: str, leaf: object) -> object:
        if isinstance(leaf, torch.Generator):
            return None if on_meta else torch.Generator(leaf.device)
        if not isinstance(leaf, TensorMeta):
            return fix(leaf) if isinstance(leaf, Expr) else leaf
        value = 1 if name.endswith("pivots") else 0  # they count from one, and LAPACK does not check them
        return filled_like(leaf._replace(device=torch.device("meta")) if on_meta else leaf, value, fix)

    def describe(result: object) -> Meta:
        if result is None or (type(result) is int and fix is not specialize):
            return result
        if type(result) is not torch.Tensor or result.layout != torch.strided or result.is_quantized:
            raise Unsupported(f"{op} returns something other than dense tensors")
        if result.is_conj() or result.is_neg():
            raise Unsupported(f"{op} returns a lazily conjugated or negated tensor")
        offset: Size = 0
        if not isinstance(op, OnCopies) and is_view(op):
            viewed = tensors[0]
            if fix(viewed.offset * viewed.dtype.itemsize % result.itemsize):  # the example began at 0
                raise Unsupported(f"{op} is given a tensor that starts inside one of the result's elements")
            offset = int(result.storage_offset()) + viewed.offset * viewed.dtype.itemsize // result.itemsize
        elif "unsafe" not in str(op) and result.untyped_storage()._cdata in storages:
            # The unsafe views hide their aliasing by design, where nothing can notice it.
            raise Unsupported(f"{op} returns its argument, though its schema promises a new tensor")
        return TensorMeta(
            tuple(result.shape), result.dtype, device if on_meta else result.device, result.stride(), offset
        )

    named = named_arguments(underlying(op), args, kwargs)
    options = {name: map_leaves(functools.partial(example, name), value) for name, value in named.items()}
    examples = [options.pop(name) for name in list(options)[: len(args)]]
    options |= {"device": "meta"} if on_meta and "device" in kwargs else {}
    storages = [] if on_meta else [x.untyped_storage()._cdata for x in leaves_of(torch.Tensor, examples)]
    return map_results(describe, op(*examples, **options))


def map_sizes(function: Callable[[Size], Size], value: T) -> T:
    """The same arguments or results, with the function applied to each symbolic size."""

    def change(leaf: object) -> object:
        if not isinstance(leaf, TensorMeta):
            return function(leaf) if isinstance(leaf, Expr) else leaf
        shape, strides = (tuple(map(function, sizes)) for sizes in (leaf.shape, leaf.strides))
        return leaf._replace(shape=shape, strides=strides, offset=function(leaf.offset))

    return cast(T, map_leaves(change, value))


class DryRun(NamedTuple):
    """A call whose sizes are symbolic."""

    op: OpOverload | OnCopies
    args: tuple[object, ...]
    kwargs: dict[str, object]
    on_meta: bool

    def at(self, point: Point) -> Meta:
        args, kwargs = map_sizes(lambda size: evaluate(size, point), (self.args, self.kwargs))
        return infer_by_running(self.op, args, kwargs, self.on_meta)


def _essentials(result: object) -> object:
    """Without the strides that no element depends on."""
    if not isinstance(result, TensorMeta):
        return result
    pairs = zip(result.shape, result.strides, strict=True)
    return result._replace(strides=tuple(step for size, step in pairs if size != 1 and 0 not in result.shape))


def agree(symbolic: Meta, found: Meta, point: Point) -> bool:
    expected = map_sizes(lambda size: evaluate(size, point), symbolic)
    return [*map(_essentials, leaves(expected))] == [*map(_essentials, leaves(found))]


class ShapeGuard:
    """Tells whether eager accepts a call at given values of its symbols, and gives results of the expected shapes."""

    def __init__(self, run: DryRun, results: Meta, symbols: Sequence[Symbol], tried: Sequence[Point]) -> None:
        self.run = run
        self.results = results
        self.symbols = symbols
        self.verdicts = {tuple(point[symbol] for symbol in symbols): True for point in tried}
        self.__name__ = f"{run.op} gives the expected shapes"

    def __call__(self, *values: int) -> bool:
        if (verdict := self.verdicts.get(values)) is None:
            if len(self.verdicts) >= MAX_VERDICTS:
                self.verdicts.clear()
            verdict = self.verdicts[values] = self._holds(dict(zip(self.symbols, values, strict=True)))
        return verdict

    def _holds(self, point: Point) -> bool:
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
                return agree(self.results, self.run.at(point), point)
        except REFUSALS:
            return False
