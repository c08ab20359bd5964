"""What Python programs are made of: a core, and themes of which each program takes a few.

A field in a template is replaced by an expression of that kind: {n} a small number, {t} a tensor, {c} a condition,
{k} a key, {i} an iterable of small numbers, and the themes' own. {} is a block, and {v} a digit from 0 to 3.
A trailing ! marks a template that may cause a graph break.
"""

from typing import NamedTuple


class Theme(NamedTuple):
    setup: str  # the module's text, in which $name stands for a value of `edits`
    expressions: dict[str, list[str]]  # by kind
    statements: list[str]
    blocks: list[str]
    changes: list[str]  # run in the module between calls
    edits: dict[str, list[str]]  # each process picks one value for each name
    break_causes: tuple[str, ...] = ()  # parts of the messages of the breaks that it may cause on any line


def each(text):
    """The items of a list that is written with ` ; ` or a new line between them."""
    return [item.strip() for line in text.strip().splitlines() for item in line.split(" ; ")]


CORE = Theme(
    setup="""
import contextlib, enum, functools, inspect, sys, types
import numpy as np, pycompile, torch, torch.nn.functional as F
LEVEL, log = $level, []
class Box:
    shared = $shared
    def __init__(self, item): self.item = item
    @property
    def double(self): return self.item * $factor
    def bump(self, by=$by):
        self.item = (self.item + by) % 5
        return self.item
    def __enter__(self):
        log.append(("enter", self.item))
        return self.item
    def __exit__(self, kind, error, trace):
        log.append(("exit", kind and kind.__name__))
        return kind is $swallowed
@contextlib.contextmanager
def scope(name):
    log.append(name)
    try:
        yield len(name)
    finally:
        log.append("left")
def counting(limit):
    for n in range(limit):
        log.append(n)
        yield n
@pycompile.disable
def opaque(value):
    log.append("opaque")
    return value
x, a, flag, box, items, other, table = torch.arange(3.0), 2, True, Box(1), [1, 2], [0], dict(p=1, q=2)
extra = None
""",
    expressions={
        "n": each("""
            a ; b ; LEVEL ; box.item ; box.double ; box.shared ; len(items) ; 0 ; 1 ; 2 ; 3 ; cell ; box.bump()
            ({n} + {n}) ; ({n} * {n} % 7) ; (-{n}) ; ({n} // {n}) ; min({n}, {n}) ; ({n} if {c} else {n})
            opaque({n})! ; items[{n}] ; table[{k}] ; table.get({k}, {n}) ; Box({n}).bump(by={n}) ; sum(v for v in {i})
            getattr(box, 'extra', {n}) ; int({t}.sum()) % 3! ; len([v for v in {i} if {c}]) ; (lambda q: q + {n})({n})
        """),
        "t": each(
            "x ; y ; ({t} + {n}) ; ({t} - {t}) ; {t}.flip(0) ; ({t} * {n} % 11) ; helper({t}, {n}) ; opaque({t})!"
        ),
        "c": each("""
            flag ; items ; items is other ; {n} > {n} ; {n} == {n} ; {k} in table ; {n} in items ; not ({c})
            ({c} and {c}) ; ({c} or {c}) ; {t}.sum() > 9!
        """),
        "k": each("'p' ; 'q' ; 'r'"),
        "i": each("""
            range(2) ; tuple(items)[:3] ; counting(2) ; list(table.values()) ; reversed([{n}, {n}])
            map(abs, ({n}, {n}))
        """),
    },
    statements=[
        *each("x = {t} + 1 ; y = {t} ; x += {n}") * 2,
        *each("""
            a = {n} ; a, b = {n}, a ; LEVEL = {n} % 3 ; cell = {n} % 4 ; box.item = {n} % 4 ; box.extra = {n} % 3
            log.append({n}) ; log.append({t} * 1) ; log.append(f'{{a}}:{{b:>3}}') ; items.append({n} % 3) ; other.pop()
            items.reverse() ; items[0] = {n} % 3 ; table[{k}] = {n} % 3 ; del table[{k}] ; table.setdefault({k}, 1)
            pycompile.graph_break()! ; assert {c}, 'message'
        """),
        "if {c}:\n    raise KeyError({n})",
        "if {c}:\n    return x, 'early'",
    ],
    blocks=[
        "if {c}:\n{}",
        "if {c}:\n{}\nelse:\n{}",
        "for b in {i}:\n{}",
        "for b in {i}:\n    if {c}:\n        continue\n{}\n    if {c}:\n        break\nelse:\n{}",
        "with Box({n}) as a:\n{}",
        "with scope({k}) as b:\n{}",
        "with torch.no_grad():\n{}",
        "try:\n{}\nexcept (KeyError, IndexError) as error:\n    log.append(type(error).__name__)\n{}",
        "try:\n{}\nexcept Exception:\n{}\nelse:\n{}",
        "try:\n{}\nfinally:\n{}",
        "def inner():\n    nonlocal x, y, a, b, cell, extra\n    global LEVEL\n{}\ninner()",
    ],
    changes=each("""
        LEVEL = {v} ; Box.shared = {v} ; box.item = {v} ; box.shared = {v} ; items.append({v}) ; table['q'] = {v}
        table.pop('p', None) ; flag = not flag ; a = {v} ; other = items ; other = [{v}, 1]
        x = torch.arange({v} + 2.0) ; pass
    """),
    edits={
        "level": ["1", "2"],
        "shared": ["2", "3"],
        "factor": ["2", "3"],
        "by": ["1", "2"],
        "swallowed": ["KeyError", "IndexError"],
    },
)

# Each theme has the argument `extra` to itself, as a program takes at most one that uses it.
HUGE_INTEGERS = Theme(
    setup="extra, MULTIPLIER = 3, $multiplier",
    expressions={
        "h": each("""
            extra ; extra ; a ; len(x) ; (extra * MULTIPLIER) ; (len(x) * MULTIPLIER) ; (extra << 62) ; (extra % 2**64)
            ({h} * {h}) ; ({h} * MULTIPLIER + {n}) ; ({h} + {h}) ; ({h} - 2**63) ; (-{h}) ; abs({h}) ; ({h} ** 2)
            ({h} % 2**64) ; ({h} // 10**15) ; ({h} // -3) ; ({h} << 31) ; ({h} >> 33) ; (1 << {h} % 70) ; ({h} ^ {h})
            ({h} & 0xFFFFFFFFFFFFFFFF) ; max({h}, {h}) ; divmod({h}, 2**32)[0]
        """),
        "n": each("({h} % 7) ; ({h} % 1000003 % 5) ; ({h} >> 64 & 3) ; ({h}.bit_length() % 5)"),
        "c": each("{h} > 2**63 ; {h} < 0 ; {h} == {h} ; {h} % 2"),
        "t": each("({t} + {h} % 1009) ; ({t} + {h} / 2**64 % 1) ; {t}.roll({h} % 3)"),
    },
    statements=each("""
        extra = {h} % 2**64 ; log.append({h}) ; x = x + {h} % 1009 ; log.append(x.long() + {h} % 2**62)
        log.append(x.long() * {h})
    """),
    blocks=[],
    changes=each("""
        extra += 1 ; extra += {v} + 2 ; extra = 2**31 + {v} ; extra = 2**63 - {v} ; extra = -(2**63) + {v} - 1
        extra = 2**64 + {v} ; extra = 7 * 10**9 ; x = torch.arange({v} + 4.0)
    """),
    edits={"multiplier": ["6364136223846793005", "6364136223846793005 + 2**64", "5"]},
)
NUMPY_SCALARS = Theme(
    setup="extra, RATE = np.int64(2), $rate",
    expressions={
        "u": each("extra! ; extra! ; RATE! ; np.int64({n})! ; np.sqrt({n} ** 2)! ; ({u} * {u}) ; ({u} + {n}) ; (-{u})"),
        "n": each("int({u}) % 5 ; len(type({u}).__name__)"),
        "c": each("{u} ; {u} > {n} ; isinstance({u}, float) ; isinstance({u}, int)"),
        "t": each("({t} * {u} % 11) ; ({t} + {u})"),
    },
    statements=each("log.append({u}) ; log.append(x.long() * {u}) ; x = x + {u} ; log.append(f'{{extra}}')!"),
    blocks=[],
    changes=each("""
        extra = np.int64({v}) ; extra = np.float32({v} / 2) ; extra = np.float64({v}) ; extra = np.uint8(200 + {v})
        extra = np.bool_({v} % 2) ; extra = {v} ; extra = {v}.0 ; extra = type(extra)({v}) ; RATE = np.float64({v})
    """),
    edits={"rate": ["np.float64(0.5)", "np.float64(1.5)", "np.float32(0.5)", "0.5"]},
)
EQUAL_VALUES = Theme(
    setup="""
ALIKE = $alike
extra = ALIKE[0]
""",
    expressions={
        "n": each("len(repr(extra)) ; len(str([extra])) ; len(f'{{extra}}') ; getattr(extra, 'stop', 1)"),
        "c": each("extra ; extra == 1 ; type(extra) is int ; extra in ALIKE[:1]"),
    },
    statements=each("log.append(repr(extra)) ; log.append('%s' % (extra,)) ; log.append(repr({{extra: 1}}))"),
    blocks=[],
    changes=each("extra = ALIKE[{v} % len(ALIKE)] ; ALIKE.reverse(); extra = ALIKE[0]"),
    edits={
        "alike": [
            "[range(0, 10, 3), range(0, 12, 3), range(0), range(2, 2)]",
            "[range(0, 11, 3), range(0, 10, 3)]",
            "[1, True, 1.0, 1 + 0j]",
            "[0.0, -0.0, 0, False]",
            "[(1, 0.0), (True, -0.0), torch.Size([1, 0]), (1, 0)]",
            "[frozenset([1]), frozenset([1.0]), frozenset([0, 8]), frozenset([8, 0])]",
            "[0j, -0j, complex(0.0, -0.0)]",
        ]
    },
)
ENUMS = Theme(
    setup="""
class Mode(enum.Enum):
    SUM, MEAN = 1, $mean
    def weight(self): return self.value + LEVEL
    def __str__(self): return self.name * (LEVEL + 1)
    def __bool__(self): return self.value > LEVEL
    @classmethod
    def _missing_(cls, value):
        log.append("missing")
        return cls.SUM
class Depth(enum.IntEnum):
    LOW, HIGH = 1, $high
    def __repr__(self): return self.name + "!" * LEVEL
class Style(enum.Flag):
    BOLD, WIDE = 1, $wide
extra = Mode.MEAN
""",
    expressions={
        "e": each("extra ; extra ; Mode.MEAN ; Mode['SUM'] ; Mode({n})! ; ({e} if {c} else {e})"),
        "n": each("""
            Depth.HIGH! ; (Depth.HIGH + 1) ; len(repr(Depth.LOW))! ; len(str([Depth.HIGH]))! ; Style.WIDE.value
            (Style.BOLD | Style.WIDE).value! ; {e}.value ; {e}.weight() ; len('%s' % {e})! ; len(str({e}))
            len(format({e}))! ; len({e}.name)
        """),
        "c": each("{e} ; {e} is Mode.SUM ; {e} == {e} ; {e} in (Mode.MEAN,) ; {n} < Depth.HIGH"),
        "i": each("range(Depth.HIGH) ; [m.value for m in Mode]"),
    },
    statements=each("extra = {e} ; log.append(f'{{extra}} {{Depth.LOW!r}}')! ; x = x * Depth.HIGH % 11!"),
    blocks=["match {e}:\n    case Mode.SUM:\n        b = 3\n    case _:\n        b = 0\nif b:\n{}"],
    changes=each("""
        extra = Mode.SUM ; extra = Mode.MEAN ; LEVEL = {v} ; LEVEL += 1 ; Mode.weight = lambda self: {v}
        Mode.__str__ = lambda self: 'm' * {v}
    """),
    edits={"mean": ["2", "3"], "high": ["2", "3"], "wide": ["2", "4"]},
)
# 0, 8 and 16 collide in a small set, so its order depends on its history. That of strings depends on the process.
SETS = Theme(
    setup="""
extra, GAINS = $members, dict(rgb=0, depth=1, flow=2, audio=3, text=4)
NAMES = set(GAINS)
""",
    expressions={
        "s": each("""
            extra ; extra ; {{8, 0, 16}} ; set(items) ; {{{n}, 8, {n}}} ; ({s} | {s}) ; ({s} - {{{n}}}) ; ({s} & {s})
            frozenset({s}) ; {s}.copy() ; {{v * 8 for v in {i}}}
        """),
        "n": each("len({s}) ; next(iter({s}), 0) ; max({s}, default=0) ; GAINS[next(iter(NAMES))]"),
        "c": each("{n} in {s} ; {s} == {s} ; {s} <= {s} ; {s}"),
        "i": each("""
            list({s})[:3] ; sorted({s})[:2] ; [GAINS[k] for k in NAMES][:2] ; [GAINS[k] for k in set(list(GAINS))][:2]
            [GAINS[k] for k in {{'rgb', 'flow', 'text'}}][:2] ; [GAINS[k] for k in GAINS.keys() - table.keys()][:2]
        """),
    },
    statements=each("""
        extra.add({n} % 3 * 8) ; extra.discard({n} % 3 * 8) ; extra.remove(8) ; log.append(extra.pop())!
        extra |= {s} ; log.append(list({s})) ; log.append(list({i}))
    """),
    blocks=[
        "for b in extra:\n{}",
        "for b in extra:\n    extra.add({n} % 3 * 8)\n{}",
        "for key in table:\n    table[{k}] = 1\n{}",
        "for key in table:\n{}",
    ],
    changes=each("""
        extra.add({v} * 8) ; extra.discard({v} * 8) ; extra = set(reversed(list(extra)))
        extra = set([16, 8, 0][{v} % 2 :]) ; NAMES.discard('flow') ; NAMES = set(reversed(GAINS))
    """),
    edits={"members": ["set([0, 8])", "set([8, 0])", "set([0, 16])"]},
    break_causes=("after changing it", "generator object outlives the graph"),
)
CACHES = Theme(
    setup="""
@functools.lru_cache(maxsize=2)
def remembered(key):
    log.append("miss")
    return (key + LEVEL + box.item) % 5
@functools.cache
def square(key): return key * key % $modulus
@functools.cache
def current(key): return box.item + LEVEL
class Lazy:
    @functools.cached_property
    def size(self):
        log.append("computed")
        return box.item + $offset
    @functools.lru_cache
    def table(self, key): return self.length
lazy = Lazy()
lazy.length = 1
""",
    expressions={
        "n": each("""
            lazy.size! ; Lazy().size! ; remembered(1)! ; current(a)! ; remembered({n})! ; square({n})! ; current({n})!
            lazy.table({n})! ; remembered.cache_info().currsize!
        """)
    },
    statements=[
        *each("remembered.cache_clear()! ; current.cache_clear()! ; vars(lazy).pop('size', None)"),
        "lazy.length = {n} % 4\nx = x + lazy.table(lazy.length)!",
        "box.item = {n} % 4\nlog.append(current(box.item))!",
    ],
    blocks=[],
    changes=each("""
        remembered.cache_clear() ; current.cache_clear() ; Lazy.table.cache_clear() ; vars(lazy).pop('size', None)
        lazy.size = {v} ; lazy = Lazy(); lazy.length = {v} ; LEVEL = {v} ; a = {v} ; remembered({v})
    """),
    edits={"modulus": ["5", "3"], "offset": ["1", "2"]},
)
# `patch` is undone when the program ends. torch's own F.relu calls torch.relu, and F.lp_pool1d its global `relu`.
PATCHES = Theme(
    setup="""
def scale(value, by=$default, *, shift=$shift): return (value * by + shift) % 7
def settings_of(level):
    module = types.ModuleType("fuzzed_settings")
    module.LEVEL = level
    return module
patch(sys.modules, "fuzzed_settings", settings_of($setting))
rectifier, partial = torch.nn.ReLU(), functools.partial(scale, by=3)
$patched
""",
    expressions={
        "n": each("""
            inspect.signature(scale).parameters['by'].default! ; scale.__defaults__[0] ; scale({n}) ; partial({n})
            scale({n}, shift={n})
        """),
        "t": each("""
            scale({t}) ; F.relu({t} - 3) ; rectifier({t} - 3) ; torch.relu({t} - 3) ; {t}.neg()
            F.lp_pool1d({t}[None], 1, 1)[0]
        """),
    },
    statements=["import fuzzed_settings\nb = fuzzed_settings.LEVEL", "scale.__defaults__ = ({n} % 4,)!", "x = {t}"],
    blocks=[],
    changes=each("""
        scale.__defaults__ = ({v},) ; scale.__kwdefaults__['shift'] = {v} ; partial.keywords['by'] = {v}
        scale = lambda value, by={v}, *, shift=1: value + by + shift
        scale.__code__ = (lambda value, by=0, *, shift=0: value - {v}).__code__
        Box.bump = lambda self, by=1: {v} ; box.bump = lambda by=1: {v} ; rectifier.forward = lambda x: x + {v}
        patch(F, 'relu', lambda x, inplace=False: x.abs() + {v}) ; patch(torch, 'relu', lambda x: x.abs() + {v})
        patch(F, 'avg_pool1d', lambda x, *args: x + {v}) ; patch(torch.Tensor, 'neg', lambda x: x + {v})
        patch(sys.modules, 'fuzzed_settings', settings_of({v}))
    """),
    edits={
        "default": ["2", "3"],
        "shift": ["0", "1"],
        "setting": ["2", "3"],
        "patched": [
            "pass",
            "patch(F, 'relu', lambda x, inplace=False: x.abs() + 1)",
            "patch(torch, 'relu', lambda x: x.abs() + 2)",
            "patch(F, 'avg_pool1d', lambda x, *args: x + 1)",
        ],
    },
)
THEMES_WITH_ARGUMENT = [HUGE_INTEGERS, HUGE_INTEGERS, NUMPY_SCALARS, EQUAL_VALUES, ENUMS, SETS]
OTHER_THEMES = [CACHES, PATCHES]
