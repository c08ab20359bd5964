"""A fuzzer of a decoder's step: random heads, caches, masks and layouts, compiled for one length and run at another."""

import random

import torch
import torch.nn.functional as F
from accuracy import assert_accurate, widened
from helpers import assert_compiled, fresh_copy

import pycompile

# From the positions of the keys, and of the queries in each batch.
MASKS = [
    lambda keys, queries: None,
    lambda keys, queries: keys <= queries,
    lambda keys, queries: (keys <= queries[:1]) & (keys > queries[:1] - 150),
    lambda keys, queries: (keys < queries - 1) & (keys % 3 != 1),  # a row may see nothing
    lambda keys, queries: torch.where(keys <= queries, (keys - queries) / 64, torch.finfo().min),
    lambda keys, queries: (keys / 99).sin() * torch.arange(queries.size(2))[:, None],
]
LAYOUTS = [lambda x: x, lambda x: x.mT.contiguous().mT, lambda x: F.pad(x, (8, 8))[..., 8:-8]]


def test_a_decoders_step(slow_seed, listed_kernels):
    choose = random.Random(slow_seed).choice
    batch, queries, key_heads, group = choose([1, 1, 2]), choose([1, 1, 2, 9]), choose([1, 2]), choose([1, 3])
    width, features, dtype = (
        choose([8, 24]),
        choose([40, 520 if batch * queries == 1 else 72]),
        choose([torch.float32, torch.bfloat16, torch.half]),
    )
    make_mask, is_repeated, is_by_head = choose(MASKS), choose([False, True]), choose([False, True])
    scale, lengths = choose([None, 0.2]), choose([[20], [300], [700], [40, 900], [600, 11]])

    def step(x, cache, start, weights, bias):
        q, k, v = (F.linear(x, weight).unflatten(2, (-1, width)).transpose(1, 2) for weight in weights[:3])
        keys, values = cache.transpose(2, 3) if not is_by_head else cache
        positions = start + torch.arange(queries)
        keys.index_copy_(2, positions, k.roll(1, 3))
        values.index_copy_(2, positions, v)
        if is_repeated:
            keys, values = (y[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for y in (keys, values))
        ends = positions[:, None] + torch.arange(batch).view(-1, 1, 1, 1)
        mask = make_mask(torch.arange(keys.size(2)), ends)
        mask = (
            mask.clamp(min=torch.finfo(dtype).min).to(x.dtype)
            if mask is not None and mask.is_floating_point()
            else mask
        )
        attended = F.scaled_dot_product_attention(q, keys, values, mask, scale=scale, enable_gqa=True)
        return x + F.linear(attended.transpose(1, 2).flatten(2), weights[3], bias).tanh()

    inner, narrow = key_heads * group * width, key_heads * width
    shapes = (inner, features), (narrow, features), (narrow, features), (features, inner)
    weights = [choose(LAYOUTS)((torch.randn(shape) / shape[1] ** 0.5).to(dtype)) for shape in shapes]
    compiled = pycompile.compile(step, dynamic=False)
    for length in lengths:
        cache = torch.randn(2, batch, *((key_heads, length) if is_by_head else (length, key_heads)), width).to(dtype)
        start = torch.tensor(choose([0, length // 2 - 4, length - queries]))
        inputs = [
            torch.randn(batch, queries, features).to(dtype),
            cache,
            start,
            weights,
            torch.randn(features).to(dtype),
        ]
        results = []
        for function, arguments in (
            (compiled, fresh_copy(inputs)),
            (step, fresh_copy(inputs)),
            (step, widened(inputs)),
        ):
            if len(lengths) > 1:
                pycompile.mark_dynamic(arguments[1], 3 if is_by_head else 2)
            results.append((function(*arguments), arguments[1]))
        assert_accurate(*results)
    assert_compiled()
    assert any("decay" in kernel for kernel in listed_kernels)
