"""A plan's calling convention."""

from __future__ import annotations

import enum
from typing import TypeAlias

from pycompile.graph import TensorMeta
from pycompile.records import Record
from pycompile.runtime.plan.steps import Operand
from pycompile.symbolic.expr import Size


class TensorParameter(Record):
    meta: TensorMeta


class SizeParameter(Record):
    """An integer. Every symbol in the tensors' sizes is passed as one."""

    size: Size


Parameter: TypeAlias = TensorParameter | SizeParameter


class Ownership(enum.Enum):
    # The arguments are passed one by one, and the caller's guards have checked them.
    BORROWED = "borrowed"
    # They come in a list, which is emptied. The plan checks them, frees each once it is past it, and may reuse them.
    CONSUMED = "consumed"


class Signature(Record):
    """Argument n arrives in value register n. The results are read after the last step, and returned in a tuple."""

    parameters: tuple[Parameter, ...]
    results: tuple[Operand, ...]
    ownership: Ownership = Ownership.BORROWED
