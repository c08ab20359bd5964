"""Makes code that runs the rest of a frame in CPython: the original, behind a prologue that restores its state."""

from __future__ import annotations

import dis
import functools
import inspect
import types
from collections.abc import Sequence
from typing import Any

from pycompile.capture.bytecode.decode import decode
from pycompile.capture.bytecode.intrinsics import NULL


def run_rest(
    function: Any, index: int, slots: Sequence[Any], stack: Sequence[Any], error: BaseException | None = None
) -> Any:
    """Continues at an instruction, or, with `error`, raises that there. Unbound slots hold `NULL`."""
    values = [value for value in (*slots, *stack) if value is not NULL]
    if error is not None:
        values.append(error)
    bound, present = (tuple(value is not NULL for value in part) for part in (slots, stack))
    code = _with_prologue(function.__code__, id(function.__code__), index, bound, present, error is not None)
    code = code.replace(co_consts=(*code.co_consts[:-1], values))
    return types.FunctionType(code, function.__globals__, closure=function.__closure__)(*[None] * code.co_argcount)


@functools.lru_cache(maxsize=512)
def _with_prologue(
    code: types.CodeType, identity: int, index: int, bound: tuple[bool, ...], present: tuple[bool, ...], raises: bool
) -> types.CodeType:
    from bytecode.concrete import ConcreteBytecode, ConcreteInstr, ExceptionTableEntry  # slow to import, rarely needed

    program = decode(code)
    instruction = program.instructions[index]
    argument_count = code.co_argcount + code.co_kwonlyargcount
    argument_count += bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    assembly = ConcreteBytecode.from_code(code, extended_arg=True)
    count = sum(bound) + sum(present) + raises
    steps: list[tuple[Any, ...]] = [("RESUME", 0), ("LOAD_CONST", len(code.co_consts)), ("UNPACK_SEQUENCE", count)]
    steps += [("STORE_FAST", slot) for slot, is_bound in enumerate(bound) if is_bound]
    steps += [("DELETE_FAST", slot) for slot in range(argument_count) if not bound[slot]]
    # What is left lies in reverse. Adding the empty slots and turning it over takes only swaps.
    order = [position for position, is_present in enumerate(present) if is_present]
    if raises:
        order.append(len(present))
    order.reverse()
    for position in (position for position, is_present in enumerate(present) if not is_present):
        steps.append(("PUSH_NULL",))
        order.append(position)
    for position in range(len(order)):
        for place in (order.index(position), position):
            if place != len(order) - 1:
                steps.append(("SWAP", len(order) - place))
                order[place], order[-1] = order[-1], order[place]
    steps.append(("RERAISE", 0) if raises else ("JUMP_FORWARD", instruction.offset // 2))

    prologue = []
    for step in steps:
        prologue.append(ConcreteInstr(*step, lineno=instruction.line))
        prologue += [ConcreteInstr("CACHE", 0, lineno=instruction.line)] * prologue[-1].use_cache_opcodes()
    shift = sum(step.size for step in prologue) // 2
    table = [
        ExceptionTableEntry(
            entry.start // 2 + shift, entry.end // 2 - 1 + shift, entry.target // 2 + shift, entry.depth, entry.lasti
        )
        for entry in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    ]
    if raises and (handler := instruction.handler):
        target = program.instructions[handler.target].offset // 2 + shift
        table.insert(0, ExceptionTableEntry(shift - 1, shift - 1, target, handler.depth, handler.pushes_position))
    assembly[:0] = prologue
    assembly.exception_table = table
    return assembly.to_code(stacksize=code.co_stacksize + count + 2, compute_exception_stack_depths=False).replace(
        co_consts=(*code.co_consts, None),
        co_argcount=argument_count,
        co_posonlyargcount=0,
        co_kwonlyargcount=0,
        co_flags=code.co_flags & ~(inspect.CO_VARARGS | inspect.CO_VARKEYWORDS),
    )
