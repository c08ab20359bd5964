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


def operand(matrix, element_type=None):
    """`matrix` has k as its last dimension."""
    k_in_rows = matrix.stride(1) != 1
    stored = matrix.T if k_in_rows else matrix
    return Operand(
        data=matrix.data_ptr(),
        type=element_type or structs.ELEMENT_TYPES[matrix.dtype],
        k_in_rows=k_in_rows,
        image_stride=stored.stride(0),
        segment=stored.shape[1],
    )


def run_gemm(microkernel, a, b, transposed, split_k, b_type=None):
    """`a @ b.T` from the template itself, on one thread and without an epilogue."""
    (m, k), n = a.shape, len(b)
    problem = Gemm(m=m, n=n, k=k, split_k=split_k, a=operand(a), b=operand(b, b_type), output=Output(split_rows=m))
    problem = gemm.with_microkernel(isa.host(), gemm.oriented(problem, transposed), microkernel)
    result = torch.full((split_k, m, n), 77, dtype=DTYPES[microkernel.accumulator_type])
    workspace = torch.empty(structs.WORKSPACE_FLOATS)
    start = [*[0] * structs.QUEUES, workspace.data_ptr()]
    no_callback = structs.flattened(structs.Callback())
    no_streams = structs.flattened(structs.Stream()) * 2
    words = [*start, *structs.flattened(problem), n, result.data_ptr(), 1, *no_streams, *no_callback, *no_callback]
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
def test_the_emulation_has_the_rows_of_wide_vectors(wide_host):
    real = microkernels.table(isa.HOSTS["AVX512"])
    assert [(row.name, row.mr, row.nr, row.kr) for row in real[:2]] == [("float32", 6, 64, 1), ("bf16 dot", 6, 64, 2)]
    assert microkernels.table(wide_host) == real


@pytest.mark.parametrize("rounded", [False, True])
def test_bfloat16_is_paired_in_every_layout(each_host, rounded):
    """With k along rows or columns, odd or even, and NaN all around. `rounded` gives B as float32."""
    row = microkernels.for_floats(isa.host(), torch.bfloat16)

    def matrix(rows, k, k_in_rows, margin, dtype):
        room = torch.full((k + 1, rows + margin) if k_in_rows else (rows + 1, k + margin), torch.nan, dtype=dtype)
        return (room.T if k_in_rows else room)[:rows, :k].copy_(torch.randint(-9, 9, (rows, k)) * 1.0009)

    sizes = [(2, 3, 1), (7, 67, 2), (50, 19, 33), (13, 70, 1601), (55, 21, 1536)]
    for (m, n, k), a_in_rows, b_in_rows, transposed in itertools.product(sizes, *[(False, True)] * 3):
        a = matrix(m, k, a_in_rows, 2, torch.bfloat16)
        b = matrix(n, k, b_in_rows, 1 + transposed, torch.float32 if rounded else torch.bfloat16)
        got = run_gemm(
            row, a, b, transposed, split_k=3 if k % 2 else 1, b_type=ElementType.ROUNDED if rounded else None
        )
        assert torch.equal(got, a.float() @ b.bfloat16().float().T), (m, n, k, a_in_rows, b_in_rows, transposed)


@pytest.mark.parametrize(
    ("features", "steps"),
    [(["avx512_bf16"], {"Gemm in bf16 dot"}), ([], {"Gemm in float32"}), (["avx512_bf16", "amx_tile"], {"ATen"})],
)
def test_the_row_for_bfloat16_needs_its_feature_and_no_amx(avx512, lowered, features, steps):
    avx512(*features)
    x, weight = (torch.randint(-1, 2, (rows, 91)).bfloat16()[:, :89] for rows in (50, 70))
    check(torch.nn.functional.linear, x, weight)
    assert lowered == steps


def test_the_choice_of_the_library_ignores_names(avx512):
    avx512("avx512_bf16", "amx_tile")
    assert is_library_faster(isa.host(), torch.bfloat16, dict.fromkeys(["gemv", "depthwise"], TemplateChoice(list)))
    assert not is_library_faster(isa.host(), torch.bfloat16, {"": TemplateChoice(list, is_memory_bound=True)})
