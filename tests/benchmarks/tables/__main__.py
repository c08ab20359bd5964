"""Races eager, pycompile and torch.compile, and prints the tables of docs/performance.md and the README."""

import argparse
import sys
import tempfile
from pathlib import Path

import race
import report
from families import FAMILIES
from workloads import WORKLOADS

parser = argparse.ArgumentParser(prog="ci/benchmarks", description=__doc__)
parser.add_argument("words", nargs="*", help="run only the workloads whose title or group holds one of these")
parser.add_argument("--chart", type=Path, metavar="FILE", help="write the chart of the first table, as SVG")
arguments = parser.parse_args()
titles = [
    title
    for title, workload in race.ALL_WORKLOADS.items()
    if not arguments.words or any(word in title or word in workload.group for word in arguments.words)
]
if not titles:
    parser.error(f"no workload matches. They are: {'; '.join(race.ALL_WORKLOADS)}")

measured = {}
with tempfile.TemporaryDirectory() as scratch:
    for title in titles:
        measured[title] = race.measure(title, ["pycompile", "torch"], Path(scratch))
        print(title, measured[title], file=sys.stderr)

if measured.keys() & WORKLOADS:
    print(report.workload_table(measured), report.summary_table(measured), sep="\n\n", end="\n\n")
if measured.keys() & FAMILIES:
    print(report.family_table(measured))
if arguments.chart:
    arguments.chart.write_text(report.chart(measured), encoding="utf-8")
