"""Finds the outputs that eager can backpropagate apart, from the autograd graph that torch builds on stand-ins.

A backward frees the tensors that its nodes saved. Two outputs depend on each other only if both lead to a node that
saved some: one that saves nothing, such as that of a sum, a cast or a view, can run any number of times.
"""

from __future__ import annotations

import bisect
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch.autograd.graph import Node as GradFn

from pycompile.graph.leafness import is_leaf
from pycompile.records import NamedTuple
from pycompile.tracing.saved_tensors import following, saves_tensors


class Group(NamedTuple):
    """Roots that must share a node of the autograd graph. Roots and leaves are given by position."""

    roots: list[int]
    leaves: dict[int, set[int]]  # those that the roots lead to, each with the places in `roots` of the ones that do
    saves_tensors: bool


def bits(mask: int) -> Iterator[int]:
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1


def reaching_roots(roots: Sequence[torch.Tensor]) -> dict[GradFn, int]:
    """For each node, a bit mask of the roots that lead to it. A node comes before those that it leads to."""
    masks: dict[GradFn, int] = {}
    for position, root in enumerate(roots):
        if not is_leaf(root) and root.grad_fn is not None:
            masks[root.grad_fn] = masks.get(root.grad_fn, 0) | 1 << position
    edges = dict[GradFn, list[GradFn]]()
    pending = list(masks)
    while pending:
        if (function := pending.pop()) not in edges:
            edges[function] = following(function)
            pending += edges[function]
    waiting = Counter(other for others in edges.values() for other in others)
    order = [function for function in masks if not waiting[function]]
    for function in order:
        for other in edges[function]:
            masks[other] = masks.get(other, 0) | masks[function]
            waiting[other] -= 1
            if not waiting[other]:
                order.append(other)
    return {function: masks[function] for function in order}


def shared_masks(reaching: dict[GradFn, int]) -> set[int]:
    """The masks of the nodes that save tensors."""
    found: set[int] = set()
    for function, mask in reaching.items():
        if mask not in found and saves_tensors(function):
            found.add(mask)
    return found


def _merged(masks: Iterable[int]) -> set[int]:
    """The unions of the masks that overlap."""
    merged: set[int] = set()
    for mask in masks:
        touched = {other for other in merged if other & mask}
        merged = merged - touched | {mask | sum(touched)}
    return merged


def independent_groups(roots: Sequence[torch.Tensor], leaves: dict[int, torch.Tensor]) -> list[Group]:
    reaching = reaching_roots(roots)
    by_identity = {id(function.variable): mask for function, mask in reaching.items() if hasattr(function, "variable")}
    leaf_masks = {position: by_identity.get(id(leaf), 0) for position, leaf in leaves.items()}
    saving = _merged(shared_masks(reaching))
    # Roots that save nothing can share a node, unless that would lead one of them to the history of another's leaves.
    by_leaves: dict[tuple[int, ...], int] = {}
    for root in bits((1 << len(roots)) - 1 - sum(saving)):
        key = tuple(position for position, mask in leaf_masks.items() if mask >> root & 1)
        by_leaves[key] = by_leaves.get(key, 0) | 1 << root
    groups = []
    for group in sorted((*saving, *by_leaves.values())):
        places = {root: place for place, root in enumerate(bits(group))}
        reached = {at: {places[root] for root in bits(mask & group)} for at, mask in leaf_masks.items() if mask & group}
        # A view that was taken without gradients leads nowhere, yet needs an edge in order to require them.
        groups.append(Group(list(places), reached or {at: set() for at in leaves}, group in saving))
    return groups


@dataclasses.dataclass(eq=False, repr=False)
class _Cluster:
    """Nodes of one segment that saved tensors tie together. Its masks are of roots."""

    entering: int  # those that lead into it
    affected: int  # those whose saved tensors a backward through all of it would free
    parent: _Cluster | None = None  # the cluster that it has been merged into

    def whole(self) -> _Cluster:
        top = self
        while top.parent:
            top.parent = top.parent.parent or top.parent
            top = top.parent
        return top


def separating_cuts(
    roots: Sequence[torch.Tensor],
    position_of: Callable[[GradFn], int],
    cuts: Iterable[int],
    may_cut: Callable[[int], bool],
) -> Iterator[int]:
    """The calls before which to cut, besides `cuts`, so that a third root does not tie two independent ones together.

    `position_of` gives the call that made a node, or -1 for an input's history, which is taken to save tensors.
    """
    reaching = reaching_roots(roots)
    nodes = sorted((x for x in reversed(reaching) if not hasattr(x, "variable")), key=position_of)
    saving = {function for function in nodes if position_of(function) < 0 or saves_tensors(function)}
    dependent = [0] * len(roots)
    for mask in {reaching[function] for function in saving}:
        for root in bits(mask):
            dependent[root] |= mask
    if len(_merged(dependent) - {0}) == len(set(dependent) - {0}):
        return
    affected: dict[GradFn, int] = {}
    clusters: dict[GradFn, _Cluster] = {}
    starts = sorted([0, *cuts])
    start = -1
    for function in nodes:
        position = position_of(function)
        earlier = following(function)
        affected[function] = reaching[function] if function in saving else 0
        for other in earlier:
            affected[function] |= affected.get(other, 0)
        start = max(start, starts[max(bisect.bisect(starts, position) - 1, 0)])
        tied = {clusters[other].whole() for other in earlier if other in clusters and position_of(other) >= start}
        cluster = _Cluster(reaching[function], affected[function])
        for part in tied:
            cluster.entering |= part.entering
            cluster.affected |= part.affected
        is_new = all((part.entering, part.affected) != (cluster.entering, cluster.affected) for part in tied)
        is_tangled = is_new and any(cluster.affected & ~dependent[root] for root in bits(cluster.entering))
        if is_tangled and position > start and may_cut(position):
            yield (start := position)
            tied = set()
            cluster = _Cluster(reaching[function], affected[function])
        for part in tied:
            part.parent = cluster
        if tied or function in saving:
            clusters[function] = cluster
