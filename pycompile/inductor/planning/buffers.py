"""Gives buffers their memory, and keeps track of the registers that hold their tensors and addresses."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from pycompile.inductor.ir.buffers import Buffer, BufferKind
from pycompile.inductor.ir.loops import Strided
from pycompile.inductor.planning.builder import PlanBuilder
from pycompile.runtime.plan.steps import (
    Allocate,
    AllocateOrReuse,
    Constant,
    Int,
    LoadConstant,
    ReadAddress,
    Step,
    Value,
    View,
    Wrap,
)


class Buffers:
    """Where each buffer is. One that is not in the arena is allocated when it is first asked for."""

    def __init__(self, builder: PlanBuilder, donors: Mapping[Buffer, Buffer]) -> None:
        self.builder = builder
        self.donors = donors
        self.tensors: dict[Buffer, Value] = {}
        self.addresses: dict[Buffer, Int] = {}
        self.borrowed: dict[
            Buffer, Strided
        ] = {}  # the inputs and outputs of nested programs, which lie in other buffers

    def tensor(self, buffer: Buffer) -> Value:
        if buffer in self.tensors:
            return self.tensors[buffer]
        donor = self.donors.get(buffer)
        if donor and donor.kind is not BufferKind.INPUT and donor.meta == buffer.meta:  # its very tensor will do
            self.address(donor)  # the kernel may still read it
            self.tensors[buffer] = self.tensors.pop(donor)
        else:
            self.tensors[buffer] = self.builder.new_value()
            self.builder.emit(self._creation(self.tensors[buffer], buffer))
        return self.tensors[buffer]

    def address(self, buffer: Buffer) -> Int:
        if outer := self.borrowed.get(buffer):
            return self.builder.offset(self.address(outer.buffer), outer.meta.offset * outer.meta.dtype.itemsize)
        if buffer not in self.addresses:
            tensor = self.tensor(buffer)
            self.addresses[buffer] = self.builder.new_integer()
            self.builder.emit(ReadAddress(self.addresses[buffer], tensor))
        return self.addresses[buffer]

    def view(self, view: Strided) -> Value:
        """A tensor for the view: the buffer's own if the view shows all of it, or else a new one."""
        builder = self.builder
        buffer, meta = view
        if not buffer.in_arena and meta == buffer.meta and buffer not in self.borrowed:
            return self.tensor(buffer)
        while outer := self.borrowed.get(buffer):
            buffer, meta = outer.buffer, meta._replace(offset=outer.meta.offset + meta.offset)
        result = builder.new_value()
        if buffer.in_arena:
            start = builder.offset(self.address(buffer), meta.offset * meta.dtype.itemsize)
            builder.emit(Wrap(result, start, meta.dtype, builder.layout(meta)))
        else:
            builder.emit(View(result, self.tensor(buffer), builder.size(meta.offset), builder.layout(meta)))
        return result

    def release(self, buffers: Iterable[Buffer]) -> None:
        self.builder.release(self.tensors[buffer] for buffer in buffers if buffer in self.tensors)

    def _creation(self, result: Value, buffer: Buffer) -> Step:
        if buffer.kind is BufferKind.CONSTANT:
            return LoadConstant(result, Constant(buffer.value))
        assert buffer.kind not in (BufferKind.INPUT, BufferKind.RESULT), "a buffer is used before it has arrived"
        meta = buffer.meta
        layout = self.builder.layout(meta)
        donor = self.donors.get(buffer)
        if donor is None:
            return Allocate(result, meta.dtype, meta.device, layout)
        if donor.kind is BufferKind.INPUT:
            return AllocateOrReuse(result, self.tensors[donor], meta.dtype, meta.device, layout)
        return View(result, self.tensors[donor], self.builder.size(0), layout)
