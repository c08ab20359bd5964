"""Loops and branches among torch calls. On stand-ins each is one call, and its backward another of the same kind.

A backward's body computes the forward's again from what it was given, and so is differentiable in turn.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, cast

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

from pycompile.errors import Unsupported
from pycompile.graph import Graph, Node, TensorMeta, map_leaves, nodes_in
from pycompile.graph.assumptions import add_checks
from pycompile.graph.nested import Branch, Nested, Scan, Sizes, Tensors, While, copy_in_order
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.node import from_torch
from pycompile.tracing.bodies import Derivative, Probe, drawn, input_metas, row_of
from pycompile.tracing.saved_tensors import history_of
from pycompile.tracing.standin import StandIn, meta_of
from pycompile.tracing.tracer import Tracer, node_of

MAX_PEELED = 3  # last trips, in which the set of carried tensors that have a gradient may still change

Gradients = list[torch.Tensor | None]


def _is_traced() -> bool:
    return isinstance(_get_current_dispatch_mode(), Tracer)


def _record(op: Nested, args: Sequence[object], metas: Sequence[TensorMeta]) -> Tensors:
    """New stand-ins for the results of a call, which goes into the tracer's graph, if it has one."""
    with _pop_mode_temporarily() as tracer:
        assert isinstance(tracer, Tracer)
        tracer.had_effect = True
        results = tuple(map(StandIn, metas))
        if tracer.graph is not None:
            add_checks(tracer.graph)
            call = tracer.graph.add(op, map_leaves(node_of, args), None, tuple(metas))
            for result, node in zip(results, nodes_in(tracer.graph.unpack(call)), strict=True):
                result._node = node
    return results


def _flags(tensors: Tensors) -> list[bool]:
    return [x.requires_grad and torch.is_grad_enabled() for x in tensors]


def _order(tensor: torch.Tensor) -> list[int]:
    meta = meta_of(tensor)
    return layouts.order_of(layouts.preserved(meta.shape, meta.strides))


class _Context(Protocol):
    """The `ctx` that autograd hands to `_Differentiated`."""

    differentiate: Callable[[Tensors, Gradients], Gradients]
    covers: Sequence[set[int]]
    saved_tensors: Tensors
    save_for_backward: Callable[..., None]
    mark_non_differentiable: Callable[..., None]
    set_materialize_grads: Callable[[bool], None]


class _Call(NamedTuple):
    """A call that autograd follows."""

    run: Callable[[], Tensors]
    flags: Sequence[bool]  # whether each result requires gradients
    saved: Callable[[Tensors], Tensors]  # given the results
    differentiate: Callable[[Tensors, Gradients], Gradients]  # given what was saved, and the results' gradients
    covers: Sequence[set[int]] = ()  # for each result of a loop: see `Probe.covered_by`


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, call: _Call, *operands: torch.Tensor) -> Tensors:
        results = call.run()
        ctx.differentiate, ctx.covers = call.differentiate, call.covers
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[x for x, flag in zip(results, call.flags, strict=True) if not flag])
        ctx.save_for_backward(*call.saved(results))
        return results

    @staticmethod
    def backward(ctx: _Context, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.differentiate(ctx.saved_tensors, list(grads))


def ties_among(roots: Tensors) -> list[tuple[list[int], list[int]]]:
    """For each result of a loop that the roots lead to: those that lead to the loop, and those that cover it."""
    reached: defaultdict[_Context, defaultdict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
    for place, root in enumerate(roots if len(roots) > 1 else ()):
        for node, result in (
            (root.grad_fn, root.output_nr),
            *[x for y in history_of([root]) for x in y.next_functions],
        ):
            if getattr(node, "_forward_cls", None) is _Differentiated and cast(_Context, node).covers:
                reached[cast(_Context, node)][result].add(place)
    ties = []
    for loop, places in reached.items():
        users = {place for found in places.values() for place in found}
        for result in places:
            covering = {x for other, found in places.items() if result in loop.covers[other] for x in found}
            ties += [(sorted(users), sorted(covering))] if covering != users else []
    return ties


class TracedWhile(While):
    """Nothing that it gives may require gradients, since its trips are not counted beforehand."""

    def __call__(self, goes_on: torch.Tensor, tensors: Tensors, sizes: Sizes) -> Tensors:
        if not _is_traced():
            return super().__call__(goes_on, tensors, sizes)
        return _record(self, (goes_on, tensors, sizes), input_metas(self, [*map(meta_of, tensors)])[: self.carried])


class TracedBranch(Branch):
    """As with `torch.cond` in eager, what only the other body uses gets a gradient of zeros."""

    def __call__(self, predicate: torch.Tensor, tensors: Tensors, sizes: Sizes) -> Tensors:
        if not _is_traced():
            return self._with_all_gradients(super().__call__(predicate, tensors, sizes), tensors)
        metas = input_metas(self, [*map(meta_of, tensors)])
        probes = [Probe(body, metas, _flags(tensors)) for body in self.bodies]
        results = [x._meta.like(x._meta.shape, order=o) for x, o in zip(probes[0].outputs, self.orders, strict=True)]

        def run() -> Tensors:
            return _record(self, (predicate, tensors, sizes), results)

        def differentiate(saved: Tensors, grads: Gradients) -> Gradients:
            return self._backward(probes, saved[0], saved[1:], sizes, grads)

        flags = [any(_flags(tensors)) and (x.dtype.is_floating_point or x.dtype.is_complex) for x in results]
        call = _Call(run, flags, lambda _: [predicate, *tensors], differentiate)
        return cast(Tensors, _Differentiated.apply(call, *tensors)) if any(flags) else run()

    @staticmethod
    def _with_all_gradients(results: Tensors, operands: Tensors) -> Tensors:
        """The results, plus the empty sum of each operand that requires gradients."""
        for operand in (x for x, flag in zip(operands, _flags(operands), strict=True) if flag):
            nothing = operand.reshape(-1)[:0].sum().real
            results = tuple(x - nothing.to(x) if x.is_floating_point() or x.is_complex() else x for x in results)
        return results

    def _backward(
        self, probes: Sequence[Probe], predicate: torch.Tensor, tensors: Tensors, sizes: Sizes, grads: Gradients
    ) -> Gradients:
        wanted = [at for at, x in enumerate(probes[0].inputs) if x.requires_grad]
        present = {at: grad for at, grad in enumerate(grads) if grad is not None}
        operands = [*tensors, *present.values()]
        bodies = []
        for body, probe in zip(self.bodies, probes, strict=True):
            derivative = Derivative()
            inputs = derivative.inputs([meta_of(x)._replace(offset=0) for x in operands])
            numbers = derivative.inputs([x.meta for x in body.inputs[len(tensors) :]])
            replay = derivative.replay(body, [*inputs[: len(tensors)], *numbers], wanted, {})
            given = zip(present, inputs[len(tensors) :], strict=True)
            seeds = [(replay.outputs[at], seed) for at, seed in given if probe.outputs[at].requires_grad]
            found = derivative.gradients(seeds, [replay.inputs[at] for at in wanted])
            derivative.graph.outputs = [
                x or derivative.add(torch.zeros_like, inputs[at]) for at, x in zip(wanted, found, strict=True)
            ]
            bodies.append(derivative.graph)
        op = TracedBranch(bodies=bodies, orders=[_order(tensors[at]) for at in wanted], is_needed=False)
        results = dict(zip(wanted, op(predicate, operands, sizes), strict=True))
        return [results.get(at) for at in range(len(tensors))]


class TracedScan(Scan):
    """With gradients, it also stacks what each trip was carried, and the results of its products and draws."""

    def __call__(self, first: int, count: int, tensors: Tensors, sizes: Sizes) -> Tensors:
        if not _is_traced():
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
        call = _Call(
            lambda: noting._run(probe, first, count, tensors, sizes),
            flags=[x.requires_grad and at < given + self.carried for at, x in enumerate(probe.outputs)],
            saved=lambda results: [*results[given:], *tensors[self.carried :]],
            differentiate=backward.gradients,
            covers=[probe.covered_by([at]) | {at} for at in range(len(probe.outputs))],
        )
        return cast(Tensors, _Differentiated.apply(call, *tensors))[:given]

    def _probe(self, tensors: Tensors) -> Probe:
        """A run in which each carried tensor requires gradients if it does in any trip."""
        metas, flags = input_metas(self, [*map(meta_of, tensors)]), _flags(tensors)
        while True:
            probe = Probe(self.bodies[0], metas, flags)
            gained = [at for at in range(self.carried) if probe.outputs[at].requires_grad and not flags[at]]
            if not gained or not torch.is_grad_enabled():
                return probe
            flags = [flag or at in gained for at, flag in enumerate(flags)]

    def _run(self, probe: Probe, first: int, count: int, tensors: Tensors, sizes: Sizes) -> Tensors:
        stacks = [x._meta.like((from_torch(count), *x._meta.shape)) for x in probe.outputs[self.carried :]]
        return _record(
            self, (first, count, tensors, sizes), [*[x._meta for x in probe.inputs[: self.carried]], *stacks]
        )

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
        return operand._meta.like(operand._meta.shape, order=_order(operand))

    def run(self, start: int, count: int, state: Gradients) -> Gradients:
        """The gradients of the forward's operands, over so many rows."""
        loop = self.loop
        inputs = loop.probe.inputs
        given = [state[at] if at < len(state) else None for at in self.carried]
        initial = [_zeros(inputs[at]) if x is None else x for at, x in zip(self.carried, given, strict=True)]
        op = TracedScan(
            bodies=[self.body],
            orders=[_order(inputs[at]) for at in self.carried],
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
