"""What the library's attention is spared: masks that are known, repeated heads, and the math path."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from attention_masks import MASKS, attend_with, causal, found_patterns, mask_data
from gpu.stories import check, with_strides
from helpers import forget_stored_variants, outcome
from torch.nn.attention import SDPBackend, sdpa_kernel

import pycompile
from pycompile.driver import pipelines
from pycompile.inductor.attention.calls import calls_in

pytestmark = pytest.mark.usefixtures("cuda_only")
attend = F.scaled_dot_product_attention


@contextlib.contextmanager
def library_calls():
    """The calls of fused attention, forward and backward, in the graphs that are compiled meanwhile."""
    calls, real = [], pipelines._to_prims

    def recording(*args):
        calls.extend(calls_in(graph := real(*args)))
        return graph

    forget_stored_variants()
    with mock.patch.object(pipelines, "_to_prims", recording):
        yield calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["all", "padding", "one document", "documents", "padded"])
def test_masks_from_positions(name, dtype, device):
    pattern, mask_of = MASKS[name]

    def story(run):
        function, results = run.compile(attend_with(mask_of), dynamic=True), []
        for length in (77, 515):
            inputs = [run.leaf(2, 4, length, 64) for _ in range(3)]
            output = function(*inputs, *mask_data(length, device))
            results.append((with_strides(output), run.gradients([output], inputs)))
        return results

    forget_stored_variants()
    with found_patterns() as found:
        check(story, device, dtype)
    assert found == {pattern}


FLASH_FIRST = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@pytest.mark.parametrize(("inside", "kernel"), [(None, "flash"), (SDPBackend.EFFICIENT_ATTENTION, "efficient")])
def test_without_its_mask_a_call_may_take_a_faster_kernel(inside, kernel, device):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs flash attention")

    def layer(x):
        query, *others = map(heads_of, x.split([512, 128, 128], 2))
        mask = causal(torch.arange(x.shape[1], device=device))
        with sdpa_kernel(inside) if inside and x.dtype != torch.float64 else contextlib.nullcontext():
            return attend(query, *map(REPETITIONS["expanded"], others), mask)

    def story(run):
        function, results = run.compile(layer), []
        for length in (128, 77, 300):
            with sdpa_kernel(FLASH_FIRST):
                output = function(x := run.leaf(2, length, 768))
            results.append((with_strides(output), run.gradients([output], [x])))
        return results

    with library_calls() as calls:
        check(story, device, torch.bfloat16, graphs=None)
    assert {str(call.op).split("_")[4] for call in calls} == {kernel}


def heads_of(x):
    return x.unflatten(2, (-1, 64)).transpose(1, 2)


REPETITIONS = {
    "expanded": lambda x: x[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2),
    "interleaved": lambda x: x.repeat_interleave(4, 1),
    "tiled": lambda x: x.repeat(1, 4, 1, 1),  # which pairs the heads otherwise
}


@pytest.mark.parametrize(("name", "key_heads"), [("expanded", 2), ("interleaved", 2), ("tiled", 8)])
def test_repeated_heads(name, key_heads, device):
    def layer(x):
        query, key, value = map(heads_of, x.split([512, 128, 128], 2))
        return attend(query, *map(REPETITIONS[name], (key * 0.5, value)), is_causal=True)

    def story(run):
        function, results = run.compile(layer), []
        for length in (128, 77, 300):
            output = function(x := run.leaf(2, length, 768))
            results.append((with_strides(output), run.gradients([output], [x])))
        return results

    with library_calls() as calls:
        check(story, device, torch.bfloat16, graphs=2)
    assert [call.operand("key").tensor.shape[1] for call in calls] == [key_heads] * 4


def test_one_repeated_head_that_starts_anywhere(device):
    def layer(query, memory):
        return attend(query, *map(REPETITIONS["interleaved"], memory.view(2, 1, 1, 70, 64)))

    def story(run):
        query, memory = run.leaf(1, 4, 70, 64), run.leaf(3 + 2 * 70 * 64)
        output = run.compile(layer)(query, memory[3:])
        return with_strides(output), run.gradients([output], [query, memory])

    check(story, device, torch.bfloat16)


def test_repeated_heads_whose_gradient_has_another_term(device):
    def layer(query, key):
        repeated = REPETITIONS["expanded"](key)
        return attend(query, repeated, repeated) + repeated

    def story(run):
        inputs = run.leaf(2, 8, 64, 64), run.leaf(2, 2, 64, 64)
        return run.gradients([run.compile(layer)(*inputs)], inputs)

    check(story, device, torch.bfloat16)


# The last stride of each is not 1, and the first rows of each are all masked.
STRIDED = {
    "expanded": lambda at: (at[:, None] > 4).expand(2, 1, -1, len(at)),
    "transposed": lambda at: (at[:, None] < at - 4).t(),
    "with a finite fill": lambda at: torch.where(at[:, None] < at - 4, at / 50, -1e30).t(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", STRIDED)
def test_the_strides_of_a_mask_do_not_store_the_scores(name, dtype, device):
    def story(run):
        mask = STRIDED[name](torch.arange(77, device=device))
        inputs = [heads_of(run.randn(2, 77, 256)) for _ in range(3)]
        wanted = [x.requires_grad_() for x in inputs[:: 2 if mask.is_floating_point() else 1]]
        output = run.compile(attend)(*inputs, run.place(mask) if mask.is_floating_point() else mask)
        return with_strides(output), run.gradients([output], wanted)

    with library_calls() as calls:
        check(story, device, dtype)
    assert len(calls) == 2


def test_a_strided_mask_obeys_the_switches(device):
    x, mask = torch.randn(2, 4, 64, 64, device=device), causal(torch.arange(64, device=device)).t()
    with library_calls() as calls:
        compiled = pycompile.compile(lambda: attend(x, x, x, mask))
        with sdpa_kernel(SDPBackend.MATH):
            compiled()
        assert pycompile.stats().graphs == 1 and not calls
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION), pytest.warns(UserWarning):
        assert outcome(compiled) == outcome(attend, x, x, x, mask)


def test_a_strided_mask_can_be_differentiated_twice(device):
    def story(run):
        x, mask = run.leaf(2, 4, 64, 64), causal(torch.arange(64, device=device)).t()
        output = run.compile(lambda x: attend(x, x.flip(2), x, mask))(x)
        [slope] = torch.autograd.grad(output, x, run.randn(*x.shape), create_graph=True)
        return run.gradients([slope], [x])

    check(story, device, graphs=None)
