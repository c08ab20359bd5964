"""Random tensor programs, each compiled once and then called at other sizes, with other scalars and shared memory."""

import contextlib
import functools
import gc
import os
import random
import re
import warnings

import pytest
import torch
from fuzz import tensor_programs
from fuzz.tensor_inputs import build_arguments
from fuzz.tensor_programs import MAX_ELEMENTS_WHEN_HUGE, REFUSALS, Rehearsal, Unfit
from fuzz.tensor_runs import BACKWARDS, Jitter, Run, Usage, assert_same_numbers, assert_same_structure, sharing
from fuzz.watching import listed_breaks, run_named
from helpers import unexcused_fallbacks

import pycompile

IS_INTERPRETED = os.environ.get("PYCOMPILE_TARGET") == "triton"  # which is too slow for huge sizes
BACKENDS = ("inductor", "prims", "aot_eager")
MAX_LINES = {"inductor": 12, "prims": 20, "aot_eager": 20}  # the C++ compiler takes most of the time
CUT_BEFORE_A_WRITE = "views that are still to be written"  # where one result feeds another; it may be on any line
ALIASING = re.compile(r"\.(expand|detach)\(")  # steps whose results alias in ways that a write cannot follow
WRITTEN_SINCE = "before a backward that must run it again"  # a documented limit of `create_graph`
READS_WHAT_IT_WRITES = "reads memory that it also writes"  # whose result may depend on the order of a loop
SPOILT_BACKWARD = "its backward fails"  # as a later write changes what the line has saved


class Trial:
    """One compiled program, and the calls that it has to get right."""

    def __init__(self, program, usage, device, **options):
        self.program, self.usage, self.device = program, usage, device
        self.eager, self.wide = program.function(), program.function(is_wide=True)
        self.compiled = pycompile.compile(self.eager, **options)

    def start(self, call):
        """Runs the compiled forward. Gives a function that runs the backward and judges both, or None."""
        try:
            rehearsal = Rehearsal(self.program, call, 2 * MAX_ELEMENTS_WHEN_HUGE)
        except Unfit:
            return None
        except REFUSALS as error:
            # On a GPU, a bad index ends the process, in eager too.
            return self._check_refusal(call, error) if self.device == "cpu" else None
        call = call._replace(device=self.device)
        usage = self._possible_usage(call, rehearsal)
        try:
            eager, independent_roots = self._run_eager(call, usage)
        except RuntimeError:  # a write has spoilt the backward, or eager lacks a derivative
            with self._skipping_missing_kernels():
                eager, independent_roots = self._run_eager(call, usage := Usage(None, None))
        print(call, usage)
        with listed_breaks() as breaks:
            got = Run(self.compiled, self.program, call, usage)
        self._check_breaks(call, breaks, rehearsal.values)

        def run_wide():
            return Run(self.wide, self.program, call, usage, is_wide=True).backward(independent_roots)

        @functools.cache
        def jittered():
            floats = [x.dtype for x in rehearsal.values if x.is_floating_point()]
            with Jitter(max(floats, key=lambda dtype: torch.finfo(dtype).eps)):
                return [run_wide() for _ in range(4)]

        def finish():
            print("judging", call)
            assert_same_structure(got, eager)
            try:
                got.backward(independent_roots)
            except RuntimeError as error:
                writes = any(line.step.writes for line in self.program.lines)  # perhaps to a later graph's input
                if usage.backward == "create_graph" and WRITTEN_SINCE in str(error) and writes:
                    return
                raise
            are_exact = [*map(self.program.is_exact, self.program.results), *[True] * (1 + len(self.program.inputs))]
            assert_same_numbers(got, eager, run_wide(), are_exact, jittered)
            ours, theirs = (run.arguments.others["runs"] for run in (got, eager))
            # Eager also recomputes what leads to an unused argument of a reentrant checkpoint, for no gradient.
            assert ours == theirs or (got.has_reentrant_checkpoint and ours < theirs), (
                "a checkpoint ran more or less often"
            )

        return finish

    @contextlib.contextmanager
    def _skipping_missing_kernels(self):
        """Programs are drawn on the CPU, which pools and multiplies in more dtypes than a GPU."""
        try:
            yield
        except RuntimeError as error:
            if self.device != "cpu" and "not implemented for '" in str(error):
                pytest.skip(str(error))
            raise

    def _run_eager(self, call, usage):
        run = Run(self.eager, self.program, call, usage)
        independent_roots = run.independent_roots()
        return run.backward(independent_roots), independent_roots

    def _possible_usage(self, call, rehearsal):
        usage = self.usage
        if "torch.func." in self.program.source():  # which eager refuses under a checkpoint's hooks
            usage = usage._replace(checkpoint=None)
        if (
            rehearsal.writes_an_input() or "runs.add_" in self.program.source()
        ):  # a recomputation would write again, up to where it stops
            usage = usage._replace(checkpoint=None)
        is_reentrant = usage.checkpoint == "reentrant" or "use_reentrant=True" in self.program.source()
        if usage.backward == "create_graph" and is_reentrant:  # which eager refuses
            usage = usage._replace(backward="together")
        return usage

    def _check_refusal(self, call, error):
        """Compiled code raises what eager does, and has made the same writes by then."""
        print(call, "raises", error)
        written = []
        for function in (self.compiled, self.eager):
            arguments = build_arguments(self.program.inputs, call)
            with pytest.raises(type(error)):
                function(*arguments.tensors, **arguments.others)
            written.append(arguments.tensors)
        torch.testing.assert_close(*written, rtol=0, atol=0)

    def _check_breaks(self, call, breaks, values):
        """A write may break if its tensor shares memory with another of the graph's inputs, its operand or itself."""
        lines = self.program.lines
        for found in breaks:
            if SPOILT_BACKWARD in found.message and any(later.step.writes for later in lines[found.line - 1 :]):
                continue
            *earlier, line = lines[: found.line - 1]
            is_own_operand = line.a != line.b and sharing([values[line.a], values[line.b]]) == [0, 0]
            if is_own_operand and READS_WHAT_IT_WRITES in found.message:
                continue
            is_resumed = pycompile.stats().graph_breaks > 1  # views are inputs after a break, in this call or another
            may_share = call.sharing or is_resumed or any(x.step.may_break or ALIASING.search(x.text) for x in earlier)
            assert line.step.may_break or (line.step.writes and may_share) or CUT_BEFORE_A_WRITE in found.message, found

    def check_counters(self):
        stats = pycompile.stats()
        assert stats.graphs and not stats.eager_frames, stats
        lines = self.program.lines
        allowed = {name for line in lines for name in line.step.fallbacks}
        if any(view in line.text for line in lines for view in (".unfold(", ".expand(")):  # which have no inverse
            allowed.add("pycompile.autograd.views.write_strided")
        if any("full_like" in line.text for line in lines) and torch.uint8 in {x.dtype for x in self.program.inputs}:
            allowed.add("aten.full_like.default")  # ATen wraps a negative value around
        if self.device != "cpu" and any("[torch.arange(len(" in line.text for line in lines):
            allowed.add("aten._to_copy.default")  # those indices are made on the CPU
        assert set(unexcused_fallbacks()) <= allowed, stats


def later_calls(rng, program, example, dynamic):
    if dynamic is False:
        return [example._replace(seed=example.seed + 1)]
    calls = [tensor_programs.varied(rng, program, example, tensor_programs.odd_sizes(rng, example.sizes))]
    wants_huge, wants_tiny = rng.random() < 0.4, rng.random() < 0.4
    huge = tensor_programs.huge_sizes(rng, program, example) if wants_huge else None
    if huge:
        calls += [tensor_programs.varied(rng, program, calls[0], huge)][IS_INTERPRETED:]
    if wants_tiny:
        calls.append(tensor_programs.varied(rng, program, calls[0], tensor_programs.tiny_sizes(rng, example.sizes)))
    return calls


def check_program(seed, device="cpu", backends=BACKENDS):
    rng = random.Random(seed)
    options = {"backend": rng.choice(backends), "dynamic": rng.choice([True, True, True, True, None, False, False])}
    program, example = tensor_programs.random_program(rng, MAX_LINES[options["backend"]], seed % 5 == 4)
    if options["backend"] == "aot_eager" and "checkpoint(" in program.source() and seed % 2:
        options["backend"] = "eager"  # the only one that runs a checkpoint as it is
    usage = Usage(rng.choice(BACKWARDS), rng.choice([*[None] * 8, "reentrant", "non-reentrant", "non-reentrant"]))
    calls = [example, *later_calls(rng, program, example, options["dynamic"])]
    print(program.source(), *program.inputs, options, sep="\n")
    trial = Trial(program, usage, device, **options)
    started = filter(None, map(trial.start, calls))
    for finish in list(started) if rng.random() < 0.3 else started:  # at times, all forwards precede all backwards
        finish()
    trial.check_counters()


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Full collections would otherwise go through all of torch, again and again."""
    gc.freeze()
    yield
    gc.unfreeze()


def check_quietly(seed, *arguments):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch|<string>|fuzz")
        warnings.filterwarnings("ignore", "There is a performance drop")  # of vmap, which tracing gives too
        run_named(f"tensor program {seed}", check_program, seed, *arguments)


def test_tensor_programs(program_seed):
    check_quietly(program_seed)
