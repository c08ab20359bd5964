"""Shares memory between buffers that are never live together: temporaries in one arena, and results in place."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence

from pycompile.inductor.ir import layout
from pycompile.inductor.ir.buffers import Buffer, BufferKind
from pycompile.inductor.ir.loops import Call, GridLaunch, Kernel, Replica, Step, Template
from pycompile.inductor.passes.failures import may_fail
from pycompile.records import NamedTuple
from pycompile.symbolic.expr import Size, hint, known_le

REUSE_THRESHOLD = 1 << 20  # bytes: for an input, since it takes a call to find out whether anything else holds it
LARGEST_WAVE = 4  # all its buffers are live together
SMALL_BYTES = 1 << 18  # of a dead buffer that is held for a later one

Lifetimes = Mapping[Buffer, tuple[int, int]]


class Block(NamedTuple):
    """A piece of the arena, and its lifetime."""

    key: Buffer
    size: Size
    first: int  # waves
    last: int


class Occupancy:
    """The addresses in use during each run of waves: a segment tree, so that a long-lived block costs no more."""

    def __init__(self, waves: int) -> None:
        self.leaves = 1 << waves.bit_length()
        # For each node, the sorted edges of disjoint address ranges: in use in all of its waves, and in any of them.
        self.throughout: dict[int, list[int]] = defaultdict(list)
        self.at_times: dict[int, list[int]] = defaultdict(list)

    def _nodes(self, block: Block) -> tuple[list[int], set[int]]:
        """The nodes that make up the block's lifetime, and the ancestors of its first and last wave."""
        left = self.leaves + block.first
        right = self.leaves + block.last
        parts = []
        ancestors = {leaf >> level for leaf in (left, right) for level in range(1, leaf.bit_length())}
        while left <= right:
            if left % 2 == 1:
                parts.append(left)
            if right % 2 == 0:
                parts.append(right)
            left, right = (left + 1) // 2, (right - 1) // 2
        return parts, ancestors

    def place(self, block: Block, size: int) -> int:
        """Takes the lowest range that is free for the block's whole lifetime, and gives its start."""
        parts, ancestors = self._nodes(block)
        start = 0
        in_use = [*[self.at_times[node] for node in parts], *[self.throughout[node] for node in ancestors]]
        for low, high in sorted(pair for edges in in_use for pair in zip(edges[::2], edges[1::2], strict=True)):
            if start + size <= low:
                break
            start = max(start, high)
        for edges in (*[self.throughout[node] for node in parts], *[self.at_times[n] for n in (*parts, *ancestors)]):
            _add_range(edges, start, start + size)
        return start


def _add_range(edges: list[int], start: int, end: int) -> None:
    """Merges a range into the sorted edges of disjoint ones. An address lies in a range if its rank is odd."""
    below = bisect.bisect_left(edges, start)
    above = bisect.bisect_right(edges, end)
    edges[below:above] = (start, end)[below % 2 : 2 - above % 2]


def stack_blocks(blocks: Sequence[Block]) -> list[tuple[Block, list[Block]]]:
    """Each block with the blocks that it rests on, lowest first.

    The packing is done for the example sizes. Only the order is kept, which makes it valid for all sizes.
    """
    waves = max((block.last + 1 for block in blocks), default=0)
    sizes = [max(hint(block.size), 1) for block in blocks]
    occupancy = Occupancy(waves)
    largest_first = sorted(range(len(blocks)), key=lambda number: -sizes[number])
    starts = {number: occupancy.place(blocks[number], sizes[number]) for number in largest_first}
    topmost: list[int | None] = [None] * waves
    stacked = []
    for number in sorted(starts, key=starts.__getitem__):
        block = blocks[number]
        below = dict.fromkeys(topmost[block.first : block.last + 1])
        stacked.append((block, [blocks[other] for other in below if other is not None]))
        topmost[block.first : block.last + 1] = [number] * (block.last + 1 - block.first)
    return stacked


def in_waves(steps: Sequence[Step]) -> list[list[Step]]:
    """Neighbours that need not wait for each other.

    A call or a Triton kernel is alone, and so is a kernel among those with scratch.
    """
    waves: list[list[Step]] = []
    read: set[Buffer] = set()
    written: set[Buffer] = set()
    for step in steps:
        is_free = written.isdisjoint((*step.reads(), *step.writes())) and read.isdisjoint(step.writes())
        members = (step, *waves[-1]) if waves and is_free and len(waves[-1]) < LARGEST_WAVE else ()
        has_loner = any(isinstance(x, (Call, GridLaunch)) for x in members)
        if not members or has_loner or sum(bool(scratch_of(x)) for x in members) > 1:
            waves.append([])
            read, written = set(), set()
        waves[-1].append(step)
        read.update(step.reads())
        written.update(step.writes())
    return waves


def scratch_of(step: Step) -> Sequence[Buffer]:
    return step.scratch if isinstance(step, (Kernel, Replica)) else ()


def lifetimes(waves: Sequence[Sequence[Step]]) -> dict[Buffer, tuple[int, int]]:
    """The first and the last wave that uses each buffer."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for position, wave in enumerate(waves):
        for buffer in (buffer for step in wave for buffer in (*step.reads(), *step.writes())):
            spans[buffer] = (spans.get(buffer, (position,))[0], position)
    return spans


def byte_count(buffer: Buffer) -> int:
    return hint(buffer.meta.numel) * buffer.meta.dtype.itemsize


def _is_dense(buffer: Buffer) -> bool:
    return layout.is_dense(buffer.meta.shape, buffer.meta.strides)


def find_donors(waves: Sequence[Sequence[Step]], kept: set[Buffer], owns_inputs: bool) -> dict[Buffer, Buffer]:
    """For buffers with storage of their own, the dying or dead one whose memory each takes over. None of `kept`."""
    spans = lifetimes(waves)
    donors = {}
    made = {buffer for wave in waves for step in wave for buffer in step.writes()}

    def is_reusable(buffer: Buffer) -> bool:
        if buffer.kind is BufferKind.INPUT:
            return owns_inputs and byte_count(buffer) >= REUSE_THRESHOLD and _is_dense(buffer)
        return buffer in made and buffer.kind in (BufferKind.RESULT, BufferKind.FRESH) and _is_dense(buffer)

    for position, wave in enumerate(waves):
        readers = Counter(buffer for step in wave for buffer in step.reads())
        for kernel in wave:
            # A kernel that is tuned runs many times over.
            if isinstance(kernel, (Call, Template)) or (isinstance(kernel, GridLaunch) and kernel.kernel.choices[1:]):
                continue
            dying = [b for b in kernel.reads() if spans[b][1] == position and readers[b] == 1 and b not in kept]
            spare = list(filter(is_reusable, dying))
            for target in kernel.writes():
                is_new = target.kind is BufferKind.FRESH and spans[target][0] == position and _is_dense(target)
                if is_new and (donor := overwritable(kernel, target, spare)):
                    donors[target] = donor
                    spare.remove(donor)
    spent = kept.union(donors.values())
    return donors | _recycled(
        waves, spans, donors, [x for x in spans if x in made and x not in spent and is_reusable(x)]
    )


def find_precursors(waves: Sequence[Sequence[Step]], results: Container[Buffer]) -> dict[Buffer, Buffer]:
    """For large results, the temporary that each can overwrite, as a clipped gradient can the raw one.

    That needs no room in the arena, which is kept beside the results, if it is computed in the result's memory.
    """
    spans = lifetimes(waves)
    found = {}
    for position, wave in enumerate(waves):
        readers = Counter(buffer for step in wave for buffer in step.reads())
        for kernel in (step for step in wave if isinstance(step, (Kernel, Replica))):
            targets = [x for x in kernel.writes() if x in results and x.kind is BufferKind.FRESH]
            dying = [x for x in kernel.reads() if spans[x][0] < position == spans[x][1] and readers[x] == 1]
            spare = [x for x in dying if targets and x.in_arena and byte_count(x) >= SMALL_BYTES and _is_dense(x)]
            for target in targets:
                is_new = spans[target][0] == position and _is_dense(target)
                if is_new and (precursor := overwritable(kernel, target, spare)):
                    found[target] = precursor
                    spare.remove(precursor)
    return found


def _recycled(
    waves: Sequence[Sequence[Step]], spans: Lifetimes, provided: Container[Buffer], reusable: Iterable[Buffer]
) -> dict[Buffer, Buffer]:
    """Dead buffers for the results of Triton kernels, since the allocator costs the host more than a launch does.

    A large one is taken only straight after its death, so that holding on to it does not raise the peak.
    """
    dying = defaultdict(list)
    for buffer in reusable:
        if buffer.kind is not BufferKind.INPUT:
            dying[spans[buffer][1]].append(buffer)
    dead: defaultdict[object, list[Buffer]] = defaultdict(list)
    donors = {}

    def kind_of(buffer: Buffer) -> object:
        return buffer.meta.device, buffer.meta.dtype, buffer.meta.numel

    for position, [step, *_] in enumerate(waves):
        for target in step.writes() if isinstance(step, GridLaunch) else ():
            is_new = target.kind is BufferKind.FRESH and spans[target][0] == position and _is_dense(target)
            alike = dead[kind_of(target)] if is_new and target not in provided else []
            if alike and (spans[alike[-1]][1] == position - 1 or _is_small(target)):
                donors[target] = alike.pop()
        for buffer in dying[position]:
            dead[kind_of(buffer)].append(buffer)
    return donors


def _is_small(buffer: Buffer) -> bool:
    return known_le(buffer.meta.numel * buffer.meta.dtype.itemsize, SMALL_BYTES)


def find_overwrites(
    waves: Sequence[Sequence[Step]], wanted: Mapping[Buffer, Buffer], kept: set[Buffer]
) -> dict[Buffer, Buffer]:
    """Those new values of inputs that can go straight into them: nothing can fail any more, or needs the old value."""
    if not wanted:
        return {}
    spans = lifetimes(waves)
    found = {}
    last_risk = max((position for position, wave in enumerate(waves) if any(map(may_fail, wave))), default=-1)
    for target, source in wanted.items():
        first, _ = spans.get(target, (-1, -1))
        _, last_read = spans.get(source, (-1, -1))
        if target.kind is not BufferKind.FRESH or source in kept or first <= last_risk or last_read > first:
            continue
        readers = [step for step in waves[first] if source in step.reads()]
        if all(not isinstance(step, (Call, Template)) and overwritable(step, target, [source]) for step in readers):
            found[target] = source
    return found


def overwritable(kernel: Kernel | GridLaunch | Replica, target: Buffer, candidates: Iterable[Buffer]) -> Buffer | None:
    """One of the candidates that the kernel reads only where it is about to write the target."""
    alike = [x for x in candidates if x.meta.dtype == target.meta.dtype and x.meta.numel == target.meta.numel]
    if not isinstance(kernel, Kernel):
        return next((buffer for buffer in alike if (target, buffer) in kernel.in_place), None)
    stores = [(nest, store) for nest in kernel.nests for store in nest.stores if store.buffer is target]
    if len(stores) != 1 or stores[0][1].reduction:
        return None
    [(writer, store)] = stores
    for buffer in alike:
        reads = {(nest is writer, address) for nest in kernel.nests for read, address in nest.loads() if read is buffer}
        if reads == {(True, store.address)}:
            return buffer
    return None
