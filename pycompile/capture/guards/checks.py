"""Guards: the facts that a trace relied on, as data. The extension checks them; `first_failure` is its Python twin."""

from __future__ import annotations

import enum
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch

from pycompile.capture.guards.queries import ABOUT_TENSORS, SETUPS, stored_length
from pycompile.capture.guards.sources import FETCHES, MISSING, Identity, Source, SourceKind
from pycompile.capture.python_types import SINGULAR, is_a, is_told_apart_by_repr
from pycompile.diagnostics import log
from pycompile.graph.ir import hashable
from pycompile.graph.modes import WithoutOverrides
from pycompile.records import NamedTuple
from pycompile.runtime.extension import _C, device_code, dtype_code
from pycompile.symbolic.expr import FUNCTIONS, Symbol
from pycompile.symbolic.program import SizeProgram
from pycompile.symbolic.scope import RELATIONS, Condition
from pycompile.tracing.modes import STAMPED_MODES

SIZE_OPERATIONS = {"add": operator.add, "mul": operator.mul, **FUNCTIONS}


class GuardKind(enum.StrEnum):
    """What a guard checks of the values of its inputs. `csrc` knows these by name, except for `ONCE`."""

    IS = enum.auto()  # the object of an `Identity`
    HAS_TYPE = enum.auto()  # exactly
    EQUALS = enum.auto()  # a constant, in type and value
    LENGTH = enum.auto()
    PRESENT = enum.auto()  # whether the value is there, as opposed to `MISSING`
    SAME = enum.auto()  # two values are one object
    DISTINCT = enum.auto()  # no two values are
    TENSOR = enum.auto()  # fits a `TensorPattern`
    SIZES = enum.auto()  # satisfy `SizeConditions`
    ONCE = enum.auto()  # see `Once`


ON_IDENTITIES = frozenset({GuardKind.IS, GuardKind.HAS_TYPE})
IMPLY_PRESENCE = ON_IDENTITIES | {GuardKind.EQUALS, GuardKind.SAME}


class TensorPattern(NamedTuple):
    """The metadata that a tensor must have."""

    dtype: torch.dtype
    device: torch.device
    sizes: tuple[int, ...]  # -1 matches anything
    strides: tuple[int, ...]
    requires_grad: bool


class SizeConditions(NamedTuple):
    """Conditions on symbols, whose values are the guard's inputs."""

    symbols: tuple[Symbol, ...]
    conditions: tuple[Condition, ...]

    def program(self) -> tuple[SizeProgram, list[int], dict[str, list[int]]]:
        """The size program, the registers of the symbols, and by relation the registers to compare with zero."""
        program = SizeProgram()
        slots = [program.bind(symbol) for symbol in self.symbols]
        tests: dict[str, list[int]] = {relation: [] for relation in RELATIONS}
        for size, relation in self.conditions:
            tests[relation].append(program.register(size))
        return program, slots, tests


class Once(NamedTuple):
    """A call that each process makes once, when it loads the guards, and the result that it must give."""

    function: Callable[..., Any]
    constants: tuple[Any, ...]
    result: Any


class Guard(NamedTuple):
    """A predicate on the values of some sources."""

    kind: GuardKind
    inputs: tuple[Source, ...]
    operand: Any

    def __str__(self) -> str:
        return SPELLINGS[self.kind].format(", ".join(source.name for source in self.inputs), self.operand)


def _matches(tensor: torch.Tensor, pattern: TensorPattern) -> bool:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg() or tensor.is_conj():
        return False
    if (tensor.dtype, tensor.device, tensor.ndim) != (pattern.dtype, pattern.device, len(pattern.sizes)):
        return False
    numbers = zip(pattern.sizes + pattern.strides, (*tensor.shape, *tensor.stride()), strict=True)
    return tensor.requires_grad == pattern.requires_grad and all(wanted in (-1, actual) for wanted, actual in numbers)


def _sizes_hold(*values: Any) -> bool:
    """Whether the numbers satisfy the `SizeConditions` that come last. As in the extension, any overflow fails."""
    *numbers, sizes = values
    program, slots, tests = sizes.program()
    registers = list(program.initial)
    for slot, number in zip(slots, numbers, strict=True):
        registers[slot] = number
    for function, result, left, right in program.pending:
        registers[result] = SIZE_OPERATIONS[function](registers[left], registers[right])
    if not all(-(2**63) <= number < 2**63 for number in registers):
        return False
    return all(RELATIONS[relation](registers[slot], 0) for relation in RELATIONS for slot in tests[relation])


def _equals(value: object, wanted: object) -> bool:
    return type(value) is type(wanted) and hashable(value) == hashable(wanted)


def _holds_once(*values: Any) -> bool:
    *inputs, (function, constants, result) = values
    return bool(function(*inputs, *constants) == result)


# Each takes the values of the guard's inputs, then its operand.
CHECKS: dict[GuardKind, Callable[..., object]] = {
    GuardKind.IS: lambda value, identity: identity.matches(value),
    GuardKind.HAS_TYPE: lambda value, identity: identity.matches(type(value)),
    GuardKind.ONCE: _holds_once,
    GuardKind.EQUALS: lambda value, wanted: value is wanted or _equals(value, wanted),
    GuardKind.LENGTH: lambda value, length: stored_length(value) == length,
    GuardKind.PRESENT: lambda value, wanted: (value is not MISSING) == wanted,
    GuardKind.SAME: lambda a, b, _: a is b,
    GuardKind.DISTINCT: lambda *values: len(set(map(id, values[:-1]))) == len(values) - 1,
    GuardKind.TENSOR: WithoutOverrides(_matches),
    GuardKind.SIZES: _sizes_hold,
}
STEPS: dict[str, Callable[..., object]] = dict([*FETCHES.items(), *CHECKS.items()])
SPELLINGS = {
    GuardKind.IS: "{0} is {1}",
    GuardKind.HAS_TYPE: "{0} is of type {1}",
    GuardKind.EQUALS: "{0} == {1!r}",
    GuardKind.ONCE: "once, {1.function.__name__}({0}, *{1.constants}) == {1.result!r}",
    GuardKind.LENGTH: "len({0}) == {1}",
    GuardKind.PRESENT: "{0} exists: {1}",
    GuardKind.SAME: "{0} are one object",
    GuardKind.DISTINCT: "{0} are different objects",
    GuardKind.TENSOR: "{0} fits {1}",
    GuardKind.SIZES: "{1.symbols} = ({0}) satisfy {1.conditions}",
}


def exact_key(constant: object) -> object:
    """A key that is equal only for constants that nothing can tell apart."""
    if isinstance(constant, (tuple, frozenset)) and not is_a(constant, SINGULAR):
        return type(constant), *map(exact_key, constant)
    if is_a(constant, SINGULAR):
        return id(constant), type(constant)
    return (type(constant), repr(constant)) if is_told_apart_by_repr(constant) else hashable(constant)


class GuardSet:
    """Collects guards in the order of discovery, which puts the check of a value's type before any read from it."""

    def __init__(self, root_names: Sequence[str]) -> None:
        self.roots = [Source(SourceKind.ROOT, (), root) for root in enumerate(root_names)]
        self.guards: dict[tuple[Any, tuple[Source, ...]], Guard] = {}
        self._sources: dict[Any, Source] = {}
        self._identities: dict[int, Identity] = {}
        self.is_storable = True

    def identity(self, target: object) -> Identity:
        known = self._identities.get(id(target))
        if known is None or known.get() is not target:
            known = self._identities[id(target)] = Identity(target)
        return known

    def once(self, call: Once, *inputs: Source) -> None:
        self.guards.setdefault((call[:2], inputs), Guard(GuardKind.ONCE, inputs, call))

    def sizes(self, conditions: SizeConditions, *inputs: Source) -> None:
        self.guards.setdefault((conditions, inputs), Guard(GuardKind.SIZES, inputs, conditions))

    def source(self, kind: SourceKind, *inputs: Source, operand: object = None) -> Source:
        if operand is None or type(operand) in (str, int):
            key: tuple[object, ...] = kind, inputs, operand
        else:
            if kind is SourceKind.CALL and torch._C._len_torch_function_stack() and operand in ABOUT_TENSORS:
                operand = WithoutOverrides(operand)
            key = kind, inputs, type(operand), exact_key(operand)
        if (source := self._sources.get(key)) is None:
            source = self._sources[key] = Source(kind, inputs, operand)
        return source

    def add(self, kind: GuardKind, *inputs: Source, operand: object = None) -> None:
        if (key := (kind, inputs)) not in self.guards:
            self.guards[key] = Guard(kind, inputs, self.identity(operand) if kind in ON_IDENTITIES else operand)

    def release(self) -> None:
        self.guards.clear()
        self._sources.clear()

    def finish(self, results: Iterable[Source]) -> GuardList:
        steps: list[Source | Guard] = []
        fetched = set(self.roots)

        def fetch(sources: Iterable[Source]) -> None:
            for source in sources:
                if source not in fetched:
                    if not fetched.issuperset(source.inputs):
                        fetch(source.inputs)
                    fetched.add(source)
                    steps.append(source)

        present = GuardKind.PRESENT
        checked = {inputs[0] for kind, inputs, _ in self.guards.values() if kind in IMPLY_PRESENCE}
        for guard in self.guards.values():
            if guard.kind is not present or guard.inputs[0] not in checked:
                fetch(guard.inputs)
                steps.append(guard)
        fetch(results := list(results))
        guard_list = GuardList(self.roots, steps, results)
        for identity, bases in guard_list.ancestry().items():
            identity.bases = bases
        return guard_list


class GuardList(NamedTuple):
    """Fetches and checks in the order they run, and the sources whose values the compiled code takes."""

    roots: Sequence[Source]
    steps: Sequence[Source | Guard]
    results: Sequence[Source]

    def __reduce__(self) -> tuple[object, ...]:
        """As columns of plain values, which are stored and loaded several times faster than so many objects."""
        every = [*self.roots, *self.steps]
        place = {step: at for at, step in enumerate(every) if type(step) is Source}.__getitem__
        inputs = [step.inputs for step in every]
        columns = [step.kind for step in every], [*map(len, inputs)], [step.operand for step in every]
        places = [*map(place, itertools.chain(*inputs, self.results))]
        return _from_columns, (*columns, places, len(self.roots))

    def first_failure(self, roots: Sequence[object], is_first: bool = False) -> int:
        """The position of the first step that fails, or -1."""
        values = dict(zip(self.roots, roots, strict=True))
        skipped = None if is_first else GuardKind.ONCE
        for position, step in enumerate(self.steps):
            kind, inputs = step.kind, step.inputs
            if kind is skipped:
                continue
            try:
                if len(inputs) == 1:  # as most have, for which unpacking would take longer than the step
                    result = STEPS[kind](values[inputs[0]], step.operand)
                else:
                    result = STEPS[kind](*[values[source] for source in inputs], step.operand)
                if type(step) is Source:
                    values[step] = result
                elif not result:
                    return position
            except Exception:
                return position
        return -1

    def has_setup(self) -> bool:
        """Whether loading the guards makes a call that each new object needs, as for an optimizer's state."""
        return any(step.operand.function in SETUPS for step in self.steps if type(step.operand) is Once)

    def holds_after_setup(self, roots: Sequence[object]) -> bool:
        """Whether the guards fail, and hold after the calls that loading them makes."""
        return self.first_failure(roots) >= 0 and self.first_failure(roots, is_first=True) < 0

    def identities(self) -> list[Identity]:
        return list({step.operand: None for step in self.steps if type(step.operand) is Identity})

    def ancestry(self) -> dict[Identity, dict[int, Identity]]:
        """How the classes among the identities descend from each other, which `isinstance` has relied on."""
        classes = {id(x.get()): x for x in self.identities() if isinstance(x.get(), type)}
        return {
            identity: {
                at: classes[id(base)] for at, base in enumerate(identity.get().__mro__) if at and id(base) in classes
            }
            for identity in classes.values()
        }

    def binds_to(self, roots: Sequence[object]) -> bool:
        """Checks a list that was loaded, in full, and ties its identities to this process's objects."""
        if (position := self.first_failure(roots, is_first=True)) >= 0:
            log.stage("cache", lambda: f"a stored variant does not fit: it does not hold that {self.explain(position)}")
            return False
        identities = self.identities()
        are_distinct = len({id(identity.get()) for identity in identities}) == len(identities)
        return are_distinct and all(identity.bases == bases for identity, bases in self.ancestry().items())

    def explain(self, position: int) -> str:
        step = self.steps[position]
        return f"{step.name} can be read" if isinstance(step, Source) else str(step)

    def describe(self) -> str:
        return "\n".join(str(step) for step in self.steps if isinstance(step, Guard))

    def compiled(self) -> Any:
        """The extension's checker for this list."""
        sources = [*self.roots, *[step for step in self.steps if isinstance(step, Source)]]
        registers = {source: number for number, source in enumerate(sources)}
        operations: list[Operation] = []
        for step in self.steps:
            name: str = step.kind
            operand, inputs = step.operand, step.inputs
            if name in TRANSLATED:
                name, operand = _for_extension(step.kind, operand)
            read = (registers[inputs[0]],) if len(inputs) == 1 else [registers[source] for source in inputs]
            # A `ONCE` keeps its place, so that both checkers number their steps alike.
            operations.append(ALWAYS_HOLDS if name == "once" else (name, read, operand))
        return _C.Guards(len(self.roots), operations, [registers[source] for source in self.results], MISSING)


def _from_columns(
    kinds: Sequence[SourceKind | GuardKind],
    input_counts: Sequence[int],
    operands: Sequence[object],
    places: Sequence[int],
    root_count: int,
) -> GuardList:
    """`places` has those of each step's inputs in turn, and then those of the results."""
    every: list[Any] = []
    sources = map(every.__getitem__, places)
    for kind, count, operand in zip(kinds, input_counts, operands, strict=True):
        inputs = (next(sources),) if count == 1 else tuple(itertools.islice(sources, count))
        every.append(Source(kind, inputs, operand) if isinstance(kind, SourceKind) else Guard(kind, inputs, operand))
    return GuardList(every[:root_count], every[root_count:], list(sources))


# What the extension runs: the name of a fetch or a check, the registers of its inputs, and its operand.
Operation: TypeAlias = tuple[str, Sequence[int], object]
ALWAYS_HOLDS: Operation = (GuardKind.DISTINCT, (), None)
TRANSLATED = {GuardKind.IS, GuardKind.HAS_TYPE, GuardKind.TENSOR, GuardKind.SIZES, SourceKind.REFERENT, SourceKind.CALL}


def _for_extension(kind: SourceKind | GuardKind, operand: Any) -> tuple[str, object]:
    """A step's name and operand as the extension takes them. It has special forms for weak references and modes."""
    if isinstance(operand, Identity):
        if kind is GuardKind.IS and operand.is_weak:
            return "is_referent", operand.reference
        if kind is SourceKind.REFERENT and not operand.is_weak:
            return SourceKind.CONSTANT, operand.reference
        return kind, operand.reference
    if kind is SourceKind.CALL and any(operand is query for query in STAMPED_MODES):
        return "mode", operand
    if kind is GuardKind.TENSOR:
        dtype, device, *rest = operand
        return kind, (dtype_code(dtype), device_code(device), *rest, dtype.is_complex)
    if kind is GuardKind.SIZES:
        program, slots, tests = operand.program()
        return kind, (program.initial, slots, program.pending, *tests.values())
    return kind, operand
