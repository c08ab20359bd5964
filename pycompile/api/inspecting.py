"""Ways to find out what the compiler does with a program."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, overload

from pycompile.api.functions import compile_apart
from pycompile.capture.dispatch.cache import Backend
from pycompile.driver.backends import BUILT_IN
from pycompile.options import Options, parse_options

if TYPE_CHECKING:
    from pycompile.diagnostics.explanation import Explanation
    from pycompile.driver.verification import Verdict


def _checked(model: Any, mode: Any = None, dynamic: Any = None, options: Any = None, **more: Any) -> Options:
    if not callable(model):
        raise TypeError(f"expected a function, a method or a module, not {model!r}")
    return parse_options(mode, dynamic, False, options, more)


@overload
def explain() -> AbstractContextManager[Explanation]: ...
@overload
def explain(model: Any, **settings: Any) -> Callable[..., Explanation]: ...
def explain(model: Any = None, **settings: Any) -> Any:
    """Reports where the time goes, and what the compiler did.

    `with explain() as report:` watches whatever runs in the block, with the program's own compiled code.

    `explain(model)(*args)` compiles anew, and makes the call once. Further calls of the same explainer add to the
    report, which is how recompiles show. `settings` are `compile`'s `mode`, `dynamic` and options.
    """
    from pycompile.driver.explaining import Explainer, explaining

    if model is None and not settings:
        return explaining([])
    unstored = BUILT_IN["inductor"]._replace(generates_code=False)
    return Explainer(compile_apart(model, unstored, _checked(model, **settings)))


def verify(model: Any, **settings: Any) -> Callable[..., Verdict]:
    """`verify(model)(*args)` runs compiled code beside eager, on copies of the arguments and of a module.

    Its result is true if they agree. If not, it names the first stage and operator that differ, and the script that it
    has written to reproduce that.
    """
    from pycompile.driver.verification import verify_call

    def compile(target: Any, backend: Any, options: Options) -> Any:
        return compile_apart(target, Backend(backend, commits_last=False, nests=True), options)

    return functools.partial(verify_call, model, _checked(model, **settings), compile)
