"""The C++ target: kernels at an instruction set's vector width, and templates for products."""

from __future__ import annotations

import functools

from pycompile.inductor.cpp.codegen import generate_code
from pycompile.inductor.cpp.rules import RULES
from pycompile.inductor.cpp.schedule import schedule
from pycompile.inductor.cpp.storage import STORAGE
from pycompile.inductor.cpp.templates.planar import folds_depth, prefers_channels_last
from pycompile.inductor.target import Target
from pycompile.runtime.cpu.isa import Host


@functools.cache
def cpp_target(isa: Host) -> Target:
    return Target(
        isa,
        RULES,
        STORAGE,
        schedule(isa),
        prefers_channels_last=functools.partial(prefers_channels_last, isa),
        accumulates=lambda dtype: True,
        generate_code=functools.partial(generate_code, isa),
        folds_depth=functools.partial(folds_depth, isa),
    )
