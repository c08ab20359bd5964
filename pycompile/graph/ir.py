"""The graph: nodes in execution order, each with a target, arguments and a description of its result."""

from __future__ import annotations

import dataclasses
import linecache
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from operator import getitem
from types import EllipsisType
from typing import Any, TypeAlias, TypeGuard, TypeVar, overload

import torch
from torch._ops import OpOverload

from pycompile.graph import failures
from pycompile.graph.modes import Modes
from pycompile.graph.operators import Kind, Operator, Target, operator_of
from pycompile.records import NamedTuple
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Size, hint, product
from pycompile.symbolic.real import SymbolicFloat
from pycompile.symbolic.scope import depends_on_data

T = TypeVar("T")

DATA_DEPENDENT = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class TensorMeta(NamedTuple):
    """A tensor without its data. `offset` counts from the first element of the tensor that this one views."""

    shape: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device
    strides: tuple[Size, ...]
    offset: Size = 0

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return product(self.shape)

    def like(
        self, shape: Iterable[Size], dtype: torch.dtype | None = None, order: Sequence[int] | None = None
    ) -> TensorMeta:
        """A new dense tensor on the same device."""
        shape = tuple(shape)
        return TensorMeta(shape, dtype or self.dtype, self.device, layouts.dense(shape, order))


# What a node's result is known to be. Of several results, `operator.getitem` picks one.
Meta: TypeAlias = "TensorMeta | Size | SymbolicFloat | complex | Sequence[Meta] | None"
Constant: TypeAlias = (
    complex | str | type | EllipsisType | torch.Tensor | torch.dtype | torch.device | torch.layout | torch.memory_format
)
Immediate: TypeAlias = "Size | SymbolicFloat | Constant | None"  # an argument that no node computes
Nested: TypeAlias = "T | slice | Sequence[Nested[T]]"  # as a call's arguments are
Argument: TypeAlias = "Nested[Node | Immediate]"
Unpacked: TypeAlias = "Node | tuple[Unpacked | None, ...]"  # a node for each of a call's results


def filled_like(meta: TensorMeta, value: float, fix: Callable[[Size], int] = hint) -> torch.Tensor:
    """A real tensor with these strides. `fix` makes sizes concrete."""
    shape = [*map(fix, meta.shape)]
    strides = [*map(fix, meta.strides)]
    extent = 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    return torch.full((extent,), value, dtype=meta.dtype, device=meta.device).as_strided(shape, strides)


class Origin(NamedTuple):
    """A line of the user's program. It serves only messages, logs and profiles."""

    file: str
    line: int
    function: str
    module: str = ""  # the innermost that is running

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


class Provenance(NamedTuple):
    """Which part of the program a node belongs to. A pass must hand it on to the nodes that it makes of that one."""

    origin: Origin | None = None
    break_step: int = 0  # where capture must stop to leave this call out of the graph
    checkpoint: int = 0  # numbers the `Checkpoint` whose body it was inlined from, if any
    backward: int = 0  # numbers the backward that it is part of, if any
    is_switched: bool = False  # whether it is an ATen call that was made under switches that the frame has changed


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node:
    """One call, or an input if it has no target."""

    target: Target | None  # `operator` describes it
    args: tuple[Argument, ...]
    kwargs: dict[str, Argument]
    meta: Meta  # `tensor` narrows it to the usual case
    provenance: Provenance = Provenance()  # noqa: RUF009
    modes: Modes | None = None  # only torch calls depend on modes

    @property
    def origin(self) -> Origin | None:
        return self.provenance.origin

    @property
    def operator(self) -> Operator:
        """The typed description of what it calls."""
        assert self.target is not None, "an input calls nothing"
        return operator_of(self.target)

    @property
    def kind(self) -> Kind | None:
        """That of its operator, or None for an input."""
        return None if self.target is None else self.operator.kind

    @property
    def tensor(self) -> TensorMeta:
        """Its `meta`, for a node that is known to give one tensor."""
        assert isinstance(self.meta, TensorMeta), f"expected a tensor, not {self.meta}"
        return self.meta

    def operand(self, position: int) -> Node:
        """A positional argument that is known to be a node."""
        argument = self.args[position]
        assert isinstance(argument, Node), f"expected a node, not {argument}"
        return argument

    @property
    def operands(self) -> list[Node]:
        """The nodes among its arguments, in order."""
        found: list[Node] = []
        _collect(Node, (*self.args, *self.kwargs.values()) if self.kwargs else self.args, found)
        return found

    def arguments_with(
        self, operand: Callable[[Node], T]
    ) -> tuple[tuple[Nested[T | Immediate], ...], dict[str, Nested[T | Immediate]]]:
        """Its arguments and keywords, with the function applied to each node."""
        args = tuple(_mapped(operand, Node, self.args))
        return args, map_nodes(operand, self.kwargs) if self.kwargs else {}  # type: ignore[return-value]

    @property
    def subgraphs(self) -> Mapping[str, Graph]:
        return self.target.subgraphs if isinstance(self.target, HigherOrderOperator) else {}

    @property
    def reveals_size(self) -> bool:
        """Whether it is where a size that depends on data becomes known."""
        op = self.target
        if not isinstance(op, OpOverload) or op is torch.ops.aten.index.Tensor:
            return False
        lacks_tag = op is torch.ops.aten._unique.default  # in torch 2.11
        if not lacks_tag and not any(tag in DATA_DEPENDENT for tag in op.tags):
            return False
        sizes = [x.shape if isinstance(x, TensorMeta) else getattr(x, "bits", x) for x in leaves(self.meta)]
        return any(map(depends_on_data, leaves(sizes)))

    @property
    def has_effect(self) -> bool:
        """Whether the node must run even if nothing uses its result."""
        if isinstance(self.target, OpOverload) and (self.meta is None or self.reveals_size):
            return True
        return self.target is not None and self.operator.has_effect

    @property
    def may_fail(self) -> bool:
        """Whether it is a forward ATen call that checks values. Eager raises even if nothing uses the result."""
        if self.target is None or self.provenance.backward:
            return False
        op = self.operator.overload
        return op is not None and failures.may_fail(op, self.args, self.meta)


class HigherOrderOperator(Operator):
    """An operator that runs graphs of its own: a custom autograd Function, control flow or a checkpoint."""

    kind = Kind.HIGHER_ORDER

    @property
    def subgraphs(self) -> Mapping[str, Graph]:
        """Its graphs, by their roles."""
        raise NotImplementedError


class Graph:
    """Nodes in execution order. Each symbol is revealed by the `meta` of an input, or of an earlier node."""

    def __init__(self) -> None:
        self.inputs: list[Node] = []
        self.nodes: list[Node] = []
        self.outputs: list[Argument] = []
        self.provenance = Provenance()  # given to the nodes added from now on

    @classmethod
    def of(cls, inputs: Iterable[Node], nodes: Iterable[Node], outputs: Iterable[Argument]) -> Graph:
        """A copy of a part of another graph."""
        graph = cls()
        new = {node: graph.add_input(node.meta) for node in inputs}
        for node in nodes:
            new[node] = graph.add_like(node, new.__getitem__)
        graph.outputs = map_nodes(new.__getitem__, list(outputs))
        return graph

    @property
    def output_nodes(self) -> list[Node]:
        """Its outputs, for a graph whose outputs are all known to be nodes."""
        nodes = [output for output in self.outputs if isinstance(output, Node)]
        assert len(nodes) == len(self.outputs), "expected only nodes as outputs"
        return nodes

    def origins(self) -> list[Origin]:
        return list(dict.fromkeys(node.origin for node in self.nodes if node.origin))

    def add_input(self, meta: Meta) -> Node:
        self.inputs.append(Node(None, (), {}, meta))
        return self.inputs[-1]

    def add(self, target: Target, args: Sequence[Argument], kwargs: dict[str, Argument] | None, meta: Meta) -> Node:
        self.nodes.append(Node(target, tuple(args), kwargs or {}, meta, self.provenance))
        return self.nodes[-1]

    def add_like(self, node: Node, operand: Callable[[Node], Argument]) -> Node:
        """A copy of another graph's node. `operand` gives the counterpart of each node that it uses."""
        args, kwargs = node.arguments_with(operand)
        self.nodes.append(Node(node.target, args, kwargs, node.meta, node.provenance, node.modes))
        return self.nodes[-1]

    def unpack(self, node: Node) -> Unpacked:
        """The node itself, or a tuple with a node for each of its several results."""
        if not is_sequence(node.meta):
            return node
        return tuple(
            None if meta is None else self.unpack(self.add(getitem, (node, index), None, meta))
            for index, meta in enumerate(node.meta)
        )

    def users(self) -> dict[Node, list[Node]]:
        users: dict[Node, list[Node]] = {node: [] for node in (*self.inputs, *self.nodes)}
        for node in self.nodes:
            for operand in dict.fromkeys(node.operands):
                users[operand].append(node)
        return users

    def remove_dead_nodes(self) -> Graph:
        """Dead-code elimination, in place. The graph must be functional."""
        live = set(nodes_in(self.outputs))
        for node in reversed(self.nodes):
            if node in live or node.has_effect or node.may_fail:
                live.add(node)
                live.update(node.operands)
        self.nodes = [node for node in self.nodes if node in live]
        return self


def is_custom_operator(target: Target | None) -> bool:
    """Whether the target, after unwrapping, is an operator outside `aten`."""
    return target is not None and operator_of(target).kind is Kind.CUSTOM


@overload
def is_sequence(value: Meta) -> TypeGuard[Sequence[Meta]]: ...
@overload
def is_sequence(value: Argument) -> TypeGuard[Sequence[Argument]]: ...
@overload
def is_sequence(value: object) -> TypeGuard[Sequence[object]]: ...
def is_sequence(value: object) -> bool:
    """Whether the value is a list or a tuple of arguments or results."""
    return _NESTINGS[type(value)] in (list, tuple)


class _Nestings(dict[type, type | None]):
    """For each class, the kind of container that it is among arguments and results, or None for that of a leaf.

    Every pass walks the arguments of every node, and one lookup is much faster than a chain of `isinstance`.
    """

    def __missing__(self, cls: type) -> type | None:
        kind = next((kind for kind in (list, tuple, dict, slice) if issubclass(cls, kind)), None)
        if "<locals>" not in cls.__qualname__:  # which must be free to die
            self[cls] = kind
        return kind


_NESTINGS = _Nestings({TensorMeta: None})


def leaves(value: object) -> Iterator[object]:
    """The values inside nested lists, tuples, dicts and slices."""
    return iter(leaves_of(object, value))


def leaves_of(kind: type[T], value: object) -> list[T]:
    """The leaves that are instances of a class, in order."""
    found: list[T] = []
    _collect(kind, (value,), found)
    return found


def _collect(kind: type[T], values: Iterable[Any], found: list[T]) -> None:
    for value in values:
        if type(value) is kind:
            found.append(value)
        elif (nesting := _NESTINGS[type(value)]) is None:
            if isinstance(value, kind):
                found.append(value)
        elif nesting is slice:
            _collect(kind, (value.start, value.stop, value.step), found)
        elif value:
            _collect(kind, value.values() if nesting is dict else value, found)


def _mapped(function: Callable[[T], object], kind: type[T], values: Iterable[Any]) -> list[Any]:
    """The values, with the function applied to those of their leaves that are instances of a class."""
    results = []
    for value in values:
        nesting = _NESTINGS[type(value)]
        if nesting is None:
            results.append(function(value) if isinstance(value, kind) else value)
        elif nesting is dict:
            results.append(dict(zip(value, _mapped(function, kind, value.values()), strict=True)) if value else {})
        elif nesting is slice:
            results.append(slice(*_mapped(function, kind, (value.start, value.stop, value.step))))
        else:
            results.append(nesting(_mapped(function, kind, value)))
    return results


def nodes_in(value: object) -> list[Node]:
    """The nodes among the leaves, in order."""
    return leaves_of(Node, value)


@overload
def map_leaves(
    function: Callable[[object], T], value: tuple[tuple[object, ...], Mapping[str, object]]
) -> tuple[tuple[Nested[T], ...], dict[str, Nested[T]]]: ...
@overload
def map_leaves(function: Callable[[object], T], value: Mapping[str, object]) -> dict[str, Nested[T]]: ...
@overload
def map_leaves(function: Callable[[object], T], value: Sequence[object]) -> Sequence[Nested[T]]: ...
@overload
def map_leaves(function: Callable[[object], object], value: object) -> object: ...
def map_leaves(function: Callable[[object], object], value: object) -> object:
    """The same nesting, with the function applied to each leaf."""
    return _mapped(function, object, (value,))[0]


@overload
def map_nodes(
    function: Callable[[Node], T], value: tuple[tuple[object, ...], Mapping[str, object]]
) -> tuple[tuple[Nested[T | Immediate], ...], dict[str, Nested[T | Immediate]]]: ...
@overload
def map_nodes(function: Callable[[Node], T], value: list[Argument]) -> list[Nested[T | Immediate]]: ...
@overload
def map_nodes(function: Callable[[Node], T], value: Sequence[Argument]) -> Sequence[Nested[T | Immediate]]: ...
@overload
def map_nodes(function: Callable[[Node], object], value: object) -> object: ...
def map_nodes(function: Callable[[Node], object], value: object) -> object:
    """The same nesting, with the function applied to each node."""
    return _mapped(function, Node, (value,))[0]


def map_results(function: Callable[[object], Meta], results: object) -> Meta:
    """The metadata of a call's results, given a function that describes each one."""
    if is_sequence(results):
        items = [map_results(function, item) for item in results]
        return items if isinstance(results, list) else tuple(items)
    return function(results)


def map_tensors(function: Callable[[TensorMeta], Meta], meta: Meta) -> Meta:
    """The same results, with the function applied to each tensor."""
    if is_sequence(meta):
        items = [map_tensors(function, item) for item in meta]
        return items if isinstance(meta, list) else tuple(items)
    return function(meta) if isinstance(meta, TensorMeta) else meta


def hashable(value: Any) -> Hashable:
    """A key for arguments, which tells 1 from 1.0 and True, and 0.0 from -0.0."""
    nesting = _NESTINGS[type(value)]
    if nesting is tuple or nesting is list:
        return tuple([item if type(item) in (int, Node, TensorMeta) else hashable(item) for item in value])
    if nesting is dict:
        return tuple([(key, hashable(item)) for key, item in value.items()])
    kind: type = type(value)
    return (kind, repr(value)) if isinstance(value, (bool, float, complex)) else value
