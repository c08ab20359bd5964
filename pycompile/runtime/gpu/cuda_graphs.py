"""`mode="reduce-overhead"`: records a function's launches as a CUDA graph for each set of sizes, and replays them.

Inputs that stay where they are, such as weights, are read in place, and the others are copied in. Outputs are copied
out, so a later call never overwrites them. That also lets all the recordings on one stream share their memory.
"""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Sequence
from typing import cast

import torch

from pycompile.diagnostics import log
from pycompile.runtime.executable import PlanFunction
from pycompile.runtime.gpu import cuda

MAX_RECORDINGS = 8  # for one function. Further sizes run without.
MAX_REMEMBERED = 256  # sets of sizes that have been seen once

Key = tuple[object, ...]  # the stream, and all that can differ between calls in the inputs' sizes and strides
Addresses = dict[int, int]  # of inputs, by position

_lock = threading.RLock()
_by_stream: dict[tuple[torch.device, int], weakref.WeakSet[Recording]] = {}


@dataclasses.dataclass(eq=False)
class Recording:
    """A CUDA graph, with the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    addresses: Addresses  # of the inputs that are read in place
    copies: dict[int, torch.Tensor]  # of the others
    outputs: list[object]  # None in place of those that are inputs
    passed_on: dict[int, int]  # for such outputs, the input's position

    def replay(self, inputs: Sequence[object]) -> list[object]:
        tensors = cast(Sequence[torch.Tensor], inputs)
        _copy(list(self.copies.values()), [tensors[position] for position in self.copies])
        self.graph.replay()
        made = _tensors_among(self.outputs)
        fresh = {position: _like(output) for position, output in made.items()}
        _copy(list(fresh.values()), list(made.values()))
        results = [fresh.get(position, output) for position, output in enumerate(self.outputs)]
        for position, source in self.passed_on.items():
            results[position] = inputs[source]
        return results


def _tensors_among(values: Sequence[object]) -> dict[int, torch.Tensor]:
    return {position: value for position, value in enumerate(values) if isinstance(value, torch.Tensor)}


def _like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copies tensors, in one launch for each dtype. Along a stride of 0 there is only one element to copy."""
    by_dtype: dict[torch.dtype, list[Sequence[torch.Tensor]]] = {}
    for pair in zip(targets, sources, strict=True):
        strides = pair[0].stride()
        first = tuple(slice(None if step else 1) for step in strides) if 0 in strides else None
        by_dtype.setdefault(pair[0].dtype, []).append([x[first] for x in pair] if first else pair)
    for pairs in by_dtype.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


class Replayed:
    """A plan's function that is replayed from CUDA graphs.

    The first call with some sizes runs as usual, which also warms the libraries up. The second is recorded.
    """

    def __init__(
        self, run: PlanFunction, device: torch.device, name: str, consuming: bool, written: Sequence[int] = ()
    ) -> None:
        self.run = run
        self.device = device
        self.name = name
        self.consuming = consuming
        self.written = written  # the inputs that `run` writes in place, for which a copy cannot stand
        self.seen: dict[Key, Addresses] = {}  # the addresses that have never changed
        self.recordings: dict[Key, Recording] = {}
        self.attempts_left = 2 * MAX_RECORDINGS

    def __call__(self, *arguments: object) -> Sequence[object]:
        inputs = cast(Sequence[object], arguments[0]) if self.consuming else arguments
        with _lock, torch.no_grad():
            recording = None if cuda.is_recording() else self._recording_for(inputs)
            if recording:
                return recording.replay(inputs)
        return self.run(*arguments)

    def _recording_for(self, inputs: Sequence[object]) -> Recording | None:
        tensors = _tensors_among(inputs)
        stream = cuda.stream(self.device)
        key: Key = (stream, *[x for position, x in enumerate(inputs) if position not in tensors])
        if self.consuming:  # guards, or the forward's shapes, have fixed all but a gradient's strides
            key += tuple([tensor.stride() for tensor in tensors.values()])
        recording = self.recordings.get(key)
        if recording and all(tensors[at].data_ptr() == address for at, address in recording.addresses.items()):
            return recording
        addresses = {at: x.data_ptr() for at, x in tensors.items()}
        before = self.seen.get(key)
        self.recordings.pop(key, None)
        if before is None:
            if len(self.seen) < MAX_REMEMBERED:
                self.seen[key] = addresses
            return None
        if len(self.recordings) >= MAX_RECORDINGS or not self.attempts_left:
            return self._refuse("it has been recorded as often as it may be")
        if any(x.device != self.device for x in tensors.values()):
            return self._refuse("an input is on another device")
        self.seen[key] = {at: address for at, address in before.items() if addresses[at] == address}
        self.seen[key] |= {at: addresses[at] for at in self.written}
        try:
            self.attempts_left -= 1
            self.recordings[key] = self._record(inputs, self.seen[key], stream)
        except RuntimeError as error:
            self.attempts_left = 0
            return self._refuse(f"recording failed: {error}")
        return self.recordings[key]

    def _record(self, inputs: Sequence[object], addresses: Addresses, stream: int) -> Recording:
        moving = {at: x for at, x in _tensors_among(inputs).items() if at not in addresses}
        with torch.inference_mode(False), torch.no_grad():  # or a later call could not write to the copies
            copies = {at: _like(x) for at, x in moving.items()}
        fixed = [copies.get(at, x) for at, x in enumerate(inputs)]
        _copy(list(copies.values()), list(moving.values()))
        siblings = _by_stream.setdefault((self.device, stream), weakref.WeakSet())
        sibling = next((recording.graph for recording in siblings), None)
        arguments = [list(fixed)] if self.consuming else fixed
        graph, outputs = cuda.record(lambda: self.run(*arguments), self.device, sibling)
        positions = {id(x): at for at, x in _tensors_among(fixed).items()}
        passed_on = {at: positions[id(x)] for at, x in enumerate(outputs) if id(x) in positions}
        recording = Recording(graph, addresses, copies, [None if id(x) in positions else x for x in outputs], passed_on)
        siblings.add(recording)
        return recording

    def _refuse(self, reason: str) -> Recording | None:
        explain_refusal(self.name, reason)
        return None


def explain_refusal(name: str, reason: str) -> None:
    log.stage("cudagraphs", lambda: f"{name} runs without a CUDA graph: {reason}")
