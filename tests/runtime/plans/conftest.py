from typing import NamedTuple

import pytest

from pycompile.inductor import compiler
from pycompile.runtime.plan import load_plan


class Loaded(NamedTuple):
    plan: object
    prelude: str
    calls: list  # the arguments of each


@pytest.fixture
def loaded(monkeypatch):
    """The plans that are compiled during the test, for C++."""
    found = []

    def spy(plan, label, prelude, consuming):
        run, entry = load_plan(plan, label, prelude, consuming), Loaded(plan, prelude, [])
        found.append(entry)
        return run if consuming else lambda *arguments: (entry.calls.append(arguments), run(*arguments))[1]

    monkeypatch.setenv("PYCOMPILE_TARGET", "cpp")
    monkeypatch.setattr(compiler, "load_plan", spy)
    return found
