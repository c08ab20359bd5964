"""Runs a compiled forward and backward as one node of the autograd graph."""

from __future__ import annotations

import dataclasses
import pickle
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pycompile.diagnostics import log
from pycompile.diagnostics.progress import progress
from pycompile.diagnostics.stats import counters
from pycompile.errors import FinalFailure, ToolchainError
from pycompile.graph import Graph
from pycompile.graph.randomness import RandomState
from pycompile.recipes import Deferred
from pycompile.runtime import pickling, store
from pycompile.runtime.collector import collector_paused
from pycompile.tracing.modes import is_foreign_mode_active


@dataclasses.dataclass
class Training:
    calls: Deferred[Graph]  # the torch calls, for a replay
    forward: Callable[..., Sequence[Any]]
    make_backward: Deferred[Callable[[tuple[bool, ...]], Any]]  # from which gradients are absent
    places: list[tuple[str, int]]  # of the results, as `Result` has them
    differentiable: list[bool]
    sizes: list[int]  # positions among the inputs
    written: list[int]
    checked_inputs: list[int]  # eager keeps these, and refuses a backward once they have changed
    checked_results: list[int]
    draws_on: Sequence[torch.device] | None  # the GPUs, if it draws random numbers
    kernel_randomness: bool
    is_linear: bool  # whether the backward is known to be linear in the gradients, which pruning relies on
    is_stored: bool
    backwards: dict[tuple[bool, ...], Any] = dataclasses.field(default_factory=dict)
    name: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)  # of its backwards on disk

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        computed: list[bool] = []
        try:
            with torch.enable_grad():  # the graph may turn gradients on by itself
                return CompiledFunction.apply((self, computed), *inputs)
        except Exception as error:
            if computed:  # so it came from a hook on saved tensors
                raise FinalFailure from error
            raise

    def backward_for(self, absent: tuple[bool, ...]) -> Any:
        """None if only a replay will do."""
        if any(absent) and not self.is_linear:
            return None
        if absent not in self.backwards:
            try:
                with collector_paused():
                    self.backwards[absent] = self._load_or_build(absent)
            except Exception as error:
                self.backwards[absent], where = None, str(self.calls.get().nodes[0].origin)
                counters.eager_frames += 1
                cause = "toolchain" if isinstance(error, ToolchainError) else where
                log.warn_once(cause, f"pycompile runs the backward of {where} in eager: {error!r}")
        return self.backwards[absent]

    def _load_or_build(self, absent: tuple[bool, ...]) -> Any:
        name, before = f"backwards/{store.digest(self.name, absent)}", counters.fallbacks.copy()
        if self.is_stored and (data := store.read(name)):
            backward, fallbacks = pickle.loads(data)
            counters.fallbacks += fallbacks
            return backward
        with progress("a backward"):
            backward = self.make_backward.get()(absent)
        if self.is_stored:
            pickling.save(name, (backward, counters.fallbacks - before))
        return backward


class CompiledFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Training, list[bool]], *inputs: Any) -> tuple[Any, ...]:
        training, computed = call
        ctx.training, ctx.random_state = training, None if training.draws_on is None else RandomState(training.draws_on)
        ctx.inputs = (
            [x.clone() if position in training.written else x for position, x in enumerate(inputs)]
            if training.written
            else inputs
        )
        ctx.versions = [x._version if isinstance(x, torch.Tensor) and not x.is_inference() else 0 for x in ctx.inputs]
        outputs = training.forward(*inputs)
        computed.append(True)
        results, kept = outputs[: len(training.places)], outputs[len(training.places) :]
        checked = [inputs[at] for at in training.checked_inputs] + [results[at] for at in training.checked_results]
        ctx.kept_count = sum(isinstance(value, torch.Tensor) for value in kept)
        kept, ctx.learnt_sizes = kept[: ctx.kept_count], kept[ctx.kept_count :]
        ctx.save_for_backward(*kept, *checked)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *[x for x, wanted in zip(results, training.differentiable, strict=True) if not wanted]
        )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        training: Training = ctx.training
        arguments = list(ctx.saved_tensors[: ctx.kept_count])  # this is what raises on misuse
        inputs = ctx.inputs
        if inputs is None:
            raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True.")
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.inputs = None
        present = [tangent for tangent, wanted in zip(tangents, training.differentiable, strict=True) if wanted]
        # Anomaly detection is after the operator and the user's line, which a replay has.
        is_watched = torch.is_anomaly_enabled() or is_foreign_mode_active()
        is_plain = not (torch.is_grad_enabled() or is_watched or any(map(_is_unusual, present)))
        backward = training.backward_for(tuple(tangent is None for tangent in present)) if is_plain else None
        if backward is None:
            return None, *_replay(ctx, inputs, tangents)
        arguments = [
            *[inputs[at] for at in training.sizes],
            *arguments,
            *ctx.learnt_sizes,
            *[x for x in present if x is not None],
        ]
        del inputs
        ctx.maybe_clear_saved_tensors()
        with torch._C._DisableAutocast():
            return None, *backward(arguments)


def _is_unusual(tangent: torch.Tensor | None) -> bool:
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


def _replay(ctx: Any, inputs: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    training: Training = ctx.training
    if any(
        isinstance(x, torch.Tensor) and not x.is_inference() and x._version != old
        for x, old in zip(inputs, ctx.versions, strict=True)
    ):
        raise RuntimeError(
            "an input of compiled code was modified by an inplace operation before a backward that must run it again"
        )
    if any(ctx.needs_input_grad[1 + position] for position in training.written):
        raise RuntimeError(
            "compiled code that writes to an input that requires gradients cannot be differentiated twice"
        )
    from pycompile.autograd.replay import gradients_by_replay  # it needs the decompositions, which are slow to import

    return gradients_by_replay(
        training.calls.get(),
        inputs,
        training.written,
        training.places,
        tangents,
        ctx.random_state,
        training.kernel_randomness,
    )
