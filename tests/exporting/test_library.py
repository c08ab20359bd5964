"""An exported library, given bad arguments, damaged files, and several threads."""

import ctypes
import json
import platform
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest
import torch
from exports import dynamic
from helpers import run_python

import pycompile
from pycompile.runtime.exported import DTYPES, _Tensor, library_name

LIBRARY = library_name(platform.machine())
TABLE = torch.linspace(-1, 1, 500 * 300).view(500, 300)


def lookup(index):
    rows = TABLE[index]
    assert rows.sum() < 1e4
    return rows.softmax(0) * 2


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lookup")
    pycompile.export(lookup, (dynamic(torch.arange(5), 0),), folder)
    return folder


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "a copy, with ünusual 'name'")


def assert_right(model, index):
    numpy.testing.assert_allclose(model(index)[0], lookup(torch.from_numpy(index.copy())), rtol=1e-4)


BAD_INPUTS = {
    "must have dtype int64, not int32": numpy.zeros(3, "int32"),
    "must have rank 1, not 2": numpy.zeros((3, 1), "int64"),
    "must have rank 1, not 20": numpy.zeros((1,) * 20, "int64"),
    r"sizes index \[0\]: it needs that index.size\(0\) >= 2": numpy.zeros(0, "int64"),
    "an index is out of range": numpy.array([1, 2**40]),
    "the model's own check": numpy.full(100, 499),
}


@pytest.mark.parametrize("cause", BAD_INPUTS)
def test_a_bad_input_is_named_and_leaves_the_model_usable(original, cause):
    model = pycompile.load_exported(original)
    with pytest.raises(RuntimeError, match=cause):
        model(BAD_INPUTS[cause])
    assert_right(model, numpy.arange(20)[::-2])


def test_c_checks_what_python_would_have(original):
    library = ctypes.CDLL(str(original / LIBRARY))
    library.pycompile_create.restype, library.pycompile_last_error.restype = ctypes.c_void_p, ctypes.c_char_p
    model = ctypes.c_void_p(library.pycompile_create(bytes(original), 0))
    array, output = numpy.zeros(3, "int64"), ctypes.byref(_Tensor())

    def tensor(data=array.ctypes.data, dtype=DTYPES["int64"], rank=1, size=2):
        return ctypes.byref(_Tensor(data, dtype, rank, (size,)))

    calls = {
        "the model is null": (None, tensor(), 1, output, 1),
        "has 1 inputs, not -1": (model, tensor(), -1, output, 1),
        "has 1 outputs, not 2": (model, tensor(), 1, output, 2),
        "the array of inputs is null": (model, None, 1, output, 1),
        "not the unknown dtype 99": (model, tensor(dtype=99), 1, output, 1),
        "must have dtype int64, not bool": (model, tensor(dtype=DTYPES["bool"]), 1, output, 1),
        "not -5": (model, tensor(rank=-5), 1, output, 1),
        "null for its data": (model, tensor(data=None), 1, output, 1),
        "is not aligned": (model, tensor(data=array.ctypes.data + 1), 1, output, 1),
        "index.size(0) >= 2": (model, tensor(size=-3), 1, output, 1),
        "index.size(0) <= 2147483647": (model, tensor(size=2**62), 1, output, 1),
    }
    for cause, arguments in calls.items():
        assert library.pycompile_run(*arguments) and cause in library.pycompile_last_error().decode()
    for cause, arguments in {"null": (None, 1), "threads": (b".", -1), "No such file": (b"absent", 1)}.items():
        assert not library.pycompile_create(*arguments) and cause in library.pycompile_last_error().decode()
    library.pycompile_destroy(model), library.pycompile_destroy(None)


DAMAGE = {
    "cut": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "flipped at the start": lambda data: bytes([data[0] ^ 1]) + data[1:],
    "flipped at the end": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
}


@pytest.mark.parametrize("name", ["weights.safetensors", "manifest.json", LIBRARY])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named(copy, name, damage):
    (copy / name).write_bytes(DAMAGE[damage]((copy / name).read_bytes()))
    with pytest.raises(RuntimeError, match=f"{name} is (damaged|truncated)"):
        pycompile.load_exported(copy)


def test_the_same_weights_in_another_order_are_refused(export):
    tables = torch.tensor([0, 1, 2]), torch.tensor([2, 0, 1])
    first, second = (export(lambda index, table=table: table[index], torch.arange(3)) for table in tables)
    shutil.copy(second / "weights.safetensors", first)
    with pytest.raises(RuntimeError, match="belongs to another export"):
        pycompile.load_exported(first)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"format": 2, "inputs": None}, "has format 2"), ({"library_sha256": {}}, f"not {platform.machine()}")],
)
def test_a_folder_for_another_release_or_machine_is_refused(copy, change, cause):
    (copy / "manifest.json").write_text(json.dumps(json.loads((copy / "manifest.json").read_text()) | change))
    with pytest.raises(RuntimeError, match=cause):
        pycompile.load_exported(copy)


def test_threads_share_a_model_and_keep_their_own_errors(copy, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    model = pycompile.load_exported(copy)

    def call(number):
        assert_right(model, numpy.arange(number + 1) % 200)
        with pytest.raises(RuntimeError, match=f"not {2 + number % 9}$"):
            model(numpy.zeros((1,) * (2 + number % 9), "int64"))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(0, 600, 13)))


def test_a_forked_child_runs_and_destroys_the_model(original):
    program = """
        import os, sys, numpy, pycompile
        model, index = pycompile.load_exported(sys.argv[1]), numpy.arange(400)
        [before] = model(index)
        if not os.fork():
            is_right = numpy.allclose(model(index)[0], before)
            del model
            os._exit(7 if is_right else 1)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python("-c", program, original, OMP_NUM_THREADS=2) == "7\n"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored library is for AVX2")
def test_format_1_opens(tmp_path):
    """The folder was exported once, from `(x * torch.arange(3.0)).sum(1)` with a dynamic batch. Never make it anew."""
    shutil.unpack_archive(Path(__file__).with_name("format1.tar.xz"), tmp_path, filter="data")
    [result] = pycompile.load_exported(tmp_path)(numpy.arange(12, dtype="float32").reshape(4, 3))
    assert result.tolist() == [5, 14, 23, 32]
