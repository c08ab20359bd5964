"""The ways of wiring the stages together, from a graph of torch calls to something that runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pycompile.autograd import dialects
from pycompile.autograd.compiler import Compilers, stage_calls
from pycompile.autograd.runtime.wrappers import Compiled, Staged
from pycompile.diagnostics import log
from pycompile.graph import Graph, TensorMeta
from pycompile.graph.fx import to_fx
from pycompile.graph.interpreter import Interpreter, call_target
from pycompile.graph.ir import filled_like
from pycompile.graph.printer import print_graph
from pycompile.graph.randomness import preserve_rng_state
from pycompile.inductor.compiler import compile_prims
from pycompile.options import Options
from pycompile.prims.decompose import decompose, run_prim
from pycompile.symbolic.expr import Expr, hint
from pycompile.symbolic.node import to_torch
from pycompile.tracing.standin import StandIn

FxCompiler = Callable[[torch.fx.GraphModule, list[Any]], Callable[..., Sequence[Any]]]
Pipeline = Callable[[Graph, Sequence[Any], Options], Staged]


def _to_prims(options: Options, graph: Graph) -> Graph:
    prims = decompose(graph, options.eager_random)
    log.stage("prims", lambda: print_graph(prims))
    return prims


def _through_prims(compilers: Callable[[Options, Sequence[Any]], Sequence[Any]], is_stored: bool = False) -> Pipeline:
    """`compilers` gives those of a forward, a backward, and a graph that needs no gradients."""

    def compile(graph: Graph, examples: Sequence[Any], options: Options) -> Staged:
        lower, (forward, backward, inference) = functools.partial(_to_prims, options), compilers(options, examples)
        stages = Compilers(lower, dialects.PRIMS, forward, backward, not options.eager_random, inference, is_stored)
        return stage_calls(graph, examples, stages, options)

    return compile


def _through_aten(forward: Callable[[Graph], Compiled], backward: Callable[[Graph], Compiled]) -> Pipeline:
    compilers = Compilers(lambda graph: graph, dialects.ATEN, _untracked(forward), _listed(backward))
    return lambda graph, examples, options: stage_calls(graph, examples, compilers, options)


def _untracked(compile: Callable[[Graph], Compiled]) -> Callable[[Graph], Compiled]:
    """For code that calls torch: autograd must not follow it, nor take its results for views."""

    def wrapped(graph: Graph) -> Compiled:
        function = torch.no_grad()(compile(graph))
        return lambda *inputs: [
            x.data if isinstance(x, torch.Tensor) and x._is_view() else x for x in function(*inputs)
        ]

    return wrapped


def _listed(compile: Callable[[Graph], Compiled]) -> Callable[[Graph], Compiled]:
    def wrapped(graph: Graph) -> Compiled:
        function, metas = _untracked(compile)(graph), [node.meta for node in graph.inputs]
        return lambda inputs: function(*map(_laid_out_like, inputs, metas))

    return wrapped


def _laid_out_like(value: Any, meta: Any) -> Any:
    """A gradient can arrive with any strides, while the graph's views count on those it was traced with."""
    if not isinstance(meta, TensorMeta) or value.stride() == meta.strides or 0 in meta.strides:
        return value
    order = sorted(range(meta.ndim), key=lambda dim: -hint(meta.strides[dim]))
    return value.permute(order).contiguous().permute([order.index(dim) for dim in range(meta.ndim)])


def _generators(options: Options, examples: Sequence[Any]) -> Sequence[Callable[[Graph], Compiled]]:
    weights = [at for at, x in enumerate(examples) if isinstance(x, torch.nn.Parameter) and not x.is_inference()]
    settings: list[dict[str, Any]] = [{}, {"consuming": True}, {"frozen": weights if options.freezing else ()}]
    return [functools.partial(compile_prims, options=options, **setting) for setting in settings]


def _stand_in(meta: Any) -> Any:
    return StandIn(meta) if isinstance(meta, TensorMeta) else to_torch(meta) if isinstance(meta, Expr) else meta


def _zeros(meta: Any) -> Any:
    return filled_like(meta, 0) if isinstance(meta, TensorMeta) else hint(meta)


def from_fx_compiler(compiler: FxCompiler) -> Pipeline:
    def compile(graph: Graph, examples: Sequence[Any], options: Options) -> Staged:
        # The backend may run the graph, which may write to its inputs.
        copies = [
            x.detach().clone().requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x for x in examples
        ]
        copies = [
            copy if getattr(x, "is_leaf", True) else copy.clone() for copy, x in zip(copies, examples, strict=True)
        ]
        with preserve_rng_state(graph):
            compiled = compiler(to_fx(graph, _stand_in), copies)
        return lambda: compiled

    return compile


def from_aten_compilers(forward: FxCompiler, backward: FxCompiler) -> Pipeline:
    def through_fx(compiler: FxCompiler, graph: Graph) -> Compiled:
        with preserve_rng_state(graph):
            return compiler(to_fx(graph, _stand_in), [_zeros(node.meta) for node in graph.inputs])

    return _through_aten(functools.partial(through_fx, forward), functools.partial(through_fx, backward))


_run_aten, _run_prims = (functools.partial(Interpreter, call=call) for call in (call_target, run_prim))
# Each goes one stage further than the one before it.
PIPELINES: dict[str, Pipeline] = {
    "eager": lambda graph, examples, options: lambda: Interpreter(graph),
    "aot_eager": _through_aten(_run_aten, _run_aten),
    "prims": _through_prims(lambda *_: (_untracked(_run_prims), _listed(_run_prims), None)),
    "inductor": _through_prims(_generators, is_stored=True),
}
