"""The ways of wiring the stages together, from a graph of torch calls to something that runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pycompile.autograd import dialects
from pycompile.autograd.compiler import CompiledForward, Compilers, stage_calls
from pycompile.autograd.runtime.wrappers import Compiled, Staged
from pycompile.diagnostics import log
from pycompile.graph import Graph, Node, TensorMeta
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


def _through_prims(compilers: Callable[[Options, Sequence[Any]], Compilers]) -> Pipeline:
    return lambda graph, examples, options: stage_calls(graph, examples, compilers(options, examples), options)


def _through_aten(forward: Callable[[Graph], Compiled], backward: Callable[[Graph], Compiled]) -> Pipeline:
    compilers = Compilers(lambda graph: graph, dialects.ATEN, _as_forward(forward), _listed(backward))
    return lambda graph, examples, options: stage_calls(graph, examples, compilers, options)


def _as_forward(compile: Callable[[Graph], Compiled]) -> Callable[[Graph], CompiledForward]:
    """For a compiler that lays outputs out as the graph says."""

    def wrapped(graph: Graph) -> CompiledForward:
        layouts = [x.meta if isinstance(x, Node) and isinstance(x.meta, TensorMeta) else None for x in graph.outputs]
        return _untracked(compile)(graph), layouts

    return wrapped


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


def _interpreters(options: Options, examples: Sequence[Any]) -> Compilers:
    return Compilers(
        functools.partial(_to_prims, options),
        dialects.PRIMS,
        forward=_as_forward(_run_prims),
        backward=_listed(_run_prims),
        kernel_randomness=not options.eager_random,
    )


def _generate_backward(options: Options, graph: Graph) -> Compiled:
    return compile_prims(graph, options, consuming=True).run


def _generators(options: Options, examples: Sequence[Any]) -> Compilers:
    weights = [at for at, x in enumerate(examples) if isinstance(x, torch.nn.Parameter) and not x.is_inference()]
    return _interpreters(options, examples)._replace(
        forward=lambda graph: compile_prims(graph, options),
        backward=functools.partial(_generate_backward, options),  # it is stored, so it cannot be a closure
        inference=lambda graph: compile_prims(graph, options, frozen=weights if options.freezing else ()),
        is_stored=True,
    )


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
    "prims": _through_prims(_interpreters),
    "inductor": _through_prims(_generators),
}
