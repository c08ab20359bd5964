"""What a functional graph must compute, the updates of its inputs, and the epilogue that gives eager's aliases."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable

import torch

from pycompile.autograd.forward import ForwardTrace
from pycompile.autograd.runtime.wrappers import ResultKind, copy_with_gaps, followed_by, with_grad
from pycompile.autograd.views import base_of, chain_of
from pycompile.errors import Unsupported
from pycompile.graph import Graph, Node, leaves
from pycompile.graph.assumptions import symbols_in
from pycompile.graph.convention import GraphFunction, InputUpdate, Tracking
from pycompile.graph.leafness import as_piece, is_leaf, is_piece
from pycompile.graph.straight_line import as_function
from pycompile.records import NamedTuple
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
    for position, tensor in enumerate(forward.inputs):
        if isinstance(tensor, StandIn) and tensor._memory.writes:
            node = forward.aten.inputs[position]
            update = InputUpdate(position, _tracking(tensor, forward.histories[position]))
            results.add_update(update, node, tensor, node in partly_written)
    sharers = Counter(output._memory for output in forward.outputs)
    for position, output in enumerate(forward.outputs):
        handle = results.output(position, output, sharers[output._memory] == 1)
        if substitute := forward.outer_backward.substitute(output):
            handle = results.epilogue.add(substitute, (handle,), None, None)
        results.epilogue.outputs.append(handle)
    return results


def _tracking(written: StandIn, first_history: torch.autograd.graph.Node | None) -> Tracking:
    if written.grad_fn is not first_history:
        return Tracking.HISTORY
    return Tracking.VERSION if written._version else Tracking.NONE


class Results:
    """The results of a functional graph, of which the first are the new values in its `updates`.

    The epilogue takes the inputs and then the other results, and gives the outputs of the torch calls.
    """

    def __init__(self, forward: ForwardTrace) -> None:
        self.results: list[Result] = []
        self.updates: list[InputUpdate] = []
        self.epilogue = Graph()
        self._input_count = len(forward.aten.inputs)
        self._data_aliases = forward.data_aliases
        self._without_grad = forward.without_grad
        self._is_live = forward.outer_backward.is_live
        self._handles = {node: self.epilogue.add_input(node.meta) for node in forward.aten.inputs}

    def _add(self, result: Result) -> Node:
        self.results.append(result)
        return self.epilogue.add_input(result.node.meta)

    def add_update(self, update: InputUpdate, node: Node, tensor: StandIn, is_partly_written: bool) -> None:
        differentiable = update.tracking is Tracking.HISTORY
        # A result's gradient has the result's strides, which must then be dense.
        meta = node.tensor
        in_place = is_partly_written and (not differentiable or layouts.is_dense(meta.shape, meta.strides))
        self.results.append(Result(node, tensor, differentiable, ResultKind.INPUT, update.position, in_place))
        self.updates.append(update)

    def output(self, position: int, output: StandIn, is_alone: bool) -> Node:
        node = output._node
        memory = output._memory
        meta = output._meta
        assert node is not None
        base = base_of(node)
        is_live = self._is_live(output)
        is_whole = meta.offset == 0 and layouts.is_dense(meta.shape, meta.strides)
        has_no_history = is_live and output._is_view() and is_leaf(output)  # a view taken without gradients
        if is_alone and is_whole and not (memory.is_input or has_no_history):
            return self._add(Result(node, output, is_live, ResultKind.OUTPUT, position))
        if is_live and memory.base._node is not base:
            raise Unsupported("outputs share memory with a tensor whose shape was changed in place")
        if base not in self._handles:
            is_base_live = self._is_live(memory.base)
            self._handles[base] = self._add(Result(base, memory.base, is_base_live, ResultKind.BASE, position))
            self._restore_gaps(base, is_base_live)
        handle = self._handles[base]
        chain = chain_of(node)
        for view, result in zip(chain, [*[view.parent for view in chain[1:]], node], strict=False):
            if view.op is torch.ops.aten.detach.default:
                handle = self._detached(handle, result)
                continue
            self._require_known_sizes(leaves((view.args, view.kwargs)), result)
            # A view that is taken with gradients off passes none on to its parent, even from views of its own.
            is_tracked = not (is_leaf(output) or result in self._without_grad)
            function = with_grad(view.op, is_tracked) if is_live else view.op
            handle = self.epilogue.add(function, (handle, *view.args), view.kwargs, None)
        return self.epilogue.add(as_piece, (handle,), None, None) if is_piece(output) else handle

    def _restore_gaps(self, base: Node, requires_grad: bool) -> None:
        """A graph's results are dense, which a new tensor need not be, as one of `empty_strided` shows."""
        shape, strides = base.tensor.shape, base.tensor.strides
        if not layouts.is_dense(shape, strides) and 0 not in strides:
            self._require_known_sizes(strides, base)
            copy = with_grad(copy_with_gaps, requires_grad)
            self._handles[base] = self.epilogue.add(copy, (self._handles[base], strides), None, None)

    def _detached(self, parent: Node, alias: Node) -> Node:
        """A detached alias, made once: to autograd it is the base of its views, which a later write links to it."""
        if alias not in self._handles:
            if alias in self._data_aliases:
                self._handles[alias] = self.epilogue.add(getattr, (parent, "data"), None, None)
            else:
                self._handles[alias] = self.epilogue.add(torch.ops.aten.detach.default, (parent,), None, None)
        return self._handles[alias]

    def _require_known_sizes(self, arguments: Iterable[object], view: Node) -> None:
        """The epilogue knows a size that depends on data only if it is a dimension of one of the results."""
        needed = {
            symbol for size in arguments if isinstance(size, Expr) and depends_on_data(size) for symbol in size.symbols
        }
        if needed and not needed <= {symbol for x in self.epilogue.inputs for symbol, _, _ in symbols_in(x.meta)}:
            raise Unsupported("a result is a view whose size or place depends on a tensor's values").at(view.provenance)

    def finish(self, compute: GraphFunction) -> GraphFunction:
        """The whole function, given the one that computes the results and commits the updates."""
        if not self.epilogue.nodes and self.epilogue.outputs == self.epilogue.inputs[self._input_count :]:
            return compute
        return followed_by(compute, as_function(self.epilogue), bool(self.updates))
