"""Builds a backward that computes its forward again: the torch calls, and then autograd's engine, as one graph.

It is compiled like any other graph. So with `create_graph` it has a backward of its own, and so on to any order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from pycompile.autograd.forward import Autograd, ForwardTrace, simplified, trace_forward
from pycompile.autograd.runtime.rerun_variants import Request, Rerun
from pycompile.autograd.runtime.wrappers import ResultKind, base_or_self
from pycompile.errors import Unsupported
from pycompile.graph import Graph, Modes, Node, TensorMeta, leaves_of, nodes_in
from pycompile.graph.attention import with_math_attention
from pycompile.graph.convention import Staged
from pycompile.graph.gradients import gradients
from pycompile.graph.operators import Target
from pycompile.graph.regions import inline_regions
from pycompile.records import NamedTuple
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Expr, Symbol, as_atom
from pycompile.symbolic.scope import Scope
from pycompile.tracing.modes import tracing_state
from pycompile.tracing.saved_tensors import history_of
from pycompile.tracing.standin import describe_value


class RerunBuilder(NamedTuple):
    """What it takes, beside the torch calls, to build such a backward in a later process."""

    stage: Callable[[Graph, ForwardTrace], Staged]
    scope: Scope
    are_leaves: list[bool]  # by input
    written: list[int]
    cloned: list[int]  # the inputs that a snapshot has dense copies of
    results: list[tuple[ResultKind, int, TensorMeta]]

    def __call__(self, calls: Graph, request: Request, sizes: Sequence[int]) -> Rerun:
        """`sizes` are the present values of the inputs that are no tensors, which become the example."""
        if self.scope.data_symbols:
            raise Unsupported("some of its sizes depend on data")
        numbers = [x.meta for x in calls.inputs if isinstance(x.meta, (int, Expr))]
        scope = self.scope.with_example(dict(zip(_symbols(self.scope, numbers), sizes, strict=True)))
        symbols = _symbols(scope, numbers)
        known = set(scope.conditions)
        are_leaves = [is_leaf or position in request.toggled for position, is_leaf in enumerate(self.are_leaves)]
        flags = [*map(Autograd, request.tracked, are_leaves)]
        flags += [Autograd(requires_grad, is_leaf=False) for _, requires_grad in request.roots]
        with scope.entered(), tracing_state(), torch._C._DisableAutocast():
            graph, engine = self._graph(with_math_attention(inline_regions(calls)), request)
            engine.meta = describe_value(_gradients_of(graph, engine, flags))
            found = graph.unpack(engine)
            assert isinstance(found, tuple)
            graph.outputs = [*nodes_in(found)]
            run, fallbacks = self.stage(graph, trace_forward(graph, flags))()
        given = [leaf for leaf, gradient in zip(request.leaves, found, strict=True) if gradient is not None]
        conditions = [condition for condition in scope.conditions if condition not in known]
        return Rerun(run, given, symbols, conditions, fallbacks)

    def _graph(self, calls: Graph, request: Request) -> tuple[Graph, Node]:
        """It takes the inputs and then the tangents. The node that runs the engine is also given."""
        graph = Graph()
        modes = Modes.current()._replace(grad=True)

        def add(target: Target, *args: object) -> Node:
            node = graph.add(target, args, None, None)  # type: ignore[arg-type]
            node.modes = modes
            return node

        new = {node: graph.add_input(node.meta) for node in calls.inputs}
        inputs = list(graph.inputs)
        for position in self.cloned:
            meta = simplified(inputs[position].meta)
            assert isinstance(meta, TensorMeta)
            inputs[position].meta = meta._replace(strides=layouts.preserved(meta.shape, meta.strides))
        graph.provenance = calls.nodes[0].provenance
        for position in request.toggled:
            add(torch.Tensor.requires_grad_, inputs[position], request.requires_grad[position])
        for position in self.written:
            new[calls.inputs[position]] = add(torch.clone, inputs[position])
        for node in calls.nodes:
            new[node] = graph.add_like(node, new.__getitem__)
        graph.provenance = calls.nodes[-1].provenance
        roots, tangents = [], []
        for root, _ in request.roots:
            kind, position, meta = self.results[root]
            node = new[(calls.inputs if kind is ResultKind.INPUT else calls.output_nodes)[position]]
            roots.append(add(base_or_self, node) if kind is ResultKind.BASE else node)
            tangents.append(graph.add_input(meta.like(meta.shape)))
        leaves = [inputs[position] for position in request.leaves]
        # Where a node has saved a leaf itself, its backward goes by the leaf's present flag.
        for position in request.toggled:
            add(torch.Tensor.requires_grad_, inputs[position], not request.requires_grad[position])
        engine = add(gradients, roots, tangents, leaves, True, request.create_graph)
        for position in request.toggled:
            add(torch.Tensor.requires_grad_, inputs[position], True)
        return graph, engine


def _gradients_of(graph: Graph, engine: Node, flags: Sequence[Autograd]) -> object:
    """The stand-ins that the engine gives. Where eager raises, now or later, only a replay raises alike."""
    try:
        found = trace_forward(graph, flags).values[engine]
    except RuntimeError as error:
        raise Unsupported(f"it fails: {error}") from error
    if any(node.name() == "torch::autograd::Error" for node in history_of(leaves_of(torch.Tensor, found))):
        raise Unsupported("a custom autograd Function is differentiable only once")
    return found


def _symbols(scope: Scope, numbers: Sequence[int | Expr]) -> list[Symbol | None]:
    """The symbol that each number is, if the scope has not solved it for others."""
    atoms = [as_atom(scope.simplify(number)) for number in numbers]
    return [atom if isinstance(atom, Symbol) else None for atom in atoms]
