"""How many compilers may run side by side."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIPS = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")
# The files that hold a quota and then its period, by controller. Version 2 of cgroups names no controller.
QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if its container has only the time of fewer."""
    return min([len(os.sched_getaffinity(0)), *_quotas()])


def _quotas() -> Iterator[int]:
    """In cores, for each cgroup above this process that has one."""
    for folder, names in _cgroups():
        with contextlib.suppress(OSError, ValueError):  # no quota is a missing file, "max" or -1
            quota, period = (int(word) for name in names for word in (folder / name).read_bytes().split())
            if quota > 0:
                yield math.ceil(quota / period)


def _cgroups() -> Iterator[tuple[Path, list[str]]]:
    """A container may see its own cgroup mounted as the root, so some of these folders need not exist."""
    with contextlib.suppress(OSError):
        for line in os.fsdecode(MEMBERSHIPS.read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            for controller in QUOTA_FILES.keys() & controllers.split(","):
                yield from ((CGROUPS / controller / each, QUOTA_FILES[controller]) for each in (own, *own.parents))
