"""Races workloads in as little time as the machine allows, goes on past a failure, and appends records to a file.

The processes of several workloads compile at once, each with empty caches of its own. Then the workloads are timed one
after another, with nothing else at work.
"""

import argparse
import contextlib
import functools
import json
import statistics
import sys
import tempfile
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import race
import torch
from autocast import AUTOCAST
from gpu_workloads import gpu_workloads
from workloads import WORKLOADS, Workload

# Each of pycompile's modes, with its peer.
CPU_PAIRS = {"pycompile": "torch"}
GPU_PAIRS = CPU_PAIRS | {"pycompile:reduce-overhead": "torch:reduce-overhead"}
THREAD_COUNTS = (1, 4, 16)
# As many as fit in a few minutes at each number of threads.
CPU_CHOICE = ("bias, GELU", "ResNet-50", "BERT-base", "training ResNet-18", "6-layer Llama")
SMALL_CPU_CHOICE = ("3-layer policy",)
KEPT_TEXT = 4_000  # characters of a traceback, from the end


class Race(NamedTuple):
    name: str
    group: str
    workload: Workload
    pairs: dict
    threads: int

    @property
    def compilers(self):
        return ["eager", *self.pairs, *self.pairs.values()]


def gpu_races(words, is_small):
    return [
        Race(title, workload.group, workload, GPU_PAIRS, 1)
        for title, workload in gpu_workloads(is_small).items()
        if not words or any(word in title for word in words)
    ]


def cpu_races(words, is_small, thread_counts):
    words = words or (SMALL_CPU_CHOICE if is_small else CPU_CHOICE)
    return [
        Race(f"{title}, {threads} threads", f"{threads} threads", workload, CPU_PAIRS, threads)
        for title, workload in (WORKLOADS | AUTOCAST).items()
        if any(word in title or word in workload.group for word in words)
        for threads in thread_counts
    ]


def _settle(threads):
    """In a worker that has started: gives its spare GPU memory back, and checks its number of threads."""
    torch.cuda.empty_cache()
    if torch.get_num_threads() != threads:
        raise RuntimeError(f"torch uses {torch.get_num_threads()} threads, not {threads}")


def _inspect(compiler):
    """In a worker that has been timed: what it holds and has compiled. It raises if pycompile ran code in eager."""
    figures = {}
    if torch.cuda.is_initialized():
        figures["peak_gpu_megabytes"] = torch.cuda.max_memory_allocated() / 2**20
    if compiler.startswith("pycompile"):
        stats = sys.modules["pycompile"].stats()
        if stats.eager_frames or not stats.graphs:
            raise RuntimeError(f"it did not stay compiled: {stats}")
        figures |= {"graphs": stats.graphs, "graph_breaks": stats.graph_breaks}
    return figures


def _prepare_strictly(prepare, compile):
    warnings.filterwarnings("error", "pycompile")  # its warning that it falls back to eager
    return prepare(compile)


def start(entry, compiler, scratch, patience):
    workload = entry.workload._replace(prepare=functools.partial(_prepare_strictly, entry.workload.prepare))
    # Otherwise MKL, which torch asks, gives no more threads than there are physical cores.
    environment = race.WHILE_TIMING | {"OMP_NUM_THREADS": str(entry.threads), "MKL_DYNAMIC": "FALSE"}
    worker = race.Worker(workload, compiler, tempfile.mkdtemp(dir=scratch), environment, patience)
    worker.call(_settle, entry.threads)
    return worker


@contextlib.contextmanager
def noting_failure(errors, name):
    try:
        yield
    except Exception as error:
        errors[name] = error


def finish(entry, starts):
    """The record of a race whose workers have started or failed to. It has the figures of those that are right."""
    workers, figures, errors = {}, {}, {}
    with contextlib.ExitStack() as stack:
        for compiler, started in starts.items():
            with noting_failure(errors, compiler):
                workers[compiler] = stack.enter_context(started.result())
        with noting_failure(errors, "the race"):
            expected = starts["eager"].result().call(race.results, entry.workload)
            for compiler, worker in workers.items():
                with noting_failure(errors, compiler):
                    if compiler != "eager":
                        race.require_agreement(
                            "it", entry.workload, worker.call(race.results, entry.workload), expected
                        )
                    figures[compiler] = {"cold_seconds": worker.started[0], **worker.call(_inspect, compiler)}
            for compiler, seconds in race.median_times({name: workers[name] for name in figures}).items():
                figures[compiler]["milliseconds"] = 1e3 * seconds
    times = [f"{name} {each['milliseconds']:.3g} ms" for name, each in figures.items() if "milliseconds" in each]
    causes = [f"{name} FAILED: {error!r:.150}" for name, error in errors.items()]
    return {
        "name": entry.name,
        "outcome": "failed" if errors else "passed",
        "summary": ", ".join(times + causes),
        "figures": figures,
        "errors": {name: "".join(traceback.format_exception(error))[-KEPT_TEXT:] for name, error in errors.items()},
    }


def means(group, pairs, all_figures):
    """The record of how many times shorter pycompile's times are than its peer's, over the workloads that both ran."""
    gains, phrases = {}, []
    for ours, theirs in pairs.items():
        both = [each for each in all_figures if all("milliseconds" in each.get(name, ()) for name in (ours, theirs))]
        if both:
            speed, cold = (
                statistics.geometric_mean(each[theirs][field] / each[ours][field] for each in both)
                for field in ("milliseconds", "cold_seconds")
            )
            gains[ours] = {"workloads": len(both), "speed": speed, "cold_start": cold}
            phrases.append(f"{ours} {speed:.2f}x as fast, cold start {cold:.1f}x shorter, in {len(both)} workloads")
    return {"name": f"{group}, geometric mean", "summary": "; ".join(phrases) or "none", "gains": gains}


def run(races, jobs, patience):
    """Yields the records of the races, and after each that of its group so far."""
    yield from ({"name": entry.name, "outcome": "not run"} for entry in races)
    at_once, by_group = max(1, jobs // len(races[0].compilers)), {}
    for first in range(0, len(races), at_once):
        entries = races[first : first + at_once]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            with ThreadPoolExecutor(jobs) as pool:
                starts = [
                    {compiler: pool.submit(start, entry, compiler, scratch, patience) for compiler in entry.compilers}
                    for entry in entries
                ]
            for entry, started in zip(entries, starts, strict=True):
                yield (record := finish(entry, started))
                by_group.setdefault(entry.group, []).append(record["figures"])
                yield means(entry.group, entry.pairs, by_group[entry.group])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "gpu"])
    parser.add_argument("words", nargs="*", help="run only the workloads whose title or group holds one of these")
    parser.add_argument("--records", type=Path, required=True, metavar="FILE", help="gets a line of JSON for each")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes compile at once")
    parser.add_argument("--patience", type=float, metavar="SECONDS", help="after which a silent process is killed")
    parser.add_argument("--small", action="store_true", help="shrink the workloads, for a rehearsal")
    parser.add_argument("--threads", type=int, action="append", help=f"on the CPU; by default {THREAD_COUNTS}")
    arguments = parser.parse_args()
    if arguments.device == "gpu":
        races = gpu_races(arguments.words, arguments.small)
    else:
        races = cpu_races(arguments.words, arguments.small, arguments.threads or THREAD_COUNTS)
    if not races:
        parser.error("no workload matches")
    has_failed = False
    with arguments.records.open("a", encoding="utf-8") as file:
        for record in run(races, arguments.jobs, arguments.patience):
            print(json.dumps(record), file=file, flush=True)
            has_failed |= record.get("outcome") == "failed"
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
