"""Python's features, each captured whole."""

import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import itertools
import math
import operator
import types
import typing

import pytest
import torch
from helpers import check, check_story

PROGRAMS = {}
LEVEL = contextvars.ContextVar("level", default=1)
Pair = collections.namedtuple("Pair", "left right")


def program(function):
    PROGRAMS[function.__name__] = function


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


@dataclasses.dataclass(frozen=True)
class Point:
    x: torch.Tensor
    tags: list = dataclasses.field(default_factory=list)


class Vector:
    __slots__ = ("data",)

    def __init__(self, data):
        self.data = data

    def __add__(self, other):
        return Vector(self.data + other.data) if isinstance(other, Vector) else NotImplemented

    def __rmul__(self, other):
        return Vector(self.data * other)

    def __getitem__(self, index):
        return (self.data, -self.data)[index]

    def __call__(self, *, by=2):
        return self.data * by


class Doubling:
    def __set_name__(self, owner, name):
        self.name = f"_{name}"

    def __get__(self, instance, owner):
        return getattr(instance, self.name) * 2

    def __set__(self, instance, value):
        setattr(instance, self.name, value)


class Base:
    value = Doubling()

    def describe(self, x):
        return x + 1

    @classmethod
    def make(cls, value):
        made = cls()
        made.value = value
        return made


class Derived(Base):
    def describe(self, x):
        return super().describe(x) * self.value

    @functools.cached_property
    def cached(self):
        return self.value + 1

    @property
    def broken(self):
        raise AttributeError

    def __getattr__(self, name):
        return len(name)

    @staticmethod
    def helper(x):
        return -x


@program
def arguments(x):
    def inner(a, b=2, /, *rest, c, d=4, **more):
        return a * b + c + d + sum(rest) + sum(more.values())

    return inner(x, c=1), inner(*[x, 3, 4], **{"c": x, "b": 7}, e=1)


@program
def closures(x):
    total = x

    def add(value):
        nonlocal total
        total = total + value

    adders = [lambda k=k: add(k) for k in range(3)]
    for adder in adders:
        adder()
    return total


@program
def comprehensions(x):
    table = {name: x * len(name) for name in ("a", "bb", "ccc") if name != "bb"}
    first, *others = [value + k for k, value in enumerate(table.values(), 5) for _ in range(2)]
    return table, first, others, sorted({len(name) % 2 for name in table})


@program
def generators(x):
    def inner():
        received = yield x
        yield received * 2
        return 5

    def outer():
        yield (yield from inner()) * x

    running = outer()
    return next(running), running.send(x + 1), list(running), any(n > 2 for n in itertools.count())


@program
def exceptions(x):
    log = []
    for index in (0, 5):
        try:
            try:
                x = x + [1, 2][index]
            except IndexError as error:
                raise KeyError("outer") from error
            else:
                log.append("else")
            finally:
                log.append("finally")
        except (ValueError, KeyError) as error:
            log.append((type(error.__cause__).__name__, error.args))
    return x, log


@program
def context_managers(x):
    log = []

    @contextlib.contextmanager
    def scope(name):
        log.append(name)
        try:
            yield len(log)
        except ZeroDivisionError:
            log.append("caught")

    with scope("a") as depth, contextlib.suppress(KeyError), scope("b"):
        x = x * depth
        x = x + 1 // (depth - 1)
    token = LEVEL.set(5)
    x = x * LEVEL.get()
    LEVEL.reset(token)
    return x + LEVEL.get(), log


@program
def patterns(x):
    def classify(value):
        match value:
            case [first, *rest] if rest:
                return first + len(rest)
            case {"key": found, **others}:
                return found * len(others)
            case Pair(left, right=2) | Point(left):
                return -left
            case int(number):
                return number
            case _:
                return None

    return [classify(value) for value in ([x, 1, 2], {"key": x, "b": 1}, Point(x), 7, "text")]


@program
def records(x):
    point = dataclasses.replace(Point(x + 1), tags=["new"])
    pair = Pair(x, 2)._replace(right=x * 3)
    space = types.SimpleNamespace(item=x * 2)
    return point.x, point.tags, pair, pair.right, vars(space), Colour(2).name, {Colour.RED: x * 5}[Colour["RED"]]


@program
def operators_and_descriptors(x):
    made = Derived.make(x + 1)
    vector = 2 * Vector(x) + Vector(x)
    return (
        made.describe(x),
        made.cached,
        made.broken,
        Derived.helper(x),
        vector(by=3),
        list(vector),
        hasattr(vector, "y"),
    )


@program
def containers(x):
    queue, counts = collections.deque([1, 2], maxlen=2), collections.defaultdict(list)
    queue.append(x * 2)
    counts["a"].append(x)
    ordered = collections.OrderedDict(b=1, a=x + 1)
    ordered.move_to_end("b")
    items = [3, 1, 2]
    items[1:2] = [9, 8]
    items.sort(key=lambda n: -n)
    del items[0]
    return list(queue), dict(counts), ordered, items, 8 in items, (1, 2) < (1, 3), collections.Counter("aab")["a"]


@program
def standard_library(x):
    product = functools.reduce(operator.mul, map(functools.partial(torch.add, x), range(3)))
    pairs = list(zip(itertools.chain("ab", "c"), itertools.accumulate([x, x, x]), strict=True))
    copied = copy.deepcopy({"nested": [Base.make(4)]})["nested"][0].value
    return product, pairs, copied, max(x.shape), math.sqrt(x.ndim), f"{x.dtype!r:>20}", isinstance([], typing.Sequence)


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    check(PROGRAMS[name], torch.randn(3), fullgraph=True)


def test_side_effects_happen_once_and_in_order():
    def story(compile):
        shared, holder, total = [], Base(), 0

        def function(x, log, table):
            nonlocal total
            total = total + x
            log.append(x + 1)
            holder.latest = made = [x * 2, log]
            table["count"] = len(made)
            table.pop("old", None)
            shared.append("done")
            return made

        compiled, log, table = compile(function), [], {"old": 1}
        results = [compiled(torch.randn(2), log, table) for _ in range(4)]
        return [r[0] for r in results], log, table, shared, total, holder.latest is results[-1], results[0][1] is log

    check_story(story, graphs=2, breaks=0)


def test_returned_closures_and_iterators_work_afterwards():
    def story(compile):
        def function(x):
            y = x * 2

            def bump():
                nonlocal y
                y = y + 1
                return y

            rows = enumerate([x + 1, x + 2, x + 3])
            next(rows)
            return bump, lambda: y, rows

        bump, read, rows = compile(function)(torch.randn(2))
        return bump(), read(), list(rows)

    check_story(story, graphs=1, breaks=0)


def test_unions_of_classes_are_made_in_the_graph():
    def function(x):
        def double(y: torch.Tensor | int | None):
            return y * 2 if isinstance(y, float | torch.Tensor) else y

        return double(x), double(3)

    check(function, torch.randn(3))


@pytest.mark.parametrize("cleans_up", [False, True])
def test_a_generator_is_dropped_inside_yield_from(cleans_up):
    def story(compile):
        log, layer = [], torch.nn.Linear(2, 2)

        def with_cleanup():
            try:
                yield from layer.parameters()
            finally:
                log.append("closed")

        parameters = with_cleanup if cleans_up else layer.parameters
        return compile(lambda x: x.to(next(parameters()).dtype) + 1)(torch.arange(2)), log

    check_story(story, breaks=None if cleans_up else 0, backend="eager")
