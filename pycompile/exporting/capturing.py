"""Captures a model as one graph of primitives, and finds out what its guards ask of the inputs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import NoReturn, cast

import torch
from torch.utils import _pytree as pytree

from pycompile.autograd import dialects
from pycompile.autograd.compiler import stage_calls
from pycompile.autograd.dialects import Compilers
from pycompile.capture.attempts import Captured, capture
from pycompile.capture.bytecode.entry import Entry
from pycompile.capture.guards import queries
from pycompile.capture.guards.checks import Guard, GuardKind
from pycompile.capture.guards.dynamism import Dynamism
from pycompile.capture.guards.sources import MISSING, Source, SourceKind
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.registry import forwarder, handler
from pycompile.errors import CompileError, ToolchainError, TooLong, Unsupported
from pycompile.exporting.decompositions import STANDALONE
from pycompile.exporting.dry_runs import replace_shape_guards
from pycompile.exporting.examples import Example, Input, Shapes, complaint_about, name_for
from pycompile.graph import Graph, Origin, TensorMeta
from pycompile.graph.checkpoint import outline_checkpoints
from pycompile.graph.convention import CompiledGraph, InputUpdate
from pycompile.graph.modes import WithoutOverrides
from pycompile.options import Options
from pycompile.prims.decompose import decompose
from pycompile.records import NamedTuple
from pycompile.symbolic import expr
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Size, Symbol
from pycompile.symbolic.scope import Condition

# Guards may ask these of an input: the library takes only tensors for which the answers are the example's.
ABOUT_LAYOUT = (*queries.ABOUT_TENSORS, queries.is_dense, id)


class InputAt(NamedTuple):
    position: int


@dataclasses.dataclass
class WholeGraph:
    """A model's graph for the sizes that its conditions allow."""

    graph: Graph  # of primitives
    trace: Trace
    sizes: list[list[Symbol]]  # symbols of our own, for each size of each input
    shapes: list[tuple[Size, ...]]  # of the inputs, in the graph's symbols
    values: dict[Symbol, Size]  # of the graph's symbols, in ours
    arguments: list[InputAt | torch.Tensor | Size]  # what each input of the graph is. Sizes are in our symbols.
    examples: list[object]  # and its value in the trace
    outputs: list[tuple[str, TensorMeta]]
    is_optional: bool = False  # whether an export may do without it

    def conditions(self) -> list[Condition]:
        """On our symbols. Lowering may add some, so this is asked last."""
        self.trace.inputs.finish()
        guards = [x for x in self.trace.guards.guards.values() if x.kind is GuardKind.SIZES]
        fixed = [
            Condition(symbol.expr - size, "==")
            for symbols, shape in zip(self.sizes, self.shapes, strict=True)
            for symbol, size in zip(symbols, map(self.trace.scope.simplify, shape), strict=True)
            if isinstance(size, int)
        ]
        guarded = [
            Condition(expr.substitute(size, self.values), relation)
            for guard in guards
            for size, relation in guard.operand.conditions
        ]
        return [x for x in dict.fromkeys([*fixed, *guarded]) if not x.is_known()]


@contextlib.contextmanager
def refusing(model: Callable[..., object]) -> Iterator[None]:
    """Turns what `compile` would answer with a graph break into a `CompileError` that names the user's line."""
    try:
        yield
    except Unsupported as reason:
        cause = f"{reason.cause}." if reason.eager_raises else f"{reason.cause}. {reason.remedy}"
        origin = reason.origin if reason.origin and reason.origin.file != __file__ else _first_line(model)
        raise CompileError(f"cannot export {origin}: {cause}") from None
    except (TooLong, ToolchainError) as error:
        raise CompileError(f"cannot export {_first_line(model)}: {error}") from None


def _first_line(model: Callable[..., object]) -> object:
    function = inspect.unwrap(model.forward if isinstance(model, torch.nn.Module) else model)
    code = getattr(function, "__code__", None)
    return Origin(code.co_filename, code.co_firstlineno, code.co_name) if code else model


def as_output(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Marks an output in the graph, and gives it contiguous memory of its own."""
    return tensor.clone(memory_format=torch.contiguous_format)


handler(as_output)(lambda t, *args: t.recorder.call(as_output, args, {}, must=True))


@forwarder
def _call(model: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> list[torch.Tensor]:
    entries, _ = pytree.tree_flatten_with_path(model(*args, **kwargs))
    return [as_output(name_for("", path) or "output", x) for path, x in entries if isinstance(x, torch.Tensor)]


def capture_whole(example: Example, shapes: Shapes, dynamic: bool | None) -> WholeGraph:
    """Raises `Unsupported` unless the call is one graph, which depends only on its inputs and changes nothing."""
    inputs, args, kwargs = example.call_with(shapes)
    dynamism = Dynamism(dynamic, nests=True, has_library=False, placeholders=frozenset(map(id, inputs)))
    while True:
        captured = capture(cast(FunctionType, _call), Entry(), (example.model, args, kwargs), dynamism)
        if captured.reason:
            raise captured.reason
        dependence = _Dependence(captured.trace, inputs)
        if unknowable := dependence.sizes_that_python_needs() - dynamism.fixed:
            dynamism.fixed |= unknowable
            continue
        try:
            return _whole_graph(example, shapes, dynamic, captured, dependence)
        except Unsupported as reason:
            if not captured.trace.loops.give_up_at(reason.break_step, reason.cause):  # and unroll them
                raise


def _whole_graph(
    example: Example, shapes: Shapes, dynamic: bool | None, captured: Captured, dependence: _Dependence
) -> WholeGraph:
    t = captured.trace
    graph = t.recorder.graph
    graph.outputs = [node for node in graph.nodes if node.target is as_output]  # without those of side effects
    outputs = [(str(node.args[0]), node.tensor) for node in graph.output_nodes]
    _check_outputs(outputs)
    _check_state(captured, dependence)

    sizes = [
        [Symbol(f"{x.name}.size({dim})", low=-math.inf, hint=position) for dim in range(len(shapes[position]))]
        for position, x in enumerate(example.inputs)  # the hint tells apart two that have one name
    ]
    values = {
        symbol: dependence.value_of(source, number, sizes) for symbol, (source, number) in t.inputs.symbols.items()
    }
    arguments: list[InputAt | torch.Tensor | Size] = []
    for node, (source, value) in zip(graph.inputs, captured.inputs, strict=True):
        if source in dependence.inputs:
            arguments.append(InputAt(dependence.inputs[source]))
        else:
            arguments.append(
                value if isinstance(value, torch.Tensor) else expr.substitute(cast(Size, node.meta), values)
            )
    examples = [value for _, value in captured.inputs]
    prims = _to_prims(t, examples)
    replace_shape_guards(t.scope)
    symbolic_shapes = [
        dependence.shapes.get(position, _unread_shape(x, shape, dynamic))
        for position, (x, shape) in enumerate(zip(example.inputs, shapes, strict=True))
    ]
    return WholeGraph(prims, t, sizes, symbolic_shapes, values, arguments, examples, outputs)


def _unread_shape(x: Input, shape: Sequence[int], dynamic: bool | None) -> tuple[Size, ...]:
    """For an input that the trace never looked at. Those of its sizes that may change can be anything."""
    return tuple(
        Symbol(f"unread {x.name}.size({dim})", low=0, hint=size).expr if dynamic or dim in x.marked else size
        for dim, size in enumerate(shape)
    )


def _check_outputs(outputs: Sequence[tuple[str, TensorMeta]]) -> None:
    if not outputs:
        raise Unsupported("the result holds no tensor", "Return tensors, alone or in tuples, lists and dicts.")
    for name, meta in outputs:
        if complaint := complaint_about(meta.dtype, meta.ndim):
            raise Unsupported(f"the output {name} {complaint}", "Convert it.")


def _check_state(captured: Captured, dependence: _Dependence) -> None:
    """An exported model starts each call from the same state, so it may not change a tensor that it reads."""
    t = captured.trace
    graph = t.recorder.graph
    for node, (source, value), is_written in zip(graph.inputs, captured.inputs, t.inputs.written(graph), strict=True):
        if not isinstance(value, torch.Tensor):
            continue
        is_state = source not in dependence.inputs
        replacement = t.heap.replacement(source) if is_state else MISSING
        reason = None
        if is_written or (replacement is not MISSING and t.heap.source_of(replacement) is not source):
            remedy = "Call eval() on the model, or take its state as an input and return the new one."
            reason = Unsupported(f"the call changes {source.name}", remedy if is_state else "Write to a clone.")
        elif is_state and _root_of(source).name != "model" and _root_of(source).is_argument:
            if source.operand is queries.array_as_tensor:
                reason = Unsupported(f"{source.inputs[0].name} is a NumPy array", "Pass a tensor as the example.")
            else:
                cause = f"{source.name} lies in an object that is no pytree"
                reason = Unsupported(cause, "Pass it in a tuple or a dict.")
        elif not value.is_cpu:
            reason = Unsupported(f"{source.name} is not on the CPU", "Move the model there.")
        if reason:
            raise reason.at(next(user for user in graph.nodes if node in user.operands).provenance)


def _root_of(source: Source) -> Source:
    return _root_of(source.inputs[0]) if source.inputs and source.kind is not SourceKind.TYPE else source


def _question(call: Source) -> object:
    """The function of a call, also under a function mode such as `torch.set_default_device`'s."""
    return call.operand.function if isinstance(call.operand, WithoutOverrides) else call.operand


class _Dependence:
    """How the sources of a trace depend on the inputs."""

    def __init__(self, t: Trace, inputs: Sequence[torch.Tensor]) -> None:
        self.trace = t
        positions = {id(x): position for position, x in enumerate(inputs)}
        self.inputs: dict[Source, int] = {}  # the positions of those that the trace has looked at
        self.shapes: dict[int, tuple[Size, ...]] = {}
        for x in t.inputs.tensors():
            if (position := positions.get(id(t.inputs.real(x)))) is not None and (source := t.inputs.source_of(x)):
                self.inputs[source] = position
                self.shapes[position] = x._meta.shape

    def _layout_number(self, source: Source) -> tuple[object, int] | None:
        """For a size or a stride of an input: the method that gives it, and the input's position."""
        call = source.inputs[0] if source.kind is SourceKind.ITEM else None
        if call and call.kind is SourceKind.CALL and call.inputs and call.inputs[0] in self.inputs:
            return _question(call), self.inputs[call.inputs[0]]
        return None

    def value_of(self, source: Source, example: int, sizes: Sequence[Sequence[Symbol]]) -> Size:
        if not (found := self._layout_number(source)):
            return example
        method, position = found
        shape = [symbol.expr for symbol in sizes[position]]
        return (shape if method is torch.Tensor.size else layouts.dense(shape))[source.operand]

    def sizes_that_python_needs(self) -> set[str]:
        """The names of the dynamic sizes that the guards compute with. Raises if they read an input's values."""
        needed = set()
        for step in self.trace.guards.finish([source for source, _ in self.trace.inputs.symbols.values()]).steps:
            if isinstance(step, Guard) or self._layout_number(step):
                continue
            needed |= {source.name for source in step.inputs if self._layout_number(source)}
            reads_input = step.kind is SourceKind.CALL and any(source in self.inputs for source in step.inputs)
            if reads_input and _question(step) not in ABOUT_LAYOUT:
                raise Unsupported(f"Python depends on {step.name}", "Use torch.where, or pass a plain number.")
        return needed


def _to_prims(t: Trace, examples: Sequence[object]) -> Graph:
    graph = t.recorder.graph
    if t.recorder.checkpoints:
        graph = outline_checkpoints(graph.inputs, graph.nodes, graph.outputs, t.recorder.checkpoints)
    found: list[Graph] = []

    def keep(prims: Graph, updates: Sequence[InputUpdate]) -> CompiledGraph:
        found.append(prims)
        return CompiledGraph(lambda *inputs: (), ())

    def refuse(part: Graph, updates: object = None) -> NoReturn:
        reason = Unsupported(
            "the graph runs in several parts, as some with control flow or gradients do", "Leave those out."
        )
        raise reason.at(next(iter(part.nodes), graph.nodes[0]).provenance)

    lower = functools.partial(decompose, more=STANDALONE)
    compilers = Compilers(lower, dialects.PRIMS, refuse, refuse, True, inference=keep, takes_regions=lambda graph: True)
    with t.scope.entered(), torch._C.DisableTorchFunction():
        stage_calls(graph, examples, compilers, Options(fullgraph=True))()
    [prims] = found
    return prims
