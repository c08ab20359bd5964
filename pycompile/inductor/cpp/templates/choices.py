"""The choices for computing a contraction on the CPU, and when ATen is a better one than any template."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from pycompile.runtime.cpu.isa import Host

# Functions that lower one node, the most promising first. Their names are for people and for the autotuner's cache.
Choices = dict[str, Callable[[], object]]
Result = TypeVar("Result")


@dataclass(frozen=True)
class TemplateChoice(Generic[Result]):
    """A choice that launches a template, with what heuristics need to know about it."""

    build: Callable[[], Result]
    is_memory_bound: bool = False

    def __call__(self) -> Result:
        return self.build()


def is_library_faster(isa: Host, dtype: torch.dtype, choices: Choices) -> bool:
    """Whether ATen beats these choices, as it does with better instructions unless memory sets the speed."""
    templates = [choice for choice in choices.values() if isinstance(choice, TemplateChoice)]
    if any(choice.is_memory_bound for choice in templates):
        return False
    return isa.prefers_library or (dtype == torch.bfloat16 and "amx_tile" in isa.features)
