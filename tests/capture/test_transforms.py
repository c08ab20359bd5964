"""torch.func and forward-mode autograd, inside compiled code and around it."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, check, check_story, compare, leaf, outcome, run_python
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, grad_and_value, hessian, jacfwd, jacrev, jvp, vjp, vmap

import pycompile

# Eager's forward derivatives go through torch.jit, and some of its batching rules are loops.
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script.*", "ignore:There is a performance drop")


def energy(x):
    return (x.sin() * x.roll(1)).sum()


def pulled_back(x, w):
    y, pull = vjp(lambda x: {"a": x.tanh() * w, "b": x.sum()}, x)
    return y, pull({"a": w, "b": w[0]}), pull(y)


def with_dual_numbers(x, w):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual((forward_ad.make_dual(x, w) * w).exp()))


def written_in_place(x, w):
    y = x * 2
    y[1:].mul_(w[1:])
    return y.unsqueeze_(0).sin()


PROGRAMS = {
    "vmap": lambda x, w: vmap(lambda a, b: {"y": a * b.sum()}, (0, None), out_dims=-1)(x, w),
    "named results": lambda x, w: vmap(lambda a: (a * 0.1 * w + torch.tensor(1)).max(0))(x),
    "chunks": lambda x, w: vmap(torch.mul, chunk_size=2)(x, w),
    "grad": lambda x, w: grad(lambda a, b: energy(a * b), argnums=(0, 1))(x, w),
    "aux": lambda x, w: grad_and_value(lambda a: (energy(a * w), a.cos()), has_aux=True)(x),
    "grad of grad": lambda x, w: grad(lambda a: grad(energy)(a * w).square().sum())(x),
    "grad of vmap": lambda x, w: grad(lambda a: vmap(lambda b: energy(a * b))(w).sum())(x),
    "vjp": pulled_back,
    "jvp": lambda x, w: jvp(energy, (x,), (w,)),
    "jvp of jvp": lambda x, w: jvp(lambda a: jvp(energy, (a,), (w,))[1], (x,), (w,)),
    "jvp of a view": lambda x, w: jvp(lambda a: a[1:].exp(), (x[::2],), (w[::2] * 2,)),
    "jacrev": lambda x, w: jacrev(lambda a, b: a.softmax(0) * b, argnums=(0, 1))(x, w),
    "jacfwd": lambda x, w: jacfwd(lambda a: (a.softmax(0) * w, a.sum()))(x),
    "hessian": lambda x, w: hessian(energy)(x * w),
    "writes": lambda x, w: (jacfwd(written_in_place)(x, w), jacrev(written_in_place)(x, w)),
    "dual level": with_dual_numbers,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_transforms_are_one_graph_with_eagers_gradients(name):
    compiled = pycompile.compile(PROGRAMS[name], fullgraph=True, backend="prims")
    compare(PROGRAMS[name], compiled, leaf(5, dtype=torch.float64), leaf(5, dtype=torch.float64))
    assert_compiled(fallbacks=None)


@pytest.mark.parametrize("name", ["vmap", "grad of vmap", "jacrev", "hessian"])
def test_sizes_stay_symbolic(name):
    compiled = pycompile.compile(PROGRAMS[name], fullgraph=True, dynamic=True)
    for size in (5, 67):
        compare(PROGRAMS[name], compiled, *torch.randn(2, size, dtype=torch.float64).unbind())
    assert_compiled()


def test_an_absent_tangent_of_symbolic_size_under_a_second_transform():
    def program(x, y):
        gradient = torch.func.grad(lambda p: torch.cat([p, y]).square().sum())
        return torch.func.jvp(gradient, (x,), (x.cos(),))

    compiled = pycompile.compile(program, fullgraph=True, dynamic=True)
    for size in (5, 67):
        compare(program, compiled, *torch.randn(2, size, dtype=torch.float64).unbind())
    assert_compiled(graphs=None)  # before torch 2.14, `cat` fixes the size


def classifier():
    return nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 3))


def test_per_sample_gradients_leave_the_module_alone_and_start_warm():
    model = classifier()
    before = list(model.parameters())
    weights = {name: x.detach() * 2 for name, x in model.named_parameters()}

    def loss(weights, x, label):
        return F.cross_entropy(functional_call(model, weights, x[None]), label[None])

    each = vmap(grad(loss), (None, 0, 0))
    compiled = check(each, weights, torch.randn(5, 6), torch.randint(3, (5,)), fullgraph=True, dynamic=True)
    compare(each, compiled, weights, torch.randn(70, 6), torch.randint(3, (70,)))
    assert_compiled()
    assert all(x is y for x, y in zip(model.parameters(), before, strict=True))
    bad = weights, torch.randn(5, 6), torch.tensor([0, 1, 3, 0, 0])
    assert outcome(compiled, *bad) == outcome(each, *bad)


def test_functional_call_ties_weights_and_updates_the_given_buffers():
    def story(compile):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
        model[2].weight = model[0].weight
        state = {"0.weight": leaf(4, 4), "1.running_mean": torch.zeros(4)}
        compile(lambda x: functional_call(model, state, x), fullgraph=True)(torch.randn(3, 4)).sin().sum().backward()
        return state, state["0.weight"].grad, model.state_dict(), model[0].weight.grad

    check_story(story, graphs=1)


LOSSES = {
    "cross-entropy": lambda x: F.cross_entropy(x, torch.tensor([2, -100, 0]), x.new_tensor([1, 2, 3, 4])),
    "image": lambda x: F.nll_loss(x.view(1, 3, 2, 2).sin(), torch.tensor([[[0, 2], [1, 1]]]), reduction="sum"),
    "mse": lambda x: F.mse_loss(x, x.flip(0).exp()),
    "huber": lambda x: F.huber_loss(x, x.flip(0).exp(), delta=0.7),
    "smooth": lambda x: F.smooth_l1_loss(x, x.flip(0).exp(), beta=0.7),
    "addr": lambda x: torch.addr(x, x[:, 0], x[0], beta=2, alpha=3).trace(),
    "log-sigmoid": lambda x: F.logsigmoid(x * (x > 0) - x.flip(0).relu()).sum(),
    "gelu": lambda x: (F.gelu(x) * F.gelu(x, approximate="tanh")).sum(),
    "layer norm": lambda x: F.layer_norm(x, [4], x[0], x[1]).sin().sum(),
    "statistics": lambda x: sum(part.sin().sum() for part in torch.native_layer_norm(x, [4], None, None, 0.1)),
    "batch norm": lambda x: F.batch_norm(x, None, None, x[0], x[1], training=True).sin().sum(),
    "frozen batch norm": lambda x: F.batch_norm(x, x.new_ones(4), x.new_ones(4) * 2, x[0], x[1]).sin().sum(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_operators_whose_rules_are_ours(name):
    x = torch.randn(3, 4, dtype=torch.float64)
    want = torch.autograd.functional.hessian(LOSSES[name], x)
    assert_same(pycompile.compile(hessian(LOSSES[name]), fullgraph=True, backend="prims")(x), want, strides=False)
    assert_compiled(fallbacks=None)


def test_the_checks_of_distributions_stay_in_the_graph():
    score = vmap(grad(lambda scale, x: torch.distributions.Normal(0.0, scale).log_prob(x)))
    compiled = check(score, torch.rand(4) + 1, torch.randn(4), fullgraph=True)
    bad = -torch.rand(4), torch.randn(4)
    assert outcome(compiled, *bad) == outcome(score, *bad)


def test_an_absent_tangent_is_not_multiplied_by_infinity():
    check(lambda x, w: jvp(lambda a: a * w, (x,), (w,)), torch.tensor([float("inf"), 1]), torch.ones(2))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_randomness(randomness):
    noisy = vmap(lambda x: F.dropout(x, 0.5) + torch.rand(40), randomness=randomness)
    rows = pycompile.compile(noisy, fullgraph=True)(torch.ones(3, 40))
    assert torch.equal(rows[0], rows[1]) == (randomness == "same")
    pycompile.reset()
    check_story(lambda compile: compile(noisy)(torch.ones(3, 40)), eager_random=True, fallbacks=None)


class Doubling(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.clone())
    setup_context = staticmethod(lambda context, inputs, output: None)
    backward = staticmethod(lambda context, gradient: gradient * 2)


@torch.library.custom_op("pycompile_tests::steep", mutates_args=())
def steep(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


steep.register_fake(torch.empty_like)
steep.register_autograd(lambda context, gradient: gradient * 3)


def printing(x):
    print(end="")
    return x.sin()


def broken_in_a_dual_level(x):
    y = x.cos()
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(printing(forward_ad.make_dual(y, x))).tangent


@pytest.mark.parametrize(
    "program",
    [
        lambda x: vmap(printing)(x.cos()) + 1,
        lambda x: vmap(Doubling.apply)(x.cos()) + 1,
        lambda x: (lambda y, pull: pull(printing(y)))(*vjp(torch.sin, x.cos())),
        lambda x: vmap(steep)(x.cos()) + 1,
        broken_in_a_dual_level,
    ],
)
def test_a_break_leaves_the_whole_transform_to_eager(program):
    compare(program, pycompile.compile(program, backend="aot_eager"), leaf(4))
    assert_compiled(graphs=None, breaks=None)
    assert pycompile.stats().graph_breaks


@pytest.mark.parametrize(
    "program",
    [
        vmap(lambda x: x + torch.rand(())),
        vmap(lambda x: x * x.item()),
        lambda x: vmap(torch.add)(x, x[1:]),
        lambda x: vmap(x.clone().add_)(x),
        grad(torch.sin),
        grad(lambda x: x.requires_grad_().sum()),
        lambda x: vjp(torch.sin, x)[1](x[:1]),
    ],
)
def test_misuse_raises_eagers_error(program):
    x = torch.randn(4)
    assert outcome(pycompile.compile(program), x) == outcome(program, x) and type(outcome(program, x)[0]) is str


def test_hooks_on_saved_tensors_are_refused_as_in_eager():
    x = torch.randn(4)
    compiled = check(grad(energy), x)
    with torch.autograd.graph.save_on_cpu():
        assert outcome(compiled, x) == outcome(grad(energy), x)


def test_a_compiled_function_under_an_outside_transform():
    def story(compile):
        function, x = compile(energy), torch.randn(4)
        return function(x), vmap(function)(torch.randn(3, 4)), hessian(function)(x), function(x)

    check_story(story, graphs=1)


def test_torchs_compiler_stays_unloaded():
    script = """
    import sys, torch, pycompile
    loss = lambda x: torch.nn.functional.cross_entropy(x, torch.tensor([1, 0]))
    pycompile.compile(torch.func.hessian(loss), fullgraph=True, backend="prims")(torch.randn(2, 3))
    print({"sympy", "torch._dynamo", "torch._decomp.decompositions_for_jvp"} & set(sys.modules))
    """
    assert run_python("-c", script).strip() == "set()"
