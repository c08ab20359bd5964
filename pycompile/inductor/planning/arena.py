"""Lays out temporaries in the arena, as arithmetic that holds for all sizes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from pycompile.inductor.ir.buffers import Buffer, BufferKind
from pycompile.inductor.ir.code import PrintedSteps
from pycompile.inductor.ir.loops import Kernel, Replica, Step, Template
from pycompile.inductor.passes.memory import Block, scratch_of, stack_blocks
from pycompile.inductor.planning.builder import PlanBuilder
from pycompile.runtime.plan.steps import THREAD_COUNT, Int, ReserveArena, SizeFunction

Offset = int  # a number of bytes, or if that is not known yet, the `Int` register that will hold it


def keep_arena_on_cpu(buffers: Iterable[Buffer]) -> None:
    """Gives the temporaries on other devices storage of their own."""
    for buffer in buffers:
        if buffer.kind is BufferKind.TEMPORARY and buffer.meta.device.type != "cpu":
            buffer.kind = BufferKind.FRESH


def reserve_arena(
    builder: PlanBuilder,
    steps: Sequence[Step],
    lifetimes: Mapping[Buffer, tuple[int, int]],
    printed: PrintedSteps,
) -> dict[Buffer, Int]:
    """Emits the step that checks out the arena, and gives the address of each buffer in it.

    The workspaces lie lowest, where each begins a huge page, so that the little of them in use touches few pages.
    Then come the temporaries, and the kernels' scratch. Only one kernel's scratch is live at a time.
    """
    lifetimes = {buffer: lifetime for buffer, lifetime in lifetimes.items() if buffer.in_arena}
    codes = [printed[step] for step in steps if isinstance(step, (Kernel, Template, Replica))]
    workspaces = list(dict.fromkeys(code.workspace for code in codes if code.workspace))
    if not lifetimes and not workspaces:
        return {}
    scratch = {buffer for step in steps for buffer in scratch_of(step)}
    blocks = [Block(x, x.padded_bytes, *lifetime) for x, lifetime in lifetimes.items() if x not in scratch]

    below, above = _Arena(builder), _Arena(builder)  # apart, so that the offsets above stay constants
    workspace_bytes = below.place_per_thread(workspaces, builder.size(0))
    floor = above.place_shared(blocks)
    top = above.highest([above.place_per_thread(scratch_of(step), floor) for step in steps])
    base = builder.new_integer()
    builder.emit(ReserveArena(base, builder.apply(SizeFunction.ADD, workspace_bytes, above.register(top))))
    return below.addresses(base) | above.addresses(builder.apply(SizeFunction.ADD, base, workspace_bytes))


class _Arena:
    """The offsets of the buffers that have been placed."""

    def __init__(self, builder: PlanBuilder) -> None:
        self.builder = builder
        self.starts: dict[Buffer, Int] = {}

    def addresses(self, base: Int) -> dict[Buffer, Int]:
        return {buffer: self.builder.apply(SizeFunction.ADD, base, start) for buffer, start in self.starts.items()}

    def place_shared(self, blocks: Sequence[Block]) -> Int:
        """Places buffers that all threads share, and gives the end of the highest."""
        ends: dict[Buffer, Offset] = {}
        for block, below in stack_blocks(blocks):
            start = self.highest([ends[other.key] for other in below])
            self.starts[block.key] = self.register(start)
            if not isinstance(start, Int) and isinstance(block.size, int):
                ends[block.key] = start + block.size
            else:
                ends[block.key] = self.builder.offset(self.register(start), block.size)
        return self.register(self.highest(list(ends.values())))

    def place_per_thread(self, buffers: Sequence[Buffer], top: Int) -> Int:
        """Stacks buffers of which each thread has its own, and gives the new top."""
        builder = self.builder
        for buffer in buffers:
            self.starts[buffer] = top
            size = builder.apply(SizeFunction.MUL, builder.size(buffer.padded_bytes), THREAD_COUNT)
            top = builder.apply(SizeFunction.ADD, top, size)
        return top

    def highest(self, offsets: Sequence[Offset]) -> Offset:
        if not any(isinstance(offset, Int) for offset in offsets):
            return max(offsets, default=0)
        registers = list(dict.fromkeys(map(self.register, offsets)))
        while len(registers) > 1:
            registers.append(self.builder.apply(SizeFunction.MAX, registers.pop(), registers.pop()))
        return registers[0]

    def register(self, offset: Offset) -> Int:
        return offset if isinstance(offset, Int) else self.builder.size(offset)
