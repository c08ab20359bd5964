"""Groups waves into parallel regions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pycompile.inductor.ir.buffers import Buffer, BufferKind
from pycompile.inductor.ir.loops import Call, GridLaunch, Kernel, Replica, Step, Template
from pycompile.inductor.passes.memory import byte_count
from pycompile.records import NamedTuple

FREE_THRESHOLD = 1 << 18  # bytes: a parallel region is ended so that this much can be freed


class Batch(NamedTuple):
    """A call, a Triton kernel or the waves of one parallel region, and the buffers to release afterwards."""

    position: int  # of its first wave
    work: Call | GridLaunch | list[list[Kernel | Template | Replica]]
    dead: list[Buffer]


def in_batches(
    waves: Sequence[Sequence[Step]], dying: Sequence[list[Buffer]], owns_inputs: bool, commit: int
) -> Iterator[Batch]:
    """`dying` holds the buffers that each wave is the last to use.

    The waves from `commit` on write to inputs. On the CPU they are one region, so that all that can fail is over before
    it starts.
    """
    region: list[list[Kernel | Template | Replica]] = []
    dead: list[Buffer] = []
    freed = 0
    for position, (wave, buffers) in enumerate(zip(waves, dying, strict=True)):
        is_cut = position == commit or (freed >= FREE_THRESHOLD and position < commit)
        if region and (is_cut or isinstance(wave[0], (Call, GridLaunch))):
            yield Batch(position - len(region), region, dead)
            region = []
            dead = []
            freed = 0
        if isinstance(wave[0], (Call, GridLaunch)):  # which is alone in its wave
            yield Batch(position, wave[0], buffers)
            continue
        region.append([step for step in wave if isinstance(step, (Kernel, Template, Replica))])
        dead += buffers
        freed += sum(byte_count(buffer) for buffer in buffers if owns_inputs or buffer.kind is not BufferKind.INPUT)
    if region:
        yield Batch(len(waves) - len(region), region, dead)
