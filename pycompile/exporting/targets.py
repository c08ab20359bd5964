"""The instruction sets that a model can be exported for."""

from __future__ import annotations

import platform
from collections.abc import Container, Iterable

import torch

from pycompile.inductor.cpp.templates import microkernels
from pycompile.inductor.cpp.templates.structs import ELEMENT_TYPES
from pycompile.options import unknown
from pycompile.records import NamedTuple
from pycompile.runtime.cpu import isa
from pycompile.runtime.cpu.isa import Host


class Target(NamedTuple):
    name: str
    machine: str  # as `platform.machine` names it. Each has a library of its own.
    isa: Host
    features: tuple[str, ...]  # optional ones, in the order in which processors gained them


TARGETS = {  # the best of a machine first
    "avx512": Target("avx512", "x86_64", isa.HOSTS["AVX512"], ("avx512_vnni", "avx512_bf16")),
    "avx2": Target("avx2", "x86_64", isa.HOSTS["AVX2"], ("avx_vnni",)),
    "aarch64": Target("aarch64", "aarch64", isa.NEON, ("dot", "i8mm", "bf16")),
}


def find_targets(names: Iterable[str] | None) -> list[Target]:
    """By default, all those of this machine."""
    if names is None:
        names = [name for name, target in TARGETS.items() if target.machine == platform.machine()]
    wanted = [names] if isinstance(names, str) else list(names)
    for name in wanted or [""]:
        if not isinstance(name, str) or name not in TARGETS:
            raise unknown("target", name, TARGETS)
    return [target for name, target in TARGETS.items() if name in wanted]


def feature_levels(target: Target, dtypes: Container[torch.dtype]) -> list[Host]:
    """The target with ever fewer of the features that help a model with these dtypes."""
    types = {element_type for dtype, element_type in ELEMENT_TYPES.items() if dtype in dtypes}
    helpful = {row.cpu_feature for row in microkernels.table(target.isa) if row.b_type in types}
    features = tuple(feature for feature in target.features if feature in helpful)
    return [target.isa._replace(features=features[:count]) for count in range(len(features), -1, -1)]
