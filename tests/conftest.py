import os

import hypothesis
import pytest
import torch

import pycompile


def pytest_addoption(parser):
    parser.addoption("--fuzz", type=int, metavar="N", help="run each fuzzer on N fresh programs")


def pytest_configure(config):
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it when it is imported, by us or by torch
    fresh = config.getoption("--fuzz")
    hypothesis.settings.register_profile(
        "pycompile",
        max_examples=fresh or 60,
        derandomize=not fresh,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("pycompile")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One for all the workers of a run."""
    base = tmp_path_factory.getbasetemp()
    os.environ["PYCOMPILE_CACHE_DIR"] = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")


@pytest.fixture(autouse=True)
def clean_slate():
    pycompile.reset()
    torch.manual_seed(0)
