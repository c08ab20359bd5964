"""A sweep of torch's operator database for the sizes that an export accepts. It builds no code.

Each operator's samples are captured with every size dynamic. At other small sizes that meet the export's conditions,
eager must accept the call, and give the shapes that the export would. The operator is then:

    checked    so at one or more sizes besides a sample's
    fixed      exported for its samples' sizes alone
    skipped    not exportable
"""

import argparse
import collections
import contextlib
import itertools
import random
import sys
import warnings

import operator_sweep
import torch
from operator_sweep import arguments_of, error_of, operators, tensors_in, trial
from torch._ops import OpOverload

from pycompile.errors import Unsupported
from pycompile.exporting.capturing import capture_whole
from pycompile.exporting.examples import Example
from pycompile.exporting.variants import serves, solved_shapes
from pycompile.prims import ops
from pycompile.symbolic import expr

SAMPLES = 4  # of each operator
POINTS = 40  # for each sample
VERDICTS = ("skipped", "fixed", "checked")


def call_at(example, shapes):
    """With values that no operator refuses: indices are 0, and probabilities a half."""
    inputs, args, kwargs = example.call_with(shapes)
    for x in inputs:
        x.fill_(0.5 if x.is_floating_point() else 0)
    return args, kwargs


def exportable(op, sample):
    with contextlib.suppress(Unsupported, ValueError):
        example = Example(lambda *args, **kwargs: op.op(*args, **kwargs), *arguments_of(sample))
        if not error_of(op.op, call_at(example, example.shapes)):
            whole = capture_whole(example, example.shapes, True)
            if not any(isinstance(node.target, OpOverload) for node in whole.graph.nodes):
                return example, whole
    return None


def check_sample(op, example, whole, chance):
    """Whether it could check a size besides the sample's."""
    solved = solved_shapes(whole)
    symbols = sorted({symbol for shape in solved for size in shape for symbol in expr.symbols(size)})
    checks_indices = any(node.target is ops.bounds_check for node in whole.graph.nodes)  # when it runs
    tried = {example.shapes}
    for _ in range(POINTS):
        moved = chance.sample(symbols, chance.randint(min(len(symbols), 1), len(symbols)))
        point = {x: chance.choice([2, 3, 4, 5, x.hint + 1, 2 * x.hint]) if x in moved else x.hint for x in symbols}
        shapes = tuple(tuple(expr.evaluate(size, point) for size in shape) for shape in solved)
        if shapes not in tried and serves(whole, shapes):
            tried.add(shapes)
            arguments = call_at(example, shapes)
            if checks_indices and isinstance(error_of(op.op, arguments), IndexError):
                continue
            with trial(f"exported for {example.shapes},", arguments):
                wanted = [[*x.shape] for x in tensors_in(op.op(*arguments[0], **arguments[1]))]
                ours = dict(zip(itertools.chain(*whole.sizes), itertools.chain(*shapes), strict=True))
                values = {symbol: expr.evaluate(size, ours) for symbol, size in whole.values.items()}
                got = [[expr.evaluate(size, values) for size in meta.shape] for _, meta in whole.outputs]
                assert got == wanted, f"the shapes are {got}, not {wanted}"
    return len(tried) > 1


@torch.no_grad()
def judge(name, seed=0):
    op, chance = operators()[name], random.Random(f"{name} {seed}")
    torch.manual_seed(seed)
    dtype = next((x for x in (torch.float32, torch.int64) if x in op.supported_dtypes("cpu")), None)
    with warnings.catch_warnings(action="ignore"):
        samples = op.sample_inputs("cpu", dtype) if dtype else []
        samples = [x for x in samples if operator_sweep.first_size(arguments_of(x))]
        found = (exportable(op, sample) for sample in chance.sample(samples, min(len(samples), SAMPLES)))
        checked = [check_sample(op, *each, chance) for each in found if each]
    return "checked" if any(checked) else "fixed" if checked else "skipped"


def verdict_of(name, seed):
    return operator_sweep.verdict_of(name, seed, judge)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="operators as the database names them; all by default")
    parser.add_argument("--seed", type=int, default=0, help="picks other samples and sizes")
    options = parser.parse_args()
    tally = collections.Counter()
    for name, verdict, note in operator_sweep.verdicts(options.names or operators(), options.seed, verdict_of):
        tally[verdict] += 1
        print(f"{verdict:12}{name} {note}", flush=True)
    print(f"{tally.total()} operators: " + ", ".join(f"{count} {verdict}" for verdict, count in tally.most_common()))
    return not tally.keys() <= {*VERDICTS}


if __name__ == "__main__":
    sys.exit(main())
