"""The steps that bytecode is decoded into. They are the same for every Python version.

Each is a named tuple, so tell them apart by type: two steps of different types may compare as equal.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from pycompile.records import NamedTuple

# Steps that only move values. `frames.MOVES` runs them, for traced and for real values alike.


class Push(NamedTuple):
    """Pushes a constant."""

    value: object


class Pop(NamedTuple):
    """Drops the top of the stack."""


class Copy(NamedTuple):
    """Pushes the value at a depth, where the top is at depth 1."""

    depth: int


class Swap(NamedTuple):
    """Exchanges the top with the value at a depth."""

    depth: int


class Lift(NamedTuple):
    """Moves the value at a depth to the top."""

    depth: int


class Sink(NamedTuple):
    """Moves the top to below this many values."""

    depth: int


class DropNull(NamedTuple):
    """Removes the empty slots among the topmost values."""

    size: int


class FillNull(NamedTuple):
    """Replaces an empty slot on top with None."""


class Collect(NamedTuple):
    """Replaces the topmost values with a tuple or a list of them."""

    kind: type
    size: int


class BuildSlice(NamedTuple):
    """Replaces the topmost values with a slice."""

    size: int


class Spread(NamedTuple):
    """Replaces a tuple with its items, the first on top."""


class Negate(NamedTuple):
    """Negates the bool on top."""


class Store(NamedTuple):
    """Pops a value into a local variable."""

    slot: int


class Take(NamedTuple):
    """Pushes a local variable, bound or not, and unbinds it."""

    slot: int


class Jump(NamedTuple):
    """Goes on at the instruction with this index."""

    target: int


class JumpIf(NamedTuple):
    """Pops a bool, and jumps if it is `truth`."""

    truth: bool
    target: int


class LeaveIfExhausted(NamedTuple):
    """Drops a loop's iterator and jumps, if its next item is `EXHAUSTED`."""

    target: int


# Steps that call. A graph break can stop just before one, and make the call for real.


class Apply(NamedTuple):
    """Replaces the topmost values with the result of a function of them."""

    function: Callable[..., object]
    arity: int


class Call(NamedTuple):
    """Calls a value on the stack.

    The last arguments are passed under `names`; if that is None, the names are on top.
    """

    arity: int
    names: tuple[str, ...] | None


# Steps that need the trace. `loop.TRACED_STEPS` runs them.


class Load(NamedTuple):
    """Pushes a local variable."""

    slot: int


class MakeCell(NamedTuple):
    """Puts a local variable into a new cell."""

    slot: int


class LoadCell(NamedTuple):
    """Pushes a cell's contents."""

    slot: int


class StoreCell(NamedTuple):
    """Pops a value into a cell. `NULL` empties it."""

    slot: int


class LoadGlobal(NamedTuple):
    """Pushes a global or a builtin."""

    name: str


class PushGlobals(NamedTuple):
    """Pushes the frame's dict of globals."""


class MakeFunction(NamedTuple):
    """Replaces a code object with a function."""


class SetFunctionPart(NamedTuple):
    """Gives the function on top the value below it, as its "closure" or as an attribute."""

    part: str


class Return(NamedTuple):
    """Ends the frame with the value on top."""


class Yield(NamedTuple):
    """Suspends a generator with the value on top."""


class Send(NamedTuple):
    """Sends the top into the iterator below it, as `yield from` does, and jumps once that is exhausted."""

    target: int
    drops_receiver: bool


class EnterHandler(NamedTuple):
    """Makes the exception on top the one being handled, and keeps the one before beneath it."""


class LeaveHandler(NamedTuple):
    """Pops the exception that was being handled before, and makes it so again."""


class Reraise(NamedTuple):
    """Raises the exception on top."""


class RaiseCurrent(NamedTuple):
    """Raises the exception that is being handled, as a bare `raise` does."""


class ExitWithException(NamedTuple):
    """Calls the `__exit__` at a depth with the exception on top."""

    depth: int


class Unknown(NamedTuple):
    """Stands for an instruction that has no translation. Its frame must go on in CPython."""

    opname: str


Step: TypeAlias = (
    Push
    | Pop
    | Copy
    | Swap
    | Lift
    | Sink
    | DropNull
    | FillNull
    | Collect
    | BuildSlice
    | Spread
    | Negate
    | Store
    | Take
    | Jump
    | JumpIf
    | LeaveIfExhausted
    | Apply
    | Call
    | Load
    | MakeCell
    | LoadCell
    | StoreCell
    | LoadGlobal
    | PushGlobals
    | MakeFunction
    | SetFunctionPart
    | Return
    | Yield
    | Send
    | EnterHandler
    | LeaveHandler
    | Reraise
    | RaiseCurrent
    | ExitWithException
    | Unknown
)
