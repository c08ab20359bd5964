"""Random Python programs with control flow, side effects, graph breaks, and state that changes between calls.

They run in two long-lived processes, which hash strings differently. So a crash fails only its own program, and the
second process can start warm from what the first has stored.
"""

import multiprocessing
import random
import uuid
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest
from fuzz import python_runs
from fuzz.python_programs import random_programs

SHARE_STARTED_WARM = 0.2


class Process:
    """It is started when it is needed, and again after a crash."""

    def __init__(self, hash_seed):
        self.hash_seed, self.pool = hash_seed, None

    def check(self, program, backend, digest):
        print(f"With PYTHONHASHSEED={self.hash_seed} and {backend=}:", program.source, *program.changes, sep="\n")
        if self.pool is None:
            self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), python_runs.start_process)
        with pytest.MonkeyPatch.context() as patches:
            patches.setenv("PYTHONHASHSEED", str(self.hash_seed))
            future = self.pool.submit(python_runs.check, program, backend, digest)
        try:
            return future.result()
        except BrokenProcessPool:
            self.stop()
            raise

    def stop(self):
        if self.pool is not None:
            self.pool.shutdown()
        self.pool = None


@pytest.fixture(scope="module")
def processes():
    both = Process(hash_seed=1), Process(hash_seed=2)
    yield both
    for process in both:
        process.stop()


def test_python_programs(program_seed, processes):
    rng, digest = random.Random(program_seed), uuid.uuid4().hex
    if rng.random() < SHARE_STARTED_WARM:  # only generated code is stored, and building that takes time
        for process, program in zip(processes, random_programs(rng, nesting=1), strict=True):
            process.check(program, "inductor", digest)
    else:  # the primitives stand in for generated code, which the tensor programs cover
        processes[0].check(random_programs(rng, nesting=2)[0], "prims", digest)


def test_the_second_process_starts_warm(processes):
    """Otherwise the edits would prove nothing."""
    program, digest = random_programs(random.Random(0), nesting=1)[0], uuid.uuid4().hex
    cold, warm = (process.check(program, "inductor", digest) for process in processes)
    assert cold.traces > 0 == warm.traces
