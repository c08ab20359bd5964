"""`mode="reduce-overhead"`: decides when a plan's function is recorded as a CUDA graph, and which recording to replay.

A call that has no recording runs as usual, which is always right. `recordings.py` says what makes a replay safe.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Hashable, Sequence

import torch

from pycompile.diagnostics import log
from pycompile.errors import FinalFailure
from pycompile.graph.convention import GraphFunction
from pycompile.runtime.extension import _C
from pycompile.runtime.gpu import cuda
from pycompile.runtime.gpu.recordings import Call, Loan, Pool, Recording, fill_gaps, lock, open_pools, tensors_among

# For one function. Past these limits, calls run without a CUDA graph.
MAX_SIZES = 8  # sets of sizes. A pool never shrinks, and each larger set adds to it.
MAX_ALIKE = 8  # recordings for the same sizes and weights, as when several calls wait for their backwards
MAX_RECORDINGS = 256  # in all. The layers of a model may share one function.
MAX_REMEMBERED = 1024  # calls that have been seen once
COPIED_BYTES_PER_STEP = 2 << 20  # of a plan. Copying them takes about the time that a replay saves on a launch.

Sizes = tuple[object, ...]  # the inputs that are no tensors. Guards, or a forward, have fixed all other sizes.
Whereabouts = dict[int, tuple["weakref.ref[torch.UntypedStorage]", int]]  # of inputs: their storages and addresses


class _Recorded:
    """A plan's function with its recordings, in lists of those that are alike."""

    def __init__(self, run: GraphFunction, device: torch.device, name: str) -> None:
        self.run = run
        self.device = device
        self.name = name
        self.recordings: dict[Hashable, list[Recording]] = {}
        self.recorded_sizes: set[Sizes] = set()
        self.failure = ""
        self.reasons: set[str] = set()

    def explain(self, reason: str) -> None:
        """Logs, once, why a call is not replayed."""
        if reason not in self.reasons:
            self.reasons.add(reason)
            explain_refusal(self.name, reason)

    def _find(self, key: Hashable, inputs: Sequence[object]) -> Recording | None:
        for recording in self.recordings.get(key, ()):
            if not recording.is_blocked() and recording.reads(inputs):
                return recording
        return None

    def _obstacle(self, key: Hashable, sizes: Sizes, inputs: Sequence[object]) -> str:
        if self.failure:
            return self.failure
        if len(self.recorded_sizes | {sizes}) > MAX_SIZES:
            return f"it has been recorded for {MAX_SIZES} other sets of sizes"
        if len(self.recordings.get(key, ())) >= MAX_ALIKE:
            return f"its {MAX_ALIKE} recordings for these sizes would overwrite what a backward needs, or inputs moved"
        if sum(map(len, self.recordings.values())) >= MAX_RECORDINGS:
            return f"it has been recorded {MAX_RECORDINGS} times, for weights or written inputs at other addresses"
        if any(x.device != self.device for x in tensors_among(inputs).values()):
            return "an input is on another device"
        return "" if cuda.has_pools() else "torch's own allocator is not in use"

    def _record(self, key: Hashable, sizes: Sizes, call: Call) -> Recording | None:
        if obstacle := self._obstacle(key, sizes, call.inputs):
            self.explain(obstacle)
            return None
        try:
            recording = Recording(call, self._pool_for(key, call.loan), self.device)
        except (RuntimeError, FinalFailure) as error:  # a recording writes nothing
            self.failure = f"recording it failed: {_first_cause(error)}"
            self.explain(self.failure)
            return None
        self.recordings.setdefault(key, []).append(recording)
        self.recorded_sizes.add(sizes)
        return recording

    def _pool_for(self, key: Hashable, loan: Loan | None) -> Pool:
        """The oldest that will do. A backward prefers its forward's, where it can reuse the memory of the loan."""
        place = self.device, cuda.stream(self.device)
        # Where each call's loan outlasts the next call, new recordings in one pool would keep blocking the old ones.
        alike = self.recordings.get(key, ())
        lending = {x.pool for x in alike if x.number in x.pool.loans}
        crowded = {x.pool for x in alike if x.number not in x.pool.loans} & lending
        pools = [pool for pool in open_pools(place) if pool not in crowded]
        if loan and loan.lender.pool in pools:
            return loan.lender.pool
        return pools[0] if pools else Pool(place)


class Replayed(_Recorded):
    """A forward, or a graph without gradients.

    The first call with some sizes and weights runs as usual, which also warms the libraries up. The second is recorded.
    It reads in place the inputs that are still the very same, and copies the others in.
    """

    def __init__(
        self,
        run: GraphFunction,
        device: torch.device,
        name: str,
        written: Sequence[int],
        host_outputs: Collection[int],
        steps: int,
    ) -> None:
        super().__init__(run, device, name)
        self.written = written
        self.host_outputs = host_outputs
        self.most_copied = steps * COPIED_BYTES_PER_STEP
        self.bulky: set[Sizes] = set()  # with which its outputs are more than that
        self.numbers: list[int] = []  # positions among the inputs,
        self.pinned: tuple[int, ...] = ()  # and of those that are never copied: weights, and what is written in place
        self.seen: dict[Hashable, Whereabouts] = {}  # the inputs that have never changed

    def __call__(self, *inputs: object) -> Sequence[object]:
        return self.lending(inputs, None)[0]

    def lending(self, inputs: Sequence[object], to_lend: Sequence[int] | None) -> tuple[Sequence[object], Loan | None]:
        """The outputs. If the call is replayed, those of `to_lend` may be None, and make up the loan in that order."""
        if not cuda.is_recording():
            with _exclusively():
                if recording := self._recording_for(inputs, to_lend):
                    return recording.replay(inputs)
        outputs = self.run(*inputs)
        if to_lend is None and _new_bytes(outputs, inputs) > self.most_copied and len(self.bulky) < MAX_REMEMBERED:
            self.bulky.add(_sizes_among(inputs))
        return outputs, None

    def _recording_for(self, inputs: Sequence[object], to_lend: Sequence[int] | None) -> Recording | None:
        if not self.seen:
            self.numbers = [at for at, x in enumerate(inputs) if not isinstance(x, torch.Tensor)]
            weights = [at for at, x in enumerate(inputs) if isinstance(x, torch.nn.Parameter)]
            self.pinned = tuple({*weights, *self.written})
        sizes = tuple([inputs[at] for at in self.numbers])
        if to_lend is None and sizes in self.bulky:
            self.explain("copying its outputs would take longer than launching its kernels")
            return None
        key = cuda.stream(self.device), cuda.library_settings(), sizes, _C.addresses(inputs, self.pinned)
        if recording := self._find(key, inputs):
            return recording
        unchanged = self._observe(key, inputs)
        if unchanged is None:
            return None
        fixed = {*unchanged, *self.pinned}
        call = Call(lambda x: self.run(*x), inputs, fixed, to_lend, self.host_outputs, pinned=self.pinned)
        return self._record(key, sizes, call)

    def _observe(self, key: Hashable, inputs: Sequence[object]) -> Whereabouts | None:
        """The inputs that all such calls have had in common, or None for the first.

        An equal address alone is not enough, as the allocator often gives a new tensor that of an old one, for a while.
        """
        tensors = tensors_among(inputs)
        before = self.seen.get(key)
        if before is None:
            if len(self.seen) >= MAX_REMEMBERED:
                del self.seen[next(iter(self.seen))]
                self.explain("its sizes, or the addresses of its weights or written inputs, keep changing")
            self.seen[key] = {at: (weakref.ref(x.untyped_storage()), x.data_ptr()) for at, x in tensors.items()}
            return None
        self.seen[key] = {
            at: (storage, address)
            for at, (storage, address) in before.items()
            if storage() is tensors[at].untyped_storage() and address == tensors[at].data_ptr()
        }
        return self.seen[key]


class ReplayedBackward(_Recorded):
    """A backward, which takes its inputs in a list. It is recorded for each recording of its forward."""

    def __init__(self, run: GraphFunction, device: torch.device, name: str) -> None:
        super().__init__(run, device, name)
        self.warm: set[Hashable] = set()  # the sizes and settings that it has run with

    def __call__(self, inputs: list[object]) -> Sequence[object]:
        if _conditions(inputs) in self.warm and not cuda.is_recording():
            self.explain("its forward was not replayed, or has lent what it keeps to the backward of other outputs")
        return self.run_unrecorded(inputs)

    def run_unrecorded(self, inputs: list[object]) -> Sequence[object]:
        if len(self.warm) >= MAX_REMEMBERED:
            self.warm.clear()
        self.warm.add(_conditions(inputs))
        return self.run(inputs)

    def replay(self, inputs: list[object], loan: Loan, uses_up: bool) -> Sequence[object] | None:
        """The gradients, or None if there is no recording for this call."""
        if cuda.is_recording():
            return None
        strides = [x.stride() for x in inputs if isinstance(x, torch.Tensor)]  # a gradient's can be any
        key = cuda.stream(self.device), cuda.library_settings(), loan.lender.number, uses_up, *strides
        recording = self._find(key, inputs)
        if recording is None and _conditions(inputs) in self.warm:
            fixed = [at for at, x in tensors_among(inputs).items() if x.data_ptr() in loan.lender.addresses]
            call = Call(self.run, inputs, fixed, loan=loan, uses_up=uses_up)
            recording = self._record(key, _sizes_among(inputs), call)
        return recording.replay(inputs)[0] if recording else None


def run_on_loan(backward: GraphFunction, inputs: list[object], loan: Loan, uses_up: bool) -> Sequence[object]:
    """Runs a backward whose inputs hold None for each tensor of the loan."""
    with _exclusively():
        if loan.has_ended and loan.lender.lent:  # in another thread
            raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True.")
        try:
            gradients = backward.replay(inputs, loan, uses_up) if isinstance(backward, ReplayedBackward) else None
            if gradients is not None:
                return gradients
            fill_gaps(inputs, loan.copies())
        finally:
            if uses_up:
                loan.end()
    return backward.run_unrecorded(inputs) if isinstance(backward, ReplayedBackward) else backward(inputs)


def _new_bytes(outputs: Sequence[object], inputs: Sequence[object]) -> int:
    """What a replay would copy out."""
    given = set(map(id, inputs))
    return sum(x.nbytes for x in outputs if isinstance(x, torch.Tensor) and id(x) not in given)


def _sizes_among(inputs: Sequence[object]) -> Sizes:
    return tuple([x for x in inputs if x is not None and not isinstance(x, torch.Tensor)])


def _conditions(inputs: Sequence[object]) -> Hashable:
    return _sizes_among(inputs), cuda.library_settings()


class _exclusively:
    """Holds the lock, with gradients off. This is faster than a generator with `no_grad`."""

    def __enter__(self) -> None:
        lock.acquire()
        self.had_grad = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *error: object) -> None:
        torch._C._set_grad_enabled(self.had_grad)
        lock.release()


def _first_cause(error: BaseException) -> str:
    """A call that a capture forbids makes the end of the capture fail too, with an error that says less."""
    while isinstance(error.__context__, (RuntimeError, FinalFailure)):
        error = error.__context__
    return str(error).partition("\n")[0]


def explain_refusal(name: str, reason: str) -> None:
    log.stage("cudagraphs", lambda: f"{name} runs without a CUDA graph: {reason}")
