"""The table of decompositions.

An entry is all that the compiler knows of an ATen operator: the decomposition gives the shapes and dtypes of its
results, and the layout rule gives the strides that eager would choose. A rare operator needs no layout rule: a
dry run then tells all of that, and whether eager accepts the call, at the price of another at each new size.
Its decomposition must still decline the sizes that eager refuses, since an exported model can make no dry run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch._ops import OpOverload, OpOverloadPacket

from pycompile.graph import TensorMeta, leaves
from pycompile.graph.strided_draw import StridedDraw
from pycompile.prims.core import ELEMENTS, Value, compute_dtype, map_values, require
from pycompile.prims.numbers import Number
from pycompile.records import Record
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import Expr
from pycompile.symbolic.real import SymbolicFloat

Function = TypeVar("Function", bound=Callable[..., object])
# From a result, and the operator's arguments by name with tensors as metadata, to the result with eager's strides.
Layout = Callable[[TensorMeta, dict[str, object]], TensorMeta]
Operators = OpOverloadPacket | OpOverload | StridedDraw
# Brings the arguments of a pointwise operator to the dtype to compute in, given that of its result.
Conversion = Callable[[torch.dtype, Sequence[Value | Number]], Sequence[object]]


def tensors_in(arguments: object) -> list[TensorMeta]:
    return [leaf for leaf in leaves(arguments) if isinstance(leaf, TensorMeta)]


def contiguous(result: TensorMeta, arguments: dict[str, object]) -> TensorMeta:
    return result.like(result.shape)


def as_computed(result: TensorMeta, arguments: dict[str, object]) -> TensorMeta:
    """The strides that the primitives gave, which for views follow from the operand's."""
    return result


def elementwise(result: TensorMeta, arguments: dict[str, object]) -> TensorMeta:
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

    def layout(result: TensorMeta, arguments: dict[str, object]) -> TensorMeta:
        models = [x for x in tensors_in([arguments[name] for name in names]) if x.ndim == result.ndim]
        return in_format(result, any(map(is_channels_last, models)))

    return layout


def preserving(result: TensorMeta, arguments: dict[str, object]) -> TensorMeta:
    """Obeys a `memory_format` argument, which by default follows the first tensor."""
    wanted = arguments.get("memory_format") or torch.preserve_format
    assert isinstance(wanted, torch.memory_format)
    if wanted != torch.preserve_format:
        require(result.ndim == {torch.channels_last: 4, torch.channels_last_3d: 5}.get(wanted, result.ndim))
        return in_format(result, wanted != torch.contiguous_format)
    model = tensors_in(arguments)[0]
    return result._replace(strides=layouts.preserved(model.shape, model.strides), offset=0)


class Decomposition(Record):
    """A function that computes an operator with primitives, and the rule for the strides of its results."""

    function: Callable[..., object]
    layout: Layout | None
    pointwise: bool = False  # then `function` first takes the result's dtype, which eager is asked for


Table = dict[OpOverload | StridedDraw, Decomposition]
DECOMPOSITIONS: Table = {}
COMPLEX_DECOMPOSITIONS: Table = {}  # for calls that take or give a complex tensor


def overloads(operators: Sequence[Operators]) -> list[OpOverload | StridedDraw]:
    """The overloads that these name. A packet stands for all of its own that give tensors and write to none."""
    found: list[OpOverload | StridedDraw] = []
    for operator in operators:
        if isinstance(operator, (OpOverload, StridedDraw)):
            found.append(operator)
            continue
        for schema in torch._C._jit_get_schemas_for_operator(operator._qualified_op_name):
            if not schema.is_mutable and "Tensor" in str(schema).rpartition("->")[2]:
                found.append(getattr(operator, schema.overload_name or "default"))
    return found


def decomposes(
    *operators: Operators, layout: Layout | None = contiguous, table: Table = DECOMPOSITIONS
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        table.update(dict.fromkeys(overloads(operators), Decomposition(function, layout)))
        return function

    return register


decomposes_static = functools.partial(decomposes, layout=None)


def _probe(operand: Value | Number) -> torch.Tensor | complex:
    """A real tensor or number that promotes as the operand does."""
    if isinstance(operand, Value):
        return torch.empty((1,) if operand.ndim else (), dtype=operand.dtype)
    if isinstance(operand, Expr):
        return 1
    return 1.0 if isinstance(operand, SymbolicFloat) else operand


def common_dtype(*operands: Value | Number) -> torch.dtype:
    """Eager's type promotion: a number or a tensor without dimensions counts only if it is of a higher kind."""
    dtypes = [x.dtype for x in operands if isinstance(x, Value)]
    if len(dtypes) == len(operands) and len(set(dtypes)) == 1:
        return dtypes[0]
    if len(operands) == 2:
        return torch.result_type(_probe(operands[0]), _probe(operands[1]))
    assert len(dtypes) == len(operands), "only tensors are promoted in threes"
    return functools.reduce(torch.promote_types, dtypes)


def promoted(dtype: torch.dtype, args: Sequence[Value | Number]) -> Sequence[Value | Number]:
    """Operands take the result's dtype, in the width that eager computes in."""
    return map_values(lambda x: (x.to(dtype) if x.ndim else x).to(compute_dtype(dtype)), args)


def compared(dtype: torch.dtype, args: Sequence[Value | Number]) -> Sequence[Value | Number]:
    common = common_dtype(*args)
    require(common in ELEMENTS)
    return map_values(lambda x: x.to(common), args)


def as_truth(dtype: torch.dtype, args: Sequence[Value | Number]) -> Sequence[Value | Number]:
    return map_values(lambda x: x.to(torch.bool), args)


def pointwise(
    *operators: Operators,
    convert: Conversion = promoted,
    layout: Layout | None = elementwise,
    table: Table = DECOMPOSITIONS,
) -> Callable[[Function], Function]:
    """Registers a function of operands that `convert` has brought to the dtype to compute in."""

    def register(function: Function) -> Function:
        def decompose(dtype: torch.dtype, *args: Value | Number, **kwargs: object) -> Value:
            operands = convert(dtype, args)
            is_complex = any(isinstance(x, Value) and x.dtype.is_complex for x in operands)
            require(is_complex or not any(isinstance(leaf, complex) for leaf in (*args, *kwargs.values())))
            result = function(*operands, **kwargs)
            assert isinstance(result, Value)
            return result.to(dtype)

        table.update(dict.fromkeys(overloads(operators), Decomposition(decompose, layout, pointwise=True)))
        return function

    return register
