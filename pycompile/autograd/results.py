"""What a functional graph must compute, and the epilogue that turns that into eager's effects and aliases."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple, cast

import torch

from pycompile.autograd.forward import ForwardTrace
from pycompile.autograd.runtime.wrappers import (
    ResultKind,
    copy_each,
    copy_each_unnoticed,
    copy_unnoticed,
    followed_by,
    with_grad,
)
from pycompile.autograd.views import base_of, chain_of
from pycompile.errors import Unsupported
from pycompile.graph import Graph, Node, leaves
from pycompile.graph.assumptions import symbols_in
from pycompile.graph.interpreter import Interpreter
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Expr
from pycompile.symbolic.scope import depends_on_data
from pycompile.tracing.standin import StandIn


class Result(NamedTuple):
    """A tensor that the functional graph computes."""

    node: Node
    tensor: StandIn
    differentiable: bool
    kind: ResultKind
    position: int  # among the outputs or the inputs of the torch calls
    in_place: bool = False  # whether it is an input that the graph may write to directly


def collect_results(forward: ForwardTrace, partly_written: Container[Node]) -> Results:
    results = Results(forward)
    results.write_back(forward, partly_written)
    sharers = Counter(output._memory for output in forward.outputs)
    for position, output in enumerate(forward.outputs):
        results.epilogue.outputs.append(results.output(position, output, sharers[output._memory] == 1))
    return results


class Results:
    """The results of a functional graph, and the epilogue, which takes the inputs and then those."""

    def __init__(self, forward: ForwardTrace) -> None:
        self.results: list[Result] = []
        self.epilogue = Graph()
        self._data_aliases = forward.data_aliases
        self._handles = {node: self.epilogue.add_input(node.meta) for node in forward.aten.inputs}

    def _add(self, result: Result) -> Node:
        self.results.append(result)
        return self.epilogue.add_input(result.node.meta)

    def write_back(self, forward: ForwardTrace, partly_written: Container[Node]) -> None:
        untracked: dict[Any, list[tuple[Node, Node]]] = {}
        for position, (tensor, history) in enumerate(zip(forward.inputs, forward.histories, strict=True)):
            if isinstance(tensor, StandIn) and tensor._memory.writes:
                node, tracked = forward.aten.inputs[position], tensor.grad_fn is not history
                # A result's gradient has the result's strides, which must then be dense.
                in_place = node in partly_written and (
                    not tracked or layouts.is_dense(node.tensor.shape, node.tensor.strides)
                )
                pair = (
                    self._handles[node],
                    self._add(Result(node, tensor, tracked, ResultKind.INPUT, position, in_place)),
                )
                if tracked:
                    self.epilogue.add(with_grad(torch.Tensor.copy_, True), pair, None, None)
                else:
                    noticed, unnoticed = (
                        (copy_each, copy_each_unnoticed) if in_place else (torch._foreach_copy_, copy_unnoticed)
                    )
                    untracked.setdefault(noticed if tensor._version else unnoticed, []).append(pair)
        for copy, pairs in untracked.items():
            targets, values = map(list, zip(*pairs, strict=True))
            self.epilogue.add(with_grad(copy, False), (targets, values), None, None)

    def output(self, position: int, output: StandIn, is_alone: bool) -> Node:
        node, memory, meta = output._node, output._memory, output._meta
        assert node is not None
        base = base_of(node)
        if is_alone and not memory.is_input and meta.offset == 0 and layouts.is_dense(meta.shape, meta.strides):
            return self._add(Result(node, output, output.requires_grad, ResultKind.OUTPUT, position))
        if output.requires_grad and memory.base._node is not base:
            raise Unsupported("outputs share memory with a tensor whose shape was changed in place")
        if base not in self._handles:
            self._handles[base] = self._add(
                Result(base, memory.base, memory.base.requires_grad, ResultKind.BASE, position)
            )
        handle = self._handles[base]
        chain = chain_of(node)
        for view, result in zip(chain, [*[view.parent for view in chain[1:]], node], strict=False):
            if result in self._data_aliases:
                handle = self.epilogue.add(getattr, (handle, "data"), None, None)
                continue
            self._require_known_sizes(leaves((view.args, view.kwargs)), result)
            # An output that requires gradients shows whether its view was taken with them on.
            function = with_grad(view.op, output.grad_fn is not None) if output.requires_grad else view.op
            handle = self.epilogue.add(function, (handle, *view.args), view.kwargs, None)
        return handle

    def _require_known_sizes(self, arguments: Iterable[object], view: Node) -> None:
        """The epilogue knows a size that depends on data only if it is a dimension of one of the results."""
        needed = {symbol for size in arguments if depends_on_data(size) for symbol in cast(Expr, size).symbols}
        if needed and not needed <= {symbol for x in self.epilogue.inputs for symbol, _, _ in symbols_in(x.meta)}:
            raise Unsupported("a result is a view whose size or place depends on a tensor's values").at(view.provenance)

    def finish(self, compute: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
        """The whole function, given the one that computes the results."""
        if (
            not self.epilogue.nodes
            and self.epilogue.outputs == self.epilogue.inputs[len(self.epilogue.inputs) - len(self.results) :]
        ):
            return compute
        return followed_by(compute, Interpreter(self.epilogue), any(x.kind is ResultKind.INPUT for x in self.results))
