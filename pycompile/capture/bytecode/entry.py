"""Where a frame is entered. It stands apart so that a warm start without breaks need not import the decoder."""

from __future__ import annotations

from pycompile.records import Record


class Entry(Record):
    """Where tracing starts. Its values are the arguments or, after a break, those in the slots and on the stack."""

    index: int = 0
    present: tuple[bool, ...] | None = None
