"""What happens when a compiled graph fails at run time, for example on an index that is out of range."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pycompile.diagnostics import log
from pycompile.diagnostics.stats import counters
from pycompile.errors import AssumptionFailed, FinalFailure
from pycompile.graph import Graph
from pycompile.graph.interpreter import Interpreter
from pycompile.graph.randomness import undrawn
from pycompile.runtime.extension import _C


class Recovery:
    """Nothing has been changed yet, so the frame runs again in eager, and raises or handles eager's own exception."""

    def __init__(
        self, graph: Graph, written: Sequence[bool], commits_last: bool, distrust_data: Callable[[], None]
    ) -> None:
        self.distrust_data = distrust_data
        self.graph, self.written, self.commits_last = graph, written, commits_last

    def __call__(self, error: Exception, *inputs: Any) -> Any:
        if isinstance(error, FinalFailure):
            raise error.__cause__ or error from None
        log.stage("failures", traceback.format_exc)
        if any(self.written) and not self.commits_last:
            raise error
        if isinstance(error, AssumptionFailed):
            self.distrust_data()
        elif self._eager_succeeds(inputs):
            counters.eager_frames += 1
            where = str(self.graph.nodes[0].origin)
            log.warn_once(where, f"pycompile runs {where} in eager: its compiled code failed with {error!r}")
        return _C.RUN_IN_EAGER

    def _eager_succeeds(self, inputs: Sequence[Any]) -> bool:
        """Tells the compiler's faults from the program's. A custom operator may not be run an extra time."""
        if any(_is_custom_operator(node.target) for node in self.graph.nodes):
            return False
        try:
            with undrawn(self.graph):
                Interpreter(self.graph)(
                    *[x.clone() if writes else x for x, writes in zip(inputs, self.written, strict=True)]
                )
        except Exception:
            return False
        return True


def _is_custom_operator(target: Any) -> bool:
    is_operator = isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))
    return is_operator and not str(target).startswith("aten.")
