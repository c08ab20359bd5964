"""The C++ target: kernels at an instruction set's vector width, and templates for products."""

from __future__ import annotations

import functools

from pycompile.graph import Node
from pycompile.inductor.cpp.codegen import generate_code
from pycompile.inductor.cpp.rules import RULES
from pycompile.inductor.cpp.schedule import schedule
from pycompile.inductor.cpp.storage import STORAGE
from pycompile.inductor.target import Target
from pycompile.runtime.cpu.isa import Host


@functools.cache
def cpp_target(isa: Host) -> Target:
    return Target(
        isa,
        RULES,
        STORAGE,
        schedule(isa),
        prefers_channels_last=functools.partial(_prefers_channels_last, isa),
        accumulates=lambda dtype: True,
        generate_code=functools.partial(generate_code, isa),
        folds_depth=functools.partial(_folds_depth, isa),
    )


def _prefers_channels_last(isa: Host, node: Node) -> bool:
    from pycompile.inductor.cpp.templates import planar  # late, like all of the templates

    return planar.prefers_channels_last(isa, node)


def _folds_depth(isa: Host, node: Node) -> bool:
    from pycompile.inductor.cpp.templates import planar

    return planar.folds_depth(isa, node)
