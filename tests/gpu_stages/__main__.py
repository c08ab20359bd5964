"""Builds pycompile without a network, runs the named stages on this machine's GPU, and writes one JSON report."""

import argparse
import os
import shutil
import signal
import sys
from pathlib import Path

import building
from building import ROOT
from reporting import Report

WORK = ROOT / "build/gpu"
STAGES = ("correctness", "speed", "cpu")
MOST_TEST_PROCESSES = 8  # each holds a CUDA context


def parse_arguments():
    parser = argparse.ArgumentParser(prog="ci/gpu", description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"{', '.join(STAGES)}; by default all of them")
    add("--gather", action="store_true", help="only download the wheels to carry, on a machine with a network")
    add("--wheels", type=Path, default=ROOT / "build/gpu-wheels", metavar="FOLDER", help="default: build/gpu-wheels")
    add("--report", type=Path, default=WORK / "report.json", metavar="FILE", help="default: build/gpu/report.json")
    add("--only", action="append", default=[], metavar="WORD", help="run the tests and workloads named by such a word")
    add("--seconds", type=float, default=480, help="the limit of each stage; default: 480")
    add("--patience", type=float, default=200, metavar="SECONDS", help="the limit of a test or a compile; default: 200")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes at work at once; default: the cores")
    add("--threads", type=int, action="append", default=[], metavar="N", help="for cpu; default: 1, 4 and 16")
    add("--small", action="store_true", help="shrink the workloads, for a rehearsal")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"there is no stage {', '.join(sorted(unknown))}. They are: {', '.join(STAGES)}")
    if not arguments.gather and not any(arguments.wheels.glob("*.whl")):
        parser.error(f"{arguments.wheels} holds no wheels. `ci/gpu --gather` downloads them")
    return arguments


def stage_command(stage, arguments, records):
    """The command that runs a stage, and appends a line to `records` for each of its tests or workloads."""
    if stage == "correctness":
        command = [sys.executable, "-m", "pytest", ROOT / "tests/gpu", "--tb=short", "-k", " or ".join(arguments.only)]
        # A test that crashes or hangs takes its process with it, and xdist starts another.
        processes = min(arguments.jobs, MOST_TEST_PROCESSES)
        command += ["-p", "xdist.plugin", f"--numprocesses={processes}", "--max-worker-restart=1000"]
        command += ["-o", f"faulthandler_timeout={arguments.patience}", "-o", "faulthandler_exit_on_timeout=true"]
        return [*command, "-p", "gpu_stages.pytest_records", f"--records={records}"]
    command = [sys.executable, ROOT / "tests/benchmarks/tables/batch.py", "gpu" if stage == "speed" else "cpu"]
    command += [*arguments.only, f"--jobs={arguments.jobs}", f"--patience={arguments.patience}", f"--records={records}"]
    command += [f"--threads={count}" for count in arguments.threads]
    return [*command, "--small"] if arguments.small else command


def main():
    arguments = parse_arguments()
    wheels = arguments.wheels.resolve()
    if arguments.gather:
        return building.gather(wheels)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running stage is stopped and reported

    site, scratch = WORK / "site", WORK / "scratch"
    for folder in (site, scratch):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    os.environ["PYTHONPATH"] = str(site)
    os.environ["CMAKE_BUILD_PARALLEL_LEVEL"] = str(arguments.jobs)
    os.environ.update(PYTHONUNBUFFERED="1", HF_HUB_OFFLINE="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    # An interpreter that is installed read-only and without bytecode would compile torch's sources in each process.
    os.environ["PYTHONPYCACHEPREFIX"] = str(WORK / "bytecode")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

    preparation = building.commands(wheels, site, WORK / "cmake")
    preparation["machine"] = [sys.executable, Path(__file__).with_name("machine.py"), scratch / "machine.jsonl"]
    stages = {name: stage_command(name, arguments, scratch / f"{name}.jsonl") for name in arguments.stages or STAGES}
    report = Report(arguments.report, scratch, [*preparation, *stages])
    try:
        if all(report.run(name, command, arguments.seconds) for name, command in preparation.items()):
            for name, command in stages.items():
                report.run(name, command, arguments.seconds)
    except KeyboardInterrupt:
        pass
    print(report.summary())
    return int(not report.has_passed())


sys.exit(main())
