import contextlib
import logging
import random
import sys
import traceback

import pytest
import torch
from helpers import assert_compiled, check, check_story, outcome

import pycompile
from pycompile.errors import CompileError, CompileWarning


def test_a_branch_on_data_deep_in_calls():
    def descend(x, depth):
        if depth:
            return descend(x + 1, depth - 1) * 2
        return x.sin() if x.sum() > 0 else x.cos()

    check_story(lambda compile: [compile(descend)(torch.full((3,), v), 5) for v in (1.0, -9.0)], breaks=1)


def test_a_break_in_a_long_loop_compiles_once_and_keeps_the_stack_flat():
    depths = set()

    @pycompile.disable
    def measure():
        depths.add(len(traceback.extract_stack()))

    def function(x):
        for _ in range(2000):
            x = x * 0.5 + 1
            measure()
        return x

    assert pycompile.compile(function)(torch.zeros(2)).tolist() == [2, 2] and len(depths) == 1
    assert_compiled(graphs=None, breaks=None)
    assert pycompile.stats().traces < 10


def test_breaks_inside_with_and_try():
    def story(compile):
        log = []

        @contextlib.contextmanager
        def scope():
            log.append("enter")
            try:
                yield 3
            finally:
                log.append("leave")

        def function(x, position):
            with torch.no_grad(), scope() as factor:
                try:
                    x = x * factor + x.tolist()[position]
                except IndexError:
                    log.append(sys.exc_info()[0].__name__)
                    x = x - 1
                finally:
                    log.append(torch.is_grad_enabled())
            return x + 1

        compiled = compile(function)
        return [compiled(torch.ones(2, requires_grad=True), position) for position in (0, 5, 1)], log

    check_story(story, breaks=6)
    assert torch.is_grad_enabled()


def test_iterators_still_follow_their_containers_after_a_break():
    def story(compile):
        def function(x, table, items):
            table["new"] = 1
            items.append(2)
            for (key, value), item in zip(table.items(), items, strict=True):
                pycompile.graph_break()
                table["new"], items[-1] = 7, 9
                x = x * value + item + len(key)
            return x

        return compile(function)(torch.ones(2), {"old": 3}, [4])

    check_story(story, breaks=4)


def test_an_abandoned_generator_is_closed_at_once():
    def story(compile):
        log = []

        def numbers():
            try:
                yield from (1, 2)
            finally:
                log.append("closed")

        def function(x):
            for n in numbers():
                x = x + n
                break
            return x * len(log)

        return compile(function)(torch.ones(2))

    check_story(story, breaks=3)


def test_printing_logging_and_random(capsys, caplog):
    def function(x):
        x = x + 1
        print(x.tolist())
        logging.getLogger("test").warning("sum is %s", x.sum())
        return x * random.choice([2, 2])

    check(function, torch.ones(2), graphs=None, breaks=None, stored=False)
    assert capsys.readouterr().out == "[2.0, 2.0]\n" * 2
    assert len({(record.getMessage(), record.funcName, record.lineno) for record in caplog.records}) == 1
    assert len(caplog.records) == 2


def test_code_that_reads_its_own_frame():
    def function(x):
        unused = x + 1
        return eval("unused * 2"), sorted(locals())

    check(function, torch.ones(2), breaks=1)


def test_an_error_is_eagers_and_points_at_the_users_line():
    def function(x, y, log):
        log.append("before")
        z = (x + 1) @ y
        log.append("after")
        return z

    compiled, log = pycompile.compile(function), []
    assert outcome(compiled, torch.ones(2), torch.ones(3), log) == outcome(function, torch.ones(2), torch.ones(3), [])
    with pytest.raises(RuntimeError) as raised:
        compiled(torch.ones(2), torch.ones(3), log)
    assert log == ["before"] * 2 and "(x + 1) @ y" in str(raised.traceback[-1].statement)
    assert compiled(torch.ones(2), torch.ones(2), log) == 4
    assert_compiled(graphs=2, breaks=1)


@pytest.mark.parametrize("fail", [lambda x, i: x[i], lambda x, i: i // (i - 9), lambda x, i: x.gather(0, i)])
def test_a_failure_in_a_kernel_raises_eagers_exception_after_eagers_writes(fail):
    def story(compile):
        def function(x, index, log):
            x.add_(1)
            log.append(torch.rand(1))
            y = fail(x, index)
            x.mul_(10)
            return y

        compiled, x, log = compile(function, eager_random=True), torch.zeros(4), []
        return [outcome(compiled, x, torch.tensor([1, index]), log) for index in (2, 9, 3)], x, log

    check_story(story, graphs=1, breaks=0, fallbacks=1)


def test_fullgraph_names_the_line_the_cause_and_a_remedy():
    def function(x):
        if x.sum() > 0:
            return x
        return -x

    line = function.__code__.co_firstlineno + 1
    with pytest.raises(
        CompileError, match=f"test_breaks.py:{line} in function: a branch on a tensor's value.*torch.where"
    ):
        pycompile.compile(function, fullgraph=True)(torch.ones(2))


def test_a_graph_past_the_limit_runs_in_eager(monkeypatch):
    def function(x):
        steps = 0
        while (steps := steps + 1) <= 100_000:
            x = x + 1
        return x

    monkeypatch.setattr("pycompile.capture.interpreter.recorder.MAX_NODES", 50)
    with pytest.warns(CompileWarning, match="more than 50 torch calls"):
        assert pycompile.compile(function)(torch.zeros(1)) == 100_000


def test_the_hook_is_off_while_user_code_recurses():
    def recurse(depth):
        return depth and 1 + recurse(depth - 1)

    check(lambda x: (x + 1) * pycompile.disable(recurse)(800), torch.ones(2), graphs=None, breaks=None)
