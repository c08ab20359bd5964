"""`checkpoint` around compiled code and inside it."""

import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, check_story, forget_stored_variants, gradients, leaf
from torch import nn
from torch.utils.checkpoint import checkpoint

import pycompile
from pycompile.autograd.runtime import function
from pycompile.capture.dispatch.background import workers

both_forms = pytest.mark.parametrize("reentrant", [False, True])


def network():
    return nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.Tanh())


def test_a_variant_that_is_added_between_the_two_passes():
    def story(compile):
        model = network()
        compiled, inputs = compile(model), [leaf(rows, 8) for rows in (8, 5, 300)]
        outputs = [checkpoint(lambda x: compiled(x.sin()).cos(), x, use_reentrant=False) for x in inputs]
        return gradients(outputs, [inputs, list(model.parameters())])

    check_story(story, graphs=2, breaks=0)


def test_a_table_that_the_first_pass_fills_in():
    def story(compile):
        tables, weight = {}, leaf(8, 8)

        def block(x):
            if not tables:
                tables["scale"] = torch.arange(8.0).cumsum(0)
            return (x * tables["scale"] @ weight).sin()

        return gradients(checkpoint(compile(block), x := leaf(8, 8), use_reentrant=False), [x, weight])

    check_story(story, graphs=2, breaks=0)


def test_the_backward_is_compiled_code_and_frees_what_was_recomputed(monkeypatch):
    made, pack = [], function._packed
    monkeypatch.setattr(function, "run_forward_again", None)

    def spy(signature, kept):
        made.extend(weakref.ref(x.untyped_storage()) for x in kept if x.shape == (4, 8) and not x.requires_grad)
        return pack(signature, kept)

    monkeypatch.setattr(function, "_packed", spy)
    model, x = network(), leaf(4, 8)
    compiled = pycompile.compile(lambda x: model(x).sum())
    compiled(x).backward()
    gc.disable()
    try:
        y = checkpoint(compiled, x, use_reentrant=False)
        assert made and not any(storage() for storage in made)
        assert_same(gradients(y, x), gradients(model(x).sum(), x))
        assert not any(storage() for storage in made)
    finally:
        gc.enable()
    assert_compiled()


@both_forms
@pytest.mark.parametrize("is_pending", [False, True])
def test_both_passes_draw_alike_while_the_background_compiles(reentrant, is_pending):
    forget_stored_variants()
    compiled = pycompile.compile(lambda x: F.dropout(x.square()), background=True)
    x, allowed = (torch.rand(500) + 1).requires_grad_(), threading.Event()
    if is_pending:
        workers.pool.submit(allowed.wait)
        compiled(x)
        threading.Timer(0.2, allowed.set).start()
    y = checkpoint(compiled, x, use_reentrant=reentrant)
    for _ in range(2):
        compiled(x)
        workers.pool.submit(int).result()
    y.sum().backward()
    assert_same(x.grad, 4 * x.detach() * (y != 0))
    assert_compiled(graphs=1 + reentrant)


@both_forms
@pytest.mark.parametrize("inside", [False, True])
def test_side_effects_are_repeated_as_in_eager(reentrant, inside):
    def story(compile):
        norm, log, x = nn.BatchNorm1d(8), [], leaf(6, 8)

        def block(x):
            log.append("first")
            y = norm(x).tanh()
            log.append("last")
            return y + 1

        if inside:
            y = compile(lambda x: checkpoint(block, x * 2, use_reentrant=reentrant))(x)
        else:
            y = checkpoint(compile(block), x * 2, use_reentrant=reentrant)
        y.square().sum().backward()
        return x.grad, log, norm.state_dict()

    check_story(story, breaks=int(inside))


def test_a_block_is_left_when_the_second_pass_stops():
    def story(compile):
        state = []

        def block(x):
            state.append("entered")
            try:
                return x.sin()
            finally:
                state.append("left")

        return gradients(checkpoint(compile(block), x := leaf(4), use_reentrant=False), x), state

    check_story(story, graphs=1, breaks=0)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * 3 * ctx.saved_tensors[0] ** 2


STATE = {"is_busy": False, "owner": "nobody"}


def tidy(x, extra):
    parts, owner = {}, STATE["owner"]
    STATE["is_busy"], STATE["owner"] = True, parts
    try:
        parts["y"] = F.dropout(Cube.apply(x).relu_(), 1e-9)
    finally:
        STATE["is_busy"], STATE["owner"] = False, owner
    return parts["y"], None, x.argmax()


# Each with the number of graph breaks that it takes in the plain form, and in the reentrant one.
BLOCKS = {
    "leaves nothing changed": (tidy, 0, 0),
    "leaves a loss in a list": (lambda x, extra: (x.cos(), extra.append(x.square())), 1, 1),
    "reads the grad mode": (lambda x, extra: (x.sin() * (2 if torch.is_grad_enabled() else 3),), 0, 1),
    "picks an operand by the grad mode": (lambda x, extra: ((x.sin(), x.cos())[torch.is_grad_enabled()] * 2,), 0, 1),
    "picks a result by the grad mode": (lambda x, extra: ((x.sin(), x.cos())[torch.is_grad_enabled()],), 0, 1),
    "returns the grad mode": (lambda x, extra: (x.sin(), torch.is_grad_enabled()), 0, 1),
    "returns its argument": (lambda x, extra: (x.sin(), x), 0, 1),
    "returns a list": (lambda x, extra: (x.cos(), [x.sin()]), 0, 1),
    "returns a constant": (lambda x, extra: (x.cos(), x.detach() * 2), 0, 1),
}


@both_forms
@pytest.mark.parametrize("name", BLOCKS)
def test_what_has_gradients_after_a_checkpoint(name, reentrant):
    block, *breaks = BLOCKS[name]

    def story(compile):
        def program(x):
            extra = []
            return checkpoint(lambda y: block(y, extra), x * 2, use_reentrant=reentrant), extra

        result, extra = compile(program)(x := leaf(5))
        (result[0].sum() + sum(extra, torch.zeros(5)).sum()).backward()
        return result, extra, x.grad

    check_story(story, graphs=1, breaks=breaks[reentrant])


def test_a_checkpoints_result_may_be_written_to():
    def story(compile):
        x = leaf(3, 5)
        y = compile(lambda x: checkpoint(lambda p: (p * 2).softmax(0), x, use_reentrant=False))(x)
        return torch.autograd.grad(y.mul_(3)[0].sum(), x)

    check_story(story, graphs=1)


def test_a_call_that_raises_between_the_passes_changes_neither():
    def story(compile):
        function = compile(lambda x, y: (part := x.chunk(2, 1)[-1], part * y), dynamic=True)
        x, y = leaf(4, 3), leaf(4, 3)
        results = checkpoint(function, x, y, use_reentrant=False)
        with pytest.raises(RuntimeError, match="must match"):
            function(leaf(4, 19), leaf(4, 19))
        assert type(function(x, y)[1].grad_fn) is type(results[1].grad_fn)
        return torch.autograd.grad(results[1].sum(), (x, y))

    check_story(story, breaks=None)


def test_both_passes_of_a_reentrant_checkpoint_draw_alike_though_only_one_is_cut():
    def block(x):
        first = F.dropout(x)
        return first, F.dropout(first)  # an output that feeds another cuts the graph, if it has a history

    x = torch.ones(500, requires_grad=True)
    _, second = checkpoint(pycompile.compile(block), x, use_reentrant=True)
    second.sum().backward()
    assert torch.equal(x.grad, second) and 0 < second.count_nonzero() < 250
    assert_compiled(graphs=2)
