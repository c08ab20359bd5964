"""Sources say where a value comes from, in terms that hold for any later call, and in any process."""

from __future__ import annotations

import enum
import hashlib
import pkgutil
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

CODE_FIELDS = (
    "code names varnames freevars cellvars argcount posonlyargcount kwonlyargcount flags exceptiontable "
    "qualname firstlineno linetable"
).split()
MAX_NAME_LENGTH = 400
BUILTIN_VALUES: tuple[Any, ...] = (int, float, complex, str, bytes)


class SourceKind(enum.StrEnum):
    """How a source gets its value from those of its inputs and from its operand. `csrc` knows these by name."""

    ROOT = enum.auto()  # the frame's function or one of its values. The operand is `(position, name)`.
    CONSTANT = enum.auto()  # the operand itself
    REFERENT = enum.auto()  # the object of an `Identity`, which a new process imports by name
    ATTRIBUTE = enum.auto()  # one that a C descriptor provides
    INSTANCE_DICT = enum.auto()
    CLASS_LOOKUP = enum.auto()  # a name, along a class's `__mro__`
    TYPE = enum.auto()
    ENTRY = enum.auto()  # of a dict. The key is the operand, or a second input.
    ITEM = enum.auto()  # of a list or a tuple
    CONTENTS = enum.auto()  # of a cell
    CALL = enum.auto()  # the result of the operand, a function without side effects


class Marker:
    """A unique value, which stays so when it is pickled."""

    def __init__(self, module: str, name: str) -> None:
        self.__module__ = module
        self.name = name

    def __repr__(self) -> str:
        return self.name

    __reduce__ = __repr__


MISSING: Any = Marker(__name__, "MISSING")  # an absent attribute, key, cell content or local


class Identity:
    """One particular object, held weakly if it allows that. Its stored form is a description, not an address."""

    def __init__(self, target: Any = MISSING, description: str = "") -> None:
        self.description = description
        self.bases: dict[int, Identity] = {}  # of a class: those that the guards also know, by place in its `__mro__`
        self.bind(target)

    def bind(self, target: Any) -> None:
        self.is_weak = isinstance(target, (type, types.CodeType, types.FunctionType, types.ModuleType))
        self.reference = weakref.ref(target) if self.is_weak else target

    def get(self) -> Any:
        return self.reference() if self.is_weak else self.reference

    def matches(self, value: Any) -> bool:
        """Whether the value is this object. After loading, the first value that fits the description becomes it."""
        if self.reference is MISSING and value is not MISSING and describe(value) == self.description:
            self.bind(value)
            return all(base.matches(value.__mro__[position]) for position, base in self.bases.items())
        return value is self.get() and value is not MISSING

    def __reduce__(self) -> tuple[Any, ...]:
        return Identity, (MISSING, self.description or describe(self.get())), {"bases": self.bases}

    def __repr__(self) -> str:
        return (self.description or describe(self.get())).partition(" ")[0]


def _essence(constant: object) -> Any:
    """A form of a code object or a constant whose `repr` is the same in any process. It has no file paths."""
    if isinstance(constant, types.CodeType):
        return [*[getattr(constant, f"co_{field}") for field in CODE_FIELDS], _essence(constant.co_consts)]
    if isinstance(constant, frozenset):
        return "frozenset", sorted(repr(_essence(item)) for item in constant)
    return tuple(map(_essence, constant)) if isinstance(constant, tuple) else constant


def _builtin_value(member: enum.Enum) -> str:
    """The builtin value of an enum's member, as text. C code sees it, though the member's `repr` may hide it."""
    values = [value for value in (member, member._value_) if isinstance(value, BUILTIN_VALUES)]
    return " ".join(kind.__repr__(x) for x in values for kind in BUILTIN_VALUES if isinstance(x, kind))


def describe(target: object) -> str:
    """The name to import an object by, then whatever else tells it from others of that name."""
    if isinstance(target, types.CodeType):
        return f"{target.co_qualname} {hashlib.sha256(repr(_essence(target)).encode()).hexdigest()}"
    if isinstance(target, types.ModuleType):
        return target.__name__
    if isinstance(target, enum.Enum):
        return f"{type(target).__qualname__}.{target._name_} {describe(type(target))} {_builtin_value(target)}"
    if not hasattr(target, "__qualname__"):
        return repr(target)
    name = f"{getattr(target, '__module__', None)}:{target.__qualname__}"
    if isinstance(target, type):
        return " ".join([name, *[base.__qualname__ for base in target.__mro__[1:]]])
    return f"{name} {describe(target.__code__)}" if isinstance(target, types.FunctionType) else name


def class_lookup(cls: type, name: str) -> Any:
    """A class attribute from the first base that has it, without the descriptor protocol, or `MISSING`."""
    for base in cls.__mro__:
        if name in (attributes := vars(base)):
            return attributes[name]
    return MISSING


def native_attribute(base: object, name: str) -> Any:
    """An attribute that a C descriptor provides, such as a slot, or `MISSING`."""
    try:
        return class_lookup(type(base), name).__get__(base, type(base))
    except AttributeError:
        return MISSING


def instance_dict(base: object, operand: None = None) -> Any:
    return native_attribute(base, "__dict__")


def cell_contents(cell: Any, operand: None = None) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _referent(identity: Identity) -> Any:
    if identity.get() is MISSING:
        found = pkgutil.resolve_name(identity.description.partition(" ")[0])
        if not identity.matches(found):
            raise LookupError(identity.description)
    return identity.get()


# Each takes the values of the source's inputs, then its operand. `csrc/python/guards.cpp` does the same, faster.
FETCHES: dict[SourceKind, Callable[..., Any]] = {
    SourceKind.CONSTANT: lambda value: value,
    SourceKind.REFERENT: _referent,
    SourceKind.ATTRIBUTE: native_attribute,
    SourceKind.INSTANCE_DICT: instance_dict,
    SourceKind.CLASS_LOOKUP: class_lookup,
    SourceKind.TYPE: lambda base, _: type(base),
    SourceKind.ENTRY: lambda base, key, *_: dict.get(base, key, MISSING),
    SourceKind.ITEM: lambda base, index: (list if isinstance(base, list) else tuple).__getitem__(base, index),
    SourceKind.CONTENTS: cell_contents,
    SourceKind.CALL: lambda *values: values[-1](*values[:-1]),
}
SPELLINGS = {
    SourceKind.ATTRIBUTE: "{0}.{operand}",
    SourceKind.INSTANCE_DICT: "{0}.__dict__",
    SourceKind.CLASS_LOOKUP: "{0}.{operand}",
    SourceKind.TYPE: "type({0})",
    SourceKind.ENTRY: "{0}[{operand!r}]",
    SourceKind.ITEM: "{0}[{operand}]",
    SourceKind.CONTENTS: "{0}.cell_contents",
}


class Source:
    """A path from the frame's values to a value that the trace read. Equal paths are one object."""

    __slots__ = ("_name", "inputs", "kind", "operand")

    def __init__(self, kind: SourceKind, inputs: tuple[Source, ...], operand: Any) -> None:
        self.kind = kind
        self.inputs = inputs
        self.operand = operand
        self._name = ""
        if kind is SourceKind.CALL and any(source.kind is SourceKind.CALL for source in inputs):
            self._name = self._short_name()  # at once, since a chain of arithmetic may be too long for recursion

    @property
    def name(self) -> str:
        self._name = self._name or self._short_name()
        return self._name

    def _short_name(self) -> str:
        """The source as Python would spell it. A long one is cut short, as arithmetic can double it at each step."""
        name = self._spelling()
        if len(name) <= MAX_NAME_LENGTH or self.kind is not SourceKind.CALL:
            return name
        return f"{name[: MAX_NAME_LENGTH // 2]}...{hashlib.sha256(ascii(name).encode()).hexdigest()[:16]}"

    def _spelling(self) -> str:
        names = [source.name for source in self.inputs]
        if self.kind is SourceKind.ROOT:
            return str(self.operand[1])
        if self.kind is SourceKind.CALL:
            return f"{getattr(self.operand, '__name__', 'call')}({', '.join(names)})"
        if self.kind is SourceKind.ENTRY and len(names) == 2:
            return f"{names[0]}[{names[1]}]"
        return SPELLINGS.get(self.kind, "{operand!r}").format(*names, operand=self.operand)

    def value_for(self, roots: Sequence[object]) -> object:
        """Its value in a call, for which the guards before it hold."""
        if self.kind is SourceKind.ROOT:
            return roots[self.operand[0]]
        return FETCHES[self.kind](*[base.value_for(roots) for base in self.inputs], self.operand)

    @property
    def is_argument(self) -> bool:
        """Whether the value is passed to the frame, perhaps in a plain container, as opposed to being state."""
        if self.kind is SourceKind.ROOT:
            return bool(self.operand[0])
        return self.kind in (SourceKind.ITEM, SourceKind.ENTRY, SourceKind.CALL) and any(
            source.is_argument for source in self.inputs[:1]
        )
