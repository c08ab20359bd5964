"""Runs a command on a mock of CUDA, where the real CUDA builds of torch and Triton see two H100s.

The mock stands in for the driver, the runtime, cuBLAS, cuDNN and cuSOLVER. Kernels do nothing, so it shows
errors, waits, memory and CUDA graphs, but no values. The command finds MOCK_CUDA set to the library's path.
"""

import argparse
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCES = sorted(Path(__file__).parent.glob("*.cpp"))
IMPORTED = re.compile(r"^(?:__cuda|cuda[A-Z]|cublas|cudnn|cusolver)\w*", re.MULTILINE)
# A library that holds its own copy of the runtime looks these two up first, and without them sees no driver.
DECLARED = re.compile(r"CUresult\s+(cu(?!GetProcAddress|GetExportTable)\w+)\s*\(")


def package_folder(name):
    return Path(importlib.util.find_spec(name).origin).parent


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def build(folder):
    """The mock's library. What torch or Triton may call, and the sources do not define, succeeds and does nothing."""
    torch = package_folder("torch")
    headers = [*torch.parent.glob("nvidia/cu*/include"), package_folder("triton") / "backends/nvidia/include"]
    includes = [f"-isystem{path}" for path in headers]
    imports = output_of("nm", "--dynamic", "--undefined-only", "--portability", *torch.glob("lib/*.so"))
    if "cudaMalloc" not in imports:
        sys.exit(f"The mock needs a CUDA build of torch, and {torch} is not one")
    driver = output_of("gcc", "-E", "-xc", *includes, "-include", "cuda.h", os.devnull)
    names = sorted({*IMPORTED.findall(imports), *DECLARED.findall(driver)})
    defaults = folder / "defaults.cpp"
    defaults.write_text("".join(f'extern "C" [[gnu::weak]] int {name}() {{ return 0; }}\n' for name in names))
    library = folder / "libcuda.so.1"
    flags = ["-std=c++20", "-Wall", "-fPIC", "-shared", f"-Wl,-soname,{library.name}", *includes]
    output_of("g++", *flags, *SOURCES, defaults, "-o", library)
    (folder / "libcuda.so").symlink_to(library.name)
    return library


def main():
    parser = argparse.ArgumentParser(prog="python tests/mock_cuda", description=__doc__)
    parser.add_argument("--capability", type=int, default=90, help="the GPUs' compute capability; default: 90")
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        library = str(build(folder))
        environment = {
            **os.environ,
            "LD_PRELOAD": library,
            "MOCK_CUDA": library,
            "MOCK_CUDA_CAPABILITY": str(arguments.capability),
            "TRITON_LIBCUDA_PATH": name,
            "CUDA_CACHE_DISABLE": "1",  # NVRTC, which is real, reaches its cache through the driver's private functions
            # What was chosen by the mock's clock must not reach a real GPU.
            "PYCOMPILE_CACHE_DIR": str(folder / "pycompile"),
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        }
        return subprocess.call([arguments.program, *arguments.arguments], env=environment)


sys.exit(main())
