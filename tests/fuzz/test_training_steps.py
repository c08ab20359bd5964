"""Random training steps: statements that use autograd, in any order, and tensor programs with their backward inside."""

import random
import warnings

import torch
from fuzz import tensor_programs
from fuzz.tensor_inputs import build_arguments
from fuzz.tensor_programs import REFUSALS, Rehearsal, Unfit
from fuzz.watching import listed_breaks, run_named
from helpers import significant_strides

import pycompile

# {w} and {v} are weights, {y} and {z} are locals, and {b} is a truth value. All tensors are 3 by 3.
FORWARD = """
    {y} = {z} * {w}
    {y} = ({z} @ {w}).tanh()
    {y} = {w} + {v}
    {y} = {z} + {y}.sin()
    {y} = {z}.t()
    {y} = x * {w}.exp()
    {y} = {z}.detach() * {w}
    {y} = {z}.detach().requires_grad_()
    {y} = {z}.detach().clone().requires_grad_() * {w}
    {y} = ({z} * 2).mul_({w})
"""
BACKWARD = """
    {y}.sum().backward()
    ({y} * {w}).square().mean().backward()
    ({y} * {w}).sum().backward(retain_graph=True)
    {y}.backward(x.detach(), retain_graph={b})
    ({y} * {w}).sum().backward(inputs=[{w}], retain_graph={b})
    torch.autograd.backward([{y}.sum(), {z}.cos().sum()], retain_graph={b})
    ({y} * {w}).sin().sum().backward(create_graph=True)
    ({z},) = torch.autograd.grad(({y} * {w}).sin().sum(), {w}, create_graph={b})
    ({z},) = torch.autograd.grad(({y} * {y}).sum(), {y}, create_graph={b})
    ({z},) = torch.autograd.grad({y}.sum(), {z}, create_graph={b}, materialize_grads=True)
    log.append(torch.autograd.grad({y}.sum(), [{w}, {v}], allow_unused=True, retain_graph={b}))
"""
STATE = """
    {w}.grad = None
    {w}.grad = {y}.detach() * 2
    {w}.requires_grad_({b})
    x.requires_grad_()
    optimizer.zero_grad(set_to_none={b})
    optimizer.step()
    torch.nn.utils.clip_grad_norm_([{w}, {v}], 0.5)
    log.append({w}.grad)
    log.append(None if {w}.grad is None else {w}.grad.detach() * 1)
    {w}.data *= 0.5
    {y} = {y} * 1; {y}.retain_grad(); log.append({y})
    {y} = {y} * 1; {y}.register_hook(lambda g: None if g is None else log.append(g.detach() * 1))
    {y} = {y} * 1; {y}.register_hook(lambda g: None if g is None else g * 2 + 1)
    assert {y}.abs().max() < 8
    pycompile.graph_break()
"""
STATEMENTS = [[line.strip() for line in text.strip().splitlines()] for text in (FORWARD, BACKWARD, STATE)]
# What may be a break in a program without a cause of its own for one.
EXPECTED_BREAKS = (
    "outlives the graph beside others",
    "frees only a part",
    "feeds another one before",
    "computed before this graph began",
    "its backward fails",
    "shares memory with another",
    "a gradient that has a history is zeroed",
    "a hook is called without a gradient",
    "follows a write to an input",
    "whose backend cannot undo",
    "writes to a tensor that has a hook",
    "views that are still to be written",
    "frozen since the forward",
    "for an inference tensor or a view",
)


def random_source(rng):
    lines = ["y0 = x * w0", "y1 = (y0 @ w1).sin()", "y2 = y1 + w2"]
    for _ in range(rng.randint(2, 7)):
        w, v = (f"w{number}" for number in rng.sample(range(3), 2))
        y, z = (f"y{rng.randrange(3)}" for _ in range(2))
        lines.append(rng.choice(rng.choice(STATEMENTS)).format(w=w, v=v, y=y, z=z, b=rng.random() < 0.6))
    results = [f"y{number}{rng.choice(['', '.detach()'])}, " for number in range(3) if rng.random() < 0.5]
    return "\n    ".join(["def step(x, w0, w1, w2, optimizer, log):", *lines, f"return [{''.join(results)}]"])


def described(value):
    if isinstance(value, (list, tuple)):
        return [described(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    gradient = value.grad if value.is_leaf or value.retains_grad else None
    strides = significant_strides(gradient) if gradient is not None and not gradient.requires_grad else None
    return [value.detach().clone(), value.requires_grad, value.is_leaf, described(gradient), strides]


def train(step, seed):
    """All that can be seen of three calls, between which the caller changes things. Also whether any has raised."""
    rng, seen, has_raised = random.Random(seed), [], False
    torch.manual_seed(seed)
    weights = [torch.randn(3, 3, dtype=torch.float64) for _ in range(3)]
    weights = [x.requires_grad_() for x in (weights[0], weights[1].t().detach(), weights[2])]
    optimizer = torch.optim.SGD(weights, 0.1, momentum=rng.choice([0, 0.5]))
    for _ in range(3):
        x, log = torch.randn(3, 3, dtype=torch.float64), []
        x = x * weights[0] if rng.random() < 0.1 else x
        if rng.random() < 0.15:
            rng.choice(weights).register_hook(lambda gradient: None if gradient is None else gradient * 0.5)
        before = [weight.grad for weight in weights]
        try:
            results = step(x, *weights, optimizer, log)
        except AssertionError:
            results, has_raised = ["an assertion fails"], True
        except RuntimeError:  # perhaps in a backward, after an unspecified part of the gradients
            return [*seen, "the step raises"], True
        seen += described([results, weights, x, log]), [x.grad is old for x, old in zip(weights, before, strict=True)]
        for result in [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad][:1]:
            try:
                result.sum().backward()
                seen.append(described([weights, x]))
            except RuntimeError:
                return [*seen, "a backward from outside raises"], has_raised
        for weight in weights:
            weight.requires_grad_()
            if weight.grad is not None and (weight.grad.requires_grad or rng.random() < 0.5):
                weight.grad = None
    return seen, has_raised


def assert_alike(got, want, where=()):
    if isinstance(want, list) and isinstance(got, list):
        for position, pair in enumerate(zip(got, want, strict=False)):
            assert_alike(*pair, (*where, position))
        assert len(got) == len(want), where
    elif isinstance(want, torch.Tensor) and isinstance(got, torch.Tensor):
        torch.testing.assert_close(got, want, rtol=1e-7, atol=1e-7, equal_nan=True, msg=lambda text: f"{where}: {text}")
    else:
        assert type(got) is type(want) and got == want, (where, got, want)


def check_statements(seed):
    rng = random.Random(seed)
    backend = rng.choice(["eager", *["aot_eager"] * 7, "prims", "prims", "prims", "inductor"])
    for _ in range(rng.choice([1, 20, 20, 20])):  # most programs should run to their end
        scope = {"torch": torch, "pycompile": pycompile}
        exec(source := random_source(rng), scope)
        want, has_raised = train(scope["step"], seed)
        if not has_raised:
            break
    print(source, backend, sep="\n")
    with listed_breaks() as breaks:
        got, _ = train(pycompile.compile(scope["step"], backend=backend), seed)
    print(*breaks, sep="\n")
    assert_alike(got, want)
    assert pycompile.stats().graphs and not pycompile.stats().eager_frames
    if not (has_raised or "graph_break" in source):
        assert not breaks or any(words in breaks[0].message for words in EXPECTED_BREAKS)


def with_backward(function, order):
    """The program, followed by a backward of this order from all its results."""

    def step(leaves, *arguments):
        results = function(*arguments)
        loss = sum((x * x).sum() for x in results if x.requires_grad)
        if order == 2:
            slopes = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
            loss = loss + sum(slope.sin().sum() for slope in slopes)
        loss.backward()
        return results

    return step


def check_tensor_program(seed):
    rng = random.Random(seed)
    options = {"backend": rng.choice(["aot_eager", "prims", "prims", "inductor"]), "dynamic": rng.random() < 0.5}

    def run(step, call):
        tensors, leaves, others = build_arguments([x._replace(is_leaf=True) for x in program.inputs], call, True)
        with tensor_programs.float64_by_default():
            return described([step(leaves, *tensors, *others.values()), tensors])

    while True:
        program, example = tensor_programs.random_program(rng, 8)
        step = with_backward(program.function(is_wide=True), rng.choice([1, 1, 2]))
        calls = [example._replace(sharing=None)]
        calls.append(calls[0]._replace(sizes=tuple(tensor_programs.odd_sizes(rng, example.sizes))))
        try:
            wanted = [Rehearsal(program, call) and run(step, call) for call in calls]
        except (*REFUSALS, AttributeError, Unfit):  # the last if no result requires gradients
            continue
        # Both are breaks, after which the differences of a backward that is compiled apart would show.
        if "use_reentrant=True" not in program.source() and "runs.add_" not in program.source():
            break
    print(program.source(), *program.inputs, *calls, options, sep="\n")
    compiled = pycompile.compile(step, **options)
    with listed_breaks() as breaks:
        assert_alike([run(compiled, call) for call in calls], wanted)
    assert pycompile.stats().graphs and not pycompile.stats().eager_frames
    assert all("a result feeds another one" in x.message for x in breaks) or any(
        line.step.may_break or line.step.writes or "checkpoint" in line.text for line in program.lines
    )


def test_training_steps(program_seed):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch|<string>|fuzz")
        check = check_statements if program_seed % 4 else check_tensor_program
        run_named(f"training step {program_seed}", check, program_seed)
