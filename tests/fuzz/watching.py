"""What both fuzzers watch for beside results: crashes and graph breaks."""

import contextlib
from typing import NamedTuple

from pycompile.diagnostics import log


class Break(NamedTuple):
    file: str
    line: int
    message: str


def run_named(name, function, *arguments):
    """Calls the function from a frame whose file is `name`, which is then in the stack that a fatal signal prints."""
    return eval(compile("function(*arguments)", name, "eval"), {"function": function, "arguments": arguments})


@contextlib.contextmanager
def listed_breaks():
    """Gives a list, which collects each graph break that is traced."""
    breaks = []

    def listen(event):
        if event.stage == "breaks":
            place = (event.origins[0].file, event.origins[0].line) if event.origins else ("", 0)
            breaks.append(Break(*place, event.text))

    with log.listening(listen):
        yield breaks
