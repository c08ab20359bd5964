import shutil

import pytest

TOOLS = ("aarch64-linux-gnu-g++", "qemu-aarch64")


@pytest.fixture(autouse=True)
def cross_tools():
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        pytest.skip(f"needs {' and '.join(missing)}")
