"""What an ATen operator's schema says about aliasing and mutation."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch._ops import OpOverload

from pycompile.graph import leaves_of, map_leaves
from pycompile.graph.ir import Immediate
from pycompile.graph.operators import Wrapper

T = TypeVar("T")

aten = torch.ops.aten

NOTICE_GRAD_MODE = (aten.mkldnn_rnn_layer.default,)  # they make notes for their backward only while it is on
OUT_OF_PLACE = {
    aten.native_batch_norm.default: aten._native_batch_norm_legit_functional.default,
    aten.bernoulli_.float: aten.bernoulli.p,
    aten.transpose_.default: aten.transpose.int,
}


@functools.cache
def argument_names(op: OpOverload) -> tuple[str, ...]:
    return tuple(argument.name for argument in op._schema.arguments)


def named_arguments(op: OpOverload, args: Sequence[T], kwargs: dict[str, T]) -> dict[str, T]:
    return dict(zip(argument_names(op), args, strict=False)) | kwargs


def with_defaults(op: OpOverload, args: Sequence[T]) -> tuple[T | Immediate, ...]:
    """All positional arguments, with the trailing defaults that the dispatcher leaves out."""
    return (*args, *[a.default_value for a in op._schema.arguments[len(args) :] if not a.kwarg_only])


@functools.cache
def is_view(op: OpOverload) -> bool:
    """Whether the results share memory with the first argument, without writing to it."""
    return any(result.alias_info and not result.alias_info.is_write for result in op._schema.returns)


@functools.cache
def is_factory(op: OpOverload) -> bool:
    return "pin_memory" in argument_names(op) and op is not aten._to_copy.default


@functools.cache
def _declared_writes(op: OpOverload) -> tuple[str, ...]:
    return tuple(a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write)


def written_names(op: OpOverload, args: Sequence[object]) -> tuple[str, ...]:
    """The names of the arguments that this call writes to."""
    if op is aten.native_batch_norm.default:  # its schema keeps quiet about the running statistics
        arguments = named_arguments(op, args, {})
        updates_statistics = arguments["training"] and arguments["running_mean"] is not None
        return ("running_mean", "running_var") if updates_statistics else ()
    return _declared_writes(op)


@functools.cache
def returned_arguments(op: OpOverload) -> tuple[str | None, ...]:
    """For each result, the written argument that it is, if any."""
    by_alias = {frozenset(a.alias_info.before_set): a.name for a in op._schema.arguments if a.alias_info}
    return tuple(
        by_alias[frozenset(result.alias_info.before_set)] if result.alias_info and result.alias_info.is_write else None
        for result in op._schema.returns
    )


def as_returned(results: Sequence[object]) -> object:
    """The results as an operator gives them: None, the only one, or a tuple."""
    if len(results) > 1:
        return tuple(results)
    return results[0] if results else None


class OnCopies(Wrapper):
    """Runs a mutating operator on copies. It returns the operator's new results, then the copies."""

    op: OpOverload

    def __call__(self, *args: object, **kwargs: object) -> tuple[object, ...]:
        arguments = named_arguments(self.op, args, kwargs)
        written = _declared_writes(self.op)
        copies = {
            name: map_leaves(lambda x: x.clone() if isinstance(x, torch.Tensor) else x, arguments.get(name))
            for name in written
        }
        results = self.op(**(arguments | copies))
        results = [results] if len(self.op._schema.returns) == 1 else results or ()
        new = [result for result, name in zip(results, returned_arguments(self.op), strict=True) if name is None]
        return (*new, *copies.values())

    def write_back(self, outcome: Sequence[object], /, *args: object, **kwargs: object) -> object:
        """Has the effect, and gives the result, of the operator's own call. `outcome` is that of a call on copies."""
        arguments = named_arguments(self.op, args, kwargs)
        written = _declared_writes(self.op)
        new = iter(outcome)
        targets = leaves_of(torch.Tensor, [arguments.get(name) for name in written])
        for target, value in zip(targets, leaves_of(torch.Tensor, outcome[-len(written) :]), strict=True):
            target.copy_(value)
        return as_returned([next(new) if name is None else arguments[name] for name in returned_arguments(self.op)])


def underlying(op: OpOverload | OnCopies) -> OpOverload:
    return op.op if isinstance(op, OnCopies) else op


class ForTraining(Wrapper):
    """Runs an operator of `NOTICE_GRAD_MODE` with gradients on, which compiled code otherwise has off."""

    op: OpOverload

    def __call__(self, *args: object) -> object:
        with torch.enable_grad():
            return self.op(*[x.detach() if isinstance(x, torch.Tensor) else x for x in args])


def _signature(op: OpOverload) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in op._schema.arguments if not argument.is_out]


@functools.cache
def out_of_place(op: OpOverload) -> OpOverload | OnCopies:
    """The counterpart of a mutating operator: it returns the new results, then the written arguments' new values."""
    if op in OUT_OF_PLACE:
        return OUT_OF_PLACE[op]
    stem = op._schema.name.partition("::")[2].removesuffix("_")
    if op.namespace == "aten" and len(_declared_writes(op)) == len(op._schema.returns) == 1:
        for name in (stem, f"{stem}_functional"):
            for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}"):
                twin: OpOverload = getattr(getattr(aten, name), schema.overload_name or "default")
                if not schema.is_mutable and _signature(twin) == _signature(op):
                    return twin
    return OnCopies(op)


def out_of_place_call(
    op: OpOverload, args: Sequence[T], kwargs: dict[str, T]
) -> tuple[OpOverload | OnCopies, tuple[T | Immediate, ...], dict[str, T]]:
    twin = out_of_place(op)
    if isinstance(twin, OnCopies):
        return twin, tuple(args), kwargs
    return (
        twin,
        with_defaults(op, args),
        {name: value for name, value in kwargs.items() if name in argument_names(twin)},
    )
