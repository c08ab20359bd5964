"""`mode="reduce-overhead"`: records a function's launches as a CUDA graph for each set of sizes, and replays them.

Inputs that stay where they are, such as weights, are read in place, and the others are copied in. Outputs are copied
out, so a later call never overwrites them. That also lets all the recordings on one stream share their memory.
"""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pycompile.diagnostics import log
from pycompile.runtime.gpu import cuda

MAX_RECORDINGS = 8  # for one function. Further sizes run without.
MAX_REMEMBERED = 256  # sets of sizes that have been seen once

_lock = threading.RLock()
_by_stream: dict[Any, weakref.WeakSet[Recording]] = {}


@dataclasses.dataclass(eq=False)
class Recording:
    graph: Any
    addresses: dict[int, int]  # of the inputs that are read in place, by position
    copies: dict[int, torch.Tensor]  # of the others
    outputs: list[Any]  # None in place of those that are inputs
    passed_on: dict[int, int]  # for such outputs, the input's position

    def replay(self, inputs: Sequence[Any]) -> list[Any]:
        _copy(list(self.copies.values()), [inputs[position] for position in self.copies])
        self.graph.replay()
        results = [_like(x) if isinstance(x, torch.Tensor) else x for x in self.outputs]
        made = [position for position, x in enumerate(results) if isinstance(x, torch.Tensor)]
        _copy([results[position] for position in made], [self.outputs[position] for position in made])
        return [inputs[self.passed_on[at]] if at in self.passed_on else x for at, x in enumerate(results)]


def _like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """One launch for each dtype. Along a stride of 0 there is only one element to copy."""
    by_dtype: dict[torch.dtype, list[Sequence[torch.Tensor]]] = {}
    for pair in zip(targets, sources, strict=True):
        strides = pair[0].stride()
        first = tuple(slice(None if step else 1) for step in strides) if 0 in strides else None
        by_dtype.setdefault(pair[0].dtype, []).append([x[first] for x in pair] if first else pair)
    for pairs in by_dtype.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


class Replayed:
    """The first call with some sizes runs as usual, which also warms the libraries up. The second is recorded."""

    def __init__(self, run: Callable[..., Sequence[Any]], device: torch.device, name: str, consuming: bool) -> None:
        self.run, self.device, self.name, self.consuming = run, device, name, consuming
        self.seen: dict[Any, dict[int, int]] = {}  # the addresses that have never changed
        self.recordings: dict[Any, Recording] = {}
        self.attempts_left = 2 * MAX_RECORDINGS

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        inputs = arguments[0] if self.consuming else arguments
        with _lock, torch.no_grad():
            recording = None if cuda.is_recording() else self._recording_for(inputs)
            if recording:
                return recording.replay(inputs)
        return self.run(*arguments)

    def _recording_for(self, inputs: Sequence[Any]) -> Recording | None:
        # Guards, or the forward's shapes, have fixed all but a gradient's strides.
        tensors = {at: x for at, x in enumerate(inputs) if isinstance(x, torch.Tensor)}
        sizes = [
            x.stride() if at in tensors else x for at, x in enumerate(inputs) if self.consuming or at not in tensors
        ]
        key = (cuda.stream(self.device), *sizes)
        recording = self.recordings.get(key)
        if recording and all(inputs[at].data_ptr() == address for at, address in recording.addresses.items()):
            return recording
        addresses, before = {at: x.data_ptr() for at, x in tensors.items()}, self.seen.get(key)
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
        try:
            self.attempts_left -= 1
            self.recordings[key] = self._record(inputs, self.seen[key], key[0])
        except RuntimeError as error:
            self.attempts_left = 0
            return self._refuse(f"recording failed: {error}")
        return self.recordings[key]

    def _record(self, inputs: Sequence[Any], addresses: dict[int, int], stream: int) -> Recording:
        with torch.inference_mode(False), torch.no_grad():  # or a later call could not write to the copies
            copies = {
                at: _like(x) for at, x in enumerate(inputs) if isinstance(x, torch.Tensor) and at not in addresses
            }
        fixed = [copies.get(at, x) for at, x in enumerate(inputs)]
        _copy(list(copies.values()), [inputs[at] for at in copies])
        siblings = _by_stream.setdefault((self.device, stream), weakref.WeakSet())
        sibling = next((recording.graph for recording in siblings), None)
        graph, outputs = cuda.record(
            lambda: self.run(*([list(fixed)] if self.consuming else fixed)), self.device, sibling
        )
        positions = {id(x): at for at, x in enumerate(fixed) if isinstance(x, torch.Tensor)}
        passed_on = {at: positions[id(x)] for at, x in enumerate(outputs) if id(x) in positions}
        recording = Recording(graph, addresses, copies, [None if id(x) in positions else x for x in outputs], passed_on)
        siblings.add(recording)
        return recording

    def _refuse(self, reason: str) -> Recording | None:
        explain_refusal(self.name, reason)
        return None


def explain_refusal(name: str, reason: str) -> None:
    log.stage("cudagraphs", lambda: f"{name} runs without a CUDA graph: {reason}")
