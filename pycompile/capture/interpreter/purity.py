"""The rule for code that runs natively, at trace time or in a guard: it is pure in what is guarded, or it is a break.

Three kinds of native call can reach state that the trace does not see, and each has its check here:
- C code calls the special methods of enums and classes (`Heap.require_builtin_methods`).
- torch's functions in Python, which are recorded whole, read their globals (`is_unpatched`).
- Cached functions are called by the guards, before the frame's writes are replayed (`require_independent`).
"""

from __future__ import annotations

import collections
import dis
import gc
import types
from collections.abc import Iterable, Iterator, Sequence

import torch

from pycompile.capture.bytecode.decode import BINARY_OPERATORS, COMPARISONS, decode
from pycompile.capture.bytecode.steps import Apply
from pycompile.capture.guards.sources import MISSING, cell_contents, class_lookup, instance_dict
from pycompile.capture.interpreter.heap import Heap
from pycompile.capture.python_types import (
    C_CALLABLES,
    is_a,
    is_foreign,
    is_library,
    is_library_module,
    is_scalar,
    is_torch_call,
    name_of,
)
from pycompile.errors import Unsupported

OPERATOR_SIGNS = frozenset(
    [*[sign.__name__.rstrip("_") for sign in BINARY_OPERATORS], *COMPARISONS.values(), "neg", "invert", "setitem"]
)

MAX_REACHABLE_OBJECTS = 50_000
NAMED_STORES = ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL")
MUTATING_METHODS = frozenset(
    "append appendleft extend insert add update setdefault pop popleft popitem remove discard clear sort".split()
)
MUTABLE_CONTAINERS = (list, dict, set, collections.deque)
MODULE_STATE = ("_parameters", "_buffers", "_modules")  # where an `nn.Module` keeps most of its attributes


def _code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_objects(constant)


def _names_in(function: types.FunctionType) -> list[str]:
    """The globals and attributes that a function mentions."""
    return list(dict.fromkeys(name for code in _code_objects(function.__code__) for name in code.co_names))


def may_import(function: types.FunctionType) -> bool:
    """Whether the function holds an import, as the `__getattr__` of a package that loads lazily does."""
    has_statement = any(instruction.opname == "IMPORT_NAME" for instruction in dis.get_instructions(function))
    return has_statement or not {"import_module", "__import__"}.isdisjoint(_names_in(function))


def _callees(heap: Heap, function: types.FunctionType) -> Iterator[tuple[object, object]]:
    """What one of torch's functions may call by name: each as the trace has it, and as it really is."""
    for cell in heap.realize(heap.field(function, "__closure__")) or ():
        yield heap.cell(heap.realize(cell)), cell_contents(heap.real(cell))
    if not is_torch_call(function):
        return
    heap.require_equal(heap.field(function, "__defaults__"))
    names = _names_in(function)
    scopes = [heap.realize(heap.field(function, "__globals__"))]
    for scope in scopes:
        for name in names:
            real = scope.get(name)
            if callable(real):
                yield heap.entry(scope, name), real
            elif is_a(real, types.ModuleType) and not any(vars(real) is known for known in scopes):
                scopes.append(heap.instance_dict(heap.realize(heap.entry(scope, name))))
            elif scope is vars(torch._VF) and hasattr(torch._C._VariableFunctions, name):
                heap.entry(scope, name)  # its `__getattr__` serves the name for as long as no patch is there
    for name in names:
        if callable(real := class_lookup(torch.Tensor, name)):
            yield heap.lookup(torch.Tensor, name), real


def _has_patched_operator(heap: Heap, function: types.FunctionType) -> bool:
    """Whether an operator that the function spells as a sign, such as `/`, is the user's for tensors."""
    steps = (step for instruction in decode(function.__code__).instructions for step in instruction.steps)
    signs = dict.fromkeys(step.function.__name__.rstrip("_") for step in steps if isinstance(step, Apply))
    names = [f"__{prefix}{sign}__" for sign in signs if sign in OPERATOR_SIGNS for prefix in ("", "r")]
    methods = (heap.realize(heap.lookup(torch.Tensor, name)) for name in names)
    return any(method is not MISSING and is_foreign(method) for method in methods)


def is_unpatched(heap: Heap, function: types.FunctionType) -> bool:
    """Whether one of torch's functions calls only torch's own code. If so, that is guarded."""
    pending = [function]
    seen = {id(function)}
    while pending:
        caller = pending.pop()
        if is_torch_call(caller) and _has_patched_operator(heap, caller):
            return False
        for traced, real in _callees(heap, caller):
            if not callable(real) or (is_a(real, type) and not is_foreign(real)):
                continue
            if is_foreign(real) or heap.realize(traced) is not real:  # the latter: the traced code has patched it
                return False
            heap.guard_identity(real)
            if type(real) is types.FunctionType and id(real) not in seen:
                seen.add(id(real))
                pending.append(real)
    return True


class Footprint:
    """An over-estimate of the state that a call can touch: what its code names, and all that can be reached from there.

    The code of torch and of the standard library is taken to touch only what it is given.
    """

    def __init__(self) -> None:
        self.objects: dict[int, object] = {}
        self.namespaces: dict[int, dict[str, object]] = {}  # of these, only the entries under `names` count
        self.names = {"forward", *MODULE_STATE}
        self.stored_names: set[str] = set()
        self.stores_cells = False
        self.mutates_containers = False

    def add(self, roots: Iterable[object]) -> None:
        pending = list(roots)
        while pending:
            while pending:
                value = pending.pop()
                if id(value) not in self.objects and not is_scalar(value):
                    self.objects[id(value)] = value
                    pending += self._parts(value)
                if len(self.objects) > MAX_REACHABLE_OBJECTS:
                    raise Unsupported("a cached function can reach too much state to be called ahead of the graph")
            named = (space[name] for space in self.namespaces.values() for name in self.names & space.keys())
            pending = [value for value in named if id(value) not in self.objects and not is_scalar(value)]

    def _parts(self, value: object) -> Iterable[object]:
        if isinstance(value, types.FunctionType):
            if not is_library(value):
                self._read_code(value)
            return value.__closure__, value.__defaults__, value.__kwdefaults__
        if isinstance(value, type):
            for base in value.__mro__:
                if not is_library_module(base.__module__):
                    self.names.update(name for name in vars(base) if name.startswith("__") and name != "__init__")
                    self.namespaces[id(base)] = dict(vars(base))
            return ()
        if is_a(value, types.ModuleType):
            self.namespaces[id(vars(value))] = vars(value)
            return () if is_library_module(vars(value).get("__name__")) else [vars(value).get("__getattr__")]
        if is_a(value, (torch.Tensor, types.CodeType)):
            return ()
        if is_a(value, C_CALLABLES):
            return [getattr(value, "__self__", None)]
        fields = instance_dict(value) if type(value).__dictoffset__ else MISSING
        if fields is MISSING:
            return gc.get_referents(value)
        self.namespaces[id(fields)] = fields
        if is_library_module(type(value).__module__):
            self.names.update(fields)
        if is_a(value, torch.nn.Module):
            for table in map(fields.get, MODULE_STATE):
                self.namespaces[id(table)] = table or {}
                self.names.update(table or ())
        held = {id(fields), *map(id, fields.values())}
        return [part for part in gc.get_referents(value) if id(part) not in held]

    def _read_code(self, function: types.FunctionType) -> None:
        self.namespaces[id(function.__globals__)] = function.__globals__
        for code in _code_objects(function.__code__):
            self.names.update(code.co_names, [text for text in code.co_consts if type(text) is str])
            self.mutates_containers |= not MUTATING_METHODS.isdisjoint(code.co_names)
            for instruction in dis.get_instructions(code):
                if instruction.opname in NAMED_STORES:
                    self.stored_names.add(instruction.argval)
                self.stores_cells |= instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars
                self.mutates_containers |= instruction.opname in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")

    def reads_what_was_written(self, heap: Heap) -> bool:
        if any(heap.was_written(value) or heap.inputs.was_written(value) for value in self.objects.values()):
            return True
        return any(not self.names.isdisjoint(heap.written_keys(space)) for space in self.namespaces.values())

    def writes_what_was_read(self, heap: Heap) -> bool:
        kinds: tuple[type, ...] = MUTABLE_CONTAINERS if self.mutates_containers else ()
        if self.stores_cells:
            kinds = (*kinds, types.CellType)
        data = (value for key, value in self.objects.items() if key not in self.namespaces)
        if any(is_a(value, kinds) and heap.is_external(value) for value in data):
            return True
        return any(heap.is_external(space) and self.stored_names & space.keys() for space in self.namespaces.values())


def require_independent(heap: Heap, function: object, arguments: Sequence[object], footprint: Footprint) -> None:
    """Requires that a call gives the same outcome ahead of the frame as in its place."""
    footprint.add([function, *map(heap.real, arguments)])
    if footprint.reads_what_was_written(heap) or footprint.writes_what_was_read(heap):
        raise Unsupported(f"{name_of(function)} is cached, and shares state with the code before it")
