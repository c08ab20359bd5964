"""What a node calls. `Operator` is the one type that passes ask about a node's target.

The targets that pycompile defines are subclasses of it. torch's functions and operators stay themselves in a graph, so
that `node.target is aten.add.Tensor` works, and `operator_of` gives the `Operator` that describes one.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import operator
import re
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch._ops import OpOverload, OpOverloadPacket

Target: TypeAlias = Callable[..., object]  # an `Operator`, or one of torch's functions or operators

BUILT_IN_NAMESPACES = ("aten", "pycompile")


class Kind(enum.StrEnum):
    """The family of an operator."""

    FUNCTION = enum.auto()  # a torch function or method as capture records it, or any other Python function
    ATEN = enum.auto()
    CUSTOM = enum.auto()  # an operator that a user or a library has registered with the dispatcher
    GETITEM = enum.auto()  # picks one of a node's several results
    CHECK = enum.auto()  # raises or does nothing
    LAUNCH = enum.auto()  # of a user's Triton kernel, in a functional graph
    HIGHER_ORDER = enum.auto()  # runs graphs of its own: see `HigherOrderOperator`
    REGION = enum.auto()  # runs a graph that other nodes run too: see `Region`
    # Those of primitives.
    ELEMENTWISE = enum.auto()
    SOURCE = enum.auto()  # makes a tensor from no other
    RANDOM = enum.auto()
    VIEW = enum.auto()
    LAYOUT = enum.auto()  # fixes a tensor's strides, or gives it memory of its own
    MOVEMENT = enum.auto()  # copies elements to other places
    REDUCTION = enum.auto()
    SCAN = enum.auto()
    PRODUCT = enum.auto()  # a matrix product, a convolution or attention
    WRITE = enum.auto()  # to an input, in place


class Operator:
    """Something that a node can call, with the facts that passes need about it."""

    name: str
    kind: Kind
    draws = False  # whether its subgraphs draw random numbers
    __call__: Callable[..., object]  # each subclass has a signature of its own

    @property
    def has_effect(self) -> bool:
        """Whether every call must run, in its place, even if nothing uses its result."""
        return False

    @property
    def overload(self) -> OpOverload | None:
        """The dispatcher's operator that a call runs, if there is exactly one."""
        return None

    @property
    def __name__(self) -> str:
        """An identifier, which `torch.fx` needs of whatever it calls."""
        return re.sub(r"\W", "_", self.name)

    def __repr__(self) -> str:
        """What a printed graph shows."""
        return self.name


class TorchOperator(Operator):
    """Describes an operator of torch's dispatcher, ATen's or a custom one."""

    def __init__(self, target: OpOverload | OpOverloadPacket) -> None:
        self.target = target
        self.name = str(target)
        self.kind = Kind.ATEN if self.name.partition(".")[0] in BUILT_IN_NAMESPACES else Kind.CUSTOM

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.target(*args, **kwargs)

    @functools.cached_property
    def has_effect(self) -> bool:
        is_random = self.overload is not None and torch.Tag.nondeterministic_seeded in self.overload.tags
        return is_random or self.kind is Kind.CUSTOM

    @property
    def overload(self) -> OpOverload | None:
        return self.target if isinstance(self.target, OpOverload) else None


def _qualified_name(function: Target) -> str:
    if not hasattr(function, "__name__"):
        return str(function)
    is_method = getattr(function, "__objclass__", None) is torch._C.TensorBase
    module = "Tensor" if is_method else getattr(function, "__module__", None) or "torch"
    return f"{module.lstrip('_')}.{function.__name__}"


class Function(Operator):
    """Describes any other callable."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.kind = Kind.GETITEM if target is operator.getitem else Kind.FUNCTION

    @property
    def name(self) -> str:  # type: ignore[override]
        return _qualified_name(self.target)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.target(*args, **kwargs)


@dataclasses.dataclass(unsafe_hash=True, repr=False)
class Wrapper(Operator):
    """Runs another operator in a way of its own. Passes see the name, kind and effect of the one inside."""

    op: Target

    def __post_init__(self) -> None:
        inner = operator_of(self.op)
        self.name = inner.name
        self.kind = inner.kind

    @property
    def has_effect(self) -> bool:
        return operator_of(self.op).has_effect

    @property
    def overload(self) -> OpOverload | None:
        return operator_of(self.op).overload


_torch_operator = functools.cache(TorchOperator)


def operator_of(target: Target) -> Operator:
    """The typed description of a target."""
    if isinstance(target, (OpOverload, OpOverloadPacket)):
        return _torch_operator(target)
    return target if isinstance(target, Operator) else Function(target)
