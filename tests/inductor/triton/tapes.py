"""A stand-in for CUDA graphs on the CPU, which is as hard on their memory as a GPU may be.

Like a CUDA graph, a tape knows only addresses, and making one runs nothing. Each replay fills all of its pool with NaN,
except what the allocator could not have given it: the tensors that were alive while it was recorded.
"""

import weakref

import torch

from pycompile.inductor import compiler
from pycompile.inductor.triton import eligibility
from pycompile.runtime.gpu import cuda, cuda_graphs, recordings

BLOCKS = weakref.WeakKeyDictionary()  # by their owners


class Block:
    """Memory in a pool, and the storage for which the allocator has reserved it."""

    def __init__(self, storage):
        self.owner, self.memory = weakref.ref(storage), torch.UntypedStorage(storage.nbytes())
        self.spoil()

    def spoil(self):
        self.memory.fill_(255)


class Tape:
    current = None  # while it is being recorded

    def __init__(self, function, sibling):
        self.pool, self.replays = sibling.pool if sibling else [], 0
        self.ordinary = set()  # the storages outside all pools that it reads
        self.spared_at_first = {block for block in self.pool if block.owner()}
        Tape.current = self
        try:
            self.result = [function()]
        finally:
            Tape.current = None
        self.spared = {block for block in self.spared_at_first if block.owner()}

    def in_memory(self, x):
        """What a graph sees of a tensor: the place where it is now, wherever it goes."""
        if not isinstance(x, torch.Tensor):
            return x
        block = BLOCKS.get(x.untyped_storage())
        with torch.inference_mode(False):
            memory = block.memory if block else x.untyped_storage()
            return torch.empty(0, dtype=x.dtype).set_(memory, x.storage_offset(), x.shape, x.stride())

    def allocate(self, x):
        storage = x.untyped_storage()
        if storage not in BLOCKS and id(storage) not in self.ordinary:
            self.pool.append(BLOCKS.setdefault(storage, Block(storage)))
            if not hasattr(self, "run"):  # an input is copied there before the replay
                self.spared_at_first.add(self.pool[-1])
        return self.in_memory(x)

    def note(self, run, inputs, consuming):
        """Learns the outputs from a run on zeros, which leaves the inputs and the generator as they are."""
        self.ordinary = {id(x.untyped_storage()) for x in inputs if torch.is_tensor(x)}
        self.run = (lambda values: run(list(values))) if consuming else (lambda values: run(*values))
        self.inputs = [self.in_memory(x) for x in inputs]
        zeros = [zeros_like(x) for x in inputs]
        with torch.random.fork_rng([]):
            outputs = self.run(zeros)
        outputs = [next((x for x, zero in zip(inputs, zeros, strict=True) if zero is y), y) for y in outputs]
        self.outputs = [self.allocate(x) if torch.is_tensor(x) else x for x in outputs]
        if consuming:
            inputs.clear()
        return outputs

    def replay(self):
        self.replays += 1
        self.spoil_all_but(self.spared_at_first)
        values = [x.clone() if torch.is_tensor(x) else x for x in self.run(self.inputs)]
        self.spoil_all_but(self.spared)
        for output, value in zip(self.outputs, values, strict=True):
            if torch.is_tensor(output):
                output.copy_(value)

    def spoil_all_but(self, spared):
        for block in self.pool:
            if block not in spared:
                block.spoil()


def zeros_like(x):
    if not torch.is_tensor(x):
        return x
    memory = torch.UntypedStorage(x.untyped_storage().nbytes()).fill_(0)
    return torch.empty(0, dtype=x.dtype).set_(memory, x.storage_offset(), x.shape, x.stride())


def taped(run, consuming):
    def call(*arguments):
        if Tape.current:
            return Tape.current.note(run, arguments[0] if consuming else arguments, consuming)
        return run(*arguments)

    return call


class Tapes(list):
    """All that have been recorded since it was installed."""

    stream = 0

    def __init__(self, monkeypatch):
        initialise = cuda_graphs._Recorded.__init__

        def with_tape(recorded, run, *rest):
            initialise(recorded, taped(run, isinstance(recorded, cuda_graphs.ReplayedBackward)), *rest)

        monkeypatch.setenv("PYCOMPILE_TARGET", "cpp")
        monkeypatch.setattr(compiler, "gpus_of", lambda graph: [torch.device("cpu")])
        monkeypatch.setattr(eligibility, "_obstacles", lambda graph, gpus: ())
        monkeypatch.setattr(cuda_graphs._Recorded, "__init__", with_tape)
        monkeypatch.setattr(recordings, "_places", weakref.WeakKeyDictionary())
        monkeypatch.setattr(cuda, "record", self.record)
        monkeypatch.setattr(cuda, "unowned", lambda x: Tape.current.allocate(x))
        monkeypatch.setattr(cuda, "stream", lambda device: self.stream)
        monkeypatch.setattr(cuda, "is_recording", lambda: False)
        monkeypatch.setattr(cuda, "has_pools", lambda: True)

    def record(self, function, device, sibling):
        self.append(Tape(function, sibling))
        return self[-1], self[-1].result.pop()

    @property
    def replays(self):
        return [tape.replays for tape in self]

    @property
    def pools(self):
        return len({id(tape.pool) for tape in self})
