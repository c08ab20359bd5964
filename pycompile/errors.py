"""The exceptions and the warning. `CompileError` and `CompileWarning` are public; the rest pass between stages."""

from typing import Any, Protocol


class CompileError(RuntimeError):
    """Raised under `fullgraph=True` when a program cannot be compiled whole."""


class CompileWarning(UserWarning):
    """Code that should have been compiled runs in eager instead."""


class Place(Protocol):
    """What an error needs of a node's `Provenance`."""

    @property
    def origin(self) -> object: ...

    @property
    def break_step(self) -> int: ...


class Unsupported(Exception):
    """Something that cannot go into a graph. Capture answers it with a graph break."""

    def __init__(self, cause: str, remedy: str = "Move this out of the compiled code.") -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy
        self.origin: Any = None  # the user's line
        self.break_step = 0  # if it is raised after capture: where a new trace must stop
        self.eager_raises = False
        self.break_guards: Any = None  # if it is raised after capture: the guards of the trace

    def at(self, place: Place) -> "Unsupported":
        """Blames a node of the graph, so that the frame can be traced again without it."""
        self.origin = place.origin
        self.break_step = place.break_step
        return self

    def as_eager_error(self) -> "Unsupported":
        """Says that eager raises here, so that the break is only the way to eager's exception."""
        self.eager_raises = True
        return self


class UnsupportedUse(Unsupported):
    """One whose remedy lies in how a function is used, and so holds wherever in a library the trace has come to."""


class NoticedLater(Unsupported):
    """One whose break is at an earlier call, which `at` names, and not where tracing has got to."""


class EagerByDesign(Unsupported):
    """A kind of tensor or of mode that is always left to eager. The cause names it, and the user is told once."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what} runs in eager by design", "The code around it is compiled.")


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
