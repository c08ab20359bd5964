"""The lines that tensor programs are made of.

In a step, {a} and {b} are tensors, {d} and {e} dimensions of {a}, {n} a small number, {m} a large one and {t} a dtype.
`count` and `gain` are an integer and a float that change between calls.

Inputs are small multiples of a half, so most values are *exact*: they need no rounding, in any order of evaluation.
Only those may reach a comparison or a kink, where a rounding error would become a large one.
"""

from typing import NamedTuple


class Step(NamedTuple):
    text: str
    needs_exact: bool = False  # it, or its derivative, is not continuous
    rounds: bool = False
    writes: bool = False  # to {a}
    may_break: bool = False
    fallbacks: tuple[str, ...] = ()  # ATen operators that it may leave to ATen


def steps(texts, **properties):
    return [Step(text.strip(), **properties) for text in texts.strip().splitlines()]


ARITHMETIC = steps("""
    {a} + {b}
    {a} - {b}
    {a} * {b}
    {a} * {a}
    {a} * {n}
    {n} - {a}
    {a} / 2
    {a} + 100
    {a} * count
    {a} + gain
    {a} * (gain * count - 1)
    torch.add({a}, {b}, alpha=count)
    {a} + {a}.shape[{d}] // 2 % 5
    {a}.clone()
    {a}.contiguous()
    {a}.detach()
    torch.ones_like({a})
    torch.full_like({a}, count)
    {a}.sum({d})
    {a}.sum({d}, keepdim=True)
    {a}.sum()
    {a}.cumsum({d})
    {a} @ {b}.mT
    {a}.mT @ {b}
""")
MOVES = steps("""
    {a}.transpose({d}, {e})
    {a}.unsqueeze({d})
    {a}.squeeze()
    {a}.select({d}, -1)
    {a}.narrow({d}, 1, {n})
    {a}[..., ::2]
    {a}[{n}:]
    {a}[count:]
    {a}[: (len({a}) + 1) // 2]
    {a}.flatten()
    {a}.reshape(-1, {n})
    {a}.transpose({d}, {e}).reshape({a}.shape)
    {a}.expand({n}, *{a}.shape)
    {a}.chunk(2, {d})[-1]
    {a}.diagonal()
    {a}.unfold({d}, {n}, {n})
    {a}.flip({d})
    {a}.roll({n}, {d})
    {a}.roll(count, {d})
    {a}.repeat_interleave(2, {d})
    {a}.tril()
    torch.block_diag({a}, {b})
    {a}.tensor_split(torch.tensor([{n}]), {d})[-1]
    torch.cat([{a}, {b}], {d})
    torch.stack([{a}, {a} + 1], {d})
    torch.cat([{a}, -{a}], {d}) * 2
    ({a} + 1).sum() - ({b} + 1).sum()
    F.pad({a}, ({n}, 1))
    F.pad({a}, (1, {n}), value=count)
    F.pad({a}[None], ({n}, 1), "circular")[0]
    F.pad({a}, ({n}, 9))[..., ::2]
    {a}.index_select({d}, torch.tensor([0, 0], device={a}.device))
""")
# Integer arithmetic on positions, which the compiler folds into indices. It must wrap as the dtype does.
POSITIONS = steps("""
    {a}.index_select({d}, torch.arange({a}.shape[{d}], device={a}.device) * {m} % {a}.shape[{d}])
    {a}.index_select({d}, (torch.arange({a}.shape[{d}], device={a}.device) * {n} + count) % {a}.shape[{d}])
    {a}[torch.arange(len({a})) // {n} - 1]
    {a}[..., (torch.arange(19, device={a}.device) * {n} - 3).clamp(0, {a}.shape[-1] - 1)]
    {a} + torch.arange({a}.shape[-1], device={a}.device) * {m} % 7
    {a} + (torch.arange({a}.shape[-1], device={a}.device) - {n}) * {m} // {m} % 5
    {a} + (torch.arange({a}.shape[-1], dtype=torch.int32, device={a}.device) * 1103515245 + count) % 7
    {a} + (torch.arange({a}.shape[-1], device={a}.device) * 50).to(torch.int8) // 16
    {a} * (torch.arange({a}.shape[-1], device={a}.device) * {m} > 0)
    {a} * (torch.arange({a}.shape[-1], device={a}.device) - count).fmod({n} + 1)
""")
KINKS = steps(
    """
    torch.maximum({a}, {b})
    {a} < {b}
    {a} == {b}
    {a} > gain
    torch.where({a} > {b}, {a}, {b})
    {a}.abs()
    {a}.relu()
    {a}.clamp(-1, {n})
    {a}.clamp(max=count)
    {a}.detach() // 2
    {a} % 3
    {a}.to(torch.{t})
    {a}.to(torch.{t})
    {a}.masked_fill({b} > 0, {n})
    {a}.masked_fill({b} > 0, count)
    {a}.amax({d}, keepdim=True)
    {a}.argmax({d})
    {a}.any({d})
    {a}.min({d}).values
    F.max_pool1d({a}, 2)
    F.max_pool2d({a}, 5, 2, 2)
    F.adaptive_max_pool2d({a}, (2, 3))
    """,
    needs_exact=True,
)
KINKS.append(Step("{a}[{b}.bool().long()]", needs_exact=True, may_break=True))  # an index of no dimensions is read
ROUNDING = steps(
    """
    {a}.softmax({d})
    {a}.log_softmax({d})
    {a}.sigmoid()
    {a}.tanh()
    F.gelu({a})
    {a} * 0.1
    {a}.mean({d})
    ({a} + 0.1).mean({d})
    ({a} * 0.1 + 1).sum()
    {a} - {a}.mean({d}, keepdim=True)
    {a}.var({d}, correction=0, keepdim=True)
    F.layer_norm({a}, {a}.shape[-1:], eps=0.5)
    """,
    rounds=True,
)
ROUNDING.append(Step("{a}.logsumexp({d})", rounds=True, fallbacks=("aten.logsumexp.default",)))
WRITES = [
    *steps(
        """
        {a}.add_({b})
        {a}.mul_({n})
        {a}.add_(count)
        {a}.copy_({b})
        {a}.zero_()
        {a}.__setitem__(0, {n}) or {a}
        {a}[..., 1:].sub_(1)
        {a}.transpose(0, -1)[0].add_(1)
        {a}[-1].copy_({a}[0] + {n})
        {a}[..., 1::3].mul_({n})
        {a}[count % len({a})].sub_({b}.sum())
        {a}.index_fill_({d}, torch.tensor([1, -1], device={a}.device), {n})
        {a}.index_copy_({d}, torch.tensor([1, 0], device={a}.device), {a}.narrow({d}, 0, 2) * 2)
        {a}.index_add_({d}, torch.tensor([1, 1], device={a}.device), {a}.narrow({d}, 0, 2).clone())
        {a}[0].index_put_((torch.tensor([count]),), {a}.sum().to({a}.dtype), True)
        {a}.scatter_({d}, torch.ones([1] * {a}.ndim, dtype=torch.int64, device={a}.device), {n})
        """,
        writes=True,
    ),
    *steps(
        """
        {a}.clamp_(max={n})
        {a}.masked_fill_({b} > 0, 1)
        """,
        writes=True,
        needs_exact=True,
    ),
]
BREAK = Step("pycompile.graph_break() or {a}", may_break=True)

PURE = [*ARITHMETIC, *MOVES, *POSITIONS, *KINKS, *ROUNDING]
STEPS = [*PURE, *WRITES, *WRITES, BREAK]
MULTIPLIERS = (6364136223846793005, 2**62 + 1, -(2**61) - 3, 2654435761)
CASTS = ("float32", "float64", "int64", "int32")


# Each is a function of {a}, in which the step is `body` and gets `p` in its place.
TRANSFORMS = (
    "torch.vmap(lambda p: body)(torch.stack([{a}, {a} + 1]))",
    "torch.vmap(lambda p: body, -1, -1)(torch.stack([{a}, -{a}], -1)).sum(-1)",
    "torch.func.grad(lambda p: (body).square().sum())({a})",
    "torch.func.vjp(lambda p: (body).sum() * p, {a})[1]({a} + 1)[0]",
    "torch.func.jvp(lambda p: body, ({a} * 1,), ({a} - 1,))[1].clone()",
    "torch.func.jacrev(lambda p: (body).flatten()[:2])({a})",
    "torch.func.jacfwd(lambda s: (lambda p: body)({a} * s))({a}.new_ones(())).clone()",
)


def transformed(step, transform):
    """The step under a `torch.func` transform. Its derivative may round where the step itself does not."""
    text = transform.replace("body", step.text.replace("{a}", "p"))
    return step._replace(text=text, rounds=step.rounds or "vmap" not in transform)


def checkpointed(step, is_reentrant, has_effect):
    """The step under `checkpoint`. Its effect, if any, counts how often it is run."""
    body = step.text.replace("{a}", "(p * 2)").replace("{b}", "q")
    body = f"(runs.add_(1), {body})[1]" if has_effect else body
    text = f"checkpoint(lambda p, q: {body}, {{a}}, {{b}}, use_reentrant={is_reentrant})"
    return step._replace(text=text, may_break=step.may_break or is_reentrant or has_effect)
