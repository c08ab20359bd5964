"""What happens when a compiled graph fails at run time, for example on an index that is out of range."""

from __future__ import annotations

import inspect
import traceback
import types
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from pycompile.capture.dispatch.cache import Variants, compiling_nothing
from pycompile.diagnostics import log
from pycompile.diagnostics.stats import counters
from pycompile.errors import AssumptionFailed, FinalFailure
from pycompile.graph import Graph
from pycompile.graph.randomness import preserve_rng_state
from pycompile.recipes import Deferred
from pycompile.runtime.extension import _C

if TYPE_CHECKING:
    from pycompile.graph.custom_operators import Record


class Deopt:
    """Handles a failure of a compiled graph.

    Nothing has been changed yet, so the frame runs again in eager, and raises or handles eager's own exception.
    """

    def __init__(self, graph: Graph, written: Sequence[bool], commits_last: bool) -> None:
        self.graph = Deferred[Graph](graph)
        self.written = written
        self.commits_last = commits_last

    def __call__(
        self,
        variants: Variants,
        error: Exception,
        inputs: Sequence[object],
        record: Record | None = None,
        *frame: object,
    ) -> object:
        """Gives the frame's result, or `RUN_IN_EAGER`.

        A graph with custom operators also passes their `record`, and then the frame's function and values.
        """
        if isinstance(error, FinalFailure):
            raise error.__cause__ or error from None
        log.stage("failures", traceback.format_exc)
        if any(self.written) and not self.commits_last:
            raise error
        in_eager = error if record is not None or isinstance(error, AssumptionFailed) else self._error_in_eager(inputs)
        if isinstance(in_eager, AssumptionFailed):
            variants.distrust_data()
        elif in_eager is None:  # so the fault is the compiler's, not the program's
            counters.eager_frames += 1
            where = str(self.graph.get().nodes[0].origin)
            log.warn_once(where, f"pycompile runs {where} in eager: its compiled code failed with {error!r}")
        if record is None:
            return _C.RUN_IN_EAGER
        from pycompile.capture.dispatch.trampoline import run_from  # late, as it brings the bytecode decoder
        from pycompile.graph.custom_operators import Playback

        function, *values = frame
        assert isinstance(function, types.FunctionType)
        with Playback(record), compiling_nothing():  # or the user would be told of a foreign dispatch mode
            return (
                _call(function, values)
                if variants.entry.present is None
                else run_from(function, variants.entry, values)
            )

    def _error_in_eager(self, inputs: Sequence[object]) -> Exception | None:
        from pycompile.graph.interpreter import Interpreter  # late, to shorten the warm start

        try:
            with torch._C.DisableTorchFunction(), preserve_rng_state(self.graph.get()):
                copies = [
                    x.clone() if writes and isinstance(x, torch.Tensor) else x
                    for x, writes in zip(inputs, self.written, strict=True)
                ]
                Interpreter(self.graph.get())(*copies)
        except Exception as error:
            return error.with_traceback(None)
        return None


def _call(function: types.FunctionType, values: list[object]) -> object:
    """Calls a function with the values of its parameters, in the order of its frame's slots."""
    code = function.__code__
    keywords = values.pop() if code.co_flags & inspect.CO_VARKEYWORDS else {}
    rest = values.pop() if code.co_flags & inspect.CO_VARARGS else ()
    assert isinstance(keywords, dict) and isinstance(rest, tuple)
    named = dict(zip(code.co_varnames[code.co_argcount :], values[code.co_argcount :], strict=False))
    return function(*values[: code.co_argcount], *rest, **named, **keywords)
