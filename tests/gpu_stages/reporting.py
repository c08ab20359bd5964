"""Runs commands under a time limit, and keeps a JSON report of them up to date, so that a killed run leaves one too.

A command that is named NAME may append records to NAME.jsonl in the scratch folder: JSON objects, one on each line,
with a `name` and usually an `outcome`. A record replaces an earlier one of its name, so a command starts by listing
its work as "not run".
"""

import collections
import contextlib
import json
import os
import signal
import subprocess
import time

POLL_SECONDS = 1
KEPT_OUTPUT = 50_000  # characters, from the end
SHOWN_OUTPUT = 2_000


class Report:
    """The file that holds each command's outcome, records and last output."""

    def __init__(self, path, scratch, names):
        self.path = path
        self.scratch = scratch
        self.entries = {name: {"outcome": "not run"} for name in names}
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    def run(self, name, command, seconds):
        """Runs a command until it ends or its time does, stops all that it started, and says whether it passed."""
        print(f"== {name}", flush=True)
        start = time.monotonic()
        # Not in the repository's root, whose `pycompile` folder has no extension and would hide the one that was built.
        with open(self.scratch / f"{name}.log", "wb") as log:
            process = subprocess.Popen(
                command, cwd=self.scratch, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
            )
        try:
            while process.poll() is None and time.monotonic() < start + seconds:
                self._update(name, "cut short", start)
                time.sleep(POLL_SECONDS)
        finally:
            outcome = {None: "cut short", 0: "passed"}.get(process.poll(), "failed")
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            self._update(name, outcome, start)
        return self.entries[name]["outcome"] == "passed"

    def _update(self, name, outcome, start):
        records = self._records(name)
        counts = collections.Counter(record["outcome"] for record in records if "outcome" in record)
        if outcome == "passed" and counts and (counts["not run"] or not counts["passed"]):
            outcome = "failed"  # as when every test was skipped for want of a GPU
        output = (self.scratch / f"{name}.log").read_text(encoding="utf-8", errors="replace")
        self.entries[name] = {
            "outcome": outcome,
            "seconds": round(time.monotonic() - start, 1),
            "counts": counts,
            "records": records,
            "output": output[-KEPT_OUTPUT:],
        }
        self._write()

    def _records(self, name):
        path = self.scratch / f"{name}.jsonl"
        whole_lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
        return list({record["name"]: record for record in map(json.loads, whole_lines)}.values())

    def _write(self):
        draft = self.path.with_name(f"{self.path.name}.part")
        draft.write_text(json.dumps(self.entries, indent=1), encoding="utf-8")
        draft.replace(self.path)

    def has_passed(self):
        return all(entry["outcome"] == "passed" for entry in self.entries.values())

    def summary(self):
        """A line for each command, and below it one for each record that has a summary."""
        lines = []
        for name, entry in self.entries.items():
            counts = [f"{count} {outcome}" for outcome, count in entry.get("counts", {}).items()]
            lines.append("; ".join([f"{name}: {entry['outcome']} after {entry.get('seconds', 0):.0f} s", *counts]))
            details = [f"  {each['name']}: {each['summary']}" for each in entry.get("records", []) if "summary" in each]
            is_unexplained = not details and entry["outcome"] in ("failed", "cut short")
            lines += [entry["output"][-SHOWN_OUTPUT:]] if is_unexplained else details
        return "\n".join([*lines, f"The report is in {self.path}"])
