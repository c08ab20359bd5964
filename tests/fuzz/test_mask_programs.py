"""Random masks of positions and data. Whatever is proved of one must hold for its real values."""

import random

import torch
import torch.nn.functional as F
from attention_masks import found_patterns
from helpers import assert_compiled, assert_same, forget_stored_variants

import pycompile
from pycompile.inductor.attention.masks import HIDING_BIAS, Pattern

POSITIONS = [
    *["at"] * 4,
    *["(at + 3)", "(at // 4)", "(at % 50)", "at.flip(0)", "at.to(torch.int8)", "at.clamp(max=40)", "data"],
    "torch.ones_like(at).cumsum(0)",
    "(at.diff(prepend=at[:1] - 1) != 1).cumsum(0)",
    "(at.diff(prepend=at[:1] - 2) != 1).cumsum(0)",
    "(data.diff(prepend=data[:1]) != 1).cumsum(0)",
    "torch.cat([at[:1] - 1, at[:-1]])",
    "torch.cat([at[:1], at[:-1]])",
    "F.pad(at[1:], (1, 0))",
    "data[at]",
]
FILLS = ["-torch.inf", "-1e30", "-2.0"]


def condition(generator, depth):
    if depth and generator.random() < 0.6:
        first, second = (condition(generator, depth - 1) for _ in range(2))
        return generator.choice([f"({first} & {second})"] * 2 + [f"({first} | {second})", f"~({first} ^ ~{second})"])
    key = generator.choice(POSITIONS)
    query = key if generator.random() < 0.8 else generator.choice(POSITIONS)
    relation = generator.choice(["<="] * 4 + ["<", "==", ">=", "!="])
    return f"({key} {relation} {query}[:, None] + {generator.choice([0] * 6 + [1, -1, 60])})"


def program(seed):
    generator = random.Random(seed)
    visible = condition(generator, 2)
    if generator.random() < 0.5:
        visible = f"({visible} & (at <= at[:, None]))"
    return f"lambda at, data: torch.where({visible}, 0.0, {generator.choice(FILLS)})", generator.random() < 0.5


def holds(pattern, bias):
    lower = torch.ones_like(bias, dtype=torch.bool).tril()
    if pattern is Pattern.ALL:
        return not bias.any()
    if pattern is Pattern.ONE_ROW:
        return (bias == bias[0]).all()
    is_hidden = bias[~lower].max() <= HIDING_BIAS and (bias[~lower].max() == -torch.inf or not bias.diagonal().any())
    return is_hidden and (pattern is Pattern.WITHIN_CAUSAL or not bias[lower].any())


def test_what_is_proved_of_a_mask_holds(program_seed):
    source, is_dynamic = program(program_seed)
    bias_of = eval(source)
    print(source)

    def attend(x, data):
        return F.scaled_dot_product_attention(x, x, x, bias_of(torch.arange(x.shape[2]), data))

    forget_stored_variants()
    compiled = pycompile.compile(attend, backend="prims", dynamic=is_dynamic)
    with found_patterns() as found:
        for length in (30, 170) if is_dynamic else (30,):
            x, data = torch.randn(1, 2, length, 8), torch.randint(3, (length,))
            assert_same(compiled(x, data), attend(x, data))
            [pattern] = found
            assert pattern is None or holds(pattern, bias_of(torch.arange(length), data))
    assert_compiled(fallbacks=None)
