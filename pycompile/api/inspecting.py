"""Ways to find out what the compiler does with a program."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pycompile.api.functions import compile_apart
from pycompile.capture.dispatch.cache import Backend
from pycompile.driver.backends import BUILT_IN
from pycompile.options import Options, parse_options
from pycompile.runtime.timing import kernel_times

if TYPE_CHECKING:
    from pycompile.diagnostics.explanation import Explanation
    from pycompile.driver.verification import Verdict


def _checked(model: Any, mode: Any = None, dynamic: Any = None, options: Any = None, **more: Any) -> Options:
    if not callable(model):
        raise TypeError(f"expected a function, a method or a module, not {model!r}")
    return parse_options(mode, dynamic, False, options, more)


def explain(model: Any, **settings: Any) -> Callable[..., Explanation]:
    """`explain(model)(*args)` compiles anew, makes the call once, and reports what the compiler did.

    Further calls of the same explainer add to the report, which is how recompiles show. `settings` are `compile`'s
    `mode`, `dynamic` and options.
    """
    from pycompile.diagnostics.explanation import Explainer

    unstored = BUILT_IN["inductor"]._replace(generates_code=False)
    return Explainer(compile_apart(model, unstored, _checked(model, **settings)), kernel_times)


def verify(model: Any, **settings: Any) -> Callable[..., Verdict]:
    """`verify(model)(*args)` runs compiled code beside eager, on copies of the arguments and of a module.

    Its result is true if they agree. If not, it names the first stage and operator that differ, and the script that it
    has written to reproduce that.
    """
    from pycompile.driver.verification import verify_call

    def compile(target: Any, backend: Any, options: Options) -> Any:
        return compile_apart(target, Backend(backend, commits_last=False, nests=True), options)

    return functools.partial(verify_call, model, _checked(model, **settings), compile)
