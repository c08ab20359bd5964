"""What reaches the driver: a kernel's arguments, the variants of its machine code, and where that is stored."""

import contextlib
import ctypes
import json
import os
import re
import sys
import threading
from typing import NamedTuple

import pytest
import torch
from gpu.stories import IS_MOCK, assert_value
from helpers import assert_compiled, run_python

import pycompile
from pycompile.runtime.cache import store
from pycompile.runtime.extension import _C
from pycompile.runtime.gpu import cubins, cuda, launchers, triton_kernels

pytestmark = pytest.mark.usefixtures("cuda_only")
on_the_mock = pytest.mark.skipif(not IS_MOCK, reason="only the mock reports launches")

OBSERVER = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.POINTER(ctypes.c_void_p))


class Launch(NamedTuple):
    cubin: bytes
    programs: int
    words: list


@contextlib.contextmanager
def observed(word_count=0):
    """The launches that the mock's driver is given, each with its first arguments."""
    launches = []

    @OBSERVER
    def observe(image, length, programs, arguments):
        words = [ctypes.c_int64.from_address(arguments[at]).value for at in range(word_count)]
        launches.append(Launch(ctypes.string_at(image, length), programs, words))

    observer = ctypes.c_void_p.in_dll(ctypes.CDLL(os.environ["MOCK_CUDA"]), "mock_on_launch")
    observer.value = ctypes.cast(observe, ctypes.c_void_p).value
    try:
        yield launches
    finally:
        observer.value = None


def compiled_code(kernel):
    function = triton_kernels.function_of(kernel)
    architecture = cuda.architecture(kernel.device)
    return triton_kernels.compile_kernel(kernel, function, kernel.choices[0], kernel.likely, architecture)


@on_the_mock
def test_a_kernel_gets_addresses_sizes_and_null_scratch(device):
    compiled = pycompile.compile(lambda x: x * 2, dynamic=True)
    compiled(torch.empty(4096, device=device))
    [kernel] = launchers._launchers
    declared = re.search(r"\.entry \w+\((.*?)\)", compiled_code(kernel).asm["ptx"], re.DOTALL)[1].split(",")
    assert all(re.search(r"\.param \.[bu]64", parameter) for parameter in declared)
    assert 3 <= len(declared) <= 7 and len(declared) - 3 + triton_kernels.MAX_ARGUMENTS <= 512
    for length in (4096, 1_000_003):
        x = torch.empty(length, device=device)
        with observed(len(declared)) as launches:
            y = compiled(x)
        [(_, programs, words)] = launches
        assert words == [x.data_ptr(), y.data_ptr(), length] + [0] * (len(declared) - 3)
        assert programs == -(-length // kernel.choices[0].height)
    assert_compiled()


def test_a_launch_runs_no_python(device):
    compiled, x = pycompile.compile(lambda x: (x - x.mean(0)).softmax(1)), torch.randn(300, 70, device=device)
    compiled(x)
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        compiled(x)
    finally:
        sys.setprofile(None)
    assert __file__ in files and not [file for file in files if "runtime/gpu" in file or "triton" in file]
    assert_compiled()


def test_changing_sizes_and_floats_need_two_variants_and_both_are_counted(device):
    def function(x, scale):
        return (x * scale).softmax(-1)

    compiled, counts = pycompile.compile(function, dynamic=True), []
    compiled(torch.randn(3, 112, device=device), 4.0)  # a float is a constant until it has changed
    for shape, scale in (((3, 112), 0.5), ((16, 100), 0.3), ((7, 4096), 2.0), ((16, 101), 0.7), ((5, 9999), 0.25)):
        x = torch.randn(shape, device=device)
        assert_value(torch.allclose(compiled(x, scale), function(x, scale), atol=1e-6))
        counts.append((pycompile.stats().kernels, sum(name.startswith("cubins/") for name in store.in_use)))
    assert counts == [(2, 2)] * 3 + [(3, 3)] * 2
    assert_compiled(graphs=2)


@on_the_mock
def test_an_unaligned_address_or_a_large_index_gets_other_code(device):
    compiled, whole = (
        pycompile.compile(lambda x: x + 1, dynamic=True),
        torch.empty(2**31 + 16, dtype=torch.uint8, device=device),
    )
    with observed() as launches:
        for x in (whole[:4096], whole[16:8208], whole[1:4097], whole[:4099], whole[:]):
            compiled(x)
    aligned, also_aligned, unaligned, ragged, wide = (launch.cubin for launch in launches)
    assert aligned == also_aligned and unaligned == ragged and len({aligned, unaligned, wide}) == 3
    assert pycompile.stats().kernels == 3
    assert_compiled(graphs=None)


def test_a_new_thread_launches_on_any_device_and_keeps_its_own(device):
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    compiled, x, seen = pycompile.compile(lambda x: x.mul_(2)), torch.ones(1000, device=last), []
    compiled(x)

    def work():
        compiled(x)  # which allocates nothing, so torch gives this thread no context
        seen.append(torch.cuda.current_device())

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert seen == [0] and torch.cuda.current_device() == 0
    assert_value((x == 4).all())
    assert_compiled()


def test_a_launch_leaves_a_new_thread_the_context_that_cublas_expects(device):
    compiled, x, context = pycompile.compile(lambda x: x.mul_(2)), torch.ones(1000, device="cuda:0"), ctypes.c_void_p()
    compiled(x)

    def work():
        compiled(x)
        ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert context.value
    assert_value((x == 4).all())
    assert_compiled()


def test_a_function_can_have_more_than_48_kb_of_shared_memory(device):
    x = torch.ones(256, device=device)
    y = pycompile.compile(lambda x: x * 2)(x).zero_()
    [(kernel, launcher)] = launchers._launchers.items()
    [cubin] = cubins.fetch(launcher.likely_builds())
    function = _C.CudaFunction(x.device.index, *cubin._replace(shared_bytes=60_000))
    function.launch(kernel.example[0], [x.data_ptr(), y.data_ptr()])
    assert_value((y == 2).all())
    with pytest.raises(RuntimeError, match=r"CUDA error.*shared memory"):
        _C.CudaFunction(x.device.index, *cubin._replace(shared_bytes=2**20))


TRAINING = """
import json, sys, torch, pycompile
torch.autograd.set_multithreading_enabled(False)  # torch's thread aborts if the process exits right after a backward
if sys.argv[1] == "load":
    pycompile.load_cache(sys.argv[2])
compiled = pycompile.compile(lambda x: (x * x).softmax(1), dynamic=True)
for columns in (64, 77):
    compiled(torch.ones(8, columns, device="cuda", requires_grad=True)).sum().backward()
if sys.argv[1] == "save":
    pycompile.save_cache(sys.argv[2])
stats = pycompile.stats()
print(json.dumps([stats.traces, stats.graphs, stats.kernels, stats.eager_frames, "triton" in sys.modules]))
"""


def test_a_warm_start_and_a_bundle_need_no_triton(tmp_path):
    (tmp_path / "program.py").write_text(TRAINING)

    def run(action, cache, **environment):
        arguments = tmp_path / "program.py", action, tmp_path / "bundle"
        return json.loads(run_python(*arguments, PYCOMPILE_CACHE_DIR=tmp_path / cache, **environment))

    assert run("save", "first") == [1, 1, 4, 0, True]
    assert run("start", "first") == run("load", "second") == [0, 1, 4, 0, False]
    if IS_MOCK:
        other = "80" if torch.cuda.get_device_capability() != (8, 0) else "90"
        assert run("load", "first", MOCK_CUDA_CAPABILITY=other) == [1, 1, 4, 0, True]


def test_running_out_of_memory_in_a_backward_raises_torchs_error(device):
    x = torch.ones(1, device=device).expand(2**40).requires_grad_()
    total = pycompile.compile(lambda x: (x[:8] * 2).sum())(x)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        total.backward()
    assert_compiled()


def test_an_empty_intermediate_stays_on_its_device(device):
    x = torch.randn(5, 4, device=device)
    distances = pycompile.compile(lambda x: torch.cdist(x[:0] * 2, x), fullgraph=True)(x)
    assert (distances.shape, distances.device) == ((0, 5), x.device)
    assert_compiled(fallbacks=1)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_kernels_that_start_early_see_all_that_came_before(mode, device):
    """Each kernel reads what other programs of the last one wrote, and overwrites what that one read."""

    def chain(x):
        for step in range(12):
            x = (x.flip(0) + x.amax(0)) % 1009
            x = x.cumsum(1) if step % 4 == 3 else x - x.amin(1, keepdim=True).flip(0)
        return x

    compiled = pycompile.compile(chain, mode=mode)
    for _ in range(5):
        x = torch.randint(1009, (4096, 256), device=device)
        assert_value(torch.equal(compiled(x), chain(x)))
    assert_compiled(fallbacks=None)
