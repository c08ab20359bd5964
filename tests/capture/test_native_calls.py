"""Whatever runs natively while tracing is pure in what is guarded, or is a break."""

import enum
import functools
import inspect
import sys
import types
import typing
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, check_story, outcome, run_python
from torch import nn

import pycompile
from pycompile.capture.interpreter.heap import Heap

ATTENTION, SOFTMAX = F.scaled_dot_product_attention, torch.Tensor.softmax
PATCHES = {
    "global": (F, "scaled_dot_product_attention", lambda q, k, v, *_, **__: ATTENTION(q * 0, k, v)),
    "global of a callee": (F, "linear", lambda x, weight, bias=None: x @ weight.T * 2),
    "function of torch": (torch, "relu", torch.abs),
    "function of torch, by the user's": (torch, "relu", lambda x: x * 3),
    "method": (torch.Tensor, "softmax", lambda x, dim, **_: SOFTMAX(-x, dim)),
    "operator": (torch.Tensor, "__truediv__", lambda x, y: x.div(y).neg()),
    "default": (F.leaky_relu, "__defaults__", (0.5, False)),
}


def patched(name):
    owner, attribute, value = PATCHES[name]
    patch = pytest.MonkeyPatch()
    patch.setattr(owner, attribute, value)
    return patch


@pytest.mark.parametrize("name", PATCHES)
@pytest.mark.parametrize("is_first", [False, True], ids=["after", "before"])
def test_a_patch_reaches_torchs_own_functions(name, is_first):
    def story(compile):
        attention, x, results = nn.MultiheadAttention(16, 2), torch.randn(5, 2, 16), []

        @compile
        def function(x):
            y = F.softmax(F.relu(x) + F.leaky_relu(x), -1) + F.softsign(x)
            return y + attention(x, x, x, need_weights=False)[0]

        for is_patched in (is_first, not is_first, is_first):
            patch = patched(name) if is_patched else pytest.MonkeyPatch()
            try:
                results.append(function(x))
            finally:
                patch.undo()
        assert not torch.allclose(*results[:2])
        return results

    check_story(story, graphs=2, breaks=0, fallbacks=0, backend="eager")


def test_a_patch_that_the_compiled_code_makes_is_seen():
    def story(compile):
        @compile
        def function(x):
            before, original = F.relu(x), torch.relu
            torch.relu = torch.neg
            try:
                return before, F.relu(x)
            finally:
                torch.relu = original

        return function(torch.randn(4))

    check_story(story, graphs=1, breaks=0, backend="eager")


@pytest.mark.parametrize(
    "text",
    [
        str,
        lambda mode: "%s" % mode,  # noqa: UP031
        lambda mode: "%(mode)s" % {"mode": mode},  # noqa: UP031
        lambda mode: "{}".format(mode),  # noqa: UP032
        lambda mode: f"{mode:>2}",
        lambda mode: str([mode]),
        lambda mode: ascii({mode: 1}),
        lambda mode: str(ValueError(mode)),
    ],
)
def test_an_enums_own_methods_run_each_time(text):
    def story(compile):
        style = {"name": "avg"}

        class Mode(enum.Enum):
            MEAN = 1

            def __str__(self):
                return style["name"]

            __repr__ = __str__

        function = compile(lambda x, mode: x * len(text(mode)))
        before = function(torch.ones(1), Mode.MEAN)
        style["name"] = "average"
        return before, function(torch.ones(1), Mode.MEAN)

    check_story(story, graphs=2, breaks=0, backend="eager")


def test_an_enums_own_order_is_not_frozen():
    def story(compile):
        sign = [1]

        class Level(enum.Enum):
            LOW, HIGH = 1, 2

            def __lt__(self, other):
                return sign[0] * self.value < sign[0] * other.value

        function = compile(lambda x: (x + 1) * sorted([Level.LOW, Level.HIGH])[0].value)
        before = function(torch.ones(1))
        sign[0] = -1
        return before, function(torch.ones(1))

    check_story(story, breaks=None, backend="eager")


def test_a_signature_is_the_present_one():
    def story(compile):
        def scale(x, factor=2.0, *, shift=1.0):
            pass

        @compile
        def function(x):
            parameters = inspect.signature(scale).parameters
            return x * parameters["factor"].default + parameters["shift"].default

        results = [function(torch.ones(2))]
        scale.__defaults__ = (5.0,)
        results.append(function(torch.ones(2)))
        scale.__kwdefaults__["shift"] = 4.0
        return results, function(torch.ones(2))

    check_story(story, breaks=0, backend="eager")


@pytest.mark.parametrize(
    ("look", "values"),
    [
        (lambda span: span.stop, [range(0, 10, 3), range(0, 12, 3)]),
        (lambda span: span.start, [range(0), range(5, 5)]),
        (lambda zero: len(str(zero)), [np.float32(0.0), np.float32(-0.0)]),
        (lambda zero: len(str(zero)), [0.0, -0.0]),
        (lambda zero: len(str(zero)), [complex(1, 0.0), -complex(-1, 0.0), 0j, -0j]),
        (lambda one: len(repr(one)), [1, 1.0, True, np.int8(1), np.int16(1)]),
        (lambda pair: len(repr(pair)), [(1, 0.0), (1.0, -0.0), (True, 0)]),
        (lambda table: len(repr(list(table))), [{1: 0}, {1.0: 0}, {True: 0}]),
        (lambda members: len(repr(members)), [frozenset([1]), frozenset([1.0])]),
    ],
)
def test_equal_values_that_differ_are_told_apart(look, values):
    def story(compile):
        function = compile(lambda x, value: x * look(value))
        return [function(torch.ones(2), value) for value in values]

    check_story(story, breaks=0, backend="eager", dynamic=False)


def test_equal_strings_need_not_be_one_object():
    def story(compile):
        function, word = compile(lambda x, a, b: x * (a is b)), "word"
        return [function(torch.ones(2), word, other) for other in (word, "".join(word), word)]

    check_story(story, graphs=2, breaks=0, backend="eager")


def test_an_import_finds_the_present_module():
    def story(compile):
        @compile
        def function(x):
            import some_settings
            from some_settings import SHIFT

            return x * some_settings.SCALE + SHIFT

        results = []
        for number in (2, 3):
            module = types.ModuleType("some_settings")
            module.SCALE = module.SHIFT = number
            with mock.patch.dict(sys.modules, some_settings=module):
                results.append(function(torch.ones(2)))
        return results

    check_story(story, graphs=2, breaks=0, backend="eager")


def test_a_modules_getattr_runs_in_its_place():
    def story(compile):
        module, asked = types.ModuleType("computed"), []
        module.__getattr__ = lambda name: asked.append(name) or module.base * 2

        @compile
        def function(x, base):
            module.base = base
            return x * module.double

        return [function(torch.ones(2), base) for base in (1, 1, 5)], [name for name in asked if name == "double"]

    check_story(story, breaks=0, backend="eager")


def test_a_cached_function_sees_earlier_writes():
    def story(compile):
        class Rotary:
            length = 2

            @functools.lru_cache  # noqa: B019
            def table(self, key):
                return float(self.length)

        rotary = Rotary()

        @compile
        def function(x, length):
            rotary.length = length
            return x * rotary.table(length)

        return [function(torch.ones(2), length) for length in (5, 7, 5)]

    check_story(story, breaks=None, backend="eager")


def test_a_cached_function_writes_after_earlier_reads():
    def story(compile):
        calls = []
        note = functools.cache(lambda key: calls.append(key) or key)

        @compile
        def function(x, key):
            return x * len(calls) + note(key)

        return [function(torch.ones(2), key) for key in (1, 2, 1)], calls

    check_story(story, breaks=None, backend="eager")


def test_a_cached_function_that_shares_nothing_is_no_break_and_keeps_its_results():
    def story(compile):
        table = functools.cache(lambda length: torch.arange(length) * 0.5)
        function = compile(lambda x: (x + table(len(x)), table(len(x))))
        first, second = function(torch.ones(3)), function(torch.ones(3))
        return first, first[1] is second[1] is table(3), table.cache_info().misses

    check_story(story, graphs=1, breaks=0, backend="eager")


def test_the_guards_of_a_cached_function_grow_no_faster_than_its_calls():
    double = functools.cache(lambda n: 2 * n)

    def function(x, tables):
        for table in tables:
            table["last"] = x = x + double(table["step"])
        return x

    with mock.patch.object(Heap, "guard_aliasing", autospec=True, side_effect=Heap.guard_aliasing) as guarding:
        check_story(lambda compile: compile(function)(torch.ones(2), [{"step": 1} for _ in range(20)]), backend="eager")
    assert guarding.call_count == 2


def test_a_cached_function_is_called_though_its_result_is_unused():
    def story(compile):
        calls = []
        note = functools.cache(lambda key: calls.append(key))
        function = compile(lambda x: (note(1), x + 1)[1])
        for _ in range(3):
            note.cache_clear()
            function(torch.ones(2))
        return calls

    check_story(story, graphs=1, breaks=0, backend="eager")


def test_a_variant_for_other_sizes_does_not_call_a_cached_function():
    def story(compile):
        table, misses = functools.cache(lambda key: key * 0.5), []
        function = compile(lambda x: x + table(len(x)) if len(x) > 4 else x - 1, dynamic=True)
        for length in (6, 3, 7, 6, 2):
            table.cache_clear()
            misses.append((function(torch.ones(length)), table.cache_info().misses))
        return misses

    check_story(story, graphs=3, breaks=0, backend="eager")


@pytest.mark.parametrize("how", ["compared", "written"])
def test_a_variant_for_distinct_objects_does_not_call_a_cached_function(how):
    @functools.cache
    def factor(key):
        return key + 1

    def function(x, first, second):
        if how == "written":
            first.append(0)
        is_alias = first is second if how == "compared" else len(second) > 1
        return x + 1 if is_alias else x * factor(2)

    def story(compile):
        compiled, shared = compile(function), [1]
        results = [compiled(torch.ones(3), [1], [1])]
        factor.cache_clear()
        return *results, compiled(torch.ones(3), shared, shared), factor.cache_info().misses

    check_story(story, graphs=2)


def test_a_cached_function_runs_in_its_callers_grad_mode():
    def story(compile):
        weight = torch.ones(2, requires_grad=True)
        doubled = functools.cache(lambda: weight * 2)

        @compile
        def function(x):
            with torch.no_grad():
                y = doubled()
            return x + y

        return function(torch.ones(2)), doubled()

    check_story(story, graphs=1, breaks=0, backend="eager")


def test_an_error_of_a_cached_function_is_eagers():
    def story(compile):
        inverse = functools.cache(lambda n: 1 / n)
        function = compile(lambda x, n: (x + 1) * inverse(n))
        return [outcome(function, torch.ones(2), n) for n in (2, 0, 2)]

    check_story(story, breaks=None, backend="eager")


EDITED_PROGRAM = """
import enum, inspect, os
import torch, pycompile
import torch.nn.functional as F

EDIT = int(os.environ["EDIT"])
Mode = enum.IntEnum("Mode", {"MEAN": 1 + EDIT})
Mode.__repr__ = lambda self: "mode"

def scale(x, factor=2.0 + EDIT): ...

if EDIT:
    torch.relu = lambda x: x - 1
programs = [
    lambda x: x * int(Mode.MEAN),
    lambda x: x * inspect.signature(scale).parameters["factor"].default,
    lambda x: F.relu(x),
    lambda x: [x := x * 3 + ord(letter) for letter in {"a", "b", "c", "d", "e"}],
    lambda x: x + 1,
]
for program in programs:
    torch.testing.assert_close(pycompile.compile(program, fullgraph=True)(torch.ones(3)), program(torch.ones(3)))
print(pycompile.stats().traces)
"""


def test_a_warm_start_follows_an_edit(tmp_path):
    (tmp_path / "program.py").write_text(EDITED_PROGRAM)
    traces = [
        int(run_python(tmp_path / "program.py", EDIT=edit, PYTHONHASHSEED=edit + 1, PYCOMPILE_CACHE_DIR=tmp_path))
        for edit in (0, 1)
    ]
    assert traces == [5, 4]


def test_a_size_is_not_a_tuple():
    x = torch.randn(4, 3)
    for function in (lambda x: x.new(x.size()).fill_(1), lambda x: x.new(tuple(x.size())) + 1):
        assert_same(pycompile.compile(function)(x), function(x))
    assert_compiled(graphs=None, breaks=None)


@pytest.mark.parametrize("limit", [0, 1, 2])
def test_a_cache_that_drops_results_computes_them_again(limit):
    def story(compile):
        make = functools.lru_cache(limit)(lambda n: [n])
        compiled = compile(lambda x: (x + 1, make(1) is (make(2), make(1))[1]))
        return [compiled(torch.ones(2)) for _ in range(2)]

    check_story(story, breaks=None if limit == 1 else 0, backend="eager")


def test_a_new_tensor_is_a_hit_the_second_time():
    def story(compile):
        double = functools.cache(lambda x: x * 2)
        return compile(lambda x: (double(y := x + 1), double(y.add_(1))))(torch.ones(2))

    check_story(story, graphs=1, breaks=0, backend="eager")


def test_a_class_is_subscripted_in_its_place():
    def story(compile):
        asked = []

        class Registry:
            def __class_getitem__(cls, key):
                asked.append(key)
                return key + 2

        compiled = compile(lambda x: x + Registry[1] + Registry[1])
        return [compiled(torch.ones(2)) for _ in range(2)], asked

    check_story(story, graphs=1, breaks=0, backend="eager")


def test_the_forms_of_typing_are_subscripted_with_generic_classes():
    def function(x):
        either = typing.Union[tuple[torch.Tensor], typing.Sequence[int]]  # noqa: UP007
        return typing.cast(typing.Optional[either], x) + 1, either  # noqa: UP045

    check_story(lambda compile: compile(function)(torch.ones(2)), graphs=1, breaks=0, backend="eager")


def test_a_signature_shows_a_default_that_was_just_written():
    def story(compile):
        def target(*, scale=1):
            pass

        @compile
        def function(x):
            target.__kwdefaults__["scale"] += 1
            return x + 1, inspect.signature(target).parameters["scale"].default

        return [function(torch.ones(2)) for _ in range(2)]

    check_story(story, breaks=None, backend="eager")


def test_a_patch_that_hides_a_forwarded_operator_is_seen():
    def story(compile):
        compiled = compile(lambda x: F.dropout(x + 1, 0.0))
        before = compiled(torch.ones(2))
        with mock.patch.object(torch._VF, "dropout", lambda x, *_: x * 7):
            return before, compiled(torch.ones(2))

    check_story(story, graphs=2, breaks=0, backend="eager")


SET_CHANGES = {
    "joined with itself": (lambda members: members.update(members), 0),
    "given a set whose copy has another order": (lambda members: members.update({8, 0, 16} | {1, 2}), 0),
    "copied after a change": (lambda members: members.discard(0) or members.add(32) or [*members.copy()], None),
    "added to another after a change": (lambda members: members.discard(0) or [*{1} | members], None),
}


@pytest.mark.parametrize("name", SET_CHANGES)
def test_a_callers_set_has_eagers_order(name):
    change, breaks = SET_CHANGES[name]

    def story(compile):
        function, found = compile(lambda x, members: (x + 1, change(members))), []
        for items in ([16, 0, 8], [0, 24, 8, 16], [0, 7, 15], [0, 8]):
            members = set(items)
            found.append((function(torch.ones(2), members), list(members)))
        return found

    check_story(story, breaks=breaks, backend="eager")
