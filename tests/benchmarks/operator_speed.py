"""Times each operator of torch's database that has generated code, alone and at a large size, beside eager.

An operator's samples are enlarged until one takes eager long enough to time. Views, and operators whose samples fit
only their own sizes, are left out. It fails if any is below the floor.
"""

import argparse
import contextlib
import gc
import itertools
import math
import os
import random
import statistics
import sys
import time
import warnings
from pathlib import Path

# Unbound, the two threads of a region at times share a core for seconds, and any call then takes a time slice.
os.environ.setdefault("OMP_PROC_BIND", "true")

import torch
from torch.utils._pytree import tree_map_only

sys.path.insert(0, str(Path(__file__).parents[1]))
from operator_sweep import arguments_of, compiled_afresh, operators, read_floor, tensors_in

import pycompile

FLOOR = 0.9  # times eager's speed
ELEMENTS = 1 << 19  # of the largest operand or result
SHORTEST, LONG_ENOUGH = 20e-6, 500e-6  # seconds that eager must take, and at which operands stop growing
SAMPLES = 6
ROUNDS, SECOND_LOOK = 3, 15  # the second is for an operator that seems slow
ROUND = 0.01  # seconds. Fewer rounds are run if they take longer.


def repeated(arguments, sizes, times):
    return tree_map_only(torch.Tensor, lambda x: x.repeat([times if n in sizes else 1 for n in x.shape]), arguments)


def enlarged(function, arguments, sizes):
    """The arguments with each dimension of one of these sizes repeated, until an operand or a result is large."""

    def counts(times):
        args, kwargs = repeated(arguments, sizes, times)
        return [x.numel() for x in tensors_in((args, kwargs, function(*args, **kwargs)))]

    growths = [(small, math.log2(large / small)) for small, large in zip(counts(2), counts(4), strict=True)]
    for elements in (ELEMENTS // 64, ELEMENTS // 8, ELEMENTS):  # the work of a product grows faster than its operands
        times = min(2 * (elements / count) ** (1 / power) for count, power in growths if power > 0)
        larger = repeated(arguments, sizes, max(int(times), 1))
        if min(seconds(function, larger) for _ in range(2)) > LONG_ENOUGH:
            break
    return larger


def seconds(function, arguments):
    start = time.perf_counter()
    function(*arguments[0], **arguments[1])
    return time.perf_counter() - start


def large_arguments(op, dtype):
    """Samples of two or more dimensions come first, and for each, the enlargement of all of them."""
    samples = [arguments_of(sample) for sample in itertools.islice(op.sample_inputs("cpu", dtype), 4 * SAMPLES)]
    random.Random(0).shuffle(samples)
    samples.sort(key=lambda each: -min(max((sum(n > 1 for n in x.shape) for x in tensors_in(each)), default=0), 2))
    for sample in samples[:SAMPLES]:
        sizes = [*dict.fromkeys(size for x in tensors_in(sample) for size in x.shape if size > 1)]
        for chosen in (sizes, *[[size] for size in sizes[:2]]):
            with contextlib.suppress(Exception):  # eager refuses most of these, and an empty tensor cannot grow
                arguments = enlarged(op.op, sample, chosen)
                if min(seconds(op.op, arguments) for _ in range(2)) > SHORTEST:
                    return arguments
    return None


def best_times(functions, arguments, rounds):
    """The functions take turns. Each runs twice in a row, so that it also meets caches as it leaves them."""
    times, start = [], time.perf_counter()
    while len(times) < rounds and time.perf_counter() - start < rounds * ROUND:
        times.append([min(seconds(function, arguments) for _ in range(2)) for function in functions])
    return [min(column) for column in zip(*times, strict=True)]


def measure(op, dtype):
    """Eager's seconds, those of compiled code and the operands' shapes, or None."""
    torch.manual_seed(0)
    if dtype not in op.supported_dtypes("cpu") or not (arguments := large_arguments(op, dtype)):
        return None
    compiled = compiled_afresh(op.op)
    seconds(compiled, arguments)
    if pycompile.stats().eager_frames:
        raise RuntimeError(f"{op.full_name} ran in eager")
    eager, ours = best_times((op.op, compiled), arguments, ROUNDS)
    if eager < FLOOR * ours:
        eager, ours = best_times((op.op, compiled), arguments, SECOND_LOOK)
    return (eager, ours, [list(x.shape) for x in tensors_in(arguments)]) if eager > SHORTEST else None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="operators as the database names them; all generated ones by default")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float64"])
    options = parser.parse_args()
    generated = [name for name, level in read_floor()["levels"].items() if level == "generated" and name in operators()]
    if unknown := set(options.names) - operators().keys():
        parser.error(f"the database has no {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    gc.freeze()  # collections would spend most of their time on the database
    ratios = {}
    for dtype, name in itertools.product(options.dtypes, options.names or generated):
        if found := measure(operators()[name], getattr(torch, dtype)):
            eager, ours, shapes = found
            ratios[f"{name} in {dtype}"] = eager / ours
            print(
                f"{eager / ours:6.2f}x {name} {dtype}: {1e6 * ours:.0f} us, eager {1e6 * eager:.0f}, {shapes}",
                flush=True,
            )
    slow = [name for name, ratio in ratios.items() if ratio < FLOOR]
    mean = statistics.geometric_mean(ratios.values()) if ratios else math.nan
    print(f"{len(ratios)} timed, {mean:.2f}x eager in geometric mean, {len(slow)} below {FLOOR}x: {', '.join(slow)}")
    return int(bool(slow) or not ratios)


if __name__ == "__main__":
    sys.exit(main())
