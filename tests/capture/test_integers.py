"""Python's integers never wrap around, also once they change between calls."""

import functools
import sys
import tracemalloc

import pytest
import torch
from helpers import check_story

import pycompile

MULTIPLIER = 6364136223846793005
VALUES = (3, 4, 5, 10**6 + 3, 2**31 + 1, 2**40 + 7, 2**62, 2**63 - 1, 2**63, 2**64 + 9, 10**30, -7, -(2**63), 6)
PROGRAMS = {
    "modulo 2**64": lambda n: n % 2**64 % 1000,
    "congruential": lambda n: (n * MULTIPLIER + 1) % 1000003,
    "product": lambda n: n * n * n // 10**15 % 1001,
    "cancelling": lambda n: (n * n * 3 - n * (n + 1) * 3) % 97,
    "nested quotients": lambda n: n // 2**40 // 2**40 % 89,
    "comparison": lambda n: 2 + (n * n > 2**63) + (n < 2**64) + (-n == 2**63),
    "extremes": lambda n: (min(n, sys.maxsize) + max(n, -(2**70))) % 13,
    "bits": lambda n: ((n << 70) ^ (n >> 3)) % 251 + (n * MULTIPLIER & 0xFF),
    "sum": lambda n: sum([n * 2**31, n * 2**31, n * 2**31]) % 17,
    "divmod": lambda n: sum(divmod(n * 2**50, 2**64 + 1)) % 19,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_arithmetic_is_exact(name):
    def story(compile):
        compiled = compile(lambda x, n: (x + (PROGRAMS[name](n) + 2), n * n * 2**20))
        return [compiled(torch.zeros(2, dtype=torch.int64), n) for n in VALUES]

    check_story(story, breaks=0, recompile_limit=10)


def test_arithmetic_on_sizes_is_exact():
    def story(compile):
        compiled = compile(lambda x: x[0] + len(x) * len(x) * 2**40 % 1000003, dynamic=True)
        return [compiled(torch.zeros(n, dtype=torch.int64)) for n in (5, 7, 5001, 70001)]

    check_story(story, graphs=2, breaks=0)


def test_a_generator_of_random_numbers_does_not_recompile():
    def story(compile):
        def function(x, state):
            for _ in range(400):
                word = state["word"]
                word ^= word << 13 & 2**64 - 1
                state["word"] = word ^ word >> 7
            return x + (state["word"] % 1000 + 2)

        compiled, state = compile(function), {"word": MULTIPLIER}
        return [compiled(torch.zeros(2), state) for _ in range(30)], state

    check_story(story, graphs=3, breaks=0)  # for a constant, a small integer and any integer


@pytest.mark.parametrize("factor", [1000, 2**40, MULTIPLIER])
def test_arithmetic_on_a_number_from_a_tensor_is_exact(factor):
    def story(compile):
        compiled = compile(lambda x: x + (x.sum().item() * factor + 1) % 1000003)
        results = [compiled(torch.tensor([n])) for n in (3, 4)]
        assert factor == MULTIPLIER or not pycompile.stats().graph_breaks  # which only an overflow brings
        return results + [compiled(torch.tensor([n])) for n in (2**30, 2**60, -(2**63), 5)]

    check_story(story, breaks=None, fallbacks=None)


def test_an_error_of_arithmetic_is_handled_only_for_the_numbers_that_raise_it():
    def story(compile):
        def function(x, rate):
            try:
                return x * (1 / (rate - 0.5))
            except ZeroDivisionError:
                return x

        compiled = compile(function)
        return [compiled(torch.ones(2), rate) for rate in (0.25, 0.5, 0.75, 0.5)]

    check_story(story, graphs=2, breaks=0)


def test_guards_compute_only_what_the_program_would():
    def story(compile):
        compiled = compile(lambda x, n: (x + 1, "ab" * n if n < 20 else ""))
        results = [compiled(torch.ones(2), n) for n in (3, 4, 5, 30)]
        tracemalloc.start()
        try:
            return results, compiled(torch.ones(2), 10**7), tracemalloc.get_traced_memory()[1] < 10**6
        finally:
            tracemalloc.stop()

    check_story(story, graphs=3, breaks=0, backend="eager")


@pytest.mark.parametrize(
    "reduce", [max, sum, lambda lengths: functools.reduce(min, lengths)], ids=["max", "sum", "running min"]
)
def test_hundreds_of_changing_integers_are_reduced(reduce):
    def story(compile):
        compiled = compile(lambda x, lengths: x + reduce(lengths))
        return [compiled(torch.ones(2), [n * k % 97 + k for n in range(400)]) for k in (200, 300, 500, 7000)]

    check_story(story, graphs=2, breaks=0, backend="eager")
