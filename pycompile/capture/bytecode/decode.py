"""Translates bytecode into steps that are the same for every Python version. With `encode`, the only place that knows
the differences.

The value stack keeps CPython's own layout, so that a frame can go on in CPython from any instruction. Most steps that
compute are `Apply`: a real function of the values on top of the stack, which a graph break can simply call.
"""

from __future__ import annotations

import builtins
import dis
import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

from pycompile.capture.bytecode import intrinsics as run
from pycompile.capture.bytecode.intrinsics import EXHAUSTED, NULL
from pycompile.capture.bytecode.steps import (
    Apply,
    BuildSlice,
    Call,
    Collect,
    Copy,
    DropNull,
    EnterHandler,
    ExitWithException,
    FillNull,
    Jump,
    JumpIf,
    LeaveHandler,
    LeaveIfExhausted,
    Lift,
    Load,
    LoadCell,
    LoadGlobal,
    MakeCell,
    MakeFunction,
    Negate,
    Pop,
    Push,
    PushGlobals,
    RaiseCurrent,
    Reraise,
    Return,
    Send,
    SetFunctionPart,
    Sink,
    Spread,
    Step,
    Store,
    StoreCell,
    Swap,
    Take,
    Unknown,
    Yield,
)
from pycompile.records import NamedTuple

VERSION = sys.version_info[:2]


class Handler(NamedTuple):
    """An entry of the exception table."""

    target: int  # the index of an instruction
    depth: int  # that the stack is cut back to
    pushes_position: bool


class Instruction(NamedTuple):
    """One of CPython's instructions, with its prefixes, as steps."""

    offset: int
    line: int
    steps: tuple[Step, ...]
    handler: Handler | None

    def starts_with(self, kind: type[Step]) -> bool:
        return bool(self.steps) and type(self.steps[0]) is kind


class Program(NamedTuple):
    """A decoded code object."""

    instructions: list[Instruction]
    slots: tuple[str, ...]  # the names of locals, cells and free variables, in CPython's order


BINARY = "add and_ floordiv lshift matmul mul mod or_ pow rshift sub truediv xor".split()
BINARY_OPERATORS = [getattr(operator, name) for name in (*BINARY, *[f"i{name.rstrip('_')}" for name in BINARY])]
COMPARISONS = dict(zip("< <= == != > >=".split(), "lt le eq ne gt ge".split(), strict=True))
BINARY_OPERATORS.append(operator.getitem)
COMMON_CONSTANTS = (AssertionError, NotImplementedError, tuple, all, any)
SPECIAL_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__")
CONVERSIONS = {1: str, 2: repr, 3: ascii}
PREFIXES = ("EXTENDED_ARG", "KW_NAMES", "PRECALL")  # they belong to the instruction that follows
FUNCTION_PARTS = {16: "__annotate__", 8: "closure", 4: "__annotations__", 2: "__kwdefaults__", 1: "__defaults__"}

POP = Pop()
DUPLICATE = Copy(1)
EXCHANGE = Swap(2)
TRUTH = Apply(operator.truth, 1)


def _callable(steps: list[Step], as_method: bool = True) -> list[Step]:
    """Puts the empty slot beside what `steps` leave on the stack: above it from Python 3.13 on, and below it before."""
    if not as_method:
        return steps
    return [*steps, Push(NULL)] if VERSION >= (3, 13) else [*steps, Push(NULL), EXCHANGE]


def _comparison(instruction: dis.Instruction) -> list[Step]:
    compare = Apply(getattr(operator, COMPARISONS[instruction.argval]), 2)
    return [compare, TRUTH] if "bool" in instruction.argrepr else [compare]


def _test(function: Callable[..., object], is_negated: int) -> list[Step]:
    return [Apply(function, 2), Negate()] if is_negated else [Apply(function, 2)]


def _add_to(container: int, method: Callable[..., Any], count: int = 1) -> list[Step]:
    """Calls a method of the container that lies deeper in the stack."""
    return [Copy(container + count), Sink(count), Apply(method, count + 1), POP]


def _format(flags: int) -> list[Step]:
    convert: list[Step] = [Apply(CONVERSIONS[flags & 3], 1)] if flags & 3 else []
    return [EXCHANGE, *convert, EXCHANGE, Apply(format, 2)] if flags & 4 else [*convert, Apply(format, 1)]


def _make_function(flags: int) -> list[Step]:
    return [MakeFunction(), *[SetFunctionPart(part) for bit, part in FUNCTION_PARTS.items() if flags & bit]]


def _call_unpacked(flags: int | None) -> list[Step]:
    if flags is None:  # the keywords always have a slot, which may be empty
        return [FillNull(), DropNull(4), Apply(run.call_unpacked, 3)]
    return [DropNull(3 + (flags & 1)), Apply(run.call_unpacked, 2 + (flags & 1))]


def _intrinsic(name: str) -> list[Step]:
    known = {"INTRINSIC_UNARY_POSITIVE": Apply(operator.pos, 1), "INTRINSIC_LIST_TO_TUPLE": Apply(tuple, 1)}
    return [known.get(name, Unknown(name))]


FIXED: dict[str, list[Step]] = {
    **dict.fromkeys(("NOP", "NOT_TAKEN", "RESUME", "COPY_FREE_VARS"), []),  # noqa: RUF024
    "POP_TOP": [POP],
    "POP_ITER": [POP],
    "PUSH_NULL": [Push(NULL)],
    "RETURN_VALUE": [Return()],
    "RETURN_GENERATOR": [Push(None)],
    "YIELD_VALUE": [Yield()],
    "GET_YIELD_FROM_ITER": [Apply(iter, 1)],
    "END_SEND": [EXCHANGE, POP],
    "GET_ITER": [Apply(iter, 1)],
    "GET_LEN": [DUPLICATE, Apply(len, 1)],
    "TO_BOOL": [TRUTH],
    "UNARY_NOT": [TRUTH, Negate()],
    "UNARY_NEGATIVE": [Apply(operator.neg, 1)],
    "UNARY_POSITIVE": [Apply(operator.pos, 1)],
    "UNARY_INVERT": [Apply(operator.invert, 1)],
    "BINARY_SUBSCR": [Apply(operator.getitem, 2)],
    "STORE_SUBSCR": [Lift(3), Apply(operator.setitem, 3), POP],
    "DELETE_SUBSCR": [Apply(operator.delitem, 2), POP],
    "BINARY_SLICE": [BuildSlice(2), Apply(operator.getitem, 2)],
    "STORE_SLICE": [BuildSlice(2), Lift(3), Apply(operator.setitem, 3), POP],
    "LIST_TO_TUPLE": [Apply(tuple, 1)],
    "FORMAT_SIMPLE": [Apply(format, 1)],
    "FORMAT_WITH_SPEC": [Apply(format, 2)],
    "LOAD_ASSERTION_ERROR": [Push(AssertionError)],
    "LOAD_BUILD_CLASS": [Push(builtins.__build_class__)],
    "BEFORE_WITH": [
        *(DUPLICATE, Push("__exit__"), Apply(run.special_method, 2), EXCHANGE),
        *(Push("__enter__"), Apply(run.special_method, 2), Push(NULL), Call(0, ())),
    ],
    "WITH_EXCEPT_START": [ExitWithException(5 if VERSION >= (3, 14) else 4)],
    "PUSH_EXC_INFO": [EnterHandler()],
    "POP_EXCEPT": [LeaveHandler()],
    "CHECK_EXC_MATCH": [Copy(2), EXCHANGE, Apply(isinstance, 2)],
    "RERAISE": [Reraise()],
    "MATCH_SEQUENCE": [DUPLICATE, Push(run.SEQUENCE_FLAG), Apply(run.has_type_flag, 2)],
    "MATCH_MAPPING": [DUPLICATE, Push(run.MAPPING_FLAG), Apply(run.has_type_flag, 2)],
    "MATCH_KEYS": [Copy(2), Copy(2), Apply(run.match_keys, 2)],
}
WITH_ARGUMENT: dict[str, Callable[[Any], list[Step]]] = {
    **dict.fromkeys(("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK", "LOAD_CLOSURE"), lambda i: [Load(i.arg)]),
    "LOAD_FAST_AND_CLEAR": lambda i: [Take(i.arg)],
    "STORE_FAST": lambda i: [Store(i.arg)],
    "DELETE_FAST": lambda i: [Load(i.arg), POP, Push(NULL), Store(i.arg)],
    "LOAD_FAST_LOAD_FAST": lambda i: [Load(i.arg >> 4), Load(i.arg & 15)],
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": lambda i: [Load(i.arg >> 4), Load(i.arg & 15)],
    "STORE_FAST_LOAD_FAST": lambda i: [Store(i.arg >> 4), Load(i.arg & 15)],
    "STORE_FAST_STORE_FAST": lambda i: [Store(i.arg >> 4), Store(i.arg & 15)],
    "MAKE_CELL": lambda i: [MakeCell(i.arg)],
    "LOAD_DEREF": lambda i: [LoadCell(i.arg)],
    "STORE_DEREF": lambda i: [StoreCell(i.arg)],
    "DELETE_DEREF": lambda i: [LoadCell(i.arg), POP, Push(NULL), StoreCell(i.arg)],
    "LOAD_CONST": lambda i: [Push(i.argval)],
    "LOAD_SMALL_INT": lambda i: [Push(i.arg)],
    "LOAD_COMMON_CONSTANT": lambda i: [Push(COMMON_CONSTANTS[i.arg])],
    "LOAD_SPECIAL": lambda i: _callable([Push(SPECIAL_METHODS[i.arg]), Apply(run.special_method, 2)]),
    "RETURN_CONST": lambda i: [Push(i.argval), Return()],
    "COPY": lambda i: [Copy(i.arg)],
    "SWAP": lambda i: [Swap(i.arg)],
    "LOAD_GLOBAL": lambda i: _callable([LoadGlobal(i.argval)], i.arg & 1),
    "STORE_GLOBAL": lambda i: [PushGlobals(), Push(i.argval), Lift(3), Apply(operator.setitem, 3), POP],
    "DELETE_GLOBAL": lambda i: [
        LoadGlobal(i.argval),
        POP,
        PushGlobals(),
        Push(i.argval),
        Apply(operator.delitem, 2),
        POP,
    ],
    "LOAD_ATTR": lambda i: _callable([Push(i.argval), Apply(getattr, 2)], VERSION >= (3, 12) and i.arg & 1),
    "LOAD_METHOD": lambda i: _callable([Push(i.argval), Apply(getattr, 2)]),
    "LOAD_SUPER_ATTR": lambda i: _callable([Push(i.argval), Apply(run.super_attribute, 4)], i.arg & 1),
    "STORE_ATTR": lambda i: [Push(i.argval), Lift(3), Apply(setattr, 3), POP],
    "DELETE_ATTR": lambda i: [Push(i.argval), Apply(delattr, 2), POP],
    "IMPORT_NAME": lambda i: [Push(i.argval), PushGlobals(), Apply(run.import_name, 4)],
    "IMPORT_FROM": lambda i: [DUPLICATE, Push(i.argval), Apply(getattr, 2)],
    "BINARY_OP": lambda i: [Apply(BINARY_OPERATORS[i.arg], 2)],
    "COMPARE_OP": _comparison,
    "IS_OP": lambda i: _test(operator.is_, i.arg),
    "CONTAINS_OP": lambda i: [EXCHANGE, *_test(operator.contains, i.arg)],
    "BUILD_TUPLE": lambda i: [Collect(tuple, i.arg)],
    "BUILD_LIST": lambda i: [Collect(list, i.arg)],
    "BUILD_SLICE": lambda i: [BuildSlice(i.arg)],
    "BUILD_SET": lambda i: [Apply(run.build_set, i.arg)],
    "BUILD_MAP": lambda i: [Apply(run.build_dict, 2 * i.arg)],
    "BUILD_CONST_KEY_MAP": lambda i: [Apply(run.build_dict_with_keys, i.arg + 1)],
    "BUILD_STRING": lambda i: [Apply(run.build_string, i.arg)],
    "FORMAT_VALUE": lambda i: _format(i.arg),
    "CONVERT_VALUE": lambda i: [Apply(CONVERSIONS[i.arg], 1)],
    "LIST_APPEND": lambda i: _add_to(i.arg, list.append),
    "LIST_EXTEND": lambda i: _add_to(i.arg, list.extend),
    "SET_ADD": lambda i: _add_to(i.arg, set.add),
    "SET_UPDATE": lambda i: _add_to(i.arg, set.update),
    "MAP_ADD": lambda i: _add_to(i.arg, dict.__setitem__, 2),
    "DICT_UPDATE": lambda i: _add_to(i.arg, run.update_dict),
    "DICT_MERGE": lambda i: _add_to(i.arg, run.merge_keywords),
    "UNPACK_SEQUENCE": lambda i: [Push(i.arg), Apply(run.unpack, 2), Spread()],
    "UNPACK_EX": lambda i: [Push(i.arg & 255), Push(i.arg >> 8), Apply(run.unpack_starred, 3), Spread()],
    "MAKE_FUNCTION": lambda i: _make_function(i.arg or 0),
    "SET_FUNCTION_ATTRIBUTE": lambda i: [SetFunctionPart(FUNCTION_PARTS[i.arg])],
    "CALL_KW": lambda i: [Call(i.arg, None)],
    "CALL_FUNCTION_EX": lambda i: _call_unpacked(i.arg),
    "CALL_INTRINSIC_1": lambda i: _intrinsic(i.argrepr),
    "RAISE_VARARGS": lambda i: [Apply(run.throw, i.arg)] if i.arg else [RaiseCurrent()],
    "MATCH_CLASS": lambda i: [Push(i.arg), Apply(run.match_class, 4)],
}
# After an exhausted `FOR_ITER`, CPython skips the instructions at the target that would clean up.
LOOP_EXIT_SKIPS = {(3, 11): 0, (3, 12): 1}.get(VERSION, 2)


def _jump(name: str, target: int) -> list[Step]:
    if name == "FOR_ITER":
        return [DUPLICATE, Push(EXHAUSTED), Apply(next, 2), LeaveIfExhausted(target + LOOP_EXIT_SKIPS)]
    if name == "SEND":
        return [Send(target, VERSION < (3, 12))]
    if "_IF_" not in name:
        return [Jump(target)]
    test: list[Step] = [Push(None), Apply(operator.is_, 2)] if name.endswith("NONE") else [TRUTH]
    branch = JumpIf("FALSE" not in name and "NOT" not in name, target)
    return [DUPLICATE, *test, branch, POP] if name.endswith("OR_POP") else [*test, branch]


@functools.lru_cache(maxsize=2048)
def _decode(code: types.CodeType, identity: int) -> Program:
    groups: list[list[dis.Instruction]] = [[]]
    for instruction in dis.get_instructions(code):
        groups[-1].append(instruction)
        if instruction.opname not in PREFIXES:
            groups.append([])
    index_of = {member.offset: index for index, group in enumerate(groups) for member in group}
    entries = iter(dis.Bytecode(code).exception_entries if code.co_exceptiontable else ())  # type: ignore[attr-defined]
    entry = next(entries, None)
    line = code.co_firstlineno
    decoded: list[Instruction] = []
    for group in groups[:-1]:
        last = group[-1]
        while entry and entry.end <= last.offset:
            entry = next(entries, None)
        handler = (
            Handler(index_of[entry.target], entry.depth, entry.lasti) if entry and entry.start <= last.offset else None
        )
        if handler and groups[handler.target][-1].opname == "CLEANUP_THROW":
            handler = decoded[-1].handler  # that of the whole `yield from`, as before 3.12
        if handler and groups[handler.target][-1].argrepr == "INTRINSIC_STOPITERATION_ERROR":
            handler = None  # generators do this conversion themselves, as before 3.12
        if last.opname == "CALL":
            names = next((code.co_consts[i.arg or 0] for i in group if i.opname == "KW_NAMES"), ())
            steps: list[Step] = [Call(last.arg or 0, names)]
        elif last.opcode in dis.hasjrel:
            steps = _jump(last.opname, index_of[last.argval])
        elif last.opname in WITH_ARGUMENT:
            steps = WITH_ARGUMENT[last.opname](last)
        else:
            steps = FIXED.get(last.opname, [Unknown(last.opname)])
        line = (last.positions and last.positions.lineno) or line
        decoded.append(Instruction(group[0].offset, line, tuple(steps), handler))
    cells = [name for name in code.co_cellvars if name not in code.co_varnames]
    return Program(decoded, (*code.co_varnames, *cells, *code.co_freevars))


def decode(code: types.CodeType) -> Program:
    return _decode(code, id(code))  # code objects can be equal yet differ in their lines


def live_slots(program: Program, start: int) -> set[int]:
    """The slots that may be read, from an instruction on, before they are written."""
    live: set[int] = set()
    visited: dict[int, frozenset[int]] = {}  # the slots written on every path that has come this way
    pending = [(start, frozenset[int]())]
    while pending:
        index, written = pending.pop()
        if index >= len(program.instructions) or (index in visited and visited[index] <= written):
            continue
        written = visited[index] = written & visited.get(index, written)
        instruction = program.instructions[index]
        falls_through = True
        if instruction.handler:
            pending.append((instruction.handler.target, written))
        for step in instruction.steps:
            if isinstance(step, (Load, Take, LoadCell, StoreCell, MakeCell)) and step.slot not in written:
                live.add(step.slot)
            elif isinstance(step, Store):
                written |= {step.slot}
            elif isinstance(step, (Jump, JumpIf, LeaveIfExhausted, Send)):
                pending.append((step.target, written))
            falls_through &= not isinstance(step, (Jump, Return, Reraise, RaiseCurrent))
        if falls_through:
            pending.append((index + 1, written))
    return live
