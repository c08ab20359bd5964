"""The arguments of `compile`, checked."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from pycompile.records import NamedTuple, Record

MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
RECORDING_MODES = ("reduce-overhead", "max-autotune")  # those with CUDA graphs
PRECISIONS = ("int8", "int4")  # of `quantize`
# torch's spellings. Those that stand for a mode map to it.
ALIASES = {"fallback_random": "eager_random"}
MODE_ALIASES = {"triton.cudagraphs": "reduce-overhead", "max_autotune": "max-autotune"}
KEYS: dict[str, tuple[str, Any]] = {
    **dict.fromkeys(
        ("background", "eager_random", "freezing", "verify"), ("True or False", lambda value: isinstance(value, bool))
    ),
    "memory_budget": ("a number from 0 to 1", lambda value: type(value) in (int, float) and 0 <= value <= 1),
    "name": ("a string", lambda value: value is None or isinstance(value, str)),
    "recompile_limit": ("a positive integer", lambda value: type(value) is int and value > 0),
}


SPELLINGS = (*KEYS, *ALIASES, *MODE_ALIASES)


class Drop(NamedTuple):
    """A place in a graph where the program sets the `.grad` of some inputs to None, without having looked at it."""

    break_step: int  # of the last call before it
    positions: tuple[int, ...]


class Options(Record):
    mode: str = "default"
    dynamic: bool | None = None
    fullgraph: bool = False
    eager_random: bool = False
    freezing: bool = False
    memory_budget: float = 1.0
    name: str | None = None
    recompile_limit: int = 16
    background: bool = False
    verify: bool = False
    bucket_bytes: int = 0  # set by capture, under DDP: gradients should arrive in portions of about this size
    donated: tuple[int, ...] = ()  # set by capture: the inputs that the graph may append to in place
    drops: tuple[Drop, ...] = ()  # set by capture: where the graph may free old gradients


def unknown(what: str, value: Any, valid: Iterable[str]) -> ValueError:
    return ValueError(f"unknown {what} {value!r}; the valid ones are {', '.join(map(repr, valid))}")


def parse_options(mode: Any, dynamic: Any, fullgraph: Any, options: Any, keywords: Mapping[str, Any]) -> Options:
    if mode is not None and mode not in MODES:
        raise unknown("mode", mode, MODES)
    if dynamic is not None and not isinstance(dynamic, bool):
        raise TypeError(f"dynamic must be None, True or False, not {dynamic!r}")
    if not isinstance(fullgraph, bool):
        raise TypeError(f"fullgraph must be True or False, not {fullgraph!r}")
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"options must be a dict, not {options!r}")
    chosen: dict[str, Any] = {}
    for spelling, value in (*(options or {}).items(), *keywords.items()):
        key = ALIASES.get(spelling, spelling)
        if key in MODE_ALIASES:
            mode = MODE_ALIASES[key] if value and mode != "max-autotune" else mode
        elif key not in KEYS:
            raise unknown("option", spelling, SPELLINGS)
        elif not KEYS[key][1](value):
            raise ValueError(f"the option {spelling} must be {KEYS[key][0]}, not {value!r}")
        elif chosen.setdefault(key, value) != value:
            raise ValueError(f"the option {key} is given twice, as {chosen[key]!r} and as {value!r}")
    return Options(mode or "default", dynamic, fullgraph, **chosen)
