"""The structs that Python and the C++ templates share lie the same way in both."""

import dataclasses
import itertools
import struct
import subprocess

import pytest
import structs_header

from pycompile.inductor.cpp.templates import structs
from pycompile.inductor.ir.loops import TILE_PLACE

STRUCTS = [x for x in vars(structs).values() if isinstance(x, type) and structs.Struct in x.__mro__[1:]]
ARGUMENTS = [x for x in STRUCTS if issubclass(x, structs.Job) and x is not structs.Job]


def members(kind):
    return [(field, getattr(structs, field.type, None)) for field in dataclasses.fields(kind)]


def words(kind, prefix=""):
    """The C++ expression for each word of a struct, and whether Python sets it."""
    for field, hint in members(kind):
        if hint in STRUCTS:
            yield from ((path, field.init and is_set) for path, is_set in words(hint, f"{prefix}{field.name}."))
        elif field.type == "QueueCounters":
            yield from ((f"{prefix}{field.name}[{at}]", False) for at in range(structs.QUEUES))
        else:
            yield prefix + field.name, field.init


def numbered(kind, numbers, values, prefix=""):
    """A struct with a different number in each field. `values` gets them by path."""
    fields = {}
    for field, hint in members(kind):
        if field.init and hint in STRUCTS:
            fields[field.name] = numbered(hint, numbers, values, f"{prefix}{field.name}.")
        elif field.init:
            fields[field.name] = values[prefix + field.name] = next(numbers)
    return kind(**fields)


def test_the_header_is_up_to_date():
    assert structs_header.HEADER.read_text(encoding="utf-8") == structs_header.header()


def test_the_compiler_puts_every_field_where_python_does(tmp_path):
    checks = [f'#include "{structs_header.HEADER}"']
    for kind in STRUCTS:
        paths = [path for path, _ in words(kind)]
        checks.append(f"static_assert(sizeof({kind.__name__}) == {8 * len(paths)});")
        checks += [
            f"static_assert(__builtin_offsetof({kind.__name__}, {x}) == {8 * at});" for at, x in enumerate(paths)
        ]
    (tmp_path / "layouts.cpp").write_text("\n".join(checks))
    command = ["c++", "-std=c++20", "-fsyntax-only", "-Wno-invalid-offsetof", tmp_path / "layouts.cpp"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and len(checks) > 200, result.stderr


@pytest.mark.parametrize("kind", ARGUMENTS)
def test_flattening_gives_the_words_in_order(kind):
    values = {}
    flat = structs.flattened(numbered(kind, itertools.count(100), values))
    if "scale" in values:
        [values["scale"]] = struct.unpack("q", struct.pack("d", values["scale"]))
    assert list(flat) == [values[path] for path, is_set in words(kind) if is_set]


@pytest.mark.parametrize("kind", ARGUMENTS)
def test_the_plan_fills_in_only_the_start_and_the_end(kind):
    """The planner puts these words around a launch's own, in this order."""
    runs = [[path for path, _ in run] for _, run in itertools.groupby(words(kind), key=lambda word: word[1])]
    output = [
        "output.columns",
        "output.matrix",
        "output.unit",
        *[f"output.{stream}.{path}" for stream in ("stored", "loaded") for path, _ in words(structs.Stream)],
        "output.epilogue.kernel",
        "output.epilogue.argument_count",
    ]
    assert runs[0] == [*[f"taken[{at}]" for at in range(structs.QUEUES)], "workspaces"]
    assert runs[2:] in ([], [output], [["to_scores.kernel", "to_scores.argument_count"]])


def test_callbacks_take_the_place_of_a_tile_in_the_order_of_its_struct():
    assert ["tile", *[symbol.name for symbol in TILE_PLACE]] == [path for path, _ in words(structs.TilePlace)]


@pytest.mark.parametrize("kind", STRUCTS)
def test_structs_take_only_keywords(kind):
    with pytest.raises(TypeError, match="positional"):
        kind(1)
