"""Groups loop nests with those whose results they read, or that read the same. A target says what may join."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence

import torch

from pycompile.inductor.ir.buffers import Buffer, BufferKind
from pycompile.inductor.ir.lazy import Program
from pycompile.inductor.ir.loops import Call, GridLaunch, Kernel, Nest, Replica, Step, Template, points
from pycompile.inductor.passes.horizontal import Form, Member, side_by_side
from pycompile.inductor.passes.memory import byte_count
from pycompile.records import NamedTuple
from pycompile.symbolic.expr import Size, hint

MAX_NESTS = 24
SMALL_NEST = 1 << 16  # points. It may join the last to use a producer of its own, as two totals of partial sums do.

ReductionShapes = Container[tuple[Size, Size]]  # of a program's reductions: how many results, and terms of each


@dataclasses.dataclass(eq=False, repr=False)
class Group:
    """Nests that will become one kernel, or a step and the nests that will become its epilogue."""

    position: int
    schedule: Schedule | None  # None for a step that is already complete, such as a call
    whole: Step | None = None  # a step that was not a nest
    nests: list[Nest] = dataclasses.field(default_factory=list)
    arrangement: object = None  # the schedule's own notes
    needed_later: bool = False
    last_consumer: Group | None = None
    private: set[Buffer] = dataclasses.field(default_factory=set)  # what nothing outside it uses, once it is complete

    def steps(self) -> list[Nest | Step]:
        return [*self.nests, self.whole] if self.whole else [*self.nests]


class Schedule(NamedTuple):
    """A target's rules for fusion."""

    normalised: Callable[[Nest, ReductionShapes], Sequence[Nest]]
    # The nest in the form in which it joins the group, or None if that is illegal or does not pay.
    join: Callable[[Group, Nest], Nest | None]
    # The step that runs complete groups. There are several only if their forms are equal.
    finish: Callable[[Sequence[Group]], Step]
    form: Callable[[Group], Form | None] = lambda group: None
    # Whether a nest should join the kernel that computes another operand of its consumer.
    seeks_partner: Callable[[Nest], bool] = lambda nest: False
    # Whether two scatters that follow each other, and share no buffer that either writes, can be one kernel.
    scatters_together: Callable[[Kernel, Kernel], bool] = lambda first, second: False


def fuse(program: Program, schedule_for: Callable[[torch.device], Schedule]) -> list[Step]:
    groups: list[Group] = []
    writers: dict[Buffer, list[Group]] = {}
    last_reader: dict[Buffer, Group] = {}  # of most of each buffer
    readers: dict[Buffer, set[Group]] = {}
    barrier = -1  # nothing may run before a call that reveals or checks a size that it could depend on
    steps = list(_normalised_steps(program, schedule_for))
    for position, (step, schedule) in enumerate(steps):
        reads, writes = step.reads(), step.writes()
        producers = {
            group: None
            for buffer in (*reads, *(() if isinstance(step, Nest) else writes))
            for group in writers.get(buffer, ())
        }
        home = None
        if isinstance(step, Nest):
            large = [buffer for buffer in reads if hint(buffer.meta.numel) * 2 >= hint(points(step.loops))]
            siblings = [last_reader[b] for b in large if b in last_reader] + writers.get(writes[0], [])
            if hint(points(step.loops)) <= SMALL_NEST:
                siblings += [producer.last_consumer for producer in producers if producer.last_consumer]
            if schedule and schedule.seeks_partner(step):
                following = [x.reads() for x, _ in steps[position + 1 : position + MAX_NESTS] if isinstance(x, Nest)]
                partners = next((operands for operands in following if writes[0] in operands), [])
                siblings += [group for buffer in partners for group in writers.get(buffer, ())]
            candidates = [g for g in {*producers, *siblings} if g.position > barrier and g.schedule is schedule]
            saved: Counter[Group] = Counter()  # the bytes that the nest would not read again in each
            for buffer in large:
                holders = [g for g in candidates if g in readers.get(buffer, ()) or g in writers.get(buffer, ())]
                saved.update(dict.fromkeys(holders, byte_count(buffer)))
            candidates.sort(key=lambda group: (not isinstance(group.whole, Template), -saved[group], -group.position))
            home = next((group for group in candidates if _join(group, step, list(producers), position)), None)
        if home is None:
            home = (
                Group(position, schedule, None, [step]) if isinstance(step, Nest) else Group(position, schedule, step)
            )
            groups.append(home)
        if isinstance(step, Call) and step.concerns_sizes:
            barrier = position
        for group in producers:
            if group is not home:
                group.needed_later = True
                group.last_consumer = home
        for buffer in writes:
            for group in readers.get(buffer, ()) if buffer.kind is BufferKind.INPUT else ():
                group.needed_later = True  # it reads what a write in place replaces, and must not move past that
            writers.setdefault(buffer, []).append(home)
        for buffer in reads:
            if not isinstance(step, Nest) or hint(points(step.loops)) * 2 >= hint(buffer.meta.numel):
                last_reader[buffer] = home
            readers.setdefault(buffer, set()).add(home)

    groups.sort(key=lambda group: group.position)
    for group in groups:
        written = [buffer for step in group.steps() for buffer in step.writes()]
        group.private = {b for b in written if b.in_arena and {*writers[b], *readers.get(b, ())} == {group}}
    launches = side_by_side([_as_member(group) for group in groups])
    return [_finish([groups[at] for at in launch]) for launch in launches]


def _as_member(group: Group) -> Member:
    return Member(
        group.schedule.form(group) if group.schedule else None,
        reads=[buffer for step in group.steps() for buffer in step.reads() if buffer not in group.private],
        writes=[buffer for step in group.steps() for buffer in step.writes() if buffer not in group.private],
        is_barrier=isinstance(group.whole, Call) and group.whole.concerns_sizes,
    )


def _finish(groups: Sequence[Group]) -> Step:
    first = groups[0]
    if first.schedule:
        return first.schedule.finish(groups)
    assert first.whole is not None
    return first.whole


def _with_scatters_merged(
    steps: Sequence[Nest | Step], schedule_for: Callable[[torch.device], Schedule]
) -> list[Nest | Step]:
    """Such as the writes of a key and of a value to their caches."""
    merged: list[Nest | Step] = []
    for step in steps:
        if merged and isinstance(last := merged[-1], Kernel) and isinstance(step, Kernel):
            shared = {*last.reads(), *last.writes()} & {*step.reads(), *step.writes()}
            [device, *others] = {buffer.meta.device for buffer in (*last.writes(), *step.writes())}
            is_independent = not others and shared.isdisjoint((*last.writes(), *step.writes()))
            if is_independent and len(last.nests) < MAX_NESTS and schedule_for(device).scatters_together(last, step):
                merged[-1] = last._replace(nests=(*last.nests, *step.nests))
                continue
        merged.append(step)
    return merged


def _normalised_steps(
    program: Program, schedule_for: Callable[[torch.device], Schedule]
) -> Iterator[tuple[Nest | Step, Schedule | None]]:
    reductions = [step for step in program.steps if isinstance(step, Nest) and step.reduced]
    shapes = {(points(nest.parallel), points(nest.loops[-nest.reduced :])) for nest in reductions}
    for step in _with_scatters_merged(program.steps, schedule_for):
        schedule = None if isinstance(step, (Call, Replica, GridLaunch)) else schedule_for(step.writes()[0].meta.device)
        for part in schedule.normalised(step, shapes) if schedule and isinstance(step, Nest) else [step]:
            yield part, schedule


def _join(group: Group, nest: Nest, producers: Sequence[Group], position: int) -> bool:
    """Adds the nest to the group if it can, which may move a group that nothing has used yet to the nest's place."""
    must_move = any(producer.position > group.position for producer in producers)
    if not group.schedule or len(group.nests) >= MAX_NESTS or (must_move and group.needed_later):
        return False
    if (joined := group.schedule.join(group, nest)) is None:
        return False
    group.nests.append(joined)
    group.position = position if must_move else group.position
    return True
