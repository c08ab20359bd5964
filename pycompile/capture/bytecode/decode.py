"""Translates bytecode into steps that are the same for every Python version. With `encode`, the only place that knows
the differences.

The value stack keeps CPython's own layout, so that a frame can go on in CPython from any instruction. Most steps that
compute are `apply`: a real function of the values on top of the stack, which a graph break can simply call.
"""

from __future__ import annotations

import builtins
import dis
import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from pycompile.capture.bytecode import intrinsics as run
from pycompile.capture.bytecode.intrinsics import EXHAUSTED, NULL

Step = tuple[Any, ...]  # a name, then arguments
VERSION = sys.version_info[:2]


class Handler(NamedTuple):
    target: int
    depth: int
    pushes_position: bool


class Instruction(NamedTuple):
    offset: int
    line: int
    steps: tuple[Step, ...]
    handler: Handler | None


class Program(NamedTuple):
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

POP, DUPLICATE, EXCHANGE = ("pop",), ("copy", 1), ("swap", 2)
TRUTH = ("apply", operator.truth, 1)


def apply(function: Callable[..., Any], count: int) -> Step:
    return "apply", function, count


def push(value: Any) -> Step:
    return "push", value


def _callable(steps: list[Step], as_method: bool = True) -> list[Step]:
    """Puts the empty slot beside what `steps` leave on the stack."""
    return [*steps, push(NULL), *[EXCHANGE] * (VERSION < (3, 13))] if as_method else steps


def _add_to(container: int, method: Callable[..., Any], count: int = 1) -> list[Step]:
    """Calls a method of the container that lies deeper in the stack."""
    return [("copy", container + count), ("sink", count), apply(method, count + 1), POP]


def _format(flags: int) -> list[Step]:
    convert = [apply(CONVERSIONS[flags & 3], 1)] if flags & 3 else []
    return [EXCHANGE, *convert, EXCHANGE, apply(format, 2)] if flags & 4 else [*convert, apply(format, 1)]


def _make_function(flags: int) -> list[Step]:
    return [("make_function",), *[("set_function_part", part) for bit, part in FUNCTION_PARTS.items() if flags & bit]]


def _call_unpacked(flags: int | None) -> list[Step]:
    if flags is None:  # the keywords always have a slot, which may be empty
        return [("fill_null",), ("drop_null", 4), apply(run.call_unpacked, 3)]
    return [("drop_null", 3 + (flags & 1)), apply(run.call_unpacked, 2 + (flags & 1))]


def _intrinsic(name: str) -> list[Step]:
    known = {"INTRINSIC_UNARY_POSITIVE": apply(operator.pos, 1), "INTRINSIC_LIST_TO_TUPLE": apply(tuple, 1)}
    return [known.get(name, ("unsupported", name))]


FIXED: dict[str, list[Step]] = {
    **dict.fromkeys(("NOP", "NOT_TAKEN", "RESUME", "COPY_FREE_VARS"), []),  # noqa: RUF024
    "POP_TOP": [POP],
    "POP_ITER": [POP],
    "PUSH_NULL": [push(NULL)],
    "RETURN_VALUE": [("return",)],
    "RETURN_GENERATOR": [push(None)],
    "YIELD_VALUE": [("yield",)],
    "GET_YIELD_FROM_ITER": [apply(iter, 1)],
    "END_SEND": [EXCHANGE, POP],
    "GET_ITER": [apply(iter, 1)],
    "GET_LEN": [DUPLICATE, apply(len, 1)],
    "TO_BOOL": [TRUTH],
    "UNARY_NOT": [TRUTH, ("negate",)],
    "UNARY_NEGATIVE": [apply(operator.neg, 1)],
    "UNARY_POSITIVE": [apply(operator.pos, 1)],
    "UNARY_INVERT": [apply(operator.invert, 1)],
    "BINARY_SUBSCR": [apply(operator.getitem, 2)],
    "STORE_SUBSCR": [("lift", 3), apply(operator.setitem, 3), POP],
    "DELETE_SUBSCR": [apply(operator.delitem, 2), POP],
    "BINARY_SLICE": [("slice", 2), apply(operator.getitem, 2)],
    "STORE_SLICE": [("slice", 2), ("lift", 3), apply(operator.setitem, 3), POP],
    "LIST_TO_TUPLE": [apply(tuple, 1)],
    "FORMAT_SIMPLE": [apply(format, 1)],
    "FORMAT_WITH_SPEC": [apply(format, 2)],
    "LOAD_ASSERTION_ERROR": [push(AssertionError)],
    "LOAD_BUILD_CLASS": [push(builtins.__build_class__)],
    "BEFORE_WITH": [
        *(DUPLICATE, push("__exit__"), apply(run.special_method, 2), EXCHANGE),
        *(push("__enter__"), apply(run.special_method, 2), push(NULL), ("call", 0, ())),
    ],
    "WITH_EXCEPT_START": [("exit_with_exception", 5 if VERSION >= (3, 14) else 4)],
    "PUSH_EXC_INFO": [("enter_handler",)],
    "POP_EXCEPT": [("leave_handler",)],
    "CHECK_EXC_MATCH": [("copy", 2), EXCHANGE, apply(isinstance, 2)],
    "RERAISE": [("reraise",)],
    "MATCH_SEQUENCE": [DUPLICATE, push(run.SEQUENCE_FLAG), apply(run.has_type_flag, 2)],
    "MATCH_MAPPING": [DUPLICATE, push(run.MAPPING_FLAG), apply(run.has_type_flag, 2)],
    "MATCH_KEYS": [("copy", 2), ("copy", 2), apply(run.match_keys, 2)],
}
WITH_ARGUMENT: dict[str, Callable[[Any], list[Step]]] = {
    **dict.fromkeys(("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK", "LOAD_CLOSURE"), lambda i: [("load", i.arg)]),
    "LOAD_FAST_AND_CLEAR": lambda i: [("take", i.arg)],
    "STORE_FAST": lambda i: [("store", i.arg)],
    "DELETE_FAST": lambda i: [("load", i.arg), POP, push(NULL), ("store", i.arg)],
    "LOAD_FAST_LOAD_FAST": lambda i: [("load", i.arg >> 4), ("load", i.arg & 15)],
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": lambda i: [("load", i.arg >> 4), ("load", i.arg & 15)],
    "STORE_FAST_LOAD_FAST": lambda i: [("store", i.arg >> 4), ("load", i.arg & 15)],
    "STORE_FAST_STORE_FAST": lambda i: [("store", i.arg >> 4), ("store", i.arg & 15)],
    "MAKE_CELL": lambda i: [("make_cell", i.arg)],
    "LOAD_DEREF": lambda i: [("load_cell", i.arg)],
    "STORE_DEREF": lambda i: [("store_cell", i.arg)],
    "DELETE_DEREF": lambda i: [("load_cell", i.arg), POP, push(NULL), ("store_cell", i.arg)],
    "LOAD_CONST": lambda i: [push(i.argval)],
    "LOAD_SMALL_INT": lambda i: [push(i.arg)],
    "LOAD_COMMON_CONSTANT": lambda i: [push(COMMON_CONSTANTS[i.arg])],
    "LOAD_SPECIAL": lambda i: _callable([push(SPECIAL_METHODS[i.arg]), apply(run.special_method, 2)]),
    "RETURN_CONST": lambda i: [push(i.argval), ("return",)],
    "COPY": lambda i: [("copy", i.arg)],
    "SWAP": lambda i: [("swap", i.arg)],
    "LOAD_GLOBAL": lambda i: _callable([("load_global", i.argval)], i.arg & 1),
    "STORE_GLOBAL": lambda i: [("globals",), push(i.argval), ("lift", 3), apply(operator.setitem, 3), POP],
    "DELETE_GLOBAL": lambda i: [
        ("load_global", i.argval),
        POP,
        ("globals",),
        push(i.argval),
        apply(operator.delitem, 2),
        POP,
    ],
    "LOAD_ATTR": lambda i: _callable([push(i.argval), apply(getattr, 2)], VERSION >= (3, 12) and i.arg & 1),
    "LOAD_METHOD": lambda i: _callable([push(i.argval), apply(getattr, 2)]),
    "LOAD_SUPER_ATTR": lambda i: _callable([push(i.argval), apply(run.super_attribute, 4)], i.arg & 1),
    "STORE_ATTR": lambda i: [push(i.argval), ("lift", 3), apply(setattr, 3), POP],
    "DELETE_ATTR": lambda i: [push(i.argval), apply(delattr, 2), POP],
    "IMPORT_NAME": lambda i: [push(i.argval), ("globals",), apply(run.import_name, 4)],
    "IMPORT_FROM": lambda i: [DUPLICATE, push(i.argval), apply(getattr, 2)],
    "BINARY_OP": lambda i: [apply(BINARY_OPERATORS[i.arg], 2)],
    "COMPARE_OP": lambda i: [apply(getattr(operator, COMPARISONS[i.argval]), 2), *[TRUTH] * ("bool" in i.argrepr)],
    "IS_OP": lambda i: [apply(operator.is_, 2), *[("negate",)] * i.arg],
    "CONTAINS_OP": lambda i: [EXCHANGE, apply(operator.contains, 2), *[("negate",)] * i.arg],
    "BUILD_TUPLE": lambda i: [("collect", tuple, i.arg)],
    "BUILD_LIST": lambda i: [("collect", list, i.arg)],
    "BUILD_SLICE": lambda i: [("slice", i.arg)],
    "BUILD_SET": lambda i: [apply(run.build_set, i.arg)],
    "BUILD_MAP": lambda i: [apply(run.build_dict, 2 * i.arg)],
    "BUILD_CONST_KEY_MAP": lambda i: [apply(run.build_dict_with_keys, i.arg + 1)],
    "BUILD_STRING": lambda i: [apply(run.build_string, i.arg)],
    "FORMAT_VALUE": lambda i: _format(i.arg),
    "CONVERT_VALUE": lambda i: [apply(CONVERSIONS[i.arg], 1)],
    "LIST_APPEND": lambda i: _add_to(i.arg, list.append),
    "LIST_EXTEND": lambda i: _add_to(i.arg, list.extend),
    "SET_ADD": lambda i: _add_to(i.arg, set.add),
    "SET_UPDATE": lambda i: _add_to(i.arg, set.update),
    "MAP_ADD": lambda i: _add_to(i.arg, dict.__setitem__, 2),
    "DICT_UPDATE": lambda i: _add_to(i.arg, run.update_dict),
    "DICT_MERGE": lambda i: _add_to(i.arg, run.merge_keywords),
    "UNPACK_SEQUENCE": lambda i: [push(i.arg), apply(run.unpack, 2), ("spread",)],
    "UNPACK_EX": lambda i: [push(i.arg & 255), push(i.arg >> 8), apply(run.unpack_starred, 3), ("spread",)],
    "MAKE_FUNCTION": lambda i: _make_function(i.arg or 0),
    "SET_FUNCTION_ATTRIBUTE": lambda i: [("set_function_part", FUNCTION_PARTS[i.arg])],
    "CALL_KW": lambda i: [("call", i.arg, None)],  # None: the names are on the stack
    "CALL_FUNCTION_EX": lambda i: _call_unpacked(i.arg),
    "CALL_INTRINSIC_1": lambda i: _intrinsic(i.argrepr),
    "RAISE_VARARGS": lambda i: [apply(run.throw, i.arg)] if i.arg else [("raise_current",)],
    "MATCH_CLASS": lambda i: [push(i.arg), apply(run.match_class, 4)],
}
# After an exhausted `FOR_ITER`, CPython skips the instructions at the target that would clean up.
LOOP_EXIT_SKIPS = {(3, 11): 0, (3, 12): 1}.get(VERSION, 2)


def _jump(name: str, target: int) -> list[Step]:
    if name == "FOR_ITER":
        return [DUPLICATE, push(EXHAUSTED), apply(next, 2), ("leave_if_exhausted", target + LOOP_EXIT_SKIPS)]
    if name == "SEND":
        return [("send", target, VERSION < (3, 12))]
    if "_IF_" not in name:
        return [("jump", target)]
    test = [push(None), apply(operator.is_, 2)] if name.endswith("NONE") else [TRUTH]
    branch = ("jump_if", "FALSE" not in name and "NOT" not in name, target)
    return [DUPLICATE, *test, branch, POP] if name.endswith("OR_POP") else [*test, branch]


@functools.lru_cache(maxsize=2048)
def _decode(code: types.CodeType, identity: int) -> Program:
    groups: list[list[dis.Instruction]] = [[]]
    for instruction in dis.get_instructions(code):
        groups[-1].append(instruction)
        if instruction.opname not in PREFIXES:
            groups.append([])
    index_of = {member.offset: index for index, group in enumerate(groups) for member in group}
    entries = iter(dis.Bytecode(code).exception_entries)  # type: ignore[attr-defined]
    entry, decoded, line = next(entries, None), [], code.co_firstlineno
    for group in groups[:-1]:
        last = group[-1]
        while entry and entry.end <= last.offset:
            entry = next(entries, None)
        handler = (
            Handler(index_of[entry.target], entry.depth, entry.lasti) if entry and entry.start <= last.offset else None
        )
        if handler and groups[handler.target][-1].argrepr == "INTRINSIC_STOPITERATION_ERROR":
            handler = None  # generators do this conversion themselves, as before 3.12
        if last.opname == "CALL":
            names = next((code.co_consts[i.arg or 0] for i in group if i.opname == "KW_NAMES"), ())
            steps: list[Step] = [("call", last.arg, names)]
        elif last.opcode in dis.hasjrel:
            steps = _jump(last.opname, index_of[last.argval])
        elif last.opname in WITH_ARGUMENT:
            steps = WITH_ARGUMENT[last.opname](last)
        else:
            steps = FIXED.get(last.opname, [("unsupported", last.opname)])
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
        instruction, falls_through = program.instructions[index], True
        if instruction.handler:
            pending.append((instruction.handler.target, written))
        for name, *arguments in instruction.steps:
            if name in ("load", "take", "load_cell", "store_cell", "make_cell") and arguments[0] not in written:
                live.add(arguments[0])
            elif name == "store":
                written |= {arguments[0]}
            elif name in ("jump", "jump_if", "leave_if_exhausted", "send"):
                pending.append((arguments[name == "jump_if"], written))
            falls_through &= name not in ("jump", "return", "reraise", "raise_current")
        if falls_through:
            pending.append((index + 1, written))
    return live
