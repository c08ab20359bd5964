import importlib.util

import pytest
from inductor.triton.tapes import Tapes


@pytest.fixture(autouse=True)
def only_triton(monkeypatch):
    if not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")
    monkeypatch.setenv("PYCOMPILE_TARGET", "triton")


@pytest.fixture
def tapes(monkeypatch):
    return Tapes(monkeypatch)
