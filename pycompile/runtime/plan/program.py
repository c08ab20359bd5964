"""A plan as a whole, and as text."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping

import torch

from pycompile.records import Record
from pycompile.runtime.plan.signature import Parameter, Signature, TensorParameter
from pycompile.runtime.plan.steps import (
    CallTorch,
    Compute,
    Constant,
    Extent,
    Int,
    Layout,
    Repeat,
    Run,
    Step,
    Value,
)


class Plan(Record):
    """What a graph becomes: a list of steps. It holds no address, and nothing else that belongs to one process."""

    signature: Signature
    steps: tuple[Step, ...]
    integer_count: int
    value_count: int
    constants: Mapping[Int, int]  # the registers that hold a number from the start
    # The registers that the loader puts the addresses of code in: kernels by their source, and templates by name.
    kernels: Mapping[str, Int]
    templates: Mapping[str, Int]

    def describe(self) -> str:
        return _Printer(self.constants).plan(self)


class _Printer(Record):
    constants: Mapping[Int, int]

    def plan(self, plan: Plan) -> str:
        lines = [f"{plan.signature.ownership.value} arguments"]
        for position, parameter in enumerate(plan.signature.parameters):
            lines.append(f"  {Value(position)!r}: {self.parameter(parameter)}")
        for step in plan.steps:
            lines += self.step(step)
        lines.append(f"return {self.text(plan.signature.results)}")
        return "\n".join(lines)

    def parameter(self, parameter: Parameter) -> str:
        if isinstance(parameter, TensorParameter):
            return f"{self.text(parameter.meta.dtype)} {list(parameter.meta.shape)}"
        return f"size {parameter.size}"

    def step(self, step: Step) -> list[str]:
        match step:
            case Compute(instructions):
                return [
                    f"{x.result!r} = {self.text(x.function)}({self.text(x.left)}, {self.text(x.right)})"
                    for x in instructions
                ]
            case Run(work, launches):
                parts = [f"  {'then' if launch.waits else 'with'} {launch.label}" for launch in launches]
                return [f"Run(work={self.text(work)})", *parts]
            case Repeat(result, count, steps, again):
                header = f"{result!r} = Repeat(count={self.text(count)}, again={self.text(again)})"
                return [header, *[f"  {line}" for nested in steps for line in self.step(nested)]]
            case CallTorch(result, function, arguments, keywords):
                prefixes = [""] * (len(arguments) - len(keywords)) + [f"{name}=" for name in keywords]
                parts = [prefix + self.text(argument) for prefix, argument in zip(prefixes, arguments, strict=True)]
                return [f"{result!r} = CallTorch {self.text(function)}({', '.join(parts)})"]
        fields = {field.name: getattr(step, field.name) for field in dataclasses.fields(step)}
        target = f"{fields.pop('result')!r} = " if "result" in fields else ""
        return [f"{target}{type(step).__name__}({', '.join(map(self.text, fields.values()))})"]

    def text(self, field: object) -> str:
        match field:
            case Int():
                return repr(self.constants.get(field, field))
            case enum.Enum():
                return field.name.lower()
            case torch.dtype() | torch.device():
                return str(field).removeprefix("torch.")
            case tuple():
                return f"[{', '.join(map(self.text, field))}]"
            case Layout(sizes, strides):
                return f"sizes={self.text(sizes)}, strides={self.text(strides)}"
            case Extent(tensor, size):
                return f"{self.text(size)} bytes of {tensor!r}"
            case Constant(torch.Tensor() as tensor):
                return f"tensor{list(tensor.shape)}"
            case Constant(value):
                return getattr(value, "__name__", None) or repr(value)
        return repr(field)
