"""Runs an exported model through its C interface. Nothing here imports torch."""

from __future__ import annotations

import ctypes
import hashlib
import json
import os
import platform
import weakref
from pathlib import Path

import numpy
from numpy.typing import ArrayLike

from pycompile.runtime.cpu.cores import usable_cores
from pycompile.runtime.cpu.libraries import open_image

FORMAT = 1  # of the manifest and the C interface. All else is private to each library.
MANIFEST = "manifest.json"
# As in `csrc/export/model.h`.
MAX_RANK = 16
DTYPES = {
    name: code
    for code, name in enumerate("float32 float64 float16 bfloat16 int8 int16 int32 int64 uint8 bool".split(), 1)
}

_free = ctypes.CDLL(None).free


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("sizes", ctypes.c_int64 * MAX_RANK),
    )


class _Output:
    """Memory that the library has handed over. An array that is made of it keeps it alive."""

    def __init__(self, tensor: _Tensor, dtype: numpy.dtype) -> None:
        shape = tuple(tensor.sizes[: tensor.rank])
        self.__array_interface__ = {"version": 3, "shape": shape, "typestr": dtype.str, "data": (tensor.data, False)}
        weakref.finalize(self, _free, ctypes.c_void_p(tensor.data)).atexit = False


def library_name(machine: str) -> str:
    return f"libmodel-{machine}.so"


def load_exported(path: str | os.PathLike[str]) -> ExportedModel:
    """Opens a folder that `export` wrote. The result takes NumPy arrays and gives a list of them."""
    return ExportedModel(Path(path))


class ExportedModel:
    def __init__(self, folder: Path) -> None:
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest["format"] != FORMAT:
                raise RuntimeError(
                    f"{folder} has format {manifest['format']}, and this pycompile reads format {FORMAT}"
                )
            self._inputs = [(x["name"], x["dtype"]) for x in manifest["inputs"]]
            self._output_count = len(manifest["outputs"])
            checksum = dict(manifest["library_sha256"]).get(platform.machine())
            if not checksum:
                raise RuntimeError(f"{folder} is for {', '.join(manifest['targets'])}, and not {platform.machine()}")
        except (ValueError, LookupError, TypeError) as error:
            raise RuntimeError(f"{folder / MANIFEST} is damaged: {error!r}") from None
        self._library = _open_library(folder / library_name(platform.machine()), checksum)
        self._model = self._library.pycompile_create(os.fsencode(folder), _thread_count())
        if not self._model:
            raise self._error()
        weakref.finalize(self, self._library.pycompile_destroy, self._model).atexit = False

    def __call__(self, *inputs: ArrayLike) -> list[numpy.ndarray]:
        if len(inputs) != len(self._inputs):
            names = ", ".join(name for name, _ in self._inputs)
            raise TypeError(f"the model has {len(self._inputs)} inputs ({names}), not {len(inputs)}")
        passed = [_as_input(x, name, dtype) for x, (name, dtype) in zip(inputs, self._inputs, strict=True)]
        described = [_Tensor(x.ctypes.data, code, x.ndim, x.shape[:MAX_RANK]) for x, code in passed]
        tensors = (_Tensor * len(passed))(*described)
        outputs = (_Tensor * self._output_count)()
        if self._library.pycompile_run(self._model, tensors, len(tensors), outputs, len(outputs)):
            raise self._error()
        return [_as_output(tensor) for tensor in outputs]

    def __reduce__(self) -> str:
        raise TypeError("an exported model cannot be pickled or copied: call load_exported again")

    def _error(self) -> RuntimeError:
        return RuntimeError(self._library.pycompile_last_error().decode(errors="replace"))


def _open_library(path: Path, checksum: str) -> ctypes.CDLL:
    image = path.read_bytes()
    if hashlib.sha256(image).hexdigest() != checksum:
        raise RuntimeError(f"{path} is damaged or truncated, or belongs to another export: its checksum differs")
    library = open_image(checksum, image)
    pointer, number = ctypes.c_void_p, ctypes.c_int
    library.pycompile_create.argtypes, library.pycompile_create.restype = [ctypes.c_char_p, number], pointer
    library.pycompile_run.argtypes = [pointer, pointer, number, pointer, number]
    library.pycompile_last_error.restype = ctypes.c_char_p
    library.pycompile_destroy.argtypes, library.pycompile_destroy.restype = [pointer], None
    return library


def _thread_count() -> int:
    setting = os.environ.get("OMP_NUM_THREADS", "")
    return int(setting) if setting.isdecimal() else usable_cores()


def _as_input(value: ArrayLike, name: str, wanted: str) -> tuple[numpy.ndarray, int]:
    """A contiguous array, and its dtype's code. NumPy lacks bfloat16, so float32 is rounded to that."""
    array = numpy.require(value, requirements=["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"])
    stand_in = "float32" if wanted == "bfloat16" else wanted
    if array.dtype != stand_in:
        raise RuntimeError(f"the input {name} must have dtype {stand_in}, not {array.dtype}")
    if wanted == "bfloat16":
        bits = numpy.where(numpy.isnan(array), numpy.float32("nan"), array).view(numpy.uint32)
        array = numpy.array((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, numpy.uint16)
    return array, DTYPES[wanted]


def _as_output(tensor: _Tensor) -> numpy.ndarray:
    name = list(DTYPES)[tensor.dtype - 1]
    if name != "bfloat16":
        return numpy.asarray(_Output(tensor, numpy.dtype(name)))
    bits = numpy.asarray(_Output(tensor, numpy.dtype("uint16"))).astype(numpy.uint32)
    bits <<= 16
    return bits.view(numpy.float32)
