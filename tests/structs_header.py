"""Writes `csrc/templates/structs.h` from the Python structs and limits: `python tests/structs_header.py`."""

import ast
import inspect
from pathlib import Path

from pycompile.inductor.cpp.templates import structs

HEADER = Path(__file__).parents[1] / "csrc" / "templates" / "structs.h"
INTRODUCTION = """\
// The structs and limits that the templates share with Python.
//
// Generated from pycompile/inductor/cpp/templates/structs.py: edit that, and run `python tests/structs_header.py`.
// clang-format off
#pragma once

using i64 = long long;
"""
# The declaration of a field, by its annotation. A struct or an enum has the same name in both languages.
DECLARATIONS = {
    "Size": "i64 {}",
    "int": "i64 {}",
    "bool": "i64 {}",
    "float": "double {}",
    "str": "const char* {}",
    "Pointer": "void* {}",
    "FloatPointer": "float* {}",
    "KernelPointer": "void (*{})(const i64* arguments, i64 thread, i64 count)",
    "QueueCounters": "i64 {}[kQueues]",
}
SOURCE = inspect.getsource(structs)


def constant_name(name):
    return "k" + name.title().replace("_", "")


def commented(code, statement):
    """The code, with the comment that ends the Python statement."""
    comment = SOURCE.splitlines()[statement.end_lineno - 1].partition("  # ")[2]
    return f"{code}  // {comment}" if comment else code


def docstring(definition):
    return [f"// {line}".rstrip() for line in ast.get_docstring(definition).splitlines()]


def limit(assignment):
    name = assignment.targets[0].id
    value = getattr(structs, name)
    return [commented(f"constexpr i64 {constant_name(name)} = {value};", assignment)] if type(value) is int else []


def enumeration(definition):
    members = [
        commented(f"  {constant_name(member.targets[0].id)} = {member.value.value},", member)
        for member in definition.body[1:]
    ]
    return ["", *docstring(definition), f"enum {definition.name} : i64 {{", *members, "};"]


def struct(definition):
    base = definition.bases[0].id
    lines = ["", *docstring(definition), f"struct {definition.name}{'' if base == 'Struct' else f' : {base}'} {{"]
    for member in definition.body[1:]:
        annotation = member.annotation.id
        declaration = DECLARATIONS.get(annotation, annotation + " {}").format(member.target.id)
        lines.append(commented(f"  {declaration};", member))
    return [*lines, "};"]


def element_sizes():
    sizes = {element_type: 8 * dtype.itemsize for dtype, element_type in structs.ELEMENT_TYPES.items()}
    sizes |= {structs.ElementType.COMPUTED: 32, structs.ElementType.ROUNDED: 32, structs.ElementType.INT4: 4}
    table = ", ".join(str(sizes[element_type]) for element_type in structs.ElementType)
    return ["", f"constexpr i64 kElementBits[] = {{{table}}};  // by ElementType"]


def header():
    lines = [INTRODUCTION]
    for statement in ast.parse(SOURCE).body:
        if isinstance(statement, ast.Assign):
            lines += limit(statement)
        elif isinstance(statement, ast.ClassDef) and statement.name != "Struct":
            is_struct = issubclass(getattr(structs, statement.name), structs.Struct)
            lines += struct(statement) if is_struct else enumeration(statement)
    return "\n".join([*lines, *element_sizes(), ""])


if __name__ == "__main__":
    HEADER.write_text(header(), encoding="utf-8")
