"""Writes to a part of an input: they cost what they touch, and nothing can tell that they were made early."""

import importlib.util

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, check, check_story, compare, leaf, outcome

import pycompile
from pycompile.inductor import compiler
from pycompile.inductor.ir.loops import Nest, points
from pycompile.inductor.passes.fusion import fuse
from pycompile.symbolic.expr import hint

ROWS = 4000
INDEX = torch.tensor([5, 1, 30])


@pytest.fixture(params=["cpp", "triton"])
def target(request, monkeypatch):
    if request.param == "triton":
        if not importlib.util.find_spec("triton"):
            pytest.skip("needs Triton")
        monkeypatch.setenv("PYCOMPILE_TARGET", "triton")


@pytest.fixture
def loop_sizes(monkeypatch):
    """The iterations, at the example's sizes, of each loop nest that is compiled."""
    sizes = []

    def counting(program, *arguments):
        for step in program.steps:
            nests = [step] if isinstance(step, Nest) else getattr(step, "nests", [])
            sizes.extend(hint(points(nest.loops)) for nest in nests)
        return fuse(program, *arguments)

    monkeypatch.setattr(compiler, "fuse", counting)
    return sizes


def bytes_allocated(function, *args):
    with torch.profiler.profile(profile_memory=True) as profile:
        function(*args)
    return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())


def assigning(key):
    return lambda buffer, index, x: buffer.__setitem__(key(index), x)


WRITES = {
    "row": lambda buffer, index, x: buffer[-2].copy_(x[0]),
    "slice": assigning(lambda index: slice(2, 8, 2)),
    "index": assigning(lambda index: index),
    "index within a view": lambda buffer, index, x: buffer[2:].t()[1:4].index_copy_(1, index, x[:, :3]),
    "pairs of indices": lambda buffer, index, x: buffer.index_put_((index, index % 7), x[:, 0]),
    "repeated indices": lambda buffer, index, x: buffer.index_put_((index % 2,), x, accumulate=True),
    "index_copy_": lambda buffer, index, x: buffer.index_copy_(0, index, x * 2),
    "index_add_": lambda buffer, index, x: buffer.index_add_(0, index // 6, x, alpha=2),
    "index_fill_": lambda buffer, index, x: buffer.index_fill_(0, index - 3, 7),
    "scatter_": lambda buffer, index, x: buffer.scatter_(0, index[:, None] + torch.arange(2), x),
    "scatter_add_": lambda buffer, index, x: buffer.scatter_add_(0, index[:, None].expand(3, 20) % 2, x),
    "scatter_reduce_": lambda buffer, index, x: buffer.scatter_reduce_(
        0, index[:, None].expand(3, 20) % 2, x, "sum", include_self=False
    ),
    "from its own rows": lambda buffer, index, x: buffer[1:4].copy_(buffer[:3] * 0.5 + x),
    "through a reshape": lambda buffer, index, x: buffer.view(-1)[3:9].add_(1),
    "through data": lambda buffer, index, x: buffer.data[3].add_(x[0]),
    "diagonal": lambda buffer, index, x: buffer.diagonal().mul_(x[0]),
}


def between_reads(write):
    def function(buffer, index, x):
        gathered, copied = buffer[index], buffer[1:6].clone()
        write(buffer, index, x)
        return gathered + buffer[index], copied * buffer[1:6], copied

    return function


@pytest.mark.parametrize("name", WRITES)
def test_a_write_costs_what_it_touches(name, target, loop_sizes):
    inputs = torch.randn(ROWS, 20), INDEX, torch.randn(3, 20)
    compiled = check(between_reads(WRITES[name]), *inputs)
    assert 0 < max(loop_sizes) <= 100
    assert bytes_allocated(compiled, *inputs) < inputs[0].nbytes / 20


@pytest.mark.parametrize("name", ["row", "slice", "index", "index within a view", "index_add_", "from its own rows"])
def test_writes_at_distant_sizes(name, loop_sizes):
    function = between_reads(WRITES[name])
    compiled = pycompile.compile(function, dynamic=True)
    for rows, width in ((40, 5), (100_003, 37)):
        inputs = torch.randn(rows, width), INDEX, torch.randn(3, width)
        compare(function, compiled, *inputs)
    assert max(loop_sizes) <= 25
    assert bytes_allocated(compiled, *inputs) < inputs[0].nbytes / 1000
    assert_compiled()


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64])
def test_writes_of_other_types_to_a_tensor_with_gaps(dtype, target):
    def story(compile):
        def function(buffer, index, x):
            buffer[index] = x
            buffer[2] = 1
            return buffer.index_add_(0, index, x)[:6].clone()

        whole = torch.randint(0, 3, (9, 50)).to(dtype)
        return compile(function)(whole.t()[3:, ::2], INDEX, torch.randint(0, 3, (3, 5)).to(dtype)), whole

    check_story(story, graphs=1)


def test_a_position_that_changes_or_comes_from_data(loop_sizes):
    def enqueue(queue, pointer, position, keys):
        queue[position] = keys[0]
        queue.index_copy_(0, (pointer + torch.arange(3)) % len(queue), keys)
        pointer += 3

    def story(compile):
        queue, pointer, compiled = torch.zeros(50, 4), torch.tensor(40), compile(enqueue)
        for position in range(2, 9):
            compiled(queue, pointer, position, torch.randn(3, 4))
        return queue, pointer

    check_story(story, graphs=2)
    assert max(loop_sizes) <= 12


def test_a_static_cache_for_attention(target):
    def decode(keys, values, position, x, weight):
        for layer in range(2):
            query, key, value = (x @ weight).view(1, 1, 3, 2, 16).permute(2, 0, 3, 1, 4)
            keys[layer].index_copy_(2, position, key)
            values[layer].index_copy_(2, position, value)
            x = F.scaled_dot_product_attention(query, keys[layer], values[layer]).reshape(1, 32)
        return x

    caches = [torch.randn(2, 1, 2, 300, 16) for _ in range(2)]
    check(decode, *caches, torch.tensor([7]), torch.randn(1, 32), torch.randn(32, 96) / 6)


OLD_VALUES = {
    "a copy of the whole": lambda buffer: buffer.clone(),
    "a transposed copy": lambda buffer: buffer.t().contiguous(),
    "an expanded row": lambda buffer: buffer[1].clone().expand(7, 20),
    "a sum that could fuse with later ones": lambda buffer: buffer.sum(1),
    "a product": lambda buffer: buffer @ buffer[:20],
    "the bits": lambda buffer: buffer.view(torch.int32).clone() % 5,
    "an operand of ATen": lambda buffer: buffer.median(0).values,
    "raw strides": lambda buffer: buffer.clone().as_strided((3, 3), (20, 2), 1),
}


@pytest.mark.parametrize("name", OLD_VALUES)
def test_old_values_that_are_used_after_the_write(name, target):
    read = OLD_VALUES[name]

    def function(buffer, index, x):
        old = read(buffer)
        buffer[index] = x
        between = read(buffer)
        buffer[1] -= 3
        return old - between * 2 + read(buffer) * 4

    check(function, torch.randn(200, 20), INDEX, torch.randn(3, 20), fallbacks=None)


def test_indices_and_values_that_come_from_the_tensor_itself(target):
    def function(table):
        table[table[:4].clone()] = table[4:8] + 1
        table[0], table[1] = table[1].clone(), table[0].clone()

    check(function, torch.tensor([3, 2, 1, 0, *range(40)]))


def test_inputs_that_share_memory():
    def function(first, second):
        first[1] = second[2] * 2
        second[2] += first[1]
        return first[2] + second[1]

    def story(compile):
        compiled, found = compile(function), []
        for arguments in (lambda x: (x[:10], x[10:]), lambda x: (x[:10],) * 2, lambda x: (x[1:11], x[:10])):
            whole = torch.randn(20, 3)
            found.append((compiled(*arguments(whole)), whole))
        return found

    check_story(story, breaks=None)


def test_the_version_counter_moves_as_in_eager():
    def story(compile):
        found = []
        for name in ("index", "through data"):
            buffer, weight = torch.randn(40, 20), leaf(20)
            product = buffer * weight
            compile(WRITES[name])(buffer, INDEX, torch.randn(3, 20))
            error = outcome(product.sum().backward)
            found.append((buffer, buffer._version > 0, error and error[0]))
        return found

    check_story(story, graphs=2)


FAILURES = {
    "before": lambda bad: (bad, INDEX, INDEX, torch.eye(2)),
    "in the write": lambda bad: (INDEX, bad, INDEX, torch.eye(2)),
    "after": lambda bad: (INDEX, INDEX, bad, torch.eye(2)),
    "in a call of ATen": lambda bad: (INDEX, INDEX, INDEX, -torch.eye(2)),
}


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_call_that_fails_leaves_what_eager_does(dynamic, target):
    def function(buffer, weight, first, second, third, matrix):
        x = buffer[first] * weight
        buffer[2:4] += 1
        buffer.index_add_(0, first % 2, x.detach())
        buffer[:, 1:][second] += 2
        y = buffer[third] + torch.linalg.cholesky(matrix).sum()
        buffer[2] *= 3
        return x + y

    def story(compile):
        compiled, found = compile(function), []
        for requires_grad in (False, True):
            for arguments in FAILURES.values():
                buffer, weight = torch.randn(6, 90).t(), torch.randn(6, requires_grad=requires_grad)
                found.append((outcome(compiled, buffer, weight, *arguments(torch.tensor([0, 90, 2]))), buffer))
        return found

    check_story(story, graphs=None, fallbacks=None, dynamic=dynamic)


@pytest.mark.parametrize("is_inference_tensor", [False, True])
def test_a_failure_is_undone_in_inference_mode(is_inference_tensor):
    def function(buffer, index):
        buffer[0] += 1
        return buffer[index]

    def story(compile):
        with torch.inference_mode(is_inference_tensor):
            buffer = torch.zeros(9, 2)
        with torch.inference_mode():
            return outcome(compile(function), buffer, torch.tensor([9])), buffer

    check_story(story, graphs=1)


def decoding_step(cache, counter, position, x):
    cache.index_copy_(0, position, x * 2)
    cache.data[0].add_(1)
    counter += 1
    return (cache[:40] @ x[0]).softmax(0) * counter, cache[1]


def test_an_inference_tensor_is_written_in_place(target, loop_sizes):
    def story(compile):
        step, seen = compile(decoding_step), []
        ordinary = torch.zeros(ROWS, 8), torch.zeros(())
        with torch.inference_mode():
            for state in ((torch.zeros(ROWS, 8), torch.zeros(())), ordinary):  # one variant serves both kinds
                for position in range(3):
                    scores, row = step(*state, torch.tensor([position]), torch.randn(1, 8))
                    seen.append((scores, row.data_ptr() - state[0].data_ptr()))
                seen.append(state)
        return seen, [x._version > 0 for x in ordinary]

    check_story(story, graphs=1, fullgraph=True)
    assert 0 < max(loop_sizes) < ROWS


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_inference_tensors_are_written_only_in_inference_mode(backend):
    def story(compile):
        step, seen = compile(decoding_step), []
        for rows in (50, 3000):
            with torch.inference_mode():
                state = torch.zeros(rows, 8), torch.zeros(())
                seen.append(step(*state, torch.tensor([2]), torch.randn(1, 8)))
        assert pycompile.stats().graph_breaks == 0
        with torch.no_grad():
            step(torch.zeros(3000, 8), torch.zeros(()), torch.tensor([2]), torch.randn(1, 8))
            seen.append(outcome(step, *state, torch.tensor([3]), torch.randn(1, 8)))
        assert "outside InferenceMode" in seen[-1][1]
        return seen, state

    check_story(story, graphs=None, breaks=1, backend=backend, dynamic=True)


def test_inference_tensors_that_overlap_are_not_written_in_one_graph():
    def function(a, b):
        a.add_(1)
        return b * 2

    def story(compile):
        compiled = compile(function)
        with torch.inference_mode():
            whole = torch.zeros(8)
            return compiled(whole[:4], whole[4:]), compiled(whole[:4], whole[2:6]), whole

    check_story(story, graphs=None, breaks=1)


def bank_loss(bank, index, z):
    own = bank[index]
    loss = (z * own).sum().square() + (z @ bank[index + 1].t()).tanh().sum()
    with torch.no_grad():
        bank[index] = 0.5 * own + 0.5 * z
        bank.index_add_(0, index // 2, z)
    return loss + (z * z * bank[:3].clone()).sum()


def test_a_memory_bank_beside_gradients(target, loop_sizes):
    inputs = torch.randn(ROWS, 20), INDEX, leaf(3, 20)
    compiled = check(bank_loss, *inputs)
    assert max(loop_sizes) <= 200
    assert bytes_allocated(lambda: compiled(*inputs).backward()) < inputs[0].nbytes / 20


@pytest.mark.parametrize("backend", ["inductor", "prims"])
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_backward_sees_the_old_values_after_further_writes(create_graph, backend):
    def story(compile):
        bank, z, compiled = torch.randn(60, 4), leaf(3, 4), compile(bank_loss)
        loss = compiled(bank, INDEX, z) + compiled(bank, INDEX - 1, z)
        after = bank.clone()
        bank.zero_()
        [gradient] = torch.autograd.grad(loss, z, create_graph=create_graph)
        return after, gradient, create_graph and torch.autograd.grad(gradient.square().sum(), z)

    check_story(story, graphs=1, backend=backend)


@pytest.mark.parametrize("create_graph", [False, True])
def test_gradients_flow_through_a_written_input(create_graph, loop_sizes):
    def function(memory, index, x):
        memory[index] = (memory[index + 1] * x).tanh()

    def story(compile):
        source, x, compiled = leaf(ROWS, 4), leaf(3, 4), compile(function)
        memory = source * 2
        for index in (INDEX, INDEX - 1):
            compiled(memory, index, x)
        assert max(loop_sizes, default=0) <= 12
        gradients = torch.autograd.grad(memory.square().sum(), (source, x), create_graph=create_graph)
        return memory, gradients, create_graph and torch.autograd.grad(gradients[1].sum(), (source, x))

    check_story(story, graphs=1)


def test_a_parameter_that_is_partly_reset_before_it_is_used():
    def function(table, index):
        with torch.no_grad():
            table[0] = 0
        return F.embedding(index % 5, table).square()

    check(function, leaf(40, 4), INDEX)


def test_frozen_weights_beside_a_write():
    weight = torch.nn.Parameter(torch.randn(20, 20))

    @torch.no_grad()
    def function(buffer, index, x):
        buffer[index] = x @ (weight * 2)
        return buffer[:6] + 1

    compiled = check(function, torch.randn(40, 20), INDEX, torch.randn(3, 20), freezing=True)
    buffer = torch.zeros(40, 20)
    assert outcome(compiled, buffer, INDEX + 10, torch.randn(3, 20))[0] == "IndexError"
    assert_same(buffer[0], torch.zeros(20))


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_a_replay_sees_what_a_later_segment_has_overwritten(backend):
    def function(bank, z):
        hidden = (z * bank[INDEX]).tanh()  # an output that feeds later calls, so the graph is cut here
        loss = hidden.square().sum()
        bank[INDEX] = z.detach()
        return hidden, loss

    def story(compile):
        bank, z = torch.randn(40, 4), leaf(3, 4)
        hidden, loss = compile(function)(bank, z)
        [gradient] = torch.autograd.grad(hidden.sum() + loss, z, create_graph=True)
        return bank, gradient, torch.autograd.grad(gradient.square().sum(), z)

    check_story(story, graphs=1, backend=backend)


def test_a_bad_index_raises_although_a_later_write_hides_its_scatter():
    def function(x, index):
        x.index_fill_(0, index, 1)
        x[0] = 2

    def story(compile):
        x = torch.zeros(1, 8)
        return outcome(compile(function), x, torch.tensor([1, -1])), x

    check_story(story, graphs=1)
