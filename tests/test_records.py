from __future__ import annotations

import copy
import pickle
import typing

import pytest

from pycompile import records


class Ours(records.NamedTuple):
    start: int
    stop: int
    step: int = 1

    @property
    def length(self):
        return (self.stop - self.start) // self.step


class Pythons(typing.NamedTuple):
    start: int
    stop: int
    step: int = 1


@pytest.mark.parametrize(
    "use",
    [
        lambda cls: (cls(1, 5), cls(stop=2, step=3, start=4), cls._make([1, 5, 2]).stop, hash(cls(1, 5))),
        lambda cls: (cls(1, 5)._replace(step=2), cls(1, 5)._asdict(), cls._fields, cls.__match_args__),
        lambda cls: (pickle.loads(pickle.dumps(cls(1, 5))), copy.deepcopy(cls(1, 5))),
        lambda cls: (hasattr(cls(1, 5), "__dict__"), type(cls), cls.__module__),
    ],
)
def test_a_named_tuple_is_like_pythons(use):
    assert repr(use(Ours)) == repr(use(Pythons)).replace("Pythons", "Ours")


def test_a_named_tuple_keeps_its_methods_and_checks_its_fields():
    assert Ours(1, 7, 2).length == 3
    with pytest.raises(TypeError, match=r"Ours.* 'stop'"):
        Ours(1)
    with pytest.raises(TypeError, match="Ours has no field end"):
        Ours(1, 5)._replace(end=3)
