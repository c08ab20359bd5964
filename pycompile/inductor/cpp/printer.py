"""Prints a kernel as a C++ function.

Each value is computed in the outermost loop that it can be. Values that depend on the vector loop fill the host's
vector width; the others have one lane, and are spread when a vector needs them.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pycompile.inductor.cpp import scalars
from pycompile.inductor.cpp.scalars import TYPES, lane_type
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
    lookups_in,
    position_of,
    walk,
)
from pycompile.inductor.ir.loops import Kernel, Nest, Store, extent, is_ragged, stride_along
from pycompile.inductor.passes.peeling import interiors_of
from pycompile.prims import ops
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Apply, Atom, Size, Symbol

SHARE_UNIT = 64  # threads split a vector loop at multiples of this, which keeps them off each other's cache lines
ACCUMULATORS = 4  # used in turn, to hide the latency of the combining instruction
# Steps of a floating-point sum before it is carried, so that its error does not grow with its length.
MAX_RUN_LENGTH = 256
MIN_PEELED_LOOP = 16


class Printed(NamedTuple):
    body: str  # of `void (const i64* arguments, i64 thread, i64 count)`
    arguments: list[Buffer | Symbol]  # after the first, which is the address of the fault flag


def print_kernel(kernel: Kernel, vector_bytes: int, leading: Sequence[Buffer | Symbol] = ()) -> Printed:
    """The body of a kernel's function, and its arguments, which begin with `leading`."""
    printer = KernelPrinter(kernel, vector_bytes)
    for argument in leading:
        printer.name(argument)
    body = [line for nest in kernel.nests for line in NestPrinter(printer, nest).lines()]
    if kernel.row:
        body = block(printer.loop_header(kernel.row), body)
    if kernel.shared is None:
        body = ["if (thread != 0) return;", *body]
    declarations = [printer.declaration(buffer) for buffer in list(printer.names) if isinstance(buffer, Buffer)]
    arguments = list(printer.names)
    sizes = [
        f"const i64 {printer.names[x]} = arguments[{at}];" for at, x in enumerate(arguments, 1) if isinstance(x, Symbol)
    ]
    return Printed("\n".join(indented(["i64* fault = (i64*)arguments[0];", *sizes, *declarations, *body])), arguments)


def indented(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def block(header: str, lines: Sequence[str]) -> list[str]:
    return [f"{header} {{".lstrip(), *indented(lines), "}"]


class KernelPrinter:
    """Names things by their order of appearance, so that equal kernels have equal text."""

    def __init__(self, kernel: Kernel, vector_bytes: int) -> None:
        self.kernel = kernel
        self.vector_bytes = vector_bytes
        self.written = set(kernel.writes())
        self.names: dict[Buffer | Symbol, str] = {}

    def name(self, thing: Buffer | Symbol) -> str:
        if isinstance(thing, Symbol) and thing.limit is not None:
            return thing.name
        prefix = "size" if isinstance(thing, Symbol) else "out" if thing in self.written else "in"
        return self.names.setdefault(thing, f"{'scratch' if thing in self.kernel.scratch else prefix}{len(self.names)}")

    def declaration(self, buffer: Buffer) -> str:
        pointer = f"{'' if buffer in self.written else 'const '}{TYPES[buffer.meta.dtype][0]}*"
        address = f"arguments[{list(self.names).index(buffer) + 1}]"
        if buffer in self.kernel.scratch:
            address = f"({address} + thread * ({self.size(buffer.padded_bytes)}))"
        return f"{pointer} {self.name(buffer)} = ({pointer}){address};"

    def size(self, size: Size, special: dict[Atom, str] | None = None) -> str:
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

        return expr.as_code(size, show)

    def span(self, loop: Symbol, unit: int) -> tuple[str, str]:
        length = self.size(extent(loop))
        if loop != self.kernel.shared:
            return "0", length
        return f"share({length}, thread, count, {unit})", f"share({length}, thread + 1, count, {unit})"

    def loop_header(self, loop: Symbol) -> str:
        start, stop = self.span(loop, 1)
        return (
            f"for (i64 {loop.name} = {start}, {loop.name}_end = {stop}; {loop.name} < {loop.name}_end; ++{loop.name})"
        )


class NestPrinter:
    """Prints the loops of one nest of a kernel."""

    def __init__(self, kernel: KernelPrinter, nest: Nest) -> None:
        self.kernel = kernel
        self.nest = nest
        self.vector = None if nest.vector is None else nest.loops[nest.vector]
        can_peel = self.vector and self.vector is nest.loops[-1] and expr.hint(extent(self.vector)) >= MIN_PEELED_LOOP
        self.interiors = interiors_of(nest) if can_peel else []
        inside = [value for interior in self.interiors for value in interior.values]
        only_inside = [op for op in walk(inside) if op not in nest.ops()]
        self.ops = [*nest.ops(), *only_inside]
        self.names = {op: f"v{number}" for number, op in enumerate(self.ops)}
        self.reductions = {store: f"total{n}" for n, store in enumerate(s for s in nest.stores if s.reduction)}
        # Scalars that a vector operation or a store uses, and that therefore need a spread copy.
        users = [arg for op in self.ops if self.is_vector(op) for arg in op.parts() if isinstance(arg, Op)]
        stored = [*[store.value for store in nest.stores if self.vector], *inside]
        self.spread = {op for op in (*users, *stored) if not self.is_vector(op)}
        in_lanes = [op.dtype.to_real() for op in self.ops if self.is_vector(op) or op in self.spread]
        widest = max((dtype.itemsize for dtype in in_lanes), default=4)
        self.lanes = kernel.vector_bytes // max(widest, 4) if self.vector else 1
        while self.vector and self.lanes > 4 and expr.bounds(extent(self.vector))[1] <= self.lanes // 2:
            self.lanes //= 2
        self.by_depth: dict[int, list[Op]] = {}
        for op in nest.ops():
            depth = max((depth for depth, loop in enumerate(nest.loops, 1) if loop in op.symbols), default=0)
            self.by_depth.setdefault(depth, []).append(op)
        self.by_depth.setdefault(len(nest.loops), []).extend(only_inside)  # outside, an address may be out of range
        sums = [
            store for store in self.reductions if store.reduction is ops.sum and store.value.dtype.is_floating_point
        ]
        self.interleaved = self.interleaved_stores()
        self.cut, self.run = self.place_of_carry() if sums else (None, 0)
        self.carried = sums if self.cut else []

    def interleaved_stores(self) -> dict[Store, Store]:
        """Each store to every other element, with the one that fills its gaps."""
        plain = [x for x in self.nest.stores if not (x.reduction or x.accumulates or x.value.dtype.is_complex)]
        apart = {(x.buffer, x.address): x for x in plain if self.vector and stride_along(x.address, self.vector) == 2}
        return {x: apart[x.buffer, x.address + 1] for x in apart.values() if (x.buffer, x.address + 1) in apart}

    def is_vector(self, op: Op) -> bool:
        return self.vector in op.symbols

    def as_vector(self, op: Op) -> str:
        return f"{self.names[op]}s" if op in self.spread else self.names[op]

    def lines(self) -> list[str]:
        return block("", self.body(0, "1"))

    def body(self, depth: int, count: str) -> list[str]:
        """All that runs inside the first `depth` loops. `count` is the number of vector lanes in use."""
        if depth == len(self.nest.loops):
            return self.innermost([store.value for store in self.nest.stores], count)
        lines = [line for op in self.by_depth.get(depth, ()) for line in self.definition(op, count)]
        if depth != len(self.nest.parallel):
            return lines + self.loop(depth, count)
        starts = [line for store in self.reductions for line in self.start(store)]
        if self.cut:
            starts.append("i64 uncarried = 0;")
        return [*lines, *starts, *self.loop(depth, count), *[self.finish(store, count) for store in self.reductions]]

    def loop(self, depth: int, count: str) -> list[str]:
        loop = self.nest.loops[depth]
        lanes = self.lanes
        if loop != self.vector and loop != self.cut:
            totals = [
                f"auto {self.names[op]}_total = {scalars.identity(op.scan, op.dtype, 1)}[0];"
                for op in self.by_depth.get(depth + 1, ())
                if isinstance(op, Running)
            ]
            return totals + block(self.kernel.loop_header(loop), self.body(depth + 1, count))
        start, stop = self.kernel.span(loop, SHARE_UNIT)
        length = extent(loop)
        index = loop.name
        lines = [f"i64 {index} = {start}, {index}_end = {stop};"]
        if loop != self.vector:
            return block("", lines + self.steps(loop, 1, self.body(depth + 1, count)))
        if self.interiors and loop != self.cut:
            return block("", lines + self.peeled(loop))
        if expr.bounds(length)[1] >= lanes:
            lines += self.steps(loop, lanes, self.body(depth + 1, str(lanes)))
        rest = length % lanes if not is_ragged(length) else length
        if rest != 0:
            left = str(rest) if isinstance(rest, int) else f"int({index}_end - {index})"
            lines += block(f"if ({index} < {index}_end)", self.body(depth + 1, left))
        return block("", lines)

    def peeled(self, loop: Symbol) -> list[str]:
        """Whole vectors of each interior get code of their own. The general code takes the rest, piece by piece."""
        index, end, lanes = loop.name, f"{loop.name}_end", self.lanes
        bounds, turn = [], []
        used = f"min({end} - {index}, {lanes})"
        for number, interior in enumerate(self.interiors):
            first, last = f"first{number}", f"last{number}"
            start = functools.reduce("max({}, {})".format, map(self.size, interior.starts), index)
            stop = functools.reduce("min({}, {})".format, map(self.size, interior.stops), end)
            premises = " && ".join(f"{self.size(gap)} >= 0" for gap in interior.premises) or "true"
            bounds.append(
                f"const i64 {first} = {premises} ? {start} : {end}, {last} = {first} < {end} ? {stop} : {end};"
            )
            whole = f"for (; {index} >= {first} && {index} + {lanes} <= {last}; {index} += {lanes})"
            turn += block(whole, self.innermost(interior.values, str(lanes)))
            used = f"min({used}, {index} < {first} ? {first} - {index} : {index} < {last} ? {last} - {index} : {lanes})"
        turn += [
            f"const int used = {used};",
            *block("if (used > 0)", self.body(len(self.nest.loops), "used")),
            f"{index} += used;",
        ]
        return [*bounds, *block(f"while ({index} < {end})", turn)]

    def innermost(self, values: Sequence[Op], count: str) -> list[str]:
        """The body of the last loop, in which the stores have these values."""
        stored = dict(zip(self.nest.stores, values, strict=True))
        here = self.by_depth.get(len(self.nest.loops), [])
        if self.interiors:
            needed = set(walk([*values, *[op for store in stored for op in lookups_in(store.address)]]))
            here = [op for op in here if op in needed]
        lines = [line for op in here for line in self.definition(op, count)]
        return lines + [line for store in stored for line in self.assignment(store, stored, count)]

    def steps(self, loop: Symbol, step: int, body: list[str]) -> list[str]:
        """The whole steps of a loop: in runs, if it is the one that is cut."""
        index, end = loop.name, f"{loop.name}_end"
        if loop != self.cut:
            return block(f"for (; {index} + {step} <= {end}; {index} += {step})", body)
        run = self.run * step
        carries = [line for store in self.carried for line in self.carry(store)]
        lines = [
            f"const i64 stop = min({end}, {index} + {run});",
            f"uncarried += stop - {index} + {step - 1};",
            *block(f"for (; {index} + {step} <= stop; {index} += {step})", body),
            *block(f"if (uncarried >= {run})", [*carries, "uncarried = 0;"]),
        ]
        return ["do {", *indented(lines), f"}} while ({index} + {step} <= {end});"]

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
        if isinstance(op, IndexValue):
            if step is None:
                return f"by_lane<{kind}, {lanes}>({count}, {self.by_lane(position)})"
            start = f"splat<{kind}, {lanes}>({self.size(position)})"
            return f"{start} + ramp<{kind}, {lanes}>() * {kind}({self.size(step)})" if step != 0 else start
        base = self.kernel.name(op.buffer)
        if step in (0, 1):
            return f"load<{lanes}>({base} + ({self.size(position)}), {count})"
        if step == 2 and not op.dtype.is_complex:
            return f"load_every_other<{lanes}>({base} + ({self.size(position)}), {count})"
        gather = "gather_rising" if self.rises_slowly(position) else "gather"
        return f"{gather}<{lanes}>({base}, {count}, {self.by_lane(position)})"

    def rises_slowly(self, position: Size) -> bool:
        """Whether each step of the vector loop raises the position by at most one."""
        parts = expr.split(position, lambda atom: self.vector in atom.symbols)
        match [(atoms, factor) for atoms, factor in parts.items() if atoms]:
            case [((Apply() as atom,), 1)]:
                is_bound = atom.function != "floordiv" and self.vector not in expr.symbols(atom.right)
                return is_bound and self.rises_slowly(atom.left)
            case [((atom,), 1)]:
                return atom == self.vector
        return False

    def size(self, size: Size, lane: bool = False) -> str:
        lookups = [atom for atom in expr.atoms_in(size) if isinstance(atom, Lookup)]
        special: dict[Atom, str] = {
            atom: f"i64({self.names[atom.value]}[{'lane' if self.is_vector(atom.value) else 0}])" for atom in lookups
        }
        if lane and self.vector:
            special[self.vector] = f"({self.vector.name} + lane)"
        return self.kernel.size(size, special)

    def by_lane(self, position: Size) -> str:
        return f"[&](int lane) {{ return {self.size(position, lane=True)}; }}"

    def write(self, store: Store, value: str, count: str) -> str:
        base = self.kernel.name(store.buffer)
        if store.accumulates:
            old = f"load<{self.lanes}>({base} + ({self.size(store.address)}), {count})"
            value = scalars.narrowed(scalars.combine(ops.add, store.value.dtype, [old, value]), store.value.dtype)
        if self.vector is None or stride_along(store.address, self.vector) in (0, 1):
            return f"store({base} + ({self.size(store.address)}), {value}, {count});"
        return f"scatter({base}, {value}, {count}, {self.by_lane(store.address)});"

    # Reductions.

    def place_of_carry(self) -> tuple[Symbol | None, int]:
        """The innermost reduced loop whose range lets a sum pass `MAX_RUN_LENGTH` steps, and its own steps in a run."""
        inside = 1
        for loop in reversed(self.nest.loops[len(self.nest.parallel) :]):
            most = expr.bounds(extent(loop))[1]
            step = self.lanes if loop == self.vector else 1
            if most > MAX_RUN_LENGTH // inside * step:
                return loop, MAX_RUN_LENGTH // inside
            inside *= max(-(-int(most) // step), 1)
        return None, 0

    def carry(self, store: Store) -> list[str]:
        first, *others = self.accumulators(store)
        gathered = [f"{first} += {name}, {name} = {self.identity(store)};" for name in others]
        return [*gathered, f"carry({self.reductions[store]}, {first});"]

    def accumulators(self, store: Store) -> list[str]:
        return [f"{self.reductions[store]}_{turn}" for turn in range(max(1, ACCUMULATORS // len(self.reductions)))]

    def identity(self, store: Store) -> str:
        assert store.reduction
        return scalars.identity(store.reduction, store.value.dtype, self.lanes)

    def combined(self, store: Store, a: str, b: str) -> str:
        assert store.reduction
        return scalars.combine(store.reduction.combiner, store.value.dtype, [a, b])

    def start(self, store: Store) -> list[str]:
        names = self.accumulators(store)
        if store in self.carried:
            names.append(self.reductions[store])
        return [f"auto {name} = {self.identity(store)};" for name in names]

    def assignment(self, store: Store, stored: Mapping[Store, Op], count: str) -> list[str]:
        value = self.as_vector(stored[store])
        if following := self.interleaved.get(store):
            place = f"{self.kernel.name(store.buffer)} + ({self.size(store.address)})"
            return [f"store_interleaved({place}, {value}, {self.as_vector(stored[following])}, {count});"]
        if store in self.interleaved.values():
            return []
        if not store.reduction:
            return [self.write(store, value, count)]
        names = self.accumulators(store)
        factors = inputs_of(stored[store], ops.mul)
        is_product = store.reduction is ops.sum and factors and self.is_vector(stored[store])
        if count != str(self.lanes) and self.vector not in self.nest.parallel:
            update = self.combined(
                store, names[0], f"where(first_lanes<{self.lanes}>({count}), {value}, {self.identity(store)})"
            )
        elif is_product and store.value.dtype.itemsize >= 4:
            update = f"accumulate({names[0]}, {', '.join(map(self.as_vector, factors))})"
        else:
            update = self.combined(store, names[0], value)
        turn = " ".join(f"{name} = {following};" for name, following in zip(names, [*names[1:], "next"], strict=True))
        return [f"{{ auto next = {update}; {turn} }}"]

    def finish(self, store: Store, count: str) -> str:
        totals = self.accumulators(store)
        while len(totals) > 1:
            totals = [*totals[2:], f"({self.combined(store, *totals[:2])})"]
        if store in self.carried:
            totals = [f"({self.reductions[store]} + {totals[0]})"]
        if self.vector in self.nest.parallel:
            return self.write(store, totals[0], count)
        return self.write(
            store, f"across_lanes({totals[0]}, [](auto a, auto b) {{ return {self.combined(store, 'a', 'b')}; }})", "1"
        )
