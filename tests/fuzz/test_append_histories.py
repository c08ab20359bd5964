"""Random histories of growing tensors: compiled steps among forks, crops, kept aliases, writes and failures."""

import copy
import pickle
import random
import types

import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, outcome

import pycompile
from pycompile.runtime.cache import store


def step(state, x, index):
    chosen = x[index]
    state.keys = torch.cat([state.keys, x], -2)
    state.log["rows"] = torch.cat([state.log["rows"], chosen.flatten(1)[:, :32]])
    return F.scaled_dot_product_attention(x, state.keys, state.keys) + state.log["rows"].mean(0)


def mapped(state, function):
    return types.SimpleNamespace(keys=function(state.keys), log={"rows": function(state.log["rows"])})


FORKS = [
    lambda state: mapped(state, lambda x: x),
    lambda state: mapped(state, torch.Tensor.detach),
    lambda state: mapped(state, lambda x: x[..., :-2, :]),
    lambda state: mapped(state, lambda x: x[..., :-2, :].detach()),
    lambda state: mapped(state, lambda x: x[..., 1:, :].detach()),
    lambda state: mapped(state, lambda x: x.flip(0)),
    lambda state: mapped(state, lambda x: torch.from_numpy(x.numpy())),
    lambda state: types.SimpleNamespace(keys=state.keys.clone(), log=state.log),
    lambda state: pickle.loads(pickle.dumps(state)),
    copy.deepcopy,
]
EVENTS = ["step"] * 8 + ["fail", "fork", "fork", "replace", "drop", "write", "write"]


def history(seed, run):
    """All that a program can see of its states, after each event."""
    generator = random.Random(seed)
    torch.manual_seed(seed)
    length = generator.choice([30, 60, 200])
    states = [types.SimpleNamespace(keys=torch.randn(2, 2, length, 32), log={"rows": torch.randn(4 * length, 32)})]
    seen = []
    for event in generator.choices(EVENTS, k=60):
        at = generator.randrange(len(states))
        if event in ("step", "fail"):
            x = torch.randn(2, 2, generator.choice([2, 2, 3, 17]), 32)
            seen.append(outcome(run, states[at], x, torch.tensor([1, 2 if event == "fail" else 0])))
        elif event == "fork":
            states.append(generator.choice(FORKS)(states[at]))
        elif event == "replace":
            states[at] = generator.choice(FORKS)(states[at])
        elif event == "drop" and len(states) > 1:
            del states[at]
        elif event == "write":
            mapped(states[at], torch.Tensor.neg_)
        seen.append([(state.keys.sum(2), state.log["rows"].clone()) for state in states])
    return seen


def test_history(program_seed, monkeypatch):
    monkeypatch.setattr(store, "source_digest", lambda: __name__)  # so that all the seeds share their variants
    assert_same(history(program_seed, pycompile.compile(step)), history(program_seed, step))
    assert_compiled(graphs=None)
