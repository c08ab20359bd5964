"""The order of sets, changes during iteration, and containers that are too large to trace."""

import collections
import tracemalloc

import pytest
import torch
from helpers import assert_compiled, assert_same, check_story, outcome

import pycompile
from pycompile.capture.interpreter.values import MAX_CONTAINER_LENGTH


def emptied():
    members = set(range(100))
    members -= set(range(100)) - {64, 1, 33, 8}
    return members


SETS = {
    "display": lambda given: {8, 0, 16, 1},
    "collisions": lambda given: set([16, 8, 0]),
    "after removals": lambda given: emptied(),
    "given": lambda given: given,
    "copy": lambda given: set(given),
    "union": lambda given: given | {24, 3},
    "difference": lambda given: given - {1},
    "of a dict": lambda given: set(dict.fromkeys(range(0, 200, 9))),
    "of a view": lambda given: dict.fromkeys([32, 8, 0]).keys() & {0, 8, 32},
    "strings": lambda given: {"query", "key", "value"},
}


@pytest.mark.parametrize("name", SETS)
def test_a_set_has_eagers_order(name):
    def story(compile):
        @compile
        def function(x, given):
            members = SETS[name](given)
            return x + 1, list(members), members

        results = [function(torch.ones(2), given) for given in (emptied(), {8, 33, 1, 64}, {64, 1, 33, 8})]
        return [(y, order, list(members)) for y, order, members in results]

    check_story(story, breaks=0, backend="eager")


CHANGES = {
    "set": (lambda: {1}, lambda container, key: container.add(key + 10)),
    "dict": (lambda: {1: 0}, lambda container, key: container.update({key + 10: 0})),
    "ordered dict": (lambda: collections.OrderedDict({1: 0, 2: 0}), lambda container, key: container.move_to_end(key)),
    "deque": (lambda: collections.deque([1]), lambda container, key: container.append(key)),
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("is_given", [False, True], ids=["made", "given"])
@pytest.mark.parametrize("pause", [bool, pycompile.graph_break], ids=["whole", "broken"])
def test_a_change_during_iteration_raises(name, is_given, pause):
    make, change = CHANGES[name]

    def story(compile):
        @compile
        def function(x, given):
            y, container, steps = x + 1, given if is_given else make(), 0
            try:
                for key in container:
                    change(container, key)
                    pause()
                    steps += 1
                    assert steps < 5
            except RuntimeError as error:
                return y, str(error), steps
            return y, None, steps

        given = make()
        return outcome(function, torch.ones(2), given), list(given)

    check_story(story, breaks=None, backend="eager")


LARGE = 4 * MAX_CONTAINER_LENGTH


@pytest.mark.parametrize(
    "make",
    [
        lambda: len([0] * LARGE),
        lambda: len((0, 1) * LARGE),
        lambda: sum(range(LARGE)) % 7,
        lambda: len(list("ab" * LARGE)),
        lambda: len(("a " * LARGE).split()),
    ],
)
def test_a_large_container_is_left_to_python(make):
    def function(x):
        return (x + 1) * make()

    pycompile.compile(lambda x: x + 1, backend="eager")(torch.ones(2))  # imports the tracer
    pycompile.reset()
    peaks, results = [], []
    for run in (function, pycompile.compile(function, backend="eager")):
        tracemalloc.start()
        results.append(run(torch.ones(2)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert_same(*results)
    assert_compiled(graphs=None, breaks=None)
    assert pycompile.stats().graph_breaks
    assert peaks[1] < 2 * peaks[0] + 2**25
