"""How compiled code, which is made of closures and graphs, describes itself so that it can be stored."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Maker = TypeVar("Maker", bound=Callable[..., Any])
T = TypeVar("T")


def storable(make: Maker) -> Maker:
    """For a function that makes a new function. What it makes is stored as the call that made it."""

    @functools.wraps(make)
    def maker(*args: Any) -> Any:
        made = make(*args)
        made._pycompile_recipe = maker, args
        return made

    return maker  # type: ignore[return-value]


class Deferred(Generic[T]):
    """Something large that is seldom needed. It comes back from storage as bytes, and is unpickled on first use."""

    def __init__(self, value: Any, is_pickled: bool = False) -> None:
        self.state = value, is_pickled

    def get(self) -> T:
        value, is_pickled = self.state
        if is_pickled:
            self.state = (value := pickle.loads(value)), False
        return value
