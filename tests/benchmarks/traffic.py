"""Prints the bytes that the Triton kernels of a training step read and write, for pycompile and for torch.compile.

It runs on the mock of CUDA, whose driver reports each launch with its cubin and arguments. The Triton IR beside that
cubin in Triton's cache says which pointers are read and which are written, and torch's allocator says how large the
memory behind them is. A kernel is charged once for each allocation that it reads and once for each that it writes: with
all of it, or with the elements that its loads or stores cover if they are fewer. Library calls are not counted.
"""

import argparse
import collections
import ctypes
import functools
import importlib
import linecache
import math
import os
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from torch import nn

MEGABYTE = 2**20
OBSERVER = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.POINTER(ctypes.c_void_p))
DIRECTIONS = {"load": ["read"], "store": ["written"], "atomic_rmw": ["read", "written"]}
VALUE = r"%[\w.$-]+(?:#\d+)?"  # in Triton's IR


class Access(NamedTuple):
    parameter: int
    direction: str
    element_type: str
    bytes_per_program: float  # infinite if the kernel has a loop


class Operand(NamedTuple):
    direction: str
    element_type: str
    bytes: int


class Launch(NamedTuple):
    source_file: str
    operands: list[Operand]

    def bytes(self, direction):
        return sum(operand.bytes for operand in self.operands if operand.direction == direction)


def accesses_in(ir):
    """Follows each pointer from the kernel's parameters to its loads and stores."""
    signature, _, body = ir[ir.index("tt.func public") :].partition("\n")
    parameters = re.findall(rf"({VALUE}): (!tt\.ptr)?", signature)
    origins = {name: {position} for position, (name, is_pointer) in enumerate(parameters) if is_pointer}
    repeats = math.inf if "scf.for" in body or "scf.while" in body else 1
    branches = []  # the open `scf.if`s that give pointers, with their indentation
    for line in body.splitlines():
        if "!tt.ptr" not in line:
            continue
        indent = len(line) - len(line.lstrip())
        branches = [branch for branch in branches if branch[1] < indent]
        if " = scf.if " in line:
            branches.append((re.search(VALUE, line)[0], indent))
        if line.lstrip().startswith("scf.yield") and branches:
            for position, name in enumerate(re.findall(VALUE, line)):
                for result in (f"{branches[-1][0]}#{position}", branches[-1][0]):
                    origins[result] = origins.get(result, set()) | origins.get(name, set())
            continue
        results, _, operation = line.partition(" = ") if re.match(rf"\s*{VALUE}", line) else ("", "", line)
        sources = set().union(*[origins.get(name, ()) for name in re.findall(VALUE, operation)])
        directions = DIRECTIONS.get(operation.split()[0].removeprefix("tt."))
        if not directions:
            origins |= dict.fromkeys(re.findall(VALUE, results), sources)
            continue
        if not sources:
            raise ValueError(f"this pointer cannot be traced to a parameter: {line}")
        shape, element_type, bits = re.search(r"((?:\d+x)*)!tt\.ptr<([a-z]+(\d+))", line).groups()
        size = math.prod(map(int, shape.split("x")[:-1])) * math.ceil(int(bits) / 8) * repeats
        yield from (Access(source, direction, element_type, size) for source in sources for direction in directions)


@functools.cache
def describe(cubin):
    """The file that defines a kernel, and the kernel's accesses."""
    for path in Path(triton.knobs.cache.dir).glob("*/*.cubin"):
        if path.stat().st_size == len(cubin) and path.read_bytes() == cubin:
            ir = path.with_suffix(".ttir").read_text(encoding="utf-8")
            return re.search(r'loc\("(/[^"]+)"', ir)[1], list(accesses_in(ir))
    raise LookupError(f"a kernel was launched that is not in {triton.knobs.cache.dir}")


def allocations():
    """The range of addresses of each live tensor's storage."""
    blocks = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
    live = [block for block in blocks if block["state"] == "active_allocated"]
    return [range(block["address"], block["address"] + block["requested_size"]) for block in live]


def account(cubin, programs, arguments):
    source_file, accesses = describe(cubin)
    live, covered = allocations(), collections.Counter()
    for access in accesses:
        pointer = ctypes.c_size_t.from_address(arguments[access.parameter]).value
        [allocation] = [each for each in live if pointer in each]
        covered[allocation, access.direction, access.element_type] += programs * access.bytes_per_program
    return Launch(source_file, [Operand(*kind, min(len(whole), size)) for (whole, *kind), size in covered.items()])


def launches_of(step):
    """The Triton kernels that a function launches."""
    launches, errors = [], []

    @OBSERVER
    def observe(image, length, programs, arguments):
        try:
            launches.append(account(ctypes.string_at(image, length), programs, arguments))
        except Exception as error:  # which cannot pass through the driver
            errors.append(error)

    observer = ctypes.c_void_p.in_dll(ctypes.CDLL(os.environ["MOCK_CUDA"]), "mock_on_launch")
    observer.value = ctypes.cast(observe, ctypes.c_void_p).value
    try:
        step()
    finally:
        observer.value = None
    if errors:
        raise errors[0]
    return launches


def encoder():
    layer = nn.TransformerEncoderLayer(768, 12, 3072, 0.1, "gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), torch.empty(16, 256, 768)


def resnet18():
    import torchvision

    return torchvision.models.resnet18(), torch.empty(32, 3, 224, 224)


MODELS = {"encoder": encoder, "resnet18": resnet18}
COMPILERS = {"pycompile": "pycompile", "inductor": "torch"}


def measure(name, compiler):
    """The launches of a forward under bfloat16 autocast and of its backward, once tuning has ended."""
    with torch.device("cuda"):
        model, x = MODELS[name]()
    compiled = importlib.import_module(COMPILERS[compiler]).compile(model)

    def step():
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            output = compiled(x).float()
        output.square().mean().backward()

    step()
    step()
    return launches_of(step)


def listing(launch):
    def operands(direction):
        chosen = sorted((each for each in launch.operands if each.direction == direction), key=lambda each: -each.bytes)
        sizes = collections.Counter(f"{each.bytes / MEGABYTE:.3g} {each.element_type}" for each in chosen)
        return ", ".join(size if count == 1 else f"{count} x {size}" for size, count in sizes.items())

    total = (launch.bytes("read") + launch.bytes("written")) / MEGABYTE
    return f"{total:8.1f} MB  {Path(launch.source_file).stem[:15]}  {operands('read')} -> {operands('written')}"


def main():
    parser = argparse.ArgumentParser(
        prog="python tests/mock_cuda python tests/benchmarks/traffic.py", description=__doc__
    )
    parser.add_argument("--model", choices=MODELS, action="append", help="by default all")
    parser.add_argument("--compiler", choices=COMPILERS, action="append", help="by default both")
    parser.add_argument("--list", action="store_true", help="print each launch, with the megabytes of its operands")
    parser.add_argument("--source", action="store_true", help="print each launch, and each kernel's source once")
    arguments = parser.parse_args()
    if "MOCK_CUDA" not in os.environ:
        parser.error("it needs the mock of CUDA")
    warnings.filterwarnings("error", "pycompile")  # its warning that it falls back to eager
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    for name in arguments.model or MODELS:
        for compiler in arguments.compiler or COMPILERS:
            launches, shown = measure(name, compiler), set()
            for launch in launches if arguments.list or arguments.source else ():
                print(listing(launch))
                if arguments.source and launch.source_file not in shown:
                    shown.add(launch.source_file)
                    print(*linecache.getlines(launch.source_file), sep="")
            read, written = (sum(each.bytes(way) for each in launches) / MEGABYTE for way in ("read", "written"))
            totals = f"read {read:,.0f} MB and write {written:,.0f} MB, {read + written:,.0f} MB in all"
            print(f"{name}, {compiler}: {len(launches)} launches {totals}", flush=True)


if __name__ == "__main__":
    main()
