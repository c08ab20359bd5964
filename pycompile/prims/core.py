"""What a primitive is, and the values that decompositions compute with."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from pycompile.graph import Graph, Node, TensorMeta, map_leaves
from pycompile.graph.operators import Kind, Operator
from pycompile.symbolic.expr import Size

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
BOOL = frozenset({torch.bool})
DTYPES = FLOATS | INTEGERS | BOOL  # the real ones
COMPLEX = frozenset({torch.complex64, torch.complex128})
INEXACT = FLOATS | COMPLEX
ELEMENTS = DTYPES | COMPLEX  # all that kernels can hold

FUNCTION_COST = 15  # of a function such as exp, in simple vector instructions

# The shape of a view, and a function from an index of it to the index of the same element in its operand.
IndexMap = tuple[Sequence[Size], Callable[[Sequence[Size]], Sequence[Size]]]

PRIMS: dict[str, Prim] = {}


class Declined(Exception):
    """A decomposition does not cover these arguments. The operator stays an ATen call, which also reports misuse."""


def require(condition: object) -> None:
    """Declines the call unless the condition holds."""
    if not condition:
        raise Declined


@dataclasses.dataclass(eq=False, repr=False)
class Prim(Operator):
    """A primitive operator. Calling it adds a node to the graph that is being built."""

    name: str
    kind: Kind
    infer: Callable[..., TensorMeta]  # the shape and type rule
    impl: Callable[..., torch.Tensor | None]  # the same computation on real tensors
    prepare: Callable[..., tuple[object, ...]] | None = None  # brings loose arguments into the form that `infer` takes
    index_map: Callable[..., IndexMap] | None = None  # for views
    cost: int = FUNCTION_COST  # of one element of an elementwise primitive, in simple vector instructions
    checks_integers: bool = False  # whether it fails for some integer operands, as for a zero divisor
    keeps_range: bool = False  # whether its result always fits its operands' dtype, and so needs no narrowing
    combine: Prim | None = None  # for reductions and scans: the elementwise primitive that joins two values

    def __post_init__(self) -> None:
        PRIMS[self.name] = self

    @property
    def has_effect(self) -> bool:
        return self.kind in (Kind.RANDOM, Kind.CHECK, Kind.WRITE)

    @property
    def combiner(self) -> Prim:
        """Its `combine`, for a primitive that is known to be a reduction or a scan."""
        assert self.combine is not None, f"{self} combines nothing"
        return self.combine

    def may_fail(self, dtype: torch.dtype) -> bool:
        """Whether it checks its operands, given the dtype of its result."""
        return self.checks_integers and dtype in INTEGERS

    def __repr__(self) -> str:
        return f"prims.{self.name}"

    def __call__(self, *args: object) -> Value:
        args = self.prepare(*args) if self.prepare else args
        meta = self.infer(*map_values(lambda value: value.meta, args))
        return Value(_graph.get().add(self, map_values(lambda value: value.node, args), None, meta))


def _operator(name: str, swap: bool = False) -> Callable[[Value, object], Value]:
    return (lambda self, other: PRIMS[name](other, self)) if swap else lambda self, other: PRIMS[name](self, other)


class Value:
    """A tensor in the graph being built. Its operators broadcast and accept numbers, but never promote."""

    __slots__ = ("meta", "node")

    def __init__(self, node: Node, meta: TensorMeta | None = None) -> None:
        self.node = node
        self.meta = meta or node.tensor

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.meta.shape

    @property
    def ndim(self) -> int:
        return self.meta.ndim

    @property
    def dtype(self) -> torch.dtype:
        return self.meta.dtype

    @property
    def device(self) -> torch.device:
        return self.meta.device

    def to(self, dtype: torch.dtype) -> Value:
        return self if dtype == self.dtype else PRIMS["convert"](self, dtype)

    def widened(self) -> Value:
        """The tensor in the dtype that eager computes in: float32 for the 16-bit floats."""
        return self.to(compute_dtype(self.dtype))

    def __neg__(self) -> Value:
        return PRIMS["neg"](self)

    def __invert__(self) -> Value:
        return PRIMS["bitwise_not"](self)

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)
    __and__, __or__, __xor__ = _operator("bitwise_and"), _operator("bitwise_or"), _operator("bitwise_xor")


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def map_values(function: Callable[[Value], object], tree: object) -> Any:
    """The same nesting, with the function applied to each `Value`."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Value) else leaf, tree)


_graph: contextvars.ContextVar[Graph] = contextvars.ContextVar("graph")


@contextlib.contextmanager
def building(graph: Graph) -> Iterator[Graph]:
    """A context in which calling a primitive adds a node to `graph`."""
    token = _graph.set(graph)
    try:
        yield graph
    finally:
        _graph.reset(token)
