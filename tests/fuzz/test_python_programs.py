"""Random Python programs with control flow, side effects, graph breaks, and state that changes between calls."""

import itertools
import random

import torch
from helpers import assert_compiled, assert_same, outcome
from hypothesis import given, note
from hypothesis import strategies as st

import pycompile

PREAMBLE = """
import collections, contextlib, pycompile, torch
LEVEL, log = 1, []
class Box:
    shared = 2
    def __init__(self, item): self.item = item
    @property
    def double(self): return self.item * 2
    def bump(self, by=1):
        self.item = (self.item + by) % 5
        return self.item
    def __enter__(self):
        log.append(("enter", self.item))
        return self.item
    def __exit__(self, kind, error, trace):
        log.append(("exit", kind and kind.__name__))
        return kind is KeyError
@contextlib.contextmanager
def scope(name):
    log.append(name)
    try:
        yield len(name)
    finally:
        log.append("left")
def counting(limit):
    for n in range(limit):
        log.append(n)
        yield n
def opaque(value):
    log.append("opaque")
    return value
opaque = pycompile.disable(opaque)
"""
NUMBERS = [
    *("a", "b", "LEVEL", "box.item", "box.double", "box.shared", "len(items)", "0", "1", "2", "3", "cell"),
    *(
        "({n} + {n})",
        "({n} * {n} % 7)",
        "(-{n})",
        "({n} // {n})",
        "min({n}, {n})",
        "({n} if {c} else {n})",
        "opaque({n})",
    ),
    *("items[{n}]", "table[{k}]", "table.get({k}, {n})", "box.bump()", "Box({n}).bump(by={n})", "sum(v for v in {i})"),
    *("getattr(box, 'extra', {n})", "int({t}.sum()) % 3", "len([v for v in {i} if {c}])", "(lambda q: q + {n})({n})"),
]
GRAMMAR = {
    "n": (12, NUMBERS),
    "t": (
        2,
        ["x", "y", "({t} + {n})", "({t} - {t})", "{t}.flip(0)", "({t} * {n} % 11)", "helper({t}, {n})", "opaque({t})"],
    ),
    "c": (
        2,
        [
            "flag",
            "items",
            "{n} > {n}",
            "{n} == {n}",
            "{k} in table",
            "{n} in items",
            "not ({c})",
            "({c} and {c})",
            "({c} or {c})",
            "{t}.sum() > 9",
            "items is other",
        ],
    ),
    "k": (3, ["'p'", "'q'", "'r'"]),
    "i": (
        2,
        [
            "range(2)",
            "tuple(items)[:3]",
            "counting(2)",
            "list(table.values())",
            "reversed([{n}, {n}])",
            "map(abs, ({n}, {n}))",
        ],
    ),
}
STATEMENTS = [
    *["x = {t} + 1", "y = {t}", "x += {n}"] * 2,
    *(
        "a = {n}",
        "a, b = {n}, a",
        "LEVEL = {n} % 3",
        "cell = {n} % 4",
        "box.item = {n} % 4",
        "box.extra = {n} % 3",
        "log.append({n})",
    ),
    *(
        "log.append({t} * 1)",
        "items.append({n} % 3)",
        "other.pop()",
        "items.reverse()",
        "items[0] = {n} % 3",
        "table[{k}] = {n} % 3",
    ),
    *("del table[{k}]", "table.setdefault({k}, 1)", "pycompile.graph_break()", "log.append(f'{{a}}:{{b:>3}}')"),
    *("if {c}:\n    raise KeyError({n})", "if {c}:\n    return x, 'early'", "assert {c}, 'message'"),
]
BLOCKS = [
    *(
        "if {c}:\n{}",
        "if {c}:\n{}\nelse:\n{}",
        "for b in {i}:\n{}",
        "with Box({n}) as a:\n{}",
        "with scope({k}) as b:\n{}",
    ),
    "for b in {i}:\n    if {c}:\n        continue\n{}\n    if {c}:\n        break\nelse:\n{}",
    "try:\n{}\nexcept (KeyError, IndexError) as error:\n    log.append(type(error).__name__)\n{}",
    *("try:\n{}\nfinally:\n{}", "try:\n{}\nexcept Exception:\n{}\nelse:\n{}", "with torch.no_grad():\n{}"),
    "def inner():\n    nonlocal x, y, a, b, cell\n    global LEVEL\n{}\ninner()",
]
CHANGES = [
    "LEVEL = {v}",
    "Box.shared = {v}",
    "box.item = {v}",
    "box.shared = {v}",
    "items.append({v})",
    "table['q'] = {v}",
    "table.pop('p', None)",
    "flag = not flag",
    "a = {v}",
    "other = items",
    "other = [{v}, 1]",
    "x = torch.arange({v} + 2.0)",
    "pass",
]


class Filler(dict):
    def __init__(self, rng, depth, may_call_helper):
        self.rng, self.depth, self.may_call_helper = rng, depth, may_call_helper

    def __missing__(self, kind):
        simple, choices = GRAMMAR[kind]
        choices = [
            choice
            for choice in choices[: None if self.depth else simple]
            if self.may_call_helper or "helper" not in choice
        ]
        return self.rng.choice(choices).format_map(Filler(self.rng, self.depth - 1, self.may_call_helper))


def random_block(rng, depth, may_call_helper):
    lines = []
    for _ in range(rng.randint(1, 3)):
        parts = rng.choice(BLOCKS if depth and rng.random() < 0.5 else STATEMENTS).split("{}")
        for position, part in enumerate(parts):
            lines.append(
                (random_block(rng, depth - 1, may_call_helper) if position else "")
                + part.format_map(Filler(rng, 2, may_call_helper))
            )
        lines[-len(parts) :] = ["".join(lines[-len(parts) :])]
    return "\n".join(f"    {line}" for line in "\n".join(lines).splitlines())


def random_program(rng):
    helper = random_block(rng, 1, False).replace("return x, 'early'", "return x").replace("\n", "\n    ")
    body = random_block(rng, 2, True).replace("\n", "\n    ")
    return f"""{PREAMBLE}
def make():
    cell = 1
    def helper(x, a):
        nonlocal cell
        global LEVEL
        x = y = x + 1
        b = 2
    {helper}
        return x
    def program(x, a, flag, box, items, other, table):
        nonlocal cell
        global LEVEL
        x = y = x * 2
        b = 1
    {body}
        return x + y, a, b, cell
    return program
x, a, flag, box, items, other, table = torch.arange(3.0), 2, True, Box(1), [1, 2], [0], dict(p=1, q=2)
"""


def history(source, changes, compile):
    scope, seen = {"__name__": "program"}, []
    exec(source, scope)
    program = compile(scope["make"]())
    for change in changes:
        exec(change, scope)
        result = outcome(program, *[scope[name] for name in ("x", "a", "flag", "box", "items", "other", "table")])
        state = [
            scope["LEVEL"],
            dict(vars(scope["box"])),
            *[scope[name].copy() for name in ("items", "other", "table", "log")],
        ]
        seen.append((result, state, torch.is_grad_enabled()))
    return seen


@given(st.integers(0, 2**64))
def test_python_programs(seed):
    rng = random.Random(seed)
    source = random_program(rng)
    changes = ["pass", "pass", *[rng.choice(CHANGES).format(v=rng.randrange(4)) for _ in itertools.repeat(None, 4)]]
    note(f"{source.removeprefix(PREAMBLE)}\n{changes}")
    pycompile.reset()
    # The primitives stand in for generated code, which the tensor programs cover.
    compile = pycompile.compile(backend="prims", recompile_limit=500)
    assert_same(history(source, changes, compile), history(source, changes, lambda function: function))
    assert_compiled(graphs=None, breaks=None, fallbacks=None)
