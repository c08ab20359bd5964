"""A tensor that is replaced by a concatenation of itself and more grows in place, unless anything else can see it."""

import copy
import itertools
import pickle
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, check_story, outcome

import pycompile

LENGTH = 100  # of 2 x 3 x 32 floats, which is large enough to get room


def piece(length=1):
    return torch.randn(2, 3, length, 32)


def new_cache(length=LENGTH):
    return types.SimpleNamespace(keys=piece(length), values=piece(length))


def attend(cache, x):
    cache.keys = torch.cat([cache.keys, x], -2)
    cache.values = torch.cat([cache.values, x.sin()], dim=2)
    return F.scaled_dot_product_attention(x, cache.keys, cache.values)


def record(log, x):
    log.rows = torch.cat([log.rows, x * 2])
    return log.rows.sum(0)


def grown(step):
    """A cache with room, and the variants that append to it."""
    cache = new_cache()
    for _ in range(4):
        step(cache, piece())
    return cache


def moves(step, read, count=6):
    """How often the tensor that `read` gives is moved to other memory in so many steps."""
    addresses = [read().data_ptr()]
    for _ in range(count):
        step()
        addresses.append(read().data_ptr())
    return sum(a != b for a, b in itertools.pairwise(addresses))


@pytest.mark.parametrize("freezing", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_cache_moves_rarely_and_compiles_twice(mode, freezing):
    compiled = pycompile.compile(attend, freezing=freezing)
    for _ in range(2):  # traced, and then stored
        pycompile.reset()
        with mode():
            cache = new_cache(5)
            eager = copy.deepcopy(cache)

            def step():
                x = piece()
                assert_same(compiled(cache, x), attend(eager, x))  # noqa: B023

            assert moves(step, lambda: cache.keys, 30) == 30 and cache.keys.is_contiguous()  # noqa: B023
            assert moves(step, lambda: cache.keys, 300) < 30  # noqa: B023
        assert_same(vars(cache), vars(eager), strides=False)
        assert cache.keys.is_inference() == eager.keys.is_inference() and cache.keys._base is None
        assert cache.keys.untyped_storage().nbytes() <= cache.keys.nbytes * 9 / 8
        assert_compiled(graphs=2)
    assert pycompile.stats().traces == 0


class Slotted:
    __slots__ = ("rows",)


class Buffered(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", None)


def in_a_list(log, x):
    log[1] = torch.concat([log[1], x, x + 1])


def in_a_dict(log, x):
    log["rows"] = torch.cat((log["rows"], x))


@pytest.mark.parametrize("holder", [types.SimpleNamespace, Slotted, Buffered, list, dict])
def test_growth_along_the_first_dimension_keeps_eager_strides(holder):
    def story(compile):
        rows = torch.randn(400, 50)
        log = {list: [None, rows], dict: {"rows": rows}}.get(holder) or holder()
        if holder not in (list, dict):
            log.rows = rows
        del rows
        function = {list: in_a_list, dict: in_a_dict}.get(holder, record)
        step = compile(function)

        def read():
            return log[1] if holder is list else log["rows"] if holder is dict else log.rows

        count = moves(lambda: step(log, torch.randn(2, 50)), read, 9)
        assert step is function or count <= 2
        return read(), read().stride(), read()._version

    check_story(story, graphs=2)


def test_only_the_operands_of_products_get_gaps():
    def join(log, x):
        log.keys = torch.cat([log.keys, x], 2)
        return log.keys.sum()

    def multiply(cache, x):
        cache.keys = torch.cat([cache.keys, x], 2)
        return x @ cache.keys.mT

    assert grown(pycompile.compile(join)).keys.is_contiguous()
    assert not grown(pycompile.compile(multiply)).keys.is_contiguous()
    check_story(lambda compile: compile(multiply)(grown(compile(multiply)), piece()), graphs=4)


# Each gives a function that shows a tensor later, and does not otherwise refer to it.
KEEPERS = {
    "reference": lambda x: lambda: x,
    "view": lambda x: x[1:].detach,
    "detached": lambda x: x.detach().detach,
    "data": lambda x: x.data.detach,
    "numpy": lambda x: (lambda array: lambda: torch.from_numpy(array))(x.numpy()),
    "dlpack": lambda x: torch.from_dlpack(x).detach,
    "storage": lambda x: (lambda *place: lambda: torch.empty(0).set_(*place))(
        x.untyped_storage(), 0, x.shape, x.stride()
    ),
}


@pytest.mark.parametrize("keeper", KEEPERS)
def test_an_old_tensor_that_is_kept_shares_nothing_with_the_new_one(keeper):
    def story(compile):
        step = compile(attend)
        cache = grown(step)
        old = KEEPERS[keeper](cache.keys)
        step(cache, piece())
        old().add_(1)
        cache.keys.mul_(3)
        return old(), step(cache, piece()), cache.keys

    check_story(story, graphs=2)


def test_a_tensor_that_autograd_has_saved_is_not_taken_over():
    def story(compile):
        step = compile(attend)
        cache, weight = grown(step), torch.ones(32, requires_grad=True)
        loss = (cache.keys * weight).mean()
        step(cache, piece())
        cache.keys.zero_()
        return torch.autograd.grad(loss, weight)

    check_story(story, graphs=2)


def test_weak_references_and_shared_memory_prevent_it():
    step = pycompile.compile(attend)
    for share in (weakref.ref, lambda x: x.share_memory_().is_shared()):
        cache = grown(step)
        kept = share(cache.keys)
        assert kept and moves(lambda: step(cache, piece()), lambda: cache.keys, 1) == 1  # noqa: B023
    assert_compiled(graphs=2)


FORKS = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda cache: pickle.loads(pickle.dumps(cache)),
    "crop": lambda cache: types.SimpleNamespace(**{name: x[:, :, :-3] for name, x in vars(cache).items()}),
    "beams": lambda cache: types.SimpleNamespace(**{name: x[[1, 1]] for name, x in vars(cache).items()}),
}


@pytest.mark.parametrize("fork", FORKS)
def test_two_continuations_of_one_prefix(fork):
    def story(compile):
        step = compile(attend)
        first = grown(step)
        second = FORKS[fork](first)
        results = [step(cache, piece()) for _ in range(3) for cache in (second, first)]
        return results, vars(first), vars(second)

    check_story(story, graphs=2)


def test_threads_continue_one_prefix():
    def story(compile):
        step = compile(attend)
        prefix = grown(step)
        jobs = [(copy.copy(prefix), piece(20)) for _ in range(4)]
        del prefix

        def generate(cache, text):
            return [step(cache, text[:, :, at : at + 1].contiguous()) for at in range(20)], cache.keys

        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(generate, *zip(*jobs, strict=True)))

    check_story(story)


def test_a_pickle_holds_zeros_in_the_room():
    keys = grown(pycompile.compile(attend)).keys
    whole = torch.empty(0).set_(keys.untyped_storage()).view(2, 3, -1, 32)
    assert whole.shape[2] > keys.shape[2] and not whole[:, :, keys.shape[2] :].any()


def keeps_the_old(cache, x):
    cache.before = cache.keys
    return attend(cache, x)


def returns_a_view_of_the_old(cache, x):
    old = cache.keys[0]
    attend(cache, x)
    return old


def returns_a_view_of_the_new(cache, x):
    attend(cache, x)
    return cache.keys.view(-1)[5:]


def returns_a_copy(cache, x):
    attend(cache, x)
    return cache.keys.clone()


def views_the_old(cache, x):
    return cache.keys.view(-1).sum() / 100 + attend(cache, x)


def writes_to_the_new(cache, x):
    result = attend(cache, x)
    cache.keys[:, :, 0] += 1
    return result


def breaks_the_graph(cache, x):
    old = cache.keys
    result = attend(cache, x)
    pycompile.graph_break()
    old.zero_()
    return result


@pytest.mark.parametrize(
    "function",
    [
        keeps_the_old,
        returns_a_view_of_the_old,
        returns_a_view_of_the_new,
        returns_a_copy,
        views_the_old,
        writes_to_the_new,
        breaks_the_graph,
    ],
)
def test_a_frame_that_looks_at_either_tensor(function):
    def story(compile):
        step = compile(function)
        cache = grown(step)
        result = step(cache, piece())
        cache.keys.view(-1).add_(1)
        return result, vars(cache)

    check_story(story, breaks=None)


def test_a_list_that_only_moves_the_old_tensor():
    def shift(log, x):
        log.insert(0, torch.cat([log[0], x]))
        del log[2:]

    def story(compile):
        log = [torch.randn(400, 50), None]
        for _ in range(5):
            compile(shift)(log, torch.randn(2, 50))
            log[0].add_(1)
        return log

    check_story(story)


def test_a_failure_leaves_the_cache_as_eager_does():
    def look_up(cache, x, index):
        chosen = x[index]
        return attend(cache, x) + chosen

    def story(compile):
        step, good, bad = compile(look_up), torch.tensor([1, 0]), torch.tensor([1, 2])
        cache = grown(lambda cache, x: step(cache, x, good))
        return [outcome(step, cache, piece(), index) for index in (bad, good, good)], vars(cache)

    check_story(story, graphs=2)


def test_gradients_flow_through_a_growing_cache():
    def story(compile):
        step = compile(attend)
        cache, xs = grown(step), [piece().requires_grad_() for _ in range(2)]
        return torch.autograd.grad(sum(step(cache, x).sum() for x in xs), xs)

    check_story(story)


def test_symbolic_batches_and_long_additions():
    def story(compile):
        step, results = compile(attend, dynamic=True), []
        for batch in (2, 7):
            cache = types.SimpleNamespace(keys=torch.randn(batch, 3, 90, 32), values=torch.randn(batch, 3, 90, 32))
            results += [[step(cache, torch.randn(batch, 3, count, 32)) for count in (2, 3, 2, 300, 5, 2)], vars(cache)]
        return results

    check_story(story)
