"""A sweep of torch's operator database through transforms and second derivatives. `ci/transforms` runs it.

Each operator is tried in these ways on a seeded sample that eager accepts, and judged as in `operator_sweep.py`:

    vmap          over a batch of some of its tensors, and then the gradient of that
    jvp-of-grad   forward over reverse mode, inside the compiled code
    create-graph  its gradient is taken from outside, and differentiated again

The sweep fails if anything is wrong, or if too few of the operators stay in the graph.
"""

import argparse
import collections
import functools
import itertools
import os
import random
import sys
import tempfile
import warnings

import operator_sweep
import torch
from accuracy import assert_accurate, widened
from operator_sweep import (
    arguments_of,
    compare,
    compiled_afresh,
    dense,
    observe,
    operators,
    references,
    tensors_in,
    trial,
)
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from pycompile.errors import CompileWarning

LEAST_SHARE = 0.9  # of the operators that eager supports, in each way
SAMPLES_TRIED = 4
ILL_CONDITIONED_SLACK = 64  # times eager's own error


def seed_for(x):
    return torch.linspace(-1, 2, x.numel()).view(x.shape).to(x)


def batched(op, arguments, chance):
    """The first tensor always gets a batch, and the others by chance. Its members differ if they are floats."""
    leaves, structure = tree_flatten(arguments)
    places = [at for at, x in enumerate(leaves) if torch.is_tensor(x)]
    dims = {at: chance.choice([0, -1]) for at in places if at == places[0] or chance.random() < 0.6}
    for at, dim in dims.items():
        x = leaves[at].detach()
        members = [x * factor if x.is_floating_point() else x for factor in (1, 0.75, 0.5)]
        leaves[at] = torch.stack(members, dim).requires_grad_(leaves[at].requires_grad)

    def member(*leaves):
        args, kwargs = tree_unflatten(leaves, structure)
        return op(*args, **kwargs)

    in_dims = tuple(map(dims.get, range(len(leaves))))
    return torch.func.vmap(member, in_dims, randomness=chance.choice(["same", "different"])), (leaves, {})


def forward_over_reverse(op, arguments, chance):
    leaves, structure = tree_flatten(arguments)
    places = [at for at, x in enumerate(leaves) if torch.is_tensor(x) and x.requires_grad]

    def product(*leaves):
        def loss(variables):
            given = dict(zip(places, variables, strict=True))
            args, kwargs = tree_unflatten([given.get(at, x) for at, x in enumerate(leaves)], structure)
            results = [x for x in tensors_in(op(*args, **kwargs)) if x.is_floating_point()]
            return sum((x * x * seed_for(x)).sum() for x in results)

        variables = [leaves[at].clone() for at in places]
        return torch.func.jvp(torch.func.grad(loss), (variables,), ([seed_for(x) for x in variables],))

    return product, (tree_map_only(torch.Tensor, torch.Tensor.detach, leaves), {})


def with_slopes(function):
    """Gives gradients that have a history, which the judge then differentiates."""

    def slopes(*args, **kwargs):
        roots = [x for x in tensors_in(function(*args, **kwargs)) if x.requires_grad]
        variables = [x for x in tensors_in((args, kwargs)) if x.requires_grad]
        found = torch.autograd.grad(roots, variables, [x * seed_for(x) for x in roots], create_graph=True)
        return [x.contiguous() for x in found]

    return slopes


# What is made of the operator and its arguments before compiling, and what is wrapped around the compiled function.
WAYS = {
    "vmap": (batched, lambda function: function),
    "jvp-of-grad": (forward_over_reverse, lambda function: function),
    "create-graph": (lambda op, arguments, chance: (op, arguments), with_slopes),
}


def compare_unless_ill_conditioned(compiled, arguments, eager, exact):
    """Derivatives of factorizations magnify rounding, where eager may be lucky. Both precisions must then be near."""
    try:
        compare(compiled, arguments, eager, exact)
    except AssertionError as error:
        if "from float64" not in str(error):
            raise
        assert_accurate(dense(observe(compiled, arguments)), eager, exact, slack=ILL_CONDITIONED_SLACK, scale=1)
        torch.testing.assert_close(dense(observe(compiled, widened(arguments))), exact, rtol=1e-8, atol=1e-8)


def judge(name, way, seed=0, **options):
    """The operator's level, as `operator_sweep` names them. A difference from eager raises."""
    op, chance = operators()[name], random.Random(f"{name} {seed}")
    inside, outside = WAYS[way]
    torch.manual_seed(seed)
    if torch.float32 not in op.supported_dtypes("cpu"):
        return "skipped"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", CompileWarning)
        samples = [*map(arguments_of, op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd))]
        chance.shuffle(samples)
        samples.sort(key=lambda sample: not any(x.ndim > 1 and x.numel() > 1 for x in tensors_in(sample)))
        strided = (x for x in samples if {tensor.layout for tensor in tensors_in(x)} == {torch.strided})
        for sample in itertools.islice(strided, SAMPLES_TRIED):
            function, arguments = inside(op.op, sample, chance)
            if found := references(outside(function), arguments):
                with trial(way, arguments):
                    compare_unless_ill_conditioned(outside(compiled_afresh(function, **options)), arguments, *found)
                return operator_sweep.level_reached()
    return "skipped"


def verdict_of(options, case, seed):
    return operator_sweep.verdict_of(case, seed, lambda case, seed: judge(*case, seed, **options))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="operators as the database names them; all by default")
    parser.add_argument("--way", choices=WAYS, action="append", help="it may be repeated; all by default")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take only every Nth operator")
    parser.add_argument("--seed", type=int, default=0, help="picks other samples, and with --every other operators")
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--dynamic", action="store_true", help="compile with symbolic sizes")
    options = parser.parse_args()
    if unknown := set(options.names) - operators().keys():
        parser.error(f"the database has no {', '.join(sorted(unknown))}")
    names = options.names or list(operators())[options.seed % options.every :: options.every]
    tallies = {way: collections.Counter() for way in options.way or WAYS}
    judged = functools.partial(verdict_of, {"backend": options.backend, "dynamic": options.dynamic})
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("PYCOMPILE_CACHE_DIR", cache)
        for (name, way), verdict, note in operator_sweep.verdicts(
            itertools.product(names, tallies), options.seed, judged
        ):
            tallies[way][verdict] += 1
            print(f"{verdict:10}{way:13}{name} {note}", flush=True)
    has_failed = False
    for way, tally in tallies.items():
        supported = tally.total() - tally["skipped"]
        in_graph = tally["aten"] + tally["generated"]
        print(f"{way}: {in_graph} of {supported} in the graph; {dict(tally)}")
        has_failed |= in_graph < LEAST_SHARE * supported or not tally.keys() <= {*operator_sweep.LEVELS}
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
