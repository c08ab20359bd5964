"""Calls that seed, save or restore the CPU's generator. They are made after the graph, so it must draw before them."""

from __future__ import annotations

import torch

from pycompile.capture.interpreter.heap import Effect
from pycompile.capture.interpreter.numbers import fits_64_bits, peek
from pycompile.capture.interpreter.trace import Trace
from pycompile.capture.interpreter.values import Unread
from pycompile.capture.proxies import DispatchOff
from pycompile.capture.registry import handler, named_handler
from pycompile.errors import Unsupported


def _after_the_graph(t: Trace, effect: Effect) -> None:
    t.heap.effects.append(effect)
    if t.recorder.no_draws is None:
        t.recorder.no_draws = t.break_here("the random generator is seeded, saved or restored before a draw")


@named_handler("torch.random", "manual_seed")
def manual_seed(t: Trace, seed: object) -> object:
    seed = peek(t, seed)
    if type(seed) not in (int, torch.SymInt) or not fits_64_bits(seed):
        raise Unsupported("the seed is not a small integer")
    _after_the_graph(t, Effect(torch.random.manual_seed, (seed,)))
    return t.call(getattr, t.heap.track_external(torch), "default_generator")


@named_handler("torch.random", "get_rng_state")
def get_rng_state(t: Trace) -> Unread:
    state = Unread(lambda: (torch.random.get_rng_state, ()), t.break_here("the random generator's state is used"), None)
    t.heap.seal(state, state.refuse)
    _after_the_graph(t, Effect(id, (state,)))  # which reads it in its place among the others
    return state


@named_handler("torch.random", "set_rng_state")
def set_rng_state(t: Trace, new_state: object) -> None:
    if type(new_state) is not Unread or new_state.flag is not None:  # any other might be refused, too late
        raise Unsupported("the random generator is given a state from outside the graph")
    _after_the_graph(t, Effect(torch.random.set_rng_state, (new_state,)))


# Libraries save and restore the state with these, to hide it from modes and transforms.


@handler(torch._C._DisableTorchDispatch, torch._C._DisableFuncTorch)
def turn_dispatch_off(t: Trace) -> DispatchOff:
    """Like torch's, it takes effect when it is made, and not when it is entered."""
    block = t.note_created(DispatchOff(t.recorder.no_calls))
    t.recorder.no_calls = t.break_here("a torch call is made with a part of the dispatcher turned off")
    return block


@handler(DispatchOff.__exit__)
def turn_dispatch_on(t: Trace, block: DispatchOff, *error: object) -> None:
    t.recorder.no_calls = block.before
