"""The index of a loop whose body is traced once for all its trips."""

from __future__ import annotations

from collections.abc import Callable

from pycompile.errors import Unsupported
from pycompile.symbolic.expr import Size, Symbol, bounds, hint, split, substitute, symbols


class LastTripDiffers(Unsupported):
    """A decision would be the same for all trips but the last."""


class Varying(Symbol):
    """A number that differs between trips. No guard can hold it, so a decision must be the same for all."""

    __slots__ = ()


class TripSymbol(Varying):
    """A loop's index, which takes each value from `first` to `last`."""

    __slots__ = ("first", "last")

    def __init__(self, name: str, first: int, last: Size) -> None:
        super().__init__(name, low=first, high=bounds(last)[1], hint=first)
        self.first = first
        self.last = last
        self.key += f"..{getattr(last, 'key', last)}"  # or a cached expression could bring in another loop's end
        self.symbols = frozenset([self])

    def __reduce__(self) -> tuple[object, ...]:
        return TripSymbol, (self.name, self.first, self.last)


def trip_in(size: Size) -> Varying | None:
    return min((symbol for symbol in symbols(size) if isinstance(symbol, Varying)), default=None)


def slope_along(size: Size, trip: TripSymbol) -> Size | None:
    """How much the size grows with each trip, if that is always the same."""
    parts = split(size, lambda atom: trip in atom.symbols)
    return parts.get((trip,), 0) if parts.keys() <= {(), (trip,)} else None


def holds_in_all_trips(size: Size, relation: str, trip: Varying, is_nonnegative: Callable[[Size], bool]) -> bool:
    """Decides `size <relation> 0`. A linear size has the same sign in all trips if it has in the first and the last."""
    cause = "a decision differs between the trips of a loop"
    if not isinstance(trip, TripSymbol) or slope_along(size, trip) is None:
        raise Unsupported(cause)

    def answer_up_to(last: Size, is_nonnegative: Callable[[Size], bool]) -> bool | None:
        ends = [substitute(size, {trip: end}) for end in (trip.first, last)]
        if relation == ">=":
            return is_nonnegative(ends[0]) if is_nonnegative(ends[0]) == is_nonnegative(ends[1]) else None
        is_nonzero = any(all(is_nonnegative(sign * end - 1) for end in ends) for sign in (1, -1))
        return relation == "!=" if is_nonzero else None

    if (answer := answer_up_to(trip.last, is_nonnegative)) is not None:
        return answer
    raise (Unsupported if answer_up_to(trip.last - 1, lambda x: hint(x) >= 0) is None else LastTripDiffers)(cause)
