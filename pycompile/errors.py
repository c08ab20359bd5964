"""The exceptions and the warning. `CompileError` and `CompileWarning` are public; the rest pass between stages."""

from typing import Any


class CompileError(RuntimeError):
    """Raised under `fullgraph=True` when a program cannot be compiled whole."""


class CompileWarning(UserWarning):
    """Code that should have been compiled runs in eager instead."""


class Unsupported(Exception):
    """Something that cannot go into a graph. Capture answers it with a graph break."""

    def __init__(self, cause: str, remedy: str = "Move this out of the compiled code.") -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy
        self.origin: Any = None  # the user's line
        self.eager_raises = False
        self.break_guards: Any = None  # if it is raised after capture: the guards of the trace

    def at(self, origin: Any) -> "Unsupported":
        self.origin = origin
        return self


class Refused(Exception):
    """A later stage cannot take a call that was captured. The cause says which, so that a trace can stop before it."""


class TooLong(Exception):
    """Past a limit on the size of a trace, or on the number of traces."""


class ToolchainError(Exception):
    """Generated code could not be built on this machine."""


class FinalFailure(Exception):
    """Compiled code failed when it had already had an effect, so it cannot be run again. The cause is the error."""


class AssumptionFailed(Exception):
    """A size that depends on data came out as compiled code had not expected, for example as zero."""
