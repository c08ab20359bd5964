"""Runs a compiled forward, and puts a node into the autograd graph for each of its backwards."""

from __future__ import annotations

import dataclasses
import functools
import pickle
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from pycompile.autograd.runtime.footprint import Footprint, Read
from pycompile.autograd.runtime.settings import Settings, current_settings, settings_applied
from pycompile.autograd.runtime.wrappers import ResultKind
from pycompile.diagnostics import log
from pycompile.diagnostics.progress import progress
from pycompile.diagnostics.stats import counters
from pycompile.errors import FinalFailure, ToolchainError
from pycompile.graph import Graph
from pycompile.graph.convention import CompiledGraph, Fallbacks, GraphFunction
from pycompile.graph.randomness import RandomState
from pycompile.recipes import Deferred
from pycompile.runtime.cache import pickling, store
from pycompile.runtime.collector import collector_paused
from pycompile.runtime.gpu.cuda_graphs import Replayed, run_on_loan
from pycompile.runtime.gpu.recordings import Loan
from pycompile.tracing.modes import is_foreign_mode_active
from pycompile.tracing.saved_tensors import checkpoint_hook, has_hooks, new_token


@dataclasses.dataclass
class Backward:
    """The backward of results that can be backpropagated apart from the others. Its lists hold positions."""

    build: Deferred[Callable[[tuple[bool, ...]], CompiledGraph]]  # from which gradients are absent
    roots: list[int]  # among the results
    leaves: list[int]  # among the inputs
    kept: list[int]  # among the forward's outputs: tensors,
    learnt: list[int]  # and sizes
    checked_inputs: list[int]  # eager keeps these, and refuses a backward once they have changed
    checked_results: list[int]
    depends_on: list[int]  # the inputs that a replay needs unchanged
    # The inputs that only some of the roots are computed from, with the places of those in `roots`. Such an input
    # may change before a backward of the other roots, as the weights of one head do before the backward of another.
    needed_by: dict[int, list[int]]
    kept_inputs: list[int | None]  # the input that each of `kept` is, if any
    runs_once: bool  # unless the graph is retained. One that saves nothing can always run again.
    code: dict[tuple[bool, ...], GraphFunction | None] = dataclasses.field(default_factory=dict)
    name: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)  # of its code on disk

    def needs(self, position: int | None, absent: Sequence[bool]) -> bool:
        """Whether an input matters to the gradients that have arrived."""
        return position not in self.needed_by or not all(absent[root] for root in self.needed_by[position])


class Snapshot(NamedTuple):
    """What a replay needs of one call of the forward."""

    inputs: Sequence[Any]  # with a copy or a `Footprint` of each that it writes to
    random_state: RandomState | None
    settings: Settings


@dataclasses.dataclass
class Training:
    """A compiled graph whose results need gradients."""

    calls: Deferred[Graph]  # the torch calls, for a replay
    forward: GraphFunction
    backwards: list[Backward]
    places: list[tuple[ResultKind, int]]  # of the results, as `Result` has them
    requires_grad: list[bool]  # by input
    sizes: list[int]  # positions among the inputs
    written: list[int]  # by this graph, or by a later segment of the same call
    overwritten: list[int]  # those among them whose old values a replay needs
    footprints: dict[int, list[Read]]  # of those among them that are not copied whole
    draws_on: Sequence[torch.device] | None  # the GPUs, if it draws random numbers
    kernel_randomness: bool
    is_linear: bool  # whether the backward is known to be linear in the gradients, which pruning relies on
    is_stored: bool

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        if self.written and any(inputs[at].is_inference() for at in self._saved_inputs):
            raise RuntimeError("an inference tensor cannot be saved")  # before any write, so that eager can take over
        had_grad = torch.is_grad_enabled()
        try:
            torch._C._set_grad_enabled(False)
            random_state = None if self.draws_on is None else RandomState(self.draws_on)
            outputs, loan = self._run_forward(inputs)
            torch._C._set_grad_enabled(True)  # the graph may turn gradients on by itself
            snapshot = Snapshot(self._as_they_were(inputs, outputs), random_state, current_settings())
            return self._with_history(inputs, outputs, snapshot, loan)
        finally:
            torch._C._set_grad_enabled(had_grad)

    def _as_they_were(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        before = list(inputs)
        try:
            for position in self.overwritten:
                reads = self.footprints.get(position)
                tensor = inputs[position]
                before[position] = tensor.clone() if reads is None else Footprint(tensor, reads, outputs)
        except Exception as error:  # there is no memory, and the forward may have written in place
            raise FinalFailure from error
        return before

    def _run_forward(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Loan | None]:
        """The outputs. A CUDA graph leaves most of those that are kept in its own memory, as a loan, and gives None."""
        if not isinstance(self.forward, Replayed):
            return self.forward(*inputs), None
        if has_hooks():
            self.forward.explain("hooks take the tensors that it saves, as those of `checkpoint` do")
            return self.forward.run(*inputs), None
        return self.forward.lending(inputs, self._to_lend)

    @functools.cached_property
    def _saved_inputs(self) -> list[int]:
        """Those that eager saves, but for the ones with gradients, which are no inference tensors."""
        return sorted({at for each in self.backwards for at in each.checked_inputs if not self.requires_grad[at]})

    @functools.cached_property
    def _borrower(self) -> Backward:
        """The one backward that gets the loan, which another might hold on to for long after that has run."""
        return max(self.backwards, key=lambda backward: len(backward.kept))

    @functools.cached_property
    def _to_lend(self) -> list[int]:
        shared = {position for other in self.backwards if other is not self._borrower for position in other.kept}
        return [position for position in self._borrower.kept if position not in shared]

    def _with_history(
        self, inputs: Sequence[Any], outputs: Sequence[Any], snapshot: Snapshot, loan: Loan | None
    ) -> list[Any]:
        results = list(outputs[: len(self.places)])
        try:
            for backward in self.backwards:
                call = self, backward, inputs, outputs, snapshot, loan if loan and backward is self._borrower else None
                roots = CompiledFunction.apply(call, *[inputs[at] for at in backward.leaves])
                for position, root in zip(backward.roots, roots, strict=True):
                    results[position] = root
        except Exception as error:  # it came from a hook on saved tensors
            raise FinalFailure from error
        return results

    def code_for(self, backward: Backward, absent: tuple[bool, ...], settings: Settings) -> GraphFunction | None:
        """The backward's code, which is built when it is first needed, or None if only a replay will do."""
        if any(absent) and not self.is_linear:
            return None
        if absent not in backward.code:
            counters.fallbacks.update(self.prepare(backward, absent, settings))
        return backward.code[absent]

    def prepare(self, backward: Backward, absent: tuple[bool, ...], settings: Settings = ()) -> Fallbacks:
        """Gives the backward its code. That is built under the forward's `settings`, as it is stored with it."""
        try:
            with collector_paused(), settings_applied(settings):
                backward.code[absent], fallbacks = self._load_or_build(backward, absent)
        except Exception as error:
            backward.code[absent] = None
            counters.eager_frames += 1
            where = str(self.calls.get().nodes[0].origin)
            cause = "toolchain" if isinstance(error, ToolchainError) else where
            log.warn_once(cause, f"pycompile runs the backward of {where} in eager: {error!r}")
            return ()
        return fallbacks

    def _load_or_build(self, backward: Backward, absent: tuple[bool, ...]) -> tuple[GraphFunction, Fallbacks]:
        name = f"backwards/{store.digest(backward.name, absent)}"
        if self.is_stored and (data := store.read(name)):
            return pickle.loads(data)
        with progress("a backward"):
            code, _, fallbacks = backward.build.get()(absent)
        if self.is_stored:
            pickling.save(name, (code, fallbacks))
        return code, fallbacks


class CompiledFunction(torch.autograd.Function):
    """Gives results that are already computed their history. Only the inputs that they lead to are its arguments."""

    @staticmethod
    def forward(
        ctx: Any,
        call: tuple[Training, Backward, Sequence[Any], Sequence[Any], Snapshot, Loan | None],
        *leaves: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        training, backward, inputs, outputs, snapshot, ctx.loan = call
        ctx.parts = (training, backward)
        ctx.snapshot = snapshot
        ctx.sizes = [inputs[at] for at in training.sizes], [outputs[at] for at in backward.learnt]
        ctx.versions = [_version(inputs[at]) for at in backward.depends_on]
        kept = [outputs[at] for at in backward.kept]
        ctx.signature = _signature(backward, kept) if backward.runs_once and checkpoint_hook() else None
        if ctx.signature:
            ctx.save_for_backward(_packed(ctx.signature, kept))
        else:
            saved = [
                *kept,
                *[inputs[at] for at in backward.checked_inputs],
                *[outputs[at] for at in backward.checked_results],
            ]
            ctx.save_for_backward(*saved)
            ctx.saved_versions = list(map(_version, saved)) if backward.needed_by else None
        ctx.set_materialize_grads(False)
        # Nodes that saved each other's very results would form a cycle, and a result may be an input itself.
        if len(training.backwards) > 1 or training.footprints:
            return tuple([outputs[at].detach() for at in backward.roots])
        return tuple([outputs[at] for at in backward.roots])

    @staticmethod
    def backward(ctx: Any, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        training, backward = ctx.parts
        absent = tuple([tangent is None for tangent in tangents])
        is_last = not torch._C._autograd._get_current_graph_task_keep_graph()
        loan = ctx.loan
        if all(absent) and training.is_linear:  # reached only because a later node has edges for all its results
            if is_last:
                ctx.loan = None
            return (None,) * (1 + len(backward.leaves))
        kept = _kept(ctx, backward, absent)
        snapshot = ctx.snapshot
        if snapshot is None and backward.runs_once:
            raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True.")
        if is_last:
            ctx.snapshot = ctx.loan = None
        # Anomaly detection is after the operator and the user's line, which a replay has.
        is_watched = torch.is_anomaly_enabled() or is_foreign_mode_active()
        is_plain = kept is not None and not (torch.is_grad_enabled() or is_watched or any(map(_is_unusual, tangents)))
        code = training.code_for(backward, absent, snapshot.settings if snapshot else ()) if is_plain else None
        if code is None or kept is None:
            return None, *_replay(ctx, snapshot, tangents)
        sizes, learnt = ctx.sizes
        arguments = [*sizes, *kept, *learnt, *[tangent for tangent in tangents if tangent is not None]]
        del snapshot, kept
        if backward.runs_once:
            ctx.maybe_clear_saved_tensors()
        with torch._C._DisableAutocast():
            return None, *(run_on_loan(code, arguments, loan, is_last) if loan else code(arguments))


def _signature(backward: Backward, kept: Sequence[torch.Tensor]) -> object:
    return backward.name, [x.shape for x in kept]


def _packed(signature: object, kept: Sequence[torch.Tensor]) -> torch.Tensor:
    """One token in place of the tensors, as a checkpoint's second pass may run another variant, which keeps others."""
    token = new_token()
    vars(token.untyped_storage())["contents"] = signature, [x.detach() for x in kept]  # it outlives the tensor object
    return token


def _saved(ctx: Any, backward: Backward, absent: Sequence[bool]) -> Sequence[torch.Tensor]:
    """Raises on misuse, as `saved_tensors` does, except for a change to an input that only absent gradients need."""
    try:
        return ctx.saved_tensors
    except RuntimeError:
        if ctx.signature or not backward.needed_by or any(x.unpack_hook for x in ctx._raw_saved_tensors):
            raise
        saved = [x.data for x in ctx._raw_saved_tensors]
        positions = [*backward.kept_inputs, *backward.checked_inputs, *[None] * len(backward.checked_results)]
        for tensor, version, position in zip(saved, ctx.saved_versions, positions, strict=True):
            if _version(tensor) != version and backward.needs(position, absent):
                raise
        return saved


def _kept(ctx: Any, backward: Backward, absent: Sequence[bool]) -> list[torch.Tensor] | None:
    """None if a checkpoint has computed those of other code."""
    saved = _saved(ctx, backward, absent) if backward.runs_once else ()
    if not ctx.signature:
        return list(saved[: len(backward.kept)])
    signature, kept = vars(saved[0].untyped_storage()).get("contents", (None, None))
    return kept if signature == ctx.signature else None


def _version(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None or tensor.is_inference() else tensor._version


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


def _replay(ctx: Any, snapshot: Snapshot | None, tangents: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    from pycompile.autograd.runtime import replay  # it needs the decompositions, which are slow to import

    training, backward = ctx.parts
    graph = training.calls.get()
    absent = [tangent is None for tangent in tangents]
    if snapshot is None:  # an earlier backward let go of the inputs, whose values do not matter to this node
        snapshot = Snapshot(replay.blank_inputs(graph, ctx.sizes[0]), None, current_settings())
    elif any(
        _version(snapshot.inputs[at]) != version and backward.needs(at, absent)
        for at, version in zip(backward.depends_on, ctx.versions, strict=True)
    ):
        raise RuntimeError(
            "an input of compiled code was modified by an inplace operation before a backward that must run it again"
        )
    requires_grad = list(training.requires_grad)
    for position, needs_grad in zip(backward.leaves, ctx.needs_input_grad[1:], strict=True):
        requires_grad[position] = needs_grad
    create_graph = torch.is_grad_enabled()
    random_numbers = replay.same_random_numbers(graph, snapshot.random_state, training.kernel_randomness)
    with torch.inference_mode(False), settings_applied(snapshot.settings), random_numbers:
        before = [x.restored() if isinstance(x, Footprint) else x for x in snapshot.inputs]
        inputs, results = replay.run_again(graph, before, requires_grad, training.written, training.places)
    roots = [results[at] for at in backward.roots]
    leaves = [inputs[at] for at in backward.leaves]
    return replay.gradients(roots, tangents, leaves, create_graph)
