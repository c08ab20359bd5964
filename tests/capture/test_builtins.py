"""Builtins take items when CPython takes them, and refuse what it refuses."""

import collections
import functools
import itertools
import math
import operator

import pytest
import torch
from helpers import check_story, outcome


def until_failure(seen):
    def items():
        yield 1
        raise ValueError

    try:
        seen.extend(items())
    except ValueError:
        return len(seen)


def filled(container, fill, items):
    fill(container, items(container))
    return container, list(container)


def stopped(ask):
    items = iter([1, 2, 3])
    return ask(items), list(items)


def sorted_in_place(items):
    items.sort(key=lambda item: item * (1 - len(items)))
    return items


CONSUMERS = {
    "extend": lambda x, seen: seen.extend(n for n in (1, 1, 2, 2) if n not in seen),
    "extend that fails": lambda x, seen: until_failure(seen),
    "+=": lambda x, seen: filled([1], operator.iadd, lambda items: (items[-1] * 2 for _ in range(4))),
    "deque": lambda x, seen: filled(
        collections.deque([1]), collections.deque.extendleft, lambda q: (q[0] * 2 for _ in "abc")
    ),
    "dict": lambda x, seen: filled({}, dict.update, lambda table: ((key, len(table)) for key in "abc")),
    "set": lambda x, seen: filled(set(), set.update, lambda members: (8 * len(members) for _ in range(1500))),
    "isdisjoint": lambda x, seen: stopped({1}.isdisjoint),
    "issuperset": lambda x, seen: stopped({1}.issuperset),
    "sum": lambda x, seen: sum(x.add_(1) for _ in range(3)),
    "sum from scalars": lambda x, seen: sum(x.add_(1) if n > 1 else n + 0.5 for n in range(4)),
    "product": lambda x, seen: math.prod(x.add_(1) for _ in range(3)),
    "max": lambda x, seen: max((seen.append(n) or n for n in range(3)), key=lambda n: 2 * len(seen) - n),
    "map": lambda x, seen: list(map(next, [iter([1]), iter([]), iter([2])])),
    "starmap": lambda x, seen: seen.extend(itertools.starmap(next, [[iter([1])], [iter([])], [iter([2])]])),
    "sort": lambda x, seen: sorted_in_place([3, 1, 2]),
}


@pytest.mark.parametrize("name", CONSUMERS)
def test_each_item_is_used_before_the_next_is_made(name):
    def story(compile):
        compiled, seen = compile(lambda x, seen: (x + 1, CONSUMERS[name](x * 2, seen))), []
        return compiled(torch.ones(2), seen), seen

    check_story(story, graphs=1, breaks=0, backend="eager")


def returning(name, result):
    return type("Odd", (), {name: lambda self, *_: result})()


RESULTS = [
    (len, "__len__", [3, -1, True, "3"]),
    (bool, "__len__", [3, -1]),
    (bool, "__bool__", [True, 1, torch.tensor(True)]),
    (int, "__int__", [2, 1.5]),
    (float, "__float__", [1.5, 1]),
    (operator.index, "__index__", [2, 1.5]),
    (hash, "__hash__", [5, -1, 2**62, 2**70, "5"]),
    (str, "__str__", ["a", 1]),
    (format, "__format__", ["a", None]),
    (lambda value: list(iter(value)), "__iter__", [[1]]),
    (lambda value: divmod(value, 2), "__divmod__", ["both"]),
]


@pytest.mark.parametrize(("builtin", "name", "results"), RESULTS)
def test_the_result_of_a_special_method_is_checked(builtin, name, results):
    def story(compile):
        compiled = compile(lambda x, value: (x + 1, builtin(value)))
        return [outcome(compiled, torch.ones(2), returning(name, result)) for result in results]

    check_story(story, breaks=None, backend="eager")


class ReturnsFromInit:
    def __init__(self):
        return 1


REFUSED = {
    "divmod": lambda x, items, queue: divmod(x, 2),
    "__init__": lambda x, items, queue: ReturnsFromInit(),
    "insert": lambda x, items, queue: items.insert("first", 1),
    "full deque": lambda x, items, queue: queue.insert(0, 1),
    "keyword": lambda x, items, queue: items.pop(index=0),
    "sort": lambda x, items, queue: items.sort(key=lambda item: items.append(1) or item),
    "max": lambda x, items, queue: max(1, 2, default=3),
    "next": lambda x, items, queue: next(iter(items), 1, 2),
    "getattr": lambda x, items, queue: getattr(items, 1, 2),
    "enumerate": lambda x, items, queue: enumerate(items, 1, 2),
    "reduce": lambda x, items, queue: functools.reduce(operator.add, items, 1, 2),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_reaches_the_programs_handler(name):
    def story(compile):
        @compile
        def function(x, items, queue):
            x = x + 1
            try:
                return x, REFUSED[name](x, items, queue)
            except (TypeError, ValueError, IndexError) as error:
                return x, type(error), str(error), items

        return [function(torch.ones(2), [2, 1], collections.deque([1, 2], limit)) for limit in (3, 2)]

    check_story(story, breaks=None, backend="eager")


def test_nan_is_found_only_as_the_very_object():
    def story(compile):
        compiled = compile(lambda x, a, b: (x + 1, a in [b], [a] == [b], len({a, b})))
        return [compiled(torch.ones(2), math.nan, other) for other in (math.nan, float("nan"), math.nan)]

    check_story(story, breaks=None, backend="eager")


def test_a_key_is_looked_up_in_a_view_by_its_hash():
    def story(compile):
        compiled = compile(lambda x, table: (x + 1, "a" in table.keys(), outcome(table.keys().__contains__, "b")))  # noqa: SIM118
        return [compiled(torch.ones(2), kind(a=1)) for kind in (dict, collections.OrderedDict)]

    check_story(story, graphs=2, breaks=0, backend="eager")


@pytest.mark.parametrize(
    "program",
    [lambda: torch.tensor([[0.5] * 1000] * 200).sum(), lambda: len(list(torch.zeros(50_000)))],
    ids=["nested data", "rows"],
)
def test_data_too_large_to_trace_is_a_break(program):
    check_story(lambda compile: compile(lambda x: (x + 1) * program())(torch.ones(2)), breaks=1, backend="eager")
