"""The tensors and integers that enter a graph, and which of their sizes are symbolic."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch

from pycompile.capture.guards import queries
from pycompile.capture.guards.checks import GuardKind, GuardSet, SizeConditions, TensorPattern
from pycompile.capture.guards.dynamism import Dynamism
from pycompile.capture.guards.sources import MISSING, Source, SourceKind
from pycompile.capture.interpreter.values import LazyValue
from pycompile.capture.python_types import is_plain_class, may_vary
from pycompile.errors import Unsupported
from pycompile.graph import Graph, Node, TensorMeta, leaves_of
from pycompile.graph.leafness import is_leaf
from pycompile.graph.modes import WithoutOverrides
from pycompile.runtime.extension import _C
from pycompile.symbolic.expr import Size, Symbol, hint, symbols
from pycompile.symbolic.node import to_torch
from pycompile.symbolic.real import SymbolicFloat, to_bits
from pycompile.symbolic.scope import Condition, Scope
from pycompile.tracing.dry_run import ShapeGuard
from pycompile.tracing.standin import StandIn, input_stand_in

MAX_SYMBOL = 2**62
UNSHARED = 4  # sizes that may well be equal by chance: see `_shared`
INDEX = re.compile(r"\[\d+\]")
MODULE_TABLES = ("._buffers", "['_buffers']", "._parameters", "['_parameters']")  # as the names of sources show them


class UnwritableInputs(Exception):
    """The graph writes to an input that shares memory with another, or to a view that autograd protects."""


class NewlyFixed(Exception):
    """The frame must be traced again: some numbers are no longer symbolic, or no longer share a symbol."""


class Inputs:
    """The graph's inputs: stand-ins for the frame's tensors, symbols for its numbers, and their guards."""

    def __init__(self, guards: GuardSet, scope: Scope, dynamism: Dynamism) -> None:
        self.guards = guards
        self.scope = scope
        scope.shape_guards = []
        self.dynamism = dynamism
        self.symbols: dict[Symbol, tuple[Source, int]] = {}
        self._tensors: dict[int, tuple[StandIn, Source, torch.Tensor]] = {}  # by the stand-in's id
        self._stand_ins: dict[int, StandIn] = {}  # by the real tensor's id
        self._forms: dict[int, dict[bool, Node | None]] = {}  # by the stand-in's id: see `set_requires_grad`
        self._outsides: dict[Source, StandIn] = {}
        self._families: dict[str, list[Size]] = {}  # see `_shared`
        self.derived: set[Source] = set()  # computed from numbers that vary
        self.wide: set[Source] = set()  # derived integers that may pass 64 bits, so Python does their arithmetic
        self._in_inference_mode = torch.is_inference_mode_enabled()  # the frame's, since tracing leaves that mode
        self._size_guards: list[Condition] = []
        self._checked_early = 0, 0  # how many of these, and of the scope's conditions

    @staticmethod
    def accepts(value: Any) -> bool:
        """Whether the value is a tensor that a graph can take as it is."""
        return is_plain_class(type(value)) and queries.is_dense(value)

    @property
    def in_inference_mode(self) -> bool:
        """Asking guards it. A trace that never does serves both that mode and `no_grad`."""
        source = self.guards.source(SourceKind.CALL, operand=torch.is_inference_mode_enabled)
        self.guards.add(GuardKind.EQUALS, source, operand=self._in_inference_mode)
        return self._in_inference_mode

    def source_of(self, value: object) -> Source | None:
        return self._tensors[id(value)][1] if id(value) in self._tensors else None

    def real(self, tensor: StandIn) -> torch.Tensor:
        return self._tensors[id(tensor)][2]

    def class_of(self, tensor: StandIn) -> type:
        return type(self._tensors[id(tensor)][2]) if id(tensor) in self._tensors else torch.Tensor

    def tensors(self) -> list[StandIn]:
        return [tensor for tensor, _, _ in self._tensors.values()]

    def set_requires_grad(self, tensor: StandIn, flag: bool) -> None:
        """The graph's input then requires gradients throughout. While the flag is off, calls get a detached alias.

        Its forms are the nodes of the two, by the flag, and first that with which the frame began.
        """
        forms = self._forms.setdefault(id(tensor), {not flag: tensor._node, flag: Node(None, (), {}, tensor._meta)})
        tensor.requires_grad_(flag)
        tensor._node = forms[flag]

    def changes_flag(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._forms

    def _join_forms(self, graph: Graph) -> None:
        used = {operand for node in graph.nodes for operand in node.operands} if self._forms else set()
        first = graph.nodes[0]
        for key, forms in self._forms.items():
            self._tensors[key][0]._node = forms[True]
            if (alias := forms[False]) is not None and alias in used:
                alias.target, alias.args = torch.Tensor.detach, (forms[True],)
                alias.provenance, alias.modes = first.provenance, first.modes
                graph.nodes.insert(0, alias)

    def thawed(self, graph: Graph) -> list[int]:
        """The positions of the graph's inputs that require gradients in it, and not when the frame begins."""
        nodes = {forms[True] for forms in self._forms.values() if next(iter(forms)) is False}
        return [position for position, node in enumerate(graph.inputs) if node in nodes]

    def _symbol(self, source: Source, value: int) -> Size:
        """A new symbol for an integer input. It excludes 0 and 1, which change what broadcasting and strides mean."""
        if source.name in self.dynamism.fixed:
            self.guards.add(GuardKind.EQUALS, source, operand=value)
            return value
        symbol = self.scope.new_symbol(value, low=2 if value > 0 else -math.inf)
        self.symbols[symbol] = source, value
        self._size_guards.append(Condition(symbol.expr - 2 if value > 0 else -symbol.expr - 1, ">="))
        return symbol.expr

    def specialize(self, refused: set[Symbol]) -> None:
        """Has the frame traced again with these as constants, if that can be done."""
        names = {self.symbols[symbol][0].name for symbol in refused if symbol in self.symbols}
        if not names <= self.dynamism.fixed:
            self.dynamism.fixed |= names
            raise NewlyFixed

    def integer(self, source: Source, value: int) -> int | torch.SymInt:
        varies = source in self.derived or self.dynamism.varies(source, value, from_start=source.is_argument)
        if not varies or value in (0, 1) or abs(value) > MAX_SYMBOL:
            self.guards.add(GuardKind.EQUALS, source, operand=value)
            return value
        self.guards.add(GuardKind.HAS_TYPE, source, operand=int)
        return to_torch(self._symbol(source, value))

    def require(self, condition: Condition) -> None:
        """Guards a condition that holds for the example."""
        self._size_guards.append(condition)

    def varies(self, lazy: LazyValue) -> bool:
        """Whether a float, a string made from one, a NumPy scalar or an integer too wide for a symbol changes."""
        kind = type(lazy.value)
        source = lazy.source
        if not may_vary(kind) or lazy.traced is not MISSING:
            return False
        if kind is int and abs(lazy.value) <= MAX_SYMBOL:
            return source in self.wide
        if source in self.derived:
            return True
        from_start = kind is int and source.is_argument
        return kind is not str and self.dynamism.varies(source, lazy.value, from_start=from_start)

    def real_number(self, lazy: LazyValue) -> object:
        """A float as an input of the graph. 0 and 1 stay constants where derivatives may take short cuts for them."""
        is_special = queries.is_special_float if torch.is_grad_enabled() else queries.is_huge_float
        special = self.guards.source(SourceKind.CALL, lazy.source, operand=is_special)
        self.guards.add(GuardKind.HAS_TYPE, lazy.source, operand=float)
        self.guards.add(GuardKind.EQUALS, special, operand=is_special(lazy.value))
        source = self.guards.source(SourceKind.CALL, lazy.source, operand=to_bits)
        if is_special(lazy.value) or source.name in self.dynamism.fixed:
            self.guards.add(GuardKind.EQUALS, lazy.source, operand=lazy.value)
            return lazy.value
        bits = to_bits(lazy.value)
        symbol = next((symbol for symbol, entry in self.symbols.items() if entry[0] is source), None)
        symbol = symbol or self.scope.new_symbol(bits, low=-math.inf)
        self.symbols[symbol] = source, bits
        return to_torch(SymbolicFloat(symbol.expr))

    def tensor(self, source: Source, real: torch.Tensor) -> StandIn:
        if (known := self._stand_ins.get(id(real))) is not None:
            self.guards.add(GuardKind.SAME, source, self._tensors[id(known)][1])
            return known
        meta = self._guarded_meta(source, real)
        tensor = input_stand_in(meta, real.requires_grad, is_leaf(real))
        tensor._node = Node(None, (), {}, meta)
        self._tensors[id(tensor)] = tensor, source, real
        self._stand_ins[id(real)] = tensor
        return tensor

    def outside_of(self, source: Source, wrapper: torch.Tensor) -> StandIn:
        """A tensor with the metadata of a wrapper subclass. It is no input: the graph takes the inner tensors."""
        if source not in self._outsides:
            self._outsides[source] = input_stand_in(self._guarded_meta(source, wrapper), wrapper.requires_grad)
        return self._outsides[source]

    def _guarded_meta(self, source: Source, real: torch.Tensor) -> TensorMeta:
        meta = self._meta(source, real)
        sizes, strides = (tuple(n if isinstance(n, int) else -1 for n in part) for part in (meta.shape, meta.strides))
        self.guards.add(
            GuardKind.TENSOR, source, operand=TensorPattern(real.dtype, real.device, sizes, strides, real.requires_grad)
        )
        return meta

    def _meta(self, source: Source, real: torch.Tensor) -> TensorMeta:
        def part(method: Callable[..., object], dim: int) -> Source:
            method = method if is_plain_class(type(real)) else WithoutOverrides(method)
            return self.guards.source(
                SourceKind.ITEM, self.guards.source(SourceKind.CALL, source, operand=method), operand=dim
            )

        marked = getattr(real, "_dynamo_dynamic_indices", ())
        is_state = type(real) is not torch.Tensor or any(table in source.name for table in MODULE_TABLES)
        shape: list[Size] = list(real.shape)
        for dim, size in enumerate(real.shape):
            varies = self.dynamism.varies(source, size, dim, real.ndim, from_start=not is_state) or dim in marked
            if varies and size > 1 and not isinstance(real, torch.nn.Parameter):
                own = self._symbol(part(torch.Tensor.size, dim), size)
                shape[dim] = own if marked else self._shared(source, f"size {dim}", own)
        strides: list[Size] = list(real.stride())
        if shape != list(real.shape):
            products: dict[int, Size] = {0: 0, 1: 1}
            for dim in sorted(range(real.ndim), key=lambda dim: (real.stride(dim), -dim)):
                step = products.get(real.stride(dim))
                if step is None or not isinstance(step, int):
                    actual = self._symbol(part(torch.Tensor.stride, dim), real.stride(dim))
                    if step is None or source.name in self.dynamism.appended:
                        step = actual if marked else self._shared(source, f"stride {dim}", actual)
                    else:
                        self._size_guards.append(Condition(actual - step, "=="))
                strides[dim] = step
                products[hint(step * shape[dim])] = step * shape[dim]
        return TensorMeta(tuple(shape), real.dtype, real.device, tuple(strides))

    def _shared(self, tensor: Source, part: str, own: Size) -> Size:
        """The symbol to trace with. Tensors at like places in a long list, such as the KV caches of layers, share one.

        Their calls are then alike, and only the first is worked out. If their sizes ever differ, they stop sharing.
        """
        family = f"{INDEX.sub('[]', tensor.name)} {part}"
        if isinstance(own, int) or self.dynamism.setting is not None or family in self.dynamism.uneven:
            return own
        members = self._families.setdefault(family, [])
        members.append(own)
        if hint(own) != hint(members[0]):
            self.dynamism.uneven.add(family)
            if len(members) > UNSHARED + 1:
                raise NewlyFixed
        elif len(members) > UNSHARED:
            self._size_guards.append(Condition(own - members[UNSHARED - 1], "=="))
            return members[UNSHARED - 1]
        return own

    def check_addressed(self, base: StandIn) -> None:
        """Guards that an input starts at offset 0 of its storage, as its stand-in does."""
        offset = self.real(base).storage_offset()
        source = self.guards.source(SourceKind.CALL, self._tensors[id(base)][1], operand=torch.Tensor.storage_offset)
        self.guards.add(GuardKind.EQUALS, source, operand=offset)
        if offset:
            raise Unsupported("as_strided on an input that does not start at the beginning of its storage")

    def check_aligned(self, base: StandIn, itemsize: int) -> None:
        """Guards that an input can be viewed as elements of this size, as its stand-in can."""
        size = self.guards.source(SourceKind.CONSTANT, operand=itemsize)
        source = self.guards.source(SourceKind.CALL, self._tensors[id(base)][1], size, operand=queries.is_aligned)
        is_aligned = queries.is_aligned(self.real(base), itemsize)
        self.guards.add(GuardKind.EQUALS, source, operand=is_aligned)
        if not is_aligned:
            raise Unsupported("an input that starts inside an element of the wider dtype that it is viewed as")

    def connect(self, graph: Graph, has_gradients: bool) -> list[tuple[Source, object]]:
        """Gives the graph its inputs, and returns where each comes from, with its present value."""
        if not graph.nodes:
            return []
        self._join_forms(graph)
        used = {operand for node in graph.nodes for operand in node.operands}
        tensors = [entry for entry in self._tensors.values() if entry[0]._node in used]
        self._check_writes(tensors, has_gradients)
        for symbol in self.symbols:
            graph.add_input(symbol.expr)
        graph.inputs += [tensor._node for tensor, _, _ in tensors if tensor._node]
        return [*self.symbols.values(), *[(source, real) for _, source, real in tensors]]

    def _check_writes(self, tensors: list[tuple[StandIn, Source, torch.Tensor]], has_gradients: bool) -> None:
        """Guards that the inputs which the graph writes to may be written, and overlap no others.

        Views of one tensor share a version counter and a history, so to autograd even disjoint ones overlap.
        """
        ranked = sorted(tensors, key=lambda entry: not entry[0]._memory.writes)
        written = [entry for entry in ranked if entry[0]._memory.writes]
        for tensor, source, real in written:  # whether eager allows the write depends on these
            may_be_tracked = has_gradients and tensor.requires_grad
            if may_be_tracked and queries.is_protected_view(real):
                raise UnwritableInputs
            questions: list[Callable[[torch.Tensor], bool]] = []
            if real.requires_grad:
                questions.append(queries.is_leaf_or_its_view)
            if may_be_tracked:
                questions.append(queries.is_protected_view)
            for query in questions:
                self.guards.add(
                    GuardKind.EQUALS, self.guards.source(SourceKind.CALL, source, operand=query), operand=query(real)
                )
        if written:
            sources = [source for _, source, _ in written]
            allowed = self.guards.source(SourceKind.CALL, *sources, operand=queries.are_writable)
            self.guards.add(GuardKind.EQUALS, allowed, operand=True)
        if written and len(ranked) > 1:
            if _C.overlap(len(written), has_gradients, *[real for _, _, real in ranked]):
                raise UnwritableInputs
            how = [self.guards.source(SourceKind.CONSTANT, operand=x) for x in (len(written), has_gradients)]
            overlap = self.guards.source(
                SourceKind.CALL, *how, *[source for _, source, _ in ranked], operand=queries.overlap_of
            )
            self.guards.add(GuardKind.EQUALS, overlap, operand=False)

    def written(self, graph: Graph) -> list[bool]:
        """For each input of the graph, whether the graph writes to it."""
        nodes = {tensor._node for tensor, _, _ in self._tensors.values() if tensor._memory.writes}
        return [node in nodes for node in graph.inputs]

    def was_written(self, real: object) -> bool:
        """Whether the graph so far writes to this real tensor."""
        return id(real) in self._stand_ins and self._stand_ins[id(real)]._memory.writes > 0

    def may_write(self, base: StandIn) -> bool:
        """Whether eager allows a write to this input, as far as its stand-in cannot tell."""
        real = self.real(base)
        if real.is_inference():
            return self._in_inference_mode  # which `_check_writes` guards
        is_view_of_leaf = not is_leaf(real) and queries.is_leaf_or_its_view(real)
        return not (torch.is_grad_enabled() and is_view_of_leaf)

    def release(self) -> None:
        self._tensors.clear()

    def guard_sizes_so_far(self) -> None:
        """Checks the conditions on sizes here, ahead of a guard whose call may be costly or the user's."""
        own = self._size_guards  # both only grow
        decided = self.scope.conditions
        own_count, decided_count = self._checked_early
        new = [*own[own_count:], *islice(reversed(decided), len(decided) - decided_count)]
        self._checked_early = len(own), len(decided)
        if used := {symbol for condition in new for symbol in symbols(condition.size)}:
            self._guard_sizes(sorted(used), new)

    def finish(self) -> None:
        if self.symbols:
            self._guard_sizes(list(self.symbols), [*self._size_guards, *self.scope.conditions])
        for guard in leaves_of(ShapeGuard, self.scope.shape_guards):
            sizes = [self.symbols[symbol][0] for symbol in guard.symbols]
            self.guards.add(GuardKind.EQUALS, self.guards.source(SourceKind.CALL, *sizes, operand=guard), operand=True)
        self.scope.shape_guards = None

    def _guard_sizes(self, used: list[Symbol], conditions: list[Condition]) -> None:
        sources = [self.symbols[symbol][0] for symbol in used]
        self.guards.sizes(SizeConditions(tuple(used), tuple(conditions)), *sources)
