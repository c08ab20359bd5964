"""Calls that differ in ways that one variant can serve."""

import itertools

import pytest
import torch
from helpers import assert_compiled, check_story, compare, outcome

import pycompile


class Memory:
    def __init__(self):
        self.keys = None


def test_new_tensors_start_symbolic_once_sizes_have_changed():
    def step(x, memory, mask=None):
        memory.keys = x if memory.keys is None else torch.cat([memory.keys, x], 1)
        return (memory.keys if mask is None else memory.keys * mask).sum(1)

    def story(compile):
        compiled, memory = compile(step), Memory()
        results = [compiled(torch.randn(4, length), memory) for length in (7, 1, 1, 1)]
        for mask in (torch.randn(4, 11), torch.randn(4, 12)):
            results.append(compiled(torch.randn(4, 1), memory, mask))
        memory.keys = torch.randn(4, 900)
        return results, compiled(torch.randn(4, 1), memory)

    check_story(story, graphs=3)


@pytest.mark.parametrize("kind", [list, tuple])
def test_an_index_that_changes_is_looked_up_on_each_call(kind):
    def story(compile):
        def function(x, memories, index):
            memories[index].keys = memories[index].keys + x
            return memories[index].keys * 2

        compiled, memories = compile(function), kind(Memory() for _ in range(20))
        for memory in memories:
            memory.keys = torch.randn(3)
        results = [compiled(torch.ones(3), memories, index) for index in (*range(20), -1, 0)]
        return results, [memory.keys for memory in memories]

    check_story(story, graphs=2)


def test_a_changing_index_out_of_range_raises_or_is_caught():
    def story(compile):
        def unused(x, items, index):
            items[index]
            return x + 1

        def caught(x, items, index):
            try:
                return x * items[index]
            except IndexError:
                return -x

        x, items = torch.ones(2), [torch.randn(2) for _ in range(4)]
        functions = compile(unused), compile(caught)
        return [outcome(f, x, items[:length], index) for f in functions for length, index in PLACES]

    check_story(story, breaks=None)


PLACES = (4, 2), (4, 3), (4, 4), (3, 3), (4, 3), (4, -5), (4, True), (4, 1.0)


def test_a_changing_index_may_find_an_object_that_is_written_under_another_name():
    def story(compile):
        def function(memories, index):
            memories[0].keys = memories[0].keys + 1
            return memories[index].keys * 2

        compiled, memories = compile(function), [Memory() for _ in range(4)]
        for memory in memories:
            memory.keys = torch.randn(3)
        return [compiled(memories, index) for index in (1, 2, 0, 3, -4)]

    check_story(story, graphs=3)


MODES = torch.no_grad, torch.inference_mode


@pytest.mark.parametrize("modes", [MODES, MODES[::-1]])
def test_inference_mode_shares_code_with_no_grad(modes):
    def story(compile):
        def step(x, total):
            return total.add_(layer(x).relu()) * 2, layer.weight[0], torch.tensor([1.0, 2.0])

        layer, results = torch.nn.Linear(3, 3), []
        compiled = compile(step)
        for mode in modes:
            with mode():
                outputs = compiled(torch.randn(2, 3), total := torch.ones(2, 3))
            results.append((outputs, total, [x.is_inference() for x in outputs]))
        return results

    check_story(story, graphs=1)


def asks(x):
    return x * (2 if torch.is_inference_mode_enabled() else 3)


def tracks(x):
    with torch.enable_grad():
        return x.sin() * WEIGHT


def writes(x):
    return x.add_(1) * 2


WEIGHT = torch.ones(3, requires_grad=True)


@pytest.mark.parametrize("modes", [MODES, MODES[::-1]])
@pytest.mark.parametrize("function", [asks, tracks, writes])
def test_code_that_can_tell_inference_mode_from_no_grad_is_not_shared(function, modes):
    def story(compile):
        compiled, results = compile(function), []
        for made_in, mode in itertools.product(modes, modes):
            with made_in():
                x = torch.ones(3)
            with mode():
                results.append(outcome(compiled, x))
        return results

    check_story(story, breaks=None)


@pytest.mark.parametrize(
    "mode, question",
    [
        (torch.inference_mode, torch._C._is_fwd_grad_enabled),
        (lambda: torch.autograd.set_detect_anomaly(True), torch.is_anomaly_enabled),
    ],
)
def test_a_mode_that_tracing_leaves_is_seen_as_the_frame_has_it(mode, question):
    def story(compile):
        compiled = compile(lambda x: x * (2 if question() else 3))
        with mode():
            inside = compiled(torch.ones(3))
        return inside, compiled(torch.ones(3))

    check_story(story, graphs=2, backend="eager")


def test_a_backward_under_anomaly_detection_is_one_break():
    def story(compile):
        weight = torch.ones(3, requires_grad=True)
        with torch.autograd.set_detect_anomaly(True):
            compile(lambda x: (x * weight).sum().backward())(torch.randn(3))
        return weight.grad

    check_story(story, graphs=1, breaks=1, backend="eager")


def test_the_tensors_of_a_long_list_share_their_sizes_until_those_differ():
    def join(pasts, new):
        return [torch.cat([past, new]).softmax(0) for past in pasts]

    def call(lengths):
        compare(join, compiled, [torch.randn(length, 3) for length in lengths], torch.randn(1, 3))
        return pycompile.stats().graphs

    compiled = pycompile.compile(join)
    assert [call([length] * 7) for length in (4, 5, 300)] == [1, 2, 2]
    assert call([9, 8, 7, 6, 6, 6, 6]) == 2
    assert call([6, 6, 6, 6, 6, 6, 7]) == 3
    assert call([2, 3, 4, 5, 6, 700, 8]) == 3
    assert_compiled(graphs=3)
