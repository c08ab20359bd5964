"""C++ for the names, sizes, values and stores of a kernel.

Values that depend on the vector loop fill the host's vector width. The others have one lane, and are spread when a
vector needs them.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from pycompile.inductor.cpp import scalars
from pycompile.inductor.cpp.scalars import TYPES, lane_type
from pycompile.inductor.cpp.sharing import marked
from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.expressions import (
    Constant,
    Elementwise,
    FromBits,
    IndexValue,
    Load,
    Lookup,
    Op,
    Running,
    inputs_of,
    position_of,
    walk,
)
from pycompile.inductor.ir.loops import Kernel, Nest, Store, extent, stride_along
from pycompile.inductor.passes.peeling import Clamped, as_clamped
from pycompile.prims import ops
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Apply, Atom, Size, Symbol

MIN_SHUFFLED_LANES = 4  # for each vector that is loaded. Fewer are gathered as fast.
MAX_PASSED_STRIDES = 16
MIN_PASSED_EXTENT = 16


class KernelPrinter:
    """Names things by their order of appearance, so that equal kernels have equal text.

    It marks for `sharing` the constants in the addresses of whole vectors and the extents of long outer loops. In a
    light kernel it also marks the other extents and gathers' strides. A template's callback has no marks.
    """

    def __init__(self, kernel: Kernel, vector_bytes: int, leading: Sequence[Buffer | Symbol], is_light: bool) -> None:
        self.kernel = kernel
        self.vector_bytes = vector_bytes
        self.written = set(kernel.writes())
        self.place = {x for x in leading if isinstance(x, Symbol)}  # of the tile that a template calls it on
        self.names: dict[Buffer | Symbol | int, str] = {}
        self.is_light = is_light
        for argument in leading:
            self.name(argument)

    def name(self, thing: Buffer | Symbol) -> str:
        if isinstance(thing, Symbol) and thing.limit is not None:
            return thing.name
        prefix = "size" if isinstance(thing, Symbol) else "out" if thing in self.written else "in"
        return self.names.setdefault(thing, f"{'scratch' if thing in self.kernel.scratch else prefix}{len(self.names)}")

    def declaration(self, buffer: Buffer) -> str:
        pointer = f"{'' if buffer in self.written else 'const '}{TYPES[buffer.meta.dtype][0]}*"
        address = f"arguments[{list(self.names).index(buffer) + 1}]"
        if buffer in self.kernel.scratch:
            address = f"({address} + thread * ({self.size(buffer.padded_bytes, marks=True)}))"
        return f"{pointer} {self.name(buffer)} = ({pointer}){address};"

    def size(self, size: Size, special: dict[Atom, str] | None = None, marks: bool = False) -> str:
        def show(atom: Atom) -> str:
            if special and atom in special:
                return special[atom]
            if isinstance(atom, Symbol):
                return self.name(atom)
            assert isinstance(atom, Apply)
            is_division = atom.function in ("floordiv", "mod")
            unsigned = is_division and expr.bounds(atom.left)[0] >= 0 and expr.bounds(atom.right)[0] > 0
            operands = ", ".join(self.size(side, special) for side in (atom.left, atom.right))
            return f"{'unsigned_' if unsigned else ''}{atom.function}({operands})"

        parts = []
        for atoms, c in expr.terms(size).items() if self.place else ():
            if not self.place.isdisjoint(atoms) and (stride := self.passed_stride(c)):
                parts.append(" * ".join([stride, *map(show, atoms)]))
                size -= c * expr.product(atom.expr for atom in atoms)
        number = marked if marks and not self.place else str
        return " + ".join(parts if parts and size == 0 else [*parts, expr.as_code(size, show, number)])

    def passed_stride(self, stride: int) -> str | None:
        """The argument for a step from tile to tile, so that layers of any width share their epilogue."""
        has_room = stride in self.names or sum(type(x) is int for x in self.names) < MAX_PASSED_STRIDES
        if stride <= self.vector_bytes // 4 or not has_room:
            return None
        return self.names.setdefault(expr.checked_constant(stride), f"stride{len(self.names)}")

    def span(self, loop: Symbol, unit: int, marks: bool) -> tuple[str, str]:
        length = self.size(extent(loop), marks=marks)
        if loop != self.kernel.shared:
            return "0", length
        return f"share({length}, thread, count, {unit})", f"share({length}, thread + 1, count, {unit})"

    def loop_header(self, loop: Symbol, marks: bool = True) -> str:
        start, stop = self.span(loop, 1, marks)
        return (
            f"for (i64 {loop.name} = {start}, {loop.name}_end = {stop}; {loop.name} < {loop.name}_end; ++{loop.name})"
        )


class ValuePrinter:
    """Prints what one nest computes and stores. `inside` are the values of its stores in its peeled interiors."""

    def __init__(self, kernel: KernelPrinter, nest: Nest, inside: Sequence[Op], has_borders: bool) -> None:
        self.marks = not has_borders  # which the C++ compiler works out from the constants
        self.kernel = kernel
        self.nest = nest
        self.vector = None if nest.vector is None else nest.loops[nest.vector]
        self.only_inside = [op for op in walk(inside) if op not in nest.ops()]
        self.ops = [*nest.ops(), *self.only_inside]
        self.names = {op: f"v{number}" for number, op in enumerate(self.ops)}
        # Scalars that a vector operation or a store uses, and that therefore need a spread copy.
        users = [arg for op in self.ops if self.is_vector(op) for arg in op.parts() if isinstance(arg, Op)]
        stored = [*[store.value for store in nest.stores if self.vector], *inside]
        self.spread = {op for op in (*users, *stored) if not self.is_vector(op)}
        in_lanes = [op for op in self.ops if self.is_vector(op) or op in self.spread]
        in_one_register = [op for op in in_lanes if inside or not self.is_rounded_at_once(op)]
        widest = max((op.dtype.to_real().itemsize for op in in_one_register), default=4)
        self.lanes = kernel.vector_bytes // max(widest, 4) if self.vector else 1
        while self.vector and self.lanes > 4 and expr.bounds(extent(self.vector))[1] <= self.lanes // 2:
            self.lanes //= 2

    def is_rounded_at_once(self, op: Op) -> bool:
        """Whether it loads float64 that is only converted to narrower floats. It may then fill two registers."""
        if not isinstance(op, Load) or op.dtype != torch.float64 or any(op is x.value for x in self.nest.stores):
            return False
        users = [user for user in self.ops if op in user.parts()]
        is_rounded = all(inputs_of(user, ops.convert) and user.dtype.is_floating_point for user in users)
        return is_rounded and stride_along(op.address, self.vector) == 1

    def is_vector(self, op: Op) -> bool:
        return self.vector in op.symbols

    def as_vector(self, op: Op) -> str:
        return f"{self.names[op]}s" if op in self.spread else self.names[op]

    def definition(self, op: Op, count: str) -> list[str]:
        lanes = self.lanes if self.is_vector(op) else 1
        name = self.names[op]
        kind = lane_type(op.dtype)
        lines = [f"const V<{kind}, {lanes}> {name} = {self.value(op, lanes, count if self.is_vector(op) else '1')};"]
        if op in self.spread:
            lines.append(f"const V<{kind}, {self.lanes}> {name}s = splat<{kind}, {self.lanes}>({name}[0]);")
        return lines

    def value(self, op: Op, lanes: int, count: str) -> str:
        kind = lane_type(op.dtype)
        if isinstance(op, Constant):
            return f"splat<{kind}, 1>({scalars.literal(op.value, op.dtype)})"
        if isinstance(op, FromBits):
            return scalars.from_bits(self.names[op.bits])
        if isinstance(op, Elementwise):
            if self.vector and (code := scalars.by_wide_mask(op, self.as_vector, self.vector)):
                return code
            operands = [self.as_vector(x) if self.is_vector(op) else self.names[x] for x in op.inputs]
            return scalars.operation(op, operands, count)
        if isinstance(op, Running):
            total = f"{self.names[op]}_total"  # a scalar, since compilers keep a vector of one lane in memory
            return f"{{{total} = {scalars.combine(op.scan.combiner, op.dtype, [total, f'{self.names[op.term]}[0]'])}}}"
        assert isinstance(op, (Load, IndexValue)), f"C++ has no {op.name}"
        position = position_of(op)
        step = stride_along(position, self.vector) if self.vector else 0
        clamped = as_clamped(position, self.vector) if self.vector and step is None else None
        clamped = clamped if clamped and clamped.step in (1, 2) else None
        if isinstance(op, IndexValue):
            if clamped:
                offsets = f"clamped_offsets<{lanes}, {clamped.step}>({self.bounded(clamped, count)})"
                return f"splat<{kind}, {lanes}>({self.size(position)}) + cast<{kind}>({offsets})"
            if step is None:
                return f"by_lane<{kind}, {lanes}>({count}, {self.by_lane(position)})"
            start = f"splat<{kind}, {lanes}>({self.size(position)})"
            return f"{start} + ramp<{kind}, {lanes}>() * {kind}({self.size(step)})" if step != 0 else start
        base = self.kernel.name(op.buffer)
        if step in (0, 1):
            return f"load<{lanes}>({base} + ({self.address(position)}), {count})"
        if step == 2 and not op.dtype.is_complex:
            return f"load_every_other<{lanes}>({base} + ({self.size(position)}), {count})"
        if clamped and lanes >= MIN_SHUFFLED_LANES * expr.hint(clamped.step):
            start = f"{base} + ({self.size(clamped.fixed)})"
            return f"load_clamped<{lanes}, {clamped.step}>({start}, {self.bounded(clamped, count)})"
        return f"gather<{lanes}>({base}, {count}, {self.by_lane(position, self.marks and self.kernel.is_light)})"

    def bounded(self, position: Clamped, count: str) -> str:
        """The arguments of `clamped_offsets`."""
        return f"{self.size(position.start)}, {count}, {self.by_lane(position.moving)}"

    def marks_extent(self, loop: Symbol) -> bool:
        is_long_outer = loop not in (self.vector, self.nest.loops[-1]) and expr.hint(extent(loop)) >= MIN_PASSED_EXTENT
        return self.marks and (self.kernel.is_light or is_long_outer)

    def address(self, position: Size) -> str:
        return self.size(position, marks=self.marks)

    def size(self, size: Size, lane: bool = False, marks: bool = False) -> str:
        lookups = [atom for atom in expr.atoms_in(size) if isinstance(atom, Lookup)]
        special: dict[Atom, str] = {
            atom: f"i64({self.names[atom.value]}[{'lane' if self.is_vector(atom.value) else 0}])" for atom in lookups
        }
        if lane and self.vector:
            special[self.vector] = f"({self.vector.name} + lane)"
        return self.kernel.size(size, special, marks)

    def by_lane(self, position: Size, marks: bool = False) -> str:
        return f"[&](int lane) {{ return {self.size(position, lane=True, marks=marks)}; }}"

    def write(self, store: Store, value: str, count: str) -> str:
        base = self.kernel.name(store.buffer)
        if store.accumulates:
            old = f"load<{self.lanes}>({base} + ({self.address(store.address)}), {count})"
            value = scalars.narrowed(scalars.combine(ops.add, store.value.dtype, [old, value]), store.value.dtype)
        if self.vector is None or stride_along(store.address, self.vector) in (0, 1):
            return f"store({base} + ({self.address(store.address)}), {value}, {count});"
        return f"scatter({base}, {value}, {count}, {self.by_lane(store.address)});"
