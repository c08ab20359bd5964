"""Records torch calls in the graph, after running them on stand-ins to learn their results."""

from __future__ import annotations

import functools
import numbers
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.autograd.graph import Node as GradFn

from pycompile.capture.guards.sources import MISSING, SourceKind
from pycompile.capture.interpreter.conjugates import Conjugates
from pycompile.capture.interpreter.heap import NOT_IN_SUBGRAPHS, Heap
from pycompile.capture.interpreter.known_calls import KnownCalls
from pycompile.capture.interpreter.purity import is_unpatched
from pycompile.capture.interpreter.stack import CallStack
from pycompile.capture.interpreter.switches import Switches
from pycompile.capture.interpreter.transforms import Flattener, Transforms, wrapper_of
from pycompile.capture.interpreter.values import MAX_SYMBOLIC_WEIGHT, LazyValue, TracedArray, checked_length
from pycompile.capture.python_types import (
    SCALARS,
    container_kind,
    is_a,
    is_numpy_scalar,
    is_plain_class,
    is_scalar,
    is_torch_call,
    name_of,
)
from pycompile.errors import EagerByDesign, NoticedLater, TooLong, Unsupported
from pycompile.graph import Graph, Modes, Node, Provenance, TensorMeta, leaves, leaves_of, map_leaves
from pycompile.graph.assumptions import add_checks, symbols_in
from pycompile.graph.checkpoint import CheckpointCall
from pycompile.graph.gradients import gradients, set_requires_grad
from pycompile.graph.ir import HigherOrderOperator, is_sequence
from pycompile.graph.leafness import is_leaf, is_untracked_view
from pycompile.graph.operators import Operator
from pycompile.graph.switches import Switch, switched_to
from pycompile.records import NamedTuple
from pycompile.symbolic.expr import Expr, Size, Symbol, symbols, weight
from pycompile.symbolic.node import from_torch, to_torch
from pycompile.symbolic.scope import Scope
from pycompile.tracing.constants import known_value
from pycompile.tracing.standin import Memory, StandIn, describe_value
from pycompile.tracing.tracer import Tracer, node_of

MAX_NODES = 20_000
# Divisions in a size, which may combine several numbers. Splitting a tensor and joining its parts doubles them.
MAX_SIZE_WEIGHT = 4 * MAX_SYMBOLIC_WEIGHT
NOT_RECORDED = object()
PLAIN_ARGUMENTS = (StandIn, int, torch.SymInt, torch.SymFloat, torch.Size)
REFUSES_VIEW = "was created in"  # autograd, of a written view from no_grad or inference mode
# In the messages of ATen. The last is torch 2.11's, when it asks a transform's wrapper for sizes that are symbolic.
REFUSES_SYMBOLS = ("only concrete integers", "symbolic sizes", "no interpreter set")

# They would go for a stand-in's data. `is_shared` would then throw a C++ exception through the interpreter.
BYPASS_DISPATCH = frozenset({"apply_", "map_", "map2_", "is_shared", "share_memory_"})
# Calls that answer from metadata alone. Any other call that neither gives a tensor nor has an effect is refused.
QUERIES = frozenset(
    "size stride dim ndimension numel nelement element_size is_contiguous is_floating_point is_complex is_signed item "
    "is_conj is_neg get_device result_type is_same_size broadcast_shapes type dim_order __len__ __setitem__".split()
)
METADATA = frozenset(
    "shape dtype device ndim layout requires_grad itemsize nbytes is_cpu is_cuda is_xpu is_mps is_xla is_meta "
    "is_sparse is_sparse_csr is_mkldnn is_nested is_quantized".split()
)
VIEW_ATTRIBUTES = frozenset("T mT H mH real imag data".split())
BINARY_METHODS = frozenset(
    f"__{prefix}{name}__"
    for name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift eq ne lt le gt ge".split()
    for prefix in ("", "r", "i")
)


class _NotAnArgument(Exception):
    """A torch call is given a value that a graph cannot hold. The argument is its type."""

    pass


def _sizes_in(values: object) -> list[Size]:
    metas = map(describe_value, leaves(values))
    return leaves_of(Expr, [x.shape + x.strides if isinstance(x, TensorMeta) else x for x in metas])


class TrackedCall(NamedTuple):
    """A call that autograd follows."""

    histories: list[GradFn]  # of the tensors that it gives or writes to
    first_sequence_number: int  # of the nodes that it made
    effect_count: int  # of the side effects before it
    is_in_block: bool  # that of a `with` or `try`


def with_simplest_numbers(result: object) -> object:
    """The result of a query, with each symbolic number that is a constant as a plain one."""
    return result if type(result) is torch.Size else map_leaves(lambda x: to_torch(from_torch(x)), result)


def left_out(function: object, result: object, must: bool) -> object:
    """The answer to a call that gave no tensor, had no effect, and is not known to answer from metadata alone."""
    if type(function) is types.FunctionType and not must:
        return NOT_RECORDED
    if type(result) is tuple and not result:  # the pieces of a tensor that has none
        return result
    raise Unsupported(f"{name_of(function)} needs a real tensor")


class Recorder:
    """Builds the graph of torch calls."""

    def __init__(self, heap: Heap, scope: Scope, stack: CallStack, may_write_inputs: bool) -> None:
        self.heap = heap
        self.inputs = heap.inputs
        self.scope = scope
        self.stack = stack
        self.may_write_inputs = may_write_inputs
        self.graph = Graph()
        self.switches = Switches(heap)
        self.transforms = Transforms()
        self.conjugates = Conjugates()
        self.checkpoints: dict[Node, list[CheckpointCall]] = {}  # around each node, the innermost first
        self.tracked: list[TrackedCall] = []
        self.writes: dict[Memory, int] = {}
        self.watched: set[Memory] = set()  # by hooks, which a later write would move to another value
        self.stand_ins: dict[Node | None, StandIn] = {}
        self.autocast_depth = 0
        self.has_custom_operators = False
        self.draws = 0  # the calls that have drawn random numbers
        self.watched_operators: set[object] = set()  # custom ones whose Python has been seen to run
        self.adapter: Callable[..., Any] | None = None  # while set, it rewrites each call
        self.no_draws: Unsupported | None = None  # to raise at a call that may use the random generator
        self.no_calls: Unsupported | None = None  # to raise at any call
        self._literals: dict[object, set[Symbol]] = {}  # tensors made only of numbers, with those that vary
        self._unpatched: dict[object, int] = {}  # torch's functions, with `Heap.module_writes` when last checked
        self.known_calls = KnownCalls()
        self._item_count = 0  # in the nested sequences that the present call is given

    def argument(self, value: Any) -> Any:
        """The value as a torch function would be given it."""
        if type(value) in PLAIN_ARGUMENTS:
            return value
        if type(value) is LazyValue and is_numpy_scalar(type(value.value)) and self.inputs.varies(value):
            value = self._as_builtin(value)
        if type(value) is LazyValue and type(value.value) is float and self.inputs.varies(value):
            return self.inputs.real_number(value)
        value = self.heap.realize(value)
        if type(value) in PLAIN_ARGUMENTS or type(value) in SCALARS:
            return value
        if type(value) is TracedArray and issubclass(value.kind, numbers.Real):
            return self.call(torch.Tensor.item, (value.tensor,), {})
        if is_numpy_scalar(type(value)):
            if not isinstance(value, numbers.Number):  # torch does not take NumPy's bool for Python's
                raise _NotAnArgument(type(value))
            return value.item()  # type: ignore[attr-defined]
        if is_scalar(value):
            return value
        if type(value) is slice:
            return slice(*map(self.argument, (value.start, value.stop, value.step)))
        if (kind := container_kind(value)) in (list, tuple):
            items = self.heap.contents(value)
            self._item_count = checked_length(self._item_count + kind.__len__(items))
            return kind([self.argument(item) for item in kind.__iter__(items)])
        if is_a(value, type) and value in (int, float, bool, complex):
            return value
        raise _NotAnArgument(self.heap.type_of(value))

    def _as_builtin(self, scalar: LazyValue) -> LazyValue:
        """Python's number for one of NumPy's that varies. The guards convert it."""
        kind = self.heap.type_of(scalar)
        if not issubclass(kind, numbers.Real):
            return scalar
        number: LazyValue = self.heap.guard_call(int if issubclass(kind, numbers.Integral) else float, scalar)
        self.inputs.derived.add(number.source)
        return number

    def arguments(self, values: dict[str, Any]) -> dict[str, Any] | None:
        """The values as a torch function would be given them, or None if one cannot be."""
        self._item_count = 0
        try:
            return {name: self.argument(value) for name, value in values.items()}
        except _NotAnArgument:
            return None

    def may_record(self, function: object) -> bool:
        """Whether a function can be recorded whole. One of torch's that would call a patch must be interpreted."""
        heap = self.heap
        if type(function) is not types.FunctionType or not is_torch_call(function):
            return True
        if self._unpatched.get(function) != heap.module_writes and not is_unpatched(heap, function):
            return False
        self._unpatched[function] = heap.module_writes
        return True

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], must: bool = False) -> Any:
        """Runs a torch call on stand-ins, and records it if it gives a new tensor or has an effect.

        It gives `NOT_RECORDED` for a Python function that must be interpreted. With `must`, that is a graph break.
        """
        name = getattr(function, "__name__", "")
        if name in BYPASS_DISPATCH:
            raise Unsupported(f"{name} needs a real tensor")
        if not self.may_record(function):
            if must:
                raise Unsupported(f"{name_of(function)} calls a function that has been patched")
            return NOT_RECORDED
        self._item_count = 0
        try:
            args = [arg if type(arg) is StandIn else self.argument(arg) for arg in args]
            kwargs = {key: self.argument(v) for key, v in kwargs.items()} if kwargs else {}
        except _NotAnArgument as error:
            kind = error.args[0]
            if issubclass(kind, torch.Tensor) and is_plain_class(kind):
                raise EagerByDesign("a sparse, nested, quantized, meta or lazily conjugated tensor") from None
            if self.heap.lookup(kind, "__torch_function__") is MISSING and not hasattr(kind, "__array__"):
                if name in BINARY_METHODS:
                    return NotImplemented
                if type(function) is types.FunctionType and not must:
                    return NOT_RECORDED
            raise Unsupported(f"{name_of(function)} is given a {kind.__name__}") from None
        if kwargs.get("requires_grad") is True and name != "asarray":  # which may give its operand
            tensor = self.call(function, args, kwargs | {"requires_grad": False}, must=True)
            self.set_requires_grad(tensor, True)
            return tensor
        if self.adapter:
            function, args = self.adapter(function, args)
        operands = leaves_of(StandIn, (args, kwargs))
        if self.transforms.cover(operands):
            return self._call_flat(function, args, kwargs, must)
        self.stand_ins |= {operand._node: operand for operand in operands}
        wanted_grad = [operand.requires_grad for operand in operands]
        key = None if self.switches.changed else self.known_calls.key_of(function, args, kwargs, wanted_grad)
        if (result := self.known_calls.result(key, operands)) is None:
            return self._call_anew(function, args, kwargs, operands, wanted_grad, key, must)
        self.conjugates.note_call(name, operands)
        if result._node is None:
            self.add(function, map_leaves(node_of, (args, kwargs)), result)
            self._note_literals([result], operands)
        add_checks(self.graph)
        return result

    def _call_anew(
        self,
        function: Callable[..., object],
        args: Sequence[object],
        kwargs: dict[str, object],
        operands: list[StandIn],
        wanted_grad: list[bool],
        key: Hashable | None,
        must: bool,
    ) -> object:
        """A call that is like no earlier one. `key` is what a later one will know it by."""
        name = getattr(function, "__name__", "")
        nodes = map_leaves(node_of, (args, kwargs))
        known = len(self.scope.data_symbols)
        sequence_number = torch.autograd._get_sequence_nr()
        try:
            result = self.run(tracer := Tracer(), function, args, kwargs)
        finally:
            if len(self.scope.data_symbols) > known:
                self.fix_literals(operands)
        learnt = set(self.scope.data_symbols[known:])
        if learnt and not learnt <= {symbol for symbol, _, _ in symbols_in(describe_value(result))}:
            raise Unsupported(
                f"{name_of(function)} uses a number that depends on a tensor's values", "Keep it in a tensor."
            )
        tensors = leaves_of(torch.Tensor, result)
        self.admit(tracer, name, tensors, result, operands, wanted_grad)
        self.known_calls.learn(key, function, operands, tracer, result)
        if tracer.had_effect or function is gradients or any(tensor._node is None for tensor in tensors):  # type: ignore[attr-defined]
            self.add(function, nodes, result)
            self.track(tensors or operands[:1], sequence_number)
            self._note_literals(tensors, operands)
        elif not tensors and name not in QUERIES and result is not NotImplemented:
            return left_out(function, result, must)
        add_checks(self.graph)
        return result if tensors else with_simplest_numbers(result)

    def _note_literals(self, results: Sequence[torch.Tensor], operands: Sequence[StandIn]) -> None:
        if self._literals and all(x._node in self._literals or known_value(x) is not None for x in operands):
            varying = {symbol for x in operands for symbol in self._literals.get(x._node, ())}
            self._literals |= {node_of(tensor): varying for tensor in results if varying}

    def literal(self, function: Callable[..., object], *args: object) -> StandIn:
        """Records a call that makes a tensor of numbers, some of which vary."""
        tensor: StandIn = self.call(function, args, {}, must=True)
        sizes = [getattr(number, "bits", number) for number in leaves(map_leaves(from_torch, args))]
        self._literals[tensor._node] = {x for size in sizes if isinstance(size, Expr) for x in symbols(size)}
        return tensor

    def fix_literals(self, tensors: Sequence[StandIn]) -> None:
        """Python needs the values of these tensors. Numbers that one is made of become constants, so that it can."""
        self.inputs.specialize({symbol for tensor in tensors for symbol in self._literals.get(tensor._node, ())})

    def _call_flat(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], must: bool) -> Any:
        """Records the ATen calls that a torch call comes to under transforms."""
        name = getattr(function, "__name__", "")
        if isinstance(function, Operator):
            raise Unsupported(f"{function} under a torch.func transform or forward-mode autograd")
        given = [x for x in leaves((args, kwargs)) if type(x) is StandIn and x._wrapper is None]
        wanted_grad = [x.requires_grad for x in given]
        sequence_number = torch.autograd._get_sequence_nr()
        tracer = Flattener(self._add_flat)
        call = functools.wraps(function)(lambda *args, **kwargs: self.transforms.call(function, args, kwargs))
        try:
            result = self.transforms.facades(self.run(tracer, call, args, kwargs))
        except Unsupported as error:
            if any(words in error.cause for words in REFUSES_SYMBOLS):  # those of a batch, or of a backward's tensors
                self.inputs.specialize(set(self.inputs.symbols))
            raise
        tensors = leaves_of(torch.Tensor, result)
        operands = [*given, *tracer.operands]
        if any(x.requires_grad and not x._is_view() and x.is_leaf and x not in set(operands) for x in tracer.results):
            raise Unsupported(f"{name} makes a tensor a new leaf of the autograd graph")
        self.stand_ins |= {operand._node: operand for operand in operands}
        wanted_grad += [x.requires_grad for x in tracer.operands]
        self.admit(tracer, name, tensors, tracer.results, operands, wanted_grad)
        self.track(tracer.results, sequence_number)
        if not (tensors or tracer.had_effect or name in QUERIES or result is NotImplemented):
            return left_out(function, result, must)
        add_checks(self.graph)
        return result if tensors else with_simplest_numbers(result)

    def _add_flat(self, op: object, arguments: object, result: object) -> None:
        self.add(op, arguments, result)
        add_checks(self.graph)

    def set_requires_grad(self, tensor: StandIn, flag: bool) -> None:
        """Changes the flag of a leaf that is no input."""
        if tensor._node is None or not (tensor.is_floating_point() or tensor.is_complex()):
            raise Unsupported("this tensor cannot require gradients")
        set_requires_grad(tensor, flag)
        self.record(set_requires_grad, tensor, flag)
        self.heap.effects.append(NOT_IN_SUBGRAPHS)

    def record(self, function: Callable[..., None], *args: object) -> None:
        """Records a call that changes torch's own state and gives nothing, without making it."""
        self.add(function, map_leaves(node_of, (args, {})), None)

    def run(self, tracer: Tracer, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            with switched_to(self.switches.changed), tracer:
                return function(*args, **kwargs)
        except Unsupported:
            raise
        except Exception as error:
            if any(words in str(error) for words in REFUSES_SYMBOLS):
                self.inputs.specialize({symbol for size in _sizes_in((args, kwargs)) for symbol in symbols(size)})
            cause = f"{name_of(function)} failed with {type(error).__name__}: {error}"
            if REFUSES_VIEW in str(error) and (view := self._first_untracked_view(leaves_of(StandIn, (args, kwargs)))):
                raise NoticedLater(cause).at(view.provenance).as_eager_error() from error
            raise Unsupported(cause).as_eager_error() from error

    def _first_untracked_view(self, operands: Sequence[StandIn]) -> Node | None:
        """Eager must take such a view itself: as an output of the graph it is taken last, and so looks unspoilt."""
        memories = {x._memory for x in operands if is_untracked_view(x)}
        views = {node for node, x in self.stand_ins.items() if x._memory in memories and is_untracked_view(x)}
        return next((node for node in self.graph.nodes if node in views), None)

    def admit(
        self,
        tracer: Tracer,
        name: str,
        results: list[Any],
        made: object,
        operands: list[StandIn],
        wanted_grad: list[bool],
    ) -> None:
        """Checks and guards a call that has run on stand-ins. `made` is what the graph will get of it."""
        if self.no_draws and (tracer.met_draw or tracer.met_custom_operator):
            raise self.no_draws
        self._check(tracer, name, results, operands, wanted_grad)
        self._bound_sizes(name, made)
        self._guard_switches(tracer, name, leaves_of(torch.Tensor, made))
        self.has_custom_operators |= tracer.met_custom_operator
        self.draws += tracer.met_draw

    def _guard_switches(self, tracer: Tracer, name: str, results: Sequence[torch.Tensor]) -> None:
        """Guards the switches that a call may have gone by. Those that enable attention's kernels are ambient."""
        is_on_gpu = any(tensor.is_cuda for tensor in results)
        if is_on_gpu:
            self.switches.read(Switch.GPU)
        if tracer.met_attention:
            self.switches.read(Switch.NARROW_MATH)
        if tracer.met_attention and is_on_gpu:
            self.switches.read(Switch.PRIORITY)
        if tracer.met_custom_operator and self.switches.changed:
            raise Unsupported(f"{name} runs a custom operator after a change of the GPU or of attention's kernels")

    def _bound_sizes(self, name: str, result: object) -> None:
        """Makes constants of the symbols in a size whose expression has grown too large to work with."""
        for size in _sizes_in(result) if self.scope.symbols else ():
            if weight(size, of_indices=False) > MAX_SIZE_WEIGHT:
                self.inputs.specialize(set(symbols(size)))
                raise Unsupported(f"the size that {name} gives is too long an expression")

    def _check(
        self, tracer: Tracer, name: str, results: list[Any], operands: list[StandIn], wanted_grad: list[bool]
    ) -> None:
        if any(type(tensor) is not StandIn for tensor in results):
            raise Unsupported(f"{name} returns a tensor that cannot be traced")
        for copy, source in tracer.conjugates:
            if any(x._memory is copy for x in results) and any(x._memory is source for x in operands):
                self.conjugates.add(copy, source, Provenance(self.stack.origin(), self.stack.break_step))
        self.conjugates.note_call(name, operands)
        for x in results:
            if x._memory.is_input and x._meta.dtype.itemsize > x._memory.layout.dtype.itemsize:
                self.inputs.check_aligned(x._memory.base, x._meta.dtype.itemsize)
        new_leaves = [x for x in results if x._node is None and x.requires_grad and not x._is_view() and x.is_leaf]
        changed = [x for x, before in zip(operands, wanted_grad, strict=True) if x.requires_grad != before]
        if new_leaves or any(not x._is_view() and x.is_leaf for x in changed):
            raise Unsupported(f"{name} makes a tensor a new leaf of the autograd graph, or detaches it in place")
        if tracer.touched:
            self._check_writes(tracer, name, operands)

    def _check_writes(self, tracer: Tracer, name: str, operands: list[StandIn]) -> None:
        for x in (x for x in operands if x._memory in tracer.touched and x._memory.writes):
            owner = x if x._base is None else x._base
            if (owner is not x._memory.base or self.inputs.changes_flag(owner)) and owner.grad_fn is not None:
                raise Unsupported(f"{name} gives a detached tensor a history of its own")
        self.writes |= {memory: memory.writes for memory in tracer.touched if memory.writes}
        if not self.watched.isdisjoint(tracer.touched):
            raise Unsupported(f"{name} writes to a tensor that has a hook")
        for memory in (memory for memory in tracer.touched if memory.is_input):
            if memory.addressed:
                self.inputs.check_addressed(memory.base)
            if memory.writes and not (self.may_write_inputs and self.inputs.may_write(memory.base)):
                raise Unsupported(
                    f"{name} writes to an input that shares memory with another, or that autograd protects"
                )

    def add(self, function: Any, arguments: Any, result: Any) -> None:
        if self.no_calls:
            raise self.no_calls
        if len(self.graph.nodes) >= MAX_NODES:
            raise TooLong(f"it makes more than {MAX_NODES} torch calls")
        self.graph.provenance = Provenance(self.stack.origin(), self.stack.break_step)
        node = self.graph.add(function, arguments[0], arguments[1], describe_value(result))
        node.modes = Modes.current()
        if self.switches.changed and not isinstance(function, HigherOrderOperator):  # whose own nodes say that
            node.modes = node.modes._replace(switched=self.switches.changed)
        for part, value in (
            zip(leaves(self.graph.unpack(node)), leaves(result), strict=True)
            if is_sequence(result)
            else [(node, result)]
        ):
            if type(value) is StandIn and value._node is None:
                assert isinstance(part, Node)
                value._node = part
                self.stand_ins[part] = value

    def track(self, tensors: Sequence[torch.Tensor], sequence_number: int) -> None:
        if torch.is_grad_enabled() and (histories := [x.grad_fn for x in tensors if x.grad_fn is not None]):
            if self.inputs.in_inference_mode:  # which tracing has left, and in which eager records no history
                raise Unsupported("gradients are turned on inside inference mode")
            is_in_block = any(frame.instruction.handler for frame in self.stack.frames)
            self.tracked.append(TrackedCall(histories, sequence_number, len(self.heap.effects), is_in_block))

    def placeholder(self, meta: TensorMeta) -> StandIn:
        """An input of a subgraph."""
        tensor = StandIn(meta)
        tensor._node = Node(None, (), {}, meta)
        return tensor

    def attribute(self, tensor: StandIn, name: str) -> Any:
        if name in METADATA:
            return getattr(wrapper_of(tensor), name)
        if name in VIEW_ATTRIBUTES:
            return self.call(getattr, (tensor, name), {})
        is_input = self.inputs.source_of(tensor) is not None
        if is_input and (name == "__dict__" or (name == "is_leaf" and (is_leaf(tensor) or not tensor._memory.writes))):
            return self.heap.fetch(SourceKind.ATTRIBUTE, tensor, operand=name)
        is_known = not tensor.requires_grad or (not is_input and (name == "is_leaf" or is_leaf(tensor)))
        if name in ("is_leaf", "grad_fn") and is_known and tensor._wrapper is None:
            return getattr(tensor, name)
        raise Unsupported(f"the attribute {name} of a tensor")
