"""Runs a compiled forward, and puts a node into the autograd graph for each of its backwards."""

from __future__ import annotations

import dataclasses
import functools
import operator
import pickle
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from torch.autograd import forward_ad

from pycompile.autograd.runtime.footprint import Footprint, Read
from pycompile.autograd.runtime.rerun import (
    Snapshot,
    checked_snapshot,
    is_unusual,
    replay_in_eager,
    run_forward_again,
    version_of,
    without_lazy_bits,
)
from pycompile.autograd.runtime.rerun_variants import RerunVariants, warn_of_failure
from pycompile.autograd.runtime.settings import Settings, guarded_settings, settings_applied, unguarded_settings
from pycompile.autograd.runtime.wrappers import ResultKind
from pycompile.diagnostics.progress import progress
from pycompile.diagnostics.stats import counters
from pycompile.errors import FinalFailure
from pycompile.graph import Graph
from pycompile.graph.convention import CompiledGraph, Fallbacks, GraphFunction
from pycompile.graph.randomness import RandomState
from pycompile.recipes import Deferred
from pycompile.records import NamedTuple
from pycompile.runtime.cache import pickling, store
from pycompile.runtime.collector import collector_paused
from pycompile.runtime.headroom import with_headroom
from pycompile.tracing.modes import is_foreign_mode_active
from pycompile.tracing.saved_tensors import checkpoint_hook, has_hooks, new_token

if TYPE_CHECKING:
    from pycompile.runtime.gpu.cuda_graphs import Replayed
    from pycompile.runtime.gpu.recordings import Loan

C: Any = torch._C
Picker = Callable[[tuple[Any, ...]], tuple[Any, ...]]
VERSION = operator.attrgetter("_version")


@dataclasses.dataclass(eq=False, repr=False)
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
    # A loop's backward takes zeros for absent gradients. Where it runs for any of the first roots of such a pair, that
    # is harmless only if one of the second has a gradient too. Both are places in `roots`.
    ties: list[tuple[list[int], list[int]]]
    kept_inputs: list[int | None]  # the input that each of `kept` is, if any
    runs_once: bool  # unless the graph is retained. One that saves nothing can always run again.
    code: dict[tuple[bool, ...], GraphFunction | None] = dataclasses.field(default_factory=dict)
    name: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)  # of its code on disk
    is_replayed: bool = False  # whether it has been counted among the frames that ran in eager

    def can_be_pruned(self, absent: Sequence[bool]) -> bool:
        return all(all(absent[x] for x in users) or not all(absent[x] for x in covers) for users, covers in self.ties)

    def watch(self, witnesses: Mapping[int, set[int]]) -> None:
        """Checks the version of each witness wherever that of one of its inner tensors is checked."""
        for witness, inner in witnesses.items():
            if not inner.isdisjoint(self.checked_inputs):
                self.checked_inputs.append(witness)
            if not inner.isdisjoint(self.depends_on):
                self.depends_on.append(witness)
            if inner <= self.needed_by.keys():
                self.needed_by[witness] = sorted({root for position in inner for root in self.needed_by[position]})

    def needs(self, position: int | None, absent: Sequence[bool]) -> bool:
        """Whether an input matters to the gradients that have arrived."""
        return position not in self.needed_by or not all(absent[root] for root in self.needed_by[position])


class Pickers(NamedTuple):
    """For a backward, functions that take what it needs from the forward's inputs followed by its outputs."""

    leaves: Picker
    roots: Picker
    saved: Picker  # what it keeps, and then what is only checked
    depends_on: Picker
    sizes: Picker
    learnt: Picker

    @classmethod
    def of(cls, training: Training, backward: Backward) -> Pickers:
        def outputs(positions: list[int]) -> list[int]:
            return [len(training.requires_grad) + position for position in positions]

        saved = [*outputs(backward.kept), *backward.checked_inputs, *outputs(backward.checked_results)]
        lists = backward.leaves, outputs(backward.roots), saved, backward.depends_on, training.sizes
        return cls(*map(_picker, (*lists, outputs(backward.learnt))))


def _picker(positions: Sequence[int]) -> Picker:
    """Gives a tuple, which `itemgetter` would not for one position. It is several times faster than a loop."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


@dataclasses.dataclass(eq=False, repr=False)
class Training:
    """A compiled graph whose results need gradients."""

    calls: Deferred[Graph]  # the torch calls, for a replay
    reruns: RerunVariants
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
            C._set_grad_enabled(False)
            random_state = None if self.draws_on is None else RandomState(self.draws_on)
            is_plain = not hasattr(self.forward, "lending")  # as a `Replayed` has, which the CPU never imports
            outputs, loan = (self.forward(*inputs), None) if is_plain else self._run_recorded(inputs)
            C._set_grad_enabled(True)  # the graph may turn gradients on by itself
            before = self._as_they_were(inputs, outputs) if self.overwritten else inputs
            return self._with_history(inputs, outputs, Snapshot(before, random_state, unguarded_settings()), loan)
        finally:
            C._set_grad_enabled(had_grad)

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

    def _run_recorded(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Loan | None]:
        """The outputs. A CUDA graph leaves most of those that are kept in its own memory, as a loan, and gives None."""
        forward = cast("Replayed", self.forward)
        if has_hooks():
            forward.explain("hooks take the tensors that it saves, as those of `checkpoint` do")
            return forward.run(*inputs), None
        return forward.lending(inputs, self._to_lend)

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
        values = (*inputs, *outputs)
        try:
            for backward, pick in self._nodes:
                call = self, backward, pick, values, snapshot, loan if loan and backward is self._borrower else None
                for position, root in zip(backward.roots, _apply(call, *pick.leaves(values))):  # noqa: B905
                    results[position] = root
        except Exception as error:  # it came from a hook on saved tensors
            raise FinalFailure from error
        return results

    @functools.cached_property
    def _nodes(self) -> list[tuple[Backward, Pickers]]:
        """It is first asked for by a forward, under the settings that the guards have checked."""
        self._guarded_settings = guarded_settings()
        return [(backward, Pickers.of(self, backward)) for backward in self.backwards]

    def settings_of(self, snapshot: Snapshot | None) -> Settings:
        return [*self._guarded_settings, *(snapshot.unguarded_settings if snapshot else unguarded_settings())]

    def code_for(self, backward: Backward, absent: tuple[bool, ...], snapshot: Snapshot | None) -> GraphFunction | None:
        """The backward's code, which is built when it is first needed, or None if the forward must run again."""
        if any(absent) and not (self.is_linear and backward.can_be_pruned(absent)):
            return None
        if absent not in backward.code:
            counters.fallbacks.update(self.prepare(backward, absent, self.settings_of(snapshot)))
        return backward.code[absent]

    def prepare(self, backward: Backward, absent: tuple[bool, ...], settings: Settings = ()) -> Fallbacks:
        """Gives the backward its code. That is built under the forward's `settings`, as it is stored with it."""
        try:
            with collector_paused(), settings_applied(settings):
                backward.code[absent], fallbacks = self._load_or_build(backward, absent)
        except Exception as error:
            backward.code[absent] = None
            warn_of_failure(self.calls.get(), error)
            return ()
        return fallbacks

    def _load_or_build(self, backward: Backward, absent: tuple[bool, ...]) -> tuple[GraphFunction, Fallbacks]:
        name = f"backwards/{store.digest(backward.name, absent)}"
        if self.is_stored and (data := store.read(name)):
            return pickle.loads(data)
        with progress("a backward"):
            code, _, fallbacks = with_headroom(backward.build.get(), absent)
        if self.is_stored:
            pickling.save(name, (code, fallbacks))
        return code, fallbacks


class CompiledFunction(torch.autograd.Function):
    """Gives results that are already computed their history. Only the inputs that they lead to are its arguments."""

    @staticmethod
    def forward(
        ctx: Any,
        call: tuple[Training, Backward, Pickers, tuple[Any, ...], Snapshot, Loan | None],
        *leaves: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        training, backward, pick, values, ctx.snapshot, ctx.loan = call
        saved = pick.saved(values)
        signature = None
        if backward.runs_once and checkpoint_hook():
            kept = saved[: len(backward.kept)]
            saved = (_packed(signature := _signature(backward, kept), kept),)
        elif backward.needed_by:
            ctx.saved_versions = _versions(saved)
        ctx.parts = training, backward, pick.sizes(values), pick.learnt(values), signature
        ctx.versions = _versions(pick.depends_on(values))
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        # Nodes that saved each other's very results would form a cycle, and a result may be an input itself.
        if len(training.backwards) > 1 or training.footprints:
            return tuple([root.detach() for root in pick.roots(values)])
        return pick.roots(values)

    @staticmethod
    def backward(ctx: Any, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        training, backward, sizes, learnt, signature = ctx.parts
        absent = tuple([tangent is None for tangent in tangents])
        present = [tangent for tangent in tangents if tangent is not None] if True in absent else tangents
        is_last = not C._autograd._get_current_graph_task_keep_graph()
        loan = ctx.loan
        if not present and training.is_linear:  # reached only because a later node has edges for all its results
            if is_last:
                ctx.loan = None
            return (None,) * (1 + len(backward.leaves))
        kept = _kept(ctx, backward, absent, signature) if backward.runs_once else ()
        snapshot = ctx.snapshot
        if snapshot is None and backward.runs_once:
            raise RuntimeError("Trying to backward through the graph a second time. Specify retain_graph=True.")
        if is_last:
            ctx.snapshot = ctx.loan = None
        # Anomaly detection is after the operator and the user's line, which a replay has.
        if torch.is_anomaly_enabled() or is_foreign_mode_active() or forward_ad._current_level >= 0:
            return None, *replay_in_eager(ctx, checked_snapshot(ctx, snapshot, absent), tangents)
        is_plain = not any(map(is_unusual, present))
        if not is_plain:
            tangents = tuple(map(without_lazy_bits, tangents))
            present = [tangent for tangent in tangents if tangent is not None]
            is_plain = not any(map(is_unusual, present))
        code = None
        if kept is not None and not torch.is_grad_enabled() and is_plain:
            code = backward.code.get(absent) or training.code_for(backward, absent, snapshot)
        if code is None or kept is None:
            return None, *run_forward_again(ctx, checked_snapshot(ctx, snapshot, absent), tangents)
        arguments = [*sizes, *kept, *learnt, *present]
        del snapshot, kept, present
        if backward.runs_once:
            ctx.maybe_clear_saved_tensors()
        if not (loan or C._is_any_autocast_enabled()):
            return None, *code(arguments)
        with C._DisableAutocast():
            if not loan:
                return None, *code(arguments)
            from pycompile.runtime.gpu.cuda_graphs import run_on_loan  # late, to shorten the CPU's warm start

            return None, *cast("Sequence[Any]", run_on_loan(code, arguments, loan, is_last))


# `Function.apply` would first look for transforms, which the guards have ruled out.
_apply = super(torch.autograd.Function, CompiledFunction).apply


def _signature(backward: Backward, kept: Sequence[torch.Tensor]) -> object:
    return backward.name, [x.shape for x in kept]


def _packed(signature: object, kept: Sequence[torch.Tensor]) -> torch.Tensor:
    """One token in place of the tensors, as a checkpoint's second pass may run another variant, which keeps others."""
    token = new_token()
    vars(token.untyped_storage())["contents"] = signature, [x.detach() for x in kept]  # it outlives the tensor object
    return token


def _kept(ctx: Any, backward: Backward, absent: Sequence[bool], signature: object) -> Sequence[torch.Tensor] | None:
    """None if a checkpoint has computed those of other code.

    It raises on misuse, as `saved_tensors` does, except for a change to an input that only absent gradients need.
    """
    try:
        saved = ctx.saved_tensors
    except RuntimeError:
        if signature or not backward.needed_by or any(x.unpack_hook for x in ctx._raw_saved_tensors):
            raise
        saved = [x.data for x in ctx._raw_saved_tensors]
        positions = [*backward.kept_inputs, *backward.checked_inputs, *[None] * len(backward.checked_results)]
        for tensor, version, position in zip(saved, ctx.saved_versions, positions, strict=True):
            if version_of(tensor) != version and backward.needs(position, absent):
                raise
    if not signature:
        return saved[: len(backward.kept)]
    found, kept = vars(saved[0].untyped_storage()).get("contents", (None, None))
    return kept if found == signature else None


def _versions(tensors: Sequence[torch.Tensor | None]) -> list[int]:
    try:
        return [*map(VERSION, tensors)]
    except (RuntimeError, AttributeError):  # an inference tensor has no version, and a loan leaves None
        return [*map(version_of, tensors)]
