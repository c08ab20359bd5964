"""The dispatch mode under which torch's own code runs on stand-ins, and which can record the ATen calls it makes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Sequence
from typing import cast

import torch
from torch._ops import OpOverload

from pycompile.errors import Unsupported
from pycompile.graph import Graph, Node, TensorMeta, leaves, leaves_of, map_leaves
from pycompile.graph.assumptions import add_checks
from pycompile.graph.custom_operators import is_collective
from pycompile.graph.ir import Immediate, Meta, Unpacked, is_custom_operator, is_sequence
from pycompile.graph.modes import DispatchMode
from pycompile.graph.operators import Operator, Target
from pycompile.graph.strided_draw import StridedDraw
from pycompile.prims.registry import DECOMPOSITIONS
from pycompile.symbolic import strides as layouts
from pycompile.symbolic.expr import total
from pycompile.symbolic.node import from_torch, to_torch
from pycompile.symbolic.real import SymbolicFloat
from pycompile.symbolic.scope import at_most, current_scope, less, same_shape, specialize
from pycompile.tracing import recurrent, schemas, subclasses
from pycompile.tracing.constants import bound_for_gpu, folded, is_small
from pycompile.tracing.fakes import infer_custom
from pycompile.tracing.library_shapes import REVEALING
from pycompile.tracing.matmul import symbolic_matmul
from pycompile.tracing.rewrites import note_nonzero, rewrite_for
from pycompile.tracing.schemas import aten
from pycompile.tracing.shapes import infer
from pycompile.tracing.standin import NO_DATA_MESSAGES, Memory, StandIn, extent, meta_of

# With the elementwise operators, these are the ones in which a float can vary without a new compilation.
TAKE_REALS = (
    *(aten.scalar_tensor.default, aten.full.default, aten.full_like.default, aten.new_full.default),
    aten.fill_.Scalar,
)
ACCUMULATING = (aten.addmm.out, aten.addmv.out, aten.baddbmm.out)  # in place, if `out` is their first operand
# One of these is among the calls of `scaled_dot_product_attention`, whichever kernel it chooses.
ATTENTION = frozenset(
    [getattr(aten, f"_scaled_dot_product_{name}_attention").default for name in ("flash", "efficient", "cudnn")]
    + [aten._scaled_dot_product_flash_attention_for_cpu.default, aten._safe_softmax.default]
)
# Before torch 2.14, these are how C++ that knows nothing of symbols asks for sizes, even of a transform's wrapper.
SIZE_QUERIES = {aten.size.default: "shape", aten.stride.default: "strides"}
CURRENT_GPU = torch.device("cuda")
BOUNDS = frozenset({int, torch.SymInt, type(None)})  # of a slice

Args = tuple[object, ...]
Kwargs = dict[str, object]


class Tracer(DispatchMode):
    """Answers ATen calls on stand-ins with new stand-ins, and records them if it is given a graph."""

    def __init__(self, graph: Graph | None = None) -> None:
        super().__init__()
        self.graph = graph
        self.touched: list[Memory] = []  # what was written to or addressed, for the caller to look through
        self.had_effect = self.met_custom_operator = self.met_attention = False
        self.met_wrapper = self.met_draw = False
        self.conjugates: list[tuple[Memory, Memory]] = []  # of copies that eager would have made views, and of what
        self.from_factory: StandIn | None = None
        self._matmuls: list[contextlib.AbstractContextManager[object]] = []

    @property
    def has_only_computed(self) -> bool:
        """Whether the calls so far have left no trace but their results."""
        return not (self.had_effect or self.touched or self.conjugates or self.met_custom_operator or self.met_wrapper)

    def __enter__(self) -> Tracer:
        self._matmuls.append(symbolic_matmul())
        self._matmuls[-1].__enter__()
        return super().__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            super().__exit__(kind, error, traceback)
        finally:
            self._matmuls.pop().__exit__(None, None, None)
        if isinstance(error, RuntimeError) and any(message in str(error) for message in NO_DATA_MESSAGES):
            raise Unsupported("an operator reads sizes from a tensor's values") from error

    def __torch_dispatch__(
        self, func: OpOverload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        try:
            classes = subclasses.wrapper_classes(types)
            self.met_wrapper |= bool(classes) or func.name() == subclasses.DEFERRED_WAIT
            if self.met_wrapper:
                return self._dispatch_among_wrappers(classes, func, args, kwargs or {})
            return self._dispatch(func, args, kwargs or {})
        except Unsupported as unsupported:
            if self.graph is not None:
                unsupported.at(self.graph.provenance)
            raise

    def _dispatch_among_wrappers(self, classes: Sequence[type], func: OpOverload, args: Args, kwargs: Kwargs) -> object:
        """Hands a call to the wrapper subclasses among its arguments, and traces those that their code makes."""
        if subclasses.is_on_fakes():
            return func(*args, **kwargs)
        if subclasses.is_dispatched_natively(classes):
            return NotImplemented
        replacement = functools.partial(subclasses.dispatch_to_wrappers, classes, func) if classes else None
        if replacement := replacement or subclasses.spelled_out(func):
            torch._C._push_on_torch_dispatch_stack(self)
            try:
                return replacement(*args, **kwargs)
            finally:
                torch._C._pop_torch_dispatch_stack(None)
        return self._dispatch(func, args, kwargs)

    def call(self, op: OpOverload, *args: object, **kwargs: object) -> StandIn:
        """Traces a call that gives one tensor."""
        return _tensor(self._dispatch(op, args, kwargs))

    def call_several(self, op: OpOverload, *args: object) -> Sequence[StandIn]:
        """Traces a call that gives a list or a tuple of tensors."""
        return leaves_of(StandIn, self._dispatch(op, args, {}))

    def call_opaque(self, op: Operator, args: Args, metas: list[TensorMeta]) -> list[StandIn]:
        """Traces a call of an operator of ours, which gives new tensors like these."""
        self.had_effect = True
        self.met_custom_operator |= is_custom_operator(op)
        if self.graph is None:
            return leaves_of(StandIn, _results(None, metas))
        add_checks(self.graph)
        call = self.graph.add(op, map_leaves(node_of, args), None, metas)
        return leaves_of(StandIn, _results(self.graph.unpack(call), metas))

    def note_writes(self, written: Sequence[StandIn]) -> None:
        for tensor in written:
            tensor._memory.writes += 1
            self.touched.append(tensor._memory)

    def record_writes(self, op: Operator, args: Args, written: Sequence[StandIn]) -> None:
        """Traces a call of an operator of ours, whose results are the new values of these tensors."""
        self.had_effect = True
        self.note_writes(written)
        if self.graph is not None:
            add_checks(self.graph)
            self.graph.add(op, map_leaves(node_of, args), None, [tensor._meta for tensor in written])

    def _dispatch(self, func: OpOverload, args: Args, kwargs: Kwargs) -> object:
        """Most calls only give a tensor, and are like an earlier one. Those need not go through all the rules again."""
        key = None if self.from_factory is not None else outline_of(func, args, kwargs)
        if key is None or (known := current_scope().memo.get(key)) is None:
            return self._dispatch_by_rules(func, args, kwargs, key)
        meta, is_view = cast(tuple[TensorMeta, bool], known)
        result = StandIn(meta, _tensor(args[0])._memory if is_view else None)
        if self.graph is not None:
            result._node = cast(Node, self._record(func, args, kwargs, meta))
        return result

    def _dispatch_by_rules(self, func: OpOverload, args: Args, kwargs: Kwargs, key: Hashable | None) -> object:
        if func is aten.lift_fresh.default and not isinstance(args[0], StandIn):
            return self._adopt(args[0])
        if field := SIZE_QUERIES.get(func):
            return [specialize(from_torch(size)) for size in getattr(meta_of(cast(torch.Tensor, args[0])), field)]
        args, kwargs = map_leaves(self._adopt, (args, kwargs))
        if kwargs.get("device") == CURRENT_GPU:  # capture guards which one that is
            kwargs = kwargs | {"device": torch.device("cuda", torch.cuda.current_device())}
        if literals := bound_for_gpu(func, args, kwargs):  # so that no trace of them is left on the CPU
            args = tuple(map_leaves(lambda x: self._adopt(literals[id(x)]) if id(x) in literals else x, args))
        rewrite = rewrite_for(self, func, args, kwargs)
        self.from_factory = None
        if rewrite:
            return rewrite.replace(self, *args, **kwargs)
        if func not in TAKE_REALS and not _decomposes_pointwise(_functional(func, args)):
            args, kwargs = map_leaves(_with_fixed_float, (args, kwargs))
        if torch.Tag.inplace_view in func.tags:
            return self._restride(func, args, kwargs)
        if written := schemas.written_names(func, args):
            if _is_strided_draw(func, args, written):
                return self._draw(func, args, kwargs)
            return self._write(func, args, kwargs, written)
        meta = _infer(func, args, kwargs)
        viewed = _tensor(args[0])._memory if schemas.is_view(func) else None
        if func is aten.as_strided.default:
            assert viewed is not None and isinstance(meta, TensorMeta)
            self._address(viewed, meta)
        result = _results(self._record(func, args, kwargs, meta), meta, viewed)
        tensors = leaves_of(StandIn, result)
        for tensor, value in zip(tensors, folded(func, args, kwargs, tensors), strict=False):
            tensor._constant = value
        if isinstance(result, StandIn):
            if func is aten.nonzero.default:
                note_nonzero(self, _tensor(args[0]), result)
            self.from_factory = result if schemas.is_factory(func) else None
            if key is not None and result._constant is None and _only_gives_a_tensor(func):
                current_scope().memo[key] = meta, viewed is not None
        return result

    def _adopt(self, leaf: object) -> object:
        """Our form of an argument. A real tensor can only be a literal that this very call made, and is recorded."""
        if isinstance(leaf, StandIn) or not isinstance(leaf, torch.Tensor):
            return from_torch(leaf)
        if leaf.layout != torch.strided or leaf.requires_grad:
            raise Unsupported("a call made a tensor that cannot be a constant")
        meta = TensorMeta((), leaf.dtype, leaf.device, ()).like(leaf.shape)
        result = _tensor(_results(self._record(aten.lift_fresh_copy.default, (leaf.contiguous(),), {}, meta), meta))
        result._constant = leaf.contiguous() if is_small(meta) else None
        return result

    def _record(self, op: OpOverload | StridedDraw, args: Args, kwargs: Kwargs, meta: Meta) -> Unpacked | None:
        self.had_effect |= meta is None or op in REVEALING or _may_draw(op)
        self.met_custom_operator |= is_custom_operator(op)
        self.met_attention |= op in ATTENTION
        self.met_draw |= torch.Tag.nondeterministic_seeded in op.tags
        if self.graph is None:
            return None
        add_checks(self.graph)
        return self.graph.unpack(
            self.graph.add(_as_run(op), map_leaves(node_of, args), map_leaves(node_of, kwargs), meta)
        )

    def _address(self, memory: Memory, view: TensorMeta) -> None:
        if view.dtype != memory.layout.dtype or not at_most(extent(view), extent(memory.layout)):
            raise Unsupported("as_strided reaches outside the tensor it is given")
        if not layouts.is_dense(memory.layout.shape, memory.layout.strides):
            raise Unsupported("as_strided on a tensor with gaps or overlaps")
        memory.addressed = True
        self.touched.append(memory)

    def _restride(self, op: OpOverload, args: Args, kwargs: Kwargs) -> StandIn:
        tensor = _tensor(args[0])
        twin = schemas.out_of_place(op)
        if op is aten.detach_.default and not tensor.requires_grad:
            return tensor
        if isinstance(twin, schemas.OnCopies) or not schemas.is_view(twin):
            raise Unsupported(f"{op} changes a tensor's storage")
        if tensor._memory.is_input and tensor is tensor._memory.base:
            raise Unsupported(f"{op} changes the shape of an input in place")
        view = _tensor(self._dispatch(twin, args, kwargs))
        tensor._restride(view._meta)
        tensor._node = view._node
        tensor._constant = None
        return tensor

    def _draw(self, op: OpOverload, args: Args, kwargs: Kwargs) -> StandIn:
        target = _tensor(args[0])
        layout = target._meta
        meta = layout._replace(strides=layouts.preserved(layout.shape, layout.strides), offset=0)
        node = self._record(StridedDraw(op), (target, layout.strides, *args[1:]), kwargs, meta)
        return self.call(aten.copy_.default, target, _results(node, meta))

    def _write(self, op: OpOverload, args: Args, kwargs: Kwargs, written: Sequence[str]) -> object:
        arguments = schemas.named_arguments(op, args, kwargs)
        operands = leaves_of(StandIn, arguments)
        if op in ACCUMULATING and _are_one(args[0], arguments["out"]):
            operands = operands[1:]
        twin, twin_args, twin_kwargs = schemas.out_of_place_call(op, args, kwargs)
        if rewrite_for(self, twin, twin_args, twin_kwargs) and not any(x._memory.is_absent for x in operands):
            raise Unsupported(f"{op} writes to an `out` argument")
        inferred = _infer(twin, twin_args, twin_kwargs)
        results = tuple(inferred) if is_sequence(inferred) and isinstance(inferred, tuple) else (inferred,)
        new = results[: -len(written)]
        updates = results[-len(written) :]
        for name, update in zip(written, updates, strict=True):
            for target, meta in zip(leaves(arguments.get(name)), leaves(update), strict=True):
                if isinstance(target, StandIn):
                    assert isinstance(meta, TensorMeta)
                    _check_write(op, target, meta, operands, exact_dtype=name != "self")
                    target._memory.writes += 1
                    self.touched.append(target._memory)
        self.had_effect = True
        made = _results(self._record(op, args, kwargs, new), new)
        assert isinstance(made, tuple)
        fresh = iter(made)
        returned = [next(fresh) if name is None else arguments[name] for name in schemas.returned_arguments(op)]
        return schemas.as_returned(returned)


def outline_of(op: Target, args: Sequence[object], kwargs: Kwargs) -> Hashable | None:
    """All that the rules go by in a call, or None if it has arguments of the rarer kinds."""
    key: list[Hashable] = [id(op), *kwargs]
    for value in (*args, *kwargs.values()):
        items = value if isinstance(value, (list, tuple)) else (value,)
        if items is value:
            key.append((type(value), len(items)))
        for x in items:
            if type(x) is StandIn and x._constant is None and not x._memory.is_absent:
                key.append(x._meta)
            elif type(x) is int or x is None or x is ...:
                key.append(x)
            elif type(x) is torch.SymInt:
                key.append(from_torch(x))
            elif type(x) in (bool, float, str, torch.dtype, torch.memory_format):
                key.append(repr(x))
            elif type(x) is slice and BOUNDS.issuperset(map(type, (x.start, x.stop, x.step))):
                key.append((slice, from_torch(x.start), from_torch(x.stop), from_torch(x.step)))
            else:
                return None
    return tuple(key)


@functools.cache
def _only_gives_a_tensor(op: OpOverload) -> bool:
    """Whether a call that writes nothing leaves no other trace."""
    is_noted = op in (*REVEALING, *ATTENTION, *schemas.NOTICE_GRAD_MODE, aten.as_strided.default)
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return op.namespace == "aten" and not (is_noted or is_random or schemas.is_factory(op))


def _may_draw(op: OpOverload | StridedDraw) -> bool:
    """The CPU's flash attention is tagged as random, but refuses any dropout."""
    is_tagged = torch.Tag.nondeterministic_seeded in op.tags
    return is_tagged and op is not aten._scaled_dot_product_flash_attention_for_cpu.default


def _as_run(op: OpOverload | StridedDraw) -> Target:
    """What a graph calls for the operator."""
    if isinstance(op, OpOverload) and op in schemas.NOTICE_GRAD_MODE and torch.is_grad_enabled():
        return schemas.ForTraining(op)
    return recurrent.WithWeightBuffer(op) if op in recurrent.OPERATORS else op


def _is_strided_draw(op: OpOverload, args: Args, written: Sequence[str]) -> bool:
    is_draw = op.namespace == "aten" and torch.Tag.nondeterministic_seeded in op.tags and written == ("self",)
    if not is_draw:
        return False
    layout = _tensor(args[0])._meta
    return not layouts.is_contiguous(layout.shape, layout.strides)


def _decomposes_pointwise(op: OpOverload | schemas.OnCopies) -> bool:
    return isinstance(op, OpOverload) and op in DECOMPOSITIONS and DECOMPOSITIONS[op].pointwise


def _functional(op: OpOverload, args: Args) -> OpOverload | schemas.OnCopies:
    return schemas.out_of_place(op) if schemas.written_names(op, args) else op


def _tensor(value: object) -> StandIn:
    """An argument or a result that the operator's schema says is a tensor."""
    assert isinstance(value, StandIn), f"expected a tensor, not {value}"
    return value


def _with_fixed_float(leaf: object) -> object:
    return float(leaf) if isinstance(leaf, SymbolicFloat) else leaf


def _infer(op: OpOverload | schemas.OnCopies, args: Args, kwargs: Kwargs) -> Meta:
    metas = map_leaves(_meta_or_same, (args, kwargs))
    if isinstance(op, OpOverload) and is_custom_operator(op) and not (is_collective(op) or schemas.is_view(op)):
        return infer_custom(op, *metas, Tracer())
    return infer(op, *metas)


def _meta_or_same(leaf: object) -> object:
    return leaf._meta if isinstance(leaf, StandIn) else leaf


def _results(nodes: Unpacked | None, meta: Meta, viewed: Memory | None = None) -> object:
    """The stand-ins and numbers that a call gives. `nodes` is None if no graph is being recorded."""
    if is_sequence(meta):
        parts = nodes if isinstance(nodes, tuple) else [None] * len(meta)
        results = [_results(part, item, viewed) for part, item in zip(parts, meta, strict=True)]
        return results if isinstance(meta, list) else tuple(results)
    if not isinstance(meta, TensorMeta):
        return to_torch(meta)
    assert not isinstance(nodes, tuple)
    tensor = StandIn(meta, viewed)
    tensor._node = nodes
    return tensor


def _check_write(
    op: OpOverload, target: StandIn, new: TensorMeta, operands: Sequence[StandIn], exact_dtype: bool
) -> None:
    old = target._meta
    fits = new.dtype == old.dtype or (not exact_dtype and torch.can_cast(new.dtype, old.dtype))
    if not fits or not same_shape(old.shape, new.shape) or old.dtype != target._memory.layout.dtype:
        raise Unsupported(f"the result of {op} does not fit the tensor it is written to")
    if any(layouts.may_overlap(meta.shape, meta.strides) for meta in (old, target._memory.layout)):
        raise Unsupported(f"{op} writes to a tensor whose elements share memory")
    sharing = [operand._meta for operand in operands if operand._memory is target._memory]
    if sharing.count(old) > 1 and not _reads_in_step(op):
        raise Unsupported(f"{op} reads memory that it also writes")
    for other in sharing:
        meets = other != old and less(other.offset, extent(old)) and less(old.offset, extent(other))
        if meets and not _interleaved(old, other):
            raise Unsupported(f"{op} reads memory that it also writes")


def _are_one(a: object, b: object) -> bool:
    return _tensor(a)._memory is _tensor(b)._memory and _tensor(a)._meta == _tensor(b)._meta


def _reads_in_step(op: OpOverload) -> bool:
    """Whether an operand may be the very tensor written. Other operators refuse that, or read their own writes."""
    is_elementwise = torch.Tag.pointwise in op.tags or _decomposes_pointwise(schemas.out_of_place(op))
    return is_elementwise or op is aten.copy_.default or op.namespace != "aten" or "_foreach" in op.name()


def _interleaved(a: TensorMeta, b: TensorMeta) -> bool:
    """Whether two views, such as columns of one matrix, keep to separate parts of every row."""
    for period in {step for size, step in zip(a.shape, a.strides, strict=True) if size != 1}:
        spans = []
        for view in (a, b):
            inner = [(n - 1) * step for n, step in zip(view.shape, view.strides, strict=True) if step % period != 0]
            spans.append((view.offset % period, view.offset % period + total(inner)))
        (a_first, a_last), (b_first, b_last) = spans
        if less(a_last, period) and less(b_last, period) and (less(a_last, b_first) or less(b_last, a_first)):
            return True
    return False


def node_of(value: object) -> Node | Immediate:
    """What a graph holds for a leaf of a torch call's arguments."""
    return value._node if isinstance(value, StandIn) else from_torch(value)  # type: ignore[return-value]


StandIn.trace_view = lambda *call: Tracer().__torch_dispatch__(*call)
