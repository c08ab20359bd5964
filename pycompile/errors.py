from typing import Any


class CompileError(RuntimeError):
    """Raised under `fullgraph=True` when a program cannot be compiled whole."""


class CompileWarning(UserWarning):
    """Code that should have been compiled runs in eager instead."""


class Unsupported(Exception):
    """Something that cannot go into a graph. Capture answers it with a graph break."""

    def __init__(self, cause: str, remedy: str = "Move this out of the compiled code.") -> None:
        super().__init__(cause)
        self.cause, self.remedy = cause, remedy
        self.origin: Any = None  # the user's line
        self.eager_raises = False


class ToolchainError(Exception):
    """Generated code could not be built on this machine."""


class FinalFailure(Exception):
    """Compiled code failed when it had already had an effect, so it cannot be run again. The cause is the error."""


class AssumptionFailed(Exception):
    """A size that depends on data came out as compiled code had not expected, for example as zero."""
