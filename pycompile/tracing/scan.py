"""A loop among torch calls, and its backward: a loop in reverse that computes each trip again."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import cast

import torch

from pycompile.errors import Unsupported
from pycompile.graph import Graph, Node, TensorMeta
from pycompile.graph.nested import Scan, Sizes, Tensors, copy_in_order
from pycompile.records import NamedTuple
from pycompile.symbolic.node import from_torch
from pycompile.tracing.bodies import Derivative, Probe, drawn, input_metas, row_of
from pycompile.tracing.nested import (
    Context,
    Differentiated,
    Gradients,
    TracedCall,
    dense_order,
    gradient_flags,
    is_traced,
    record,
)
from pycompile.tracing.saved_tensors import history_of
from pycompile.tracing.standin import meta_of

MAX_PEELED = 3  # last trips, in which the set of carried tensors that have a gradient may still change


class TracedScan(Scan):
    """With gradients, it also stacks what each trip was carried, and the results of its products and draws."""

    def __call__(self, first: int, count: int, tensors: Tensors, sizes: Sizes) -> Tensors:
        if not is_traced():
            return super().__call__(first, count, tensors, sizes)
        probe = self._probe(tensors)
        if not any(x.requires_grad for x in probe.outputs):
            return self._run(probe, first, count, tensors, sizes)
        if not probe.can_keep_draws():
            raise Unsupported("gradients flow through a random call in a loop")
        given = len(probe.outputs)
        noting = self._noting(probe.kept_products(), probe.draws)
        probe = noting._probe(tensors)
        backward = _ScanBackward(noting, probe, first, count, sizes, given)
        call = TracedCall(
            lambda: noting._run(probe, first, count, tensors, sizes),
            flags=[x.requires_grad and at < given + self.carried for at, x in enumerate(probe.outputs)],
            saved=lambda results: [*results[given:], *tensors[self.carried :]],
            differentiate=backward.gradients,
            covers=[probe.covered_by([at]) | {at} for at in range(len(probe.outputs))],
        )
        return cast(Tensors, Differentiated.apply(call, *tensors))[:given]

    def _probe(self, tensors: Tensors) -> Probe:
        """A run in which each carried tensor requires gradients if it does in any trip."""
        metas, flags = input_metas(self, [*map(meta_of, tensors)]), gradient_flags(tensors)
        while True:
            probe = Probe(self.bodies[0], metas, flags)
            gained = [at for at in range(self.carried) if probe.outputs[at].requires_grad and not flags[at]]
            if not gained or not torch.is_grad_enabled():
                return probe
            flags = [flag or at in gained for at, flag in enumerate(flags)]

    def _run(self, probe: Probe, first: int, count: int, tensors: Tensors, sizes: Sizes) -> Tensors:
        stacks = [x._meta.like((from_torch(count), *x._meta.shape)) for x in probe.outputs[self.carried :]]
        return record(self, (first, count, tensors, sizes), [*[x._meta for x in probe.inputs[: self.carried]], *stacks])

    def _noting(self, products: Sequence[Node], draws: Sequence[Node]) -> TracedScan:
        """The same loop, whose body also gives the carried tensors as it found them, the products and the draws."""
        [body] = self.bodies
        noting = Derivative()
        noting.graph.provenance = body.provenance
        inputs = noting.inputs([x.meta for x in body.inputs])
        copies = [noting.add(torch.clone, x) for x in inputs[: self.carried]]  # which the body may write to
        new = dict(zip(body.inputs, [*copies, *inputs[self.carried :]], strict=True))
        marks = []
        for node in body.nodes:
            new[node] = noting.graph.add_like(node, new.__getitem__)
            marks += [noting.add(drawn, new[node])] if node in draws else []
        noting.graph.outputs = [*map(new.__getitem__, body.output_nodes), *inputs[: self.carried]]
        noting.graph.outputs += [*[new[node] for node in products if node not in draws], *marks]
        return dataclasses.replace(self, bodies=[noting.graph])


class _ScanBackward(NamedTuple):
    """The backward of a loop that `_noting` has made. `given` counts the results that the original one has."""

    op: TracedScan
    probe: Probe
    first: int
    trips: int
    sizes: Sizes
    given: int

    def gradients(self, saved: Tensors, grads: Gradients) -> Gradients:
        """Absent gradients stay absent, so the last trips run apart until the same carried tensors have one in each."""
        op = self.op
        state, seeds = grads[: op.carried], grads[op.carried :]
        pieces: list[tuple[int, Gradients]] = []
        left = self.trips
        while left > 0:
            if len(pieces) > MAX_PEELED:
                raise Unsupported("the gradients that a loop carries differ from trip to trip")
            count, found = self._last_trips(left, saved, state, seeds)
            state = found[: op.carried]
            pieces.append((count, found[op.carried :]))
            left = left - count
        counts, columns = [count for count, _ in pieces], [*zip(*[found for _, found in pieces], strict=True)]
        rows = [self._joined(column, counts) for column in columns[: op.scanned]]
        return [*state, *rows, *map(_total, columns[op.scanned :])]

    def _joined(self, parts: Sequence[torch.Tensor | None], counts: Sequence[int]) -> torch.Tensor | None:
        like = next((x for x in parts if x is not None), None)
        if like is None or len(parts) == 1:
            return like
        whole = [like.new_zeros(n, *like.shape[1:]) if x is None else x for x, n in zip(parts, counts, strict=True)]
        return torch.cat(whole if self.op.reverse else whole[::-1])

    def _last_trips(self, left: int, saved: Tensors, state: Gradients, seeds: Gradients) -> tuple[int, Gradients]:
        """Runs the backward of all the `left` trips, or of the last. It gives how many, and the operands' gradients."""
        op, probe = self.op, self.probe
        stacked = {op.carried + at: x for at, x in enumerate(seeds) if x is not None}
        present = {at for at, x in enumerate(state) if x is not None}
        harmless = probe.covered_by([*present, *stacked])
        step = _ScanStep(self, saved, present, stacked)
        if present < step.reached <= present | harmless:
            step = _ScanStep(self, saved, step.reached, stacked)
        count = left if step.reached == step.present else 1
        start = self.trips - left if op.reverse else left - count
        return count, step.run(start, count, state)


def _total(parts: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
    present = [x for x in parts if x is not None]
    return sum(present[1:], present[0]) if present else None


class _ScanStep:
    """The body of a loop's backward, for when the carried outputs at the positions in `present` have gradients.

    It carries their gradients, and the sums of those of the tensors that all trips share.
    """

    def __init__(
        self, loop: _ScanBackward, saved: Tensors, present: set[int], stacked: dict[int, torch.Tensor]
    ) -> None:
        op, probe = loop.op, loop.probe
        [body] = op.bodies
        self.loop, self.present = loop, present
        noted = len(probe.outputs) - loop.given
        self.rows = [*stacked.values(), *saved[: noted + op.scanned]]
        self.shared = saved[noted + op.scanned :]
        wanted = [at for at, x in enumerate(probe.inputs) if x.requires_grad]
        is_scanned = range(op.carried, op.carried + op.scanned).__contains__
        self.carried = [at for at in wanted if not is_scanned(at)]

        derivative = Derivative()
        state = dict(zip(self.carried, derivative.inputs([self._dense(at) for at in self.carried]), strict=True))
        rows = derivative.inputs([row_of(meta_of(x)) for x in self.rows])
        shared = derivative.inputs([meta_of(x)._replace(offset=0) for x in self.shared])
        numbers = derivative.inputs([x.meta for x in body.inputs[len(probe.inputs) :]])
        seeds = {at: state[at] for at in sorted(present)} | dict(zip(stacked, rows, strict=False))
        notes, scanned = rows[len(stacked) :][:noted], rows[len(stacked) + noted :]
        before = [derivative.add(copy_in_order, x, order) for x, order in zip(notes, op.orders, strict=False)]
        kept = dict(zip(body.output_nodes[loop.given + op.carried :], notes[op.carried :], strict=True))
        replay = derivative.replay(body, [*before, *scanned, *shared, *numbers], wanted, kept)
        pairs = [(replay.outputs[at], seed) for at, seed in seeds.items() if probe.outputs[at].requires_grad]
        grads = derivative.gradients(pairs, [replay.inputs[at] for at in wanted])

        found = {at: x for at, x in zip(wanted, grads, strict=True) if x is not None}
        self.found = list(found)
        self.reached = {at for at in found if at < op.carried}
        self.stacked = list(filter(is_scanned, found))
        for at in self.found:
            if at in state:
                state[at] = found[at] if at < op.carried else derivative.add(torch.add, state[at], found[at])
        derivative.graph.outputs = [*state.values(), *[found[at] for at in self.stacked]]
        self.body: Graph = derivative.graph

    def _dense(self, position: int) -> TensorMeta:
        operand = self.loop.probe.inputs[position]
        return operand._meta.like(operand._meta.shape, order=dense_order(operand))

    def run(self, start: int, count: int, state: Gradients) -> Gradients:
        """The gradients of the forward's operands, over so many rows."""
        loop = self.loop
        inputs = loop.probe.inputs
        given = [state[at] if at < len(state) else None for at in self.carried]
        initial = [_zeros(inputs[at]) if x is None else x for at, x in zip(self.carried, given, strict=True)]
        op = TracedScan(
            bodies=[self.body],
            orders=[dense_order(inputs[at]) for at in self.carried],
            carried=len(initial),
            scanned=len(self.rows),
            reverse=not loop.op.reverse,
            numbers=loop.op.numbers,
            is_needed=False,
        )
        operands = [*initial, *[x.narrow(0, start, count) for x in self.rows], *self.shared]
        results = op(loop.first + start, count, operands, loop.sizes)
        by_position = dict(zip([*self.carried, *self.stacked], results, strict=True))
        return [by_position[at] if at in self.found else None for at in range(len(inputs))]


def _zeros(like: torch.Tensor) -> torch.Tensor:
    return torch.zeros(like.shape, dtype=like.dtype, device=like.device)


def ties_among(roots: Tensors) -> list[tuple[list[int], list[int]]]:
    """For each result of a loop that the roots lead to: those that lead to the loop, and those that cover it."""
    reached: defaultdict[Context, defaultdict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
    for place, root in enumerate(roots if len(roots) > 1 else ()):
        for node, result in (
            (root.grad_fn, root.output_nr),
            *[x for y in history_of([root]) for x in y.next_functions],
        ):
            if getattr(node, "_forward_cls", None) is Differentiated and cast(Context, node).covers:
                reached[cast(Context, node)][result].add(place)
    ties = []
    for loop, places in reached.items():
        users = {place for found in places.values() for place in found}
        for result in places:
            covering = {x for other, found in places.items() if result in loop.covers[other] for x in found}
            ties += [(sorted(users), sorted(covering))] if covering != users else []
    return ties
