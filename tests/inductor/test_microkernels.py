"""The table of micro-kernels: what it exports, that every row runs in the GEMM driver, and how a row is chosen."""

import ctypes
import itertools

import pytest
import torch
from helpers import check

from pycompile.inductor.cpp.templates import gemm, microkernels, structs
from pycompile.inductor.cpp.templates.choices import TemplateChoice, is_library_faster
from pycompile.inductor.cpp.templates.structs import ElementType, Gemm, Operand, Output
from pycompile.runtime.cpu import isa

DTYPES = {element_type: dtype for dtype, element_type in structs.ELEMENT_TYPES.items()}


@pytest.fixture
def emulated(wide_host, monkeypatch):
    """Makes the emulation of AVX-512 the host, with the given features."""

    def use(*features):
        monkeypatch.setattr(isa, "PORTABLE", wide_host._replace(features=features))
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")

    return use


def operand(matrix):
    element_type = structs.ELEMENT_TYPES[matrix.dtype]
    return Operand(data=matrix.data_ptr(), type=element_type, image_stride=matrix.stride(0), segment=matrix.shape[1])


def run_gemm(microkernel, a, b, transposed, split_k):
    """`a @ b.T` from the template itself, on one thread and without an epilogue."""
    (m, k), n = a.shape, len(b)
    problem = Gemm(m=m, n=n, k=k, split_k=split_k, a=operand(a), b=operand(b), output=Output(split_rows=m))
    problem = gemm.with_microkernel(isa.host(), gemm.oriented(problem, transposed), microkernel)
    assert microkernels.table(isa.host())[problem.microkernel] == microkernel
    result = torch.full((split_k, m, n), 77, dtype=DTYPES[microkernel.accumulator_type])
    workspace = torch.empty(structs.WORKSPACE_FLOATS)
    start = [*[0] * structs.QUEUES, workspace.data_ptr()]
    no_callback = structs.flattened(structs.Callback())
    words = [*start, *structs.flattened(problem), n, result.data_ptr(), 1, *no_callback, *no_callback]
    library = ctypes.CDLL(str(isa.host().templates))
    library.gemm((ctypes.c_int64 * len(words))(*words), ctypes.c_int64(0), ctypes.c_int64(1))
    return result.sum(0)


def test_every_row_multiplies_whole_numbers_exactly(each_host):
    """At every size of a partial tile, and over several blocks of each dimension. Integers are tested apart."""
    rows = [row for row in microkernels.table(isa.host()) if row.accumulator_type == ElementType.FLOAT32]
    rows = [row for row in rows if row.cpu_feature in ("", *isa.host().features)]
    assert microkernels.float32(isa.host()) in rows
    for row in rows:
        edges = itertools.product(range(1, row.mr + 1), range(3, row.nr + 4, microkernels.lanes(isa.host())), [7])
        for (m, n, words), transposed in itertools.product([*edges, (101, 700, 801)], (False, True)):
            a = torch.randint(-100, 100, (m, (words + 1) * row.kr)).to(DTYPES[row.a_type])[:, row.kr :]
            b = torch.randint(-100, 100, (n, words * row.kr)).to(DTYPES[row.b_type])
            got = run_gemm(row, a, b, transposed, split_k=2 if words > 100 and transposed else 1)
            assert torch.equal(got.double(), a.double() @ b.double().T), (row.name, m, n, transposed)


@pytest.mark.skipif(isa.host() is isa.PORTABLE, reason="needs the libraries for x86")
def test_the_emulation_has_the_rows_of_avx512(emulated, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    real = microkernels.table(isa.host())
    emulated()
    assert [(row.name, row.mr, row.nr, row.kr) for row in real[:2]] == [("float32", 6, 64, 1), ("bf16 dot", 6, 64, 2)]
    assert microkernels.table(isa.host()) == real


@pytest.mark.parametrize(
    ("features", "k", "stride", "name"),
    [
        (["avx512_bf16"], 90, 92, "bf16 dot"),
        ([], 90, 92, "float32"),
        (["avx512_bf16"], 90, 91, "float32"),
        (["avx512_bf16"], 89, 92, None),
        (["avx512_bf16", "amx_tile"], 90, 92, None),
    ],
)
def test_the_row_for_bfloat16(emulated, monkeypatch, features, k, stride, name):
    """It needs its CPU feature and whole words. No name means that ATen is called."""
    used = []

    def template(host, function, problems, *args, make=gemm.template, **kwargs):
        used.extend(microkernels.table(isa.host())[problem.microkernel].name for problem in problems)
        return make(host, function, problems, *args, **kwargs)

    emulated(*features)
    monkeypatch.setattr(gemm, "template", template)
    x, weight = (torch.randint(-1, 2, (rows, stride)).bfloat16()[:, :k] for rows in (50, 70))
    check(torch.nn.functional.linear, x, weight)
    assert used == ([name] if name else [])


def test_the_choice_of_the_library_ignores_names(emulated):
    emulated("avx512_bf16")
    bf16_dot = microkernels.find(isa.host(), ElementType.BFLOAT16, ElementType.BFLOAT16, ElementType.FLOAT32)
    widening = TemplateChoice(list, microkernels.float32(isa.host()))
    assert is_library_faster(
        isa.host(), torch.bfloat16, dict.fromkeys(["gemv", "depthwise", "gemm in bf16 dot"], widening)
    )
    assert not is_library_faster(isa.host(), torch.bfloat16, {"": TemplateChoice(list, bf16_dot)})
    assert not is_library_faster(isa.host(), torch.bfloat16, {"": TemplateChoice(list, is_memory_bound=True)})
