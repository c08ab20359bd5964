"""Races eager, pycompile and torch.compile, and prints the tables of docs/performance.md and the README."""

import argparse
import sys
import tempfile
from pathlib import Path

import race
import report
from autocast import AUTOCAST
from families import FAMILIES
from workloads import WORKLOADS

parser = argparse.ArgumentParser(prog="ci/benchmarks", description=__doc__)
parser.add_argument("words", nargs="*", help="run only the workloads whose title or group holds one of these")
parser.add_argument("--chart", type=Path, metavar="FILE", help="write the chart of the first table, as SVG")
parser.add_argument("--autocast", action="store_true", help="race training under bfloat16 autocast instead")
arguments = parser.parse_args()
workloads = AUTOCAST if arguments.autocast else WORKLOADS | FAMILIES
titles = [
    title
    for title, workload in workloads.items()
    if not arguments.words or any(word in title or word in workload.group for word in arguments.words)
]
if not titles:
    parser.error(f"no workload matches. They are: {'; '.join(workloads)}")

measured = {}
with tempfile.TemporaryDirectory() as scratch:
    for title in titles:
        measure = race.measure_steps if title in FAMILIES else race.measure
        measured[title] = measure(title, ["pycompile", "torch"], Path(scratch))
        print(title, measured[title], file=sys.stderr)

for table in (WORKLOADS, AUTOCAST):
    if measured.keys() & table:
        print(report.workload_table(measured, table), report.summary_table(measured, table), sep="\n\n", end="\n\n")
if measured.keys() & FAMILIES:
    print(report.family_table(measured))
if arguments.chart:
    arguments.chart.write_text(report.chart(measured), encoding="utf-8")
