"""Makes the compiler take a given way of computing products, where it would choose by its cost model."""

import contextlib

import pytest
from helpers import forget_stored_variants

import pycompile
from pycompile.inductor import compiler
from pycompile.runtime import plan


@contextlib.contextmanager
def forced(way, or_library=False):
    """Applies to code compiled with `mode="max-autotune"`, and gives a list of the templates that this launches.

    `way` is a name, or a number that counts round the templates on offer. With `or_library` there need be none.
    """
    launched = []

    def choose(compile, lowering, node, names):
        if isinstance(way, str):
            assert way in names, names
            return way
        templates = [name for name in names if name != "library"]
        assert templates or or_library, f"{node.target} has no template"
        return templates[way % len(templates)] if templates else "library"

    def load_plan(loaded, *args):
        launched.extend(loaded.templates)
        return plan.load_plan(loaded, *args)

    pycompile.reset()
    forget_stored_variants()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler.autotune, "choose", choose)
        patch.setattr(compiler, "load_plan", load_plan)
        yield launched
