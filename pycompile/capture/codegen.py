"""Writes the function that stands in for a traced frame: it runs the graph, replays the side effects, and returns
the result, building on the way the objects that the trace made. No text of the user's goes into its source."""

from __future__ import annotations

import collections
import functools
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from pycompile.capture.bytecode.intrinsics import EXHAUSTED, NULL
from pycompile.capture.dispatch.deopt import Deopt
from pycompile.capture.dispatch.variant import FrameCode
from pycompile.capture.guards.queries import plain_view, stored_items, stored_values
from pycompile.capture.guards.sources import MISSING, Source, cell_contents, instance_dict, native_attribute
from pycompile.capture.interpreter import objects
from pycompile.capture.interpreter.counted import Counted
from pycompile.capture.interpreter.generators import ObjectIterator
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import CannotRebuild, TracedArray, Unread
from pycompile.capture.proxies import ObjectId
from pycompile.capture.python_types import IMMUTABLE_TYPE_FLAG, SINGULAR, container_kind, is_a, is_scalar
from pycompile.capture.replay import (
    advance,
    as_numpy,
    blank_wrapper,
    rebuild_set,
    set_cell,
    set_entries,
    set_tensor_field,
)
from pycompile.capture.stdlib import sets
from pycompile.graph.custom_operators import Record
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Apply, Atom, Symbol
from pycompile.symbolic.node import from_torch
from pycompile.symbolic.scope import depends_on_data
from pycompile.tracing.standin import StandIn

# Iterators whose `__reduce__` describes them. That of a set's or a deque's would lose the check for changes.
_SAMPLES: list[Iterable[object]] = [[], (), "", "é", range(1)]
ITERATORS: set[type] = {*[type(iter(sample)) for sample in _SAMPLES], type(reversed([])), reversed, enumerate, zip}
MAX_DISPLAY_LENGTH = 16  # a longer tuple of scalars is one constant
FUNCTION_FIELDS = (
    "__defaults__",
    "__kwdefaults__",
    "__annotate__" if sys.version_info >= (3, 14) else "__annotations__",
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
)


class Builder:
    """Writes the frame code, one line for each object to rebuild or side effect to replay."""

    def __init__(self, t: Trace) -> None:
        self.trace = t
        self.parameters: dict[Source, str] = {}
        self.namespace: dict[str, object] = {}
        self.first_lines: list[str] = []  # before the graph
        self.lines: list[str] = []
        self.instances: list[torch.Tensor] = []  # of subclasses, rebuilt as views of the graph's outputs
        self._built: dict[int, tuple[object, str]] = {}

    def constant(self, value: object) -> str:
        self.namespace[f"constant{len(self.namespace)}"] = value
        return f"constant{len(self.namespace) - 1}"

    def parameter(self, source: Source) -> str:
        return self.parameters.setdefault(source, f"input{len(self.parameters)}")

    def call(self, function: Callable[..., object], *args: object) -> str:
        """An expression for the call, with traced values as arguments."""
        return f"{self.constant(function)}({', '.join(map(self.value, args))})"

    def do(self, function: Callable[..., object], *args: object) -> None:
        line = self.call(function, *args)
        self.lines.append(line)

    def set_grads(self) -> None:
        """Gives the inputs, and the tensors that have been built, the `.grad` that the trace has left them."""
        grads = self.trace.grads
        self.first_lines += [self.call(set_tensor_field, tensor, "grad", None) for tensor in grads.dropped_first]
        for tensor, gradient in grads.lasting(lambda x: id(x) in self._built or bool(self.trace.heap.source_of(x))):
            self.do(set_tensor_field, tensor, "grad", gradient)

    def _named(self, value: object, expression: str) -> str:
        name = f"value{len(self._built)}"
        self._built[id(value)] = value, name
        self.lines.append(f"{name} = {expression}")
        return name

    def values(self, values: Iterable[object]) -> str:
        return "".join(f"{self.value(value)}, " for value in values)

    def value(self, value: object) -> str:
        """An expression for the real counterpart of a traced value."""
        if id(value) in self._built:
            return self._built[id(value)][1]
        if source := self.trace.heap.source_of(value):
            return self.parameter(source)
        if type(value) is Unread:
            read, operands = value.reading()
            return self._named(value, self.call(read, *operands))
        self.trace.heap.require_open(value)
        if is_scalar(value) or is_a(value, SINGULAR) or any(value is marker for marker in (NULL, MISSING, EXHAUSTED)):
            return self.constant(value)
        if type(value) is StandIn:
            if value._wrapper is not None:
                raise CannotRebuild(self.trace.recorder.transforms)
            outputs = self.trace.recorder.graph.outputs
            outputs.append(value._node)
            return self._named(value, f"outputs[{len(outputs) - 1}]")
        if type(value) is torch.SymFloat or (type(value) is torch.SymInt and depends_on_data(from_torch(value))):
            dtype = torch.float64 if type(value) is torch.SymFloat else torch.int64
            return f"{self.value(self.trace.recorder.call(torch.scalar_tensor, [value], {'dtype': dtype}))}.item()"
        if type(value) is torch.SymInt:
            return f"({self._size(from_torch(value))})"
        if type(value) is TracedArray:
            if mirror := self.trace.arrays.mirrors.get(value.tensor._memory):
                raise CannotRebuild(mirror.array)
            return self._named(value, self.call(as_numpy, value.tensor, value.is_scalar))
        if type(value) is ObjectId:
            return self.call(id, value.target)
        if type(value) is ObjectIterator:
            return self.value(value.target)
        if isinstance(value, torch.Tensor):
            return self._subclass(value)
        return self._immutable(value) or self._mutable(value)

    def _subclass(self, tensor: torch.Tensor) -> str:
        """An instance of a tensor subclass that the trace made."""
        t = self.trace
        if t.wrappers.is_traced(tensor):
            rewrap, flat = t.wrappers.take_apart(tensor)
            name = self._named(tensor, self.call(rewrap, tuple(flat.geometry), *flat.tensors))
            self._set_fields(tensor, t.wrappers.later_fields(tensor))
            return name
        if t.overrides.has_tensor(tensor):
            self.instances.append(tensor)
            name = self._named(tensor, self.call(plain_view, t.overrides.tensor_of(tensor), type(tensor)))
        else:
            t.wrappers.note_result(tensor)
            layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device
            name = self._named(tensor, self.call(blank_wrapper, type(tensor), *layout))
        self._fill(tensor, torch.Tensor)
        return name

    def _size(self, size: expr.Size) -> str:
        def show(atom: Atom) -> str:
            if isinstance(atom, Symbol):
                return self.parameter(self.trace.inputs.symbols[atom][0])
            assert isinstance(atom, Apply)
            return f"{self.constant(expr.FUNCTIONS[atom.function])}({self._size(atom.left)}, {self._size(atom.right)})"

        return expr.render(size, show)

    def _immutable(self, value: Any) -> str | None:
        kind = type(value)
        if kind is tuple and len(value) > MAX_DISPLAY_LENGTH and all(map(is_scalar, value)):
            return self._named(value, self.constant(value))
        if id(value) in self.trace.set_histories:
            return self._set(value)
        if kind is tuple:
            return self._named(value, f"({self.values(value)})")
        if (
            kind is frozenset
            or (is_a(value, tuple) and kind.__flags__ & IMMUTABLE_TYPE_FLAG)
            or kind.__module__ == "torch.return_types"
        ):
            return self._named(value, self.call(kind, tuple(value)))
        if kind is slice:
            return self._named(value, self.call(slice, value.start, value.stop, value.step))
        if kind is types.MethodType:
            return self._named(value, self.call(kind, value.__func__, value.__self__))
        if kind is super:
            return self._named(value, self.call(super, value.__thisclass__, value.__self__))
        if id(value) in self.trace.dict_views:
            return self._view(value)
        if kind in ITERATORS or isinstance(value, Counted):
            function, args, *state = value.__reduce__()
            name = self._named(value, self.call(function, *args))
            if state and state[0] is not None:
                self.lines.append(f"{name}.__setstate__({self.value(state[0])})")
            return name
        return None

    def _set(self, value: object) -> str:
        history = self.trace.set_histories[id(value)][1]
        sets.guard_operand_hashes(self.trace, history)
        return self._named(value, f"{self.constant(rebuild_set)}({self.constant(history.operations())})")

    def _view(self, value: object) -> str:
        view = self.trace.dict_views[id(value)]
        is_iterator = hasattr(value, "__next__")
        if is_iterator and view.write_count != self.trace.heap.write_counts[id(view.owner)]:
            raise CannotRebuild(value)  # a new iterator would not notice that the dict has changed
        name = self._named(value, self.call(view.function, view.argument))
        if is_iterator:
            self.do(advance, value, len(view.argument) - len(self.trace.call_native(value.__reduce__)[1][0]))
        return name

    def _mutable(self, value: Any) -> str:
        """Rebuilds a mutable object. It is created empty and filled afterwards, so that cycles work."""
        kind = type(value)
        if kind is types.CellType:
            name = self._named(value, self.call(kind))
            if (contents := cell_contents(value)) is not MISSING:
                self.do(set_cell, value, contents)
            return name
        if kind is types.FunctionType:
            is_ours = id(value) not in self.trace.created_at  # such as a polyfill
            return self.constant(value) if is_ours else self._function(value)
        if kind is functools.partial:
            name = self._named(value, self.call(kind, print))
            self.do(kind.__setstate__, value, (value.func, value.args, value.keywords, vars(value)))
            return name
        base = next(base for base in kind.__mro__ if base.__flags__ & IMMUTABLE_TYPE_FLAG)
        if base not in (*objects.CREATABLE, tuple) or kind.__module__.startswith("pycompile."):
            raise CannotRebuild(value)
        if kind is list:
            name = self._named(value, "[]")
        else:
            name = self._named(value, self.call(base.__new__, kind, *([stored_items(value)] if base is tuple else ())))
        self._fill(value, base)
        return name

    def _fill(self, value: Any, base: Any) -> None:
        if issubclass(base, dict):
            kind = container_kind(value)
            self.do(set_entries, kind.__setitem__, value, stored_items(value), stored_values(value))
        elif base in (list, set, collections.deque):
            self.do(base.__init__, value, stored_items(value), *[value.maxlen] if base is collections.deque else ())
        if type(value).__dictoffset__:
            self._set_fields(value, instance_dict(value))
        slots = [
            field
            for cls in type(value).__mro__
            if cls is collections.defaultdict or not cls.__flags__ & IMMUTABLE_TYPE_FLAG
            for field in vars(cls).values()
            if type(field) is types.MemberDescriptorType
        ]
        for slot in slots:
            if (item := native_attribute(value, slot.__name__)) is not MISSING:
                self.do(object.__setattr__, value, slot.__name__, item)

    def _set_fields(self, value: object, fields: dict[str, object]) -> None:
        if fields:
            line = f"{self.call(instance_dict, value)}.update({self.value(tuple(fields.items()))})"
            self.lines.append(line)

    def _function(self, function: types.FunctionType) -> str:
        cells = function.__closure__ or ()
        new = [cell for cell in cells if id(cell) not in self._built and not self.trace.heap.source_of(cell)]
        for cell in new:  # a function may be in its own closure
            self._named(cell, self.call(types.CellType))
        name = self._named(
            function, self.call(types.FunctionType, function.__code__, function.__globals__, None, None, cells)
        )
        for cell in new:
            if (contents := cell_contents(cell)) is not MISSING:
                self.do(set_cell, cell, contents)
        for field, item in (*[(field, getattr(function, field)) for field in FUNCTION_FIELDS], *vars(function).items()):
            if item is not None:
                self.do(setattr, function, field, item)
        return name

    def function(
        self, result: str, graph_inputs: Sequence[Source], graph: Callable[..., object] | None, failed: Deopt | None
    ) -> FrameCode:
        """The finished frame code, which takes the values of `parameters`."""
        body = [*self.lines, f"return {result}"]
        if graph is not None:
            inputs = "".join(f"{self.parameter(source)}, " for source in graph_inputs)
            call = f"outputs = {self.constant(graph)}({inputs})"
            details = f"variants, error, ({inputs})"
            if self.trace.recorder.has_custom_operators:
                call = f"with {self.constant(Record)}() as record: {call}"
                details += f", record, {', '.join(map(self.parameter, self.trace.guards.roots))}"
            body[:0] = [
                "try:",
                f"    {call}",
                "except Exception as error:",
                f"    return {self.constant(failed)}({details})",
            ]
        header = f"def compiled_frame({', '.join(self.parameters.values())}):"
        return FrameCode("\n    ".join([header, *self.first_lines, *body]), self.namespace)
