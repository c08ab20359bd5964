"""Integer algebra with ranges, used for tensor sizes and for loop indices.

A `Size` is a plain `int` or an `Expr`: a polynomial over atoms, kept in one canonical form so that `==` is structural.
Division and remainder round as Python's do.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeAlias, Union

from pycompile.errors import Unsupported

Size: TypeAlias = Union[int, "Expr"]
Monomial: TypeAlias = tuple["Atom", ...]
Bounds: TypeAlias = tuple[float, float]


class Atom:
    """A factor that the polynomial does not look into. Equal keys mean equal atoms."""

    __slots__ = ("bounds", "key", "limit", "symbols", "weight")

    def __init__(self, key: str, symbols: frozenset[Symbol], bounds: Bounds, limit: Size | None = None) -> None:
        self.key = key
        self.symbols = symbols
        self.bounds = bounds
        self.limit = limit  # an exclusive upper bound, which unlike `bounds` may be symbolic
        self.weight = 0  # how many atoms that are no symbols it takes to write this one out

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    @property
    def expr(self) -> Expr:
        return _expr_of(self)

    def substitute(self, values: Mapping[Symbol, Size]) -> Size:
        raise NotImplementedError


class Symbol(Atom):
    """A size with an example value (`hint`), or a loop index that runs up to `limit`."""

    __slots__ = ("hint", "name")

    def __init__(
        self, name: str, *, low: float = 0, high: float = math.inf, limit: Size | None = None, hint: int = 0
    ) -> None:
        high = high if limit is None else bounds(limit)[1] - 1
        self.name = name
        self.hint = hint
        top = f":{high}" if limit is None else f"<{_key(limit)}"
        key = f"{name}[{low}{top}={hint}]"
        super().__init__(key, frozenset(), (low, high), limit)
        self.symbols = frozenset([self])

    def __reduce__(self) -> tuple[object, ...]:
        low, high = self.bounds
        return functools.partial(type(self), low=low, high=high, limit=self.limit, hint=self.hint), (self.name,)

    def __repr__(self) -> str:
        return self.name

    def substitute(self, values: Mapping[Symbol, Size]) -> Size:
        return self.expr if (value := values.get(self)) is None else value


class DataSymbol(Symbol):
    """A size or number that is known only once part of the graph has run. Its hint is a mere guess."""

    __slots__ = ()


class Apply(Atom):
    """`floordiv`, `mod`, `min` or `max` of two sizes."""

    __slots__ = ("function", "left", "right")

    def __init__(self, function: str, left: Size, right: Size, span: Bounds, limit: Size | None = None) -> None:
        super().__init__(f"{function}({_key(left)},{_key(right)})", symbols(left) | symbols(right), span, limit)
        self.function = function
        self.left = left
        self.right = right
        self.weight = 1 + sum(weight(side, of_indices=is_index(self)) for side in (left, right))

    def __reduce__(self) -> tuple[object, ...]:
        return Apply, (self.function, self.left, self.right, self.bounds, self.limit)

    def __repr__(self) -> str:
        infix = {"floordiv": "//", "mod": "%"}.get(self.function)
        if infix is None:
            return f"{self.function}({self.left}, {self.right})"
        left, right = (f"({side})" if " " in str(side) else side for side in (self.left, self.right))
        return f"({left} {infix} {right})"

    def substitute(self, values: Mapping[Symbol, Size]) -> Size:
        return FUNCTIONS[self.function](substitute(self.left, values), substitute(self.right, values))


class Expr:
    """A polynomial over atoms, with integer coefficients, that is not a constant."""

    __slots__ = ("key", "symbols", "terms")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items(), key=_by_keys)) if len(terms) > 1 else dict(terms)
        self.symbols: frozenset[Symbol] = frozenset()
        parts = []
        for atoms, c in self.terms.items():
            part = str(c)
            for atom in atoms:
                part += "*" + atom.key
                self.symbols |= atom.symbols
            parts.append(part)
        self.key = "+".join(parts)

    def __reduce__(self) -> tuple[object, ...]:
        return Expr, (self.terms,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return render(self, repr)

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else total([self, other])

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            return self if other == 1 else _scaled(self, other)
        return _multiplied(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return mod(self, other)

    def __rmod__(self, other: Size) -> Size:
        return mod(other, self)


def _by_keys(term: tuple[Monomial, int]) -> list[str]:
    return [atom.key for atom in term[0]]


@functools.lru_cache(maxsize=1024)
def _expr_of(atom: Atom) -> Expr:
    return Expr({(atom,): 1})


@functools.lru_cache(maxsize=4096)
def _scaled(size: Expr, factor: int) -> Size:
    return _build({atoms: c * factor for atoms, c in size.terms.items()})


@functools.lru_cache(maxsize=4096)
def _multiplied(a: Expr, b: Expr) -> Size:
    result: dict[Monomial, int] = {}
    for atoms, c in a.terms.items():
        for more, d in b.terms.items():
            joined = tuple(sorted(atoms + more))
            result[joined] = result.get(joined, 0) + c * d
    return _build(result)


def _key(size: Size | None) -> str:
    return size.key if isinstance(size, Expr) else str(size)


def _build(parts: Mapping[Monomial, int]) -> Size:
    kept = {atoms: c for atoms, c in parts.items() if c}
    return Expr(kept) if any(kept) else kept.get((), 0)


def terms(size: Size) -> Mapping[Monomial, int]:
    if isinstance(size, Expr):
        return size.terms
    return {(): size} if size else {}


def symbols(size: Size) -> frozenset[Symbol]:
    return size.symbols if isinstance(size, Expr) else frozenset()


def as_atom(size: Size) -> Atom | None:
    if isinstance(size, Expr) and len(size.terms) == 1:
        [(atoms, c)] = size.terms.items()
        return atoms[0] if c == 1 and len(atoms) == 1 else None
    return None


def atoms_in(size: Size) -> Iterator[Atom]:
    """Every atom, nested ones included."""
    for atoms in terms(size):
        for atom in atoms:
            yield atom
            if isinstance(atom, Apply):
                yield from atoms_in(atom.left)
                yield from atoms_in(atom.right)


def weight(size: Size, of_indices: bool) -> int:
    """The work of walking either the atoms that vary inside a loop, or the others.

    An operand is written out at each use, so a chain of steps that each use theirs twice doubles it each time.
    """
    return sum(atom.weight for atoms in terms(size) for atom in atoms if atom.weight and is_index(atom) == of_indices)


def total(sizes: Iterable[Size]) -> Size:
    constant = 0
    others = []
    for size in sizes:
        if isinstance(size, Expr):
            others.append(size)
        else:
            constant += size
    return _sum(constant, *others) if others else constant


@functools.lru_cache(maxsize=4096)  # loops over equal shapes have equal indices, so the same sums come up again
def _sum(constant: int, *others: Expr) -> Size:
    result: dict[Monomial, int] = {(): constant}
    for size in others:
        for atoms, c in size.terms.items():
            result[atoms] = result.get(atoms, 0) + c
    return _build(result)


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def checked_constant(value: int) -> int:
    """A constant for generated code, which computes in 64 bits."""
    if not -(2**63) <= value < 2**63:
        raise Unsupported("a size or an index is computed with a number that does not fit in 64 bits")
    return value


def as_code(size: Size, show: Callable[[Atom], str], number: Callable[[int], str] = str) -> str:
    """The size as an expression in a kernel. `show` prints the atoms, and `number` the coefficients."""
    for c in terms(size).values():
        checked_constant(abs(c))
    return render(size, show, number)


def render(size: Size, show: Callable[[Atom], str], number: Callable[[int], str] = str) -> str:
    parts = []
    for atoms, c in sorted(terms(size).items(), key=lambda term: not term[0]):
        factors = [show(atom) for atom in atoms]
        parts.append(" * ".join(factors if c == 1 and atoms else [number(c), *factors]))
    return " + ".join(parts).replace("+ -1 * ", "- ").replace("+ -", "- ") or "0"


def map_atoms(size: Size, replace: Callable[[Atom], Size]) -> Size:
    parts = []
    for atoms, c in terms(size).items():
        part: Size = 1
        for atom in atoms:
            part = replace(atom) if type(part) is int and part == 1 else part * replace(atom)
        parts.append(part if c == 1 else part * c)
    return parts[0] if len(parts) == 1 else total(parts)


def substitute(size: Size, values: Mapping[Symbol, Size]) -> Size:
    if isinstance(size, int) or not values or values.keys().isdisjoint(size.symbols):  # which walks only the symbols
        return size
    known = values.keys()
    return map_atoms(size, lambda atom: atom.expr if known.isdisjoint(atom.symbols) else atom.substitute(values))


def evaluate(size: Size, values: Mapping[Symbol, int]) -> int:
    result = substitute(size, values)
    assert isinstance(result, int), f"{size} has unbound symbols"
    return result


def hint(size: Size) -> int:
    """The value on the example inputs. It may steer a choice for speed, never one for correctness."""
    return size if isinstance(size, int) else _hint_of(size)


@functools.lru_cache(maxsize=4096)
def _hint_of(size: Expr) -> int:
    return evaluate(size, {symbol: symbol.hint for symbol in size.symbols})


def split(size: Size, wanted: Callable[[Atom], bool]) -> dict[Monomial, Size]:
    """Groups terms by their wanted atoms, and gives each group's coefficient."""
    groups: dict[Monomial, dict[Monomial, int]] = {}
    for atoms, c in terms(size).items():
        chosen = tuple(atom for atom in atoms if wanted(atom))
        groups.setdefault(chosen, {})[tuple(atom for atom in atoms if atom not in chosen)] = c
    return {chosen: _build(rest) for chosen, rest in groups.items()}


def bounds(size: Size) -> Bounds:
    """The least and the greatest possible value. Each is an exact integer, or infinite."""
    if not isinstance(size, Expr):
        return size, size
    low: float = 0
    high: float = 0
    for atoms, c in size.terms.items():
        span: Bounds = (c, c)
        for atom in atoms:
            corners = [a * b if a and b else 0 for a in span for b in atom.bounds]
            span = (min(corners), max(corners))
        low = low + span[0]
        high = high + span[1]
    return low, high


def fits(size: Size, bits: int = 64) -> bool:
    """Whether the ranges prove that signed integers of this width hold every step of computing the size."""
    most: float = 0
    for atoms, c in terms(size).items():
        for atom in atoms:
            if isinstance(atom, Apply) and not (fits(atom.left, bits) and fits(atom.right, bits)):
                return False
        factors = [abs(c), *[max(-atom.bounds[0], atom.bounds[1], 1) for atom in atoms]]
        if max(factors) >= 2 ** (bits - 1):
            return False
        most += math.prod(factors)
    return most < 2 ** (bits - 1)


def magnitude(size: Size) -> Size:
    """A bound on the absolute value that holds in every iteration of the loops, in terms of sizes alone."""

    def of_atom(atom: Atom) -> Size:
        if not is_index(atom):
            return maximum(atom.expr, -atom.expr)
        if not isinstance(atom, Apply):
            return magnitude(atom.limit or 0)
        left, right = magnitude(atom.left), magnitude(atom.right)
        if atom.function == "floordiv":
            return left // right + 1 if isinstance(atom.right, int) else left
        return right if atom.function == "mod" else maximum(left, right)

    return total(product(map(of_atom, atoms)) * abs(c) for atoms, c in terms(size).items())


@functools.lru_cache(maxsize=4096)
def known_le(a: Size, b: Size) -> bool:
    """Whether `a <= b` follows from the ranges alone."""
    gap = b - a
    if isinstance(gap, int):
        return gap >= 0
    if bounds(gap)[0] >= 0:
        return True
    for atom in sorted({atom for atoms in gap.terms for atom in atoms}, key=lambda atom: atom.limit is None):
        parts = split(gap, atom.__eq__)
        slope = parts.get((atom,))
        if slope is None or not parts.keys() <= {(), (atom,)}:
            continue
        if atom.limit is not None and bounds(slope)[1] <= 0:
            return known_le(0, parts.get((), 0) + slope * (atom.limit - 1))
        if atom.bounds[0] > -math.inf and known_le(0, slope):
            return known_le(0, parts.get((), 0) + slope * int(atom.bounds[0]))
    return False


def exact_quotient(a: Size, b: Size) -> Size | None:
    """`a / b` if `b` divides `a` as a polynomial."""
    if b == 0:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    lead_atoms, lead = _leading(b)
    quotient: Size = 0
    while a != 0:
        atoms, c = _leading(a)
        rest = list(atoms)
        for atom in lead_atoms:
            if atom not in rest:
                return None
            rest.remove(atom)
        if c % lead:
            return None
        step = _build({tuple(rest): c // lead})
        quotient = quotient + step
        a = a - step * b
    return quotient


def _leading(size: Size) -> tuple[Monomial, int]:
    return max(terms(size).items(), key=lambda term: (len(term[0]), term[0]))


def gcd(a: Size, b: Size) -> Size:
    """A common divisor: the greatest, for integers and for products of symbols."""
    if isinstance(a, int) and isinstance(b, int):
        return math.gcd(a, b)
    if exact_quotient(a, b) is not None:
        return b
    if exact_quotient(b, a) is not None:
        return a
    everything = [*terms(a).items(), *terms(b).items()]
    shared = set.intersection(*[set(atoms) for atoms, _ in everything])
    return _build({tuple(sorted(shared)): math.gcd(*[c for _, c in everything])})


def is_index(atom: Atom) -> bool:
    """Whether the atom varies inside a loop, rather than being a size."""
    return not atom.symbols or any(symbol.limit is not None for symbol in atom.symbols)


def _divide(a: Size, b: Size) -> tuple[Size, Size]:
    """`q` and `r` with `a == q * b + r`, where `q` takes the terms that `b` divides."""
    quotient: Size = 0
    for atoms, coefficient in split(a, is_index).items():
        if (whole := exact_quotient(coefficient, b)) is None:
            whole = total(exact_quotient(_build({m: c}), b) or 0 for m, c in terms(coefficient).items())
        quotient += _build({atoms: 1}) * whole
    rest = a - quotient * b
    if isinstance(b, int) and (carry := terms(rest).get((), 0) // b):
        quotient = quotient + carry
        rest = rest - carry * b
    return quotient, rest


def _within(size: Size, limit: Size) -> bool:
    return known_le(0, size) and known_le(size + 1, limit)


def _factor_out(a: Size, b: Size) -> tuple[Size, Size, Size] | None:
    """A divisor `g` of `b`, with `a == q * g + r` and `0 <= r < g`."""
    for coefficient in split(a, is_index).values():
        common = gcd(coefficient, b)
        if common not in (1, b) and bounds(common)[0] > 0:
            quotient, rest = _divide(a, common)
            if _within(rest, common):
                return common, quotient, rest
    return None


@functools.lru_cache(maxsize=4096)
def floordiv(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if (whole := exact_quotient(a, b)) is not None:
        return whole
    if bounds(b)[0] < 0:
        return Apply("floordiv", a, b, (-math.inf, math.inf)).expr
    quotient, rest = _divide(a, b)
    if _within(rest, b):
        return quotient
    if factored := _factor_out(rest, b):
        return quotient + floordiv(factored[1], b // factored[0])
    inner = as_atom(rest)
    if isinstance(inner, Apply) and inner.function == "floordiv" and bounds(inner.right)[0] >= 0:
        return quotient + floordiv(inner.left, inner.right * b)
    (low, high), (small, large) = bounds(rest), bounds(b)
    small = max(small, 1)
    if low >= 0:
        low = 0 if large == math.inf else low // max(large, 1)
    elif low > -math.inf:
        low //= small
    limit = exact_quotient(inner.limit, b) if inner and inner.limit is not None else None
    return quotient + Apply("floordiv", rest, b, (low, high if high == math.inf else max(high, 0) // small), limit).expr


@functools.lru_cache(maxsize=4096)
def mod(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return a % b
    if bounds(b)[0] < 0:
        return Apply("mod", a, b, (-math.inf, math.inf)).expr
    rest = _divide(a, b)[1]
    if rest == 0 or _within(rest, b):
        return rest
    if factored := _factor_out(rest, b):
        common, quotient, low_part = factored
        return mod(quotient, b // common) * common + low_part
    inner = as_atom(rest)
    if isinstance(inner, Apply) and inner.function == "mod" and exact_quotient(inner.right, b) is not None:
        return mod(inner.left, b)
    return Apply("mod", rest, b, (0, bounds(b)[1] - 1), b).expr


def minimum(a: Size, b: Size) -> Size:
    if known_le(a, b):
        return a
    if known_le(b, a):
        return b
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    return Apply("min", a, b, (min(a_low, b_low), min(a_high, b_high)), b + 1).expr


def maximum(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int):
        return max(b, a)
    if known_le(a, b):
        return b
    if known_le(b, a):
        return a
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    return Apply("max", a, b, (max(a_low, b_low), max(a_high, b_high))).expr


def ceildiv(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


@functools.lru_cache(maxsize=4096)
def recombine(size: Size) -> Size:
    """Undoes the splitting of an index into digits, where the digits are summed up again."""

    def by_division(atom: Atom) -> Size:
        if isinstance(atom, Apply) and atom.function == "mod":
            return atom.left - atom.right * (atom.left // atom.right)
        return atom.expr

    def divisions(candidate: Size) -> int:
        return sum(isinstance(atom, Apply) for atom in atoms_in(candidate))

    return min(size, map_atoms(size, by_division), key=divisions) if divisions(size) > 1 else size


FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {"floordiv": floordiv, "mod": mod, "min": minimum, "max": maximum}
