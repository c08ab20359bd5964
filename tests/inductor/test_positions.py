"""Integer arithmetic on positions is folded into indices only where it cannot wrap."""

import pytest
import torch
from helpers import assert_compiled, assert_same

import pycompile

LARGEST = 2**63 - 1
MULTIPLIER = 6364136223846793005
ON_POSITIONS = {
    "hash": lambda i, n: (i * MULTIPLIER % 1000, i * MULTIPLIER % n, i * MULTIPLIER // 7),
    "hash as an index": lambda i, n: (i * 3)[i * 0x5851F42D4C957F2D % n],
    "wraps only when long": lambda i, n: (i * 2**53 % 1001, i * 2**53 >= 0, (i * 2**53).clamp(min=0)),
    "near the ends": lambda i, n: (i + (LARGEST - 3) > 0, (-i - LARGEST).clamp(max=0), (i + (LARGEST - 3)).fmod(10)),
    "large divisors": lambda i, n: (i // 2**40 // 2**40, (i - 1) % LARGEST, (i * 2**31).fmod(LARGEST).fmod(2**62)),
    "powers": lambda i, n: (i * i * i * i * i * i * i % 11, i * n * n * n * n * n * n // 3),
    "large coefficients": lambda i, n: i * 2**40 * 2**40 + i,
    "least integer by minus one": lambda i, n: (i - LARGEST - 1) % -1,
    "int32": lambda i, n: ((i.int() * 1664525 + 1013904223) % 97, i.int() * 2**21 >= 0, (i * 2**21).int().long() // 3),
    "narrow": lambda i, n: ((i.short() * 77) % 13, (i.to(torch.uint8) - 3).long(), i.to(torch.int8) >= 0),
    "as floats": lambda i, n: ((i * 2**53).double(), (i.int() * 2**21).double()),
    "wide index into a small tensor": lambda i, n: (i + 1)[(i * 2_000_003_011).fmod(n)],
}


@pytest.mark.parametrize("name", ON_POSITIONS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_positions_wrap_as_in_eager(name, dynamic):
    def function(x):
        return ON_POSITIONS[name](torch.arange(len(x)), len(x))

    compiled, lengths = pycompile.compile(function, dynamic=dynamic), (5, 7, 3001) if dynamic else (3001,)
    for length in lengths:
        assert_same(compiled(torch.zeros(length)), function(torch.zeros(length)))
    assert_compiled()


def test_a_changing_offset_wraps():
    def function(x, offset):
        positions = torch.arange(len(x)) + offset
        return positions >= 0, positions.fmod(10), positions.clamp(min=0)

    compiled = pycompile.compile(function, dynamic=True)
    for offset in (2, 2**31 - 1, 2**31, 2**62, LARGEST - 2, -7, -LARGEST):
        assert_same(compiled(torch.zeros(6), offset), function(torch.zeros(6), offset))
    assert_compiled(graphs=None)
