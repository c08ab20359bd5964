"""The counters behind `stats()`."""

from __future__ import annotations

import copy
import dataclasses
from collections import Counter


@dataclasses.dataclass
class Stats:
    """What the compiler has done since the last `reset()`."""

    graphs: int = 0
    traces: int = 0
    graph_breaks: int = 0
    recompiles: int = 0
    eager_frames: int = 0
    kernels: int = 0
    fallbacks: Counter[str] = dataclasses.field(default_factory=Counter)


counters = Stats()


def snapshot() -> Stats:
    return copy.deepcopy(counters)


def clear() -> None:
    vars(counters).update(vars(Stats()))
