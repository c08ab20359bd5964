"""This process's memory. `ru_maxrss` would not do for the peak, as a new process inherits it from its parent."""

import re
from pathlib import Path

MEGABYTE = 2**20


def megabytes(field):
    """A field of Linux's status of the process, such as VmRSS or its peak, VmHWM."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / MEGABYTE
