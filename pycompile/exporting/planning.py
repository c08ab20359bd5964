"""Makes a captured graph into what a library holds of it: plans, and where their arguments come from."""

from __future__ import annotations

import enum
from collections.abc import Sequence

import torch

from pycompile.exporting.capturing import InputAt, WholeGraph
from pycompile.exporting.weights import Weights
from pycompile.inductor.compiler import plan_standalone
from pycompile.inductor.planning.builder import PlanBuilder
from pycompile.records import NamedTuple
from pycompile.runtime.cpu.isa import Host
from pycompile.runtime.executable import Executable
from pycompile.runtime.plan.encoding import encode
from pycompile.runtime.plan.signature import Signature, SizeParameter
from pycompile.runtime.plan.steps import ReadNumber, Value
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Expr
from pycompile.symbolic.scope import Condition


class BindingKind(enum.IntEnum):
    NOTHING = 0
    INPUT = 1
    WEIGHT = 2
    NUMBER = 3


class Binding(NamedTuple):
    """As in `csrc/export/description.h`."""

    kind: BindingKind = BindingKind.NOTHING
    position: int = 0
    element_bytes: int = 0


class Variant(NamedTuple):
    """As in `csrc/export/description.h`."""

    sizes: bytes
    conditions: Sequence[Condition]
    executable: Executable
    parameters: Sequence[Binding]
    constants: Sequence[Binding]


def plan_variant(whole: WholeGraph, isa: Host, weights: Weights) -> Variant:
    """What depends only on the weights is computed now, and joins them."""
    frozen = [position for position, x in enumerate(whole.arguments) if isinstance(x, torch.Tensor)]
    with whole.trace.scope.entered():
        setup, plan, read = plan_standalone(whole.graph, isa, frozen)
    executable = encode(plan)
    conditions = whole.conditions()
    numbers = [condition.size for condition in conditions]

    def bind(value: object) -> Binding:
        if isinstance(value, torch.Tensor):
            return Binding(BindingKind.WEIGHT, weights.add(value), value.itemsize)
        return Binding()

    parameters = []
    values = [*whole.examples, *setup(*whole.examples)]
    for position, value in enumerate(values):
        argument = whole.arguments[position] if position < len(whole.arguments) else value
        if isinstance(argument, InputAt) and isinstance(value, torch.Tensor):
            parameters.append(Binding(BindingKind.INPUT, argument.position, value.itemsize))
        elif isinstance(argument, (int, Expr)):
            parameters.append(Binding(BindingKind.NUMBER, len(numbers)))
            numbers.append(argument)
        else:
            parameters.append(bind(value) if position in read else Binding())
    return Variant(_sizes_plan(whole, numbers), conditions, executable, parameters, [*map(bind, executable.constants)])


def _sizes_plan(whole: WholeGraph, numbers: Sequence[expr.Size]) -> bytes:
    """The image of a plan that computes these from all the inputs' sizes."""
    symbols = [symbol for shape in whole.sizes for symbol in shape]
    builder = PlanBuilder(len(symbols))
    for position, symbol in enumerate(symbols):
        builder.emit(ReadNumber(builder.bind(symbol), Value(position)))
    results = tuple(map(builder.size, numbers))
    return encode(builder.finish(Signature(tuple(SizeParameter(x.expr) for x in symbols), results))).image
