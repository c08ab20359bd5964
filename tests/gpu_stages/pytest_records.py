"""A plugin for pytest with xdist, which appends a record of each test to a file as soon as the test ends."""

import json
from pathlib import Path

KEPT_TEXT = 6_000  # characters of a failure, from the end


def pytest_addoption(parser):
    parser.addoption("--records", type=Path, metavar="FILE", help="append each test's outcome, as a line of JSON")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder(config.getoption("--records")))


class Recorder:
    """The hooks of the controlling process, which also hears of a test whose worker died."""

    def __init__(self, path):
        self.path = path
        self.listed = set()
        self.failed = set()

    def _append(self, **record):
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def pytest_xdist_node_collection_finished(self, ids):
        for name in ids:
            if name not in self.listed:  # each worker collects, also one that takes a dead one's place
                self.listed.add(name)
                self._append(name=name, outcome="not run")

    def pytest_runtest_logreport(self, report):
        if report.nodeid in self.failed or (report.passed and report.when != "call"):
            return
        record = {"name": report.nodeid, "outcome": report.outcome, "seconds": round(report.duration, 1)}
        if not report.passed:
            record["text"] = report.longreprtext[-KEPT_TEXT:]
        if report.failed:
            self.failed.add(report.nodeid)
            crash = getattr(report.longrepr, "reprcrash", None)
            record["summary"] = (crash.message if crash else str(report.longrepr)).partition("\n")[0][:200]
        self._append(**record)
