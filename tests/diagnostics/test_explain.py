import runpy
from html.parser import HTMLParser

import torch
from helpers import assert_compiled, assert_same, leaf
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
