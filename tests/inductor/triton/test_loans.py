"""What a replayed forward keeps stays in its pool until the backward, whatever runs in between. See `tapes.py`."""

import contextlib
import functools
import random

import pytest
import torch
from helpers import check_story, leaf
from torch import nn
from torch.utils.checkpoint import checkpoint

import pycompile
from pycompile.runtime.gpu import cuda, cuda_graphs, recordings


def network():
    return nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 6))


def check(story, **expected):
    check_story(story, mode="reduce-overhead", **expected)


def gradients(loss, model, **options):
    return torch.autograd.grad(loss, list(model.parameters()), **options)


def training(loss_of, steps=5):
    """A story of steps, whose losses and gradients are all compared after the last."""

    def story(compile):
        model, results = network(), []
        run = compile(model)
        for _ in range(steps):
            loss = loss_of(run, torch.randn(4, 6))
            results.append((loss, gradients(loss, model)))
        return results

    return story


@pytest.fixture
def copied_loans(monkeypatch):
    loans, copies = [], recordings.Loan.copies
    monkeypatch.setattr(recordings.Loan, "copies", lambda loan: loans.append(loan.lender.number) or copies(loan))
    return loans


def test_a_step_copies_no_activations_and_its_backward_reuses_their_memory(tapes, copied_loans, monkeypatch):
    made, initialise = [], recordings.Recording.__init__
    monkeypatch.setattr(
        recordings.Recording, "__init__", lambda self, *args: made.append(self) or initialise(self, *args)
    )
    check(training(lambda run, x: run(x).square().sum()))
    forward, backward = made
    assert tapes.replays == [4, 4] and tapes.pools == 1 and not copied_loans
    assert len(forward.lent) >= 2 and len(forward.made) == 1
    assert len(backward.moving) == 2, "the input and the gradient"
    assert not tapes[1].spared


def test_the_stand_in_shows_a_replay_that_overwrites_a_loan(tapes, monkeypatch):
    monkeypatch.setattr(recordings.Recording, "is_blocked", lambda recording: False)
    with pytest.raises(AssertionError, match="not close"):
        check(training(lambda run, x: (run(x) * run(x + 1)).sum()))


def test_two_forwards_before_their_backwards(tapes, copied_loans):
    check(training(lambda run, x: (run(x) * run(x + 1)).sum()))
    assert tapes.replays == [5, 4, 4, 4] and len(copied_loans) == 1


def test_more_forwards_than_recordings(tapes):
    check(training(lambda run, x: sum(run(x + n).sin().sum() for n in range(cuda_graphs.MAX_ALIKE + 3)), steps=3))
    assert len(tapes) == 2 * cuda_graphs.MAX_ALIKE


def test_layers_that_share_their_code_share_one_pool(tapes, copied_loans):
    def story(compile):
        layers, results = nn.ModuleList(network() for _ in range(10)), []
        model = nn.Sequential(*map(compile, layers))
        for _ in range(4):
            results.append(gradients(model(leaf(4, 6) * 1).square().sum(), layers))
        return results

    check(story, graphs=1)
    assert tapes.replays == [3] * 20 and tapes.pools == 1 and not copied_loans


def test_forwards_without_backwards_need_few_recordings(tapes):
    def story(compile):
        run, results = compile(network()), []
        for _ in range(20):
            output = run(torch.randn(4, 6))  # the last one is alive meanwhile
            results.append(output.detach())
        return results

    check(story)
    assert sum(tapes.replays) == 19 and len(tapes) <= 3


def test_a_retained_graph_keeps_its_loan(tapes, copied_loans):
    def story(compile):
        model, results = network(), []
        run = compile(model)
        for _ in range(4):
            output = run(torch.randn(4, 6))
            results += [gradients((output * n).sum(), model, retain_graph=n < 3) for n in (1, 2, 3)]
        with pytest.raises(RuntimeError, match="a second time"):
            output.sum().backward()
        return results

    check(story)
    assert tapes.replays == [3, 6, 3] and not copied_loans


def doubling_hooks():
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x * 2, lambda x: x / 2)


def with_hooks(run, x):
    with doubling_hooks():
        return run(x)


@pytest.mark.parametrize("call", [functools.partial(checkpoint, use_reentrant=False), with_hooks])
def test_hooks_get_tensors_of_their_own(call, tapes, monkeypatch, capsys):
    monkeypatch.setenv("PYCOMPILE_LOG", "cudagraphs")
    check(training(lambda run, x: (call(run, x) * run(x + 1)).sum()))
    assert tapes.replays == [4, 4] and "hooks take the tensors that it saves" in capsys.readouterr().err


def test_a_backward_whose_recording_fails_gets_copies(tapes, copied_loans, monkeypatch):
    def record(function, device, sibling):
        made = tapes.record(function, device, sibling)
        if len(tapes) == 2:
            raise RuntimeError("operation not permitted when stream is capturing")
        return made

    monkeypatch.setattr(cuda, "record", record)
    check(training(lambda run, x: run(x).square().sum()))
    assert tapes.replays == [4, 0] and len(copied_loans) == 4


def test_writes_between_the_forward_and_the_backward_are_noticed_as_in_eager(tapes):
    def story(compile):
        run, weight, results = compile(lambda x, w: (x @ w).sin().mm(w).tanh()), leaf(6, 6), []
        for _ in range(4):
            output = run(x := torch.randn(4, 6), weight)
            x.data.mul_(2), output.data.mul_(0.5)
            results.append(torch.autograd.grad(output.sum(), weight))
        with pytest.raises(RuntimeError, match="inplace operation"):
            run(x, weight).mul_(2).sum().backward()
        return results

    check(story)
    assert tapes.replays == [4, 3]


def test_a_recording_is_replayed_only_under_the_settings_that_it_was_made_with(tapes):
    def story(compile):
        model, results = network(), []
        run = compile(model)
        for forward, backward in [(True, True)] * 3 + [(True, False)] * 3 + [(False, True)] * 3:
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=forward):
                loss = run(torch.randn(4, 6)).square().sum()
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=backward):
                results.append(gradients(loss, model))
        return results

    check(story)
    assert tapes.replays == [5, 2, 2, 2, 2]


@pytest.mark.parametrize("target", ["cpp", "triton"])  # which writes running statistics in place
def test_state_that_a_forward_writes(target, tapes, monkeypatch):
    def story(compile):
        model, results = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh()), []
        run = compile(model)
        for _ in range(4):
            loss = (run(torch.randn(4, 6)) * run(torch.randn(4, 6))).sum()
            results.append((gradients(loss, model), [x.clone() for x in model.buffers()]))
        return results

    monkeypatch.setenv("PYCOMPILE_TARGET", target)
    check(story)
    assert sum(tapes.replays) == 13


def two_losses(x, first, second):
    return first(x).square().sum(), second(x).sin().sum()


def with_a_break(x, first, second):
    x = first(x)
    pycompile.graph_break()
    return second(x)


def test_fuzzed_orders_of_calls(program_seed, tapes):
    """Forwards of several functions, and their backwards, in any order, on two streams."""

    def story(compile):
        choices, models = random.Random(program_seed), nn.ModuleList(network() for _ in range(3))
        runs = [compile(model) for model in models]
        runs.append(lambda x, run=compile(two_losses): run(x, *models[:2])[choices.random() < 0.3])  # noqa: B008
        runs.append(lambda x, run=compile(with_a_break): run(x, *models[1:]))  # noqa: B008
        runs = choices.sample(runs, choices.randint(1, 3))
        same, pending, results = torch.randn(4, 6), [], []
        for _ in range(60):
            tapes.stream = int(choices.random() < 0.05)
            action = choices.choices(["forward", "backward", "infer", "drop"], [8, 5 + 2 * len(pending), 2, 1])[0]
            if action in ("forward", "infer"):
                hooks = choices.random() < 0.05
                with (
                    torch.set_grad_enabled(action == "forward"),
                    doubling_hooks() if hooks else contextlib.nullcontext(),
                ):
                    output = choices.choice(runs)(same if choices.random() < 0.3 else torch.randn(4, 6))
                results.append(output.detach())
                pending += [(output, tapes.stream)] * (action == "forward")
                del output
            elif pending:
                output, tapes.stream = pending.pop(choices.randrange(len(pending)) if choices.random() < 0.3 else -1)
                if action == "backward":
                    retains, is_differentiable = choices.random() < 0.2, choices.random() < 0.05
                    loss = output.sum() if choices.random() < 0.3 else output.square().sum()
                    found = gradients(
                        loss, models, retain_graph=retains, create_graph=is_differentiable, allow_unused=True
                    )
                    results.append([x if x is None else x.detach() for x in found])
                    pending += [(output, tapes.stream)] * retains
                    del loss, found
                del output
        return results

    check(story, breaks=None)
    assert sum(tapes.replays) >= 10
