"""Records torch calls on wrapper subclasses, whose own code runs on stand-ins for their inner tensors."""

from __future__ import annotations

import contextlib
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from pycompile.capture.guards.snapshots import snapshot
from pycompile.capture.interpreter.heap import Effect
from pycompile.capture.interpreter.native_code import guarding_sources
from pycompile.capture.interpreter.recorder import QUERIES, Recorder, left_out, with_simplest_numbers
from pycompile.capture.python_types import is_library_module, name_of
from pycompile.errors import Unsupported
from pycompile.graph import Node, leaves, leaves_of, map_leaves, map_nodes
from pycompile.graph.assumptions import add_checks
from pycompile.graph.gradients import run_engine
from pycompile.graph.ir import is_sequence
from pycompile.graph.wrappers import (
    Blank,
    Carriers,
    Flat,
    Rewrap,
    Structure,
    Unwrap,
    Wrap,
    flatten,
    is_wrapper,
    unflatten,
    witness_of,
)
from pycompile.records import NamedTuple
from pycompile.symbolic.expr import Expr, symbols
from pycompile.symbolic.node import from_torch
from pycompile.tracing.standin import Memory, StandIn, meta_of
from pycompile.tracing.tracer import Tracer, node_of

REMEDY = "Keep this use of the subclass out of the compiled code."


class Use(NamedTuple):
    """A wrapper that was put together for one call, from the parts of an instance that the program holds."""

    instance: Tensor
    wrapper: Tensor
    node: Node
    flat: Flat


def _fingerprint(structure: Structure | None) -> object:
    if structure is None:
        return None
    inner = {name: _fingerprint(part) for name, part in structure.inner.items()}
    return structure.cls, inner, snapshot((structure.objects, structure.context))


class Wrappers:
    """The wrappers of one trace."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._nodes: dict[int, tuple[Tensor, Node]] = {}  # by the wrapper's id
        self._uses: dict[int, Use] = {}  # likewise
        self._uses_by_memory: defaultdict[Memory, list[Use]] = defaultdict(list)  # of their inner tensors
        self._first_fields: dict[int, dict[str, object]] = {}  # by the wrapper's id
        self._versions: dict[int, int] = {}  # likewise: that of each use, after the last write that was noted
        self._tracked: list[Node] = []  # the calls that give new tensors with gradients
        self._outputs: list[Tensor] = []
        self._memories: set[Memory] = set()  # which a wrapper's code has had
        self._is_foreign = False  # whether one of the classes is not torch's
        self._first_step = 0
        self._first_origin: object = None

    @property
    def are_in_use(self) -> bool:
        return bool(self._nodes)

    @property
    def have_gradients(self) -> bool:
        return any(wrapper.requires_grad for wrapper, _ in self._nodes.values())

    def later_fields(self, wrapper: Tensor) -> dict[str, object]:
        """The attributes that the program has set on a wrapper that the graph computes."""
        first = self._first_fields[id(wrapper)]
        return {name: value for name, value in vars(wrapper).items() if name not in first or first[name] is not value}

    def is_part(self, wrapper: object, name: str) -> bool:
        """Whether the graph computes the wrapper with this attribute. Its later calls would not see another value."""
        return name in self._first_fields.get(id(wrapper), ())

    def is_traced(self, value: object) -> bool:
        """Whether the value is a wrapper that the graph computes."""
        return id(value) in self._nodes

    def put_together(self, instance: Tensor, flat: Flat, requires_grad: bool) -> Tensor:
        """A wrapper for one call. Each use gets its own, so that none is in the way when the graph is cut."""
        assert flat.structure is not None
        self._is_foreign |= not is_library_module(flat.structure.cls.__module__)
        wrapper = self._run(Tracer(), unflatten, flat, {})
        wrapper.requires_grad_(requires_grad and torch.is_grad_enabled())
        node = self._add(Wrap(flat.structure), map_leaves(node_of, ((flat.geometry, flat.tensors), {})), wrapper)
        self._recorder.stand_ins |= {x._node: x for x in leaves_of(StandIn, flat.tensors)}
        self._uses[id(wrapper)] = use = Use(instance, wrapper, node, flat)
        self._versions[id(wrapper)] = wrapper._version
        for tensor in leaves_of(StandIn, flat.tensors):
            self._uses_by_memory[tensor._memory].append(use)
        return wrapper

    def call(self, function: Any, args: Sequence[object], kwargs: dict[str, object]) -> object:
        """Like `Recorder.call`, for arguments that are ready."""
        recorder = self._recorder
        recorder.transforms.refuse("a tensor subclass")
        name = getattr(function, "__name__", "")
        given = leaves_of(Tensor, (args, kwargs))
        before = [(x, flatten(x)) for x in given]
        wanted_grad = [x.requires_grad for x in given]
        operands = [x for _, flat in before for x in leaves_of(StandIn, flat.tensors)]
        recorder.stand_ins |= {x._node: x for x in operands}
        nodes = map_leaves(self._node_of, (args, kwargs))
        versions = [x._version for x in given]
        known = len(recorder.scope.data_symbols)
        sequence_number = torch.autograd._get_sequence_nr()
        tracer = Tracer()
        try:
            result = self._run(tracer, function, args, kwargs)
        except Unsupported as unsupported:
            self.specialize([meta_of(x)[::3] for x in (*given, *operands)], map_leaves(from_torch, (args, kwargs)))
            unsupported.eager_raises = False  # the subclass may well need data
            raise
        if len(recorder.scope.data_symbols) > known or wanted_grad != [x.requires_grad for x in given]:
            raise Unsupported(f"{name_of(function)} on a subclass depends on values, or gives it a history in place")
        tensors = leaves_of(Tensor, result)
        inner = [x for tensor in tensors for x in flatten(tensor).tensors]
        recorder.admit(tracer, name, inner, inner, operands, [x.requires_grad for x in operands])
        self._memories.update(x._memory for x in leaves_of(StandIn, (operands, inner)))
        for tensor, flat in before:
            self._require_same_parts(name, tensor, flat)
        for (tensor, flat), version in zip(before, versions, strict=True):
            if flat.structure and tensor._version != version:
                self._note_write(flat)
        if tracer.had_effect or any(self._node_of(x) is None for x in tensors):
            node = self._add(function, nodes, result)
            if any(x.requires_grad and not any(x is y for y in given) for x in tensors):
                self._tracked.append(node)
            recorder.track(tensors, sequence_number)
        elif not tensors and name not in QUERIES and result is not NotImplemented:
            return left_out(function, result, must=True)
        add_checks(recorder.graph)
        if not tensors:
            return with_simplest_numbers(result)
        return self._uses[id(result)].instance if id(result) in self._uses else result

    def specialize(self, *sizes: object) -> None:
        """Has the frame traced again without the symbols in these sizes, if there are any."""
        found = leaves_of(Expr, map_leaves(from_torch, sizes))
        self._recorder.inputs.specialize({symbol for size in found for symbol in symbols(size)})

    def _run(self, tracer: Tracer, function: Any, args: Sequence[object], kwargs: dict[str, object]) -> Any:
        with guarding_sources(self._recorder.heap) if self._is_foreign else contextlib.nullcontext():
            return self._recorder.run(tracer, function, args, kwargs)

    def _node_of(self, value: object) -> object:
        return self._nodes.get(id(value), (None, None))[1] if is_wrapper(value) else node_of(value)

    def _add(self, function: object, arguments: object, result: object) -> Node:
        recorder = self._recorder
        if not self._first_step:
            self._first_step = recorder.stack.break_step
            self._first_origin = recorder.stack.origin()
        start = len(recorder.graph.nodes)
        recorder.add(function, arguments, result)
        node, *parts = recorder.graph.nodes[start:]
        values = [x for x in leaves(result) if x is not None]
        for part, value in zip(parts, values, strict=True) if is_sequence(result) else [(node, result)]:
            if isinstance(value, Tensor) and is_wrapper(value) and not self.is_traced(value):
                self._name(value, part)
        return node

    def _name(self, wrapper: Any, node: Node) -> None:
        """Gives a wrapper its node, and the inner tensors theirs, since the program may read them."""
        self._nodes[id(wrapper)] = wrapper, node
        self._first_fields[id(wrapper)] = dict(vars(wrapper))
        self._recorder.stand_ins[node] = wrapper
        for name in wrapper.__tensor_flatten__()[0]:
            member = getattr(wrapper, name)
            if isinstance(member, Tensor) and self._node_of(member) is None:
                self._add(getattr, ((node, name), {}), member)

    def _require_same_parts(self, name: str, tensor: Tensor, before: Flat) -> None:
        if id(tensor) in self._uses:
            after = flatten(tensor)
            are_same = all(map(operator.is_, before.tensors, after.tensors))
            if not are_same or before.geometry != after.geometry or before.structure != after.structure:
                raise Unsupported(f"{name} replaces the parts of a {type(tensor).__name__} in place")

    def _uses_sharing(self, flat: Flat) -> list[Use]:
        return [use for x in leaves_of(StandIn, flat.tensors) for use in self._uses_by_memory[x._memory]]

    def _note_write(self, written: Flat) -> None:
        """Moves the version of the instance that a wrapper is or views, and of its other uses: eager has only one.

        A write through `.data` shares its memory, but not its version.
        """
        uses = self._uses_sharing(written)
        moved = {id(x.instance): x.instance for x in uses if x.wrapper._version != self._versions[id(x.wrapper)]}
        wrappers = [use.wrapper for use in uses if id(use.instance) in moved]
        increment_version(wrappers)
        self._versions |= {id(wrapper): wrapper._version for wrapper in wrappers}
        for instance in moved.values():
            self._recorder.heap.effects.append(Effect(increment_version, (instance,)))

    def note_result(self, instance: Tensor) -> None:
        """A new wrapper that outlives the graph has no witness. It counts as written, so no backward may need it."""
        increment_version([use.wrapper for use in self._uses.values() if use.instance is instance])

    def take_apart(self, wrapper: Any) -> tuple[Rewrap, Flat]:
        """For a wrapper that outlives the graph: what puts it together again, and from which outputs."""
        flat = flatten(wrapper)
        self._require_constant(flat.structure)
        self._refuse_view_of_input(wrapper, flat)
        gradient = None
        if wrapper.requires_grad:
            expected = wrapper.detach
            if hasattr(wrapper, "__coerce_tangent_metadata__"):
                expected = lambda: wrapper.detach().__coerce_tangent_metadata__()  # noqa: E731
            gradient = flatten(self._run(Tracer(), expected, (), {})).structure
            if not all(x.is_floating_point() for x in flat.tensors):
                raise self._refusal(f"a {type(wrapper).__name__} with a gradient and integer parts outlives the graph")
            self._refuse_later_uses(wrapper)
            self._outputs.append(wrapper)
        else:  # no copy is made, and there is no witness: see `note_result`
            increment_version([wrapper, *[use.wrapper for use in self._uses_sharing(flat)]])
        with torch.enable_grad():
            tensors = self._run(Tracer(), Unwrap(gradient), (wrapper,), {})
            self._add(Unwrap(gradient), ((self._node_of(wrapper),), {}), tensors)
        return Rewrap(flat.structure, gradient), flat._replace(tensors=tensors)

    def _refuse_view_of_input(self, output: Tensor, flat: Flat) -> None:
        """An output is put together with a new version counter, so a write through it would not move the input's."""
        inputs = [use.wrapper for use in self._uses_sharing(flat) if self._recorder.heap.source_of(use.instance)]
        versions = [x._version for x in inputs]
        with torch.autograd._unsafe_preserve_version_counter(output):
            increment_version([output])
            if versions != [x._version for x in inputs]:
                raise self._refusal(f"a result is a view of an input that is a {type(output).__name__}")

    def _refuse_later_uses(self, output: Tensor) -> None:
        """A hook on an output sees the gradients of the calls that use it only if those are in a later graph."""
        made = self._nodes[id(output)][1]
        for node in self._tracked:
            if made in node.operands:
                self._first_step, self._first_origin = node.provenance.break_step, node.origin
                raise self._refusal(f"a {type(output).__name__} with a gradient is both a result and used further")

    def _require_constant(self, structure: Structure | None) -> None:
        try:
            _fingerprint(structure)
        except (TypeError, RecursionError) as error:
            self._recorder.inputs.specialize(set(self._recorder.inputs.symbols))
            raise self._refusal(f"the metadata of a subclass cannot be a constant: {error}") from None

    def _refusal(self, cause: str) -> Unsupported:
        """A graph break at the first call on a wrapper."""
        self._recorder.stack.break_step = self._first_step
        unsupported = Unsupported(cause, REMEDY)
        unsupported.origin = self._first_origin
        return unsupported

    def connect_gradients(self) -> None:
        """Gives carriers to the inputs that are wrappers, and to the plain ones whose gradients are."""
        if not self._nodes:
            return
        recorder = self._recorder
        graph = recorder.graph
        outputs = [recorder.stand_ins[node] for node in graph.output_nodes if node in recorder.stand_ins]
        roots = [x for x in outputs if x.requires_grad]
        self._refuse_views([*roots, *self._outputs], outputs)
        present = set(graph.nodes)
        uses = [use for use in self._uses.values() if use.wrapper.requires_grad]
        if not present.issuperset(use.node for use in uses):
            raise self._refusal("a subclass that requires gradients is used inside control flow")
        plain = [x for x in recorder.inputs.tensors() if x.requires_grad]
        gradients = self._gradients(roots, [*[use.wrapper for use in uses], *plain])
        made: list[tuple[Tensor, object, list[StandIn]]] = []
        for use, gradient in zip(uses, gradients, strict=False):
            if gradient is not None:
                self._connect(use.node, use.instance, gradient, made)
        for tensor, gradient in zip(plain, gradients[len(uses) :], strict=True):
            if gradient is not None and is_wrapper(gradient):
                self._connect(self._rerouted(tensor, outputs), tensor, gradient, made)
        if recorder.tracked:
            self._add_witnesses([use for use in self._uses.values() if use.node in present])

    def _add_witnesses(self, uses: Sequence[Use]) -> None:
        heap = self._recorder.heap
        for use in uses:
            if heap.source_of(use.instance):
                use.node.kwargs = {"witness": heap.realize(heap.guard_call(witness_of, use.instance))._node}

    def _refuse_views(self, roots: Sequence[Tensor], outputs: Sequence[StandIn]) -> None:
        """An output that shares memory is taken again as a view of its base, past the subclass's backward."""
        memories = [x._memory for x in (*outputs, *[y for x in self._outputs for y in flatten(x).tensors])]  # type: ignore[attr-defined]
        for tensor in leaves_of(StandIn, [flatten(root).tensors for root in roots]):
            memory = tensor._memory
            is_whole = tensor._meta.offset == 0 and tensor._meta.numel == memory.layout.numel
            if memory in self._memories and (memory.is_input or memories.count(memory) > 1 or not is_whole):
                raise self._refusal("a result with a gradient shares memory with a part of a tensor subclass")

    def _gradients(self, roots: Sequence[StandIn], targets: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """Runs the backward once, to learn what kind of tensor each gradient is."""
        if not (roots and targets):
            return [None] * len(targets)

        def backward() -> list[Tensor | None]:
            tangents = [StandIn(x._meta.like(x._meta.shape)) for x in roots]
            with torch._C._DisableAutocast():
                return [None if x is None else x.contiguous() for x in run_engine(roots, tangents, targets)]

        try:
            return self._run(Tracer(), backward, (), {})
        except Unsupported as unsupported:
            if "modified by an inplace operation" in unsupported.cause:
                raise self._refusal("a subclass that the backward needs is written to, or is a result") from None
            self._recorder.inputs.specialize(set(self._recorder.inputs.symbols))
            raise self._refusal(f"on a tensor subclass, {unsupported.cause}") from None

    def _rerouted(self, tensor: StandIn, outputs: Sequence[StandIn]) -> Node:
        """A node that takes the place of a plain input."""
        graph = self._recorder.graph
        if tensor._memory.writes or any(x._memory is tensor._memory for x in outputs):
            raise self._refusal("an input whose gradient is of a subclass is written to, or is viewed by a result")
        place, user = next((at, x) for at, x in enumerate(graph.nodes) if tensor._node in x.operands)
        assert user.modes is not None
        node = Node(Wrap(None), ((), [tensor._node]), {}, tensor._meta, user.provenance, user.modes._replace(grad=True))
        for user in graph.nodes[place:]:
            user.args, user.kwargs = map_nodes(lambda x: node if x is tensor._node else x, (user.args, user.kwargs))
        graph.nodes.insert(place, node)
        return node

    def _connect(
        self, node: Node, instance: Tensor, gradient: Tensor, made: list[tuple[Tensor, object, list[StandIn]]]
    ) -> None:
        """Adds carriers to a `Wrap`. The uses of one input share them if their gradients are alike."""
        heap = self._recorder.heap
        flat = flatten(gradient)
        self._require_constant(flat.structure)
        if not all(x.is_floating_point() for x in flat.tensors):
            raise self._refusal(f"a gradient is a {type(gradient).__name__} with integer parts")
        geometry = [[tuple(map(int, sizes)) for sizes in each] for each in flat.geometry]
        blanks = [Blank(tuple(map(int, x.shape)), x.dtype, x.device) for x in flat.tensors]
        key = _fingerprint(flat.structure), blanks
        carriers = next((found for owner, other, found in made if owner is instance and other == key), None)
        if carriers is None:
            carriers = [
                *map(heap.realize, heap.realize(heap.guard_call(Carriers(flat.structure, geometry, blanks), instance)))
            ]
            made.append((instance, key, carriers))
        assert isinstance(node.target, Wrap)
        node.target.gradient = flat.structure
        node.args = (*node.args, [x._node for x in carriers])
