"""Compiles listed Triton kernels to machine code, which needs no GPU: `python tests/cubins.py FILE ARCHITECTURE...`

`pytest --list-kernels FILE` writes the list. This prints a line of JSON for each kernel and architecture.
"""

import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton

from pycompile.runtime.gpu.triton_kernels import Blocks, TritonKernel, Variant, compile_kernel, function_of


def kernel_from(line):
    source, dtypes, multiples, blocks, likely = json.loads(line)
    dtypes = tuple(getattr(torch, name) for name in dtypes)
    return TritonKernel(source, dtypes, multiples, (Blocks(*blocks),), torch.device("cuda", 0), Variant(*likely), ())


def report(job):
    line, architecture, inspects = job
    kernel = kernel_from(line)
    try:
        code = compile_kernel(kernel, function_of(kernel), kernel.choices[0], kernel.likely, architecture).asm
    except Exception as error:
        return {"failure": f"sm_{architecture}: {error}\n{error.__cause__}"}
    found = {
        "first access": re.search(r"griddepcontrol\.wait|\w+\.global|cp\.async|$", code["ptx"])[0],
        "loads vectors": bool(re.search(r"ld\.global\S*\.v(4\.b32|2\.b64)|cp\.async\.cg", code["ptx"])),  # of 16 bytes
        "asserts": "__assertfail" in code["ptx"],
        "tensor cores": "mma" in code["ptx"],
        "bytes": len(code["cubin"]),
    }
    if inspects:
        with tempfile.NamedTemporaryFile() as file:
            file.write(code["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        found["spilled"] = int(re.search(r"STACK:(\d+)", usage)[1])
    return found


if __name__ == "__main__":
    with open(sys.argv[1], encoding="utf-8") as listing:
        lines = list(dict.fromkeys(listing))
    jobs = [(line, int(architecture), len(lines) < 100) for line in lines for architecture in sys.argv[2:]]
    with multiprocessing.get_context("fork").Pool() as pool:
        reports = pool.map(report, jobs, chunksize=len(sys.argv[2:]))
    failures = [entry["failure"] for entry in reports if "failure" in entry]
    print(*map(json.dumps, reports), sep="\n")
    print(
        *failures[:5], f"{len(lines)} kernels, {len(jobs)} cubins, {len(failures)} failures", sep="\n", file=sys.stderr
    )
    sys.exit(bool(failures) or not jobs)
