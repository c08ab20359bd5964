"""Guards that have held a few times are checked against a snapshot of words in memory. It must miss no change."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import assert_same, check_story
from torch import nn

import pycompile


def world():
    """A model whose guards read each kind of word, and a change to each."""
    shift = 1

    def shifted(x, scale=1):
        return x * scale + shift

    class Layer(nn.Module):
        gain = 2

        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.rand(3))
            self.items = [(1, 2), torch.rand(3)]
            self.function = shifted

        def forward(self, x):
            return self.function(x).sin() * self.weight * self.gain + self.items[-1] + sum(self.items[0])

    class Negating(Layer):
        def forward(self, x):
            return -x

    def new_tuple_at_the_same_address(layer, number):
        layer.items[0] = None
        layer.items[0] = (number, number)

    def new_dict(layer, number):
        layer.__dict__ = vars(layer) | {"gain": number}

    def new_layer(layer, number):
        model[number % 4] = Layer()
        gc.collect(0)

    model = nn.Sequential(*[Layer() for _ in range(4)])
    changes = {
        "attribute": lambda layer, number: setattr(layer, "gain", number),
        "class attribute": lambda layer, number: setattr(Layer, "gain", number),
        "class": lambda layer, number: setattr(layer, "__class__", Negating if type(layer) is Layer else Layer),
        "dict": new_dict,
        "parameter": lambda layer, number: setattr(layer, "weight", nn.Parameter(torch.rand(3))),
        "data": lambda layer, number: setattr(layer.weight, "data", torch.rand(3, 2)[:, 0]),
        "hook": lambda layer, number: layer.register_forward_hook(lambda module, args, result: result * 2),
        "item": lambda layer, number: layer.items.__setitem__(-1, torch.rand(3)),
        "length": lambda layer, number: layer.items.append(torch.rand(3)),
        "tuple": new_tuple_at_the_same_address,
        "cell": lambda layer, number: setattr(shifted.__closure__[0], "cell_contents", number),
        "code": lambda layer, number: setattr(shifted, "__code__", (lambda x, scale: x * scale - shift).__code__),
        "default": lambda layer, number: setattr(shifted, "__defaults__", (number,)),
        "submodule": new_layer,
    }
    return model, changes


def story_of(names):
    def story(compile):
        model, changes = world()
        compiled, seen = compile(model, recompile_limit=100), []
        for number, name in enumerate(names, 3):
            seen += [compiled(torch.ones(3)) for _ in range(4)]
            changes[name](model[number % 4], number)
        return [*seen, compiled(torch.ones(3))]

    return story


@pytest.mark.parametrize("name", world()[1])
def test_a_change_is_noticed(name):
    check_story(story_of([name]), backend="eager")


@pytest.mark.parametrize("seed", range(4))
def test_a_series_of_changes(seed):
    check_story(story_of(random.Random(seed).choices(list(world()[1]), k=12)), backend="eager")


def test_instances_take_turns_in_threads():
    models = [nn.Sequential(*[nn.Linear(3, 3) for _ in range(8)]) for _ in range(2)]
    compiled, x = [pycompile.compile(model, backend="eager") for model in models], torch.ones(3)
    turns = [0] * 4 + random.Random(0).choices((0, 1), k=200)
    with ThreadPoolExecutor(3) as pool:
        assert_same(list(pool.map(lambda turn: compiled[turn](x), turns)), [models[turn](x) for turn in turns])
    assert pycompile.stats().graphs == 1


def test_a_dict_that_is_written_must_stay_apart_from_those_in_the_snapshot():
    def story(compile):
        model, table = world()[0], {"gain": 2}

        def function(log, x):
            log["gain"] = 5
            return model(x) * table["gain"]

        compiled = compile(function)
        return [compiled(log, torch.ones(3)) for log in ({}, {}, {}, {}, {}, table)]

    check_story(story, backend="eager")


def test_repeated_stores_keep_the_order_of_keys_and_the_last_values():
    def function(log, x):
        for step in range(4):
            log["last"] = x + step
            log[f"key {step % 2}"] = step
        return x.sin()

    check_story(lambda compile: [compile(function)(log := {}, torch.ones(3)), log], backend="eager")
