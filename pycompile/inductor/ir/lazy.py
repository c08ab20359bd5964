"""Tensors that are not computed until something needs them in memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pycompile.graph import Origin, TensorMeta
from pycompile.inductor.ir import layout
from pycompile.inductor.ir.loops import Buffer, Index, Nest, Op, Step, Store, Strided, new_axes, stride_along
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size

LOAD_COST = 2


class Lazy:
    """A recipe for each element. Consumers inline it, which is how elementwise operators fuse."""

    def __init__(
        self, meta: TensorMeta, recipe: Callable[[Index], Op], parts: Sequence[Lazy] = (), cost: float = 0
    ) -> None:
        self.meta, self._recipe, self._elements = meta, recipe, {}  # type: ignore[var-annotated]
        # The work of computing one element again, and the length of the code that does it.
        self.cost: float = cost + sum(part.cost for part in parts)
        self.length: int = 1 + sum(part.length for part in parts)
        self.remappings: int = max((part.remappings for part in parts), default=0)  # in a row, that divide or bound
        self.origins: dict[Origin, None] = {origin: None for part in parts for origin in part.origins}

    @classmethod
    def of(cls, buffer: Buffer) -> Lazy:
        return cls(
            buffer.meta, lambda index: Op("load", buffer.meta.dtype, buffer, buffer.address(index)), cost=LOAD_COST
        )

    def at(self, index: Index) -> Op:
        key = tuple(index)
        if key not in self._elements:
            self._elements[key] = self._recipe(key)
        return self._elements[key]

    def in_memory(self) -> Strided | None:
        """The view of a buffer that this tensor is, if it is one."""
        if 0 in self.meta.shape:
            return None
        loops, index = new_axes(self.meta.shape, "i")
        op = self.at(index)
        if op.name != "load" or next(op.operands(), None):
            return None
        buffer, address = op.args
        steps = {loop.expr: stride_along(address, loop) for loop in loops}
        if any(step is None or not expr.known_le(0, step) for step in steps.values()):
            return None
        strides = layout.with_unit_dimensions(self.meta.shape, [steps.get(i) for i in index])  # type: ignore[arg-type]
        offset = expr.substitute(address, dict.fromkeys(loops, 0))
        return Strided(buffer, self.meta._replace(strides=strides, offset=offset))


class Program:
    """Loop nests and calls, in an order in which they can run."""

    def __init__(self) -> None:
        self.inputs: list[Buffer | Size] = []
        self.steps: list[Nest | Step] = []
        self.shared: set[Buffer] = set()  # their memory is an output's, or may be another tensor's too
        self.outputs: list[Strided | Size | None] = []
        self.overwrites: dict[Buffer, Buffer] = {}  # outputs, and the inputs that they may be computed into

    def write(self, value: Lazy, buffer: Buffer, place: Callable[[Index], Index] = lambda index: index) -> None:
        if 0 not in value.meta.shape:
            loops, index = new_axes(value.meta.shape, "i")
            store = Store(buffer, buffer.address(place(index)), value.at(index))
            self.steps.append(Nest(tuple(loops), 0, (store,), origins=tuple(value.origins)))

    def store(self, value: Lazy, strides: Sequence[Size]) -> Buffer:
        buffer = Buffer(value.meta._replace(strides=tuple(strides), offset=0))
        self.write(value, buffer)
        return buffer

    def realize(self, value: Lazy, order: Sequence[int] | None = None) -> Lazy:
        """Computes the tensor into memory, unless it is there. By default it is laid out like what it reads."""
        if value.in_memory():
            return value
        return Lazy.of(
            self.store(value, value.meta.like(value.meta.shape, order=order or natural_order(value)).strides)
        )


def natural_order(value: Lazy) -> list[int]:
    index = new_axes(value.meta.shape, "i")[1]
    return layout.order_of_reads(value.at(index), index) if 0 not in value.meta.shape else list(range(len(index)))
