"""Runs a Python program with and without the compiler, and compares all that it does."""

import contextlib
import enum
import faulthandler
import gc
import sys
import types
import warnings

import pytest
import torch
from fuzz.python_programs import MAY_BREAK, PARAMETERS
from fuzz.watching import listed_breaks
from helpers import assert_same, outcome

import pycompile
from pycompile.errors import CompileWarning
from pycompile.runtime.cache import store

FILE = "<fuzzed program>"
MAX_SECONDS = 300
# Breaks that follow from a break or an exception on another line.
CONSEQUENCES = ("iterator that was created outside", "generator that was started outside", " is raised", "a finalizer")


def history(program, wrap):
    """What each call gives or raises, and the state after it."""
    module, seen = types.ModuleType("fuzzed_program"), []
    scope = vars(module)
    with pytest.MonkeyPatch.context() as patches:
        scope["patch"] = lambda owner, *pair: (patches.setitem if type(owner) is dict else patches.setattr)(
            owner, *pair
        )
        patches.setitem(sys.modules, module.__name__, module)
        exec(compile(program.source, FILE, "exec"), scope)
        function = wrap(module.make())
        for change in program.changes:
            exec(change, scope)
            result = outcome(function, *[scope[name] for name in PARAMETERS])
            state = [scope[name] for name in ("LEVEL", "items", "other", "table", "extra", "log")]
            seen.append(snapshot([result, state, vars(module.box), torch.is_grad_enabled()]))
            module.log.clear()
    return seen


def snapshot(value):
    """A copy that compares across runs, each of which has classes of its own. It keeps types and the order of sets."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    if type(value) is list:
        return [snapshot(item) for item in value]
    if isinstance(value, (tuple, set, frozenset, dict)):
        return type(value).__name__, *map(snapshot, value.items() if isinstance(value, dict) else value)
    if isinstance(value, enum.Enum):
        return type(value).__name__, value.name
    return "a function" if callable(value) else f"{type(value).__name__} {value!r}"


@contextlib.contextmanager
def lines_that_may_break(program):
    """Gives a set, which collects the numbers of the marked lines that run, and of those that raise."""
    lines, found = program.source.splitlines(), set()

    def trace(frame, event, _):
        if frame.f_code.co_filename != FILE:
            return None
        if event == "exception" or (event == "line" and lines[frame.f_lineno - 1].endswith(MAY_BREAK)):
            found.add(frame.f_lineno)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield found
    finally:
        sys.settrace(before)


def unexplained(breaks, program, marked):
    """The messages of the breaks that the program has given no cause for."""
    others = [found.message for found in breaks if found.file != FILE or found.line not in marked]
    others = [message for message in others if not any(cause in message for cause in program.break_causes)]
    if marked or len(others) < len(breaks):
        return [message for message in others if not any(cause in message for cause in CONSEQUENCES)]
    return others


def start_process():
    faulthandler.enable()
    gc.freeze()  # full collections would otherwise go through all of torch


def check(program, backend, digest):
    """Gives the compiler's counters. Processes with the same `digest` find each other's stored variants."""
    faulthandler.dump_traceback_later(MAX_SECONDS, exit=True)
    store.source_digest = lambda: digest
    pycompile.reset()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CompileWarning)
        with listed_breaks() as breaks:
            got = history(program, pycompile.compile(backend=backend, recompile_limit=500))
        with lines_that_may_break(program) as marked:
            want = history(program, lambda function: function)
    faulthandler.cancel_dump_traceback_later()

    for number, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        try:
            assert_same(ours, theirs)
        except AssertionError as error:
            raise AssertionError(f"call {number} differs: {error}\n{ours}\n{theirs}") from None
    complaints = [str(warning.message) for warning in caught if warning.category is CompileWarning]
    complaints += unexplained(breaks, program, marked)
    assert not complaints, complaints
    stats = pycompile.stats()
    assert stats.graphs and not stats.eager_frames and not stats.fallbacks, stats
    return stats
