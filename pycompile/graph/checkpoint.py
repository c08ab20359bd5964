"""`torch.utils.checkpoint`, as a node's target, and the passes that put such nodes into a graph and take them out."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import torch

from pycompile.graph.assumptions import symbols_in
from pycompile.graph.interpreter import Interpreter
from pycompile.graph.ir import Argument, Graph, HigherOrderOperator, Node, Provenance, is_sequence, map_nodes
from pycompile.graph.modes import Modes
from pycompile.graph.randomness import gpus_of
from pycompile.graph.recomputation import run_checkpointed
from pycompile.symbolic.expr import Symbol


@dataclasses.dataclass(eq=False, repr=False)
class Checkpoint(HigherOrderOperator):
    """One call of `checkpoint`. Its body keeps nothing for the backward, which runs it again.

    It takes the function's tensor arguments, and then the other tensors and the sizes that the body uses.
    """

    body: Graph
    name = "torch.utils.checkpoint"
    has_effect = True  # the body may draw random numbers, or fail

    @property
    def subgraphs(self) -> Mapping[str, Graph]:
        return {"body": self.body}

    @functools.cached_property
    def _interpreter(self) -> Interpreter:
        return Interpreter(self.body)

    @functools.cached_property
    def gpus(self) -> list[torch.device]:
        """Those whose generators the body may draw from."""
        return gpus_of(self.body)

    def __call__(self, arguments: Sequence[torch.Tensor], others: Sequence[object]) -> tuple[object, ...]:
        return run_checkpointed(self._interpreter, self.gpus, arguments, others)


@dataclasses.dataclass(eq=False, repr=False)
class CheckpointCall:
    """A call of `checkpoint` whose function has been traced into the graph around it."""

    arguments: Sequence[Node]  # the tensors among the positional ones
    provenance: Provenance
    modes: Modes


# For each node that is inside any, the calls around it, the innermost first.
Enclosing: TypeAlias = Mapping[Node, Sequence[CheckpointCall]]


def outline_checkpoints(
    inputs: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Argument], enclosing: Enclosing
) -> Graph:
    """As `Graph.of`, but the nodes of each checkpoint become the body of one `Checkpoint` node."""
    graph = Graph()
    new = {node: graph.add_input(node.meta) for node in inputs}
    last_use = {operand: position for position, node in enumerate(nodes) for operand in node.operands}
    last_use |= {output: len(nodes) for output in outputs if isinstance(output, Node)}
    known: dict[Symbol, None] = {}
    _revealing(inputs, known)
    end = 0
    for call, group in itertools.groupby(nodes, lambda node: enclosing[node][-1] if node in enclosing else None):
        part = list(group)
        end += len(part)
        sizes = [symbol.expr for symbol in known]
        revealing = _revealing(part, known)
        if call is None:
            for node in part:
                new[node] = graph.add_like(node, new.__getitem__)
            continue
        free = dict.fromkeys(operand for node in part for operand in node.operands if operand in new)
        arguments = [node for node in free if node in call.arguments]
        others = [node for node in free if node not in call.arguments]
        results = [node for node in part if last_use.get(node, 0) >= end or node in revealing]
        size_inputs = [Node(None, (), {}, size) for size in sizes]
        inner = {node: enclosing[node][:-1] for node in part if len(enclosing[node]) > 1}
        body = outline_checkpoints([*arguments, *others, *size_inputs], part, results, inner)

        graph.provenance = call.provenance
        operands: list[list[Argument]] = [[new[node] for node in arguments], [*[new[node] for node in others], *sizes]]
        outlined = graph.add(Checkpoint(body), operands, None, tuple(node.meta for node in results))
        outlined.modes = call.modes
        for index, node in enumerate(results):
            new[node] = graph.add(operator.getitem, (outlined, index), None, node.meta)
    graph.outputs = map_nodes(new.__getitem__, list(outputs))
    return graph


def _revealing(nodes: Sequence[Node], known: dict[Symbol, None]) -> set[Node]:
    """The nodes that first reveal a symbol, which joins `known`. Of several results, the one that is picked does."""
    found = set()
    for node in nodes:
        if not is_sequence(node.meta):
            for symbol, _, _ in symbols_in(node.meta):
                if symbol not in known:
                    known[symbol] = None
                    found.add(node)
    return found


def inline_checkpoints(graph: Graph, enclosing: int = 0) -> Graph:
    """The graph with the bodies in place of its `Checkpoint` nodes, and their calls marked for the partition.

    A call's `provenance.checkpoint` numbers the outermost around it. `enclosing` is that of the graph as a whole.
    """
    if not enclosing and not any(isinstance(node.target, Checkpoint) for node in graph.nodes):
        return graph
    flat = Graph()

    def inline(source: Graph, arguments: Sequence[Argument], number: int) -> list[Argument]:
        new = dict(zip(source.inputs, arguments, strict=True))
        results: dict[Node, list[Argument]] = {}
        for position, node in enumerate(source.nodes, 1):
            if isinstance(node.target, Checkpoint):
                tensors, others = map_nodes(new.__getitem__, node.args)
                assert is_sequence(tensors) and is_sequence(others)
                results[node] = inline(node.target.body, [*tensors, *others], number or position)
            elif node.target is operator.getitem and node.operand(0) in results:
                index = node.args[1]
                assert isinstance(index, int)
                new[node] = results[node.operand(0)][index]
            else:
                new[node] = copy = flat.add_like(node, new.__getitem__)
                copy.provenance = node.provenance._replace(checkpoint=number)
        return map_nodes(new.__getitem__, source.outputs)

    flat.outputs = inline(graph, [flat.add_input(node.meta) for node in graph.inputs], enclosing)
    return flat
