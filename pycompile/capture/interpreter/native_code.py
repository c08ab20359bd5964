"""Guards for the Python that torch's dispatcher runs while tracing: a `__torch_dispatch__`, or a composite operator.

Such code is taken to depend on its arguments alone. A stored variant is tied to the text of its modules.
"""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Iterator, Sequence

from pycompile.capture.guards import queries
from pycompile.capture.interpreter.heap import Heap
from pycompile.capture.interpreter.recorder import Recorder
from pycompile.capture.python_types import is_library_module
from pycompile.runtime.cache import pickling


@contextlib.contextmanager
def guarding_sources(heap: Heap) -> Iterator[set[str]]:
    """Yields the modules of the Python that runs inside the block, other than torch's, ours and the standard ones."""
    modules: set[str] = set()
    if sys.getprofile() is not None:  # a profiler, which could not be put back
        heap.guards.is_storable = False
        yield modules
        return
    seen: set[object] = set()

    def note(frame: types.FrameType, event: str, argument: object) -> None:
        seen.add(frame.f_globals.get("__name__"))

    sys.setprofile(note)
    try:
        yield modules
    finally:
        sys.setprofile(None)
    names = (name for name in seen if isinstance(name, str) and not name.startswith(("pycompile.", "namedtuple_")))
    modules.update(name for name in names if not is_library_module(name))
    for name in sorted(modules):
        heap.guards.is_storable &= heap.once(queries.source_digest, (), name) is not None


def call_custom_operator(
    recorder: Recorder, operator: object, args: Sequence[object], kwargs: dict[str, object]
) -> object:
    """Records a call. An operator that its Python takes apart into ATen's leaves nothing that could not be stored."""
    if operator in recorder.watched_operators:  # watching makes a call several times slower
        return recorder.call(operator, args, kwargs)
    recorder.watched_operators.add(operator)
    had_custom_operators, recorder.has_custom_operators = recorder.has_custom_operators, False
    try:
        with guarding_sources(recorder.heap) as modules:
            result = recorder.call(operator, args, kwargs)
        if modules and not recorder.has_custom_operators:
            pickling.guarded_operators.add(operator)
    finally:
        recorder.has_custom_operators |= had_custom_operators
    return result
