"""One attempt to trace a frame: its state, and the questions that every part of capture asks about values."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Sized
from typing import Any, TypeAlias, TypeVar

import torch
from torch.utils import _pytree as pytree

from pycompile.capture.guards.checks import GuardSet
from pycompile.capture.guards.dynamism import Dynamism
from pycompile.capture.interpreter.arrays import Arrays
from pycompile.capture.interpreter.grads import Grads
from pycompile.capture.interpreter.heap import DATA_METHODS, Heap
from pycompile.capture.interpreter.inputs import Inputs
from pycompile.capture.interpreter.optional_checks import OptionalBlocks
from pycompile.capture.interpreter.overrides import Overrides
from pycompile.capture.interpreter.purity import Footprint
from pycompile.capture.interpreter.recorder import Recorder
from pycompile.capture.interpreter.rolled import Loops
from pycompile.capture.interpreter.stack import CallStack
from pycompile.capture.interpreter.values import SYMBOLIC, Raised
from pycompile.capture.interpreter.wrappers import Wrappers
from pycompile.capture.python_types import SINGULAR, container_kind, is_a, is_scalar, name_of
from pycompile.capture.replay import SetHistory
from pycompile.errors import NoticedLater, Unsupported, UnsupportedUse
from pycompile.graph import Modes, Origin, Provenance
from pycompile.records import NamedTuple
from pycompile.symbolic.scope import Scope
from pycompile.tracing.standin import StandIn

T = TypeVar("T")
# Calls a function in a trace, with arguments, keywords, and whether it is a tail call.
Invoke: TypeAlias = Callable[["Trace", object, Sequence[object], dict[str, object], bool], object]


class DictView(NamedTuple):
    """A view of a dict or an iterator over one, and the call that made it."""

    result: object
    function: Callable[[Any], object]
    argument: Sized  # the dict, or a view of it
    owner: object  # the dict
    write_count: int  # of the dict, at that time


class Trace:
    """One attempt to trace a frame. Handlers get it as their first argument, `t`."""

    def __init__(
        self, invoke: Invoke, root_names: Sequence[str], dynamism: Dynamism, stop_at: int | None, may_write_inputs: bool
    ) -> None:
        self._invoke = invoke
        self.guards = GuardSet(root_names)
        self.scope = Scope(dynamism.trusts_data)
        self.inputs = Inputs(self.guards, self.scope, dynamism)
        self.heap = Heap(self.guards, self.inputs)
        self.stack = CallStack()
        self.recorder = Recorder(self.heap, self.scope, self.stack, may_write_inputs)
        self.grads = Grads(self.heap, self.recorder.graph)
        self.optional_blocks = OptionalBlocks(self.recorder)
        self.block_depth = 0  # of the bodies of blocks around the present step
        self.arrays = Arrays(self.heap)
        self.overrides = Overrides(self.heap)
        self.loops = Loops(dynamism)
        self.wrappers = Wrappers(self.recorder)
        self.realize = self.heap.realize
        self.type_of = self.heap.type_of
        self.lookup_special = self.heap.lookup_special
        self.interpreted: dict[int, object] = {}  # by id: the functions in Python that have no other treatment
        self.without_hooks: dict[int, int] = {}  # by the id of a module's class: `Heap.external_writes` when checked
        self.loaded_attributes: set[tuple[int, str]] = set()  # by the id of a module that may load them lazily
        self.innermost_call = 0  # at a break: the step at which to leave its whole frame out instead
        self.stop_at = stop_at
        self.created_at: dict[int, tuple[Any, int]] = {}  # for objects that cannot be rebuilt, the break step of each
        self.dict_views: dict[int, DictView] = {}
        self.set_histories: dict[int, tuple[object, SetHistory]] = {}  # each with the set that it made
        self.footprints: dict[int, Footprint] = {}  # of cached functions
        self.cached_calls: dict[int, dict[object, tuple[object, object]]] = {}  # of each: arguments and traced result
        self.initial_modes = Modes.current()
        self.object_ids: dict[int, Any] = {}
        self.context_changes: dict[int, list[tuple[Any, Any]]] = {}  # by variable: tokens and values
        self.generators: list[Any] = []
        self.follows_a_break = False
        self.awaits_finalizer = False
        self.handled: BaseException | None = None
        self.raised_at: Origin | None = None

    @property
    def may_roll(self) -> bool:
        """Whether the backend takes loops, and nothing needs to see each of their calls."""
        is_watched = self.recorder.transforms.are_active or self.recorder.adapter or self.overrides.has_mode
        return self.loops.dynamism.nests and not is_watched

    def invoke(self, function: object, args: Sequence[object], kwargs: dict[str, Any], tail: bool = False) -> Any:
        """Traces a call. With `tail`, the current instruction only pushes the result, so a break may stop inside."""
        return self._invoke(self, function, args, kwargs, tail)

    def call(self, function: object, /, *args: object, **kwargs: object) -> Any:
        return self._invoke(self, function, args, kwargs, False)

    def note_created(self, value: T) -> T:
        """Notes where the trace made an object. If it cannot be rebuilt, a graph break goes there."""
        self.created_at.setdefault(id(value), (value, self.stack.break_step))
        return value

    def break_here(self, cause: str, *remedy: str) -> Unsupported:
        """What to raise, at any later time, for a break at the present call."""
        return NoticedLater(cause, *remedy).at(Provenance(self.stack.origin(), self.stack.break_step))

    def derived_from(self, function: Callable[[Any], Any], mapping: Any) -> Any:
        """A view of a dict, or an iterator over one. It stays tied to the dict, so it is rebuilt by the same call."""
        result = self.note_created(function(mapping))
        owner = self.dict_views[id(mapping)].owner if id(mapping) in self.dict_views else mapping
        self.dict_views[id(result)] = DictView(result, function, mapping, owner, self.heap.write_counts[id(owner)])
        return result

    def locate(self, unsupported: Unsupported) -> None:
        """Gives it the user's line. If it arose inside a library, it also names the function that was called there."""
        if unsupported.origin is None and (called := self.stack.library_call()):
            unsupported.cause = f"in {called}: {unsupported.cause}"
            if not isinstance(unsupported, UnsupportedUse):  # the user cannot change the library's line
                unsupported.remedy = f"Call {called} outside the compiled code."
        unsupported.origin = unsupported.origin or self.stack.origin()

    def refuse_placeholders(self, function: object, values: object) -> None:
        """For a function that is to be called for real on these, and whose result would become a constant."""
        placeholders = self.loops.dynamism.placeholders
        if placeholders and any(id(x) in placeholders for x in pytree.tree_leaves(values)):
            cause = f"{name_of(function)} is cached or marked as constant, and is given an input"
            raise Unsupported(cause, "Take the decorator off, or compute its result beforehand.")

    def as_constant(self, value: object) -> Any:
        """Real data, which C code can work on without meeting anything of ours or running any of the user's code."""
        value = self.realize(value)
        kind = type(value)
        if is_scalar(value):
            return value
        if is_a(value, SINGULAR):
            self.heap.require_builtin_methods(value, DATA_METHODS)
            return value
        if kind in SYMBOLIC:
            return self.type_of(value)(value)
        if kind is slice:
            return slice(*map(self.as_constant, (value.start, value.stop, value.step)))
        if kind is torch.Size or container_kind(value) is kind:
            items = self.heap.contents(value)
            if is_a(value, dict):
                return kind((self.as_constant(key), self.as_constant(item)) for key, item in items.items())
            return kind([self.as_constant(item) for item in items])
        if kind is StandIn:
            raise Unsupported("Python needs a tensor's values", "Keep the computation in tensors.")
        raise Unsupported(f"a {self.type_of(value).__name__} object is passed to a function written in C")

    def is_plain_data(self, *values: object) -> bool:
        try:
            self.as_constant(values)
        except Unsupported:
            return False
        return True

    @staticmethod
    def call_native(function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        """Really calls the function. What it raises, the traced program raises."""
        try:
            return function(*args, **kwargs)
        except (LookupError, ValueError, ArithmeticError, StopIteration, AttributeError) as error:
            raise Raised(error.with_traceback(None)) from None
        except (TypeError, RuntimeError, ImportError) as error:  # perhaps only as it was given one of our objects
            if type(error) is RuntimeError and str(error).endswith("during iteration"):
                raise Raised(error.with_traceback(None)) from None
            raise Unsupported(f"{type(error).__name__}: {error}") from None
