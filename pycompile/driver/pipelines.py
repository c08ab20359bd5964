"""The ways of wiring the stages together, from a graph of torch calls to something that runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from pycompile.autograd import dialects
from pycompile.autograd.compiler import stage_calls
from pycompile.autograd.dialects import Compilers, ForwardCompiler
from pycompile.autograd.runtime.wrappers import keeping_random_state
from pycompile.diagnostics import log
from pycompile.errors import EagerByDesign
from pycompile.graph import Graph, Node, TensorMeta
from pycompile.graph.convention import Compilation, CompiledGraph, GraphFunction, InputUpdate, Staged
from pycompile.graph.fx import to_fx
from pycompile.graph.interpreter import Interpreter, call_target
from pycompile.graph.ir import Meta, filled_like
from pycompile.graph.leafness import is_leaf
from pycompile.graph.printer import print_graph
from pycompile.graph.randomness import gpus_of, preserve_rng_state
from pycompile.inductor.compiler import compile_prims, takes_regions
from pycompile.options import Options
from pycompile.prims.decompose import decompose, run_prim
from pycompile.runtime.updates import with_updates
from pycompile.symbolic.expr import Expr, hint
from pycompile.symbolic.node import to_torch
from pycompile.tracing.standin import StandIn
from pycompile.tracing.tracer import ATTENTION

FxCompiler = Callable[[torch.fx.GraphModule, list[object]], GraphFunction]
Pipeline = Callable[[Graph, Sequence[object], Options], Staged]


def _has_attention(graph: Graph) -> bool:
    return any(node.target in ATTENTION or any(map(_has_attention, node.subgraphs.values())) for node in graph.nodes)


def _to_prims(options: Options, graph: Graph) -> Graph:
    prims = decompose(graph, options.eager_random)
    for node in prims.nodes:  # a meta tensor that was only asked for its shape is dead by now
        if isinstance(node.meta, TensorMeta) and node.meta.device.type == "meta":
            raise EagerByDesign("a meta tensor").at(node.provenance)
    if _has_attention(prims):
        from pycompile.inductor.attention import simplify_attention  # late, to shorten other graphs' cold start

        prims = simplify_attention(prims)
    log.stage("prims", lambda: print_graph(prims))
    return prims


def _through_prims(compilers: Callable[[Options, Sequence[object]], Compilers]) -> Pipeline:
    return lambda graph, examples, options: stage_calls(graph, examples, _made(compilers, options, examples), options)


def _made(
    make: Callable[[Options, Sequence[object]], Compilers], options: Options, examples: Sequence[object]
) -> Compilers:
    return make(options, examples)._replace(remake=functools.partial(_made, make, options, ()))


def _through_aten(forward: Callable[[Graph], GraphFunction], backward: Callable[[Graph], GraphFunction]) -> Pipeline:
    compilers = Compilers(lambda graph: graph, dialects.ATEN, _as_forward(forward), _as_backward(backward))
    return lambda graph, examples, options: stage_calls(graph, examples, compilers, options)


def _traced_layouts(graph: Graph) -> list[TensorMeta | None]:
    return [x.meta if isinstance(x, Node) and isinstance(x.meta, TensorMeta) else None for x in graph.outputs]


def _as_forward(compile: Callable[[Graph], GraphFunction]) -> ForwardCompiler:
    """For a compiler that lays outputs out as the graph says, and knows nothing of updates."""

    def wrapped(graph: Graph, updates: Sequence[InputUpdate]) -> CompiledGraph:
        return CompiledGraph(with_updates(_untracked(compile)(graph), updates), _traced_layouts(graph))

    return wrapped


def _untracked(compile: Callable[[Graph], GraphFunction]) -> Callable[[Graph], GraphFunction]:
    """For code that calls torch: autograd must not follow it, nor take its results for views."""

    def wrapped(graph: Graph) -> GraphFunction:
        function = torch.no_grad()(compile(graph))

        def run(*inputs: object) -> list[object]:
            results = function(*inputs)
            # One alias for each: two leaves would both adopt theirs, and then share their `.grad`.
            aliases = {id(x): x.data for x in results if isinstance(x, torch.Tensor) and x._is_view()}
            return [aliases.get(id(x), x) for x in results]

        return run

    return wrapped


def _as_backward(compile: Callable[[Graph], GraphFunction]) -> Callable[[Graph], CompiledGraph]:
    def wrapped(graph: Graph) -> CompiledGraph:
        function = _untracked(compile)(graph)
        metas = [node.meta for node in graph.inputs]
        return CompiledGraph(lambda inputs: function(*map(_laid_out_like, inputs, metas)), _traced_layouts(graph))

    return wrapped


def _laid_out_like(value: object, meta: Meta) -> object:
    """A gradient can arrive with any strides, while the graph's views count on those it was traced with."""
    if not (isinstance(value, torch.Tensor) and isinstance(meta, TensorMeta)):
        return value
    if value.stride() == meta.strides or 0 in meta.strides:
        return value
    order = sorted(range(meta.ndim), key=lambda dim: -hint(meta.strides[dim]))
    return value.permute(order).contiguous().permute([order.index(dim) for dim in range(meta.ndim)])


def _interpreters(options: Options, examples: Sequence[object]) -> Compilers:
    return Compilers(
        functools.partial(_to_prims, options),
        dialects.PRIMS,
        forward=_as_forward(_run_prims),
        backward=_as_backward(_run_prims),
        kernel_randomness=not options.eager_random,
    )


def _generators(options: Options, examples: Sequence[object]) -> Compilers:
    weights = [at for at, x in enumerate(examples) if isinstance(x, torch.nn.Parameter) and not x.is_inference()]
    frozen = weights if options.freezing else []
    return _interpreters(options, examples)._replace(
        forward=lambda graph, updates: compile_prims(graph, options, updates),
        backward=functools.partial(compile_prims, options=options, consuming=True),  # it is stored: no closure
        inference=lambda graph, updates: compile_prims(
            graph, options, updates, frozen=frozen, donated=options.donated, drops=options.drops
        ),
        storing=lambda graph, stores: compile_prims(graph, options, stores=stores),
        takes_regions=takes_regions,
        is_stored=True,
    )


def _trial_generators(options: Options, examples: Sequence[object]) -> Compilers:
    """For code that is thrown away. A backward is built as it runs, and would then store itself and count fallbacks."""
    compilers = _generators(options, examples)
    return compilers._replace(backward=lambda graph: compilers.backward(graph)._replace(fallbacks=()), is_stored=False)


def _stand_in(meta: Meta) -> object:
    if isinstance(meta, TensorMeta):
        return StandIn(meta)
    return to_torch(meta) if isinstance(meta, Expr) else meta


def _zeros(meta: Meta) -> object:
    if isinstance(meta, TensorMeta):
        return filled_like(meta, 0)
    return hint(meta) if isinstance(meta, Expr) else meta


def _copy_of_example(example: object) -> object:
    """A backend may run the graph, which may write to its inputs."""
    if not isinstance(example, torch.Tensor):
        return example
    leaf = example.detach().clone().requires_grad_(example.requires_grad)
    return leaf if is_leaf(example) else leaf.clone()


def from_fx_compiler(compiler: FxCompiler) -> Pipeline:
    def compile(graph: Graph, examples: Sequence[object], options: Options) -> Staged:
        copies = [_copy_of_example(example) for example in examples]
        with preserve_rng_state(graph):
            compiled = compiler(to_fx(graph, _stand_in), copies)
        return lambda: Compilation(keeping_random_state(compiled, gpus_of(graph)))

    return compile


def from_aten_compilers(forward: FxCompiler, backward: FxCompiler) -> Pipeline:
    def through_fx(compiler: FxCompiler, graph: Graph) -> GraphFunction:
        with preserve_rng_state(graph):
            return compiler(to_fx(graph, _stand_in), [_zeros(node.meta) for node in graph.inputs])

    return _through_aten(functools.partial(through_fx, forward), functools.partial(through_fx, backward))


def _as_captured(graph: Graph, examples: Sequence[object], options: Options) -> Staged:
    return lambda: Compilation(keeping_random_state(Interpreter(graph), gpus_of(graph)))


_run_aten, _run_prims = (functools.partial(Interpreter, call=call) for call in (call_target, run_prim))
# Each goes one stage further than the one before it.
PIPELINES: dict[str, Pipeline] = {
    "eager": _as_captured,
    "aot_eager": _through_aten(_run_aten, _run_aten),
    "prims": _through_prims(_interpreters),
    "inductor": _through_prims(_generators),
}
TRIAL_PIPELINES = PIPELINES | {"inductor": _through_prims(_trial_generators)}  # for `verify`
