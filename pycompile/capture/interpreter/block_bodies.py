"""Traces the bodies of a `Block`, and makes sure that nothing but its results and its writes can tell of them."""

from __future__ import annotations

import types
from collections.abc import Callable, Collection, Sequence

from torch.autograd.graph import Node as GradFn

from pycompile.capture.interpreter.heap import NOT_IN_SUBGRAPHS
from pycompile.capture.interpreter.subgraphs import ambient_state, free_nodes, is_in_reach, restrides_older
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import Raised
from pycompile.capture.python_types import is_torch_call
from pycompile.errors import TooLong, Unsupported
from pycompile.graph import Graph, Modes, Node, TensorMeta, leaves, leaves_of, nodes_in
from pycompile.graph.assumptions import add_checks, check_size
from pycompile.graph.blocks import Block, Result
from pycompile.graph.custom_operators import is_collective
from pycompile.graph.ir import is_custom_operator
from pycompile.graph.operators import Kind, Operator
from pycompile.graph.scalar_arithmetic import use_integers
from pycompile.records import NamedTuple
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Expr, Size, Symbol, hint, symbols
from pycompile.symbolic.node import to_torch
from pycompile.symbolic.scope import Condition
from pycompile.tracing.blocks import BlockCall, subscript_by_data
from pycompile.tracing.saved_tensors import history_of
from pycompile.tracing.standin import Memory, StandIn

MAX_STEPS = 10_000  # of the interpreter, for a block and all those inside it
# Floating-point tensors that one body computes. With more, fusing them behind a graph break is worth that break.
MAX_COMPUTED = 8
MAX_WASTED = 1 << 17  # elements that a branch may pass over in vain, which takes about as long as a graph break


class Body(NamedTuple):
    """What interpreting one way of a branch, or one trip, has given."""

    nodes: list[Node]
    value: object
    changed: list[object]  # the Python objects that it has written to
    written: set[Memory]
    write_count: int
    tracked: dict[StandIn, list[GradFn]]  # the older tensors to which it has given a history, with that


def require(condition: object, cause: str) -> None:
    if not condition:
        raise Unsupported(cause)


def _ambient(t: Trace) -> object:
    return ambient_state(t), t.recorder.draws


def symbols_of(values: object) -> set[Symbol]:
    parts = [(*x.shape, *x.strides, x.offset) if isinstance(x, TensorMeta) else x for x in leaves(values)]
    return {symbol for x in leaves_of(Expr, [getattr(x, "bits", x) for x in leaves(parts)]) for symbol in x.symbols}


class BlockBuilder:
    """Collects the bodies of one block. Where that cannot be, it raises `Unsupported`."""

    def __init__(self, t: Trace) -> None:
        self.t = t
        self.bodies: list[Body] = []
        self.has_custom_operators = False
        self._older_symbols = len(t.scope.data_symbols)
        self._step_limit = min(t.stack.step_limit, t.stack.steps + MAX_STEPS)

    @property
    def own_symbols(self) -> set[Symbol]:
        return set(self.t.scope.data_symbols[self._older_symbols :])

    def trace(self, run: Callable[[], object], facts: Sequence[Condition]) -> Body:
        """Interprets a body. `facts` hold whenever it runs, and what else it assumes holds only there."""
        t, recorder, scope = self.t, self.t.recorder, self.t.scope
        add_checks(recorder.graph)
        first, tracked, writes = len(recorder.graph.nodes), len(recorder.tracked), dict(recorder.writes)
        ambient, outer = _ambient(t), (scope.assumptions, scope.memo, recorder.known_calls, t.stack.step_limit)
        scope.assumptions, scope.memo = scope.assumptions | dict.fromkeys(facts, True), dict(scope.memo)
        recorder.known_calls, t.stack.step_limit = type(recorder.known_calls)(), self._step_limit
        untracked = {x for x in recorder.stand_ins.values() if not x.requires_grad}
        changed: list[object] = []
        t.heap.local_writes.append(changed)
        t.block_depth += 1
        try:
            value = run()
            add_checks(recorder.graph)
        except (Raised, TooLong):
            raise Unsupported("it raises or is long") from None
        finally:
            t.block_depth -= 1
            t.heap.local_writes.pop()
            scope.assumptions, scope.memo, recorder.known_calls, t.stack.step_limit = outer
        require(_ambient(t) == ambient and not restrides_older(t, first), "it has side effects")
        nodes = recorder.graph.nodes[first:]
        del recorder.graph.nodes[first:], recorder.tracked[tracked:]
        written = {memory for memory, count in recorder.writes.items() if writes.get(memory) != count}
        is_flat = not any(node.subgraphs for node in nodes)  # or the count would include other bodies' writes
        write_count = sum(recorder.writes[x] - writes.get(x, 0) for x in written) if is_flat else 0
        for node in nodes:
            self._admit(node, written)
        self.bodies.append(Body(nodes, value, changed, written, write_count, {}))
        for tensor in self._tensors(free_nodes(nodes, [])):
            self._restore(tensor, tensor in untracked)
        return self.bodies[-1]

    def _restore(self, tensor: StandIn, was_untracked: bool) -> None:
        """Has an older tensor forget what the last body has taught it, which the next one must not see."""
        body = self.bodies[-1]
        if tensor._memory in body.written:
            require(tensor._found is None, "it writes to a mask that is in use")
            if tensor._memory.base.requires_grad:
                require(was_untracked and tensor is tensor._memory.base, "it writes to a tensor with a history")
                body.tracked[tensor] = history_of([tensor])
                tensor.detach_()
        if tensor._found and symbols(tensor._found[1]._meta.shape[0]) & self.own_symbols:
            tensor._found = None

    def require_unchanged(self, objects: Sequence[object]) -> None:
        require(not is_in_reach(self.t, objects), "it changes an object")

    def _tensors(self, nodes: Collection[Node | None]) -> list[StandIn]:
        stand_ins = self.t.recorder.stand_ins
        return [stand_ins[node] for node in nodes if node in stand_ins]

    def _admit(self, node: Node, written: set[Memory]) -> None:
        target = node.target
        require(node not in self.t.recorder.checkpoints and node.modes in (None, Modes.current()), "it sets modes")
        require(not any(x._memory.restrides for x in self._tensors(node.operands)), "it changes a shape in place")
        require(not any(x._memory.addressed for x in self._tensors(node.operands)), "it may go by places in a storage")
        if isinstance(target, BlockCall):
            self.has_custom_operators |= _calls_custom_operator(node)
        elif isinstance(target, Operator):
            require(target in (check_size, subscript_by_data), f"it calls {target}")
        elif is_custom_operator(target):  # if eager must take over, it gets the very tensors that the call gave
            require(not is_collective(node.operator), "it calls a collective")
            picks = [x for x in self.t.recorder.stand_ins if x and x.args and x.args[0] is node]
            memories = {x._memory for x in self._tensors([node, *node.operands, *picks])}
            require(memories.isdisjoint(written), "it writes to a tensor of a custom operator")
            self.has_custom_operators = True
        elif type(target) is types.FunctionType:
            require(is_torch_call(target) or target.__module__.startswith("pycompile."), "it calls a marked function")

    def result_like(self, tensor: StandIn, body: Body) -> Result:
        """How the block gives a result of a body. Only the call reveals a size that the body has learnt."""
        meta = tensor._meta
        older = {x._memory for x in self._tensors(free_nodes(body.nodes, []))}
        require(tensor._node in set(body.nodes) and tensor._memory not in older, "it gives an older tensor's memory")
        dims = zip(meta.shape, meta.strides, layouts.dense(meta.shape), strict=True)
        require(meta.offset == 0 and all(size == 1 or a == b for size, a, b in dims), "a result is not contiguous")
        own = self.own_symbols
        shape = tuple(None if symbols(size) & own else size for size in meta.shape)
        return Result(shape, meta.dtype, meta.device, tensor.requires_grad)

    def record(
        self,
        kind: Callable[..., Block],
        leading: Sequence[tuple[StandIn | Size, Node]],
        outputs: Sequence[Sequence[StandIn]],
        results: Sequence[Result],
    ) -> list[StandIn]:
        """Records the block. `leading` has its first operands, each with what stands for it in the bodies."""
        t = self.t
        places = [node for _, node in leading]
        calls = [node for body in self.bodies for node in body.nodes if node not in places]
        shared = [node for node in free_nodes(calls, []) if node not in places]
        require(all(node in t.recorder.stand_ins for node in shared), "it uses something other than a tensor")
        operands = [*[x if isinstance(x, StandIn) else to_torch(x) for x, _ in leading], *self._tensors(shared)]
        tensors = leaves_of(StandIn, operands)
        for body, given in zip(self.bodies, outputs, strict=True):
            require(len({x._memory for x in given}) == len(given), "its results share memory")
            require(
                sum(map(self._computes, body.nodes)) + body.write_count <= MAX_COMPUTED,
                "it has calls that are worth fusing",
            )
            require(body.tracked.keys() == self.bodies[0].tracked.keys(), "only one way gives a tensor a history")
            for history in (*[history_of([x]) for x in given if x.requires_grad], *body.tracked.values()):
                require(not self.has_custom_operators, "its backward would call a custom operator again")
                require(_gives_gradients(history, tensors), "a gradient may be absent")
        written = {
            at: x in self.bodies[0].tracked
            for at, x in enumerate(operands)
            if isinstance(x, StandIn) and self._is_written(x, tensors)
        }
        require(min(written, default=len(leading)) >= len(leading), "it writes to the rows that it takes")
        used = [[(x.args, x.kwargs, x.meta) for x in (*calls, *places)], [x._meta for x in tensors]]
        free = sorted(symbols_of([used, [x.shape for x in results]]) - self.own_symbols)
        inputs = [*places, *shared, *[Node(None, (), {}, symbol.expr) for symbol in free]]
        graphs = [
            Graph.of(inputs, [x for x in body.nodes if x not in places], [x._node for x in given])
            for body, given in zip(self.bodies, outputs, strict=True)
        ]
        needed = [(graph, use_integers(graph, _tensor_operands)) for graph in graphs]
        numbers = [at for at in range(len(inputs)) if all(graph.inputs[at] not in found for graph, found in needed)]
        call = BlockCall(kind(graphs, free, results, written, Modes.current()), frozenset(numbers))
        found: list[StandIn] = t.recorder.call(call, [*operands, *[to_torch(x.expr) for x in free]], {})
        if not t.block_depth:
            t.heap.effects.append(NOT_IN_SUBGRAPHS)
        return found

    def require_small(self) -> None:
        """Large tensors gain more from fusion than a graph break costs, and the backward would compute them again."""
        for body in self.bodies:
            computed = self._tensors([node for node in body.nodes if self._computes(node)])
            sizes = sorted(hint(x._meta.numel) for x in computed)
            if any(x.requires_grad for x in computed):
                wasted = sum(sizes) + sum(hint(x._meta.numel) for x in self._tensors(free_nodes(body.nodes, [])))
            else:
                wasted = sum(sizes[:-1])
            require(wasted <= MAX_WASTED, "its tensors are large")

    def _computes(self, node: Node) -> bool:
        tensor = self.t.recorder.stand_ins.get(node)
        if tensor is None or not (tensor.ndim and tensor.is_floating_point()) or node.kind is Kind.GETITEM:
            return False
        return all(x._memory is not tensor._memory for x in self._tensors(node.operands))

    def _is_written(self, tensor: StandIn, operands: Sequence[StandIn]) -> bool:
        """The block writes to a copy, which must then be all that it sees of that memory."""
        memory, meta = tensor._memory, tensor._meta
        if not any(memory in body.written for body in self.bodies):
            return False
        is_alone = sum(x._memory is memory for x in operands) == 1 and meta == meta.like(meta.shape)
        require(
            is_alone and not memory.is_input and tensor._constant is None, "it writes to a tensor that others can see"
        )
        return True


def _tensor_operands(node: Node) -> list[Node]:
    """The operands of a call for which an integer would not do."""
    if isinstance(node.target, BlockCall):
        return nodes_in([x for at, x in enumerate(node.args) if at not in node.target.takes_integers])
    return nodes_in([node.args[0], node.args[2:]]) if node.target is subscript_by_data else node.operands


def _calls_custom_operator(node: Node) -> bool:
    inner = (x for body in node.subgraphs.values() for x in body.nodes)
    return is_custom_operator(node.target) or any(map(_calls_custom_operator, inner))


def _gives_gradients(history: Sequence[GradFn], operands: Sequence[StandIn]) -> bool:
    """Whether a backward through the history reaches every operand that requires gradients."""
    reached = {id(getattr(function, "variable", function)) for function in history}
    return all(id(x if x.grad_fn is None else x.grad_fn) in reached for x in operands if x.requires_grad)
