"""A backward inside compiled code: whole training steps, and losses that are made of derivatives."""

import copy
import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import check, check_story, leaf
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import pycompile
from pycompile.autograd.segments import stage_segments
from pycompile.driver.pipelines import _run_prims
from pycompile.graph.gradients import DropGradients
from pycompile.inductor.planning import reserve_arena

QUICK = {"backend": "aot_eager"}
each_backend = pytest.mark.parametrize("backend", ["eager", "aot_eager"])


def mlp(inputs=6, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 12), nn.Tanh(), nn.Linear(12, outputs))


def grads(module):
    return [copy.deepcopy(parameter.grad) for parameter in module.parameters()]


def raised(function, *args):
    """The type and the first words of the exception, or None."""
    try:
        function(*args)
    except Exception as error:
        return type(error).__name__, str(error)[:40]


def break_messages(function, *args):
    return [entry.text for entry in pycompile.explain(function)(*args).breaks]


def test_a_whole_step_is_one_graph_from_its_first_call_and_after_a_warm_start():
    def story(compile):
        model = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.GELU(), nn.Linear(12, 3))
        average = copy.deepcopy(model).requires_grad_(False)
        optimizer = optim.AdamW(model.parameters(), 0.01, eps=1e-3)

        def step(x, labels):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), labels)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            with torch.no_grad():
                for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
                    mean.lerp_(parameter, 0.1)
            return loss

        step = compile(step, fullgraph=True, dynamic=True)
        losses = [step(torch.randn(rows, 6), torch.randint(3, (rows,))) for rows in (8, 8, 700)]
        return losses, model.state_dict(), average.state_dict(), optimizer.state_dict(), grads(model)

    for traces in (1, 0):
        pycompile.reset()
        check_story(story, graphs=1)
        assert pycompile.stats().traces == traces


def test_a_schedule_and_an_averaged_model_inside_the_step_stop_recompiling():
    def story(compile):
        model = mlp()
        average = optim.swa_utils.AveragedModel(model)
        optimizer = optim.SGD(model.parameters(), 0.1)
        schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)

        @compile
        def step(x):
            model(x).square().mean().backward()
            optimizer.step()
            schedule.step()
            model.zero_grad()
            average.update_parameters(model)

        for _ in range(12):
            step(torch.randn(4, 6))
        return model.state_dict(), average.state_dict(), schedule.get_last_lr(), grads(model)

    check_story(story, **QUICK)
    assert pycompile.stats().graphs <= 4


@each_backend
def test_gradients_accumulate_in_place_and_absent_ones_stay_absent(backend):
    def story(compile):
        used, unused, frozen = leaf(3, 4), leaf(2), torch.randn(3, 4)
        strided = torch.randn(4, 3).t().requires_grad_()
        step = compile(lambda x: ((used + strided) * frozen * x).sum().backward())
        step(torch.randn(4))
        first = used.grad
        version = first._version
        step(torch.randn(4))
        is_shared = used.grad.data_ptr() == strided.grad.data_ptr()
        return first, used.grad is first, first._version > version, strided.grad.stride(), is_shared, unused.grad

    check_story(story, graphs=2, backend=backend)


@pytest.mark.parametrize("owner", ["optimizer", "model"])
def test_zeroing_keeps_the_tensors(owner):
    def story(compile):
        model = mlp()
        zero = (optim.SGD(model.parameters(), 0.1) if owner == "optimizer" else model).zero_grad
        step = compile(lambda x: (zero(set_to_none=False), model(x).sum().backward()))
        step(torch.randn(2, 6))
        before = [parameter.grad for parameter in model.parameters()]
        step(torch.randn(2, 6))
        return before, [parameter.grad is old for parameter, old in zip(model.parameters(), before, strict=True)]

    check_story(story, graphs=2, **QUICK)


@pytest.mark.parametrize("backend", ["prims", "inductor"])
def test_two_leaves_with_one_gradient_do_not_share_it(backend):
    def story(compile):
        a, b, add = leaf(3, 3), leaf(3, 3), compile(lambda a, b: a + b)
        for _ in range(2):
            add(a, b).sum().backward()
        return a.grad, b.grad

    check_story(story, graphs=1, backend=backend)


def test_a_result_whose_history_has_only_a_write_to_a_view():
    def story(compile):
        def step(x):
            y = x + 1
            y[0].add_(1)
            y.sum().backward()
            return y

        x = leaf(3)
        return raised(compile(step)(x).sum().backward), x.grad

    check_story(story, graphs=1, **QUICK)


def test_one_tensor_in_two_roles_gets_both_gradients():
    def story(compile):
        step = compile(lambda a, b: (a * b.sin()).sum().backward())
        a, b, both = leaf(3), leaf(3), leaf(3)
        step(a, b), step(both, both)
        return a.grad, b.grad, both.grad

    check_story(story, graphs=2, **QUICK)


@each_backend
@pytest.mark.parametrize("retain_graph", [False, True])
@pytest.mark.parametrize("updates", [False, True])
def test_a_second_backward_from_outside_does_what_eager_does(retain_graph, updates, backend):
    def story(compile):
        model = mlp()

        def step(x):
            loss = model(x).square().sum()
            loss.backward(retain_graph=retain_graph)
            for parameter in model.parameters() if updates else ():
                with torch.no_grad():
                    parameter -= 0.1 * parameter.grad
            return loss, loss.detach()[None]

        loss, alias = compile(step)(torch.randn(2, 6))
        return loss, loss.is_leaf, alias.data_ptr() == loss.data_ptr(), raised(loss.backward), grads(model)

    check_story(story, graphs=1, backend=backend)


MISUSES = {
    "a second backward": lambda w, y: (y.sum().backward(), y.sum().backward()),
    "a saved tensor that was written": lambda w, y: (y.sum(), y.mul_(2))[0].backward(),
    "a second grad": lambda w, y: [torch.autograd.grad(y.sum(), w, allow_unused=True) for _ in range(2)],
    "no scalar": lambda w, y: y.backward(),
    "a seed of another shape": lambda w, y: y.backward(y.detach()[1:]),
    "no history": lambda w, y: y.detach().sum().backward(),
    "an unused input": lambda w, y: torch.autograd.grad(y.sum(), w * 2),
    "freezing a result": lambda w, y: y.requires_grad_(False),
    "a gradient of another shape": lambda w, y: setattr(w, "grad", y.detach()[1:]),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_a_misuse_raises_as_in_eager(misuse):
    def story(compile):
        weight = leaf(3)
        return raised(compile(lambda: MISUSES[misuse](weight, weight.exp()))), weight.grad

    assert story(lambda function: function)[0]
    check_story(story, breaks=None, **QUICK)


def test_a_failure_in_the_middle_of_a_step_leaves_what_eager_leaves():
    def story(compile):
        model = mlp()
        optimizer = optim.SGD(model.parameters(), 0.1)

        @compile
        def steps(x, labels):
            for batch in labels:
                optimizer.zero_grad()
                F.cross_entropy(model(x), batch).backward()
                optimizer.step()

        seen = []
        for labels in ([[0, 1], [2, 0]], [[0, 1], [2, 7]], [[7, 1], [2, 0]]):
            seen += (
                raised(steps, torch.randn(2, 6), torch.tensor(labels)),
                copy.deepcopy(model.state_dict()),
                grads(model),
            )
        return seen

    check_story(story, graphs=1)


def test_old_gradients_are_freed_where_the_step_drops_them_and_outlast_a_forward_that_fails():
    def story(compile):
        weight, table = leaf(600, 500), torch.randn(4)
        optimizer = optim.SGD([weight], 0.1)

        @compile
        def step(x, labels, early, late):
            loss, picked = F.cross_entropy(F.linear(x, weight), labels), table[early]
            optimizer.zero_grad()
            (loss + table[late].sum()).backward()
            optimizer.step()
            return picked * weight.detach()[0, 0]

        seen = []
        for indices in [(1, 1, 1), (600, 1, 1), (1, 4, 1), (1, 1, 4), (1, 1, 1)]:
            error = raised(step, torch.randn(1, 500), *map(torch.tensor, zip(indices)))
            seen += error, copy.deepcopy(weight.grad), weight.detach().clone()
        return seen

    with mock.patch.object(DropGradients, "__call__", autospec=True, side_effect=DropGradients.__call__) as dropping:
        check_story(story, graphs=1)
    assert dropping.call_count == 3


def derivative(y, x):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


@pytest.mark.parametrize("leaf_is", ["made inside", "an input that is thawed", "an input", "a slice of an input"])
def test_a_loss_made_of_third_derivatives(leaf_is):
    def story(compile):
        net = mlp(2, 1)

        def residual(x, t):
            if leaf_is == "made inside":
                x, t = x.clone().requires_grad_(), t.detach().requires_grad_()
            elif leaf_is == "an input that is thawed":
                x.requires_grad = t.requires_grad = True
            u = net(torch.cat([x, t], 1))
            slope = derivative(u, x)
            return u, derivative(u, t) + derivative(derivative(slope, x), x) + u * slope

        residual = compile(residual, fullgraph=True, dynamic=True)
        seen = []
        for rows in (5, 300):
            points = torch.rand(rows, 2, requires_grad=leaf_is == "a slice of an input")
            x, t = points[:, :1], points[:, 1:]
            if leaf_is == "an input":
                x.requires_grad_(), t.requires_grad_()
            u, error = residual(x, t)
            u.retain_grad()
            error.square().mean().backward()
            seen += u, error, u.grad, x.requires_grad, x.grad if x.is_leaf else points.grad, grads(net)
        return seen

    check_story(story, graphs=1, **({} if leaf_is == "made inside" else QUICK))


def test_an_inner_step_is_differentiated_from_outside():
    def adapt(x, *weights):
        for _ in range(2):
            slopes = torch.autograd.grad(F.linear(x, *weights).tanh().sum(), weights, create_graph=True)
            weights = [weight - 0.1 * slope for weight, slope in zip(weights, slopes, strict=True)]
        return F.linear(x, *weights).square().mean()

    check(adapt, torch.randn(4, 3), leaf(2, 3), leaf(2), **QUICK)


def test_a_history_that_began_outside_is_left_to_eager():
    def story(compile):
        weight = leaf(3)
        step = compile(lambda y: (y * weight).sum().backward())
        slope = compile(lambda y: torch.autograd.grad((y * weight).sum(), weight))
        step(leaf(3)), step(weight.exp())
        return weight.grad, slope(leaf(3)), slope(weight.exp())

    check_story(story, graphs=4, breaks=2, **QUICK)


def test_a_break_between_the_forward_and_the_backward():
    def saliency(x, weight):
        x = x.detach().requires_grad_()
        hidden = (x * weight).tanh()
        loss = hidden.square().sum()
        pycompile.graph_break()
        return torch.autograd.grad(loss, [x, hidden])

    for weight in (leaf(3), torch.randn(3)):
        check(saliency, torch.randn(3), weight, graphs=None, breaks=None, **QUICK)


@each_backend
def test_a_new_leaf_is_returned_with_its_gradient(backend):
    def story(compile):
        def attack(x):
            noise = torch.zeros(3, requires_grad=True)
            (x + noise).sin().sum().backward()
            noise.data += 0.1 * noise.grad.sign()
            return noise

        def slope(x):
            x = torch.autograd.Variable(x, requires_grad=True)
            return derivative(x.sin(), x)

        noise, isolated = compile(attack)(torch.randn(3)), compile(slope)(torch.randn(3))
        noise.square().sum().backward(), isolated.sum().backward()
        return noise, noise.is_leaf, noise.grad, isolated

    check_story(story, graphs=2, backend=backend)


@each_backend
def test_two_networks_are_frozen_in_turn(backend):
    def story(compile):
        generator, critic = mlp(6, 6), mlp(6, 1)

        @functools.partial(compile, fullgraph=True)
        def step(z):
            for trained, sign in ((critic, 1), (generator, -1)):
                trained.requires_grad_(True).zero_grad()
                (sign * critic(generator(z))).mean().backward()
                trained.requires_grad_(False)

        seen = []
        for _ in range(3):
            step(torch.randn(4, 6))
            seen += grads(generator), grads(critic), [x.requires_grad for x in generator.parameters()]
        return seen

    check_story(story, breaks=0, **QUICK | {"backend": backend})


@each_backend
def test_hooks_run_once_and_in_order(backend):
    def story(compile):
        model, log = mlp(), []
        for name, parameter in model.named_parameters():
            parameter.register_hook(lambda gradient, name=name: log.append(name) or gradient.clamp(-0.5, 0.5))
            parameter.register_post_accumulate_grad_hook(lambda x: log.append(x.grad * 1))

        def step(x):
            hidden = model[0](x)
            active = hidden.tanh()
            hidden.register_hook(log.append)
            active.register_hook(lambda gradient: -gradient)
            active.retain_grad()
            loss = model[2](active).square().sum()
            loss.backward()
            return active.grad, raised, loss

        retained, _, loss = compile(step, fullgraph=True)(torch.randn(2, 6))
        return retained, list(log), grads(model), raised(loss.backward)

    check_story(story, graphs=1, backend=backend)


def test_a_hook_that_is_added_later_is_not_missed():
    def story(compile):
        weight, log = leaf(3), []
        step = compile(lambda: (setattr(weight, "grad", None), weight.square().sum().backward()))
        step()
        accumulator = torch.autograd.graph.get_gradient_edge(weight).node
        step()
        with weight.register_hook(lambda gradient: gradient * 2):
            step()
            log.append(weight.grad)
        accumulator.register_hook(lambda *gradients: log.append("sent"))
        step()
        return log, weight.grad

    check_story(story, graphs=3, breaks=1, **QUICK)


def test_a_clipped_gradient_takes_the_memory_of_the_raw_one():
    def story(compile):
        weight = leaf(300, 300)

        @compile
        def step(x):
            weight.grad = None
            F.linear(x, weight).square().sum().backward()
            nn.utils.clip_grad_norm_([weight], 1.0)

        step(torch.randn(8, 300))
        return weight.grad, weight.grad._is_view()

    with mock.patch("pycompile.inductor.planning.reserve_arena", wraps=reserve_arena) as reserving:
        check_story(story, graphs=1)
    assert max(x.meta.numel for x in reserving.call_args.args[2] if x.in_arena) < 300 * 300


def test_a_step_that_is_cut_before_the_optimizer_for_cuda_graphs(monkeypatch):
    monkeypatch.setattr("pycompile.autograd.segments.gpus_of", lambda graph: ["cuda"])
    monkeypatch.setattr("pycompile.autograd.segments._needs_the_host", lambda x: "alpha" in x.kwargs)

    def story(compile):
        model = nn.Sequential(mlp(), nn.BatchNorm1d(3))
        optimizer = optim.SGD(model.parameters(), 0.1)

        @compile
        def step(x):
            optimizer.zero_grad()
            loss = model(x).sin().mean()
            loss.backward()
            optimizer.step()
            return loss, loss * 2

        return [step(torch.randn(4, 6)) for _ in range(2)], model.state_dict(), grads(model)

    with mock.patch("pycompile.autograd.compiler.stage_segments", wraps=stage_segments) as staging:
        check_story(story, graphs=1, mode="reduce-overhead", **QUICK)
    assert len(staging.call_args.args[2]) == 1


def test_each_autocast_region_casts_the_weights_as_they_are_then():
    def story(compile):
        weight = leaf(4, 4)

        @compile
        def steps(x):
            for _ in range(2):
                with torch.autocast("cpu"):
                    loss = F.linear(x, weight).float().square().sum()
                with torch.no_grad():
                    weight.sub_(torch.autograd.grad(loss, weight)[0].sign())

        steps(torch.randn(2, 4))
        return weight

    for backend in ("eager", "aot_eager"):
        pycompile.reset()
        check_story(story, graphs=1, backend=backend)


def with_backward(loss):
    def step(*args):
        result = loss(*args)
        result.backward()
        return result

    return step


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "prims"])
def test_a_checkpoint_is_computed_again_with_the_same_dropout(backend):
    def story(compile):
        block = nn.Sequential(nn.Linear(6, 6), nn.Dropout(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
        step = compile(with_backward(lambda x: checkpoint(block, x, use_reentrant=False).square().sum()))
        return step(torch.randn(4, 6)), grads(block)

    check_story(story, graphs=1, backend=backend, eager_random=True, fallbacks=None)


@pytest.mark.parametrize("is_inside", [False, True])
def test_checkpoints_are_computed_again_one_at_a_time(is_inside):
    """Each block begins with a norm, so no product needs its input in memory."""
    blocks = [nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)) for _ in range(3)]

    def loss(x):
        for block in blocks:
            x = checkpoint(lambda x, block=block: x + block(x), x, use_reentrant=False)
        return x.square().sum()

    with mock.patch("pycompile.driver.pipelines._run_prims", wraps=_run_prims) as running:
        step = pycompile.compile(with_backward(loss) if is_inside else loss, backend="prims")
        result = step(leaf(40, 6))
        is_inside or result.backward()
    names = [node.operator.name for call in running.call_args_list for node in call.args[0].nodes]
    tanhs = [at for at, name in enumerate(names) if name == "tanh"]
    assert len(tanhs) == 6 and all(names[a:b].count("matmul") >= 4 for a, b in itertools.pairwise(tanhs[3:]))


def test_a_long_loop_of_steps_is_not_unrolled(monkeypatch):
    monkeypatch.setattr("pycompile.capture.pytorch.backward.MAX_UNROLLED_CALLS", 30)

    def story(compile):
        weight = leaf(3)

        @compile
        def train():
            for _ in range(40):
                weight.square().sum().backward()
                weight.data -= 0.1 * weight.grad
                weight.grad = None

        train()
        return weight

    check_story(story, breaks=None, **QUICK)
    assert pycompile.stats().graphs <= 4


@pytest.mark.filterwarnings("ignore:mean is more than")
def test_a_break_names_the_call_that_the_user_wrote():
    weight = leaf(3)
    (message,) = break_messages(lambda y: (y * 2).sum().backward(), weight.exp())
    assert "in Tensor.backward: " in message and "Compute that tensor in the compiled function" in message
    message, *_ = break_messages(lambda x: nn.init.trunc_normal_(x * 2, 100.0), torch.ones(3))
    assert "in trunc_normal_: " in message and "Call trunc_normal_ outside the compiled code." in message
