"""Prints a kernel as a C++ function. Each value is computed in the outermost loop that it can be."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from pycompile.inductor.cpp import scalars
from pycompile.inductor.cpp.values import KernelPrinter, ValuePrinter
from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.ir.expressions import (
    Op,
    Running,
    inputs_of,
    lookups_in,
    walk,
)
from pycompile.inductor.ir.loops import Kernel, Nest, Store, extent, is_ragged, points, stride_along
from pycompile.inductor.passes.peeling import Interior, interiors_of
from pycompile.prims import ops
from pycompile.records import NamedTuple
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Size, Symbol

SHARE_UNIT = 64  # threads split a vector loop at multiples of this, which keeps them off each other's cache lines
ACCUMULATORS = 4  # used in turn, to hide the latency of the combining instruction
# Steps of a floating-point sum before it is carried, so that its error does not grow with its length.
MAX_RUN_LENGTH = 256
MIN_PEELED_LOOP = 16
MIN_JAMMED_POINTS, MAX_JAMMED_OPS = 1 << 16, 8  # a reduction so large and so light waits for memory
# A core with AVX-512 outruns its hardware's prefetcher, which also stops at each page.
MIN_STREAM_BYTES, PAGE_BYTES, CACHE_LINE_BYTES = 1 << 19, 4096, 64
MAX_UNROLLED = 256  # operations in all vectors of a row with borders, which the C++ compiler then works out itself


class Printed(NamedTuple):
    body: str  # of `void (const i64* arguments, i64 thread, i64 count)`, with the marks of `sharing`
    arguments: list[Buffer | Symbol | int]  # after the first, which is the address of the fault flag


def print_kernel(
    kernel: Kernel, vector_bytes: int, leading: Sequence[Buffer | Symbol] = (), is_light: bool = False
) -> Printed:
    """The body of a kernel's function, and its arguments, which begin with `leading`."""
    printer = KernelPrinter(kernel, vector_bytes, leading, is_light)
    body = [line for nest in kernel.nests for line in NestPrinter(printer, nest).lines()]
    if kernel.row:
        body = block(printer.loop_header(kernel.row), body)
    if kernel.shared is None:
        body = ["if (thread != 0) return;", *body]
    declarations = [printer.declaration(buffer) for buffer in list(printer.names) if isinstance(buffer, Buffer)]
    arguments = list(printer.names)
    sizes = [
        f"const i64 {printer.names[x]} = arguments[{at}];"
        for at, x in enumerate(arguments, 1)
        if not isinstance(x, Buffer)
    ]
    lines = indented(["i64* fault = (i64*)arguments[0];", *sizes, *declarations, *body])
    return Printed("\n".join(lines), arguments)


def indented(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def block(header: str, lines: Sequence[str]) -> list[str]:
    return [f"{header} {{".lstrip(), *indented(lines), "}"]


def _interiors(nest: Nest) -> list[Interior]:
    can_peel = nest.vector == len(nest.loops) - 1 and expr.hint(extent(nest.loops[-1])) >= MIN_PEELED_LOOP
    return interiors_of(nest) if can_peel else []


def _has_short_rows(kernel: KernelPrinter, nest: Nest) -> bool:
    """Whether the last loop is of constant length, and so short that all its vectors can be written out."""
    length = extent(nest.loops[-1])
    lanes = kernel.vector_bytes // max(4, *[op.dtype.itemsize for op in nest.ops()])
    is_whole = nest.loops[-1] != kernel.kernel.shared
    return is_whole and isinstance(length, int) and length * len(nest.ops()) <= MAX_UNROLLED * lanes


class NestPrinter(ValuePrinter):
    """Prints the loops of one nest of a kernel."""

    def __init__(self, kernel: KernelPrinter, nest: Nest) -> None:
        interiors = _interiors(nest)
        self.unrolls = bool(interiors) and _has_short_rows(kernel, nest)
        self.interiors = [] if self.unrolls else interiors
        inside = [value for interior in self.interiors for value in interior.values]
        super().__init__(kernel, nest, inside, has_borders=bool(interiors))
        self.reductions = {store: f"total{n}" for n, store in enumerate(s for s in nest.stores if s.reduction)}
        self.by_depth: dict[int, list[Op]] = {}
        for op in nest.ops():
            depth = max((depth for depth, loop in enumerate(nest.loops, 1) if loop in op.symbols), default=0)
            self.by_depth.setdefault(depth, []).append(op)
        self.by_depth.setdefault(len(nest.loops), []).extend(self.only_inside)  # outside, an address may be invalid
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
            return totals + block(self.kernel.loop_header(loop, self.marks_extent(loop)), self.body(depth + 1, count))
        start, stop = self.kernel.span(loop, SHARE_UNIT, self.marks_extent(loop))
        length = extent(loop)
        index = loop.name
        lines = [f"i64 {index} = {start}, {index}_end = {stop};"]
        if loop != self.vector:
            return block("", lines + self.steps(loop, 1, self.body(depth + 1, count)))
        if self.interiors and loop != self.cut:
            return block("", lines + self.peeled(loop))
        if count_at_once := self.jammed_vectors():
            lines += self.steps(loop, count_at_once * lanes, self.jammed(count_at_once))
        if expr.bounds(length)[1] >= lanes:
            unrolled = length // lanes if self.unrolls and loop != self.cut else self.turns_at_once()
            lines += self.steps(loop, lanes, self.prefetches() + self.body(depth + 1, str(lanes)), unrolled)
        rest = length % lanes if not is_ragged(length) else length
        if rest != 0:
            left = str(rest) if isinstance(rest, int) else f"int({index}_end - {index})"
            lines += block(f"if ({index} < {index}_end)", self.body(depth + 1, left))
        return block("", lines)

    def prefetches(self) -> list[str]:
        """One for each large buffer that the last loop streams through, which it reads or writes in long runs."""
        kernel, nest = self.kernel, self.nest
        if kernel.vector_bytes < CACHE_LINE_BYTES or kernel.place or self.vector != nest.loops[-1]:
            return []
        *outer, last = [*filter(None, [kernel.kernel.row]), *nest.loops]
        streams: dict[Buffer, Size] = {}
        for buffer, address in (*nest.loads(), *[(x.buffer, x.address) for x in nest.stores]):
            itemsize = buffer.meta.dtype.itemsize
            if buffer in kernel.kernel.scratch or expr.hint(buffer.meta.numel) * itemsize < MIN_STREAM_BYTES:
                continue
            if stride_along(address, last) == 1 and not any(lookups_in(address)):
                goes_on = outer and stride_along(address, outer[-1]) == extent(last)
                if goes_on or expr.hint(extent(last)) * itemsize >= PAGE_BYTES:
                    streams.setdefault(buffer, address)
        return [f"prefetch_ahead({kernel.name(x)} + ({self.address(address)}));" for x, address in streams.items()]

    def peeled(self, loop: Symbol) -> list[str]:
        """The vectors that lie within an interior get code of their own. The general code takes the others."""
        index, end, lanes = loop.name, f"{loop.name}_end", self.lanes
        bounds, turn = [], []
        for number, interior in enumerate(self.interiors):
            first, last = f"first{number}", f"last{number}"
            start = functools.reduce("max({}, {})".format, map(self.size, interior.starts), index)
            stop = functools.reduce("min({}, {})".format, map(self.size, interior.stops), end)
            premises = " && ".join(f"{self.size(gap)} >= 0" for gap in interior.premises) or "true"
            bounds.append(f"const i64 {first} = {premises} ? {start} : {end}, {last} = {stop};")
            whole = f"for (; {index} + {lanes} <= {last}; {index} += {lanes})"
            turn += block(f"if ({index} >= {first})", block(whole, self.innermost(interior.values, str(lanes))))
        length = extent(loop)
        used = str(lanes) if not is_ragged(length) and length % lanes == 0 else f"int(min({end} - {index}, {lanes}))"
        turn += block(f"if ({index} < {end})", self.body(len(self.nest.loops), used))
        return [*bounds, *block(f"for (; {index} < {end}; {index} += {lanes})", turn)]

    def innermost(self, values: Sequence[Op], count: str) -> list[str]:
        """The body of the last loop, in which the stores have these values."""
        stored = dict(zip(self.nest.stores, values, strict=True))
        here = self.by_depth.get(len(self.nest.loops), [])
        if self.interiors:
            needed = set(walk([*values, *[op for store in stored for op in lookups_in(store.address)]]))
            here = [op for op in here if op in needed]
        lines = [line for op in here for line in self.definition(op, count)]
        return lines + [line for store in stored for line in self.assignment(store, stored, count)]

    def steps(self, loop: Symbol, step: int, body: list[str], unrolled: Size = 0) -> list[str]:
        """The whole steps of a loop: in runs, if it is the one that is cut."""
        index, end = loop.name, f"{loop.name}_end"
        pragma = [f"#pragma GCC unroll {unrolled}"] if unrolled else []
        if loop != self.cut:
            return pragma + block(f"for (; {index} + {step} <= {end}; {index} += {step})", body)
        run = self.run * step
        carries = [line for store in self.carried for line in self.carry(store)]
        lines = [
            f"const i64 stop = min({end}, {index} + {run});",
            f"uncarried += stop - {index} + {step - 1};",
            *pragma,
            *block(f"for (; {index} + {step} <= stop; {index} += {step})", body),
            *block(f"if (uncarried >= {run})", [*carries, "uncarried = 0;"]),
        ]
        return ["do {", *indented(lines), f"}} while ({index} + {step} <= {end});"]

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
        if not (store.reduction or store.accumulates) and self.is_vector(stored[store]):
            value = scalars.to_be_stored(stored[store], self.as_vector)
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
        return [self.rotation(store, update)]

    def rotation(self, store: Store, last: str) -> str:
        """Gives the next accumulator its turn."""
        names = self.accumulators(store)
        turn = " ".join(f"{name} = {following};" for name, following in zip(names, [*names[1:], "next"], strict=True))
        return f"{{ auto next = {last}; {turn} }}"

    def is_light_reduction(self) -> bool:
        """Whether it is so large, and does so little with an element, that the loop's own instructions count."""
        rows = expr.hint(extent(self.kernel.kernel.row)) if self.kernel.kernel.row else 1
        is_large = rows * expr.hint(points(self.nest.loops)) >= MIN_JAMMED_POINTS
        return bool(self.reductions) and is_large and len(self.ops) <= MAX_JAMMED_OPS

    def turns_at_once(self) -> int:
        """How far to unroll a reduction along its lanes, or 0. A whole round of the accumulators needs no moves."""
        if self.vector in self.nest.parallel or not self.is_light_reduction():
            return 0
        return len(self.accumulators(next(iter(self.reductions))))

    def jammed_vectors(self) -> int:
        """How many vectors of columns to reduce at once, or 0. One alone would use a part of each cache line."""
        nest, loop = self.nest, self.vector
        if not loop or loop not in nest.parallel or self.cut or not 0 < len(self.reductions) == len(nest.stores) <= 2:
            return 0
        count = len(self.accumulators(nest.stores[0]))
        reads = [address for buffer, address in nest.loads() if buffer not in self.kernel.written]
        walks_columns = any(stride_along(x, loop) == 1 and nest.loops[-1] in expr.symbols(x) for x in reads)
        is_wide = expr.hint(extent(loop)) >= count * self.lanes
        return count if walks_columns and is_wide and self.is_light_reduction() else 0

    def jammed(self, count: int) -> list[str]:
        """Unroll and jam: the vector loop's body for so many vectors, each of which has one of the accumulators."""
        assert self.vector
        index, lanes, depth = self.vector.name, str(self.lanes), len(self.nest.parallel)

        def for_each(lines: list[str]) -> list[str]:
            header = f"for (i64 start = {index}, part = 0; part < {count}; ++part)"
            return [f"#pragma GCC unroll {count}", *block(header, [f"i64 {index} = start + part * {lanes};", *lines])]

        outer = [op for at in range(depth, len(self.nest.loops)) for op in self.by_depth.get(at, ())]
        definitions = [line for op in outer for line in self.definition(op, lanes)]
        lines = for_each(definitions + self.body(len(self.nest.loops), lanes))
        for loop in reversed(self.nest.loops[depth:]):
            lines = block(self.kernel.loop_header(loop, self.marks_extent(loop)), lines)
        totals = {store: self.accumulators(store)[0] for store in self.reductions}
        ends = [line for x, total in totals.items() for line in (self.write(x, total, lanes), self.rotation(x, total))]
        return [*[line for store in self.reductions for line in self.start(store)], *lines, *for_each(ends)]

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
