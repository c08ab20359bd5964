"""Scalar expressions: the bodies of loops."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import ClassVar

import torch

from pycompile.inductor.ir.buffers import Buffer
from pycompile.prims.core import Prim
from pycompile.records import NamedTuple
from pycompile.symbolic import expr
from pycompile.symbolic.expr import Atom, Expr, Size, Symbol

UpdateOp = Callable[["Op"], "Op"]
UpdateSize = Callable[[Size], Size]

_interned: weakref.WeakValueDictionary[Hashable, Op] = weakref.WeakValueDictionary()
_serials = itertools.count()


class _Interned(type):
    """Hash-consing: constructing an expression that already exists gives that very object."""

    def __call__(cls, *fields: Hashable) -> Op:
        key = (cls, repr(fields) if cls is Constant else fields)  # 0.0 equals -0.0, and NaN nothing
        op = _interned.get(key)
        if op is None:
            op = _interned[key] = super().__call__(*fields)
        return op


@dataclasses.dataclass(eq=False, repr=False)
class Op(metaclass=_Interned):
    """A scalar expression. Equal expressions are one object, so they hash by identity and are computed once."""

    label: ClassVar[str]
    dtype: torch.dtype

    def __post_init__(self) -> None:
        parts = [part for part in self.parts() if not isinstance(part, int)]
        self.serial = next(_serials)
        self.symbols: frozenset[Symbol] = frozenset().union(*[part.symbols for part in parts])
        # That of the heaviest index expression in it.
        self.weight: int = max([x.weight if isinstance(x, Op) else expr.weight(x, True) for x in parts], default=0)

    @property
    def name(self) -> str:
        """What a printed nest calls it."""
        return self.label

    @property
    def cost(self) -> int:
        """In simple vector instructions, without that of its operands."""
        return 1

    @property
    def may_fail(self) -> bool:
        """Whether it checks an index or a divisor."""
        return False

    def parts(self) -> Sequence[Op | Size]:
        """The expressions and sizes that it is made of."""
        return ()

    def updated(self, op: UpdateOp, size: UpdateSize) -> Op:
        """The same operation, with each of its parts passed through one of these functions."""
        return self

    def operands(self) -> Iterator[Op]:
        """The expressions that must be computed before it, also those inside its sizes."""
        for part in self.parts():
            if isinstance(part, Op):
                yield part
            elif isinstance(part, Expr):
                yield from lookups_in(part)


@dataclasses.dataclass(eq=False, repr=False)
class Constant(Op):
    """A number that the dtype holds exactly."""

    label = "constant"
    value: float


@dataclasses.dataclass(eq=False, repr=False)
class IndexValue(Op):
    """The value of an index expression, as an integer."""

    label = "index"
    size: Size

    def parts(self) -> Sequence[Op | Size]:
        return (self.size,)

    def updated(self, op: UpdateOp, size: UpdateSize) -> Op:
        return IndexValue(self.dtype, size(self.size))


@dataclasses.dataclass(eq=False, repr=False)
class Load(Op):
    """An element of a buffer."""

    label = "load"
    buffer: Buffer
    address: Size

    @staticmethod
    def of(buffer: Buffer, address: Size) -> Load:
        return Load(buffer.meta.dtype, buffer, address)

    def parts(self) -> Sequence[Op | Size]:
        return (self.address,)

    def updated(self, op: UpdateOp, size: UpdateSize) -> Op:
        return Load(self.dtype, self.buffer, size(self.address))


@dataclasses.dataclass(eq=False, repr=False)
class Elementwise(Op):
    """An elementwise primitive. `simplify.apply` makes one, unless it can fold it."""

    prim: Prim
    inputs: tuple[Op, ...]

    @property
    def name(self) -> str:
        return self.prim.name

    @property
    def cost(self) -> int:
        return self.prim.cost

    @property
    def may_fail(self) -> bool:
        return self.prim.may_fail(self.dtype)

    def parts(self) -> Sequence[Op | Size]:
        return self.inputs

    def updated(self, op: UpdateOp, size: UpdateSize) -> Op:
        return Elementwise(self.dtype, self.prim, tuple(map(op, self.inputs)))


@dataclasses.dataclass(eq=False, repr=False)
class FromBits(Op):
    """The float64 that has the bits of an integer, which is how a float that changes reaches a kernel."""

    label = "from_bits"
    bits: Op

    def parts(self) -> Sequence[Op | Size]:
        return (self.bits,)

    def updated(self, op: UpdateOp, size: UpdateSize) -> Op:
        return FromBits(self.dtype, op(self.bits))


class Tile(NamedTuple):
    """The part of a product that one program computes, the depth that it adds in each step, and how it runs."""

    height: int
    width: int
    depth: int  # 1 for a depthwise convolution, whose left operand varies along the columns too
    warps: int
    stages: int = 3
    registers: int | None = None
    band: int = 1  # the rows of tiles that programs walk together, column by column, to share them in the cache


@dataclasses.dataclass(eq=False, repr=False)
class Dot(Op):
    """The sum of `left * right` over a depth, which each side counts with an index of its own. Only Triton has it."""

    label = "dot"
    left: Op
    right: Op
    left_depth: Symbol
    right_depth: Symbol
    tile: Tile
    # A convolution also sums over the taps of its window. Where it is not inside its image, `left` is not read.
    tap: Symbol | None
    is_inside: Op | None

    def parts(self) -> Sequence[Op | Size]:
        return (self.left, self.right, self.is_inside) if self.is_inside else (self.left, self.right)

    def updated(self, op: UpdateOp, size: UpdateSize) -> Op:
        loop = self.left_depth, self.right_depth, self.tile, self.tap
        return Dot(self.dtype, op(self.left), op(self.right), *loop, self.is_inside and op(self.is_inside))


@dataclasses.dataclass(eq=False, repr=False)
class Running(Op):
    """A scan of `term` along the innermost loop, whose index is `position`, up to this step. Only C++ has it."""

    label = "running"
    scan: Prim
    term: Op
    position: Size

    def parts(self) -> Sequence[Op | Size]:
        return self.term, self.position

    def updated(self, op: UpdateOp, size: UpdateSize) -> Op:
        return Running(self.dtype, self.scan, op(self.term), size(self.position))


def inputs_of(op: Op, prim: Prim) -> tuple[Op, ...]:
    """The expression's operands if it applies that primitive, and otherwise none."""
    return op.inputs if isinstance(op, Elementwise) and op.prim is prim else ()


def position_of(op: Load | IndexValue) -> Size:
    """The index expression in it."""
    return op.address if isinstance(op, Load) else op.size


class Lookup(Atom):
    """An index that was read from a tensor, and is known to be below `limit`."""

    __slots__ = ("value",)
    limit: Size

    def __init__(self, value: Op, limit: Size) -> None:
        key = f"~{value.serial:020}<{limit.key if isinstance(limit, Expr) else limit}"
        super().__init__(key, value.symbols, (0, expr.bounds(limit)[1] - 1), limit)
        self.value, self.weight = value, 1 + value.weight

    def substitute(self, values: Mapping[Symbol, Size]) -> Size:
        return Lookup(substituted([self.value], values)[0], self.limit).expr


def lookups_in(size: Size) -> list[Op]:
    has_any = isinstance(size, Expr) and "~" in size.key  # which spares most sizes the walk
    return [atom.value for atom in expr.atoms_in(size) if isinstance(atom, Lookup)] if has_any else []


def walk(roots: Iterable[Op], skips: Callable[[Op], bool] | None = None) -> list[Op]:
    """Every expression once, operands first. One that it `skips` is left out, with what only that leads to."""
    order: dict[Op, None] = {}

    def visit(op: Op) -> None:
        if op not in order and not (skips and skips(op)):
            for operand in op.operands():
                visit(operand)
            order[op] = None

    for root in roots:
        visit(root)
    return list(order)


def loads_in(roots: Iterable[Op]) -> list[Load]:
    return [op for op in walk(roots) if isinstance(op, Load)]


def rewritten(roots: Sequence[Op], rule: Callable[[Op], Op | None]) -> list[Op]:
    """Replaces expressions from the leaves up. `rule` gives a replacement, or None to keep one."""
    new: dict[Op, Op] = {}

    def update_size(size: Size) -> Size:
        return expr.map_atoms(size, update_atom) if lookups_in(size) else size

    def update_atom(atom: Atom) -> Size:
        if isinstance(atom, expr.Apply):
            return expr.FUNCTIONS[atom.function](update_size(atom.left), update_size(atom.right))
        return Lookup(new[atom.value], atom.limit).expr if isinstance(atom, Lookup) else atom.expr

    for op in walk(roots):
        copy = op.updated(new.__getitem__, update_size)
        new[op] = rule(copy) or copy
    return [new[root] for root in roots]


def with_loads_replaced(roots: Sequence[Op], rule: Callable[[Buffer, Size], Op | None]) -> list[Op]:
    """Replaces loads. `rule` takes a buffer and an address, and gives a replacement, or None to keep the load."""
    return rewritten(roots, lambda op: rule(op.buffer, op.address) if isinstance(op, Load) else None)


def substituted(roots: Sequence[Op], values: Mapping[Symbol, Size]) -> list[Op]:
    """The expressions with these values for their symbols. One that several lookups lead to is visited once."""
    new: dict[Op, Op] = {}
    replaced = frozenset(values)  # two sets are compared by the hashes that they hold

    def update_op(op: Op) -> Op:
        if op.symbols.isdisjoint(replaced):
            return op
        if op not in new:
            new[op] = op.updated(update_op, recombined)
        return new[op]

    def recombined(size: Size) -> Size:
        return expr.recombine(update_size(size))

    def update_size(size: Size) -> Size:
        return size if expr.symbols(size).isdisjoint(replaced) else expr.map_atoms(size, update_atom)

    def update_atom(atom: Atom) -> Size:
        if atom.symbols.isdisjoint(replaced):
            return atom.expr
        if isinstance(atom, expr.Apply):
            return expr.FUNCTIONS[atom.function](update_size(atom.left), update_size(atom.right))
        return Lookup(update_op(atom.value), atom.limit).expr if isinstance(atom, Lookup) else atom.substitute(values)

    return [update_op(root) for root in roots]
