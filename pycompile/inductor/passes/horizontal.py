"""Horizontal fusion: small kernels that have the same code and do not depend on each other share one launch."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Sequence

from pycompile.inductor.ir.buffers import Buffer
from pycompile.inductor.passes.memory import byte_count
from pycompile.records import NamedTuple

# Of all that one launch reads and writes. Beyond this a launch costs little, and moving kernels holds on to memory.
MAX_BYTES = 64 << 20


class Form(NamedTuple):
    """Kernels with equal forms can run side by side."""

    code: Hashable
    most: int  # in one launch


class Member(NamedTuple):
    """What the pass knows of a step."""

    form: Form | None
    reads: Sequence[Buffer]
    writes: Sequence[Buffer]
    is_barrier: bool


@dataclasses.dataclass(eq=False, repr=False)
class _Launch:
    """Kernels that will be launched as one."""

    position: int
    members: list[int] = dataclasses.field(default_factory=list)
    byte_count: int = 0
    needed_later: bool = False


def side_by_side(steps: Sequence[Member]) -> list[list[int]]:
    """The positions of the steps that each launch runs, in an order in which the launches can run.

    A step moves up to an earlier launch that all its operands precede, or else that launch moves down to the step.
    """
    launches: list[_Launch] = []
    growing: dict[Form, _Launch] = {}
    writers: dict[Buffer, set[_Launch]] = defaultdict(set)
    readers: dict[Buffer, set[_Launch]] = defaultdict(set)
    for position, step in enumerate(steps):
        if step.is_barrier:
            growing.clear()
        # Nests that write one buffer write different parts of it, in any order.
        awaited = step.reads if step.form else (*step.reads, *step.writes)
        before = {launch for buffer in awaited for launch in writers[buffer]}
        before.update(*[readers.pop(buffer, ()) for buffer in step.writes])
        for launch in before:
            launch.needed_later = True
        size = sum(map(byte_count, {*step.reads, *step.writes})) if step.form else 0
        form = step.form if 2 * size <= MAX_BYTES else None

        home = growing.get(form) if form else None
        has_room = form and home and len(home.members) < form.most and home.byte_count + size <= MAX_BYTES
        must_move = home is not None and any(launch.position >= home.position for launch in before)
        if home is None or not has_room or (must_move and home.needed_later):
            home = _Launch(position)
            launches.append(home)
        elif must_move:
            home.position = position
        home.members.append(position)
        home.byte_count += size

        if form:
            growing[form] = home
        for buffer in step.reads:
            readers[buffer].add(home)
        for buffer in step.writes:
            writers[buffer].add(home)
    return [launch.members for launch in sorted(launches, key=lambda launch: launch.position)]
