"""The submodules that a compiled module's other methods call."""

import inspect
import threading

import pytest
import torch
from helpers import assert_compiled, assert_same, check_story
from torch import nn

import pycompile


class Block(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.linear, self.compiled_calls = nn.Linear(4, width), []

    def forward(self, x):
        self.compiled_calls.append(pycompile.is_compiling())
        return self.linear(x).tanh()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.layers = Block(), nn.ModuleList([Block() for _ in range(20)])

    def forward(self, x):
        return self.encode(x) * 2

    def encode(self, x):
        return self.encoder(x)

    def run(self, action, *args):
        return action(self, *args)

    def stream(self, x):
        while x is not None:
            x = yield self.encoder(x)
        return "done"

    async def answer(self, x):
        return self.encoder(x)

    async def answers(self, x):
        yield self.encoder(x)


class Adapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Model()

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.inner, name)

    def forward(self, x):
        return self.encode(x) + 1


X = torch.linspace(-1, 1, 8).view(2, 4)
WAYS = {
    "attribute": lambda model: model.encoder(X),
    "forward": lambda model: model.encoder.forward(X),
    "children": lambda model: next(model.children())(X),
    "callback": lambda model: list(map(model.encoder, [X])),
    "other method": lambda model: model.encode(X),
}


@pytest.mark.parametrize("way", WAYS)
def test_they_run_compiled_however_they_are_reached_and_the_original_does_not(way):
    plain = Model()
    compiled = pycompile.compile(plain)
    assert_same(compiled.run(WAYS[way]), plain.run(WAYS[way]))
    assert compiled.encoder is plain.encoder and type(plain.encoder) is Block
    compiled.encoder(X)
    assert plain.encoder.compiled_calls == [True, False, False]
    assert_compiled()


def test_layers_of_one_kind_share_a_graph_and_other_kinds_do_not_reach_the_limit():
    def story(compile):
        plain = Model()
        plain.layers.extend(Block(width) for width in (5, 6))
        y = compile(plain, recompile_limit=1).run(lambda model: sum(layer(X).sum() for layer in model.layers))
        return y, torch.autograd.grad(y, list(plain.layers.parameters()))

    check_story(story, graphs=3)


def test_other_modules_and_disabled_functions_stay_in_eager():
    plain, stranger = Model(), Block()
    compiled = pycompile.compile(plain)
    compiled.run(lambda model: stranger(model.encoder(X)))
    compiled.run(lambda model: pycompile.disable(model.encode)(X))
    with pycompile.set_stance("force_eager"):
        compiled.encode(X)
    assert stranger.compiled_calls == [False] and plain.encoder.compiled_calls == [True, False, False]
    assert_compiled()


def test_another_thread_runs_the_original_in_eager_meanwhile():
    def action(model):
        thread = threading.Thread(target=plain.encode, args=(X,))
        thread.start()
        thread.join()
        return model.encoder(X)

    plain = Model()
    assert_same(pycompile.compile(plain).run(action), plain.encode(X))
    assert plain.encoder.compiled_calls == [False, True, False]
    assert_compiled()


def test_a_generator_is_watched_only_while_it_runs():
    plain = Model()
    stream = pycompile.compile(plain).stream(X)
    assert_same([next(stream), plain.encoder(X), stream.send(-X)], [plain.encoder(x) for x in (X, X, -X)])
    assert plain.encoder.compiled_calls[:3] == [True, False, True]
    with pytest.raises(StopIteration, match="done"):
        next(stream)
    assert_compiled()


@pytest.mark.parametrize("kind", [Model, Adapter])
@pytest.mark.parametrize("name", ["encode", "stream", "answer", "answers"])
def test_inspect_tells_generators_and_coroutines_as_on_the_model(kind, name):
    questions = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction, inspect.signature
    ours, theirs = getattr(pycompile.compile(kind()), name), getattr(kind(), name)
    assert [ask(ours) for ask in questions] == [ask(theirs) for ask in questions]


def test_a_generator_method_is_traced_through():
    def story(compile):
        model = compile(Model())
        return compile(lambda x: next(model.stream(x)) + 1, fullgraph=True)(X)

    check_story(story, graphs=1, backend="eager")


def test_a_method_that_an_adapter_borrows():
    plain = Adapter()
    compiled = pycompile.compile(plain, fullgraph=True)
    assert_same([compiled.encode(X), compiled(X)], [plain.encode(X), plain(X)])
    assert plain.inner.encoder.compiled_calls == [True, True, False, False]
    assert_compiled(graphs=2)


def test_methods_look_like_the_models_own():
    compiled = pycompile.compile(Model())
    assert type(compiled).encode is Model.encode and compiled.encode.__self__ is compiled
    assert inspect.signature(compiled.encode) == inspect.signature(Model().encode)


def test_an_exception_ends_the_watch_and_recursion_goes_as_deep_as_in_eager():
    def descend(model, depth):
        if depth:
            return descend(model, depth - 1)
        raise KeyError("the bottom")

    plain = Model()
    compiled = pycompile.compile(plain)
    with pytest.raises(KeyError, match="the bottom"):
        compiled.run(descend, 850)
    assert_same(plain.encode(X), compiled.encode(X))
    assert plain.encoder.compiled_calls == [False, True]
    assert_compiled()


def test_a_stance_holds_for_the_whole_module():
    plain = Model()
    compiled = pycompile.compile(plain, dynamic=False)
    compiled(X)
    with pycompile.set_stance("eager_on_recompile"):
        assert_same([compiled(X[:1]), compiled.forward(X[:1])], [plain(X[:1])] * 2)
    assert plain.encoder.compiled_calls == [True, False, False, False]
    assert_compiled()


def test_a_limit_holds_for_the_whole_module():
    plain = Model()
    compiled = pycompile.compile(plain, dynamic=False, recompile_limit=1)
    compiled(X)
    with pytest.warns(pycompile.errors.CompileWarning, match="recompile_limit"):
        assert_same([compiled(X[:1]), compiled.forward(X[:1])], [plain(X[:1])] * 2)
    assert_compiled(eager_frames=1)
