"""Runs each stage's code beside eager, and narrows a difference down to one operator and a small script."""

from __future__ import annotations

import bisect
import copy
import dataclasses
import operator
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from pycompile.diagnostics.comparison import GRADIENT_SLACK, difference
from pycompile.driver import pipelines, reproducer
from pycompile.errors import CompileError, ToolchainError, Unsupported
from pycompile.graph import Graph, Node, TensorMeta, leaves
from pycompile.graph.checkpoint import inline_checkpoints
from pycompile.graph.convention import Staged
from pycompile.graph.interpreter import Interpreter, call_target
from pycompile.graph.randomness import preserve_rng_state
from pycompile.options import Options
from pycompile.tracing.saved_tensors import history_of, unpacking_error

Model = Callable[..., object]


@dataclasses.dataclass
class Verdict:
    """What `verify` finds. It is true if compiled code agrees with eager."""

    stage: str | None = None  # the first that differs: "capture", "aot_eager", "prims" or "inductor"
    operator: str | None = None
    line: str | None = None
    detail: str | None = None
    script: Path | None = None
    graphs: int = 0

    def __bool__(self) -> bool:
        return self.stage is None

    def __str__(self) -> str:
        if self:
            return f"compiled code agrees with eager, in {self.graphs} graph{'s' * (self.graphs != 1)}"
        place = f", first at {self.operator} ({self.line})" if self.operator else ""
        reproduction = f"\nTo reproduce it: python {self.script}" if self.script else ""
        return f"the stage {self.stage} differs from eager{place}: {self.detail}{reproduction}"


def _copy(x: object) -> object:
    return copy.deepcopy(x.detach()).requires_grad_(x.requires_grad) if isinstance(x, torch.Tensor) else x


def _inputs(examples: Sequence[object]) -> tuple[list[object], list[object]]:
    """Copies of the examples, as leaves and as the graph takes them: one that has a history may be written to."""
    roots = [_copy(x) for x in examples]
    with torch.enable_grad():
        inputs = [
            _with_history(x) if isinstance(x, torch.Tensor) and not getattr(old, "is_leaf", True) else x
            for x, old in zip(roots, examples, strict=True)
        ]
    return roots, inputs


def _differentiable(values: Sequence[object]) -> list[torch.Tensor]:
    return [x for x in values if isinstance(x, torch.Tensor) and x.requires_grad]


def _is_freed(tensor: torch.Tensor) -> bool:
    """Whether a backward inside the graph has made another one from this result impossible."""
    return any(getattr(node, "error", None) or unpacking_error(node) for node in history_of([tensor]))


def _observe(graph: Graph, examples: Sequence[object], options: Options, stage: str) -> tuple[object, object]:
    """The outputs with the inputs afterwards, and the gradients."""
    copies, inputs = _inputs(examples)
    options = dataclasses.replace(options, eager_random=True, background=False, donated=(), drops=())
    run = pipelines.TRIAL_PIPELINES[stage](graph, inputs, options)().run
    with preserve_rng_state(graph):
        outputs = run(*inputs)
    ends = [x for x in _differentiable(outputs) if not _is_freed(x)]
    roots = _differentiable(copies)
    seeds = [torch.linspace(-1, 2, x.numel()).view(x.shape).to(x) for x in ends]
    gradients = (
        torch.autograd.grad(ends, roots, seeds, allow_unused=True, materialize_grads=True) if ends and roots else ()
    )
    return (outputs, inputs), gradients


def _with_history(leaf: torch.Tensor) -> torch.Tensor:
    computed = leaf.clone()
    return computed if computed.stride() == leaf.stride() else leaf


def _difference(graph: Graph, examples: Sequence[object], options: Options, stage: str) -> str | None:
    try:
        values, gradients = _observe(graph, examples, options, "eager")
    except Exception:  # the program's own error, which the real call will raise
        return None
    try:
        got = _observe(graph, examples, options, stage)
    except (Unsupported, ToolchainError):
        raise
    except Exception as error:
        return f"it fails with {type(error).__name__}: {error}"
    in_gradients = difference(got[1], gradients, GRADIENT_SLACK)
    return difference(got[0], values) or (in_gradients and f"among the gradients, {in_gradients}")


def _part(graph: Graph, inputs: Sequence[Node], start: int, stop: int) -> Graph:
    """The graph of a range of calls, which gives all that the rest needs. Several results are taken apart in it."""
    while stop < len(graph.nodes) and graph.nodes[stop].target is operator.getitem:
        stop += 1
    nodes = graph.nodes[start:stop]
    needed = {*graph.outputs, *[x for node in graph.nodes[stop:] for x in node.operands]}
    return Graph.of(inputs, nodes, [x for x in nodes if x in needed and isinstance(x.meta, TensorMeta)])


def _alone(graph: Graph, examples: Sequence[object], position: int) -> tuple[Graph, list[object]]:
    """The graph of one call, and the inputs that eager gives it."""
    node = graph.nodes[position]
    seen = dict(zip(graph.inputs, examples, strict=True))

    def call(current: Node, args: Sequence[object], kwargs: dict[str, object]) -> object:
        if len(seen) == len(examples) + position:
            operands = [x for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
            given.update(zip(node.operands, map(_copy, operands), strict=True))
        seen[current] = None
        return call_target(current, args, kwargs)

    given = {x: value for x, value in seen.items() if not isinstance(x.meta, TensorMeta)}
    with preserve_rng_state(graph):
        Interpreter(_part(graph, graph.inputs, 0, position + 1), call)(*_inputs(examples)[1])
    return _part(graph, list(given), position, position + 1), list(given.values())


def _write_script(graph: Graph, examples: Sequence[object], options: Options) -> Path | None:
    if (function := reproducer.as_function(graph)) is None:
        return None
    folder = Path(tempfile.mkdtemp(prefix="pycompile-verify-"))
    torch.save([_copy(x) for x in examples if isinstance(x, torch.Tensor)], folder / "inputs.pt")
    ending = [
        'inputs = torch.load(__file__.removesuffix("reproduce.py") + "inputs.pt")',
        f"verdict = pycompile.verify(function, mode={options.mode!r}, dynamic={options.dynamic})(*inputs)",
        "print(verdict)\nraise SystemExit(not verdict)\n",
    ]
    text = "\n\n\n".join([f"{reproducer.IMPORTS}\nimport pycompile", function, "\n".join(ending)])
    (folder / "reproduce.py").write_text(text, encoding="utf-8")
    return folder / "reproduce.py"


def judge(graph: Graph, examples: Sequence[object], options: Options, last: str = "inductor") -> Verdict:
    stages = list(pipelines.PIPELINES)[1 : list(pipelines.PIPELINES).index(last) + 1]
    graph = inline_checkpoints(graph)  # so that a difference is narrowed down to a call inside one
    if not stages or not _difference(graph, examples, options, last):
        return Verdict()
    stage = next(stage for stage in stages if stage == last or _difference(graph, examples, options, stage))

    def differs(position: int) -> bool:
        return bool(_difference(_part(graph, graph.inputs, 0, position + 1), examples, options, stage))

    position = bisect.bisect_left(range(len(graph.nodes) - 1), True, key=differs)
    smallest = _alone(graph, examples, position)
    if not (detail := _difference(*smallest, options, stage)):  # it takes its neighbours to go wrong
        smallest = _part(graph, graph.inputs, 0, position + 1), list(examples)
        detail = _difference(*smallest, options, stage) or _difference(graph, examples, options, stage)
    node = graph.nodes[position]
    return Verdict(stage, node.operator.name, str(node.origin), detail, _write_script(*smallest, options))


def require_agreement(graph: Graph, examples: Sequence[object], options: Options, last: str) -> None:
    if not (verdict := judge(graph, examples, options, last)):
        raise CompileError(str(verdict))


def verify_call(
    model: Model, options: Options, compile: Callable[..., Model], /, *args: object, **kwargs: object
) -> Verdict:
    verdicts: list[Verdict] = []

    def backend(graph: Graph, examples: Sequence[object], options: Options) -> Staged:
        verdicts.append(judge(graph, examples, options))
        # In eager, so that what still differs in the end is capture's doing.
        return pipelines.PIPELINES["eager"](graph, examples, options)

    def outcome(prepare: Callable[[Model], Model]) -> object:
        tensors = {id(x): _copy(x) for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        target, positional, named = copy.deepcopy((model, args, kwargs), tensors)
        with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
            return prepare(target)(*positional, **named), positional, named

    want = outcome(lambda target: target)
    got = outcome(lambda target: compile(target, backend, options))
    if detail := difference(got, want):
        verdicts.append(Verdict("capture", detail=detail))
    return next((verdict for verdict in verdicts if not verdict), Verdict(graphs=len(verdicts)))
