"""Random tensor programs: views, writes, broadcasting, mixed dtypes, odd sizes and gradients.

Values are small multiples of a half and most operators are exact on them, so that comparisons and ties agree.
"""

import random
import warnings

import torch
import torch.nn.functional as F
from helpers import assert_compiled, assert_same, fresh_copy, gradients
from hypothesis import given, note
from hypothesis import strategies as st

import pycompile

SIZES = (1, 2, 3, 5, 8, 17, 33)
DTYPES = ("float32",) * 5 + ("float64", "int64", "int32", "uint8", "bool")
# {a} and {b} are tensors, {d} and {e} dimensions of {a}, {n} a small number and {t} a dtype.
STEPS = [
    *(
        "{a} + {b}",
        "{a} - {b}",
        "{a} * {b}",
        "torch.maximum({a}, {b})",
        "{a} < {b}",
        "{a} == {b}",
        "{a} * {n}",
        "{n} - {a}",
    ),
    *(
        "torch.where({a} > {b}, {a}, {b})",
        "{a}.abs()",
        "{a}.relu()",
        "{a}.clamp(-1, {n})",
        "{a} // 2",
        "{a} % 3",
        "{a} / 2",
    ),
    *(
        "{a}.to(torch.{t})",
        "{a}.clone()",
        "{a}.contiguous()",
        "{a}.detach()",
        "torch.ones_like({a})",
        "{a}.masked_fill({b} > 0, {n})",
    ),
    *(
        "{a}.transpose({d}, {e})",
        "{a}.unsqueeze({d})",
        "{a}.squeeze()",
        "{a}.select({d}, -1)",
        "{a}.narrow({d}, 1, {n})",
    ),
    *(
        "{a}[..., ::2]",
        "{a}[{n}:]",
        "{a}.flatten()",
        "{a}.reshape(-1, {n})",
        "{a}.expand({n}, *{a}.shape)",
        "{a}.chunk(2, {d})[-1]",
    ),
    *(
        "{a}.diagonal()",
        "{a}.unfold({d}, {n}, {n})",
        "{a}.flip({d})",
        "{a}.roll({n}, {d})",
        "{a}.repeat_interleave(2, {d})",
    ),
    *(
        "{a}.sum({d})",
        "{a}.sum({d}, keepdim=True)",
        "{a}.sum()",
        "{a}.amax({d}, keepdim=True)",
        "{a}.argmax({d})",
        "{a}.any({d})",
    ),
    *(
        "{a}.min({d}).values",
        "{a}.cumsum({d})",
        "torch.cat([{a}, {b}], {d})",
        "torch.stack([{a}, {a} + 1], {d})",
        "{a}.tril()",
    ),
    *(
        "F.pad({a}, ({n}, 1))",
        "F.max_pool1d({a}, 2)",
        "{a} @ {b}.mT",
        "{a}.index_select({d}, torch.tensor([0, 0]))",
        "{a}[{b}.bool().long()]",
    ),
    *(
        "{a}.add_({b})",
        "{a}.mul_({n})",
        "{a}.copy_({b})",
        "{a}.clamp_(max={n})",
        "{a}.zero_()",
        "{a}.__setitem__(0, {n}) or {a}",
    ),
    *("{a}.masked_fill_({b} > 0, 1)", "{a}[..., 1:].sub_(1)", "{a}.transpose(0, -1)[0].add_(1)"),
]
LAST_STEPS = ["{a}", "{a}", "{a}.softmax({d})", "{a}.sigmoid()", "{a}.mean({d})", "F.gelu({a})", "{a}.log_softmax({d})"]


def random_tensor(rng, shape):
    dtype = getattr(torch, rng.choice(DTYPES))
    shape = [1 if rng.random() < 0.15 else size for size in shape[rng.randrange(len(shape)) * (rng.random() < 0.3) :]]
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.4 else list(range(len(shape)))
    x = torch.randint(-6 * dtype.is_signed, 7, [shape[dim] for dim in order]) / 2
    x = x.to(dtype).permute([order.index(dim) for dim in range(len(shape))])
    return x.requires_grad_(dtype.is_floating_point and rng.random() < 0.5)


def define(count, lines, results):
    source = "\n    ".join(
        [f"def program({', '.join(f'v{n}' for n in range(count))}):", *lines, f"return [{', '.join(results)}]"]
    )
    scope = {"torch": torch, "F": F}
    exec(source, scope)
    return source, scope["program"]


def run(function, inputs):
    arguments = fresh_copy(inputs)
    results = function(*arguments)
    return results, arguments, gradients(results, arguments)


def is_usable(values):
    """Exactly representable, so that the order of a sum does not matter."""
    return all(x.ndim <= 5 and 0 < x.numel() < 60_000 and x.double().abs().max() < 2000 for x in values)


def random_program(rng):
    """Grows a program one line at a time, keeping the lines that eager accepts."""
    shape = [rng.choice(SIZES) for _ in range(rng.randint(1, 4))]
    inputs, lines = [random_tensor(rng, shape) for _ in range(rng.randint(1, 3))], []
    values = inputs
    for steps in [STEPS] * rng.randint(4, 24) + [LAST_STEPS]:
        a = rng.choice([len(values) - 1, rng.randrange(len(values))])
        b, step = rng.randrange(len(values)), rng.choice(steps)
        is_elementwise = values[a].shape == values[b].shape and "[{b}" not in step and "@" not in step
        if "{b}" in step and not is_elementwise and values[a].numel() * values[b].numel() > 10**7:
            continue  # the result might not fit in memory
        dims = [rng.randrange(max(values[a].ndim, 1)) for _ in range(2)]
        fields = dict(
            a=f"v{a}",
            b=f"v{b}",
            d=dims[0],
            e=dims[1],
            n=rng.randint(1, 3),
            t=rng.choice(DTYPES[4:8]),
        )
        line = f"v{len(values)} = {step.format(**fields)}"
        try:
            found, _, slopes = run(
                define(len(inputs), [*lines, line], [f"v{n}" for n in range(len(values) + 1)])[1], inputs
            )
        except (RuntimeError, IndexError, ValueError, TypeError):
            continue
        if is_usable([*found, *filter(torch.is_tensor, slopes or ())]):
            values, lines = found, [*lines, line]
    results = [f"v{n}" for n in range(len(inputs), len(values) - 1) if rng.random() < 0.25] + [
        f"v{len(values) - 1}",
        "v0 * 1",
    ]
    return *define(len(inputs), lines, results), inputs


def sharing(tensors):
    addresses = [x.untyped_storage().data_ptr() for x in tensors]
    return [addresses.index(address) for address in addresses]


@given(st.integers(0, 2**64))
def test_tensor_programs(seed):
    rng = random.Random(seed)
    torch.manual_seed(rng.getrandbits(32))
    pycompile.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch|<string>")
        source, program, inputs = random_program(rng)
        dynamic, backend = rng.random() < 0.25, rng.choice(["inductor", "inductor", "prims", "aot_eager"])
        note(f"{source}\n{[(x.shape, x.stride(), x.dtype, x.requires_grad) for x in inputs]} {dynamic=} {backend=}")
        want, got = run(program, inputs), run(pycompile.compile(program, dynamic=dynamic, backend=backend), inputs)
    assert_same(got[:2], want[:2])
    assert sharing([*got[0], *got[1]]) == sharing([*want[0], *want[1]])
    for a, b in zip(got[2] or (), want[2] or (), strict=True):
        assert (a is None) == (b is None), (a, b)
        if b is not None:
            torch.testing.assert_close(a, b, rtol=1e-4, atol=1e-4 * max(1, b.abs().max().item()))
    assert_compiled(graphs=None, breaks=None, fallbacks=None)
