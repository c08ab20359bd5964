"""Small programs that between them reach the decompositions, and inputs for them."""

import torch
import torch.nn.functional as F


def each(*functions):
    return lambda *args: [function(*args) for function in functions]


def methods(names):
    return each(*[getattr(torch, name) for name in names.split()])


def batch_norm(x, y, training):
    weight, bias, mean, variance = y[0, :, 0, 0], y[1, :, 0, 0], y[0, :, 1, 1].detach() + 0, y[0, :, 1, 2].detach() ** 2
    return F.batch_norm(x, mean, variance + 1, weight, bias, training), mean


def classes(x):
    return x.detach().argmax(1)


CASES = {
    "unary": lambda x, y: methods("neg abs exp tanh erf sigmoid sin cos atan sinh expm1 sign frac floor round")(x),
    "positive": lambda x, y: methods("sqrt rsqrt log log1p log2 log10 reciprocal")(x.abs() + 0.5),
    "binary": methods("add sub mul maximum minimum fmax fmin atan2 hypot copysign lt ge eq logical_xor"),
    "scalars": lambda x, y: (2 - x, x.add(y, alpha=3), x**2, x**3, 2**x, x / (y.abs() + 1), x.clamp(-0.5, 0.7)),
    "ternary": lambda x, y: (x.lerp(y, 0.3), x.addcmul(x, y, value=2), x.where(y > 0, y), x.masked_fill(y < 0, 4)),
    "activations": lambda x, y: each(F.relu, F.gelu, F.silu, F.elu, F.softplus, F.hardswish, F.hardsigmoid)(x * 3),
    "more activations": lambda x, y: (F.gelu(x, approximate="tanh"), F.leaky_relu(x), F.relu6(x * 5), F.glu(x, 2)),
    "views": lambda x, y: [v * 2 for v in (x.mT, x[1], x[:, 1:, ::2], x.flatten(1), x.unsqueeze(2), *x.split(4, 3))],
    "broadcasts": lambda x, y: (x[:1].expand(3, -1, -1, -1) * 2, x.repeat(1, 2, 1, 3), x + y[0, :, :1, :1]),
    "reductions": lambda x, y: (x.sum(), x.sum(1), x.mean((2, 3), True), x.amax(-1), x.var(2), x.norm(dim=3)),
    "softmax": lambda x, y: (x.softmax(-1), x.softmax(1), x.log_softmax(2), x.logsumexp((1, 3))),
    "logic": lambda x, y: ((x > 1).any(1), (x > -2).all(), x.argmin(), x.argmax(2), x.isinf(), x.isnan()),
    "layer norm": lambda x, y: (
        F.layer_norm(x, (7,), y[0, 0, 0], y[0, 0, 1]),
        F.layer_norm(x, (6, 7)),
        F.rms_norm(x, (7,)),
    ),
    "batch norm": lambda x, y: (batch_norm(x, y, True), batch_norm(x, y, False)),
    "group norm": lambda x, y: F.group_norm(x, 2, y[0, :, 0, 0], y[1, :, 0, 0]),
    "joining": lambda x, y: (torch.cat([x, y * 2], 1), torch.stack([x, y], -1), x.roll(2, 3), x.flip(1, 3)),
    "padding": lambda x, y: (F.pad(x, (1, 2, 0, 3), value=2), F.pad(x, (-1, 2)), x.tril(), x.triu(1)),
    "max pool": lambda x, y: (F.max_pool2d(x, 2), F.max_pool2d(x, 3, 2, 1), *F.max_pool2d(x, 3, 2, 0, 1, True, True)),
    "average pool": lambda x, y: (
        F.avg_pool2d(x, 2),
        F.avg_pool2d(x, 3, 2, 1, True, False),
        F.adaptive_avg_pool2d(x, 1),
    ),
    "losses": lambda x, y: (
        F.mse_loss(x, y),
        F.huber_loss(x, y),
        F.binary_cross_entropy_with_logits(x, y.sigmoid().detach()),
    ),
    "cross entropy": lambda x, y: F.cross_entropy(x.flatten(0, 2), classes(y.flatten(0, 2)), ignore_index=2),
    "creation": lambda x, y: (torch.ones_like(x) + x, x.new_full((3,), 2), torch.arange(2, 20, 3), torch.eye(3, 4)),
    "special": lambda x, y: (
        *each(F.logsigmoid, F.mish, F.softshrink, F.hardshrink, torch.sinc)(x),
        *methods("logaddexp logaddexp2")(x, y),
        x.sigmoid().logit(0.2),
        F.prelu(x, y[0, :, 0, 0]),
    ),
    "scans": lambda x, y: (x.cumsum(3), x.cumsum(0), x.mT.cumsum(1), (x > 0).cumsum(2), x.detach().cumprod(2)),
    "norms": lambda x, y: (x.norm(3, 1), x.dist(y), x.nansum(2), x.renorm(2, 1, 5), *x.detach().aminmax(dim=2)),
    "edges": lambda x, y: (F.pad(x, (1, 2, 3, 0), "reflect"), F.pad(x, (2, -1, 0, 3), "replicate")),
    "interpolation": lambda x, y: (
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, (9, 5), mode="nearest-exact"),
        F.interpolate(x, (11, 4), mode="bilinear"),
        F.interpolate(x, (8, 9), mode="bicubic", align_corners=True),
    ),
    "adaptive pools": lambda x, y: (F.adaptive_avg_pool2d(x, (4, 3)), *F.adaptive_max_pool2d(x, (4, 3), True)),
    "patches": lambda x, y: (x.unfold(3, 3, 2) * 2, F.unfold(x, (2, 3), padding=1, stride=2), F.pixel_shuffle(x, 2)),
    "diagonals": lambda x, y: (x.diagonal(1, 2, 3) * 2, x[0].diag_embed(-1), x.rot90(1, (2, 3))),
    "more losses": lambda x, y: (F.binary_cross_entropy(x.sigmoid(), y.sigmoid()), F.soft_margin_loss(x, y.detach())),
    "products": lambda x, y: (x @ y.mT, F.linear(x, y[0, 0], y[0, 0, :, 0]), x[0, 0] @ y[0, 0, 0]),
}
# Their gradients are still ATen's.
FORWARD_ONLY = {
    "indexing": lambda x, y: (x[:, classes(y)[0]], x.gather(1, classes(y)[:, None]), F.embedding(classes(y), x[0, 0])),
    "extremes": lambda x, y: (
        *x.max(1),
        x.prod(2),
        x + torch.linspace(-1, 2, 7),
        torch.bucketize(x, torch.arange(3.0)),
    ),
    "rounding": lambda x, y: (x.float() // 0.3, x % 0.75, torch.fmod(x, y), x.nan_to_num(), x.to(torch.int32)),
}
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "gaps": lambda x: x.mT.repeat_interleave(2, -1)[..., ::2].mT,
}


def inputs(layout="contiguous", dtype=torch.float32, grad=False):
    return [LAYOUTS[layout](torch.randn(2, 4, 6, 7).to(dtype)).requires_grad_(grad) for _ in range(2)]
