"""The names in `choices` and `structs` that the rest of `inductor` imports."""

from pycompile.inductor.cpp.templates.choices import (
    Choices,
    is_channels_last_safe,
    is_library_faster,
    prefers_channels_last,
)
from pycompile.inductor.cpp.templates.structs import QUEUES, WORKSPACE_FLOATS

__all__ = [
    "QUEUES",
    "WORKSPACE_FLOATS",
    "Choices",
    "is_channels_last_safe",
    "is_library_faster",
    "prefers_channels_last",
]
