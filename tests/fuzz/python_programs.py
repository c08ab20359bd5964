"""Writes random Python programs, the changes between their calls, and the edits between two processes."""

import operator
import string
import textwrap
from typing import NamedTuple

from fuzz.python_grammar import CORE, OTHER_THEMES, THEMES_WITH_ARGUMENT

PARAMETERS = ("x", "a", "flag", "box", "items", "other", "table", "extra")
MAY_BREAK = "  # may break"
MODULE = """
def make():
    cell = 1
    def helper(x, a, extra=extra):
        nonlocal cell
        global LEVEL
        x = y = x + 1
        b = 2
{helper}
        return x
    def program({parameters}):
        nonlocal cell
        global LEVEL
        x = y = x * 2
        b = 1
{body}
        return x + y, a, b, cell
    return program
"""
BREAK_MARK = "\0"  # stands in the text of a line until that is complete


class Program(NamedTuple):
    source: str  # of a module
    changes: list[str]  # one before each call
    break_causes: list[str]


class Writer:
    """Fills in templates. Themes get a fixed share of the choices, however few their entries."""

    def __init__(self, rng, themes):
        self.rng, self.themes, self.may_call_helper = rng, themes, False

    def choose(self, entries_of):
        themed = [entry for theme in self.themes for entry in entries_of(theme)]
        core = entries_of(CORE)
        return self.rng.choice(themed if themed and (not core or self.rng.random() < 0.35) else core)

    def fill(self, template, depth, nesting=0):
        """Expressions may go `depth` deep, and blocks `nesting`."""
        parts = []
        for text, kind, _, _ in string.Formatter().parse(template):
            parts.append(text)
            if kind == "v":
                parts.append(str(self.rng.randrange(4)))
            elif kind:
                parts.append(self.expression(kind, depth - 1))
            elif kind is not None:
                parts.append(textwrap.indent(self.block(nesting - 1), "    "))
        filled = "".join(parts)
        return filled.removesuffix("!") + BREAK_MARK if template.endswith("!") else filled

    def expression(self, kind, depth):
        def entries_of(theme):
            return [
                entry
                for entry in theme.expressions.get(kind, ())
                if (depth > 0 or not has_fields(entry)) and (self.may_call_helper or "helper" not in entry)
            ]

        return self.fill(self.choose(entries_of), depth)

    def block(self, nesting):
        lines = []
        for _ in range(self.rng.randint(1, 3)):
            is_nested = nesting and self.rng.random() < 0.5
            template = self.choose(operator.attrgetter("blocks" if is_nested else "statements"))
            lines.append(self.fill(template, 3, nesting))
        return "\n".join(lines)


def has_fields(template):
    return any(kind for _, kind, _, _ in string.Formatter().parse(template))


def finished(block):
    lines = [line.replace(BREAK_MARK, "") + MAY_BREAK * (BREAK_MARK in line) for line in block.splitlines()]
    return textwrap.indent("\n".join(lines), " " * 8)


def random_programs(rng, nesting):
    """A program, and the same after an edit to something that it may read."""
    themes = [rng.choice(THEMES_WITH_ARGUMENT)] if rng.random() < 0.7 else []
    themes += [theme for theme in OTHER_THEMES if rng.random() < 0.2]
    writer = Writer(rng, themes)
    helper = writer.block(nesting - 1).replace("return x, 'early'", "return x")
    writer.may_call_helper = True
    body = writer.block(nesting)
    functions = MODULE.format(helper=finished(helper), body=finished(body), parameters=", ".join(PARAMETERS))
    template = string.Template("\n".join([*[theme.setup for theme in (CORE, *themes)], functions]))

    changers = [rng.choice([CORE, *themes, *themes]) for _ in range(4)]
    changes = ["pass", "pass", *[writer.fill(rng.choice(theme.changes), 0) for theme in changers]]
    original, edited = {}, {}
    for theme in (CORE, *themes):
        for name, values in theme.edits.items():
            original[name] = rng.choice(values)
            edited[name] = rng.choice(values) if theme is not CORE or rng.random() < 0.3 else original[name]
    causes = [cause for theme in themes for cause in theme.break_causes]
    return [Program(template.substitute(values), changes, causes) for values in (original, edited)]
