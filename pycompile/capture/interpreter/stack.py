"""Where the symbolic interpreter stands in the program."""

from __future__ import annotations

import itertools
import re

from pycompile.capture.bytecode.frames import Frame
from pycompile.capture.python_types import is_library, is_ours
from pycompile.graph import Origin


class CallStack:
    """The frames that are being interpreted, outermost first, and the count of instructions.

    Tracing is deterministic, so a count names the same place in a later attempt.
    """

    def __init__(self) -> None:
        self.frames: list[Frame] = []
        self.steps = 0
        self.break_step = 0  # the last step at which a graph break was possible

    def origin(self, skip: int = 0) -> Origin | None:
        """The innermost line that is the user's, not counting so many of the innermost frames."""
        outer = self.frames[: len(self.frames) - skip]
        for frame in reversed(outer):
            if not is_library(frame.function) and not is_ours(frame.function):
                return frame.origin
        frames = [frame for frame in outer if not is_ours(frame.function)] or outer
        return frames[-1].origin if frames else None

    def library_call(self) -> str | None:
        """The public function of torch or the standard library that the user's innermost frame is calling."""
        functions = [frame.function for frame in self.frames if not is_ours(frame.function)]
        inside = list(itertools.takewhile(is_library, reversed(functions)))
        names = [x.__qualname__ for x in reversed(inside) if not re.fullmatch(r"_.*[^_]", x.__name__)]
        return names[0].removesuffix(".__init__") if names and len(inside) < len(functions) else None
