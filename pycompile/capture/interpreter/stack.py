"""Where the symbolic interpreter stands in the program."""

from __future__ import annotations

import itertools
import re
from typing import TypeGuard

import torch

from pycompile.capture.bytecode.frames import Frame
from pycompile.capture.interpreter.values import LazyValue
from pycompile.capture.python_types import is_a, is_library, is_ours, is_users
from pycompile.diagnostics.labels import module_names
from pycompile.graph import Origin

MAX_STEPS = 2_000_000


def _first_argument(frame: Frame) -> object:
    value = frame.slots[0] if frame.slots else None
    return value.value if type(value) is LazyValue else value


def _is_module(value: object) -> TypeGuard[torch.nn.Module]:
    return is_a(value, torch.nn.Module)


class CallStack:
    """The frames that are being interpreted, outermost first, and the count of instructions.

    Tracing is deterministic, so a count names the same place in a later attempt.
    """

    def __init__(self) -> None:
        self.frames: list[Frame] = []
        self.steps = 0
        self.step_limit = MAX_STEPS
        self.break_step = 0  # the last step at which a graph break was possible
        self._module_names: dict[int, str] = {}  # by id
        self._origins: dict[tuple[str, int, str, str], Origin] = {}  # so that the layers' nodes share theirs

    def origin(self, skip: int = 0) -> Origin | None:
        """The innermost line that is the user's, not counting so many of the innermost frames."""
        outer = self.frames[: len(self.frames) - skip]
        for frame in reversed(outer):
            if is_users(frame.function):
                return self._origin_in(frame)
        frames = [frame for frame in outer if not is_ours(frame.function)] or outer
        return self._origin_in(frames[-1]) if frames else None

    def _origin_in(self, frame: Frame) -> Origin:
        code = frame.function.__code__
        fields = code.co_filename, frame.instruction.line, code.co_name, self._module()
        return self._origins.get(fields) or self._origins.setdefault(fields, Origin(*fields))

    def _module(self) -> str:
        """The name of the innermost module that a frame has as its first argument, within the outermost."""
        for frame in reversed(self.frames):
            if issubclass(type(innermost := _first_argument(frame)), torch.nn.Module):
                break
        else:
            return ""
        if id(innermost) not in self._module_names:
            for module in filter(_is_module, map(_first_argument, self.frames)):
                if id(module) not in self._module_names:
                    self._module_names = module_names(module) | self._module_names
        return self._module_names[id(innermost)]

    def library_call(self) -> str | None:
        """The public function of torch or the standard library that the user's innermost frame is calling."""
        functions = [frame.function for frame in self.frames if not is_ours(frame.function)]
        inside = list(itertools.takewhile(is_library, reversed(functions)))
        names = [x.__qualname__ for x in reversed(inside) if not re.fullmatch(r"_.*[^_]", x.__name__)]
        return names[0].removesuffix(".__init__") if names and len(inside) < len(functions) else None
