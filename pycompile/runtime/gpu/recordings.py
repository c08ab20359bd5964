"""CUDA graphs that share their memory, and the one rule that keeps them from overwriting what is still needed.

No tensor in a pool ever leaves this module. Inputs are read where they are or copied in, and outputs are copied out, so
after a replay all of the pool is free for the next. The exception is what a forward keeps for its backward: that stays
in the pool as a `Loan`. The rule: a recording is replayed only if each loan in its pool was also there, and allocated,
when it was recorded. The allocator has then given it other memory.

Whoever records or replays holds `lock`, with gradients off.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import cast

import torch

from pycompile.records import NamedTuple
from pycompile.runtime.extension import _C
from pycompile.runtime.gpu import cuda
from pycompile.runtime.gpu.copies import Copier, allocate_like, copies_of

lock = threading.RLock()

Place = tuple[torch.device, int]  # a GPU and one of its streams

_places: weakref.WeakKeyDictionary[Pool, Place] = weakref.WeakKeyDictionary()  # of the pools that take new recordings
_numbers = itertools.count()


def tensors_among(values: Sequence[object]) -> dict[int, torch.Tensor]:
    return {position: value for position, value in enumerate(values) if isinstance(value, torch.Tensor)}


class Pool:
    """The memory of some recordings, which are replayed on one stream and so one after the other."""

    def __init__(self, place: Place) -> None:
        self.first: torch.cuda.CUDAGraph | None = None  # the allocator keeps a pool for as long as a graph of it lives
        # By the number of the lender. A recording's first loan holds the tensors that were allocated as it was
        # recorded. The allocator knows nothing of the later ones, which are None here.
        self.loans: dict[int, list[torch.Tensor] | None] = {}
        _places[self] = place


def open_pools(place: Place) -> Iterator[Pool]:
    """Those in which a recording can be made now, as the allocator knows of all their loans. Oldest first."""
    for pool, its_place in list(_places.items()):
        if its_place == place and None not in pool.loans.copy().values():
            yield pool


class Loan:
    """What a replayed forward has left in its pool. It ends when it is dropped, or used up by a backward."""

    def __init__(self, lender: Recording, allocated: list[torch.Tensor] | None) -> None:
        self.lender = lender
        self.has_ended = False
        if lender.lent:
            lender.pool.loans[lender.number] = allocated

    def end(self) -> None:
        if not self.has_ended:
            self.has_ended = True
            self.lender.pool.loans.pop(self.lender.number, None)

    __del__ = end

    def copies(self) -> list[torch.Tensor]:
        """The tensors in ordinary memory, for a backward that runs without a CUDA graph."""
        lender = self.lender
        return [x.cpu() if on_host else x for x, on_host in zip(copies_of(lender.lent), lender.on_host, strict=True)]

    def for_recording(self, uses_up: bool) -> list[torch.Tensor]:
        """The tensors where they are. A backward that uses them up frees them as it goes, and reuses their memory."""
        loans = self.lender.pool.loans
        allocated = loans.get(self.lender.number)
        if not uses_up or allocated is None:
            return self.lender.lent
        loans[self.lender.number] = None
        return allocated


def fill_gaps(inputs: list[object], tensors: Sequence[torch.Tensor]) -> None:
    """Puts a loan's tensors in the places of None among a backward's inputs."""
    gaps = [position for position, value in enumerate(inputs) if value is None]
    for position, tensor in zip(gaps, tensors, strict=True):
        inputs[position] = tensor


class Call(NamedTuple):
    """What to record."""

    run: Callable[[list[object]], Sequence[object]]  # it may empty the list
    inputs: Sequence[object]
    fixed: Collection[int]  # the inputs that are read in place
    to_lend: Sequence[int] | None = None  # for a forward: the outputs that only its backward reads
    host_outputs: Collection[int] = ()  # those that are on the CPU, except in a recording, as attention's seed is
    loan: Loan | None = None  # for a backward
    uses_up: bool = False
    pinned: Collection[int] = ()  # the fixed inputs by whose addresses the recording is looked up


class Recording:
    """A CUDA graph, with the places in its pool that it reads and writes. Making one runs nothing."""

    def __init__(self, call: Call, pool: Pool, device: torch.device) -> None:
        self.pool = pool
        self.number = next(_numbers)
        self.lends = call.to_lend is not None
        tensors = tensors_among(call.inputs)
        self.fixed = sorted(call.fixed)
        self.addresses = {tensors[at].data_ptr() for at in self.fixed}
        self.checked = tuple({*call.fixed} - {*call.pinned})
        self.whereabouts = _C.addresses(call.inputs, self.checked)
        self.moving = [at for at in tensors if at not in call.fixed]

        self._allocated: list[torch.Tensor] | None  # for the first loan
        held = pool.loans.copy()  # so that none of them is freed meanwhile
        self.spares = frozenset(held)
        if call.loan and call.uses_up:
            held.pop(call.loan.lender.number, None)
        try:
            self.graph, self._allocated = cuda.record(lambda: self._capture(call), device, pool.first)
        except BaseException:
            del _places[pool]
            raise
        pool.first = pool.first or self.graph

    def _capture(self, call: Call) -> list[torch.Tensor]:
        """Runs the call, notes where its tensors are, and gives those of its first loan."""
        inputs = list(call.inputs)
        slots = allocate_like([cast(torch.Tensor, inputs[at]) for at in self.moving])
        self.slots = [cuda.unowned(x) for x in slots]
        self.copy_in = Copier(self.slots)
        for position in reversed(self.moving):
            inputs[position] = slots.pop()
        if call.loan:
            fill_gaps(inputs, call.loan.for_recording(call.uses_up))
        # A backward frees its inputs as it goes, so none of those in the pool is held, or known again as an output.
        known = {at: inputs[at] for at in self.fixed} if call.loan else tensors_among(inputs)
        return self._note_outputs(call, call.run(inputs), known)

    def _note_outputs(self, call: Call, outputs: Sequence[object], inputs: Mapping[int, object]) -> list[torch.Tensor]:
        tensors = tensors_among(outputs)
        self.outputs = [None if at in tensors else x for at, x in enumerate(outputs)]
        positions = {id(x): at for at, x in inputs.items()}
        self.passed_on = {at: positions[id(x)] for at, x in tensors.items() if id(x) in positions}

        # A backward must see a write through `.data` to an input or a result, so what shares their memory is not lent.
        to_lend = dict.fromkeys(call.to_lend or ())
        visible = [*inputs.values(), *[x for at, x in tensors.items() if at not in to_lend]]
        shared = {_memory_of(x) for x in visible if isinstance(x, torch.Tensor)}
        lent = {at: tensors[at] for at in to_lend if _memory_of(tensors[at]) not in shared}
        self.lent = [cuda.unowned(x) for x in lent.values()]
        self.on_host = [at in call.host_outputs for at in lent]

        copied = {at: x for at, x in tensors.items() if at not in self.passed_on and at not in lent}
        distinct = {id(x): x for x in copied.values()}
        numbers = {identity: number for number, identity in enumerate(distinct)}
        self.made = [cuda.unowned(x) for x in distinct.values()]
        self.copy_out = Copier(self.made)
        self.copied = {at: numbers[id(x)] for at, x in copied.items()}
        self.moved_to_host = [at for at in copied if at in call.host_outputs]
        return list(lent.values())

    def is_blocked(self) -> bool:
        """Whether a replay might overwrite a loan, such as its own last one."""
        return not self.pool.loans.keys() <= self.spares

    def reads(self, inputs: Sequence[object]) -> bool:
        """Whether the inputs that it reads in place are still there."""
        return bool(_C.addresses(inputs, self.checked) == self.whereabouts)

    def replay(self, inputs: Sequence[object]) -> tuple[list[object], Loan | None]:
        """The outputs, with None for each of those that make up the loan."""
        tensors = cast(Sequence[torch.Tensor], inputs)
        allocated, self._allocated = self._allocated, None
        fresh = allocate_like(self.made)  # first, as nothing may fail once an input has been written
        self.copy_in(self.slots, [tensors[at] for at in self.moving])
        self.graph.replay()
        self.copy_out(fresh, self.made)
        results = self.outputs.copy()
        for position, number in self.copied.items():
            results[position] = fresh[number]
        for position in self.moved_to_host:
            results[position] = fresh[self.copied[position]].cpu()
        for position, source in self.passed_on.items():
            results[position] = inputs[source]
        return results, Loan(self, allocated) if self.lends else None


def _memory_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata
