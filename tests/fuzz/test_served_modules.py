"""Random histories of a served model: calls by every route, among stances, patches, new submodules and new sizes."""

import copy
import random

import torch
from helpers import assert_compiled, assert_same, outcome
from torch import nn

import pycompile

LIMIT = 1000  # so that nothing is left to eager for want of variants
ran_compiled = []


class Block(nn.Module):
    def __init__(self, scale=1):
        super().__init__()
        self.linear, self.scale = nn.Linear(4, 4), scale
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        ran_compiled.append(pycompile.is_compiling())
        self.calls += 1
        return self.linear(x).tanh() * self.scale


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.layers = Block(), nn.ModuleList([Block(), Block(2), Block()])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    def encode(self, x):
        return self.encoder.forward(x)

    def generate(self, x):
        return self(self(self.encode(x)))

    def stream(self, x):
        for layer in self.layers:
            yield (x := layer(x))

    def apply_last(self, x):
        return list(map(self.layers[-1], [x, -x]))

    def fail(self, x):
        raise ValueError(self.encoder(x).shape)


WHOLE = [lambda model, x: model(x), lambda model, x: model.forward(x)]  # which share their variants and their stance
ROUTES = [
    *WHOLE,
    lambda model, x: model.encode(x),
    lambda model, x: model.generate(x),
    lambda model, x: list(model.stream(x)),
    lambda model, x: next(model.stream(x)),
    lambda model, x: model.apply_last(x),
    lambda model, x: model.fail(x),
]
CHANGES = [
    lambda model, at: model.layers.append(Block(3)),
    lambda model, at: model.layers.insert(at, model.encoder),
    lambda model, at: setattr(model, "encoder", Block(-1)),
    lambda model, at: setattr(model.layers[at], "scale", 0.5),
    lambda model, at: model.layers[at].linear.weight.data.neg_(),
    lambda model, at: model.layers[at].register_forward_hook(lambda _, args, result: result + args[0]),
    lambda model, at: model.layers[at].requires_grad_(False),
]
STANCES = ["default"] * 4 + ["force_eager", "eager_on_recompile"]


def history(seed, compile):
    """Each call's outcome and buffers. `compile` is None for eager."""
    generator = random.Random(seed)
    torch.manual_seed(seed)
    original = Model()
    served = compile(original) if compile else original
    seen, has_run_whole = [], False
    for _ in range(10):
        if generator.random() < 0.25:
            generator.choice(CHANGES)(generator.choice([original, served]), generator.randrange(3))
        if generator.random() < 0.05:
            original = copy.deepcopy(original)
            served = compile(original) if compile else original
        route, stance = generator.choice(ROUTES), generator.choice(STANCES)
        is_served = generator.random() < 0.8
        x = torch.randn(generator.choice([2, 2, 3, 70]), 4)
        ran_compiled.clear()
        graphs = pycompile.stats().graphs
        with pycompile.set_stance(stance), generator.choice([torch.no_grad, torch.inference_mode, torch.enable_grad])():
            seen.append(outcome(route, served if is_served else original, x))
        seen.append([buffer.item() for buffer in original.buffers()])
        if not (compile and is_served) or stance == "force_eager":
            assert not any(ran_compiled)
        elif stance == "default":
            assert ran_compiled and all(ran_compiled)
        assert stance == "default" or not has_run_whole or route not in WHOLE or pycompile.stats().graphs == graphs
        has_run_whole |= route in WHOLE and any(ran_compiled)
    return seen


def test_history(program_seed):
    served = history(program_seed, lambda model: pycompile.compile(model, backend="eager", recompile_limit=LIMIT))
    assert_same(served, history(program_seed, None))
    assert_compiled(graphs=None)
