"""The bodies of loops and branches, as graphs of torch calls: what they take, what they give, and their derivatives."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Container, Sequence
from typing import cast

import torch
from torch._ops import OpOverload
from torch.autograd.function import FunctionCtx
from torch.utils._python_dispatch import _pop_mode_temporarily

from pycompile.graph import Graph, Modes, Node, TensorMeta
from pycompile.graph.gradients import gradients
from pycompile.graph.interpreter import Interpreter, call_target
from pycompile.graph.ir import Argument, Meta
from pycompile.graph.nested import Nested, copy_in_order
from pycompile.graph.operators import Target
from pycompile.graph.randomness import is_random
from pycompile.records import NamedTuple
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Expr
from pycompile.symbolic.node import to_torch
from pycompile.symbolic.scope import current_scope
from pycompile.tracing.saved_tensors import history_of
from pycompile.tracing.schemas import aten
from pycompile.tracing.standin import StandIn, input_stand_in
from pycompile.tracing.tracer import Args, Kwargs, Tracer

# Their results are kept for the backward, which computes the rest of a body again.
PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.convolution)


def row_of(meta: TensorMeta) -> TensorMeta:
    return meta._replace(shape=meta.shape[1:], strides=meta.strides[1:], offset=0)


def input_metas(op: Nested, operands: Sequence[TensorMeta]) -> list[TensorMeta]:
    """The tensors that a body takes, given those of a call."""
    metas = [x.like(x.shape, order=order) for x, order in zip(operands[: op.carried], op.orders, strict=False)]
    metas += map(row_of, operands[op.carried :][: op.scanned])
    return [meta._replace(offset=0) for meta in (*metas, *operands[len(metas) :])]


class Probe(Tracer):
    """One run of a body on new stand-ins, which leaves no trace in the graph around it."""

    def __init__(self, body: Graph, metas: Sequence[TensorMeta], flags: Sequence[bool]) -> None:
        super().__init__()
        self.calls: list[Node] = []  # of ATen's operators
        self.values: dict[Node, object] = {}
        self.products: list[Node] = []
        self.draws: list[Node] = []
        simplify = current_scope().simplify
        sizes = [to_torch(simplify(x.meta)) if isinstance(x.meta, Expr) else x.meta for x in body.inputs[len(metas) :]]
        with _pop_mode_temporarily() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext():
            self.inputs = [input_stand_in(meta, flag, is_leaf=False) for meta, flag in zip(metas, flags, strict=True)]
            with self:
                self.outputs = cast("list[StandIn]", Interpreter(body, self._call)(*self.inputs, *sizes))

    def _call(self, node: Node, args: Sequence[object], kwargs: Kwargs) -> object:
        start = len(self.calls)
        self.values[node] = call_target(node, args, kwargs)
        if any(getattr(x.target, "overloadpacket", None) in PRODUCTS for x in self.calls[start:]):
            self.products.append(node)
        if any(map(is_random, [node, *self.calls[start:]])):
            self.draws.append(node)
        return self.values[node]

    def __torch_dispatch__(
        self, func: OpOverload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        self.calls.append(Node(func, args, kwargs or {}, None))  # type: ignore[arg-type]
        return super().__torch_dispatch__(func, types, args, kwargs)

    @property
    def is_self_contained(self) -> bool:
        """Whether the body can be a nested plan: its memory is reused, and its backward runs it again."""
        is_addressed = any(memory.addressed and memory.is_input for memory in self.touched)
        is_conjugated = any(x._memory is copy for x in self.outputs for copy, _ in self.conjugates)  # in eager, lazily
        return not (self.met_custom_operator or self.met_wrapper or is_addressed or is_conjugated)

    def can_keep_draws(self) -> bool:
        """Whether each random call gives one tensor without gradients: a new one, or by its name its first operand."""
        for node in self.draws:
            value = self.values[node]
            if not isinstance(value, StandIn) or value.requires_grad or not isinstance(node.meta, TensorMeta):
                return False
            operands = [self.values.get(x) for x in node.operands]
            writes = node.operator.name.endswith("_")
            if node.subgraphs or writes != any(x is value for x in operands) or value._memory.is_input:
                return False
        return True

    def covered_by(self, positions: Sequence[int]) -> set[int]:
        """The outputs that get a gradient from these others, so that zeros do no harm in place of one of their own."""
        reached = history_of([self.outputs[at] for at in positions])
        return {at for at, output in enumerate(self.outputs) if output.grad_fn in reached}

    def kept_products(self) -> list[Node]:
        """The calls with a product in them whose results a stack of contiguous rows can stand for."""
        values = [(node, self.values[node]) for node in self.products]
        return [
            node
            for node, x in values
            if isinstance(x, StandIn) and not x._memory.writes and not x._memory.is_input and x.is_contiguous()
        ]


class _Known(torch.autograd.Function):
    """Gives a tensor's value from memory, and its gradient to the calls that compute it, which then need not run."""

    @staticmethod
    def forward(ctx: FunctionCtx, computed: torch.Tensor, known: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return known.clone()

    @staticmethod
    def backward(ctx: FunctionCtx, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        return grads[0], None


def known(computed: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return cast(torch.Tensor, _Known.apply(computed, value))


def drawn(tensor: torch.Tensor) -> torch.Tensor:
    """Marks the result of a random call, which a backward takes from memory."""
    return tensor.clone()


def redrawn(kept: torch.Tensor, order: Sequence[int], target: torch.Tensor | None) -> torch.Tensor:
    """Stands for a random call, which may have written to a target."""
    return copy_in_order(kept, order) if target is None else target.copy_(kept)


def differentiable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.requires_grad else tensor.detach().requires_grad_()


class Replay(NamedTuple):
    """What a `Derivative` has computed again of a body, by position among its inputs and its outputs."""

    inputs: list[Node]
    outputs: list[Node]


class Derivative:
    """The body of a backward under construction. It runs a body's calls again, and then autograd's engine."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.modes = Modes.current()._replace(grad=True)

    def inputs(self, metas: Sequence[Meta]) -> list[Node]:
        return [self.graph.add_input(meta) for meta in metas]

    def add(self, target: Target, *args: Argument, meta: Meta = None) -> Node:
        node = self.graph.add(target, args, None, meta)
        node.modes = self.modes
        return node

    def replay(self, body: Graph, inputs: Sequence[Node], wanted: Container[int], kept: dict[Node, Node]) -> Replay:
        """The inputs at the `wanted` positions require gradients. `kept` gives the results of some calls."""
        self.graph.provenance = body.nodes[-1].provenance._replace(backward=1) if body.nodes else self.graph.provenance
        inputs = [self.add(differentiable, x) if at in wanted else x for at, x in enumerate(inputs)]
        new = dict(zip(body.inputs, inputs, strict=True))
        marks = {node.operand(0): node for node in kept if node.target is drawn}
        for node in body.nodes:
            if node in marks:
                target = new[node.operand(0)] if node.operator.name.endswith("_") else None
                new[node] = self.add(redrawn, kept[marks[node]], layouts.order_of(node.tensor.strides), target)
                continue
            new[node] = self.graph.add_like(node, new.__getitem__)
            new[node].provenance = node.provenance._replace(backward=1)  # the forward has made its checks
            if node in kept:
                new[node] = self.add(known, new[node], kept[node])
        return Replay(inputs, [new[node] for node in body.output_nodes])

    def gradients(self, seeds: Sequence[tuple[Node, Node]], targets: Sequence[Node]) -> list[Node | None]:
        """For pairs of an output and its gradient, the gradient of each target, or None if it gets none."""
        if not seeds:
            return [None] * len(targets)
        roots, values = zip(*seeds, strict=True)
        engine = self.add(gradients, roots, values, targets, True, torch.is_grad_enabled())
        metas = [x.meta for x in self.graph.inputs if isinstance(x.meta, TensorMeta)]
        found = cast("Sequence[StandIn | None]", Probe(self.graph, metas, [False] * len(metas)).values[engine])
        return [None if x is None else self.add(operator.getitem, engine, at) for at, x in enumerate(found)]
