import runpy
from html.parser import HTMLParser

import pytest
import torch
from helpers import assert_compiled, assert_same, leaf
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import pycompile

HOSTILE = "</pre><script>alert('&amp;')</script><img src=x onerror=alert(1)>"


def program(x):
    y = (x * 2).sort().values
    if y.sum() > 0:
        y = y.softmax(0)
    return y + 1


def test_it_names_graphs_breaks_recompiles_kernels_and_fallbacks():
    pycompile.compile(program)(torch.rand(5))
    pycompile.reset()
    explainer, x = pycompile.explain(program), torch.rand(9)
    explainer(torch.rand(5))
    explanation = explainer(x)
    assert_same(explanation.result, program(x))
    assert_compiled(graphs=4, breaks=2, fallbacks=2)
    assert [len(explanation.graphs), len(explanation.breaks), len(explanation.recompiles)] == [4, 2, 2]
    assert explanation.breaks[0].origins[0].line == program.__code__.co_firstlineno + 2
    assert all(explanation.seconds[kernel.name] > 0 for kernel in explanation.kernels[-2:])
    for words in (
        "if y.sum() > 0:",
        "a branch on a tensor's value",
        "torch.where",
        "aten.sort",
        "no longer holds",
        " ms",
    ):
        assert (
            words in str(explanation) and words.replace("'", "&#x27;").replace(">", "&gt;") in explanation._repr_html_()
        )


def test_it_says_what_runs_in_eager_by_design():
    with FlopCounterMode(display=False):
        explanation = pycompile.explain(program)(torch.rand(5))
    assert not explanation.graphs and "by design" in str(explanation)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.markup, self.text = set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.markup |= {tag, *dict(attributes)}

    def handle_data(self, data):
        self.text += data


def test_source_text_stays_text(tmp_path):
    path = tmp_path / '<b>"é.py'
    path.write_text(
        f"def f(x):\n    x = x.cos()  # {HOSTILE}\n    print(end='')  # {HOSTILE}\n    return x * 2", "utf-8"
    )
    pycompile.explain(runpy.run_path(str(path))["f"], name=HOSTILE)(torch.ones(3)).save_html(tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text("utf-8"))
    assert page.text.count(HOSTILE) >= 3 and str(path) in page.text
    assert page.markup.isdisjoint({"script", "img", "b", "link", "src", "href", "onerror"})
    assert_compiled(graphs=2, breaks=1)


def test_the_page_shows_the_calls_inside_a_checkpoint():
    def part(x):
        return x.tanh() * 2

    explanation = pycompile.explain(lambda x: checkpoint(part, x, use_reentrant=False))(leaf(3))
    text = Page(explanation._repr_html_()).text
    assert "return x.tanh() * 2" in text and "Tensor.tanh(" in text
    assert_compiled()


class Speaker(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 64)) for _ in range(2)])
        self.head = nn.Linear(64, 40, dtype=torch.complex64)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        print(end="")
        return torch.linalg.inv(x.T @ x + torch.eye(64))

    def speak(self, x):
        return pycompile.disable(self.head.__call__)(self(x).to(torch.complex64))


@torch.no_grad()
def test_a_block_is_watched_with_the_programs_own_code():
    plain, x = Speaker(), torch.randn(50, 64)
    model = pycompile.compile(plain, dynamic=True)
    model.speak(x[:20])
    pycompile.reset()
    model.speak(x[:20])  # from the cache, so the report has no log to go by
    with pycompile.explain() as report:
        results = [model.speak(x[:30]), model.speak(x)]
    assert_same(results, [plain.speak(x[:30]), plain.speak(x)])
    assert pycompile.stats().traces == 0
    assert_compiled(graphs=2, breaks=1, fallbacks=None)
    assert [part for part, seconds in report.time.items() if seconds] == [
        "compiled code",
        "torch calls in eager",
        "Python",
    ]
    assert ("Speaker.head (Linear)", "aten.linear", 2) in [(x.module, x.name, x.calls) for x in report.eager_calls]
    assert any("linalg_inv" in x.name and x.shapes == "[64, 64]" and x.calls == 2 for x in report.aten_calls)
    products = [x for x in report.kernels if x.module == "Speaker.layers.*.* (Linear)" and "@" in x.shapes]
    assert sum(x.operations for x in products) == 4 * 80 * 64 * 96 and all("30..50" in x.shapes for x in products)
    assert "print" in report.breaks[0].text and report.graphs_run == 2
    assert str(report).startswith("Where the time went") and "GFLOP/s" in str(report)
    assert "Speaker.head (Linear)" in Page(report._repr_html_()).text


def test_watching_a_training_step_compiles_nothing_anew():
    layer = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    model, step = pycompile.compile(layer), pycompile.compile(lambda: optimizer.step())

    def train():
        model(torch.ones(2, 4)).sum().backward()
        step()

    train()
    with pytest.raises(KeyError), pycompile.explain() as report:
        train()
        with pytest.raises(RuntimeError, match="already"), pycompile.explain():
            pass
        raise KeyError
    assert report.graphs_run == 3 and not report.time["compiling"]
    assert_compiled(graphs=2)


def test_each_layer_of_a_region_counts_with_its_own_sizes():
    layers = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(2))

    def run(xs):
        return [layer(x).tanh().sin().cos().exp().neg().abs().sqrt() for layer, x in zip(layers, xs, strict=True)]

    compiled, xs = pycompile.compile(run, dynamic=True), [torch.randn(30, 64), torch.randn(500, 64)]
    with torch.no_grad():
        compiled([torch.randn(30, 64), torch.randn(30, 64)])
        with pycompile.explain() as report:
            assert_same(compiled(xs), run(xs))
    [product] = [x for x in report.kernels if "@" in x.shapes]
    assert product.operations == 530 * 64 * 64 and "30..500" in product.shapes
    assert_compiled()
