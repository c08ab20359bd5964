"""The table of decompositions.

An entry is all that the compiler knows of an ATen operator: the decomposition gives the shapes and dtypes of its
results, and the layout rule gives the strides that eager would choose. A rare operator needs no layout rule: a
dry run then tells all of that, and whether eager accepts the call, at the price of fixing its sizes.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from pycompile.graph import TensorMeta, leaves
from pycompile.graph.strided_draw import StridedDraw
from pycompile.prims.core import DTYPES, Value, compute_dtype, map_values, require
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Expr
from pycompile.symbolic.real import SymbolicFloat

Function = TypeVar("Function", bound=Callable[..., Any])
# From a result, and the operator's arguments by name with tensors as metadata, to the result with eager's strides.
Layout = Callable[[TensorMeta, dict[str, Any]], TensorMeta]


def tensors_in(arguments: Any) -> list[TensorMeta]:
    return [leaf for leaf in leaves(arguments) if isinstance(leaf, TensorMeta)]


def contiguous(result: TensorMeta, arguments: dict[str, Any]) -> TensorMeta:
    return result.like(result.shape)


def as_computed(result: TensorMeta, arguments: dict[str, Any]) -> TensorMeta:
    """For views, whose primitives carry the operand's strides along."""
    return result


def elementwise(result: TensorMeta, arguments: dict[str, Any]) -> TensorMeta:
    operands = [(x.shape, x.strides) for x in tensors_in(arguments)]
    if isinstance(arguments.get("other"), (int, float, Expr, SymbolicFloat)):
        operands.append(((), ()))
    return result._replace(strides=layouts.elementwise(result.shape, operands), offset=0)


def in_format(result: TensorMeta, channels_last: bool) -> TensorMeta:
    return result.like(result.shape, order=layouts.channels_last_order(result.ndim) if channels_last else None)


def is_channels_last(x: TensorMeta) -> bool:
    return layouts.resembles_channels_last(x.shape, x.strides)


def format_of(*names: str) -> Layout:
    """Channels-last if one of these arguments is, and otherwise contiguous."""

    def layout(result: TensorMeta, arguments: dict[str, Any]) -> TensorMeta:
        models = [arguments[name] for name in names if arguments[name].ndim == result.ndim]
        return in_format(result, any(map(is_channels_last, models)))

    return layout


def preserving(result: TensorMeta, arguments: dict[str, Any]) -> TensorMeta:
    """Obeys a `memory_format` argument, which by default follows the first tensor."""
    wanted = arguments.get("memory_format") or torch.preserve_format
    if wanted != torch.preserve_format:
        require(result.ndim == {torch.channels_last: 4, torch.channels_last_3d: 5}.get(wanted, result.ndim))
        return in_format(result, wanted != torch.contiguous_format)
    model = tensors_in(arguments)[0]
    return result._replace(strides=layouts.preserved(model.shape, model.strides), offset=0)


@dataclasses.dataclass(frozen=True)
class Decomposition:
    function: Callable[..., Any]
    layout: Layout | None
    pointwise: bool = False  # then `function` first takes the result's dtype, which eager is asked for


DECOMPOSITIONS: dict[object, Decomposition] = {}  # by the target of a node: an `OpOverload` or a `StridedDraw`


def _overloads(operators: Sequence[Any]) -> list[torch._ops.OpOverload | StridedDraw]:
    """A packet stands for all its overloads that take tensors and write to none."""
    found = []
    for operator in operators:
        if isinstance(operator, (torch._ops.OpOverload, StridedDraw)):
            found.append(operator)
            continue
        for schema in torch._C._jit_get_schemas_for_operator(operator._qualified_op_name):
            if not schema.is_mutable and "Tensor" in str(schema).rpartition("->")[2]:
                found.append(getattr(operator, schema.overload_name or "default"))
    return found


def decomposes(*operators: Any, layout: Layout | None = contiguous) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        DECOMPOSITIONS.update(dict.fromkeys(_overloads(operators), Decomposition(function, layout)))
        return function

    return register


decomposes_static = functools.partial(decomposes, layout=None)


def common_dtype(*operands: Any) -> torch.dtype:
    """Eager's type promotion: a number or a tensor without dimensions counts only if it is of a higher kind."""
    if all(isinstance(x, Value) and x.dtype == operands[0].dtype for x in operands):
        return operands[0].dtype
    probes: list[Any] = [
        torch.empty((1,) * min(x.ndim, 1), dtype=x.dtype)
        if isinstance(x, Value)
        else {Expr: 1, SymbolicFloat: 1.0}.get(type(x), x)
        for x in operands
    ]
    if len(probes) == 2:
        return torch.result_type(*probes)
    return functools.reduce(torch.promote_types, [x.dtype for x in probes])


def promoted(dtype: torch.dtype, args: Sequence[Any]) -> Any:
    """Operands take the result's dtype, in the width that eager computes in."""
    return map_values(lambda x: (x.to(dtype) if x.ndim else x).to(compute_dtype(dtype)), args)


def compared(dtype: torch.dtype, args: Sequence[Any]) -> Any:
    common = common_dtype(*args)
    require(common in DTYPES)
    return map_values(lambda x: x.to(common), args)


def as_truth(dtype: torch.dtype, args: Sequence[Any]) -> Any:
    return map_values(lambda x: x.to(torch.bool), args)


def pointwise(
    *operators: Any,
    convert: Callable[[torch.dtype, Sequence[Any]], Any] = promoted,
    layout: Layout | None = elementwise,
) -> Callable[[Function], Function]:
    """Registers a function of operands that `convert` has brought to the dtype to compute in."""

    def register(function: Function) -> Function:
        def decompose(dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
            require(not any(isinstance(leaf, complex) for leaf in (*args, *kwargs.values())))
            return function(*convert(dtype, args), **kwargs).to(dtype)

        DECOMPOSITIONS.update(dict.fromkeys(_overloads(operators), Decomposition(decompose, layout, pointwise=True)))
        return function

    return register
