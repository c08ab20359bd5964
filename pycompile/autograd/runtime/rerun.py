"""Backwards that run their forward again: compiled, as for `create_graph`, or else in eager.

`ctx` is always that of a `CompiledFunction`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from pycompile.autograd.runtime.footprint import Footprint
from pycompile.autograd.runtime.rerun_variants import Request
from pycompile.autograd.runtime.settings import Settings, settings_applied, unguarded_settings
from pycompile.autograd.runtime.wrappers import requiring_grad
from pycompile.diagnostics import log
from pycompile.diagnostics.stats import counters
from pycompile.graph.randomness import RandomState
from pycompile.records import NamedTuple

C: Any = torch._C
Tangents = Sequence[torch.Tensor | None]


class Snapshot(NamedTuple):
    """What it takes to run one call of the forward again."""

    inputs: Sequence[Any]  # with a copy or a `Footprint` of each that it writes to
    random_state: RandomState | None
    unguarded_settings: Settings


def version_of(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None or tensor.is_inference() else tensor._version


def is_unusual(tangent: torch.Tensor | None) -> bool:
    if tangent is None:
        return False
    is_dense = type(tangent) in (torch.Tensor, torch.nn.Parameter) and tangent.layout == torch.strided
    return (
        not is_dense
        or not torch._C._has_storage(tangent)
        or tangent._is_zerotensor()
        or tangent.is_neg()
        or tangent.is_conj()
    )


def without_lazy_bits(tangent: torch.Tensor | None) -> torch.Tensor | None:
    """A gradient that is a conjugated or negated view, with its values in memory."""
    return tangent.resolve_conj().resolve_neg() if type(tangent) is torch.Tensor else tangent


def checked_snapshot(ctx: Any, snapshot: Snapshot | None, absent: Sequence[bool]) -> Snapshot:
    """The forward's snapshot, if the inputs that matter are as they were."""
    training, backward, sizes, *_ = ctx.parts
    if snapshot is None:  # an earlier backward let go of the inputs, whose values do not matter to this node
        from pycompile.autograd.runtime.replay import blank_inputs

        return Snapshot(blank_inputs(training.calls.get(), sizes, training.requires_grad), None, unguarded_settings())
    for position, version in zip(backward.depends_on, ctx.versions, strict=True):
        if version_of(snapshot.inputs[position]) != version and backward.needs(position, absent):
            raise RuntimeError(
                "an input of compiled code was modified by an inplace operation "
                "before a backward that must run it again"
            )
    return snapshot


def _requires_grad(ctx: Any) -> list[bool]:
    """By input, as it was in the forward."""
    training, backward, *_ = ctx.parts
    flags = list(training.requires_grad)
    for position, needs_grad in zip(backward.leaves, ctx.needs_input_grad[1:], strict=True):
        flags[position] = needs_grad
    return flags


def _restored(snapshot: Snapshot) -> list[Any]:
    return [x.restored() if type(x) is Footprint else x for x in snapshot.inputs]


def _is_wanted(following: torch.autograd.graph.Node | None) -> bool:
    """Whether the running backward has a use for the gradient that goes to this node."""
    try:
        return following is not None and C._will_engine_execute_node(following)
    except RuntimeError:  # it is a leaf that `autograd.grad` was asked for
        return True


def run_forward_again(ctx: Any, snapshot: Snapshot, tangents: Tangents) -> Tangents:
    """The gradients by a compiled backward that includes the forward, or failing that by a replay."""
    training, backward, *_ = ctx.parts
    found = _run_compiled(ctx, snapshot, tangents)
    if not isinstance(found, str):
        return found
    if not backward.is_replayed:
        backward.is_replayed = True
        counters.eager_frames += 1
        log.stage("eager", lambda: f"the backward of {training.calls.get().nodes[0].origin} runs in eager: {found}")
    return replay_in_eager(ctx, snapshot, tangents)


def _run_compiled(ctx: Any, snapshot: Snapshot, tangents: Tangents) -> Tangents | str:
    """The gradients, or the reason why compiled code cannot give them."""
    training, backward, sizes, *_ = ctx.parts
    present = {root: x for root, x in zip(backward.roots, tangents, strict=True) if x is not None}
    if any(map(is_unusual, present.values())):
        return "a gradient is no plain dense tensor"
    if torch.is_inference_mode_enabled():
        return "it is called in inference mode"
    if not present:
        return "no gradient has arrived for a custom autograd Function"
    create_graph = torch.is_grad_enabled()
    flags = _requires_grad(ctx)
    inputs = _restored(snapshot)
    now = [getattr(x, "requires_grad", False) for x in inputs] if create_graph else flags
    toggled = () if now == flags else tuple([at for at, flag in enumerate(flags) if flag != now[at]])
    if not all(inputs[position].is_leaf for position in toggled):
        return "an input has got a history since the forward"
    edges = zip(backward.leaves, ctx.next_functions, strict=True)
    request = Request(
        tuple([(root, create_graph and x.requires_grad) for root, x in present.items()]),
        tuple([position for position, (node, _) in edges if now[position] and _is_wanted(node)]),
        tuple(flags),
        toggled,
        create_graph,
    )
    gradients = {}
    with settings_applied(training.settings_of(snapshot)), C._DisableAutocast():
        code = training.reruns.find(request, sizes) if request.leaves else None
        if isinstance(code, str):
            return code
        if code:
            random_numbers = snapshot.random_state.in_force() if snapshot.random_state else contextlib.nullcontext()
            with random_numbers, requiring_grad(inputs, request.tracked) if toggled else contextlib.nullcontext():
                found = code.run(*inputs, *[x.contiguous() for x in present.values()])
            gradients = dict(zip(code.leaves, found, strict=True))
    return [*map(gradients.get, backward.leaves)]


def replay_in_eager(ctx: Any, snapshot: Snapshot, tangents: Tangents) -> Tangents:
    from pycompile.autograd.runtime import replay  # it needs the decompositions, which are slow to import

    training, backward, *_ = ctx.parts
    graph = training.calls.get()
    create_graph = torch.is_grad_enabled()
    random_numbers = replay.same_random_numbers(graph, snapshot.random_state, training.kernel_randomness)
    with torch.inference_mode(False), settings_applied(training.settings_of(snapshot)), random_numbers:
        flags = _requires_grad(ctx)
        inputs, results = replay.run_again(graph, _restored(snapshot), flags, training.written, training.places)
    roots = [results[at] for at in backward.roots]
    leaves = [inputs[at] for at in backward.leaves]
    return replay.gradients(roots, tangents, leaves, create_graph)
