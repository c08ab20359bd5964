"""One compiled variant of a frame."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias, cast

import torch

from pycompile.capture.guards.checks import GuardList
from pycompile.capture.guards.dynamism import Dynamism
from pycompile.diagnostics.log import Event
from pycompile.graph.convention import Fallbacks
from pycompile.recipes import Deferred
from pycompile.records import NamedTuple

if TYPE_CHECKING:
    from pycompile.capture.dispatch.staging import Staging

GpuModel: TypeAlias = tuple[str, tuple[int, int]]  # a name and a compute capability


class FrameCode(NamedTuple):
    """The source of `compiled_frame`, which stands in for a frame, and the objects that it names."""

    source: str
    constants: dict[str, object]
    # If it runs a graph: the function that the back end made, which the constants hold or wrap, and from what.
    run: object = None
    staging: Deferred[Staging] | None = None

    def function(self, variants: object) -> Callable[..., object]:
        scope = self.constants | {"variants": variants}
        exec(compile(self.source, "<pycompile>", "exec"), scope)
        return cast("Callable[..., object]", scope.pop("compiled_frame"))


class Variant(NamedTuple):
    """One compiled version of a frame: its guards, and the code that runs when they hold."""

    guards: GuardList
    # What led to its graph break. A break is right without that too, but must not outlive its cause on disk.
    break_guards: GuardList | None
    code: Deferred[FrameCode]
    dynamism: Dynamism
    # It breaks where eager raised. Its guards may also admit good calls, which must keep their own variants.
    is_for_error: bool
    # For `stats()` and `explain`.
    has_graph: bool
    graph_break: Event | None
    fallbacks: Fallbacks
    # The models of those that its graph uses, which have decided its attention, its tuning and its machine code. They
    # are not part of the key, since asking for them starts CUDA, which code for the CPU must not do.
    gpus: Mapping[torch.device, GpuModel]
    notice: str = ""  # what it leaves to eager by design

    def binds_to(self, roots: Sequence[object]) -> bool:
        guard_lists = filter(None, (self.guards, self.break_guards))
        return all(guard_list.binds_to(roots) for guard_list in guard_lists) and gpu_models(self.gpus) == self.gpus


def gpu_models(gpus: Iterable[torch.device]) -> dict[torch.device, GpuModel]:
    return {gpu: (torch.cuda.get_device_name(gpu), torch.cuda.get_device_capability(gpu)) for gpu in gpus}
