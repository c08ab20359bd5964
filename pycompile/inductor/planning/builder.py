"""Collects the steps of a plan, and hands out its registers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from pycompile.graph import TensorMeta
from pycompile.runtime.plan.program import Plan
from pycompile.runtime.plan.signature import Signature
from pycompile.runtime.plan.steps import (
    FAULT_ADDRESS,
    THREAD_COUNT,
    Compute,
    Instruction,
    Int,
    Layout,
    Release,
    SizeFunction,
    Step,
    Value,
)
from pycompile.symbolic.expr import Size, Symbol
from pycompile.symbolic.program import SizeProgram


class _Sizes(SizeProgram):
    """A size program that notes which of its registers are constants."""

    def __init__(self) -> None:
        super().__init__()
        self.constants: dict[Int, int] = {}

    def new_register(self, value: int = 0) -> Int:
        return Int(super().new_register(value))

    def register(self, size: Size) -> Int:
        register = Int(super().register(size))
        if isinstance(size, int):
            self.constants[register] = size
        return register


class PlanBuilder:
    """A plan under construction. Arithmetic is done once, just before the first step that may need it."""

    def __init__(self, parameter_count: int) -> None:
        self._sizes = _Sizes()
        self._steps: list[Step] = []
        self._value_count = parameter_count
        self._kernels: dict[str, Int] = {}
        self._templates: dict[str, Int] = {}
        self._registers: dict[Size, Int] = {}
        reserved = self.new_integer(), self.new_integer()
        assert reserved == (FAULT_ADDRESS, THREAD_COUNT)

    def new_integer(self) -> Int:
        return self._sizes.new_register()

    def new_value(self) -> Value:
        self._value_count += 1
        return Value(self._value_count - 1)

    def bind(self, symbol: Symbol) -> Int:
        """The register that the next step must fill with the symbol's value."""
        return Int(self._sizes.bind(symbol))

    def define(self, symbol: Symbol, size: Size) -> None:
        """Gives a symbol the value of a size."""
        self._sizes.known[symbol] = self.size(size)

    def is_bound(self, symbol: Symbol) -> bool:
        return self._sizes.is_bound(symbol)

    def size(self, size: Size) -> Int:
        if size not in self._registers:
            self._registers[size] = self._sizes.register(size)
        return self._registers[size]

    def layout(self, meta: TensorMeta) -> Layout:
        return Layout(tuple(map(self.size, meta.shape)), tuple(map(self.size, meta.strides)))

    def apply(self, function: SizeFunction, left: Int, right: Int) -> Int:
        return Int(self._sizes.apply(function.name.lower(), left, right))

    def offset(self, address: Int, byte_count: Size) -> Int:
        return address if byte_count == 0 else self.apply(SizeFunction.ADD, address, self.size(byte_count))

    def kernel(self, source: str) -> Int:
        """The register that will hold the kernel's address."""
        if source not in self._kernels:
            self._kernels[source] = self.new_integer()
        return self._kernels[source]

    def template(self, name: str) -> Int:
        if name not in self._templates:
            self._templates[name] = self.new_integer()
        return self._templates[name]

    def emit(self, step: Step) -> None:
        self._flush_arithmetic()
        self._steps.append(step)

    def release(self, values: Iterable[Value]) -> None:
        if ordered := tuple(sorted(set(values))):
            self.emit(Release(ordered))

    @contextlib.contextmanager
    def nested(self) -> Iterator[list[Step]]:
        """Collects the steps of the block apart. They may not run, so their arithmetic is forgotten afterwards."""
        self._flush_arithmetic()
        outer, known, registers = self._steps, dict(self._sizes.known), dict(self._registers)
        self._steps = []
        yield self._steps
        self._flush_arithmetic()
        self._steps, self._sizes.known, self._registers = outer, known, registers

    def finish(self, signature: Signature) -> Plan:
        self._flush_arithmetic()
        return Plan(
            signature,
            tuple(self._steps),
            integer_count=len(self._sizes.initial),
            value_count=self._value_count,
            constants=self._sizes.constants,
            kernels=self._kernels,
            templates=self._templates,
        )

    def _flush_arithmetic(self) -> None:
        instructions = tuple(
            Instruction(SizeFunction[function.upper()], Int(result), Int(left), Int(right))
            for function, result, left, right in self._sizes.take_pending()
        )
        if instructions:
            self._steps.append(Compute(instructions))
