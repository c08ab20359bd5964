"""Prints the module of a Triton kernel, which runs one body for one grid, or for several side by side."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.triton.printer import Body, Field
from pycompile.records import NamedTuple
from pycompile.symbolic.expr import Size, Symbol

IMPORTS = """\
import triton
import triton.language as tl

from pycompile.inductor.triton.prelude import *
"""
CONSTANTS = ("HEIGHT: tl.constexpr", "WIDTH: tl.constexpr", "INDEX: tl.constexpr")


class Printed(NamedTuple):
    source: str  # a module with `kernel(*buffers, *sizes, fault, HEIGHT, WIDTH, INDEX)`
    buffers: list[Buffer]
    sizes: list[Symbol]
    magnitudes: list[Size]  # if one of them reaches `NARROW_INDICES`, the kernel's wide variant must run


def print_module(members: Sequence[Body]) -> Printed:
    """The members have the same lines. Each gets a range of the programs, which pick its fields where those differ."""
    fields = [field for member in members for field in member.fields]
    buffers = list(dict.fromkeys(field for field in fields if isinstance(field, Buffer)))
    sizes = list(dict.fromkeys(field for field in fields if isinstance(field, Symbol)))
    parameters: dict[Field, str] = {buffer: f"data{at}" for at, buffer in enumerate(buffers)}
    parameters |= {size: f"size{at}" for at, size in enumerate(sizes)}

    texts = [[parameters.get(field, str(field)) for field in member.fields] for member in members]
    variables: dict[tuple[str, ...], str] = {}  # by their value for each member
    filled = [
        column[0] if len(set(column)) == 1 else variables.setdefault(column, f"own{len(variables)}")
        for column in zip(*texts, strict=True)
    ]

    lines = ["program = tl.program_id(0).to(INDEX)"]
    if len(members) > 1:
        lines.append("start0 = tl.zeros_like(program)")
        for at, (member, text) in enumerate(zip(members[:-1], texts, strict=False)):
            lines.append(f"start{at + 1} = (start{at} + {member.programs.format(*text)}).to(INDEX)")
        lines += _search(range(len(members)), variables)
    lines += ["wait_for_earlier_kernels()", *[line.format(*filled) for line in members[0].lines]]
    header = f"def kernel({', '.join([*parameters.values(), 'fault', *CONSTANTS])}):"
    source = f"{IMPORTS}\n\n@triton.jit\n" + "\n    ".join([header, *lines]) + "\n"
    return Printed(source, buffers, sizes, [size for member in members for size in member.magnitudes])


def _search(members: range, variables: dict[tuple[str, ...], str]) -> Iterator[str]:
    """A binary search for the program's member, which then sets the variables and numbers the program from 0."""
    if len(members) == 1:
        yield f"program -= start{members[0]}"
        yield from (f"{name} = {values[members[0]]}" for values, name in variables.items())
        return
    lower, upper = members[: len(members) // 2], members[len(members) // 2 :]
    for condition, half in ((f"if program < start{upper[0]}:", lower), ("else:", upper)):
        yield condition
        yield from (f"    {line}" for line in _search(half, variables))
