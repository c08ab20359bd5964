"""Gathers the wheels that a machine without a network needs, and builds pycompile from them."""

import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
TEST_TOOLS = ["pytest>=9", "pytest-xdist", "hypothesis"]
TARGET = ["--python-version=3.12", "--platform=manylinux_2_28_x86_64", "--platform=manylinux2014_x86_64"]


def gather(wheels):
    """Downloads what the build, the package and the tests need, except torch. It gives pip's exit status."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    needs = [*project["build-system"]["requires"], *project["project"]["dependencies"], *TEST_TOOLS]
    needs = [need for need in needs if not need.startswith("torch")]
    if any(wheels.glob("*.whl")):  # two releases of one package would stop the installation
        sys.exit(f"{wheels} already holds wheels. Remove them, or name another folder with --wheels")
    return subprocess.call([*PIP, "download", "--only-binary=:all:", *TARGET, f"--dest={wheels}", *needs])


def commands(wheels, site, build_folder):
    """The commands, by name, that install the wheels and then pycompile into `site`. The interpreter is untouched."""
    install = [*PIP, "install", "--no-index", "--no-deps", "--no-compile", f"--target={site}"]
    return {
        "wheels": [*install, *sorted(wheels.glob("*.whl"))],
        "build": [*install, "--no-build-isolation", f"--config-settings=build-dir={build_folder}", ROOT],
    }
