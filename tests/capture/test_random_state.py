"""Seeding, saving and restoring the generator, which is a break only before a draw."""

import pytest
import torch
from helpers import check, check_story
from torch.utils._mode_utils import no_dispatch

import pycompile


def forked(x, seed):
    x = x + torch.rand(3)
    with torch.random.fork_rng(devices=[]):
        assert torch.manual_seed(seed) is torch.default_generator
        return x * 2


def saved(x, seed):
    torch.manual_seed(seed)
    with no_dispatch():
        state = torch.get_rng_state()
    torch.manual_seed(0)
    return x * 2, state


def drawing(x, seed):
    y = x + torch.rand(3)
    torch.manual_seed(seed)
    return y + torch.empty(6)[::2].normal_()


def examining(x, seed):
    return x * 2, torch.get_rng_state().sum()


def hiding(x, seed):
    y = x * 2
    with no_dispatch():
        return y + 1


@pytest.mark.parametrize("function", [forked, saved, drawing, examining, hiding])
def test_the_stream_is_eagers(function):
    def story(compile):
        compiled = compile(function, dynamic=True)
        return [(compiled(torch.ones(3), seed), torch.rand(2)) for seed in (5, 6, 70)]

    is_whole = function in (forked, saved)
    check_story(story, 1 if is_whole else None, None, None, backend="prims", eager_random=True)
    assert (pycompile.stats().graph_breaks == 0) == is_whole


def test_a_seed_is_set_by_stored_code_too():
    check(saved, torch.ones(3), 5)
