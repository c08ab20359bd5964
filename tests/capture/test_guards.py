import pickle
import types

import pytest
import torch
from helpers import assert_compiled, assert_same, check_story

import pycompile
from pycompile.capture.attempts import Entry, capture
from pycompile.capture.interpreter.inputs import Dynamism
from pycompile.errors import CompileWarning

SCALE = 2


class Settings:
    gain = 3

    def apply(self, x, power=1):
        return x**power * self.gain


def uses_everything(x, settings, options):
    y = settings.apply(x) * SCALE + len(options["list"])
    return (y + options.get("shift", 0)).reshape(2, -1)


def arguments():
    return {"x": torch.ones(4, 3), "settings": Settings(), "options": {"list": [1], "other": 0}}


def replace(**changes):
    return lambda args, patch: args.update(changes)


CHANGES = {
    "dtype": replace(x=torch.ones(4, 3).double()),
    "shape": replace(x=torch.ones(6, 3)),
    "strides": replace(x=torch.ones(3, 4).t()),
    "requires_grad": replace(x=torch.ones(4, 3, requires_grad=True)),
    "negative bit": replace(x=torch.ones(4, 3)._neg_view()),
    "global": lambda args, patch: patch.setitem(globals(), "SCALE", 2.0),
    "builtin": lambda args, patch: patch.setitem(globals(), "len", lambda items: 9),
    "class attribute": lambda args, patch: patch.setattr(Settings, "gain", 4),
    "instance attribute": lambda args, patch: setattr(args["settings"], "gain", 5),
    "method": lambda args, patch: patch.setattr(Settings, "apply", lambda self, x: -x),
    "code": lambda args, patch: patch.setattr(Settings.apply, "__code__", (lambda self, x, power: x + 7).__code__),
    "default": lambda args, patch: patch.setattr(Settings.apply, "__defaults__", (0,)),
    "class": replace(settings=types.SimpleNamespace(apply=torch.exp)),
    "length": lambda args, patch: args["options"]["list"].append(2),
    "new key": lambda args, patch: args["options"].update(shift=1),
}


def tree_for(values, dynamic=None):
    captured = capture(uses_everything, Entry(), values, Dynamism(dynamic))
    captured.trace.inputs.finish()
    return captured.trace.guards.finish([])


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_noticed(name, monkeypatch):
    compiled, args = pycompile.compile(uses_everything), arguments()
    compiled(**args)
    tree = tree_for(list(args.values()))
    CHANGES[name](args, monkeypatch)
    roots = [uses_everything, *args.values()]
    assert tree.first_failure(roots) == tree.compiled().first_failure(roots) >= 0
    assert_same(compiled(**args), uses_everything(**args))
    assert pycompile.stats().traces > 1
    assert_compiled(graphs=None, breaks=None)


def test_what_the_trace_did_not_read_may_change():
    compiled, args = pycompile.compile(uses_everything), arguments()
    compiled(**args)
    args["options"].update(other="changed", more=1, list=["another"])
    args["settings"].unrelated = args["x"] = torch.randn(4, 3)
    assert_same(compiled(**args), uses_everything(**args))
    assert_compiled()


def test_stored_guards_hold_no_addresses_and_bind_again(monkeypatch):
    monkeypatch.setitem(__import__("sys").modules, __name__, types.SimpleNamespace(**globals()))
    roots = [uses_everything, *arguments().values()]
    loaded = pickle.loads(pickle.dumps(tree_for(roots[1:], dynamic=True)))
    assert loaded.first_failure(roots) == -1
    checker = loaded.compiled()
    for rows, holds in ((4, True), (10, True), (5, False), (1, False)):
        roots[1] = torch.ones(rows, 3)
        assert (checker.first_failure(roots) == -1) == (loaded.first_failure(roots) == -1) == holds


def test_numbers_that_compare_equal_are_told_apart():
    def story(compile):
        compiled = compile(lambda mask, value: 1 / (mask * value))
        return [compiled(torch.tensor([True]), value) for value in (1, True, 1.0, 0.0, -0.0)]

    check_story(story, breaks=0)


def test_aliasing_between_arguments():
    def story(compile):
        def function(a, b, first, second):
            a.add_(1)
            first.append(0)
            return b * len(second)

        compiled, results = compile(function), []
        for pick in (lambda m: (m[:2], m[2:]), lambda m: (m[:2], m[1:3]), lambda m: (m[:2],) * 2):
            for lists in (([], []), ([],) * 2):
                results.append((compiled(*pick(memory := torch.arange(4.0)), *lists), memory, lists))
        return results

    check_story(story, breaks=1)


def test_the_callers_modes():
    def story(compile):
        weight, results = torch.randn(3, 3, requires_grad=True), []
        compiled = compile(lambda x: x @ weight + torch.ones(3))
        for mode in (torch.enable_grad(), torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
            with mode:
                y = compiled(torch.eye(3))
            results.append((y, y.is_inference()))
        return results

    check_story(story, graphs=3, breaks=0)  # inference mode shares the code of no_grad


def test_sizes_and_integers_become_symbolic_once_they_change():
    def story(compile):
        compiled = compile(lambda x, k: (x[:, k:] * k).sum(0) / x.shape[0])
        return [compiled(torch.randn(rows, 12), k) for rows, k in ((4, 2), (5, 3), (9, 7), (70, 4))]

    check_story(story, graphs=2, breaks=0)


def test_mark_dynamic():
    compiled, x = pycompile.compile(lambda x: x.softmax(0)), torch.randn(5, 2)
    pycompile.mark_dynamic(x, 0)
    for value in (x, torch.randn(9, 2)):
        assert_same(compiled(value), value.softmax(0))
    assert_compiled()


def test_past_the_limit_one_warning_names_the_guard_and_old_code_stays():
    compiled = pycompile.compile(lambda x, word: x + len(word) + pycompile.is_compiling(), recompile_limit=2)
    with pytest.warns(CompileWarning, match="word == 'bb'") as warnings:
        results = [compiled(torch.zeros(1), word).item() for word in ("a", "bb", "ccc", "dddd", "a")]
    assert results == [2, 3, 3, 4, 2] and len(warnings) == 1


def test_functions_under_one_decorator_have_their_own_limits():
    def decorated(function):
        def wrapper(x):
            return function(x)

        wrapper.__wrapped__ = function
        return wrapper

    for function in (lambda x: x + 1, lambda x: x + 2, lambda x: x + 3):
        assert_same(pycompile.compile(decorated(function), recompile_limit=1)(torch.ones(1)), function(torch.ones(1)))
    assert_compiled(graphs=3)


def test_what_was_read_from_an_unchanged_dict_class_or_mode_is_not_trusted_once_it_changes():
    def story(compile):
        class Base:
            shift = 1

        class Settings(Base):
            pass

        settings, table, x, seen = Settings(), {"scale": 2}, torch.ones(2), []
        settings.power = 1
        function = compile(lambda x: (x * table["scale"] + settings.shift + table.get("more", 0)) ** settings.power)
        changes = [
            lambda: table.update(scale=3),
            lambda: table.update(more=5),
            lambda: setattr(Base, "shift", 4),
            lambda: setattr(Settings, "shift", 6),
            lambda: setattr(settings, "shift", 7),
            lambda: [setattr(settings, "power", power) for power in range(1, 3) for _ in range(200)],
        ]
        for change in changes:
            seen += [function(x), function(x)]
            change()
        halving = compile(lambda x: x[None] @ x[:, None] / 2 + torch.zeros(1))
        for mode in (torch.enable_grad(), torch.autocast("cpu"), torch.inference_mode(), torch.device("cpu")):
            with mode:
                seen += [halving(x * 1.001), halving(x * 1.001)]
        return [*seen, function(x)]

    check_story(story)


SWITCHES = {
    "flush_denormal": torch.set_flush_denormal,
    "deterministic": torch.use_deterministic_algorithms,
    "warn_only": lambda on: torch.use_deterministic_algorithms(False, warn_only=on),
    "fill": lambda on: setattr(torch.utils.deterministic, "fill_uninitialized_memory", not on),
    **{
        name: lambda on, name=name: getattr(torch.backends.cuda, f"enable_{name}_sdp")(not on)
        for name in ("flash", "mem_efficient", "math", "cudnn")
    },
}


@pytest.mark.parametrize("name", SWITCHES)
def test_code_is_used_only_under_the_settings_that_it_was_traced_with(name):
    def story(compile):
        compiled, results = compile(lambda x: (x * 0 + 1e-40).log().clamp(min=-1000)), []
        try:
            for is_on in (True, True, False, False, True):
                SWITCHES[name](is_on)
                results.append(compiled(torch.ones(3)))
        finally:
            SWITCHES[name](False)
        return results

    check_story(story, graphs=2, breaks=0)
