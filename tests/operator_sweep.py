"""A sweep of torch's operator database (OpInfo) through the compiler. `ci/operators` runs it whole.

For each operator a few seeded samples are compared with eager: values, judged against float64, strides, gradients and
the inputs afterwards. Its `error_inputs` must raise what eager raises. The operator then has a level:

    generated  one graph, with no call of ATen for want of a lowering
    aten       one graph
    split      right, after a graph break
    skipped    no sample that eager accepts

`operator_floor.json` records the levels. None may fall, and `--raise-floor` records those that have risen.

With `--sizes`, the sweep instead tells whether one graph of an operator serves several sizes (symbolic) or not
(specialized). Only those that the floor lists may be specialized.

With `--device cuda`, the samples are on the GPU, every dtype goes through generated code, and the floor does not apply.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import copy
import faulthandler
import functools
import gc
import json
import multiprocessing
import os
import random
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from accuracy import assert_accurate, widened
from helpers import assert_same, exit_if_broken, forget_stored_variants, gradients, significant_strides
from torch.utils._pytree import tree_leaves, tree_map_only

import pycompile
from pycompile.errors import CompileWarning

LEVELS = ("skipped", "split", "aten", "generated")
FLOOR = Path(__file__).with_name("operator_floor.json")
TORCH = ".".join(torch.__version__.split(".")[:2])  # samples differ between releases, so a floor holds for one
OTHER_DTYPES = (torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int8, torch.bool)
MAGNITUDES = (1e20, 1e-25)  # their squares leave float32
CASTS_TO_INTEGERS = ("byte", "char", "short", "int", "long")  # a GPU has several answers for a float out of range
MAX_ELEMENTS = 100_000
MAX_ERROR_INPUTS = 20
DTYPES_PER_OPERATOR = 3  # of the other ones
SECONDS_PER_OPERATOR = 300
RANDOM_STATE = {"cpu": torch.get_rng_state, "cuda": torch.cuda.get_rng_state}


@functools.cache
def operators():
    """By name. Those whose results are uninitialized memory are left out."""
    from torch.testing._internal import common_methods_invocations as database  # which takes seconds

    # The database seeds the generator inside each random operator, which would be a graph break. `observe` seeds it.
    database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    return {op.full_name: op for op in database.op_db if "empty" not in op.name and "resize" not in op.name}


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def arguments_of(sample):
    return (sample.input, *sample.args), sample.kwargs


def copied(arguments):
    """With the same gaps, offsets and shared memory."""
    copies = copy.deepcopy(tree_map_only(torch.Tensor, torch.Tensor.detach, arguments))
    for new, old in zip(tensors_in(copies), tensors_in(arguments), strict=True):
        new.requires_grad_(old.requires_grad)
    return copies


def observe(function, arguments):
    """The result, the inputs afterwards, and the gradients."""
    args, kwargs = copied(arguments)
    torch.manual_seed(0)
    result = function(*args, **kwargs)
    return result, tensors_in((args, kwargs)), gradients(result, (args, kwargs))


def dense(observed):
    return tree_map_only(torch.Tensor, lambda x: x if x.layout == torch.strided else x.detach().to_dense(), observed)


def has_drawn(device):
    """Whether a random number has been drawn since `observe` seeded the generator."""
    state = RANDOM_STATE[device]()
    torch.manual_seed(0)
    return not torch.equal(state, RANDOM_STATE[device]())


def references(function, arguments):
    """What eager gives, and gives in float64. None if it refuses the arguments, or does not repeat itself."""
    try:
        eager = dense(observe(function, arguments))
        is_random = has_drawn("cuda" if any(x.is_cuda for x in tensors_in(eager)) else "cpu")
        assert_accurate(dense(observe(function, arguments)), eager, widened(eager))
    except Exception:
        return None
    with contextlib.suppress(Exception):
        exact = dense(observe(function, widened(arguments)))
        if not is_random and [x.shape for x in tensors_in(exact)] == [x.shape for x in tensors_in(eager)]:
            return eager, exact
    return eager, widened(eager)


def largest_magnitude(value):
    floats = [x.detach() for x in tensors_in(value) if (x.is_floating_point() or x.is_complex()) and x.numel()]
    return max((float(x.abs().nan_to_num(0, 0, 0).max()) for x in floats), default=1)


def is_finite(observed):
    return all(x.isfinite().all() for x in tensors_in(observed))


def compare(compiled, arguments, eager, exact):
    got = dense(observe(compiled, arguments))
    # Sums of samples cancel, so errors go by the size of the terms. Gradients are seeded with numbers of about 1.
    scale = min(largest_magnitude(eager[1]), 10)
    has_judge = not all(map(torch.equal, tensors_in(widened(eager[2])), tensors_in(exact[2])))
    gradient_scale = max(scale, 1, 1 if has_judge else largest_magnitude(eager[2]))  # eager's own error is unknown
    roundings = 4 if any(x.dtype in (torch.float16, torch.bfloat16) for x in tensors_in(eager)) else 32
    assert_accurate(got[:2], eager[:2], exact[:2], roundings=roundings, scale=scale)
    assert_accurate(got[2], eager[2], exact[2], roundings=roundings, scale=gradient_scale)
    for ours, theirs in zip(tensors_in(got[0]), tensors_in(eager[0]), strict=True):
        if theirs._is_view() or theirs.stride() == torch.empty_like(theirs).stride():  # a new tensor gets no gaps
            assert significant_strides(ours) == significant_strides(theirs), f"{ours.stride()}, not {theirs.stride()}"
        assert ours.requires_grad == theirs.requires_grad, "requires_grad differs"


def compiled_afresh(function, **options):
    pycompile.reset()
    forget_stored_variants()
    return pycompile.compile(lambda *args, **kwargs: function(*args, **kwargs), eager_random=True, **options)


def level_reached():
    stats = pycompile.stats()
    return "split" if stats.graph_breaks or stats.eager_frames else "aten" if stats.fallbacks else "generated"


@contextlib.contextmanager
def trial(name, arguments):
    """Adds to a failure what was tried."""
    try:
        yield
    except Exception as error:
        brief = tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}/{list(x.stride())}", arguments)
        raise AssertionError(f"{name} on {brief}: {type(error).__name__}: {error}") from error


def usable_samples(op, dtype, chance, change, device):
    """The arguments and references of the samples that eager accepts, in a seeded order."""
    if dtype not in op.supported_dtypes(device):
        return
    is_inexact = dtype.is_floating_point or dtype.is_complex
    differentiable = is_inexact and op.supports_autograd and dtype in op.supported_backward_dtypes(device)
    samples = list(op.sample_inputs(device, dtype, requires_grad=differentiable))
    chance.shuffle(samples)
    # A sample that has a matrix comes first, as it exercises more than one with a single element or none.
    samples.sort(key=lambda sample: not any(x.ndim > 1 and x.numel() > 1 for x in tensors_in(arguments_of(sample))))
    for sample in samples:
        with contextlib.suppress(RuntimeError, ValueError):  # sparse tensors have no strides to change
            sample = change(sample)
        arguments = arguments_of(sample)
        if not divides_by_zero(op.op, arguments) and (found := references(op.op, arguments)):
            yield arguments, *found


def resized(arguments, old, new):
    """The arguments with each dimension of size `old` made `new`, by repeating or dropping slices in order."""

    def resize(x):
        result = x.detach()
        for dim in (dim for dim, size in enumerate(x.shape) if size == old):
            result = result.index_select(dim, torch.arange(new, device=x.device) * old // new)
        return result.requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, resize, arguments)


def first_size(arguments):
    """The one to change, if there is any."""
    tensors = tensors_in(arguments)
    if any(x.layout != torch.strided for x in tensors):
        return None
    return next((size for x in tensors for size in x.shape if size > 1), None)


def far_sizes(arguments):
    """The arguments at an odd size, at one up to a thousand times larger, and at sizes 2 and 1."""
    tensors = tensors_in(arguments)
    if not (old := first_size(arguments)):
        return

    def fits(new):
        return all(x.numel() * (new / old) ** x.shape.count(old) <= MAX_ELEMENTS for x in tensors)

    largest = next((old * factor for factor in (1000, 100, 10) if fits(old * factor)), old)
    yield from (resized(arguments, old, new) for new in (2 * old + 1, largest, 2, 1) if new != old)


def first_sample(op, dtype, chance, change=lambda sample: sample, device="cpu"):
    return next(usable_samples(op, dtype, chance, change, device), None)


def error_on_host(function, arguments):
    """What a call for a GPU raises on the CPU, if anything."""
    if any(x.is_cuda for x in tensors_in(arguments)):
        return error_of(function, tree_map_only(torch.Tensor, lambda x: x.detach().cpu().clone(), arguments))
    return None


def is_safe(function, arguments):
    """Whether made-up arguments may be tried. On a GPU, a bad index or probability would end the process."""
    return error_on_host(function, arguments) is None


def divides_by_zero(function, arguments):
    """Integers that do so on a GPU raise nothing, and their result is undefined."""
    has_floats = any(x.is_floating_point() or x.is_complex() for x in tensors_in(arguments))
    return not has_floats and "ZeroDivisionError" in str(error_on_host(function, arguments))


def check_sample(name, op, sample, **options):
    compiled = compiled_afresh(op.op, **options)
    with trial(name, sample[0]):
        compare(compiled, *sample)
    return compiled


def check_symbolic(op, sample, backend):
    """One graph at several sizes. It stops once a size needs another graph, as the rest would test nothing new."""
    compiled = check_sample("symbolic", op, sample, dynamic=True, backend=backend)
    graphs = pycompile.stats().graphs
    for arguments in far_sizes(sample[0]):
        found = pycompile.stats().graphs == graphs and is_safe(op.op, arguments) and references(op.op, arguments)
        if found and (is_finite(found[0]) or not is_finite(sample[1])):  # resizing may make a matrix singular
            with trial("resized", arguments):
                compare(compiled, arguments, *found)


def check_magnitudes(op, arguments, backend):
    """Where eager accumulates in a wider type and so keeps huge or tiny values, compiled code must too."""
    compiled = compiled_afresh(op.op, backend=backend)
    for magnitude in MAGNITUDES:
        scaled = tree_map_only(torch.Tensor, functools.partial(_scaled, magnitude), arguments)
        found = is_safe(op.op, scaled) and references(op.op, scaled)
        if found and is_finite(found[0]):
            with trial(f"times {magnitude}", scaled):
                compare(compiled, scaled, *found)


def _scaled(magnitude, x):
    return x.detach() * magnitude if x.dtype == torch.float32 else x.detach()


def error_of(function, arguments):
    try:
        function(*arguments[0], **arguments[1])
    except Exception as error:
        return error
    return None


def check_errors(op, chance):
    """Each bad call raises eager's exception, whether its result is used or not."""

    def unused(*args, **kwargs):
        op.op(*args, **kwargs)
        return torch.ones(2) * 2

    errors = list(op.error_inputs("cpu")) if op.error_inputs_func else []
    for error in chance.sample(errors, min(len(errors), MAX_ERROR_INPUTS)):
        arguments = arguments_of(error.sample_input)
        if wanted := error_of(op.op, arguments):
            for name, function in (("bad input", op.op), ("bad input, unused", unused)):
                with trial(name, arguments):
                    got = error_of(compiled_afresh(function), arguments)
                    assert type(got) is type(wanted), f"it raises {type(got)}, and eager {type(wanted)}"


def judge(name, seed=0, device="cpu"):
    """The operator's level. A difference from eager raises.

    On the CPU only the first two samples go through generated code, as the C++ compiler would take most of the time.
    """
    op, chance = operators()[name], random.Random(f"{name} {seed}")
    torch.manual_seed(seed)
    dtypes = [x for x in (torch.float32, *OTHER_DTYPES) if x in op.supported_dtypes(device)] or [torch.complex64]
    draw = functools.partial(first_sample, op, chance=chance, device=device)
    backend = "prims" if device == "cpu" else "inductor"
    with warnings.catch_warnings(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", CompileWarning)
        if device == "cpu":
            check_errors(op, chance)
        if not (sample := draw(dtypes[0])):
            return "skipped"
        check_sample("static", op, sample)
        level = level_reached()
        if with_gaps := draw(dtypes[0], change=lambda sample: sample.noncontiguous()):
            check_symbolic(op, with_gaps, "inductor" if level == "generated" else backend)
        if level == "generated":  # ATen's kernels need no judging
            if device == "cpu" or name not in CASTS_TO_INTEGERS:
                check_magnitudes(op, sample[0], backend)
            for dtype in chance.sample(dtypes[1:], min(len(dtypes) - 1, DTYPES_PER_OPERATOR)):
                if other := draw(dtype):
                    check_sample("primitives", op, other, backend=backend)
            if other := draw(torch.complex64, change=lambda sample: sample.noncontiguous()):
                check_sample("complex", op, other)
    return level


def judge_sizes(name, seed=0):
    """Whether the last of several growing sizes still needs a new graph. The first may, as a sample's are special."""
    op, chance = operators()[name], random.Random(f"{name} {seed}")
    torch.manual_seed(seed)
    dtype = next((x for x in (torch.float32, *OTHER_DTYPES) if x in op.supported_dtypes("cpu")), torch.complex64)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", CompileWarning)
        if not (sample := first_sample(op, dtype, chance)) or not (old := first_size(sample[0])):
            return "skipped"
        compiled = check_sample("symbolic", op, sample, dynamic=True, backend="prims")
        if level_reached() == "split":
            return "skipped"
        graphs = []
        for arguments in (resized(sample[0], old, old * factor) for factor in (3, 5, 7)):
            if found := references(op.op, arguments):
                with trial("resized", arguments):  # repeated slices make ties, among which gradients may differ
                    assert_same(dense(observe(compiled, arguments))[0], found[0][0], strides=False)
                graphs.append(pycompile.stats().graphs)
    return "skipped" if len(graphs) < 2 else "symbolic" if graphs[-1] == graphs[-2] else "specialized"


def read_floor():
    return json.loads(FLOOR.read_text(encoding="utf-8"))


def recorded_level(name):
    floor = read_floor()
    return floor["levels"].get(name, LEVELS[0]) if floor["torch"] == TORCH else LEVELS[0]


def may_specialize(name):
    floor = read_floor()
    return floor["torch"] != TORCH or name in floor.get("specialized", ())


def is_below(level, other):
    return LEVELS.index(level) < LEVELS.index(other)


def verdict_of(name, seed, judge=judge):
    """A level or "wrong", and a note."""
    operators()
    gc.freeze()  # collections would spend most of their time on the database
    faulthandler.enable()
    faulthandler.dump_traceback_later(SECONDS_PER_OPERATOR, exit=True)
    try:
        return judge(name, seed), ""
    except Exception as error:
        return "wrong", " ".join(str(error).split())[:1000]
    finally:
        faulthandler.cancel_dump_traceback_later()
        if torch.cuda.is_initialized():
            exit_if_broken("cuda")


def verdicts(names, seed, verdict_of=verdict_of, jobs=1):
    """Each name with its verdict and note, in order. They come from child processes, which are replaced if they die."""
    new_child = functools.partial(concurrent.futures.ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    idle = [new_child() for _ in range(jobs)]

    def ask(name):
        child = idle.pop()
        try:
            return name, *child.submit(verdict_of, name, seed).result()
        except concurrent.futures.BrokenExecutor:
            child = new_child()
            return name, "crash", "the process died or hung"
        finally:
            idle.append(child)

    with concurrent.futures.ThreadPoolExecutor(jobs) as threads:
        yield from threads.map(ask, names)
    for child in idle:
        child.shutdown()


def raise_floor(levels):
    floor = read_floor()
    risen = {name: level for name, level in levels.items() if not is_below(level, floor["levels"].get(name, LEVELS[0]))}
    text = json.dumps(floor | {"torch": TORCH, "levels": floor["levels"] | risen}, indent=0, sort_keys=True)
    FLOOR.write_text(text + "\n", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="operators as the database names them; all by default")
    parser.add_argument("--seed", type=int, default=0, help="picks other samples; the floor is for seed 0")
    parser.add_argument("--raise-floor", action="store_true", help="record the levels that have risen")
    parser.add_argument("--sizes", action="store_true", help="report the operators that specialize a size")
    parser.add_argument("--device", choices=RANDOM_STATE, default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="processes at work at once")
    options = parser.parse_args()
    has_floor = not options.seed and options.device == "cpu"
    if unknown := set(options.names) - operators().keys():
        parser.error(f"the database has no {', '.join(sorted(unknown))}")
    if options.raise_floor and not has_floor:
        parser.error("the floor is for seed 0 on the CPU")
    if options.sizes and options.device != "cpu":
        parser.error("--sizes is for the CPU")
    found = {}
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("PYCOMPILE_CACHE_DIR", cache)
        chosen = judge_sizes if options.sizes else functools.partial(judge, device=options.device)
        judged = functools.partial(verdict_of, judge=chosen)
        for name, verdict, note in verdicts(options.names or operators(), options.seed, judged, options.jobs):
            if verdict == "specialized" and has_floor and not may_specialize(name):
                verdict, note = "fallen", "from symbolic to specialized"
            if verdict in LEVELS and has_floor and not options.sizes and is_below(verdict, recorded_level(name)):
                verdict, note = "fallen", f"from {recorded_level(name)} to {verdict}"
            found[name] = verdict
            print(f"{verdict:12}{name} {note}", flush=True)
    tally = collections.Counter(found.values())
    print(f"{len(found)} operators: " + ", ".join(f"{count} {verdict}" for verdict, count in tally.most_common()))
    if options.raise_floor:
        raise_floor({name: verdict for name, verdict in found.items() if verdict in LEVELS})
    return int(not tally.keys() <= {*LEVELS, "symbolic", "specialized"})


if __name__ == "__main__":
    sys.exit(main())
