"""Builds an exported model's library.

It is linked from the host and the executor, the description, and for each target the kernels and the templates.
Every object comes from the cache if it can. The templates for this machine's architecture were built at installation.
"""

from __future__ import annotations

import platform
import shutil
import subprocess
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pycompile.errors import ToolchainError
from pycompile.exporting.description import TargetCode
from pycompile.exporting.targets import Target
from pycompile.inductor.compiler import PRELUDE
from pycompile.records import NamedTuple
from pycompile.runtime.cache import store
from pycompile.runtime.cpu import toolchain
from pycompile.runtime.cpu.cores import usable_cores
from pycompile.runtime.cpu.loader import in_batches, library_source
from pycompile.runtime.extension import _C

SOURCES = Path(_C.__file__).with_name("sources.zip")  # of `csrc`, as CMakeLists.txt packs them
OBJECT_FLAGS = "-c -pipe -w -fPIC -fvisibility=hidden -ffunction-sections -fdata-sections".split()
HOST_FLAGS = "-std=c++20 -O1 -pthread".split()
# As CMakeLists.txt has them.
TEMPLATE_FLAGS = "-std=c++20 -O2 -ffp-contract=fast -fno-strict-aliasing -fno-gnu-unique -fno-schedule-insns".split()
LINK_FLAGS = "-shared -pthread -s -Wl,--gc-sections".split()
EXPORTS = "{ global: pycompile_*; local: *; };"


class Unit(NamedTuple):
    """A translation unit."""

    path: str  # within the workshop
    flags: Sequence[str]


class Workshop:
    """A folder with pycompile's C++ sources, in which the tools for one machine run."""

    def __init__(self, folder: Path, machine: str) -> None:
        self.folder = folder
        self.is_foreign = machine != platform.machine()
        self.compiler = _cross_compiler(machine) if self.is_foreign else toolchain.find_compiler()
        with zipfile.ZipFile(SOURCES) as sources:
            sources.extractall(folder)
            contents = sorted((entry.filename, entry.CRC) for entry in sources.infolist())
        self._setting = store.digest(contents, self.compiler, self.run(*self.compiler, "--version"))

    def run(self, *command: str | Path) -> str:
        try:
            done = subprocess.run(
                command, cwd=self.folder, env=toolchain.environment(), capture_output=True, text=True, errors="replace"
            )
        except OSError as error:
            raise ToolchainError(f"{command[0]} cannot be run: {error}") from None
        if done.returncode:
            raise ToolchainError(f"{command[0]} failed with status {done.returncode}: {done.stderr.strip()[:2000]}")
        return done.stdout

    def write(self, name: str, text: str) -> str:
        (self.folder / name).write_text(text, encoding="utf-8")
        return name

    def sources(self, pattern: str) -> list[str]:
        return sorted(str(path.relative_to(self.folder)) for path in self.folder.glob(pattern))

    def compile(self, units: Sequence[Unit]) -> list[str]:
        """The objects, built side by side."""
        with ThreadPoolExecutor(usable_cores()) as pool:
            return list(pool.map(self._object, units))

    def _object(self, unit: Unit) -> str:
        digest = store.digest(self._setting, unit, (self.folder / unit.path).read_bytes())
        path = self.folder / f"{digest}.o"
        if image := store.read(f"objects/{digest}"):
            path.write_bytes(image)
        else:
            self.run(*self.compiler, *OBJECT_FLAGS, *unit.flags, unit.path, "-o", path.name)
            store.write(f"objects/{digest}", path.read_bytes())
        store.in_use.pop(f"objects/{digest}", None)  # `save_cache` has no use for it
        return path.name


def _cross_compiler(machine: str) -> list[str]:
    if path := shutil.which(name := f"{machine}-linux-gnu-g++"):
        return [path]
    package = f"g++-{machine.replace('_', '-')}-linux-gnu"
    raise ToolchainError(f"{machine} needs the cross compiler {name} (Debian and Ubuntu: `apt install {package}`)")


def with_readable_table(shop: Workshop, target: Target) -> Target:
    """A foreign target gets a library that this process can load, in place of its templates, with only their table."""
    if not shop.is_foreign:
        return target
    library = shop.folder / target.isa.templates.name
    table = f'-DMICROKERNELS="{library.stem.removeprefix("templates_")}.h"'
    flags = ["-std=c++20", "-w", "-O1", "-shared", "-fPIC", table, f"-DVECTOR_BYTES={target.isa.vector_bytes}"]
    shop.run(*toolchain.find_compiler(), *flags, "csrc/export/foreign/descriptors.cpp", "-o", library)
    return target._replace(isa=target.isa._replace(templates=library))


def link_library(shop: Workshop, codes: Sequence[TargetCode], description: str, library: Path) -> None:
    host = [x for x in (*shop.sources("csrc/export/*.cpp"), *shop.sources("csrc/runtime/*.cpp")) if "cuda" not in x]
    units = [Unit(path, HOST_FLAGS) for path in host]
    units.append(Unit(shop.write("description.cpp", description), [*HOST_FLAGS, "-Icsrc/export"]))
    kernels = [_kernel_units(shop, code) for code in codes]
    objects = iter(shop.compile([*units, *[unit for of_target in kernels for unit in of_target]]))
    common = [next(objects) for _ in units]
    parts = [_isolated(shop, code, [next(objects) for _ in own]) for code, own in zip(codes, kernels, strict=True)]
    script = f"-Wl,--version-script={shop.write('exports', EXPORTS)}"
    shop.run(*shop.compiler, *LINK_FLAGS, script, f"-Wl,-soname,{library.name}", *common, *parts, "-o", library.name)
    shutil.move(shop.folder / library.name, library)


def _kernel_units(shop: Workshop, code: TargetCode) -> list[Unit]:
    flags = [*toolchain.FLAGS, *code.target.isa.flags, "-fno-exceptions"]
    batches = in_batches({name: body for body, name in code.kernels().items()}, usable_cores()) or [{}]
    sources = [library_source(batch, PRELUDE) for batch in batches]
    return [Unit(shop.write(f"{code.target.name}{at}.cpp", source), flags) for at, source in enumerate(sources)]


def _templates(shop: Workshop, target: Target) -> Sequence[str | Path]:
    if not shop.is_foreign:
        return [target.isa.templates.with_suffix(".a")]
    flags = [*TEMPLATE_FLAGS, f"-DVECTOR_BYTES={target.isa.vector_bytes}", *target.isa.flags]
    return shop.compile([Unit(path, flags) for path in shop.sources("csrc/templates/**/*.cpp")])


def _isolated(shop: Workshop, code: TargetCode, kernels: Sequence[str]) -> str:
    """One object with a target's code. Its inner symbols are made local, as each target has its own of those names."""
    name = code.target.name
    templates = code.templates()
    archives = _templates(shop, code.target) if templates else []
    wanted = [f"-Wl,-u,{template}" for template in templates]
    shop.run(
        *shop.compiler, "-r", "-nostdlib", "-Wl,--force-group-allocation", *wanted, *kernels, *archives, "-o", name
    )
    objcopy = shop.run(*shop.compiler, "-print-prog-name=objcopy").strip()
    shop.run(objcopy, *[f"--redefine-sym={old}={new}" for old, new in templates.items()], name)
    shop.run(objcopy, "--wildcard", f"--keep-global-symbol={name}_*", name, f"{name}.o")
    return f"{name}.o"
