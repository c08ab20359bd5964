"""Chat traffic on SmolLM2-135M from an empty cache: the time spent compiling, and the stalls under `background`.

Run it with `-s`, in a process of its own.
"""

import time

import pytest
import torch
from helpers import assert_compiled

import pycompile
from pycompile.capture.dispatch.background import workers
from pycompile.diagnostics import progress

transformers = pytest.importorskip("transformers")

GREEDY = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("PYCOMPILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("pycompile.inductor.ir.checker.ENABLED", False)
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@pytest.fixture
def variants_load_without_the_tracer():
    """In place of the suite's check, which pickles each variant once more."""


def ask(model, batch, length, padding=0, **options):
    ids = torch.randint(3, 999, (batch, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(ids)
    mask[0, :padding] = 0
    return model.generate(input_ids=ids, attention_mask=mask, **GREEDY, **options).tolist()


def traffic(model):
    """Single prompts, batches with and without padding, a second turn, a static cache, and all under inference_mode."""
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            for request in ((1, 7), (1, 9), (2, 7, 2), (3, 9, 2), (3, 8)):
                yield ask(model, *request)
            cache = transformers.DynamicCache(config=model.config)
            for length in (7, 20):
                yield ask(model, 1, length, past_key_values=cache)
            for length in (7, 12):
                yield ask(model, 1, length, cache_implementation="static")


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_time_spent_compiling(benchmark, model, monkeypatch):
    spent = []

    class Stopwatch:
        """Times the outermost of the compiler's nested spans."""

        depth = 0

        def __enter__(self):
            Stopwatch.depth += 1
            self.start = time.perf_counter()

        def __exit__(self, *error):
            Stopwatch.depth -= 1
            spent.extend([] if Stopwatch.depth else [time.perf_counter() - self.start])

    monkeypatch.setattr(progress, "on_compiling", Stopwatch)
    answers = benchmark.pedantic(lambda: list(traffic(pycompile.compile(model))), rounds=1)
    benchmark.extra_info["seconds compiling"] = sum(spent)
    print(f"\n{pycompile.stats().graphs} graphs in {sum(spent):.1f} s:", *[f"{seconds:.1f}" for seconds in spent])
    assert answers == list(traffic(model))
    assert_compiled(graphs=None, fallbacks=None)


def test_stalls_in_the_background(benchmark, model):
    """Requests come with pauses between them, until the last has needed no new code."""

    def seconds(model, length):
        start = time.perf_counter()
        ask(model, 1, length)
        return time.perf_counter() - start

    def serve():
        compiled, times, job = pycompile.compile(model, background=True), [], None
        while workers.are_busy or job is not workers.latest or pycompile.stats().graphs < 2:
            job = workers.latest
            times.append(seconds(compiled, 7 + len(times) % 2))
            time.sleep(0.3)
        return times

    eager = sorted(seconds(model, 8) for _ in range(7))[3]
    times = benchmark.pedantic(serve, rounds=1)
    benchmark.extra_info["longest stall"] = max(times) - eager
    print(f"\neager takes {eager:.2f} s, and requests took", *[f"{took:.2f}" for took in times])
    assert_compiled(graphs=None, fallbacks=None)
