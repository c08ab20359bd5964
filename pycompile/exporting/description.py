"""Writes the C++ that describes one model to its library, in the structs of `csrc/export/description.h`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence

from pycompile.exporting.capturing import WholeGraph
from pycompile.exporting.examples import Example, dtype_name
from pycompile.exporting.planning import Binding, Variant
from pycompile.exporting.targets import Target
from pycompile.exporting.weights import Chunk
from pycompile.inductor.planning.calls import RELATIONS
from pycompile.records import NamedTuple
from pycompile.runtime.exported import DTYPES
from pycompile.symbolic import expr
from pycompile.symbolic.scope import Condition

ESCAPES = [f"\\{byte:o}" for byte in range(256)]  # each is followed by another, so none needs three digits


class Level(NamedTuple):
    """The model for a target with some of its optional features."""

    features: tuple[str, ...]
    variants: Sequence[Variant]


class TargetCode(NamedTuple):
    """All of a model's code for one target. The names of its functions begin with the target's."""

    target: Target
    levels: Sequence[Level]

    def _variants(self) -> list[Variant]:
        return [variant for level in self.levels for variant in level.variants]

    def kernels(self) -> dict[str, str]:
        """Their names, by their source."""
        bodies = dict.fromkeys(body for variant in self._variants() for body in variant.executable.kernels)
        return {body: f"{self.target.name}_kernel{number}" for number, body in enumerate(bodies)}

    def templates(self) -> dict[str, str]:
        """Their names in the library, by their own."""
        return {name: f"{self.target.name}_{name}" for x in self._variants() for name in x.executable.templates}


def describe(example: Example, general: WholeGraph, codes: Sequence[TargetCode], chunks: Sequence[Chunk]) -> str:
    """The source that defines `kDescription`."""
    inputs = [
        _braces([_text(x.name.encode()), DTYPES[dtype_name(x.dtype)], len(shape), x.dtype.itemsize])
        for x, shape in zip(example.inputs, example.shapes, strict=True)
    ]
    names = {code.target.name: code.kernels() | code.templates() for code in codes}
    fields = [
        _braces(inputs),
        _braces(DTYPES[dtype_name(meta.dtype)] for _, meta in general.outputs),
        max(chunk.offset + chunk.bytes for chunk in chunks),
        _braces(_braces([chunk.offset, chunk.bytes, f"{chunk.checksum}u"]) for chunk in chunks),
        _braces(_level(code.target, level, names[code.target.name]) for code in codes for level in code.levels),
    ]
    functions = itertools.chain(*[of_target.values() for of_target in names.values()])
    lines = [
        '#include "description.h"',
        "namespace pycompile::exported {",
        *[f'extern "C" Function {name};' for name in functions],
        f"const Description kDescription = {_braces(fields)};",
        "}",
    ]
    return "\n".join(lines)


def _level(target: Target, level: Level, names: Mapping[str, str]) -> str:
    features = _braces(_text(feature.encode()) for feature in (target.name, *level.features))
    return _braces([features, _braces(_variant(variant, names) for variant in level.variants)])


def _variant(variant: Variant, names: Mapping[str, str]) -> str:
    executable = variant.executable
    conditions = [
        _braces([f"Condition::Relation({RELATIONS[x.relation]:d})", _text(spelled(x).encode())])
        for x in variant.conditions
    ]
    return _braces(
        [
            _image(variant.sizes),
            _braces(conditions),
            _image(executable.image),
            _braces(map(_binding, variant.parameters)),
            _braces(map(_binding, variant.constants)),
            _braces(names[function] for function in (*executable.kernels, *executable.templates)),
        ]
    )


def spelled(condition: Condition) -> str:
    """With no negative terms, as in `x.size(0) >= 2`."""
    terms = expr.terms(condition.size).items()
    right = expr.total(-factor * expr.product(x.expr for x in atoms) for atoms, factor in terms if factor < 0)
    left = condition.size + right
    if isinstance(left, int):
        return f"{right} {condition.relation.replace('>', '<')} {left}"
    return f"{left} {condition.relation} {right}"


def _binding(binding: Binding) -> str:
    return _braces([f"Binding::Kind({binding.kind:d})", binding.position, binding.element_bytes])


def _image(image: bytes) -> str:
    return _braces([_text(image), len(image)])


def _text(data: bytes) -> str:
    return f'"{"".join(map(ESCAPES.__getitem__, data))}"'


def _braces(items: Iterable[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"
