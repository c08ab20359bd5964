from __future__ import annotations

import dataclasses
import linecache
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from pycompile.graph import failures
from pycompile.graph.modes import Modes
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Size, hint, product
from pycompile.symbolic.scope import depends_on_data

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


def filled_like(meta: TensorMeta, value: float, fix: Callable[[Size], int] = hint) -> torch.Tensor:
    """A real tensor with these strides. `fix` makes sizes concrete."""
    shape, strides = [*map(fix, meta.shape)], [*map(fix, meta.strides)]
    extent = 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    return torch.full((extent,), value, dtype=meta.dtype, device=meta.device).as_strided(shape, strides)


class Origin(NamedTuple):
    """Where in the user's program a node came from."""

    file: str
    line: int
    function: str
    break_step: int = 0  # where capture must stop to leave this call out of the graph
    checkpoint: int = 0  # numbers the `checkpoint` call that it is inside, if any
    backward: int = 0  # numbers the backward that it is part of, if any

    @property
    def place(self) -> Origin:
        """The line alone."""
        return Origin(*self[:3])

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node:
    """One call, or an input if it has no target. Arguments hold nodes, sizes and constants, possibly nested.

    `meta` describes the result: a `TensorMeta`, a size, None, or a sequence of these for `operator.getitem` to pick
    from.
    """

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    meta: Any
    origin: Origin | None = None
    modes: Modes | None = None  # only torch calls depend on modes

    @property
    def operands(self) -> list[Node]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Node)]

    @property
    def reveals_size(self) -> bool:
        """Whether it is where a size that depends on data becomes known."""
        if not any(tag in DATA_DEPENDENT for tag in self.target.tags) or self.target is torch.ops.aten.index.Tensor:
            return False
        sizes = [x.shape if isinstance(x, TensorMeta) else getattr(x, "bits", x) for x in leaves(self.meta)]
        return any(map(depends_on_data, leaves(sizes)))

    @property
    def has_effect(self) -> bool:
        """Whether the node must run even if nothing uses its result."""
        if isinstance(self.target, torch._ops.OpOverload):
            is_random = torch.Tag.nondeterministic_seeded in self.target.tags
            return self.meta is None or is_random or is_custom_operator(self.target) or self.reveals_size
        return bool(getattr(self.target, "has_effect", False))

    @property
    def may_fail(self) -> bool:
        """Whether it is a forward ATen call that checks values. Eager raises even if nothing uses the result."""
        return not (self.origin and self.origin.backward) and failures.may_fail(self.target, self.args, self.meta)


class Graph:
    """Nodes in execution order. Each symbol is revealed by the `meta` of an input, or of an earlier node."""

    def __init__(self) -> None:
        self.inputs: list[Node] = []
        self.nodes: list[Node] = []
        self.outputs: list[Any] = []
        self.origin: Origin | None = None  # given to the nodes added from now on
        self.bucket_bytes = 0  # if not 0, gradients should arrive in portions of about this size
        self.overwrites: dict[int, int] = {}  # outputs that are new values of inputs, and may be computed in place

    @classmethod
    def of(cls, inputs: Iterable[Node], nodes: Iterable[Node], outputs: Iterable[Any]) -> Graph:
        """A copy of a part of another graph."""
        graph = cls()
        new = {node: graph.add_input(node.meta) for node in inputs}
        for node in nodes:
            new[node] = graph.add_like(node, new.__getitem__)
        graph.outputs = map_nodes(new.__getitem__, list(outputs))
        return graph

    def origins(self) -> list[Origin]:
        return list(dict.fromkeys(node.origin.place for node in self.nodes if node.origin))

    def add_input(self, meta: Any) -> Node:
        self.inputs.append(Node(None, (), {}, meta))
        return self.inputs[-1]

    def add(self, target: Any, args: Sequence[Any], kwargs: dict[str, Any] | None, meta: Any) -> Node:
        self.nodes.append(Node(target, tuple(args), kwargs or {}, meta, self.origin))
        return self.nodes[-1]

    def add_like(self, node: Node, operand: Callable[[Node], Any]) -> Node:
        """A copy of another graph's node. `operand` gives the counterpart of each node that it uses."""
        args, kwargs = map_nodes(operand, (node.args, node.kwargs))
        self.nodes.append(Node(node.target, args, kwargs, node.meta, node.origin, node.modes))
        return self.nodes[-1]

    def unpack(self, node: Node) -> Any:
        """The node itself, or a tuple with a node for each of its several results."""
        if not is_sequence(node.meta):
            return node
        return tuple(
            None if meta is None else self.unpack(self.add(operator.getitem, (node, index), None, meta))
            for index, meta in enumerate(node.meta)
        )

    def users(self) -> dict[Node, list[Node]]:
        users: dict[Node, list[Node]] = {node: [] for node in (*self.inputs, *self.nodes)}
        for node in self.nodes:
            for operand in dict.fromkeys(node.operands):
                users[operand].append(node)
        return users

    def remove_dead_nodes(self) -> Graph:
        """For functional graphs only."""
        live = {leaf for leaf in leaves(self.outputs) if isinstance(leaf, Node)}
        for node in reversed(self.nodes):
            if node in live or node.has_effect or node.may_fail:
                live.add(node)
                live.update(node.operands)
        self.nodes = [node for node in self.nodes if node in live]
        return self


def is_custom_operator(target: Any) -> bool:
    """Also if it is wrapped."""
    while not isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        if (target := getattr(target, "op", None)) is None:
            return False
    namespace = target.namespace if isinstance(target, torch._ops.OpOverload) else str(target).partition(".")[0]
    return namespace not in ("aten", "pycompile")


def is_sequence(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and not isinstance(value, TensorMeta)


def leaves(value: Any) -> Iterator[Any]:
    if is_sequence(value):
        for item in value:
            yield from leaves(item)
    elif isinstance(value, dict):
        yield from leaves(list(value.values()))
    elif isinstance(value, slice):
        yield from leaves((value.start, value.stop, value.step))
    else:
        yield value


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if is_sequence(value):
        items = [map_leaves(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*map_leaves(function, (value.start, value.stop, value.step)))
    return function(value)


def map_nodes(function: Callable[[Node], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Node) else leaf, value)


def hashable(value: Any) -> Any:
    """A key for arguments, which tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if is_sequence(value):
        return tuple(map(hashable, value))
    if isinstance(value, dict):
        return tuple((key, hashable(item)) for key, item in value.items())
    return (type(value), repr(value)) if isinstance(value, (bool, float, complex)) else value
