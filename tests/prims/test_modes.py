"""Decompositions under eager's random stream and deterministic algorithms."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, check, check_story

import pycompile

DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "normal_": lambda x: x.normal_(2, 3),
    "uniform_": lambda x: x.uniform_(),
    "bernoulli_": lambda x: x.bernoulli_(x.sigmoid()),
    "random_": lambda x: x.random_(3, 90),
    "exponential_": lambda x: x.exponential_(),
    "bernoulli": lambda x: torch.bernoulli(x, 0.5),
    "randn_like": torch.randn_like,
}
VIEWS = {
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT,
    "gaps": lambda x: x[..., ::2],
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("view", VIEWS)
def test_eager_random_follows_the_layout(view, dynamic):
    def draws(x):
        return [draw(VIEWS[view](x + 1)) * 2 for draw in DRAWS.values()]

    def story(compile):
        compiled = compile(draws)
        return [compiled(torch.ones(shape)) for shape in ((2, 3, 4, 6), (5, 7, 9, 30))[: 1 + dynamic]]

    check_story(story, fallbacks=None, eager_random=True, dynamic=dynamic)


def test_dropout_of_a_strided_tensor_is_generated_code():
    kept = pycompile.compile(lambda x: F.dropout(x.mT, 0.25))(torch.ones(100, 200)) != 0
    assert_compiled(fallbacks=0)
    assert abs(float(kept.float().mean()) - 0.75) < 0.02


@pytest.mark.parametrize("dtypes", [(torch.float16, torch.float32), (torch.float32, torch.float64)])
def test_a_normal_draw_has_the_dtype_of_its_mean(dtypes):
    mean, spread = (torch.ones(24, dtype=dtype) for dtype in dtypes)
    check_story(lambda compile: compile(torch.normal)(mean, spread), fallbacks=1, eager_random=True)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16, torch.bool])
def test_empty_is_filled_under_deterministic_algorithms(dtype, deterministic):
    def blanks(x):
        strided = torch.empty_strided((2, 3), (1, 2), dtype=dtype), x.new_empty_strided((2, 3), (1, 2))
        return torch.empty_like(x), x.new_empty(3), torch.empty(2, dtype=dtype), *strided

    check(blanks, torch.ones(4, dtype=dtype))


def test_an_operator_without_a_deterministic_kernel_is_refused_though_it_was_compiled_before(request):
    arguments = torch.zeros(4), torch.tensor([1, 2]), torch.ones(2)
    check(lambda *args: torch.put(*args) + 1, *arguments)
    request.getfixturevalue("deterministic")
    with pytest.raises(RuntimeError, match="deterministic"):
        pycompile.compile(lambda *args: torch.put(*args) + 2)(*arguments)
