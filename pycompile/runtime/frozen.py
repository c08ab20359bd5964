"""What `freezing` does on each call: it keeps the results of a setup plan for as long as the weights are the same.

A weight is known by its storage and its offset there, since a conversion such as `.float()` gives the same `Parameter`
new storage. The storage is watched and not the tensor, because torch refuses to swap a tensor that has weak references.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from pycompile.records import NamedTuple

Plan = Callable[..., Sequence[object]]
Key = tuple[object, ...]  # the ids of the weights' storages, and then the offsets


class Prepared(NamedTuple):
    """The results of the setup plan for one set of weights."""

    versions: list[int]
    results: Sequence[object]
    watchers: list[weakref.ref[torch.UntypedStorage]]  # they drop this entry before an id can be reused


class Frozen:
    """A plan whose further inputs come from `setup`, which reads only the inputs at `positions`.

    It keeps an entry for each set of weights, since instances of a class share their code.
    """

    def __init__(self, setup: Plan, run: Plan, positions: Sequence[int]) -> None:
        self.setup = setup
        self.run = run
        self.positions = positions
        self.prepared: dict[Key, Prepared] = {}
        _instances.add(self)

    def __reduce__(self) -> tuple[type[Frozen], tuple[Plan, Plan, Sequence[int]]]:
        return Frozen, (self.setup, self.run, self.positions)

    def __call__(self, *inputs: torch.Tensor) -> Sequence[object]:
        weights = [inputs[position] for position in self.positions]
        storages = list(map(torch.Tensor.untyped_storage, weights))
        key = (*map(id, storages), *map(torch.Tensor.storage_offset, weights))
        versions = [weight._version for weight in weights]
        entry = self.prepared.get(key)
        if entry is None or entry.versions != versions:
            _watch_optimizers()
            forget = functools.partial(_forget, weakref.ref(self), key)
            watchers = [weakref.ref(storage, forget) for storage in storages]
            entry = self.prepared[key] = Prepared(versions, self.setup(*inputs), watchers)
        return self.run(*inputs, *entry.results)


_instances: weakref.WeakSet[Frozen] = weakref.WeakSet()


def _forget(owner: weakref.ref[Frozen], key: Key, storage: object) -> None:
    if frozen := owner():
        frozen.prepared.pop(key, None)


def forget_prepared(written: Iterable[torch.Tensor]) -> None:
    """Drops what was prepared from these tensors, after a write that moved no version counter."""
    entries = [(frozen, key) for frozen in list(_instances) for key in list(frozen.prepared)]
    if not entries:
        return
    storages = {id(tensor.untyped_storage()) for tensor in written if torch._C._has_storage(tensor)}
    for frozen, key in entries:
        if not storages.isdisjoint(key[: len(frozen.positions)]):
            frozen.prepared.pop(key, None)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    """Fused steps, and those through `.data`, move no version."""
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    forget_prepared(weight for weight in weights if weight.requires_grad or weight.grad is not None)
