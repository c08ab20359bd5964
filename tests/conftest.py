import contextlib
import json
import os
import random
import re
import types
import uuid
from pathlib import Path

import hypothesis
import pytest
import torch

import pycompile
from pycompile.capture.convert import FrameConversion
from pycompile.inductor import regions as lowered_regions
from pycompile.inductor.ir import checker
from pycompile.runtime.cache import pickling, store
from pycompile.runtime.gpu.triton_kernels import TritonKernel

pytest.register_assert_rewrite("helpers")

SEEDED_PROGRAMS = 60
SLOW_PROGRAMS = 3
FIRST_FRESH_SEED = "PYCOMPILE_TESTS_FIRST_SEED"
# As a pickle spells a module, or as a guard describes a class.
TRACER_NAME = re.compile(rb"pycompile\.capture\.(?:interpreter|stdlib|pytorch|calls|codegen|attempts|convert)[\w.:]*")


def pytest_addoption(parser):
    parser.addoption("--fuzz", type=int, metavar="N", help="run each fuzzer on N fresh programs")
    parser.addoption("--seeds", metavar="FIRST[:END]", help="run the fuzzers on the programs with these seeds")
    parser.addoption(
        "--list-kernels", metavar="FILE", help="append the Triton kernels that are generated, for cubins.py"
    )
    parser.addoption("--device", default="cuda", help="where tests/gpu runs; `cpu` tries out those tests themselves")


def pytest_configure(config):
    if not any("gpu" in Path(argument).parts for argument in config.args):
        os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it when it is imported, by us or by torch
    fresh = config.getoption("--fuzz")
    if fresh and not hasattr(config, "workerinput"):  # workers inherit it, so that all collect the same programs
        os.environ[FIRST_FRESH_SEED] = str(random.randrange(10**6, 10**12))
    hypothesis.settings.register_profile(
        "pycompile",
        max_examples=fresh or 60,
        derandomize=not fresh,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("pycompile")


def program_seeds(config):
    if chosen := config.getoption("--seeds"):
        first, _, end = chosen.partition(":")
        return range(int(first), int(end or int(first) + 1))
    if fresh := config.getoption("--fuzz"):
        return range(first := int(os.environ[FIRST_FRESH_SEED]), first + fresh)
    return range(SEEDED_PROGRAMS)


def pytest_report_header(config):
    seeds = program_seeds(config)
    return [f"fuzzers: --seeds {seeds.start}:{seeds.stop}"] if config.getoption("--fuzz") else []


def pytest_generate_tests(metafunc):
    """Each of a fuzzer's programs is a test, named by its seed."""
    if "program_seed" in metafunc.fixturenames:
        metafunc.parametrize("program_seed", program_seeds(metafunc.config))
    if "slow_seed" in metafunc.fixturenames:  # of a fuzzer that takes a second for each program
        seeds = program_seeds(metafunc.config)
        metafunc.parametrize("slow_seed", seeds[:SLOW_PROGRAMS] if seeds == range(SEEDED_PROGRAMS) else seeds)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One for all the workers of a run."""
    base = tmp_path_factory.getbasetemp()
    os.environ["PYCOMPILE_CACHE_DIR"] = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    """Tests share their kernels, but not their variants: each asserts what it has itself compiled."""
    monkeypatch.setattr(store, "source_digest", uuid.uuid4().hex.__str__)
    pycompile.reset()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def checked_loops(monkeypatch):
    """The back end checks its program after each pass."""
    monkeypatch.setattr(checker, "ENABLED", True)


@pytest.fixture
def regions(monkeypatch):
    """How many calls of regions the back end has met, and how many bodies it has lowered for them."""
    counts = types.SimpleNamespace(calls=0, bodies=0)

    def counting(name, function):
        def counted(*args):
            setattr(counts, name, getattr(counts, name) + 1)
            return function(*args)

        return counted

    for name, function in (("calls", "_compiled_for"), ("bodies", "_compile")):
        monkeypatch.setattr(lowered_regions, function, counting(name, getattr(lowered_regions, function)))
    return counts


@pytest.fixture(autouse=True)
def variants_load_without_the_tracer(monkeypatch):
    """Fails a test if a variant that it compiles, with any backend, would import the tracer on a warm start."""
    named, finish = set(), FrameConversion.finish

    def checked_finish(conversion):
        variant = finish(conversion)
        with contextlib.suppress(Exception):  # what cannot be pickled is never stored
            named.update(TRACER_NAME.findall(pickling.dumps(variant)))
        return variant

    monkeypatch.setattr(FrameConversion, "finish", checked_finish)
    yield named
    assert not named, "a variant names these. Move them to guards/queries.py, replay.py or proxies.py in capture"


@pytest.fixture(autouse=True)
def listed_kernels(request, monkeypatch):
    """The Triton kernels that the test generates, as `cubins.py` takes them."""
    listed, initialise = [], TritonKernel.__init__

    def listing(self, *args, **kwargs):
        initialise(self, *args, **kwargs)
        dtypes = [str(dtype).removeprefix("torch.") for dtype in self.dtypes]
        listed.append(json.dumps([self.source, dtypes, self.multiples, self.choices[0], self.likely]))

    monkeypatch.setattr(TritonKernel, "__init__", listing)
    yield listed
    if listed and (path := request.config.getoption("--list-kernels")):
        with open(path, "ab", buffering=0) as file:
            file.write("".join(f"{line}\n" for line in listed).encode())


@pytest.fixture
def repeats(monkeypatch):
    """Gives the number of `Repeat` steps, nested ones too, in each plan that has been compiled during the test."""
    from pycompile.inductor import compiler
    from pycompile.runtime.plan import load_plan
    from pycompile.runtime.plan.steps import Repeat

    def count(steps):
        return sum(1 + count(step.steps) for step in steps if isinstance(step, Repeat))

    found = []
    monkeypatch.setattr(
        compiler, "load_plan", lambda plan, *args: found.append(count(plan.steps)) or load_plan(plan, *args)
    )
    return found
