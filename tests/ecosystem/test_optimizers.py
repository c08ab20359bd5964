import functools

import pytest
import torch
from helpers import assert_compiled, assert_same, check, check_story, run_python
from torch import nn, optim

import pycompile

OPTIMIZERS = {
    "SGD": functools.partial(optim.SGD, weight_decay=0.1),
    "SGD with momentum": functools.partial(optim.SGD, momentum=0.9, nesterov=True),
    "Adam": functools.partial(optim.Adam, amsgrad=True, weight_decay=0.1),
    "AdamW": optim.AdamW,
    "RMSprop": optim.RMSprop,
}


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_clipped_and_scheduled_step_is_compiled_once(name, foreach):
    def story(compile):
        model = nn.Sequential(*[nn.Linear(12, 12) for _ in range(4)])
        groups = [{"params": model[:2].parameters()}, {"params": model[2:].parameters(), "lr": 0.02}]
        optimizer = OPTIMIZERS[name](groups, lr=0.05, foreach=foreach)
        schedule = optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 4)

        @compile
        def step():
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            return norm

        norms = []
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.randn(3, 12)).square().sum().backward()
            norms.append(step())
            schedule.step()
        return norms, model.state_dict(), optimizer.state_dict(), [p.grad for p in model.parameters()]

    check_story(story, graphs=1 + ("momentum" in name), breaks=0, fallbacks=0)  # whose first step is another program
    assert pycompile.stats().kernels <= 16


def test_the_state_is_not_created_early_where_the_program_could_tell():
    def story(compile):
        weight = nn.Parameter(torch.ones(3))
        optimizer, weight.grad = optim.Adam([weight]), torch.ones(3)
        step = compile(lambda: (len(optimizer.state), optimizer.step(), len(optimizer.state)))
        return step(), step(), weight.detach()

    check_story(story)


def test_foreach_functions():
    def each(xs, ys):
        torch._foreach_addcdiv_(xs, ys, torch._foreach_exp(ys), torch.tensor([0.5, 2.0]))
        torch._foreach_maximum_(xs, [0.1, -0.1])
        return torch._foreach_norm(xs), torch._foreach_pow(2, ys), torch._foreach_add(xs, ys, alpha=3)

    check(each, [torch.randn(5), torch.randn(2, 3)], [torch.randn(5), torch.randn(2, 3)])


def test_inputs_are_written_in_place_and_their_versions_move():
    def update(a, b):
        old = a + 0
        a.mul_(b).add_(1)
        b.sub_(old.flip(0))

    compiled, a, b = check(update, torch.randn(70), torch.randn(70)), torch.randn(70), torch.randn(70)
    for function, allocates in ((lambda a, b: a.lerp(b, 0.5), True), (lambda a, b: a.lerp_(b, 0.5), False)):
        blend = pycompile.compile(function)
        blend(a.clone(), b)
        with torch.profiler.profile(profile_memory=True) as profile:
            blend(a, b)
        sizes = [event.nbytes() for event in profile.profiler.kineto_results.events()]
        assert (max(sizes) >= a.nbytes) == allocates
    assert a._version
    compiled(a, b)
    assert b._version


def test_a_write_waits_for_all_that_can_fail():
    def update(total, table, index):
        total.add_(1)
        return table[index].sum()

    compiled, total = check(update, torch.ones(9), torch.ones(4), torch.tensor([1, 2])), torch.ones(9)
    with pytest.raises(IndexError):
        compiled(total, torch.ones(4), torch.tensor([1, 7]))
    assert_same(total, torch.full([9], 2.0))
    assert_compiled()


def test_a_step_and_a_new_module_are_one_graph_after_a_real_torch_compile():
    program = """
        import torch, pycompile
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
        weight = torch.nn.Parameter(torch.ones(3))
        weight.grad = torch.ones(3)
        layers = torch.nn.ModuleList([torch.nn.ReLU()])
        optimizer = torch.optim.Adam([weight], lr=0.25, fused=True)
        pycompile.compile(lambda: (optimizer.step(), len(layers[:1])), fullgraph=True)()
        print(pycompile.stats().graphs, round(weight[0].item(), 4))
    """
    assert run_python("-c", program).split() == ["1", "0.75"]
